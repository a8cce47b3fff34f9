"""The style sheet of reports. Every rule is under one class, so a notebook's own look is safe."""

from simmesh.show.svg import FONT, THEME

_LIGHT, _DARK = (
    "".join(f"--{role}:{colours[theme]};" for role, colours in THEME.items()) for theme in (0, 1)
)

_RULES = f"""
& {{ {_LIGHT} --pass:#1d7a45; }}
@media (prefers-color-scheme: dark) {{ & {{ {_DARK} --pass:#6fd198; }} }}
& {{ background: var(--paper); color: var(--ink); font: 15px/1.5 system-ui, sans-serif;
    box-sizing: border-box; padding: 20px; border-radius: 8px; overflow-wrap: anywhere; }}
& h1 {{ font-size: 24px; margin: 0; color: var(--pass); }}
& h1.bad {{ color: var(--bad); }}
& h2 {{ font: bold 17px {FONT}; margin: 32px 0 0; padding-top: 20px; color: var(--ink);
       border-top: 1px solid var(--line); }}
& h3 {{ font-size: 15px; margin: 24px 0 0; color: var(--ink); }}
& p {{ margin: 4px 0; color: var(--dim); }}
& code {{ font: 13px {FONT}; background: none; color: inherit; padding: 0; }}
& dl {{ display: grid; grid-template-columns: max-content 1fr; gap: 4px 16px; margin: 16px 0;
       padding: 14px 16px; background: var(--card); border-left: 4px solid var(--bad); }}
& dt, & dd {{ margin: 0; padding: 0; float: none; width: auto; font-weight: normal; }}
& dt {{ color: var(--dim); }}
& .wide {{ overflow-x: auto; }}
& .wide svg {{ display: block; max-width: none; }}
& table {{ border-collapse: collapse; margin: 8px 0; font: 13px {FONT}; color: var(--ink); }}
& tr, & th, & td {{ background: var(--paper); text-align: left; white-space: nowrap; }}
& th, & td {{ padding: 3px 20px 3px 0; border-bottom: 1px solid var(--card); }}
& th {{ color: var(--dim); font-weight: normal; }}
& tr.bad {{ color: var(--bad); }}
& summary {{ cursor: pointer; margin-top: 12px; color: var(--accent); }}
"""

REPORT = _RULES.replace("&", ".simmesh-report")
PAGE = (
    f"body {{ max-width: 1080px; margin: 16px auto; background: {THEME['paper'][0]}; }}"
    f"@media (prefers-color-scheme: dark) {{ body {{ background: {THEME['paper'][1]}; }} }}"
)

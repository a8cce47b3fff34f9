"""Make a Jupyter notebook of each lesson. One that is already there is kept, with your changes."""

import re
from pathlib import Path

import jupytext

COURSE = Path(__file__).resolve().parent
ROOT = COURSE.parents[1]
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def as_cell(session):
    """The commands of a console block, without their output."""
    commands = re.findall(r"^\$ (.*)", session[1].replace("\\\n", ""), re.MULTILINE)
    return "```python\n" + "".join(f"!{command}\n" for command in commands) + "```\n"


def notebook(page):
    text = page.read_text(encoding="utf-8")
    text = re.sub(r"(?<=```\n)```text\n.*?```\n", "", text, flags=re.DOTALL)  # a cell prints that
    text = re.sub(r"```console\n(.*?)```\n", as_cell, text, flags=re.DOTALL)
    text = re.sub(r"<!-- .* -->\n", "", text)
    text = re.sub(r"\]\((\d+_\w+)\.md", r"](\1.ipynb", text)
    title, _, lesson = text.partition("\n")
    start = f"```python\n# The commands run from the top of the checkout.\n%cd -q {ROOT}\n```"
    made = jupytext.reads(f"{title}\n\n{start}\n{lesson}", "md")
    made.metadata = {"kernelspec": KERNEL}
    return made


if __name__ == "__main__":
    for page in sorted(COURSE.glob("[0-9]*.md")):
        file = page.with_suffix(".ipynb")
        print("kept" if file.exists() else "wrote", file.relative_to(ROOT))
        if not file.exists():
            jupytext.write(notebook(page), file)

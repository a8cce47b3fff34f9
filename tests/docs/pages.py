"""The manual's pages, as code blocks, links and headings.

A comment on the line before a block says more about it:

    <!-- needs: torch -->     it runs only where torch (or paddle, jax, gpu) is there
    <!-- file: model.py -->   it is also saved under that name, for later commands
"""

import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    code: str
    marks: dict[str, str]
    shown: str | None  # the text block that follows directly


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    tokens, found, marks = _tokens(page), [], {}
    for token, after in zip(tokens, [*tokens[1:], None], strict=True):
        if token.type == "fence":
            followed = after is not None and after.type == "fence" and after.info == "text"
            shown = after.content if followed else None
            found.append(Block(token.map[0] + 1, token.info.strip(), token.content, marks, shown))
        is_comment = token.type == "html_block"
        marks = (
            marks | dict(re.findall(r"<!-- (\w+): (.*?) -->", token.content)) if is_comment else {}
        )
    return found


def links(page):
    found = []
    for token in _tokens(page):
        for part in token.children or [token]:
            if part.type in ("link_open", "image"):
                found.append(part.attrGet("href") or part.attrGet("src") or "")
            elif part.type.startswith("html"):
                found += re.findall(r'(?:src|href)="([^"]*)"', part.content)
    return found


def anchors(page):
    """The headings' names in a URL, as GitHub makes them."""
    tokens, names = _tokens(page), []
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            words = "".join(part.content for part in heading.children).lower()
            names.append(re.sub(r"[^\w\- ]", "", words).replace(" ", "-"))
    return {
        f"{name}-{n}" if (n := names[:at].count(name)) else name for at, name in enumerate(names)
    }

"""The manual's pages, as a Markdown parser reads them."""

import re
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]


@cache
def _tokens(page: Path) -> list[Token]:
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def _inline(page: Path, *kinds: str) -> list[Token]:
    return [child for token in _tokens(page) for child in token.children or () if child.type in kinds]


def blocks(page: Path) -> list[Token]:
    """Fenced or indented. `info` is the language, and `map[0]` the number of lines before the block."""
    return [token for token in _tokens(page) if token.type in ("fence", "code_block")]


def spans(page: Path) -> list[str]:
    """The code within sentences and tables."""
    return [token.content for token in _inline(page, "code_inline")]


def links(page: Path) -> list[str]:
    return [token.attrGet("href") or token.attrGet("src") for token in _inline(page, "link_open", "image")]


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    tokens = _tokens(page)
    headings = (tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"\]\(.*?\)|[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

"""The manual holds together: its links lead somewhere, and the README leads to all of it."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))
MAX_PAGES = 16


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each relative link or image."""
    for block in tokens(page):
        for token in block.children or ():
            address = urlsplit(token.attrs.get("href") or token.attrs.get("src") or "")
            if not address.scheme and (address.path or address.fragment):
                target = page.parent / unquote(address.path) if address.path else page
                yield target.resolve(), unquote(address.fragment)


def anchors(page):
    """As GitHub makes them from the headings."""
    seen = Counter()
    for index, token in enumerate(tokens(page)):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens(page)[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def broken_links(page):
    return [
        (target.name, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target))
    ]


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `--logits` flag\n\n```sh\n# comment\n```\n\n"
        "[good](#the---logits-flag), [code](page.md#comment)\n\n| a |\n|---|\n| [gone](gone.md) |\n"
    )
    assert broken_links(page) == [("page.md", "comment"), ("gone.md", "")]


def test_the_readme_lists_every_page():
    rows = re.findall(r"^\| \[.+?\]\((docs/.+?)\)", README.read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(ROOT / row for row in rows) == PAGES


def test_the_manual_is_short():
    assert 0 < len(PAGES) <= MAX_PAGES

"""The documentation's links lead somewhere."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
MARKDOWN = MarkdownIt().enable("table")


def links_in(page):
    spans = (span for block in MARKDOWN.parse(page.read_text()) for span in block.children or ())
    return [span.attrs.get("href") or span.attrs["src"] for span in spans if span.type in ("link_open", "image")]


def anchors_in(page):
    """The anchors that GitHub gives the page's headings."""
    blocks = MARKDOWN.parse(page.read_text())
    titles = (blocks[number + 1].content for number, block in enumerate(blocks) if block.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def target_of(page, link):
    path = unquote(urlsplit(link).path)
    return (page.parent / path).resolve() if path else page


def broken_links_in(page):
    def resolves(link):
        target, anchor = target_of(page, link), unquote(urlsplit(link).fragment)
        return target.exists() and (not anchor or anchor in anchors_in(target))

    return [link for link in links_in(page) if not urlsplit(link).scheme and not resolves(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links_in(page) == []


def test_a_missing_page_and_a_missing_heading_are_both_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A site's `cap`\n\n[a](#a-sites-cap) [b](page.md#gone) [c](gone.md)\n\n```sh\n# gone\n```\n")
    assert broken_links_in(page) == ["page.md#gone", "gone.md"]


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {readme} <= {target_of(readme, link) for link in links_in(readme)}


def test_every_page_that_another_file_names_exists():
    folders = ["benchmarks", "cli", "client", "deploy", "docker", "examples", "proto", "server", "shared", "tasks"]
    files = [*ROOT.glob("*.yml"), *(path for folder in folders for path in (ROOT / folder).rglob("*"))]
    texts = (path.read_text(errors="replace") for path in files if path.is_file() and path.suffix != ".pyc")
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []

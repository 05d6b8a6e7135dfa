"""The manual's links lead somewhere, and its two READMEs keep in step."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = sorted(page for pattern in ("*.md", "docs/*.md", "examples/*.md", "src/**/*.md") for page in ROOT.glob(pattern))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def links(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    return [part.attrs.get("href") or part.attrs["src"] for part in parts if part.type in ("link_open", "image")]


def anchors(page):
    """As GitHub makes them."""
    parsed = tokens(page)
    titles = [parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    broken = []
    for link in links(page):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        if not url.scheme and (not target.exists() or (url.fragment and unquote(url.fragment) not in anchors(target))):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_broken_link_would_be_found(tmp_path):
    (tmp_path / "a.md").write_text("# A `b`, c\n[1](#a-b-c) [2](#a) [3](b.md) ![4](c.png) [5](a.md#a-b-c)")
    assert broken_links(tmp_path / "a.md") == ["#a", "b.md", "c.png"]


def test_both_readmes_lead_to_every_page_and_give_the_same_figures():
    english, chinese = ROOT / "README.md", ROOT / "README.zh-CN.md"
    assert set(links(english)) - {chinese.name} == set(links(chinese)) - {english.name}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= {urlsplit(link).path for link in links(english)}

    def figures(page):
        rows = [line for line in page.read_text("utf-8").splitlines() if line.startswith("|")]
        return [re.findall(r"\d+\.\d+", row) for row in rows]

    assert figures(english) == figures(chinese)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_file_of_ours_that_a_page_names_exists(page):
    """A path is ours if it starts with a folder of the package, or with one of these."""
    package = ROOT / "src" / "tunewright"
    bases = {folder.name: package for folder in package.iterdir()}
    bases |= dict.fromkeys(["benchmarks", "examples", "tests"], ROOT)
    named = re.findall(r"(?<![\w/.-])(\w+)/([\w/.-]+\.(?:py|toml|yaml))\b", page.read_text("utf-8"))
    paths = [bases[folder] / folder / rest for folder, rest in named if folder in bases]
    assert [path for path in paths if not path.exists()] == []

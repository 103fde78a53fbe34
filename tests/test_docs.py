"""Every link in the docs, and every page that the code names, leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_CODE_FOLDERS = "benchmarks", "exporter", "plugins", "runtime", "samples", "tests", "tools"
_CODE_SUFFIXES = ".py", ".h", ".cpp", ".cu", ".cuh", ".sh", ".html", ".toml"


def _prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def _anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", _prose(page))
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def _links(page):
    targets = re.findall(r"\]\(([^)]*)\)", re.sub(r"`[^`\n]*`", "", _prose(page)))
    return [each for each in targets if not each.startswith("https://")]


def _resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in _anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert [link for link in _links(page) if not _resolves(link, page)] == []
    anchors = _anchors(page)
    assert [each for each in anchors if anchors.count(each) > 1] == [], "a link would reach only the first"


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(_links(PAGES[0]))


def test_pages_that_the_code_names_exist():
    files = (path for folder in _CODE_FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix in _CODE_SUFFIXES)
    named = [
        (path.name, link)
        for path in files
        for link in re.findall(r"docs/\w+\.md(?:#[\w-]+)?", path.read_text(encoding="utf-8"))
    ]
    assert named
    assert [(name, link) for name, link in named if not _resolves(link, PAGES[0])] == []

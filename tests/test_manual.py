"""Every repository path, benchmark module and link that the manual cites exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
DIRECTORIES = (
    "actors benchmarks cluster deploy docs examples learner protos qfleet replay_service scripts tests .ci"
)
REPOSITORY_PATH = re.compile(
    rf"(?<![\w/.~$-])(?:qfleet-src/)?((?:{'|'.join(map(re.escape, DIRECTORIES.split()))})/[\w./*-]*)"
)
PLACEHOLDER = re.compile(r"[A-Z]{3,}")

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_cited_paths(page):
    text = page.read_text()
    modules = re.findall(r"python -m (benchmarks\.\w+)", text)
    paths = [path.rstrip("./") for path in REPOSITORY_PATH.findall(text) if not PLACEHOLDER.search(path)]
    return [*paths, *(f"{module.replace('.', '/')}.py" for module in modules)]


def test_path_pattern_finds_citations():
    assert "learner/targets.py" in list_cited_paths(ROOT / "docs/extending.md")


@for_each_page
def test_cited_paths_exist(page):
    assert [path for path in list_cited_paths(page) if not any(ROOT.glob(path))] == []


@for_each_page
def test_links_resolve(page):
    broken_links = []
    for link in re.findall(
        r'(?:\]\(|src=")(?!https?:)([^)"\s]+)', re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text())
    ):
        file_name, _, anchor = link.partition("#")
        target = page.parent / file_name if file_name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []

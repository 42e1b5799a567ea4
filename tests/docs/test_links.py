"""Whatever the manual or the source points to is there."""

import re

import pytest

from tests.support.paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FOLDERS = ("runtime", "training", "export", "csrc", "cmake", "benchmarks", "examples", "tests")
SOURCE_SUFFIXES = (".py", ".h", ".hpp", ".c", ".cpp", ".cu", ".f90")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file, and its anchor or ""."""
    for target in re.findall(r'(?:\]\(|src=")([^)"\s]+)', prose(page)):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            yield (page.parent / file).resolve() if file else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_source_paths_resolve(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file)
    if page.name != "CHANGELOG.md":  # which names paths as they were
        paths = re.findall(rf"`((?:{'|'.join(FOLDERS)})/[\w./-]*)`", prose(page))
        assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [ROOT / "README.md"]
    for page in reached:
        reached += {file for file, _ in links(page) if file in PAGES} - set(reached)
    assert sorted(reached) == PAGES


def test_the_source_names_only_pages_that_exist():
    sources = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))
    named = {
        (str(source.relative_to(ROOT)), page)
        for source in sources
        if source.suffix in SOURCE_SUFFIXES
        for page in re.findall(r"docs/[\w/-]+\.md", source.read_text())
    }
    assert named
    assert {(source, page) for source, page in named if not (ROOT / page).exists()} == set()

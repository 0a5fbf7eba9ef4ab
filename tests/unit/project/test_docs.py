"""The docs' links lead somewhere, and so do the paths of pages that other files name."""

import os
import re
from pathlib import Path

import pytest

from inferfleet.schemas.config.formats import FORMATS

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TEXT_SUFFIXES = {".py", ".yml", ".yaml", ".conf", ".toml", ".json", ".js", ".html"}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def text_files():
    for folder, folders, names in os.walk(ROOT):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "build"]
        yield from (Path(folder, name) for name in names if Path(name).suffix in TEXT_SUFFIXES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_relative_link_and_anchor_resolves(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


def test_the_readme_links_every_page():
    linked = {ROOT / link.partition("#")[0] for link in relative_links(PAGES[0])}
    assert set(PAGES[1:]) - linked == set()


def test_each_page_that_another_file_names_exists():
    pattern = r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?"
    named = [(file, link) for file in text_files() for link in re.findall(pattern, file.read_text(errors="replace"))]
    assert named and [(file, link) for file, link in named if not resolves(PAGES[0], link)] == []


@pytest.mark.parametrize(
    ("page", "heading", "backend"),
    [("text-generation", "The llm backend", "llm"), ("other-engines", "Other engines", "openai")],
)
def test_no_documented_parameter_of_a_generator_is_reported_as_ignored(page, heading, backend):
    section = prose(ROOT / f"docs/reference/{page}.md").partition(f"# {heading}\n")[2].partition("\n#")[0]
    names = set(re.findall(r"^\| `(\w+)`", section, re.MULTILINE))
    assert len(names) > 5 and names <= FORMATS[backend].parameters

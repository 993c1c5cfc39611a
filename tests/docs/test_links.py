"""Links between the Markdown files lead somewhere. mkdocs checks only those inside `docs/`."""

import re

import pytest

from tests.helpers import ROOT

OUTSIDE_THE_MANUAL = sorted([*ROOT.glob("*.md"), *ROOT.glob("ex*/README.md")])


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def is_broken(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not target.exists():
        return True
    return bool(anchor) and anchor not in anchors_of(target)


@pytest.mark.parametrize("page", OUTSIDE_THE_MANUAL, ids=lambda x: str(x.relative_to(ROOT)))
def test_no_link_is_broken(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    assert [link for link in links if is_broken(link, page)] == []

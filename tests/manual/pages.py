"""The manual's code blocks, and which of them the tests run."""

import re
from typing import NamedTuple

import pytest

from tests.support.needs import ROOT

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]

#: The page and the snippet of each block that a test has asked for.
asked_for = []


class Block(NamedTuple):
    page: str
    language: str
    text: str


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", read(page), re.DOTALL | re.MULTILINE)
    return [Block(page, *each) for each in found]


def find(page, snippet):
    found = [block for block in blocks(page) if snippet in block.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} have {snippet!r}"
    return found[0]


def runs(page, *snippets):
    """Gives a test, as `code`, the block of the page that has the snippet; for several, a list of them."""
    asked_for.extend((page, snippet) for snippet in snippets)
    return pytest.mark.parametrize("code", [(page, snippets)], indirect=True, ids=[page.removeprefix("docs/")])

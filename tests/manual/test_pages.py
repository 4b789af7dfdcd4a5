"""What holds for every page: its code is run, its commands exist and its links lead somewhere."""

import importlib
import pkgutil
import re
import shlex
import tomllib

import click
import pytest

from celery_chains import Cron, InvalidSchedule
from celery_chains.cli import chains
from celery_chains.operations.doctor import CHECKS
from tests import manual
from tests.manual.pages import PAGES, asked_for, blocks, find, read
from tests.support.needs import ROOT

NOT_CODE = ("text", "mermaid")
#: A page, a snippet of one of its blocks, and why no test can run that block.
CANNOT_RUN = [
    ("docs/tutorial.md", "pip install", "It needs a package index. test_package.py installs the wheel."),
    ("docs/deploying.md", "pip install", "It needs a package index and the reader's git host."),
    ("docs/deploying.md", "docker compose", "It needs Docker. test_docker.py runs the services' commands."),
]


def test_every_block_is_run_or_has_a_reason_why_not():
    for module in pkgutil.iter_modules(manual.__path__, "tests.manual."):
        importlib.import_module(module.name)
    known = {find(page, snippet) for page, snippet, *_ in [*asked_for, *CANNOT_RUN]}
    code = [block for page in PAGES for block in blocks(page) if block.language not in NOT_CODE]
    assert [block for block in code if block not in known] == [], "give each a test with @runs, or list it"


def parse(words):
    name, *arguments = shlex.split(words, comments=True)
    command = chains.get_command(None, name)
    assert command, f"There is no command {name}."
    command.make_context(name, arguments)


@pytest.mark.parametrize("name", PAGES)
def test_the_command_line_takes_every_command(name):
    for block in blocks(name):
        for words in re.findall(r"celery -A \S+ chains (.+)", block.text):
            parse(words)
    for words in re.findall(r"`(?:celery (?:-A \S+ )?)?chains ([a-z][^`]*)`", read(name)):
        try:
            parse(words)
        except click.MissingParameter:  # a sentence may name a command without its argument
            assert " " not in words


def test_the_command_lines_page_has_every_command_and_check():
    commands, _, checks = re.findall(r"(?:^\|.*\n)+", read("docs/command-line.md"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", commands)) == set(chains.list_commands(None))
    assert set(re.findall(r"`(\w+)`", " ".join(row.split("|")[1] for row in checks.splitlines()))) == set(CHECKS)


def test_the_extras_to_install_exist():
    extras = tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"]
    named = re.findall(r"celery-chains\[(.*?)\]", "".join(map(read, PAGES)))
    assert named and set(",".join(named).split(",")) <= set(extras)


def test_the_changelog_has_this_release():
    assert f"\n## {tomllib.loads(read('pyproject.toml'))['project']['version']}\n" in read("CHANGELOG.md")


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in read("README.md")] == []


def test_the_expressions_listed_as_refused_are_refused():
    examples = read("docs/schedules.md").split("could be misread is refused")[1].split("##")[0]
    expressions = re.findall(r"`(.+?)`", examples)
    assert expressions
    for expression in expressions:
        with pytest.raises(InvalidSchedule):
            Cron(expression)


def test_every_link_leads_somewhere():
    broken = []
    for page in [*(ROOT / name for name in PAGES), *ROOT.glob("benchmarks/*.md"), *ROOT.glob("tests/*/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            path = page.parent / target if target else page
            if path.exists() and anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                found = anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            else:
                found = path.exists()
            broken += [] if found else [f"{page.name}: {target}#{anchor}"]
    assert broken == []

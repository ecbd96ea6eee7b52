"""The docs say what the code does: generated pages are current, excerpts are real, examples run, and links lead on."""

import re
import runpy
import textwrap
from pathlib import Path

import pytest

import workbench as wb
from tests.common import TINY
from workbench.models.parts import PARTS

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md")), *sorted(ROOT.glob("notebooks/*.ipynb"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(path):
    return path.read_text(encoding="utf-8")


def code_blocks(text):
    return [code for _, code in FENCED.findall(text)]


def anchors(page):
    """As GitHub makes them from the headings, or JupyterLab in a notebook."""
    if page.suffix == ".ipynb":
        return [heading.replace(" ", "-") for heading in re.findall(r'"#+ (.*?)\\n"', read(page))]
    headings = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", read(page)))
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", ["api.md", "settings.md"])
def test_a_generated_page_is_current(name):
    page = runpy.run_path(str(DOCS / "generate.py"))["pages"]()[name]
    assert read(DOCS / name) == page, "Run `make docs`."
    assert not re.search(r" at 0x|<(function|class|preset)|/(home|tmp|Users)/", page) and str(ROOT) not in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", read(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchors(target).count(anchor) == 1, link


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/(\w+\.md)\)", read(ROOT / "README.md"))) == {page.name for page in DOCS.glob("*.md")}


def test_each_excerpt_of_the_update_is_in_the_file_that_its_first_line_names():
    blocks = code_blocks(read(DOCS / "update.md"))
    assert blocks
    for block in blocks:
        name, _, excerpt = block.partition("\n")
        source = read(ROOT / "workbench" / name.removeprefix("# "))
        assert any("\n" + textwrap.indent(excerpt, "    " * depth) in source for depth in range(5)), block


def test_the_table_of_parts_makes_each_as_the_package_does():
    rows = re.findall(r"(?m)^\| `(\w+)` \| `\1\((.*?)\)` \|", read(DOCS / "models.md"))
    assert rows == [(name, arguments) for name, (arguments, _) in PARTS.items()]


@pytest.mark.filterwarnings("error")
def test_the_examples_of_own_parts_train(monkeypatch):
    made, experiment = [], wb.Experiment
    monkeypatch.setattr(wb, "Experiment", lambda *env, **keywords: experiment(*env, **TINY | keywords))
    names = {}
    for block in code_blocks(read(DOCS / "models.md").partition("## Your own parts")[2]):
        exec(block, names)
        if "exp" in names:
            made.append(exp := names.pop("exp"))
            exp.train(updates=3, progress=False)
            episode = exp.record(4, policy="random")
            assert exp.rollout(episode, 2, episode.actions[None]).features.shape[:2] == (1, 4)
    assert {name for exp in made for name in exp.agent.own} == {"model", *PARTS} - {"encoder", "decoder"}

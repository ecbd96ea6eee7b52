import json
import re
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest

import workbench as wb
from workbench.cli.lab import copy_notebooks

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(path.name for path in FOLDER.glob("*.ipynb"))
CHECKS = {
    "04_your_own.ipynb": """
assert exp.evaluate(5).mean() > 15  # random play scores about 0, and perfect play about 25
losses = exp.metrics["loss/extra"].dropna()
assert losses.iloc[-1] < losses.iloc[0] / 2
""",
    "06_inside.ipynb": """
assert results["ball y, trained"] > max(0.7, results["ball y, untrained"] + 0.2)
""",
}
NO_ERRORS = """
from workbench.panels.base import open_panels
assert open_panels and not any(panel.error.value for panel in open_panels)
"""


@pytest.mark.parametrize("name", [name for name in NOTEBOOKS if name < "07"])  # the later ones have tests of their own
@pytest.mark.slow
def test_run_all(name, tmp_path):
    copy_notebooks(tmp_path)
    notebook = nbformat.read(tmp_path / name, 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("lstm.train(updates=500)", "lstm.train(updates=10)")
        cell.source = cell.source.replace("UPDATES = 50", "UPDATES = 1")
        cell.source = cell.source.replace('load("models/pong"', 'load("models/breakout"')  # as its first cell suggests
        cell.source = cell.source.replace("SEED, GAMES = 0, 12", "SEED, GAMES = 0, 4")
    notebook.cells.append(nbformat.v4.new_code_cell(NO_ERRORS + CHECKS.get(name, "")))
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not any(output.get("name") == "stderr" and "Training on" in output.text for output in outputs)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_saved_notebook_is_small_and_shows_pictures_with_no_kernel(name):
    notebook = nbformat.read(FOLDER / name, 4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pictures = [output.get("data", {}).pop("image/png", None) for output in outputs]
    assert any(pictures) and (FOLDER / name).stat().st_size < 500_000
    assert "widgets" not in notebook.metadata and all(output.output_type != "error" for output in outputs)
    assert not re.search(r"widget-view|model not found|/(home|tmp|Users)/", json.dumps(outputs))


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_saved_panel_says_that_it_is_an_example(name):
    """A page that is reloaded before its first save shows these, while the user's own panels run unseen."""
    for cell in nbformat.read(FOLDER / name, 4).cells:
        shown = json.dumps(cell.get("outputs", []))
        if re.search(r"<\w*(Panel|Picker|Viewer|Browser|Explorer)>", shown):
            assert "An example" in shown and "Run this cell" in shown


def test_every_link_leads_to_a_file_beside_the_copies(tmp_path):
    for notebook in copy_notebooks(tmp_path / "copies"):
        links = re.findall(r"\]\((?!https?:)([^)#\s]+)", notebook.read_text(encoding="utf-8"))
        assert [link for link in links if not (notebook.parent / link).exists()] == []


def test_the_model_is_copied_with_the_notebooks_and_never_over_the_users(tmp_path):
    copy_notebooks(tmp_path)
    assert sum(path.stat().st_size for path in (tmp_path / "pong").iterdir()) <= 5e6
    with wb.Experiment.load(tmp_path / "pong", replay=False) as exp:
        assert exp.updates > 0
    shutil.rmtree(tmp_path / "pong")
    (tmp_path / "pong").mkdir()
    copy_notebooks(tmp_path)
    assert not list((tmp_path / "pong").iterdir())

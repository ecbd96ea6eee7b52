"""The study panel, and its notebook in a browser."""

import base64
import io
import json
import re
import time

import ipywidgets as widgets
import nbformat
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.panels.widgets import control, find, text
from tests.studies.scored import scored
from workbench import panels
from workbench.panels import study


def test_the_panel_follows_live_runs_and_keeps_text_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "SECONDS_BETWEEN_READS", 0.01)
    scored(tmp_path / "run", {10: 1}, env="<img src=x>")
    panel = panels.StudyPanel({"<b>": tmp_path}, published=None)
    (table,) = [shown.value for shown in find(panel, widgets.HTML) if "<table" in shown.value]
    assert "&lt;img src=x&gt;" in table and "<b>" not in table
    control(panel, "Follow live runs").click()
    scored(tmp_path / "run", {10: 1, 20: 5})
    deadline = time.monotonic() + 120
    while panel.study.table["iqm"][0] != 3:
        assert time.monotonic() < deadline and not panel.error.value
        time.sleep(0.01)
    panel.close()
    assert Image.open(io.BytesIO(panel.snapshot())).width > 600


def test_the_panel_takes_in_a_seed_that_a_cell_has_added(tmp_path):
    scored(tmp_path / "0", {10: 1})
    panel = panels.StudyPanel(tmp_path)
    scored(tmp_path / "1", {10: 3}, seed=1)
    panel.catch_up()
    assert panel.study.table[["seeds", "iqm"]].values.tolist() == [[2, 2]]


def test_published_scores_show_only_where_they_apply(tmp_path):
    scored(tmp_path / "run", {100: 1}, env="ALE/Pong-v5")
    (path := tmp_path / "scores.json").write_text(json.dumps([dict(task="atari_pong", seed=0, xs=[400], ys=[2])]))
    panel = panels.StudyPanel(tmp_path, published=path)
    assert list(panel.study.table["iqm"]) == [1, 2]
    find(panel, widgets.Dropdown)[1].value = "seconds"
    assert list(panel.study.table["seconds"]) == [10] and not panel.error.value
    download = base64.b64decode(re.search(r'data:text/csv;base64,([^"]+)', text(panel))[1])
    assert list(pd.read_csv(io.BytesIO(download))["seconds"]) == [10]
    panel.close()


@pytest.mark.slow
def test_the_notebook_on_a_short_budget(lab):
    path = lab.folder / "07_study.ipynb"
    notebook = nbformat.read(path, 4)
    (budget,) = [cell for cell in notebook.cells if re.search(r"^STEPS = ", cell.source, re.MULTILINE)]
    budget.source += "\nSTEPS, SEEDS = 400, [0, 1]"
    nbformat.write(notebook, path)
    page = lab.open(path.name)
    lab.run_all()
    panel = page.locator(".wb-panel")
    expect(panel.locator("tbody tr")).to_have_count(2)
    expect(panel).to_contain_text("Too few seeds: 2")
    expect(lab.cell(3).locator(".jp-OutputArea")).to_contain_text("The intervals")
    assert (lab.folder / "runs/heads/curves.pdf").read_bytes().startswith(b"%PDF")

    with page.expect_download() as download:
        panel.get_by_text("Download CSV").click()
    curves = pd.read_csv(download.value.path())
    assert curves["group"].nunique() == 2 and (curves["steps"] > 0).all() and (curves["seeds"] == 2).all()
    panel.locator("select").nth(1).select_option(label="wall time")
    expect(panel).to_contain_text("at seconds")

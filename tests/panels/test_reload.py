"""Reloading the page leaves the kernel, and so the panels, running."""

import nbformat
import pytest
from playwright.sync_api import expect

TRAINING, VIEWER, DREAM, PLAY = range(4)
CELLS = [
    "import workbench as wb\nfrom workbench import panels\n"
    "training = panels.TrainingPanel(wb.Experiment('Pendulum-v1', size='nano'), 600, folder=None)\ntraining",
    "panels.LatentsPanel(training, steps=30)",
    "panels.DreamPanel(training, steps=30)",
    "panels.PlayPanel(training, fps=5)",
]


@pytest.mark.slow
def test_panels_stay_live_after_a_rerun_and_a_reload(lab):
    page = lab.open("reload.ipynb", CELLS)
    lab.run_all()
    lab.run_cell(VIEWER)
    training, viewer, dream, play = map(lab.cell, (TRAINING, VIEWER, DREAM, PLAY))
    training.get_by_role("button", name="Start training").click()
    play.get_by_role("button", name="Play").click()
    expect(play.locator(".wb-caption")).to_contain_text("dreaming for")

    def saved_pictures():
        lab.command("docmanager:save")
        cells = nbformat.read(lab.folder / "reload.ipynb", 4).cells
        return [cells[number].outputs[-1].data["image/png"] for number in (TRAINING, VIEWER, DREAM)]

    before = saved_pictures()
    for _ in range(3):  # now and then JupyterLab looks for a cell's widget before it has fetched them from the kernel
        page.reload()
        expect(page.locator(".wb-panel").or_(page.get_by_text("model not found"))).to_have_count(len(CELLS))
        if page.locator(".wb-panel").count() == len(CELLS):
            break

    expect(play.get_by_role("button", name="Play")).to_be_enabled()
    training.get_by_role("button", name="Stop").click()
    expect(training.locator(".wb-status")).to_contain_text("Stopped at")
    jump = viewer.locator("button", has_text="Step").first
    jump.click()
    expect(viewer).to_contain_text(f"{jump.inner_text().strip()}: surprise")
    box = dream.locator(".wb-panel").get_by_role("textbox", name="action")
    box.fill("1*3 -1")
    box.press("Enter")
    expect(dream).to_contain_text("Not an error")
    play.get_by_role("button", name="New game").click()
    expect(play.locator(".wb-caption")).to_contain_text("Step 0 ")
    assert [old != new for old, new in zip(before, saved_pictures(), strict=True)] == [True] * 3

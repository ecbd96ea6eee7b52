"""The main path, as a user takes it."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

PICKER, TRAINING, VIEWER, SUMMARY, RUNS, BOTH = range(6)


def pixels(locator):
    png = base64.b64decode(locator.get_attribute("src").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), float)


def train_until(cell, updates):
    cell.get_by_role("button", name="Start training").click()
    expect(cell.locator(".wb-status")).to_contain_text(re.compile(rf"Training on .* {updates} updates"))
    cell.get_by_role("button", name="Stop").click()
    expect(cell.get_by_role("button", name="Start training")).to_be_enabled()
    return cell.locator(".wb-status").inner_text()


@pytest.mark.slow
def test_pick_train_stop_scrub_and_restart(lab):
    page = lab.open("01_start.ipynb")
    lab.run_all()
    training, viewer = lab.cell(TRAINING), lab.cell(VIEWER)

    lab.pick("breakout")
    expect(training).to_contain_text("Experiment on ALE/Breakout-v5")
    real, reconstructed = (training.locator(".wb-stage img").nth(index) for index in range(2))
    error_before = np.abs(pixels(real) - pixels(reconstructed)).mean()
    stopped = train_until(training, r"[1-9][\d,]+")
    assert stopped.startswith("Stopped at")
    assert np.abs(pixels(real) - pixels(reconstructed)).mean() < error_before / 5
    for shown in "not DreamerV3's RSSM", "Saved in runs/ALE-Breakout-v5/grid-1", "of small things drawn", "Dreamed":
        expect(training).to_contain_text(shown)
    assert training.locator(".wb-line").count() >= 3  # no game may have ended, to give a score
    expect(training).to_contain_text("At 1, only the average is learned.")
    training.get_by_label("All metrics").check()
    expect(training).to_contain_text("Policy entropy")

    expect(viewer).to_contain_text("updates: relative error")
    frame = viewer.locator(".wb-stage img").first
    before = frame.get_attribute("src")
    viewer.get_by_role("slider").press("Home")
    expect(frame).not_to_have_attribute("src", before)

    lab.run_cell(TRAINING)  # keeps the model
    expect(training.locator(".wb-status")).to_have_text(stopped)
    lab.run_cell(BOTH)
    expect(lab.cell(BOTH).locator(".jp-RenderedImage img")).to_have_count(1)

    lab.pick("cartpole")
    expect(viewer).to_contain_text("observation[3]")
    expect(viewer).to_contain_text("untrained")
    stopped = train_until(training, r"[1-9][\d,]*")
    expect(viewer).to_contain_text("updates: relative error")
    lab.run_cell(SUMMARY)
    expect(lab.cell(SUMMARY)).to_contain_text("Experiment on CartPole-v1")

    # The old panels own up to a restart, and Run All comes back to the same run.
    page.evaluate("() => window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(training).to_contain_text("kernel is gone")
    lab.wait_until_idle()
    lab.run_all()
    expect(page.locator(".wb-gone")).to_have_count(0)
    expect(training.locator(".wb-status")).to_have_text(stopped)
    expect(lab.cell(RUNS)).to_contain_text("holds 2 runs")
    assert page.locator(".wb-error").count() == 0

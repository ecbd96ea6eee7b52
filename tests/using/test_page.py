"""The exported page, in a real browser."""

import base64
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import workbench as wb
from tests.common import tiny
from tests.models.test_grid import Catch
from tests.models.test_tiles import trained
from tests.panels.conftest import browser  # noqa: F401
from workbench.models import rng

MODELS = Path(__file__).parents[2] / "notebooks" / "models"
DREAMT = """([luck, plan]) => {
  const copy = new Dream(model, () => luck);
  copy.reset(0, plan[0].length);
  return plan.map((action) => [copy.step(action), btoa(String.fromCharCode(...copy.picture().data))]);
}"""


def opened(browser, path, **options):  # noqa: F811
    page, problems = browser.new_context(offline=True, **options).new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
    page.goto(path.as_uri())
    return page, problems


@pytest.mark.slow
@pytest.mark.parametrize("game, luck", [("pong", 0.3), ("breakout", 0.7)])
def test_the_page_dreams_what_pytorch_does(browser, tmp_path, monkeypatch, game, luck):  # noqa: F811
    exp = wb.Experiment.load(MODELS / game, replay=False, device="cpu")
    path, space = exp.export(tmp_path / "play.html"), exp.agent.actions
    assert path.stat().st_size < 5e6
    episode = exp.record(80, seed=0, policy="random")
    monkeypatch.setattr(rng, "uniform", lambda shape, device: torch.full(shape, luck))
    ours, future = exp.imagine(episode, 0, actions=episode.actions), exp.rollout(episode, 0, episode.actions[None])
    page, problems = opened(browser, path)
    outcomes, pictures = zip(*page.evaluate(DREAMT, [luck, space.from_env(episode.actions).tolist()]), strict=True)
    assert len(np.unique(ours.observations, axis=0)) > 20 and not problems
    drawn = np.frombuffer(b"".join(map(base64.b64decode, pictures)), np.uint8).reshape(-1, 64, 64, 4)
    np.testing.assert_array_equal(drawn[..., :3], ours.observations[1:])
    np.testing.assert_allclose([x["reward"] for x in outcomes], ours.rewards)
    np.testing.assert_allclose([x["ending"] for x in outcomes], 1 - future.continues[0], rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_keys_and_touch_move_the_paddle(browser, tmp_path):  # noqa: F811
    path = wb.Experiment.load(MODELS / "pong", replay=False, device="cpu").export(tmp_path / "play.html")
    page, problems = opened(browser, path, has_touch=True, viewport={"width": 360, "height": 640})
    status = page.locator("#status")
    paddle = """() => {
      const { data } = canvas.getContext("2d").getImageData(56, 12, 1, 46);
      return [...Array(46).keys()].filter((row) => data[4 * row] < 120 && data[4 * row + 1] > 150);
    }"""
    expect(status).to_contain_text("Step 0 ")
    for key, there in ("ArrowUp", "row < 6"), ("ArrowDown", "row > 40"):
        page.keyboard.down(key)
        for _ in range(200):
            if arrived := page.evaluate(f"({paddle})().some((row) => {there})"):
                break
            page.wait_for_timeout(100)
        assert arrived
        page.keyboard.up(key)
    page.keyboard.press("Enter")
    expect(status).to_contain_text("press a key")
    page.get_by_role("button", name="New game").tap()
    expect(status).to_contain_text("Step 0 ")
    page.get_by_role("button", name="↑").tap()
    expect(status).to_have_text(re.compile(r"Step [1-9]\d"))
    assert page.evaluate("dream.actions.length") == 2 and not problems
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("#keys button").all_inner_texts() == ["↑", "↓", "Fire"]

    path = wb.Experiment.load(MODELS / "breakout", replay=False, device="cpu").export(path)
    page.reload()
    assert page.locator("#keys button").all_inner_texts() == ["←", "→", "Fire"]
    page.locator("canvas").tap()
    expect(status).to_have_text(re.compile(r"Step [1-9]"))
    assert "Download" not in page.inner_text("body")
    shown = opened(browser, path, java_script_enabled=False)[0].inner_text("body")  # as JupyterLab shows it
    assert "Download the file" in shown and "New game" not in shown


@pytest.mark.slow
def test_the_title_and_labels_stay_text(browser, tmp_path):  # noqa: F811
    class Named(Catch):
        def get_action_meanings(self):
            return ["</script><b>x", "NOOP", "<!--<script>$data"]

    title = "</title><script>document.write('x')</script> & $model é"
    page, problems = opened(browser, trained(Named).export(tmp_path / "a" / "play.HTML", title))
    assert page.title() == page.locator("h1").inner_text() == title
    assert page.locator("#keys button").all_inner_texts() == Named().get_action_meanings()
    page.get_by_role("button", name="</script><b>x").click()
    expect(page.locator("#status")).not_to_contain_text("Step 0 ")
    assert not problems and not page.locator("b").count()


def test_what_cannot_be_exported_is_refused(tmp_path):
    with pytest.raises(ValueError, match="preset='tiles'"):
        tiny().export(tmp_path / "play.html")
    with pytest.raises(ValueError, match=r"\.html, \.onnx"):
        trained().export(tmp_path / "play.txt")
    assert not list(tmp_path.iterdir())

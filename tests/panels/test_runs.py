"""What a panel trains is on disk. A new panel stands for a new kernel, since it shares nothing with the earlier one."""

import json
import re
import shutil
import time
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec

import workbench as wb
from tests.common import TINY, nested_pendulum, same_weights, tiny, trained
from tests.models import test_tiles
from tests.panels.widgets import control, text, train_a_little
from tests.test_from_data import logs, offline
from workbench import panels, views
from workbench.panels import session

SMALL = {name: value for name, value in TINY.items() if name != "size"}  # which leaves the networks to the model


def on(name=None, **options):
    picker = panels.EnvironmentPicker(name)
    return picker, panels.TrainingPanel(picker, **TINY | options)


def folders():
    return sorted(path.as_posix() for path in panels.saved_runs()["folder"])


def register(monkeypatch, name, make):
    monkeypatch.setitem(gym.registry, name, EnvSpec(name, lambda **_: make(), disable_env_checker=True))


@pytest.mark.slow
def test_a_new_kernel_carries_on_and_starting_afresh_keeps_the_old_run():
    picker, panel = on("cartpole")
    assert not Path("runs").exists()
    train_a_little(panel)
    picker.value = "pendulum"
    first = train_a_little(panel)
    cartpole, pendulum = folders()
    assert cartpole.startswith("runs/CartPole-v1/quick-") and f"Saved in <code>{pendulum}</code>" in text(panel)

    picker, panel = on()
    assert picker.value == "Pendulum-v1" and panel.experiment is not first
    assert panel.experiment.steps == first.steps and same_weights(panel.experiment, first)
    carried = train_a_little(panel)
    assert carried.updates > first.updates and folders() == [cartpole, pendulum]

    fresh = train_a_little(panel, "Start afresh")
    assert fresh is not carried and folders() == [cartpole, pendulum, pendulum[:-1] + "2"]
    assert same_weights(wb.Experiment.load(pendulum), carried)
    assert (carried.settings.seed, fresh.settings.seed, on()[1].experiment.settings.seed) == (0, 1, 1)
    assert f"<code>{folders()[-1]}</code>" in text(on()[1])
    assert on(lr=0.01)[1].experiment.steps == 0  # other options are another run


def test_a_panel_catches_up_with_what_a_cell_has_trained():
    panel = panels.TrainingPanel(exp := tiny())
    exp.train(updates=2, progress=False)
    panel.catch_up()
    assert "Stopped at" in text(panel) and "after 2 updates" in text(panel)


def test_a_double_click_on_start_afresh_makes_one_run():
    _, panel = on("cartpole")
    train_a_little(panel)
    control(panel, "Start afresh").click()
    fresh = panel.experiment
    assert train_a_little(panel, "Start afresh") is fresh and len(folders()) == 2


def test_the_score_is_the_first_curve_or_says_why_there_is_none():
    panel = panels.TrainingPanel(exp := tiny(folder="runs/a"))
    exp.train(steps=1, progress=False)
    panel.catch_up()
    assert "No training game has ended yet" in text(panel) and re.search(r"at 1 step \([\d.]+ MB\)", text(panel))
    exp.train(steps=80, progress=False)
    panel.catch_up()
    titles = re.findall(r"<div>(Score|Relative error|\w+ loss)</div>", text(panel))
    assert titles == ["Score", "Relative error", "Reconstruction loss", "Dynamics loss"] and exp.status() in text(panel)
    assert re.search("(?s)>Score<.*The agent plays.*<img.*observation\\[0\\]", text(panel))
    assert text(panel).count("observation[") == 4 and not re.search("Atari|frame|background", text(panel))


def test_the_tile_models_panel_leads_with_the_error_of_its_dreams():
    panel = panels.TrainingPanel(exp := test_tiles.trained())
    error = exp.metrics["dream_error"].dropna().item()
    assert error > 0.1 and f"ahead: error {error:.2f}" in panel.stage.view.text[0]
    assert "Dream error" in text(panel) and "elative error" not in text(panel)


def test_a_model_that_cannot_draw_still_trains_and_shows_its_curves_and_advice(monkeypatch):
    def refuse(*_):
        raise ValueError("This model has no decoder.")

    monkeypatch.setattr(views, "reconstruction", refuse)
    monkeypatch.setattr(exp := tiny(), "advice", lambda: {"odd": "Lower <lr>."})
    train_a_little(panel := panels.TrainingPanel(exp))
    assert all(shown in text(panel) for shown in ("has no decoder", "Dynamics loss", "Lower &lt;lr&gt;."))


def test_a_run_is_saved_while_it_trains(monkeypatch):
    monkeypatch.setattr(session, "SECONDS_BETWEEN_SAVES", 0)
    _, panel = on("cartpole")
    train_a_little(panel, until=folders)


def test_a_folder_that_holds_a_run_carries_on_and_takes_other_environments_too(monkeypatch):
    register(monkeypatch, "Nested-v0", nested_pendulum)
    old = trained("Nested-v0", folder="runs/x")
    picker = panels.EnvironmentPicker(folder="runs/x")
    panel = panels.TrainingPanel(picker, folder="runs/x", **TINY)
    assert same_weights(panel.experiment, old)
    updates = train_a_little(panel).updates
    picker.value = "cartpole"
    train_a_little(panel)
    assert wb.Experiment.load("runs/x").updates == updates and folders()[1].startswith("runs/x/CartPole-v1/")


def test_start_goes_on_from_what_another_kernel_has_saved():
    one, other = on("cartpole")[1], on("cartpole")[1]
    updates = train_a_little(other).updates
    assert train_a_little(one, until=lambda: one.experiment.updates > updates).metrics["update"].max() > updates


def test_an_experiment_with_no_folder_is_copied_unless_that_is_declined():
    train_a_little(panels.TrainingPanel(tiny(), folder=None))
    assert not Path("runs").exists()
    panel = panels.TrainingPanel(tiny())
    train_a_little(panel)
    exp = train_a_little(panel)
    assert folders() == ["runs/CartPole-v1/copy-1"] and folders()[0] in text(panel)
    assert same_weights(tiny(folder=folders()[0]), exp)


@pytest.mark.slow
def test_the_model_menu_leads_with_grid_for_images_and_comes_back_on_the_last_used(monkeypatch):
    register(monkeypatch, "Nested-v0", nested_pendulum)
    picker = panels.EnvironmentPicker("Nested-v0")
    panel = panels.TrainingPanel(picker, **SMALL)
    grid, dream = panel.experiment, panels.DreamPanel(panel, steps=8)
    assert grid.settings.model == "grid" and "not DreamerV3" in text(panel) and "Dreamed" in text(panel)
    control(panel, "Model").value = "quick"
    assert train_a_little(panel).settings.model == "rssm" and "not DreamerV3" not in text(panel)
    assert f"after {panel.experiment.updates} update" in text(dream)
    control(panel, "Model").value = "grid"
    assert panel.experiment is panel.experiments["grid"] is grid and panel.experiments["quick"].updates > 0
    assert control(panels.TrainingPanel(picker, **SMALL), "Model").value == "quick"
    assert panels.TrainingPanel(picker, preset="grid", **SMALL).experiment.settings.model == "grid"
    picker.value = "cartpole"
    assert list(control(panel, "Model").options.values()) == ["quick"] and panel.error.value == ""


def test_a_damaged_run_says_so_and_leaves_a_way_to_start_afresh():
    train_a_little(on("cartpole")[1])
    (state,) = Path("runs").rglob("state-*")
    state.write_bytes(b"cut short")
    _, panel = on()
    viewer = panels.ReconstructionViewer(panel)
    assert "damaged" in panel.error.value and "damaged" in viewer.error.value
    control(panel, "Start afresh").click()
    panel.stop()
    assert panel.error.value == viewer.error.value == "" and state.read_bytes() == b"cut short"


def test_an_environment_that_cannot_be_trained_hides_the_earlier_one(monkeypatch):
    def unbounded():
        return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), abs, gym.spaces.Box(-1, float("inf"), (1,)))

    register(monkeypatch, "Unbounded-v0", unbounded)
    picker, panel = on("cartpole")
    both = [panel, panels.ReconstructionViewer(panel, steps=5)]
    picker.value = "unbounded"
    for each in both:
        control(each, "Export PNG").click()
        assert each.error.value and "wb-failed" in each.widget.children[-1]._dom_classes
    assert not Path("exports").exists()
    picker.value = "cartpole"
    assert not any(each.error.value or "wb-failed" in each.widget.children[-1]._dom_classes for each in both)


@pytest.mark.parametrize("name", ["../../<b>up", "..", "a\\b:c*"])
def test_a_name_stays_inside_the_folder(name):
    def make():
        return gym.make("CartPole-v1")

    make.__name__ = name
    panel = panels.TrainingPanel(tiny(make), folder="<i>")
    train_a_little(panel)
    (index,) = Path("<i>").glob("*/*/run.json")
    assert not set(index.parts[1]) & set("<>\\:*") and "<i>" not in text(panel) + text(panels.RunBrowser(panel))


def test_the_browser_lists_every_run_and_opens_it_or_says_why_not():
    exp = tiny(folder="runs/deep/<b>")
    exp.train(steps=80, progress=False)
    wb.Experiment(nested_pendulum, "grid", folder="runs/own", **SMALL).train(updates=1, progress=False)
    shutil.copytree("runs/own", "runs/broken")
    Path("runs/broken/run.json").write_text(json.dumps({"format": 2}))
    browser = panels.RunBrowser()
    rows = browser.table.set_index(browser.table["folder"].map(lambda path: path.name))
    assert rows.index[0] == "broken" and "damaged" in rows.problem["broken"] and "&lt;b&gt;" in text(browser)
    assert rows.loc["<b>", ["env", "model", "steps"]].tolist() == ["CartPole-v1", "quick", 80]
    assert rows.score["<b>"] == pytest.approx(exp.metrics["score"].mean())

    control(browser, "Run").label = "runs/deep/<b>"
    for button, shown in ("Open dream", "seen by the model after"), ("Open latents", "Surprise"):
        control(browser, button).click()
        assert shown in text(browser) and same_weights(browser.experiment, exp) and browser.error.value == ""
    control(browser, "Run").label = "runs/own"
    control(browser, "Open dream").click()
    assert "RunBrowser(folder, env=...)" in browser.error.value and "Surprise" not in text(browser)

    browser = panels.RunBrowser("runs/own", env=nested_pendulum)
    for button in "Open dream", "Open latents":
        control(browser, button).click()
        assert browser.experiment.updates == 1 and browser.error.value == ""


@pytest.mark.slow
def test_a_new_kernel_has_both_models_and_their_measures():
    options = dict(seconds=1, prefill=16, envs=1, batch_size=2, env_options={"max_episode_steps": 30})
    first = panels.TrainingPanel(panels.EnvironmentPicker("pong"), **options)
    for preset in "quick", "grid":
        first.session.open(first.session.env, preset)
        first.experiment.train(updates=1, progress=False)
        first.catch_up()
        first.experiment.train(updates=1, progress=False)
    first.close()
    second = panels.TrainingPanel(panels.EnvironmentPicker("pong"), **options)
    assert second.session.preset == "grid" and second.experiments.keys() == {"quick", "grid"}
    assert all(exp.metrics.dropna(subset="relative_error")["update"].min() == 1 for exp in second.experiments.values())


def test_the_browser_trains_a_run_further_and_deletes_it_once_that_is_confirmed():
    trained(folder="runs/a")
    Path("runs/a/notes.txt").write_text("mine")
    browser = panels.RunBrowser()
    control(browser, "Train further").click()
    assert browser.experiment.folder.name == "a" and "Start training carries on" in text(browser)
    control(browser, "Delete…").click()
    control(browser, "Keep it").click()
    assert len(panels.saved_runs()) == 1
    control(browser, "Delete…").click()
    control(browser, "Delete runs/a for good").click()
    assert browser.table.empty and [path.name for path in Path("runs/a").iterdir()] == ["notes.txt"]


def delete(browser, path):
    control(browser, "Run").label = path
    control(browser, "Delete…").click()
    control(browser, f"Delete {path} for good").click()


@pytest.mark.parametrize("how", ["in the browser", "with a file of one's own left", "by hand"])
def test_a_deleted_run_stays_deleted(how):
    _, panel = on("cartpole")
    old, browser = train_a_little(panel), panels.RunBrowser()
    if how == "with a file of one's own left":
        (old.folder / "notes.txt").touch()
    if how == "by hand":
        shutil.rmtree(old.folder)
    else:
        delete(browser, *folders())
        assert "The model is untrained" in text(panel) and not folders()
    fresh = train_a_little(panel, "Start afresh")
    assert fresh is not old and panels.saved_runs()["folder"].map(Path.resolve).tolist() == [fresh.folder]


def test_training_in_the_browser_goes_on_whatever_else_is_pressed():
    for name in "ab":
        trained(folder=f"runs/{name}")
    browser = panels.RunBrowser()
    control(browser, "Train further").click()
    control(browser, "Start training").click()
    while browser.experiment.updates == 5:
        time.sleep(0.01)
    delete(browser, "runs/a")
    assert folders() == ["runs/b"] and browser.error.value == ""
    for press in lambda: delete(browser, "runs/b"), control(browser, "Open dream").click:
        press()
        assert (
            "Stop" in browser.error.value
            and "Training on" in text(browser)
            and control(browser, "Stop").disabled is False
        )
    browser.stop()
    assert browser.table["updates"].item() == browser.experiment.updates > 5


def test_training_further_keeps_the_table_and_the_main_panel_current():
    _, panel = on("cartpole")
    exp, browser = train_a_little(panel), panels.RunBrowser(panel)
    before = exp.steps
    control(browser, "Train further").click()
    control(browser, "Start training").click()
    while browser.experiment.steps == before:
        time.sleep(0.01)
    browser.stop()
    assert browser.table["steps"].item() == panel.experiment.steps > before
    assert f"Stopped at {browser.experiment.status()}" in text(panel)


def test_the_browser_counts_a_run_on_recordings_in_updates():
    offline(logs(), folder="runs/logs")
    control(browser := panels.RunBrowser(), "Open dream").click()
    assert "<td>3 updates</td>" in text(browser) and "at 3 updates" in text(browser) and "0 steps" not in text(browser)

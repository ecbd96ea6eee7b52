import html

import gymnasium as gym
import ipywidgets as widgets
import numpy as np
import pytest
from ipywidgets.widgets import widget, widget_link

import workbench as wb
from tests.common import TINY, nested_pendulum, same_weights, tiny, trained
from tests.models.test_whole_model import Latent
from tests.panels.lab import ROOT
from tests.panels.widgets import control, find, text, wait_for
from workbench import panels
from workbench.panels import play

LOOKING = [panels.ReconstructionViewer, panels.WatchPanel, panels.DreamPanel, panels.LatentsPanel]
NAME = "<script>$\\nonsense$"


def odd_names():
    env = gym.make("CartPole-v1", max_episode_steps=12)
    picture = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    space = gym.spaces.Dict({NAME: env.observation_space, NAME + "1": picture, NAME + "2": picture})
    env.unwrapped.get_action_meanings = lambda: [NAME, "other"]
    blank = np.zeros(picture.shape, np.uint8)
    return gym.wrappers.TransformObservation(env, lambda x: {NAME: x, NAME + "1": blank, NAME + "2": blank}, space)


@pytest.mark.parametrize("kind", [*LOOKING, panels.TrainingPanel])
@pytest.mark.slow
def test_names_stay_text_and_export_never_overwrites(kind, tmp_path):
    panel = kind(trained(odd_names, 1))
    markup = text(panel)
    assert "&lt;script&gt;" in markup and "<script>" not in markup
    for _ in range(2):
        control(panel, "Export PNG").click()
    assert panel.error.value == "" and len(list(tmp_path.glob("exports/*.png"))) == 2
    panel.close()


@pytest.mark.slow
def test_panels_follow_the_picker_from_images_to_vectors():
    picker = panels.EnvironmentPicker("pong")
    training = panels.TrainingPanel(picker, **TINY)
    followers = [kind(training, steps=12) for kind in LOOKING] + [game := panels.PlayPanel(training)]
    control(followers[2], "action").value = "LEFT"
    training.experiment.close()
    pong, picker.value = game.play, "pendulum"
    assert [panel.error.value for panel in (training, *followers)] == [""] * 6
    assert all(len(panel.view.traces) == 3 for panel in followers[:-1]) and pong.closed
    control(game, "action").value = 1.5
    control(game, "Step").click()
    assert game.episodes[0].actions.tolist() == [[1.5]] and game.episodes[0].terminated is False
    for panel in *followers, training, picker:
        panel.close()


def test_multi_part_actions_are_edited_one_line_each():
    panel = panels.DreamPanel(trained(nested_pendulum, 1))
    control(panel, "Dream for").value = 3
    control(panel, "sign").value, control(panel, "torque").value = "1 -1", "0.5*2 2"
    actions = panel.view.futures[0].actions
    assert actions["sign"].tolist() == [1, -1, -1] and actions["torque"].tolist() == [[0.5], [0.5], [2]]
    control(panel, "Actions").value, control(panel, "Observe up to step").value = "recorded", 29
    assert len(panel.view.futures[0]) == 1 and panel.error.value == ""
    panel.close()


def test_typed_actions_are_kept_and_a_bad_or_long_one_is_never_passed_over(tmp_path):
    panel = panels.DreamPanel(tiny("Pendulum-v1"), steps=10)
    box, mode = control(panel, "action"), control(panel, "Actions")
    assert "The recording ends after 6 of" in text(panel)
    box.value = "2*3 -1*20"
    assert "first 15 of your 23 actions" in text(panel)
    mode.value = "recorded"
    assert box.value != "2*3 -1*20"
    mode.value = "edited"
    assert box.value == "2*3 -1*20" and panel.view.futures[0].actions[2:4].tolist() == [[2], [-1]]

    box.value = "sideways"
    for button in "Export PNG", "New episode", "Export GIF":
        control(panel, button).click()
        assert "sideways" in panel.error.value and not (tmp_path / "exports").exists()
    box.value = "1"
    control(panel, "Export PNG").click()
    assert panel.error.value == "" and "Only the first" not in text(panel) and (tmp_path / "exports").exists()
    box.value = " "
    assert panel.error.value == "" and mode.value == "recorded" and box.value.strip()


def test_a_new_dream_is_wholly_of_the_model_as_it_is_now():
    exp = trained("Pendulum-v1", 1)
    panel = panels.DreamPanel(exp, steps=20)
    before = panel.view.charts[1].lines["dream"]
    exp.train(updates=1, progress=False)
    control(panel, "Sample again").click()
    assert "after 2 updates" in text(panel) and not np.array_equal(panel.view.charts[1].lines["dream"], before)


def test_training_through_the_panel_is_the_same_training():
    watched, plain = tiny(), tiny()
    panel = panels.TrainingPanel(watched, seconds=600)
    viewer = panels.DreamPanel(panel)
    panel.start()
    while panel.worker.running and watched.updates < 3:
        control(viewer, "New episode").click()
    panel.stop()
    plain.train(steps=watched.steps, progress=False, callback=lambda: plain.updates < watched.updates or plain.stop())
    assert watched.updates == plain.updates > 0 and same_weights(watched, plain)
    assert panel.error.value == viewer.error.value == ""
    viewer.close()
    panel.close()


def test_a_model_that_lacks_networks_shows_its_curves_and_the_other_panels_say_so():
    class Drawing(Latent):
        def predict_observation(self, features):
            return features[..., :4]

    exp = trained(model=Drawing)
    assert all(kind(exp).error.value == "" for kind in (panels.TrainingPanel, panels.DreamPanel, panels.PlayPanel))
    assert "needs a model's actor" in html.unescape(panels.WatchPanel(exp).error.value)
    training = panels.TrainingPanel(trained(model=Latent))
    assert training.error.value == "" and "loss" in text(training) and training.snapshot()
    for kind in panels.ReconstructionViewer, panels.DreamPanel, panels.PlayPanel:
        assert "needs a model's decoder" in html.unescape(kind(training).error.value)
    assert "needs a method latents" in panels.LatentsPanel(training).error.value


@pytest.mark.parametrize("kind", [panels.ReconstructionViewer, panels.CellsPanel])
def test_a_closed_panel_leaves_no_link_that_would_break_a_reload(kind):
    panel = kind(tiny(nested_pendulum, preset="grid", size="grid"))
    assert panel.error.value == ""
    panel.close()
    assert not any(isinstance(left, widget_link.Link) for left in widget._instances.values())


def test_cells_are_edited_in_the_order_of_the_clicks():
    panel = panels.CellsPanel(trained(nested_pendulum, preset="grid", size="grid"), steps=10)
    (tool,), (board,) = find(panel, widgets.ToggleButtons), find(panel, widgets.GridBox)
    erased = panel.view.edit(5, erase=[(0, 0)], steps=40).observations["picture"]
    tool.value = "Copy"
    board.children[-1].click()
    board.children[0].click()
    copied, tool.value = panel.edited.observations["picture"], "Erase"
    board.children[0].click()
    assert np.array_equal(panel.edited.observations["picture"], erased) and not np.array_equal(copied, erased)


def test_play_pauses_when_the_game_ends():
    panel = panels.PlayPanel(tiny(lambda: gym.make("CartPole-v1", max_episode_steps=3)), fps=60)
    control(panel, "Play").click()
    wait_for(panel.worker)
    assert "Step 3 · game over" in text(panel) and len(panel.episodes) == 1


def test_the_dream_of_a_second_game_of_pong_has_a_paddle():
    panel = panels.PlayPanel(wb.Experiment.load(ROOT / "notebooks/pong", replay=False))
    for button in "New game", *["Step"] * 5:
        control(panel, button).click()
    assert panel.play.dreamed[28:36, 55:58, 1].max() > 150  # green


def test_a_game_that_no_browser_paints_waits_and_then_pauses(monkeypatch):
    monkeypatch.setattr(play, "PATIENCE", 2)
    panel = panels.PlayPanel(tiny("Pendulum-v1"), fps=60)
    control(panel, "Play").click()
    wait_for(panel.worker)
    assert not panel.worker.running and len(panel.episodes[0]) == 2 * play.RECEIPT_EVERY
    panel.close()

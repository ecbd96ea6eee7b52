import re

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec

from tests.panels.widgets import control, pictures, text
from workbench.panels.picker import EnvironmentPicker


@pytest.fixture
def picker():
    panel = EnvironmentPicker()
    yield panel
    panel.close()


def box(picker):
    return control(picker, "Environment")


def shapes(picker):
    return [picture.shape for picture in pictures(picker)]


def test_typing_a_loose_name_changes_the_value_and_the_preview(picker):
    heard = []
    picker.on_change(heard.append)
    assert picker.value == "ALE/Pong-v5" and "(64, 64, 3)" in text(picker)
    assert shapes(picker) == [(210, 160, 3)] + [(64, 64, 3)] * 4
    before = picker.snapshot()
    for typed in ("cartpole", "CartPole", ""):
        box(picker).value = typed
        assert picker.value == box(picker).value == "CartPole-v1"
    assert heard == ["CartPole-v1"]
    assert "Step 3" in text(picker) and shapes(picker) == [(400, 600, 3)]
    assert "Screen" in text(picker) and "The agent sees" not in text(picker)
    assert picker.snapshot() != before


@pytest.mark.parametrize(
    ("typed", "message"), [("<i>pong2", "Did you mean ALE/Pong-v5"), ("absent", "absent_simulator")]
)
def test_errors_show_in_the_panel_and_change_nothing(picker, monkeypatch, typed, message):
    monkeypatch.setitem(gym.registry, "Absent-v0", EnvSpec("Absent-v0", "absent_simulator:Env"))
    before = picker.snapshot()
    box(picker).value = typed
    assert message in picker.error.value and "<i>" not in picker.error.value
    assert not re.search("Error:|--import", picker.error.value.partition("</summary>")[0])
    with pytest.raises((ValueError, RuntimeError)):
        picker.value = typed
    assert (picker.value, box(picker).value, picker.snapshot()) == ("ALE/Pong-v5", "ALE/Pong-v5", before)


def test_an_environment_registered_later_that_cannot_render(picker, monkeypatch):
    class Sign(gym.Env):
        observation_space = gym.spaces.Dict(text=gym.spaces.Text(3, charset="<b>"))
        action_space = gym.spaces.MultiBinary(2)

        def reset(self, *, seed=None, options=None):
            return {"text": "<b>"}, {}

        def step(self, action):
            return {"text": "b"}, 0.0, True, False, {}

    monkeypatch.setitem(gym.registry, "Sign-v0", EnvSpec("Sign-v0", Sign))
    picker.value = "sign"
    assert "Sign-v0" in box(picker).options
    assert "&lt;b&gt;" in text(picker) and "<b>" not in text(picker)
    assert picker.snapshot().startswith(b"\x89PNG")


def test_a_closed_picker_keeps_its_value(picker):
    picker.close()
    with pytest.raises(RuntimeError, match="closed"):
        picker.value = "cartpole"
    assert picker.value == "ALE/Pong-v5"


def test_a_failing_listener_shows_but_does_not_undo_the_choice(picker):
    heard = []
    picker.on_change(int)
    picker.choice.observe(heard.append)  # as a training panel does
    picker.value = "pendulum"
    assert len(heard) == 1
    assert picker.value == box(picker).value == "Pendulum-v1"
    assert "invalid literal" in picker.error.value

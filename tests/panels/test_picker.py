import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec

from workbench.panels.picker import EnvironmentPicker


@pytest.fixture
def picker():
    panel = EnvironmentPicker()
    yield panel
    panel.close()


def test_typing_a_loose_name_changes_the_value_and_the_preview(picker):
    heard = []
    picker.on_change(heard.append)
    assert picker.value == "ALE/Pong-v5" and "(64, 64, 3)" in picker._facts.value
    assert [frame.shape for row in picker._frames.values() for frame in row] == [(210, 160, 3)] + [(64, 64, 3)] * 4
    before = picker.snapshot()
    for text in ("cartpole", "CartPole", ""):
        picker._box.value = text
        assert picker.value == picker._box.value == "CartPole-v1"
    assert heard == ["CartPole-v1"]
    assert "Step 3" in picker._facts.value and list(picker._frames) == ["Screen"]
    assert picker.snapshot() != before


@pytest.mark.parametrize(
    ("text", "message"), [("<i>pong2", "Did you mean ALE/Pong-v5"), ("absent", "absent_simulator")]
)
def test_errors_show_in_the_panel_and_change_nothing(picker, monkeypatch, text, message):
    monkeypatch.setitem(gym.registry, "Absent-v0", EnvSpec("Absent-v0", "absent_simulator:Env"))
    before = picker.snapshot()
    picker._box.value = text
    assert message in picker.error.value and "<i>" not in picker.error.value
    with pytest.raises((ValueError, RuntimeError)):
        picker.value = text
    assert (picker.value, picker._box.value, picker.snapshot()) == ("ALE/Pong-v5", "ALE/Pong-v5", before)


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
    assert "Sign-v0" in picker._box.options
    assert "&lt;b&gt;" in picker._facts.value and "<b>" not in picker._facts.value
    assert picker.snapshot().startswith(b"\x89PNG")


def test_a_failing_listener_shows_but_does_not_undo_the_choice(picker):
    picker.on_change(int)
    picker.value = "pendulum"
    assert picker.value == picker._box.value == "Pendulum-v1"
    assert "invalid literal" in picker.error.value

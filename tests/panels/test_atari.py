import inspect

import numpy as np
import pytest

import workbench as wb
from tests.panels.widgets import control, inside, pictures, text
from workbench.panels.atari import AtariExplorer


@pytest.fixture
def explorer():
    panel = AtariExplorer()
    yield panel
    assert panel.error.value == ""
    panel.close()


def test_every_wrapper_option_is_a_control(explorer):
    labels = {getattr(widget, "description", "") for widget in inside(explorer.widget)}
    assert set(inspect.signature(wb.AtariWrapper).parameters) - {"env"} <= labels
    assert "Each life is an episode of its own" in text(explorer)  # a checkbox's tooltip shows only its name


def test_a_bad_limit_is_refused_and_not_replaced(explorer):
    control(explorer, "max_episode_steps").value = -5
    control(explorer, "Step").click()
    assert "max_episode_steps" in explorer.error.value
    control(explorer, "max_episode_steps").value = 2_000_000
    assert "max_episode_steps=2000000" in text(explorer)


def test_the_line_of_code_makes_the_frames_on_show(explorer):
    changes = {"Game": "breakout", "frame_skip": 2, "screen_size": 40, "grayscale_obs": False, "fire_on_reset": True}
    for name, value in changes.items():
        control(explorer, name).value = value
    scope = {"wb": wb}
    exec(explorer.code, scope)
    env = scope["env"]
    env.reset(seed=0)
    env.action_space.seed(0)
    for step in range(25):
        control(explorer, "Step").click()
        observation = env.step(env.action_space.sample() if step >= 15 else 0)[0]
    assert observation.shape == (40, 40, 3)
    np.testing.assert_array_equal(pictures(explorer)[-1], observation)


def test_raw_rewards_stand_beside_clipped_ones_until_the_game_ends(explorer):
    control(explorer, "frame_skip").value = 12
    control(explorer, "max_episode_steps").value = 40
    for _ in range(40):
        control(explorer, "Step").click()
    assert all(part in text(explorer) for part in ("Latest: +10 ", "Latest: +1 ", "Episode 1 (ended) · step 40"))
    control(explorer, "Step").click()
    assert "Episode 2 · step 0" in text(explorer) and "Latest: +" not in text(explorer)


def test_only_atari_games_are_taken(explorer):
    code = explorer.code
    control(explorer, "Game").value = "cartpole"
    assert "not an Atari game" in explorer.error.value
    assert (explorer.code, control(explorer, "Game").value) == (code, "ALE/MsPacman-v5")
    control(explorer, "Restart").click()
    with pytest.raises(ValueError, match="not an Atari game"):
        AtariExplorer("cartpole")

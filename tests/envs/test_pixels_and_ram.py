import os
import subprocess
import sys

import cv2
import gymnasium as gym
import numpy as np
import pytest

from workbench.envs import make_env
from workbench.envs.offscreen import render_offscreen


def test_the_observation_is_the_picture_of_the_same_step():
    env, plain = make_env("cartpole", pixels=True), gym.make("CartPole-v1", render_mode="rgb_array")
    seen = [env.reset(seed=0)[0]] + [env.step(1)[0] for _ in range(6)]
    plain.reset(seed=0)
    for step, observation in enumerate(seen):
        if step:
            plain.step(1)
        assert observation in env.observation_space
        picture = cv2.resize(render_offscreen(plain), (64, 64), interpolation=cv2.INTER_AREA)
        np.testing.assert_array_equal(observation, picture)
    assert (seen[0] != seen[-1]).any()


@pytest.mark.parametrize(
    "name",
    ["Pendulum-v1", "FrozenLake-v1", "Blackjack-v1", "taxi", "pong", "MiniGrid-Empty-5x5-v0", "MinAtar/Breakout-v1"],
)
def test_pictures_survive_the_closing_of_another_environment(name):
    env, other = make_env(name, pixels=True), make_env(name, pixels=True)
    first = env.reset(seed=0)[0]
    assert (first.shape, first.dtype) == ((64, 64, 3), np.uint8) and np.ptp(first) > 50
    other.reset(seed=1)
    other.close()
    assert env.step(env.action_space.sample())[0] in env.observation_space


@pytest.mark.slow
def test_pixels_need_no_display():
    code = "import workbench.envs as e; env = e.make_env('cartpole', pixels=True); env.reset(); env.step(0)"
    bare = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and "SDL" not in name}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=bare)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.filterwarnings("ignore:.*render")
def test_an_environment_that_cannot_draw_is_refused(monkeypatch):
    env = make_env("cartpole", pixels=True, disable_env_checker=True)
    monkeypatch.setattr(type(env.unwrapped), "render", lambda self: None)
    with pytest.raises(ValueError, match=r"render\(\) to give \(height, width, 3\)"):
        env.reset()
    monkeypatch.setitem(env.unwrapped.metadata, "render_modes", [])
    with pytest.raises(ValueError, match="needs the render mode 'rgb_array'"):
        make_env("cartpole", pixels=True)


def test_ram_is_the_same_game_at_four_frames_a_step():
    ram, screen = make_env("pong", obs_type="ram"), make_env("pong")
    first, info = ram.reset(seed=0)
    kept = first.copy()
    screen.reset(seed=0)
    for step in range(1, 80):
        observation, *rest = ram.step(step % 6)
        assert rest == list(screen.step(step % 6)[1:])
        assert rest[-1]["episode_frame_number"] == info["episode_frame_number"] + 4 * step
        assert observation in ram.observation_space
        np.testing.assert_array_equal(observation, screen.ale.getRAM())
    assert (first == kept).all() and (first != observation).any()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("pong", dict(obs_type="ram", pixels=True), "leave out pixels"),
        ("pong", dict(obs_type="ram", screen_size=84), "leave out screen_size"),
        ("cartpole", dict(pixels=True, render_mode="human"), "not 'human'"),
        ("cartpole", dict(pixels="no"), "True or False"),
        ("frozenlake", dict(map_name="5x5"), "could not be made with the options.*5x5"),
    ],
)
def test_options_that_cannot_be_met_are_refused(name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_env(name, **options)

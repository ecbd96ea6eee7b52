import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from workbench.envs import make_env, resolve_name


@pytest.mark.parametrize(
    ("name", "env_id"),
    [
        *[(name, "ALE/Pong-v5") for name in ("pong", "Pong", "ale/pong-v5", " ALE/Pong-v5 ", "ALE/Pong", "pong-v5")],
        *[(name, "ALE/MsPacman-v5") for name in ("ms_pacman", "Ms. Pac-Man", "mspacman")],
        ("pacman", "ALE/Pacman-v5"),
        ("Pong-v4", "Pong-v4"),
        ("pongnoframeskip-v4", "PongNoFrameskip-v4"),
        ("cartpole", "CartPole-v1"),
        ("cartpole-v0", "CartPole-v0"),
        ("phys2d/cartpole", "phys2d/CartPole-v1"),
        ("blackjack-v1", "Blackjack-v1"),
        ("ale/blackjack", "ALE/Blackjack-v5"),
    ],
)
def test_loose_names(name, env_id):
    assert resolve_name(name) == env_id


@pytest.mark.parametrize(
    ("name", "near"),
    [("brekout", "ALE/Breakout-v5"), ("montezuma", "ALE/MontezumaRevenge-v5"), ("CartPole-v9", "CartPole-v1")],
)
def test_an_unknown_name_lists_near_ones(name, near):
    with pytest.raises(ValueError, match=f"Did you mean {near}"):
        make_env(name)


def test_an_ambiguous_name_is_not_guessed(monkeypatch):
    for env_id in ("one/Maze-v0", "two/Maze-v0"):
        monkeypatch.setitem(gym.registry, env_id, EnvSpec(env_id, "gymnasium.envs.classic_control:CartPoleEnv"))
    with pytest.raises(ValueError, match="one/Maze-v0 or two/Maze-v0"):
        resolve_name("maze")
    with pytest.raises(ValueError, match="Blackjack-v1 or ALE/Blackjack-v5"):
        resolve_name("blackjack")


def test_a_name_must_be_a_string():
    with pytest.raises(TypeError, match="must be a string"):
        make_env(None)


def test_a_name_never_imports_a_module(tmp_path, monkeypatch):
    (tmp_path / "my_worlds.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="import my_worlds"):
        make_env("my_worlds:CartPole-v1")
    assert "my_worlds" not in sys.modules


@pytest.mark.parametrize("name", ["CliffWalking", "Blackjack", "Pendulum"])
def test_a_retired_version_points_to_the_current_one_and_not_to_a_port(name):
    with pytest.raises(ValueError, match=f"Did you mean {name}-v1"):
        make_env(f"{name.lower()}-v0")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(gym.registry, "Absent-v0", EnvSpec("Absent-v0", "absent_simulator:Env"))
    with pytest.raises(ImportError, match="Absent-v0 needs a package.*absent_simulator"):
        make_env("absent")


@pytest.mark.slow
def test_a_fresh_interpreter_makes_atari_and_renders_without_a_word():
    code = "import workbench.envs as e; e.make_env('ALE/Pong-v5'); e.GymEnvironmentAdapter(render=True)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", ["ALE/Boxing-v5", "Boxing-v4", "Boxing-v0", "BoxingNoFrameskip-v4"])
def test_every_alias_gives_four_frames_a_step_and_no_sticky_actions(name):
    env = make_env(name)
    start = env.reset()[1]["episode_frame_number"]
    assert env.step(0)[4]["episode_frame_number"] == start + 4
    assert env.ale.getFloat("repeat_action_probability") == 0


def test_atari_defaults_and_options():
    env = make_env("pong")
    assert env.observation_space == gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    assert (env.action_space.n, env.noop_max, env.clip_reward) == (6, 30, False)

    env = make_env("pong", screen_size=96, grayscale_obs=True, repeat_action_probability=0.25, full_action_space=True)
    assert (env.observation_space.shape, env.action_space.n) == ((96, 96, 1), 18)
    assert env.ale.getFloat("repeat_action_probability") == 0.25


@pytest.mark.parametrize(
    ("option", "fix"), [({"frameskip": 2}, "frame_skip"), ({"obs_type": "grayscale"}, "grayscale_obs")]
)
def test_options_that_the_wrapper_would_override_are_refused(option, fix):
    with pytest.raises(ValueError, match=fix):
        make_env("pong", **option)


def test_a_misspelt_option_is_refused_with_the_nearest():
    with pytest.raises(TypeError, match="'screensize'.*screen_size"):
        make_env("pong", screensize=32)


@pytest.mark.parametrize("name", ["pong", "cartpole"])
def test_the_step_limit_counts_agent_steps(name):
    env = make_env(name, max_episode_steps=3)
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(3)] == [False, False, True]


def test_action_repeat():
    twice, once = make_env("Pendulum-v1", action_repeat=2), make_env("Pendulum-v1")
    for env in twice, once:
        env.reset(seed=0)
    observation, reward, *_ = twice.step([1.0])
    first, second = once.step([1.0]), once.step([1.0])
    assert (observation == second[0]).all() and reward == pytest.approx(first[1] + second[1])
    with pytest.raises(ValueError, match="frame_skip"):
        make_env("pong", action_repeat=2)
    with pytest.raises(ValueError, match="action_repeat must be"):
        make_env("Pendulum-v1", action_repeat=0)

"""An environment's life: its thread, its wrappers' statistics, and whether it can exist twice."""

import ctypes.util
import importlib.util
import os
import subprocess
import sys
import threading
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation, NormalizeReward, TransformReward
from mpe2 import simple_spread_v4

import workbench as wb
from tests.common import same_weights, tiny, trained
from workbench.data import collector


@pytest.mark.parametrize(("backend", "library"), [("egl", "EGL"), ("osmesa", "OSMesa")])
@pytest.mark.slow
def test_mujoco_draws_the_same_whatever_else_happens(backend, library, tmp_path):
    if not ctypes.util.find_library(library) and not os.environ.get("CI"):
        pytest.skip(f"needs lib{library}")
    if not importlib.util.find_spec("dm_control"):
        pytest.skip("The dev extra has no dm_control from Python 3.13 on.")
    command = [sys.executable, "-m", "tests.envs.drawing", *[tmp_path] * (backend == "egl")]
    variables = os.environ | {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr


def test_other_environments_are_stepped_by_the_caller():
    threads = set()
    for name in "CartPole-v1", "InvertedPendulum-v5":
        exp = tiny(lambda name=name: TransformReward(gym.make(name), lambda r: threads.add(threading.get_ident()) or r))
        exp.train(steps=2, progress=False)
    assert threads == {threading.get_ident()}


class Coin(gym.Env):
    """Shows 100 or 101, and pays 50 or 150."""

    observation_space, action_space = Box(100, 101, (1,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        side = self.np_random.integers(2)
        return np.float32([100 + side]), 50.0 + 100 * side, self.np_random.random() < 0.2, False, {}


def normalised():
    return FrameStackObservation(NormalizeReward(NormalizeObservation(Coin())), 2)


def test_looking_uses_the_statistics_of_training_also_once_closed_and_loaded(tmp_path):
    with tiny(normalised, prefill=1000, envs=2) as exp:
        exp.train(steps=400, progress=False)
    exp.save(tmp_path, compact=True)
    paid = exp.trainer.replay.arrays["reward"][0, 150:200].max()
    for each in exp, wb.Experiment.load(tmp_path, normalised):
        episodes = [each.record(seed=seed, policy="random") for seed in range(4)]
        np.testing.assert_allclose(np.abs(np.concatenate([one.observations for one in episodes])), 1, atol=0.2)
        np.testing.assert_allclose(max(one.rewards.max() for one in episodes), paid, rtol=0.2)
    with pytest.warns(UserWarning, match="statistics of the same wrappers"):
        wb.Experiment.load(tmp_path, lambda: FrameStackObservation(NormalizeObservation(Coin()), 2))


@pytest.mark.filterwarnings("error")
def test_statistics_resume_exactly(tmp_path):
    for _ in range(4):
        resumed = trained(normalised, 4, folder=tmp_path, envs=2)
        resumed.evaluate(1)
    assert same_weights(resumed, trained(normalised, 16, envs=2))


def exclusive():
    """The class of a robot, of which only one can be connected."""
    connected = []

    class Robot(gym.Wrapper):
        def __init__(self):
            super().__init__(gym.make("Pendulum-v1", max_episode_steps=20))
            if connected:
                raise OSError("The port is in use.")
            connected.append(self)

    return Robot


def test_an_environment_that_cannot_be_made_twice_is_refused_with_the_way_to_lend_it():
    with pytest.raises(OSError, match="(?s)in use.*lambda: robot.*envs=1"):
        tiny(exclusive()).evaluate(1)


def test_an_environment_that_opens_only_once_is_lent():
    robot = exclusive()()
    exp = tiny(lambda: robot)
    exp.train(steps=5, progress=False)
    assert len(exp.evaluate(2)) == 2 and len(exp.record(3)) == 3
    game = exp.make_env()
    game.reset()
    exp.train(steps=5, progress=False)
    flags = [
        exp.trainer.replay.arrays[name][0].nonzero()[0].tolist() for name in ("is_first", "is_last", "is_terminal")
    ]
    assert flags == [[0, 6], [5], []]
    with pytest.raises(RuntimeError, match="used elsewhere"):
        game.step(np.zeros(1))

    running = threading.Event()
    threading.Thread(target=lambda: exp.train(seconds=600, progress=False, callback=running.set)).start()
    running.wait()
    with exp, pytest.raises(RuntimeError, match="only once.*Press Stop"):
        exp.record(3)
    assert len(exp.record(3)) == 3


def test_a_team_is_lent_too_and_several_of_one_robot_are_refused():
    game = simple_spread_v4.parallel_env(max_cycles=3)
    exp = tiny(lambda: game)
    exp.train(steps=2, progress=False)
    assert len(exp.evaluate(1)) == 1 and len(exp.record()) == 3
    exp.train(steps=3, progress=False)
    assert exp.metrics["length"].dropna().tolist() == [3]
    with pytest.raises(OSError, match="(?s)in use.*envs=1"):
        tiny(exclusive(), envs=2)


def test_resuming_does_not_repeat_an_endless_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "LONGEST_GAME", 20)
    steps = []

    def endless():
        return TransformReward(gym.make("Pendulum-v1", max_episode_steps=-1), lambda r: steps.append(r) or r)

    tiny(endless, folder=tmp_path, prefill=100).train(steps=50, progress=False)
    exp = wb.Experiment.load(tmp_path, endless)
    assert len(exp.trainer.collector.histories[0]) == 21
    with pytest.warns(UserWarning, match="over 20 steps long"):
        exp.train(steps=1, progress=False)
    assert len(steps) == 51


@pytest.mark.filterwarnings("ignore:.*Overwriting")
def test_videos_are_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "moviepy", types.ModuleType("moviepy"))  # only imported, until a video ends

    def filmed(name="rl-video"):
        return gym.wrappers.RecordVideo(
            gym.make("CartPole-v1", render_mode="rgb_array"), str(tmp_path), bool, None, 0, name
        )

    with pytest.raises(ValueError, match="RecordVideo would overwrite.*name_prefix"):
        tiny(filmed, envs=2)
    with pytest.raises(ValueError, match="RecordVideo would overwrite"):
        tiny(filmed).make_env()
    names = iter("abc")
    assert tiny(lambda: filmed(next(names)), envs=2).make_env().env.name_prefix == "c"


class OldStep(Coin):
    def step(self, action):
        return np.float32([100]), 0.0, False, {}


class OldReset(Coin):
    def reset(self, seed=None, options=None):
        return np.float32([100])


@pytest.mark.parametrize("kind", [OldStep, OldReset])
def test_the_old_gym_interface_is_named(kind):
    exp = tiny(kind)
    for use in lambda: exp.train(steps=1, progress=False), exp.record, exp.evaluate:
        with pytest.raises(TypeError, match="old `gym` interface.*Shimmy"):
            use()


@pytest.mark.parametrize("reward", [torch.tensor([2.0]), torch.tensor(2.0, requires_grad=True), torch.tensor([[2]])])
def test_a_reward_may_be_a_tensor(reward):
    exp = tiny(lambda: TransformReward(gym.make("Pendulum-v1", max_episode_steps=3), lambda _: reward))
    exp.train(steps=3, progress=False)
    assert exp.metrics.score.tolist() == exp.evaluate(1).tolist() == [exp.record().rewards.sum()] == [6]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_bounds_that_stand_for_infinity_are_refused(dtype):
    most = (np.iinfo if dtype == np.int32 else np.finfo)(dtype).max
    with pytest.raises(ValueError, match="finite bounds"):
        tiny(lambda: gym.wrappers.TransformAction(Coin(), int, Box(0, most, (1,), dtype)))
    with pytest.raises(ValueError, match="ClipAction"):
        tiny(lambda: gym.wrappers.ClipAction(gym.make("Pendulum-v1")))


def test_other_observation_bounds_are_named(tmp_path):
    tiny(Coin, folder=tmp_path).save()
    with pytest.warns(UserWarning, match=r"'observation' had \[100\] to \[101\], and has \[0\] to \[1\]"):
        wb.Experiment.load(tmp_path, lambda: gym.wrappers.RescaleObservation(Coin(), np.float32(0), np.float32(1)))

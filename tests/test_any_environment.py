"""Real environments and odd spaces, from the first step to looking at the result."""

import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box

import workbench as wb
from tests.common import tiny, trained


class Noise(gym.Env):
    """Random observations, in episodes whose lengths take turns. It refuses an action outside its space."""

    def __init__(self, observation_space=None, action_space=None, lengths=(6,)):
        self.observation_space = Box(-1, 1, (2,)) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.lengths, self.episodes = lengths, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.left = self.lengths[self.episodes % len(self.lengths)]
        self.episodes += 1
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space, action
        self.left -= 1
        return self.observation_space.sample(), 1.0, self.left == 0, False, {}


def layout(values):
    if isinstance(values, dict):
        return {name: layout(value) for name, value in values.items()}
    return [layout(value) for value in values] if isinstance(values, tuple) else (values.shape, values.dtype)


def train_and_look(exp):
    before = [weight.clone() for weight in exp.agent.encoder.parameters()]
    exp.train(updates=2, progress=False)
    assert not all(map(torch.equal, before, exp.agent.encoder.parameters()))
    assert np.isfinite(exp.metrics.dropna(subset="loss").filter(like="loss")).all(axis=None)
    episode = exp.record(steps=5)
    assert layout(exp.reconstruct(episode)) == layout(episode.observations)
    assert len(exp.imagine(episode, start=1, steps=2)) == 2
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*cut off")
        returns = exp.evaluate(1, max_steps=10)
    assert returns.shape == (1,) and np.isfinite(returns).all()
    exp.close()


def kinds(exp):
    return [key.kind for key in exp.agent.observations.keys]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "options", "reads"),
    [
        ("MinAtar/Breakout-v1", {}, ["vector"]),
        ("CrafterReward-v1", {}, ["image"]),
        ("Hopper-v5", {}, ["vector"]),
        ("FrozenLake-v1", {}, ["discrete"]),
        ("Blackjack-v1", {}, ["discrete"] * 3),
        ("pong", dict(env_options={"obs_type": "ram"}), ["vector"]),
        ("CartPole-v1", dict(pixels=True), ["image"]),
    ],
)
@pytest.mark.slow
def test_real_environments(name, options, reads):
    exp = tiny(name, **options)
    assert kinds(exp) == reads
    train_and_look(exp)


def test_minigrid_warns_once_about_its_mission():
    with pytest.warns(UserWarning, match="mission") as caught:
        exp = tiny("MiniGrid-Empty-5x5-v0", envs=2)
        train_and_look(exp)
    assert len(caught) == 1 and "mission (left out)" in repr(exp)


@pytest.mark.slow
def test_saved_runs_open_in_a_process_that_has_imported_no_environment(tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*mission")
        trained("MiniGrid-Empty-5x5-v0", 1, folder=tmp_path / "grid")
    trained("MinAtar/Breakout-v1", 1, folder=tmp_path / "minatar")
    trained("CartPole-v1", 1, folder=tmp_path / "pixels", pixels=True)
    code = "import sys, workbench as wb\nfor run in sys.argv[1:]: print(len(wb.Experiment.load(run).record(1)))"
    assert subprocess.check_output([sys.executable, "-c", code, *tmp_path.iterdir()]).split() == [b"1"] * 3


SHAPES = [(84, 84, 3), (63, 63, 3), (210, 160, 3), (5, 5, 3), (20, 24), (20, 24, 1), (3, 20, 24), (20, 24, 4)]
STACKS = [(4, 20, 24), (2, 20, 24, 3)]
IMAGES = [Box(0, 255, shape, np.uint8) for shape in SHAPES + STACKS] + [Box(0, 1, (20, 24, 3))]


@pytest.mark.parametrize("image_net", ["conv", "dense", "lines"])
@pytest.mark.parametrize("space", IMAGES, ids=str)
@pytest.mark.slow
def test_images(space, image_net):
    exp = tiny(lambda: Noise(space), image_net=image_net)
    assert kinds(exp) == ["image"]
    train_and_look(exp)


@pytest.mark.parametrize("image_net", ["conv", "dense", "lines"])
@pytest.mark.parametrize("shape", [(5, 5, 5), (10, 6)])
def test_a_grid_of_features_is_a_picture_only_on_request(shape, image_net):
    for overrides, kind in ({}, "vector"), ({"observation": "image"}, "image"):
        exp = tiny(lambda: Noise(Box(0, 1, shape)), key_kinds=overrides, image_net=image_net)
        assert kinds(exp) == [kind] and f"observation ({kind}" in repr(exp)
        train_and_look(exp)


@pytest.mark.parametrize(
    "space",
    [
        Box(-np.inf, np.inf, (3,), np.float64),
        Box(-1, 1, (3,), np.float16),
        Box(0, 1, (3,), bool),
        Box(-1, 1, ()),
        Box(-5, 5, (2,), np.int64),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 2]]),
        spaces.Tuple([spaces.Dict(a=spaces.MultiBinary(2), b=spaces.Tuple([Box(0, 1, ())])), spaces.Discrete(2)]),
    ],
    ids=str,
)
def test_odd_observations(space):
    train_and_look(tiny(lambda: Noise(space)))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=5),
        spaces.MultiDiscrete([2, 5], start=[-1, 3]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 2]),
        Box(-1, 1, (2, 3)),
        Box(-1, 1, ()),
        Box(np.array([0.1, -300, 7]), np.array([0.3, 0.001, 7.5]), dtype=np.float64),
        Box(0.1, 0.7, (2,), np.float16),
        spaces.Dict(move=Box(0.1, 0.7, (2,)), tool=spaces.Tuple([spaces.Discrete(2, start=1), spaces.MultiBinary(2)])),
        spaces.Tuple([spaces.Discrete(2), Box(2, 3, (1,))]),
    ],
    ids=str,
)
def test_every_action_sent_is_in_the_space(space):
    train_and_look(tiny(lambda: Noise(action_space=space), prefill=64))


def test_unbounded_actions_are_refused():
    with pytest.raises(ValueError, match="bound"):
        tiny(lambda: Noise(action_space=Box(-np.inf, np.inf, (2,))))


def test_replay_holds_copies_of_a_reused_array():
    array, count = np.zeros(1, np.float32), iter(range(1000))

    def overwrite(_):
        array[:] = next(count)
        return array

    exp = trained(lambda: gym.wrappers.TransformObservation(Noise(), overwrite, Box(0, 1000, (1,))), 2)
    replay = exp.trainer.replay
    np.testing.assert_array_equal(replay.arrays["obs/observation"][0, :16, 0], np.arange(16))
    assert (np.diff(exp.record(5).observations[:, 0]) == 1).all()


def test_episodes_of_one_to_three_steps_are_all_trained_on_in_sequences_of_64():
    exp = tiny(lambda: Noise(lengths=(1, 2, 3)), batch_length=64, train_ratio=64)
    replay, lengths = exp.trainer.replay, set()
    sample = replay.sample

    def watched(*shape):
        _, slots, *_ = drawn = sample(*shape)
        for firsts in np.moveaxis(replay.arrays["is_first"][slots], slots[1].shape.index(2), 0):
            lengths.update(np.diff(np.flatnonzero(firsts)) - 1)
        return drawn

    replay.sample = watched
    train_and_look(exp)
    assert lengths == {1, 2, 3}


def test_a_time_limit_keeps_the_final_observation_and_is_not_terminal():
    exp = trained("Pendulum-v1", 2, env_options={"max_episode_steps": 3})
    held = {name: array[0, :8] for name, array in exp.trainer.replay.arrays.items()}
    assert held["is_first"].tolist() == [True, False, False, False] * 2
    assert held["is_last"].tolist() == [False, False, False, True] * 2
    assert not held["is_terminal"].any()
    pendulum = wb.make_env("Pendulum-v1").unwrapped
    cos, sin, speed = held["obs/observation"][2]
    pendulum.state = np.array([np.arctan2(sin, cos), speed])
    final = pendulum.step(exp.agent.actions.to_env(held["action"][3]))[0]
    np.testing.assert_allclose(held["obs/observation"][3], final, atol=1e-5)

"""The grid model: any spaces, exact resuming, chance, and an agent that learns from pixels."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import workbench as wb
from tests.common import nested_pendulum, same_weights
from workbench import views
from workbench.models.grid.networks import from_patches, to_patches

SMALL = dict(deter=8, hidden=16, depth=8, units=16, envs=2, prefill=24, batch_size=3, batch_length=4, device="cpu")
NARROW = dict(deter=16, hidden=48, depth=16, units=48, prefill=256, device="cpu")


def trained(env, updates, **settings):
    exp = wb.Experiment(env, "grid", **SMALL | settings)
    exp.train(updates=updates, progress=False)
    return exp


class Catch(gym.Env):
    """A ball falls down one of five columns, and the paddle below moves left, stays or moves right."""

    observation_space, action_space = spaces.Box(0, 255, (5, 5, 1), np.uint8), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(5), 2
        return self.frame(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, np.clip(self.paddle + action - 1, 0, 4)
        return self.frame(), float(self.row == 4 and self.paddle == self.column), self.row == 4, False, {}

    def frame(self):
        frame = np.zeros((5, 5, 1), np.uint8)
        frame[4, self.paddle], frame[self.row, self.column] = 120, 255
        return frame


class Fork(Catch):
    """The ball starts in the middle, and a coin sends it down the left or the right."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.column = 2
        return self.frame(), {}

    def step(self, action):
        self.column += self.np_random.choice([-1, 1]) if self.row == 0 else 0
        return super().step(1)


@pytest.mark.parametrize("shape, grid", [((64, 64, 3), (8, 8)), ((30, 70, 1), (4, 8)), ((5, 3, 2), (5, 3))])
def test_patches_give_the_image_back(shape, grid):
    images = torch.rand(2, *shape)
    assert torch.equal(from_patches(to_patches(images, grid), grid, shape), images)


def two_cameras():
    env = gym.make("CartPole-v1")
    space = spaces.Dict(near=spaces.Box(0, 255, (21, 50), np.uint8), far=spaces.Box(0, 255, (3, 9, 9), np.uint8))
    draw = lambda x: {name: np.full(box.shape, 128 + 300 * x[2], np.uint8) for name, box in space.items()}  # noqa: E731
    env = gym.wrappers.TransformObservation(env, draw, space)
    return gym.wrappers.TransformAction(env, lambda action: int(action.sum() % 2), spaces.MultiDiscrete([3, 20]))


@pytest.mark.parametrize("env", [nested_pendulum, two_cameras])
def test_any_spaces_resume_exactly_and_work_in_every_view(env, tmp_path):
    trained(env, 3, folder=tmp_path)
    exp = wb.Experiment.load(tmp_path, env, device="cpu")
    exp.train(updates=3, progress=False)
    assert same_weights(exp, trained(env, 6)) and "not DreamerV3" in repr(exp)
    episode = exp.record(8)
    cells, latents = views.cells(exp, episode), views.latents(exp, episode)
    others = views.reconstruction(exp, episode), views.dream(exp, episode, 2, 3), views.watch(exp, 4)
    for view in cells, cells.edit(2, [(0, 0)], [((0, 1), (1, 1))], steps=2), latents, latents.edit(3, 0), *others:
        assert all(len(video) == len(view.steps) for video in view.videos.values()) and view.videos


def test_vectors_alone_are_refused():
    with pytest.raises(ValueError, match="needs an image.*pixels=True"):
        wb.Experiment("CartPole-v1", "grid")


def test_replay_keeps_to_the_default_memory():
    assert 3.9 * 2**30 < wb.Experiment("pong", "grid", envs=1).trainer.replay.nbytes <= 4 * 2**30


@pytest.fixture(scope="module")
def catcher():
    return trained(Catch, 300, **NARROW | dict(envs=16, batch_size=8))


@pytest.mark.slow
def test_the_agent_learns_to_catch(catcher):
    assert catcher.evaluate(40).mean() > 0.8  # 0.2 by chance


@pytest.mark.slow
def test_an_erased_ball_stays_away_and_a_copied_one_falls(catcher):
    episodes = (catcher.record(seed=seed) for seed in range(50))
    episode = next(episode for episode in episodes if episode.observations[0, 0, 0])
    cells = views.cells(catcher, episode)
    assert np.unravel_index(cells.heat[0, :4].argmax(), (4, 5)) == (0, 0)  # nobody can foresee where it starts
    ball = lambda **change: cells.edit(1, steps=1, **change).observations[1, 2, :, 0].astype(int)  # noqa: E731
    assert ball()[0] > 180 and ball(erase=[(1, 0)])[0] < 80 and ball(copy=[((1, 0), (1, 3))])[[0, 3]].min() > 128
    with pytest.raises(ValueError, match="row"):
        cells.edit(1, erase=[(5, 0)])


@pytest.mark.slow
def test_a_dream_of_a_coin_toss_shows_one_side_and_another_seed_the_other():
    exp = trained(Fork, 200, **NARROW | dict(batch_size=8, tries=2, horizon=1))
    episode = exp.record()
    rows = np.array([exp.imagine(episode, 0, 2, seed=seed).observations[2, 2, [1, 3], 0] for seed in range(20)])
    assert np.mean((rows.max(1) > 190) & (rows.min(1) < 65)) >= 0.8 and set(rows.argmax(1)) == {0, 1}

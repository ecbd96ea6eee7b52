"""What `quick` learns with no settings, on tasks of benchmarks/battery.py, and the mechanisms behind it."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import battery
from tests.common import tiny, trained
from workbench.models.quick.prior import LinkedPrior
from workbench.models.quick.units import measure
from workbench.models.rng import Rng


@pytest.mark.parametrize("name", battery.TASKS)
def test_random_play_scores_zero_on_the_battery(name):
    task, returns = battery.TASKS[name]("Discrete"), []
    task.action_space.seed(0)
    for game in range(400):
        task.reset(seed=game)
        returns.append(0)
        while True:
            observation, _, ended, cut_off, info = task.step(task.action_space.sample())
            returns[-1] += info["expected"]
            if ended or cut_off:
                break
    assert observation in task.observation_space
    assert abs(np.mean(returns) - task.random) < 3 * np.std(returns) / 20 < 0.2 * (task.best - task.random)


@pytest.mark.slow
@pytest.mark.parametrize("name, kind", [("memory 3", "Discrete"), ("rare prize", "Box")])
def test_quick_passes(name, kind):
    found = battery.trial((name, kind, 7), updates=1000, every=125, keywords={"device": "cpu"})
    assert found["score"] >= 0.8 and not abs(found["chance"] - 1) > 1 / 3


def test_the_units_of_the_reward_do_not_matter():
    def actor(scale):
        exp = trained(lambda: gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda r: scale * r), 3)
        return exp.agent.actor.state_dict()

    for scale in 2.0**-14, 2.0**40:
        torch.testing.assert_close(actor(scale), actor(1))


@pytest.mark.parametrize(
    "rewards, expected",
    [([0] * 99 + [5], (0, 5)), ([-1] * 90 + [-100] * 10, (-1, 1)), ([99, 101, 101], (101, 2)), ([0], (0, 1))],
)
def test_the_centre_and_the_unit_of_rewards(rewards, expected):
    assert measure(torch.tensor(rewards).double()) == expected


def test_a_linked_prior_learns_a_rare_event_that_changes_every_latent():
    torch.manual_seed(0)
    prior = LinkedPrior(nn.Linear(1, 16), 4, 4)
    stoch, deter = torch.eye(4)[[0] * 19 + [1]].repeat(1, 4), torch.ones(20, 1)
    optimizer = torch.optim.Adam(prior.parameters(), 0.05)
    for _ in range(300):
        optimizer.zero_grad()
        (-stoch * prior(deter, stoch).flatten(1).log()).sum().backward()
        optimizer.step()
    with torch.no_grad(), Rng(0).active():
        drawn = prior(torch.ones(20_000, 1)).argmax(-1)
    assert (drawn == 1).all(1).float().mean() == pytest.approx(0.05, rel=0.1)


def test_explorers_ignore_the_actor_and_are_left_out_of_the_score():
    exp = tiny(functools.partial(battery.Sign, "Box"), envs=4, prefill=10_000)
    exp.agent.actor.heads[0].logits.bias.data[0] = 30
    exp.train(steps=2000, progress=False)
    replay = exp.trainer.replay
    second = replay.arrays["action"][:, :500, 1].sum(1) / (~replay.arrays["is_first"][:, :500]).sum(1)
    assert second.tolist() == pytest.approx([0, 0, 0, 0.5], abs=0.15)
    assert (exp.metrics["score"].count(), exp.metrics["explorer/score"].count()) == (150, 50)

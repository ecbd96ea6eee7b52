"""The critic of actions."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import workbench as wb
from tests.common import nested_pendulum, tiny, trained
from tests.models.own import ScalarCritic
from workbench.models.rng import Rng


class Aim(gym.Env):
    """The best action is the number that is shown. Each game is one step."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, scale=1, shift=0):
        self.scale, self.shift = scale, shift

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.uniform(-0.7, 0.7, 1).astype(np.float32)
        return self.shown, {}

    def step(self, action):
        return action.astype(np.float32), self.shift - self.scale * abs(action - self.shown).item(), True, False, {}


@pytest.mark.parametrize("real_share, scale, shift", [(0, 1, 0), (2 / 3, 1e-4, 0), (1, 1, 100)])
@pytest.mark.slow
def test_it_learns_from_dreams_or_real_steps_in_any_units(real_share, scale, shift):
    exp = wb.Experiment(lambda: Aim(scale, shift), real_share=real_share, prefill=512, device="cpu")
    exp.train(updates=180, progress=False)
    assert (shift - exp.evaluate(40, greedy=True).mean()) / scale < 0.2  # the best fixed action misses by 0.35


def test_with_no_real_share_real_rewards_reach_only_the_model():
    def value_loss(real_share, factor):
        exp = trained("Pendulum-v1", real_share=real_share)
        batch = exp.agent.sample(exp.trainer.replay).batch
        with Rng(0).active():
            return exp.agent.losses(batch._replace(reward=factor * batch.reward)).terms["value"]

    assert value_loss(0, 1) == value_loss(0, 2) and value_loss(0.5, 1) != value_loss(0.5, 2)


def test_its_values_stay_as_its_unit_follows_the_returns():
    agent = trained("Pendulum-v1", 20, slow_rate=0).agent
    features, unit = torch.linspace(-1, 1, agent.width), agent.critic.unit.clone()
    before = agent.predict_value(features), agent.slow_critic(features, torch.ones(1)).mean()
    agent.value_unit.fill_(50 * unit)
    with torch.no_grad():
        agent.after_update(torch.tensor(True))
    torch.testing.assert_close(
        (agent.predict_value(features), agent.slow_critic(features, torch.ones(1)).mean()), before
    )
    assert agent.critic.unit > 1.9 * unit


@pytest.mark.parametrize(
    "env, given, expected",
    [
        ("Pendulum-v1", {}, True),
        ("FrozenLake-v1", {}, True),
        ("CartPole-v1", {}, False),
        ("CartPole-v1", dict(real_share=0), False),
        ("CartPole-v1", dict(real_share=0.5), True),
        ("Pendulum-v1", dict(critic=ScalarCritic), False),
        (nested_pendulum, {}, False),  # for its picture
    ],
)
def test_where_it_is_the_default(env, given, expected):
    assert trained(env, 1, **given).settings.action_critic == expected


def test_it_is_refused_beside_a_critic_of_ones_own():
    with pytest.raises(ValueError, match="the package's actor and critic"):
        tiny("Pendulum-v1", action_critic=True, critic=ScalarCritic)
    with pytest.raises(ValueError, match="no effect"):
        tiny("Pendulum-v1", real_share=0.5, critic=ScalarCritic)


class AimAndSide(Aim):
    """Mixed actions: the number, and its sign."""

    action_space = gym.spaces.Tuple([Aim.action_space, gym.spaces.Discrete(2)])

    def step(self, action):
        seen, reward, *rest = super().step(action[0])
        return seen, reward - (action[1] != (self.shown[0] > 0)), *rest


@pytest.mark.slow
def test_it_learns_mixed_actions():
    exp = wb.Experiment(AimAndSide, size="mini", prefill=512, device="cpu")
    exp.train(updates=150, progress=False)
    assert exp.evaluate(40, greedy=True).mean() > -0.3  # the best fixed action gets −0.85


@pytest.mark.slow
def test_the_actor_comes_back_to_a_choice_that_it_had_given_up():
    def make():
        return gym.make("FrozenLake-v1", desc=["HSG"], is_slippery=False)

    exp = wb.Experiment(make, size="mini", prefill=512, device="cpu")
    exp.agent.actor.head.heads[0].logits.bias.data[2] = -15  # to the right, where the goal is
    exp.train(updates=150, progress=False)
    assert exp.evaluate(20).mean() > 0.9


@pytest.mark.parametrize("env", ["Pendulum-v1", "FrozenLake-v1"])
def test_only_training_plays_with_the_actors_whole_spread(env):
    agent = trained(env).agent
    features = torch.randn(50, agent.width, generator=torch.Generator().manual_seed(0))
    (exploring,), (playing,) = agent.exploring(features, None).parts, agent.choices(features).parts
    assert torch.equal(exploring.entropy(), agent.policy(features).entropy())
    assert torch.equal(playing.mode(), exploring.mode()) and (playing.entropy() < exploring.entropy()).all()

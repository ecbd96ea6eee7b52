"""The critic of continuous actions."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import workbench as wb
from tests.common import nested_pendulum, tiny, trained
from tests.models.own import ScalarCritic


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


@pytest.mark.parametrize("real_share, scale, shift", [(0, 1, 0), (1, 1e-4, 0), (2 / 3, 1, 100)])
@pytest.mark.slow
def test_it_learns_from_dreams_or_real_steps_in_any_units(real_share, scale, shift):
    exp = wb.Experiment(lambda: Aim(scale, shift), real_share=real_share, size="mini", prefill=512, device="cpu")
    exp.train(updates=120, progress=False)
    assert (shift - exp.evaluate(40, greedy=True).mean()) / scale < 0.2  # the best fixed action misses by 0.35


def test_with_no_real_share_real_rewards_reach_only_the_model():
    def value_loss(real_share, factor):
        exp = trained("Pendulum-v1", real_share=real_share)
        batch = exp.agent.sample(exp.trainer.replay).batch
        with exp.trainer.rng.active():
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


def test_mixed_actions_and_a_critic_of_ones_own_keep_the_papers_way():
    assert tiny("Pendulum-v1").settings.action_critic
    assert not tiny(nested_pendulum).settings.action_critic
    assert not tiny("Pendulum-v1", critic=ScalarCritic).settings.action_critic
    with pytest.raises(ValueError, match="needs continuous actions"):
        tiny("CartPole-v1", action_critic=True)

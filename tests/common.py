"""Small experiments for tests."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import workbench as wb
from workbench.models.nn.distributions import symlog
from workbench.models.nn.heads import TwoHotHead

TINY = dict(size="nano", batch_size=2, batch_length=4, prefill=16, train_ratio=4, horizon=3, envs=1, device="cpu")


def tiny(env="CartPole-v1", **settings):
    return wb.Experiment(env, **TINY | settings)


def trained(env="CartPole-v1", updates=5, **settings):
    exp = tiny(env, **settings)
    exp.train(updates=updates, progress=False)
    return exp


def without_far_bins(agent):
    """Give the two-hot heads a peak, as training does.

    Until then, bins of ±5e8 have their share, and the last bit of a logit moves a predicted value by about 0.1.
    """
    generator = torch.Generator().manual_seed(0)
    for head in (module for module in agent.modules() if isinstance(module, TwoHotHead)):
        head.out.weight.data.normal_(std=0.3, generator=generator)
        head.out.bias.data = -(symlog(head.bins) - 1).square()


def same_weights(one, other):
    theirs = other.agent.state_dict()
    return all(torch.equal(value, theirs[name]) for name, value in one.agent.state_dict().items())


def nested_pendulum():
    """Pendulum behind every kind of key, with nested actions."""
    space = spaces.Dict(
        arm=spaces.Tuple([spaces.Box(-1, 1, (2,), np.float64), spaces.Box(-8, 8, (), np.float16)]),
        side=spaces.Discrete(2, start=3),
        flags=spaces.MultiBinary(3),
        rising=spaces.Box(0, 1, (1,), bool),
        picture=spaces.Box(0, 1, (2, 18, 20), np.float32),
    )

    def observe(x):
        return dict(
            arm=(x[:2].astype(np.float64), np.array(x[2], np.float16)),
            side=3 + int(x[1] > 0),
            flags=(x > 0).astype(np.int8),
            rising=x[2:] > 0,
            picture=np.full((2, 18, 20), abs(x[0]), np.float32),
        )

    env = gym.wrappers.TransformObservation(gym.make("Pendulum-v1", max_episode_steps=30), observe, space)
    actions = spaces.Dict(torque=spaces.Box(0, 2, (1,)), sign=spaces.Discrete(3, start=-1))
    return gym.wrappers.TransformAction(env, lambda action: action["torque"] * action["sign"], actions)

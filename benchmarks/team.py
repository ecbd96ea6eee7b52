"""mpe2's simple_spread as three agents see it, and a random team's returns, for learning.py."""

import numpy as np
from gymnasium.spaces import Box, Dict
from mpe2 import simple_spread_v4
from pettingzoo.utils import BaseParallelWrapper

GAMES = 100
SETTINGS = dict(discount=0.85, horizon=6)  # a move pays off within a few steps


class Spread(BaseParallelWrapper):
    """An agent's own velocity and position, and where the landmarks and the other agents are from it."""

    SPACE = Dict(
        ego=Box(-np.inf, np.inf, (4,)), tasks=Box(-np.inf, np.inf, (3, 2)), others=Box(-np.inf, np.inf, (2, 2))
    )

    def __init__(self):
        super().__init__(simple_spread_v4.parallel_env())

    def observation_space(self, agent):
        return self.SPACE

    def reset(self, seed=None, options=None):
        observations, infos = self.env.reset(seed=seed, options=options)
        return self.rekey(observations), infos

    def step(self, actions):
        observations, *rest = self.env.step(actions)
        return self.rekey(observations), *rest

    def rekey(self, observations):
        return {
            agent: dict(ego=x[:4], tasks=x[4:10].reshape(3, 2), others=x[10:14].reshape(2, 2))
            for agent, x in observations.items()
        }


def random_returns(seed=1000):
    env, random, returns = Spread(), np.random.default_rng(0), np.zeros(GAMES)
    for game in range(GAMES):
        env.reset(seed=None if game else seed)
        while env.agents:
            rewards = env.step({agent: random.integers(env.action_space(agent).n) for agent in env.agents})[1]
            returns[game] += np.mean(list(rewards.values()))
    return returns

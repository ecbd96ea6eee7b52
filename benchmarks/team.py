"""Three agents with one shared model on mpe2's simple_spread, beside a random team.

    python benchmarks/team.py
    python benchmarks/team.py --updates 3000 --seeds 3 4

A return is the mean over the agents. Both teams play the same fresh games, so their difference is paired.
"""

import argparse
import time

import numpy as np
from gymnasium.spaces import Box, Dict
from mpe2 import simple_spread_v4
from pettingzoo.utils import BaseParallelWrapper

import workbench as wb

FRESH_SEED, GAMES = 1000, 100
SETTINGS = dict(
    # A move pays off within a few steps, and only a little: look a short way ahead, from many states.
    **dict(discount=0.85, horizon=6, return_lambda=0.95, batch_size=64, batch_length=4, imagine_last=2),
    # Keep exploring until the model is good enough to be followed.
    **dict(prefill=4000, entropy=0.02, envs=8, train_ratio=24),
    **dict(deter=64, hidden=64, units=128, layers=1, stoch=16, classes=8, bins=255, gain=100, free_nats=0.1),
    **dict(lr=4e-3, warmup=20, lr_decay=1000, actor_lr_share=0.3, slow_rate=0.1),
)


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


def random_returns():
    env, random, returns = Spread(), np.random.default_rng(0), np.zeros(GAMES)
    for game in range(GAMES):
        env.reset(seed=None if game else FRESH_SEED)
        while env.agents:
            rewards = env.step({agent: random.integers(env.action_space(agent).n) for agent in env.agents})[1]
            returns[game] += np.mean(list(rewards.values()))
    return returns


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    baseline = random_returns()
    print(f"random team: {baseline.mean():.1f} over {GAMES} games")
    for seed in options.seeds:
        with wb.Experiment(Spread, seed=seed, device="cpu", **SETTINGS) as exp:
            started = time.process_time()
            exp.train(updates=options.updates, progress=False)
            totals = f"{exp.steps:,} steps, {exp.updates:,} updates, {time.process_time() - started:.0f} s of CPU"
            gains = (returns := exp.evaluate(GAMES, seed=FRESH_SEED)) - baseline
        error = gains.std(ddof=1) / GAMES**0.5
        print(f"seed {seed}: {returns.mean():.1f}, {gains.mean():+.1f} ± {error:.1f} on random ({totals})", flush=True)


if __name__ == "__main__":
    main()

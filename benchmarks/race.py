"""Seconds and steps until an agent solves CartPole or Pendulum: `quick`, and Stable-Baselines3's PPO and SAC.

    pip install -e ".[sb3]"
    python benchmarks/race.py

A task is solved when ten fresh games, with sampled actions, reach its goal on average. They are played whenever the
time has grown by a tenth, and are not timed. Nor are imports. Stable-Baselines3 has the settings of the RL Baselines3
Zoo (MIT licence).
"""

import argparse
import functools
import time

import gymnasium as gym
import numpy as np
import torch

import workbench as wb

GOALS, GAMES = {"CartPole-v1": 475, "Pendulum-v1": -200}, 10
ZOO = {  # the number of environments, and the settings
    ("CartPole-v1", "PPO"): (
        8,
        dict(n_steps=32, batch_size=256, gae_lambda=0.8, gamma=0.98, n_epochs=20)
        | dict(learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left),
    ),
    ("Pendulum-v1", "PPO"): (4, dict(n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4)),
    ("Pendulum-v1", "SAC"): (1, dict(learning_rate=1e-3)),
}
FRESH_SEED = 1000
ZOO_STEPS = 100_000  # over which PPO's rates fall


class Race:
    """A clock that stands still while the agent is tried."""

    def __init__(self, task, limit):
        self.task, self.limit = task, limit
        self.seconds, self.steps, self.score = 0.0, 0, -np.inf

    def start(self):
        self.since = time.perf_counter()

    @property
    def due(self):
        return time.perf_counter() - self.since > max(0.5, self.seconds / 10)

    def goes_on(self, steps, new_policy):
        self.seconds, self.steps = self.seconds + time.perf_counter() - self.since, steps
        scores, best = [], 500 if self.task == "CartPole-v1" else 0
        with gym.make(self.task) as env:
            while len(scores) < GAMES and sum(scores) + best * (GAMES - len(scores)) >= GAMES * GOALS[self.task]:
                policy, (observation, _), over = new_policy(), env.reset(seed=FRESH_SEED + len(scores)), False
                scores.append(0.0)
                while not over:
                    observation, reward, ended, cut_off, _ = env.step(policy(observation))
                    scores[-1], over = scores[-1] + reward, ended or cut_off
        self.score = np.mean(scores)
        self.start()
        return self.score < GOALS[self.task] and self.seconds < self.limit


def workbench(race, seed):
    with wb.Experiment(race.task, seed=seed, device="cpu") as exp:
        race.start()
        while not race.due or race.goes_on(exp.steps, exp.policy):
            exp.train(seconds=0.25, progress=False, advise=False)


def baselines(name, race, seed):
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env

    def policy(observation):
        return model.predict(observation)[0]

    envs, settings = ZOO[race.task, name]
    model = getattr(sb3, name)("MlpPolicy", make_vec_env(race.task, envs, seed), seed=seed, device="cpu", **settings)
    race.start()
    model.learn(ZOO_STEPS, lambda *_: not race.due or race.goes_on(model.num_timesteps, lambda: policy))


PLAYERS = {"quick": workbench} | {name: functools.partial(baselines, name) for name in ("PPO", "SAC")}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--players", nargs="+", choices=PLAYERS, default=list(PLAYERS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--limit", type=float, default=600, help="seconds")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for task in options.tasks:
        for seed in options.seeds:
            for name in (name for name in options.players if name != "SAC" or (task, name) in ZOO):
                PLAYERS[name](race := Race(task, options.limit), seed)
                verdict = "solved" if race.score >= GOALS[task] else "not solved"
                print(
                    f"{task}, seed {seed}, {name}: {verdict} after {race.seconds:.1f} s, {race.steps:,} steps",
                    flush=True,
                )


if __name__ == "__main__":
    main()

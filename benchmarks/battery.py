"""Tiny tasks whose best return and true chances are known, in the spirit of bsuite (Osband et al., 2020).

    python benchmarks/battery.py                                 # every task, with three seeds
    python benchmarks/battery.py --tasks "memory 10" --seeds 0 --settings '{"batch_length": 8}'

A score is 0 for random play and 1 for the best. `chance` is the model's predicted chance over the true one.
notebooks/13_battery.ipynb runs it on a model or a setting of your own.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import torch

import workbench as wb

KINDS = ("Box", "Discrete")
FRESH_SEED, GOOD = 1000, 0.8


class Task(gym.Env):
    """An observation is a few whole numbers, each below its entry of `counts`.

    As a `Box`, each is spread over −1 to 1. As a `Discrete`, they are the digits of one number.
    """

    counts: tuple[int, ...]
    choices = 2
    length: int  # after which an episode is cut off
    random: float  # the expected return of uniform actions
    best: float
    games = 100  # in one evaluation

    def __init__(self, kind: str) -> None:
        self.action_space = gym.spaces.Discrete(self.choices)
        box = gym.spaces.Box(-1, 1, (len(self.counts),))
        self.observation_space = box if kind == "Box" else gym.spaces.Discrete(int(np.prod(self.counts)))

    def begin(self) -> tuple[int, ...]:
        raise NotImplementedError

    def play(self, action: int) -> tuple[tuple[int, ...], float, bool]:
        """The next observation, the reward, and whether that was the end."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        return self.show(self.begin()), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.time, self.luck = self.time + 1, 0.0  # the part of the reward that is chance, with a mean of 0
        digits, reward, ended = self.play(int(action))
        return self.show(digits), reward + self.luck, ended, self.time >= self.length, {"expected": reward}

    def show(self, digits: tuple[int, ...]) -> Any:
        if isinstance(self.observation_space, gym.spaces.Discrete):
            return np.ravel_multi_index(digits, self.counts)
        return (2 * np.array(digits) / (np.array(self.counts) - 1) - 1).astype(np.float32)

    def coin(self) -> int:
        return int(self.np_random.integers(2))

    def chance(self, future: Any) -> float:
        """The chance that a rollout of one step of action 1 predicts, over the true one."""
        return np.nan


class Memory(Task):
    """A sign is shown once, and must be named `delay` steps later, for +1 or −1."""

    random, best = 0, 1

    def __init__(self, kind: str, delay: int) -> None:
        self.counts, self.length = (3, delay + 2), delay + 1
        super().__init__(kind)

    def begin(self) -> tuple[int, ...]:
        self.sign = self.coin()
        return 2 * self.sign, 0

    def play(self, action: int) -> tuple[tuple[int, ...], float, bool]:
        ended = self.time == self.length
        return (1, self.time), ended * (1 if action == self.sign else -1), ended


class Delayed(Task):
    """Only the first action counts. It is shown from then on, and paid ten steps later, for matching a sign."""

    counts, length, random, best = (2, 3, 12), 11, 0, 1

    def begin(self) -> tuple[int, ...]:
        self.sign = self.coin()
        return self.sign, 1, 0

    def play(self, action: int) -> tuple[tuple[int, ...], float, bool]:
        if self.time == 1:
            self.first = action
        ended = self.time == self.length
        return (self.sign, 2 * self.first, self.time), ended * (1 if self.first == self.sign else -1), ended


class Sign(Task):
    """Name the sign that is shown, ten times over. Beside it may be coins that mean nothing."""

    length, games = 10, 40

    def __init__(self, kind: str, scale: float = 1, shift: float = 0, noise: float = 0, coins: int = 0) -> None:
        self.counts, self.scale, self.shift, self.noise = (2,) * (1 + coins), scale, shift, noise
        self.random, self.best = self.length * shift, self.length * (shift + scale)
        super().__init__(kind)
        if coins and kind == "Discrete":  # as one number, no observation would ever come twice
            self.observation_space = gym.spaces.MultiDiscrete(self.counts)

    def show(self, digits: tuple[int, ...]) -> Any:
        return (
            np.array(digits) if isinstance(self.observation_space, gym.spaces.MultiDiscrete) else super().show(digits)
        )

    def begin(self) -> tuple[int, ...]:
        self.digits = tuple(self.np_random.integers(2, size=len(self.counts)))
        return self.digits

    def play(self, action: int) -> tuple[tuple[int, ...], float, bool]:
        reward = self.shift + self.scale * (action == self.digits[0]) - self.scale * (action != self.digits[0])
        self.luck = self.noise * self.np_random.normal()
        return self.begin(), reward, False


class RarePrize(Task):
    """A sure 0.3, or a gamble that pays 10 once in 100. The observation shows a win."""

    counts, length, games = (2,), 20, 20
    random, best = 20 * 0.2, 20 * 0.3

    def begin(self) -> tuple[int, ...]:
        return (0,)

    def play(self, action: int) -> tuple[tuple[int, ...], float, bool]:
        won = bool(action) and self.np_random.random() < 0.01
        self.luck = action * (10 * won - 0.1)
        return (int(won),), 0.1 if action else 0.3, False

    def chance(self, future: Any) -> float:
        return float(future.rewards.mean()) / 0.1


class RareEnding(Task):
    """A safe 0.6, or 1 at a risk of 5% that the game ends. The observation shows an ending."""

    counts, length, games = (2,), 100, 40
    random, best = 0.8 * (1 - 0.975**100) / 0.025, 60.0  # the time is hidden, so the last steps are like the others

    def begin(self) -> tuple[int, ...]:
        return (0,)

    def play(self, action: int) -> tuple[tuple[int, ...], float, bool]:
        ended = bool(action) and self.np_random.random() < 0.05
        return (int(ended),), 1.0 if action else 0.6, ended

    def chance(self, future: Any) -> float:
        return float(1 - future.continues.mean()) / 0.05


class SparseGoal(Task):
    """Cross a room of 7×7 from corner to corner within 40 steps, for the only reward."""

    counts, choices, length, best, games = (7, 7), 4, 40, 1, 50
    moves = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])

    @functools.cached_property
    def random(self) -> float:  # type: ignore[override]
        reached = np.zeros(self.counts)  # the chance from each place, with so many steps left
        for _ in range(self.length):
            reached[-1, -1] = 1
            walled = np.pad(reached, 1, "edge")
            reached = (walled[2:, 1:-1] + walled[:-2, 1:-1] + walled[1:-1, 2:] + walled[1:-1, :-2]) / 4
        return reached[0, 0]

    def begin(self) -> tuple[int, ...]:
        self.place = np.zeros(2, int)
        return tuple(self.place)

    def play(self, action: int) -> tuple[tuple[int, ...], float, bool]:
        self.place = (self.place + self.moves[action]).clip(0, 6)
        there = bool((self.place == 6).all())
        return tuple(self.place), float(there), there


TASKS = {
    **{f"memory {delay}": functools.partial(Memory, delay=delay) for delay in (3, 10, 20)},
    "delayed credit": Delayed,
    "rewards × 1e-4": functools.partial(Sign, scale=1e-4),
    "rewards × 1e4": functools.partial(Sign, scale=1e4),
    "rewards + 100": functools.partial(Sign, shift=100),
    "noisy rewards": functools.partial(Sign, noise=3),
    "rare prize": RarePrize,
    "rare ending": RareEnding,
    "distractors": functools.partial(Sign, coins=20),
    "sparse goal": SparseGoal,
}


def score(exp: wb.Experiment, task: Task) -> float:
    """Of the sampled policy, in fresh games. Each reward counts as its expected value, which takes out the luck."""
    policy, total = exp.policy(FRESH_SEED), 0.0
    for game in range(task.games):
        (observation, _), over = task.reset(seed=FRESH_SEED + game), False
        policy.reset()
        while not over:
            observation, _, ended, cut_off, info = task.step(policy(observation))
            total, over = total + info["expected"], ended or cut_off
    return (total / task.games - task.random) / (task.best - task.random)


def chance(exp: wb.Experiment, task: Task) -> float:
    """Averaged over the first states of ten games that the agent plays."""
    if type(task).chance is Task.chance:
        return np.nan
    episodes = [exp.record(steps=10, seed=FRESH_SEED + game) for game in range(10)]
    starts = [(episode, game % len(episode)) for game, episode in enumerate(episodes)]
    futures = (exp.rollout(episode, start, np.ones((5000, 1), int), seed=start) for episode, start in starts)
    return float(np.mean([task.chance(future) for future in futures]))


def trial(case: tuple[str, str, int], updates: int, every: int | None, keywords: dict[str, Any]) -> dict[str, Any]:
    name, kind, seed = case
    with wb.Experiment(functools.partial(TASKS[name], kind), seed=seed, **keywords) as exp:
        while True:
            exp.train(updates=min(every or updates, updates - exp.updates), progress=False, advise=False)
            found = {"score": score(exp, TASKS[name](kind)), "chance": chance(exp, TASKS[name](kind))}
            if exp.updates >= updates or (found["score"] >= GOOD and not abs(found["chance"] - 1) > 1 / 3):
                print(f"{name}, {kind}, seed {seed}: {found['score']:.2f} after {exp.updates} updates", flush=True)
                return {"task": name, "kind": kind, "seed": seed, **found} | ({"updates": exp.updates} if every else {})


def run(
    tasks: Iterable[str] = TASKS,
    kinds: Iterable[str] = KINDS,
    seeds: Iterable[int] = (0,),
    updates: int = 1500,
    every: int | None = None,
    processes: int = 0,
    **keywords: Any,
) -> pd.DataFrame:
    """One row for each task. The `keywords` go to `Experiment`; with `processes`, they must be importable.

    With `every`, a run is measured after each so many updates, and ends once it is good and its chance within a third.
    """
    cases = list(itertools.product(tasks, kinds, seeds))
    if unknown := sorted({name for name, *_ in cases} - TASKS.keys()):
        raise ValueError(f"There is no task {unknown[0]!r}. Choose from {', '.join(TASKS)}.")
    one = functools.partial(trial, updates=updates, every=every, keywords=keywords)
    if processes:
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
            rows = list(pool.map(one, cases))
    else:
        rows = list(map(one, cases))
    return table(rows)


def table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(rows).pivot_table(index="task", columns=["kind", "seed"], sort=False).round(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    parser.add_argument("--updates", type=int, default=1500)
    parser.add_argument("--every", type=int, help="measure after each so many updates, and stop a run that is good")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--settings", type=json.loads, default={}, help="keywords of Experiment, as JSON")
    options = vars(parser.parse_args())
    print(run(**options.pop("settings"), **options).to_string(na_rep=""))


if __name__ == "__main__":
    main()

"""What `quick` has learned when the time is up, with no settings but two for the team.

    pip install -e ".[dmc,pettingzoo]" minatar
    python benchmarks/learning.py                       # every task and seed: about two hours
    python benchmarks/learning.py --tasks CartPole-v1 Pendulum-v1
    python benchmarks/learning.py --tasks Acrobot-v1 --seconds 120 --seeds 0 1 2

A score is the mean return of fresh episodes. The team's is its gain on a random team that plays the same games.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import team

import workbench as wb

FIRST_SEED, FRESH_SEED = 100, 1000  # the preset was tuned on lower seeds


class Task(NamedTuple):
    seconds: float = 120
    seeds: int = 3
    games: int = 10
    steps: int | None = None
    settings: dict = {}


CONTROL = Task(300, seeds=1, games=5, steps=50_000, settings={"env_options": {"action_repeat": 2}})
TASKS = {
    "CartPole-v1": Task(45),
    "Pendulum-v1": Task(60),
    "FrozenLake-v1": Task(300, games=300),
    "Taxi-v4": Task(300, games=50),
    "CliffWalking-v1": Task(300),
    "MinAtar/Breakout-v1": Task(300, games=50),
    "dm_control/cartpole-swingup-v0": CONTROL,
    "dm_control/reacher-easy-v0": CONTROL,
    "dm_control/cheetah-run-v0": CONTROL,
    "dm_control/ball_in_cup-catch-v0": CONTROL,
    "dm_control/cartpole-balance-v0": CONTROL,
    "dm_control/walker-stand-v0": CONTROL,
    "dm_control/walker-walk-v0": CONTROL,
    "dm_control/finger-spin-v0": CONTROL,
    "dm_control/finger-turn_easy-v0": CONTROL,
    "dm_control/pendulum-swingup-v0": CONTROL,
    "simple_spread": Task(120, games=team.GAMES, settings=team.SETTINGS),
}


def run(name, task, seed, folder):
    is_team = name == "simple_spread"
    with wb.Experiment(team.Spread if is_team else name, seed=seed, device="cpu", **task.settings) as exp:
        exp.train(seconds=task.seconds, steps=task.steps, progress=False)
        totals = f"{exp.trainer.seconds:.0f} s, {exp.steps:,} steps, {exp.updates:,} updates"
        score = exp.evaluate(task.games, seed=FRESH_SEED, max_steps=1000).mean()
        if folder:
            exp.save(folder / name / str(seed), compact=True)
    score -= team.random_returns(FRESH_SEED).mean() if is_team else 0
    print(f"{name}, seed {seed}: {score:.3g} ({totals})", flush=True)
    return score


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS))
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--folder", type=Path, help="keeps the runs, for wb.compare")
    options = parser.parse_args()
    for name in options.tasks:
        task = TASKS.get(name, Task())
        task = task._replace(seconds=options.seconds or task.seconds)
        scores = [
            run(name, task, seed, options.folder)
            for seed in options.seeds or range(FIRST_SEED, FIRST_SEED + task.seeds)
        ]
        summary = {"lowest": min, "median": statistics.median, "mean": statistics.mean}
        print(f"{name}: " + ", ".join(f"{word} {of(scores):.3g}" for word, of in summary.items()), flush=True)


if __name__ == "__main__":
    main()

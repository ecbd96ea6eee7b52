"""Time AtariWrapper beside Gymnasium's AtariPreprocessing, on the same games, seeds and actions.

The two take turns in short rounds and each keeps its best, so that other work on the machine affects both alike.
"""

import argparse
import time

import gymnasium as gym
import numpy as np

from workbench.envs import AtariWrapper

GAMES = ["ALE/Pong-v5", "ALE/Breakout-v5", "ALE/MsPacman-v5"]
FORMATS = {"84×84 grey": {}, "64×64 RGB": {"screen_size": 64, "grayscale_obs": False}}


def seconds_per_step(env: gym.Env, actions: list[int]) -> float:
    env.reset(seed=0)
    start = time.perf_counter()
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return (time.perf_counter() - start) / len(actions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="steps in a round")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    print(
        "| game | frames | AtariPreprocessing, steps/s | AtariWrapper, steps/s | speed ratio |\n|---|---|---|---|---|"
    )
    for game in GAMES:
        for label, options in FORMATS.items():
            with (
                gym.wrappers.AtariPreprocessing(gym.make(game, frameskip=1), **options) as reference,
                AtariWrapper(gym.make(game, frameskip=1), **options) as wrapper,
            ):
                actions = np.random.default_rng(0).integers(wrapper.action_space.n, size=args.steps).tolist()
                times = [[seconds_per_step(env, actions) for env in (reference, wrapper)] for _ in range(args.rounds)]
            theirs, ours = 1 / np.min(times, axis=0)
            print(f"| {game} | {label} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()

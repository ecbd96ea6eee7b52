"""Atari 100k Boxing at size 12m: the time that it takes, and the score. Meant for a GPU."""

import argparse
import time

import workbench as wb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--episodes", type=int, default=10)
options = parser.parse_args()

started = time.perf_counter()
with wb.Experiment("ALE/Boxing-v5", "atari100k", size="12m") as exp:
    exp.train(steps=options.steps)
    minutes, score = (time.perf_counter() - started) / 60, exp.evaluate(options.episodes).mean()
    print(
        f"{exp.steps:,} steps and {exp.updates:,} updates on {exp.agent.device}: {minutes:.1f} min, score {score:.1f}"
    )

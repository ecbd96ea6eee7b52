"""Replay of Atari-sized frames at the size of Atari 100k and at ten times that: sampling time, and memory.

python benchmarks/replay.py     # needs 14 GB; --steps 20000 needs 3
"""

import argparse
import statistics
import time

import gymnasium as gym
import numpy as np
import psutil

import workbench as wb

FRAME = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)


def measure(steps):
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda _: FRAME.sample(), FRAME)
    replay = wb.Experiment(lambda: env, envs=1, replay_size=steps, device="cpu").trainer.replay
    before, step = psutil.Process().memory_info().rss, {"obs/observation": FRAME.sample(), "is_first": False}
    for _ in range(steps):
        replay.add(0, step)
    memory, seconds = psutil.Process().memory_info().rss - before, []
    replay.fresh = replay.added.copy()  # so that every batch comes from all over the replay
    for _ in range(200):
        started = time.perf_counter()
        replay.sample(16, 64)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), memory


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=100_000)
usual = parser.parse_args().steps
results = {steps: measure(steps) for steps in (usual, 10 * usual)}
print("| steps | a batch of 16×64 | memory | per step, over a frame's bytes |\n" + "|---" * 4 + "|")
for steps, (seconds, memory) in results.items():
    ratios = np.divide(results[steps], results[usual])
    cells = f"{seconds * 1e3:.1f} ms, {ratios[0]:.2f}× | {memory / 1e9:.2f} GB, {ratios[1]:.1f}×"
    print(f"| {steps:,} | {cells} | {memory / steps / np.prod(FRAME.shape):.2f}× |")

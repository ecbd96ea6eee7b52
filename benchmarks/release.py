"""One update of this checkout beside the same update of an earlier revision.

    python benchmarks/release.py REVISION

Each side runs in a process of its own, and they take turns after every few updates, so both meet the same machine.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CASES = {  # the environment, the preset, further settings, and the updates in a turn
    "quick-cartpole": ("CartPole-v1", "quick", {}, 5),
    "quick-pendulum": ("Pendulum-v1", "quick", {}, 5),
    "quick-pong": ("ALE/Pong-v5", "quick", {}, 3),
    "paper-cartpole": ("CartPole-v1", "paper", {"size": "1m"}, 1),
    "paper-pong": ("ALE/Pong-v5", "paper", {"size": "1m"}, 1),
    "grid-pong": ("ALE/Pong-v5", "grid", {}, 2),
}


def serve(case, threads):
    """For each line of input, take a turn and print the seconds of an update."""
    import torch

    import workbench as wb

    torch.set_num_threads(threads)
    env, preset, settings, updates = CASES[case]
    exp = wb.Experiment(env, preset, device="cpu", **settings)
    exp.train(updates=2, progress=False)
    for _ in sys.stdin:
        started = time.perf_counter()
        exp.train(updates=updates, collect=False, progress=False)
        print((time.perf_counter() - started) / updates, flush=True)


def compare(case, folders, options):
    command = [sys.executable, __file__, "", "--threads", str(options.threads), "--serve", case]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with contextlib.ExitStack() as stack:
        sides = [subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(path)}, **pipes) for path in folders]
        seconds = [[] for side in map(stack.enter_context, sides)]
        for _ in range(options.turns + 1):
            for side, times in zip(sides, seconds, strict=True):
                print(file=side.stdin, flush=True)
                times.append(float(side.stdout.readline()))
    before, now = (statistics.median(times[1:]) for times in seconds)
    print(f"| {case} | {1e3 * before:.0f} ms | {1e3 * now:.0f} ms | {now / before:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("revision")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve, options.threads)
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", options.revision, "workbench"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        print(f"| case | {options.revision} | this checkout | ratio |\n|---|---|---|---|")
        for case in options.cases:
            compare(case, [earlier, ROOT], options)


if __name__ == "__main__":
    main()

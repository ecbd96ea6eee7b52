"""Runs per hour of a sweep with two workers, beside one worker. Each worker has one thread.

    python benchmarks/sweep.py               # two CartPole runs each way; use two idle cores
    python benchmarks/sweep.py --steps 600   # a short check that it works

Each time is that of the whole `wb.sweep` call, with starting and stopping Ray. The target is 1.7 times.
"""

import argparse
import tempfile
import time

import workbench as wb


def runs_per_hour(env, steps, runs, workers):
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        table = wb.sweep(env, seeds=range(runs), steps=steps, folder=folder, workers=workers, progress=False).table
        seconds = time.perf_counter() - started
    if table["error"].notna().any():
        raise SystemExit(table["error"].dropna().iloc[0])
    rate, training = 3600 * runs / seconds, table["seconds"].mean()
    print(f"workers={workers}: {runs} runs in {seconds:.1f} s, {training:.1f} s of training each, {rate:.0f} an hour")
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=15_000, help="of each run")
    parser.add_argument("--runs", type=int, default=2, help="an even number")
    options = parser.parse_args()
    two, one = (runs_per_hour(options.env, options.steps, options.runs, workers) for workers in (2, 1))
    print(f"Two workers give {two / one:.2f} times the runs per hour of one.")


if __name__ == "__main__":
    main()

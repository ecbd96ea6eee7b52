"""Learning from a log alone: a damped pendulum under random torques, beside an ARX model. Also reading's speed.

python benchmarks/recordings.py
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb

COLUMNS = dict(observations=["angle", "speed"], actions=["torque"], episode="run")


def pendulum(runs, steps, seed=0):
    """Steps of 0.05 s. It swings wide, but not over the top."""
    random = np.random.default_rng(seed)
    angle, speed, rows = random.uniform(-2.2, 2.2, runs), random.uniform(-1, 1, runs), []
    for _ in range(steps):
        rows.append([np.arange(runs), angle, speed, torque := random.uniform(-2, 2, runs)])
        speed = speed + 0.05 * (2 * torque - 10 * np.sin(angle) - 0.3 * speed)
        angle = angle + 0.05 * speed
    table = pd.DataFrame(np.transpose(rows, (2, 0, 1)).reshape(-1, 4), columns=["run", "angle", "speed", "torque"])
    return table.astype({"run": int})


def timed(function, *arguments, **keywords):
    started = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seeds", type=int, nargs="*", default=[103, 104, 105])
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        for style in ({}, {"sep": ";", "decimal": ","}) if options.rows else ():
            pendulum(options.rows // 200, 200).to_csv(path, index=False, **style)
            ours, theirs = timed(wb.read_episodes, path, **COLUMNS), timed(pd.read_csv, path, **style)
            print(f"{options.rows:,} rows {style}: {ours:.1f} s, {ours / theirs:.1f} times pandas' own", flush=True)
        for seed in options.seeds:
            pendulum(100, 200, seed).to_csv(path, index=False)
            exp = wb.Experiment.from_data(wb.read_episodes(path, **COLUMNS), seed=seed, device="cpu")
            exp.train(seconds=options.seconds, progress=False)
            errors = wb.report(exp).table.query("measure == 'error'").pivot(index="horizon", columns="model").value
            found = (f"{x.model:.2g} at {ahead} ({x.model / x.linear:.2g}× linear)" for ahead, x in errors.iterrows())
            print(f"seed {seed}, {exp.updates:,} updates: {', '.join(found)}", flush=True)


if __name__ == "__main__":
    main()

"""Forecasts from a log alone, with no settings, beside an ARX model of order 12 that learns from the same steps.

python benchmarks/forecasts.py heater pendulum cascaded_tanks.csv --seeds 0 1 2

A CSV has the columns uEst and yEst to learn from, and uVal and yVal to test on. Errors are root mean squares.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb
from workbench.analysis.arx import fit_arx
from workbench.data.offline import split

STEPS, FIRST = 50, 30  # of each forecast, and the first step from which one is made


def heater(runs, random):
    """Its power acts after a dead time of ten steps, and its temperature is read with noise."""
    episodes = []
    for _ in range(runs):
        power, warmth = np.repeat(random.uniform(0, 1, 67), random.integers(3, 26, 67))[:199], np.zeros(200)
        for at, delayed in enumerate(np.pad(power, (10, 0))[:199]):
            warmth[at + 1] = 0.8 * warmth[at] + 0.2 * delayed
        episodes.append(wb.Episode((20 + 30 * warmth + random.normal(0, 0.1, 200))[:, None], power[:, None]))
    return episodes


def pendulum(runs, random):
    """Steps of 0.05 s under random torques. It swings wide, but not over the top."""
    angle, speed, rows = random.uniform(-2.2, 2.2, runs), random.uniform(-1, 1, runs), []
    for _ in range(200):
        rows.append([angle, speed, torque := random.uniform(-2, 2, runs)])
        speed = speed + 0.05 * (2 * torque - 10 * np.sin(angle) - 0.3 * speed)
        angle = angle + 0.05 * speed
    return [wb.Episode(run[:, :2], run[:-1, 2:]) for run in np.transpose(rows, (2, 0, 1))]


def logs(name, seed):
    """The episodes to learn from, and those to test on."""
    random = np.random.default_rng(seed)
    if name in ("heater", "pendulum"):
        make, runs = (heater, 40) if name == "heater" else (pendulum, 100)
        return make(runs, random), make(40, random)
    table = pd.read_csv(name)
    return ([wb.Episode(table[[f"y{x}"]].to_numpy(), table[[f"u{x}"]].to_numpy()[:-1])] for x in ("Est", "Val"))


def measure(exp, episodes, tests, forecasts):
    arx = fit_arx([(x.observations, x.actions) for x in split(episodes, 0.2)[0]])
    places = [(x, start) for x in tests for start in range(FIRST, len(x) - STEPS + 1)]
    ours, theirs, inside = [], [], []
    for number in np.linspace(0, len(places) - 1, forecasts).astype(int):
        x, start = places[number]
        ahead, truth = exp.forecast(x, start, STEPS), x.observations[start + 1 :][:STEPS]
        ours.append(ahead.mean - truth)
        theirs.append(arx.forecast(x.observations[: start + 1], x.actions[:start], x.actions[start:][:STEPS]) - truth)
        inside.append((ahead.low <= truth) & (truth <= ahead.high))
    found = []
    for label, steps in ("one step", 1), (f"{STEPS} steps", STEPS):
        model, linear = (np.sqrt(np.square(misses)[:, :steps].mean()) for misses in (ours, theirs))
        found.append(f"{label} {model:.3g} / ARX {linear:.3g} = {model / linear:.2f}")
    return f"{'; '.join(found)}; the 90% band holds {np.mean(inside):.2f}; weights of update {ahead.update}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", nargs="*", default=["heater", "pendulum"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--updates", type=int, default=600)
    parser.add_argument("--forecasts", type=int, default=80, help="from evenly spread steps of the test episodes")
    parser.add_argument("--folder", type=Path, help="keeps the runs, to measure them again without training")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "There are too few")
    for name in options.logs:
        for seed in options.seeds:
            episodes, tests = logs(name, seed)
            folder = options.folder and options.folder / f"{Path(name).stem}-{seed}"
            exp, started = wb.Experiment.from_data(episodes, seed=seed, folder=folder), time.process_time()
            exp.train(updates=max(options.updates - exp.updates, 0), progress=False)
            title = f"{Path(name).stem}, seed {seed}, {time.process_time() - started:.0f} s of CPU"
            print(f"{title}: {measure(exp, episodes, tests, options.forecasts)}", flush=True)


if __name__ == "__main__":
    main()

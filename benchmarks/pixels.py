"""What a preset has learned from pixels when the time is up. docs/grid.md defines the measures.

    python benchmarks/pixels.py --preset grid --tasks Pong Breakout --seconds 180 1800
    python benchmarks/pixels.py --tasks Boxing --seeds 0 --keep runs/pixels

One run serves all the times. The clock stops while a model is measured. With `--keep`, each run leaves a compact copy
and a film strip of its dream.
"""

import argparse
import resource
import tempfile
from pathlib import Path

import numpy as np
import pong
from PIL import Image

import workbench as wb
from workbench import views
from workbench.analysis.measures import share
from workbench.using.controls import Controls

FRESH_SEED, AHEAD, EPISODES, STEPS = 1000, 10, 4, 400
LONG, HELD = 300, 12  # steps of the dream in a strip, and for which each arrow key is then held
ARROWS = ["ArrowLeft", "ArrowUp", "ArrowRight", "ArrowDown"]


def dreamed(exp, episodes):
    """Of dreams from every third step: small things in place at each step, and the last error over a held frame's."""
    found = [views.horizon_error(exp, x, AHEAD, (len(x) - AHEAD) // 3) for x in episodes if len(x) > AHEAD + 3]
    counts = sum((one.counts for one in found), np.zeros((2, AHEAD + 1)))
    error, held = sum((np.array([one.error[AHEAD], one.baseline[AHEAD]]) for one in found), np.zeros(2))
    return share(counts), error / held if held else np.nan


def rally(exp, seed):
    with exp.make_env() as env:
        bot, frames, actions = pong.Bot(seed), [env.reset(seed=seed)[0]], []
        for _ in range(STEPS):
            actions.append(bot(frames[-1]))
            frames.append(env.step(actions[-1])[0])
    return wb.Episode(frames, actions, np.zeros(STEPS))


def measures(exp, task, games):
    seeds = range(FRESH_SEED, FRESH_SEED + EPISODES)
    episodes = [exp.record(STEPS, seed=seed, policy="random") for seed in seeds]
    drawn = views.reconstruction(exp, episodes[0])
    found = {"relative error": drawn.relative_error, "small things": drawn.small_things}
    in_place, found[f"error {AHEAD} into a dream"] = dreamed(exp, episodes)
    found["in place 1 into a dream"], found[f"{AHEAD} into a dream"] = in_place[[1, AHEAD]]
    if task == "Pong":
        found[f"{AHEAD} into a rally"] = dreamed(exp, [rally(exp, seed) for seed in seeds])[0][AHEAD]
    found["score"] = exp.evaluate(games, seed=FRESH_SEED).mean() if games else np.nan
    return ", ".join(f"{name} {value:.3g}" for name, value in found.items() if not np.isnan(value))


def strip(exp):
    """A dream under the agent's actions at every 50th step, and then its end after each arrow key is held."""
    controls, opening = Controls(exp), exp.record(5, seed=FRESH_SEED)
    dream = exp.imagine(opening, 5, LONG)
    frames = list(dream.observations[::50])
    for key in ARROWS:
        held = controls.actions([controls.pressed([key], [control.resting for control in controls])] * HELD)
        frames.append(exp.imagine(dream, LONG, actions=held).observations[-1])
    return Image.fromarray(
        np.concatenate([np.pad(x, [(1, 1), (1, 1), (0, 0)], constant_values=255) for x in frames], 1)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="tiles")
    parser.add_argument("--tasks", nargs="+", default=["Pong", "Breakout"], help="Atari games, or CartPole")
    parser.add_argument("--seconds", type=float, nargs="+", default=[180, 900])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--games", type=int, default=5, help="for the score")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    for task in options.tasks:
        for seed in options.seeds:
            with wb.Experiment(task, options.preset, seed, pixels=task == "CartPole", device="cpu") as exp:
                times = sorted(options.seconds)
                for before, seconds in zip([0, *times], times, strict=False):
                    exp.train(seconds=seconds - before, progress=False)
                    totals = f"{exp.steps:,} steps, {exp.updates:,} updates"
                    print(
                        f"{task}, seed {seed}, {seconds:g} s, {totals}: {measures(exp, task, options.games)}",
                        flush=True,
                    )
                with tempfile.TemporaryDirectory() as folder:
                    exp.save(folder)
                    disk = sum(path.stat().st_size for path in Path(folder).iterdir())
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # in KiB, on Linux
                print(f"  {disk / 1e6:.0f} MB of disk, and at most {peak / 1e9:.2f} GB of memory so far", flush=True)
                if options.keep:
                    exp.save(options.keep / f"{task}-{seed}", compact=True)
                    strip(exp).save(options.keep / f"{task}-{seed}.png")


if __name__ == "__main__":
    main()

"""What the panels cost, how quickly Play runs, and how good a dream is.

    python benchmarks/panels.py                                         # about ten minutes
    python benchmarks/panels.py --seconds 3 --rounds 1 --dream-seconds 5  # only to see that it works

The panels run in real JupyterLab and headless Chromium, which compete for the same cores. It needs the `dev` extra.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import expect, sync_playwright

import workbench as wb
from workbench import views

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.panels.lab import launch, serve  # noqa: E402

FRESH_SEED = 1000
HORIZON = 10
TRAINING = """
import workbench as wb
from workbench import panels
exp = wb.Experiment({env!r}, device="cpu")
exp.train(updates=10, progress=False)
panels.TrainingPanel(exp, seconds={seconds})
"""
PLAIN = "before = exp.updates\nexp.train(seconds={seconds}, progress=False)\nprint([before, exp.updates])"
PLAY = """
import workbench as wb
from workbench import panels
panels.PlayPanel(wb.Experiment.load("pong", replay=False, device="cpu"), fps=60)
"""


def training_cost(lab, env, seconds, rounds):
    """One experiment takes turns: a plain `train`, the panel's Start, and last a plain `train` again."""
    page = lab.open(f"{Path(env).name}.ipynb", [code.format(env=env, seconds=seconds) for code in (TRAINING, PLAIN)])
    lab.run_cell(0)
    spans = []
    for turn in range(rounds + 1):
        if turn:
            page.get_by_role("button", name="Start training").click()
            expect(page.locator(".wb-status")).to_contain_text("Training on")
            time.sleep(seconds)  # asking the page would take time from training
            expect(page.get_by_role("button", name="Start training")).to_be_enabled()
        lab.command("notebook:move-cursor-down")
        page.evaluate("void window.jupyterapp.commands.execute('notebook:run-cell')")
        time.sleep(seconds)
        expect(lab.cell(1).locator(".jp-InputPrompt")).to_have_text(f"[{turn + 2}]:")
        spans.append(json.loads(lab.cell(1).locator(".jp-OutputArea-output").inner_text()))
    starts, ends = np.transpose(spans)
    plain, panel = ends - starts, starts[1:] - ends[:-1]
    ratio = panel.mean() / ((plain[1:] + plain[:-1]) / 2).mean()
    print(f"{env}: updates in {seconds:g} s, plain {plain}, panel {panel}; ratio {ratio:.3f} (target: over 0.9)")


def play_rate(lab, seconds):
    page = lab.open("play.ipynb", [PLAY])
    lab.run_all()
    screen = page.locator(".wb-screen")
    screen.click()
    expect(screen).to_contain_text("frames a second")
    page.keyboard.down("ArrowUp")

    def now():
        return np.array([int(re.search(r"Step (\d+)", screen.inner_text())[1]), time.monotonic()])

    frames = elapsed = 0
    while elapsed < seconds:
        before = now()
        time.sleep(1)
        steps, spent = now() - before
        if steps >= 0:  # else a new game began
            frames, elapsed = frames + steps, elapsed + spent
    page.keyboard.press("Enter")
    print(f"Play on Pong: {frames / elapsed:.1f} frames a second in the browser (target: at least 15)")


def dream_error(seconds, seed):
    with wb.Experiment("Pendulum-v1", seed=seed, device="cpu") as exp:
        exp.train(seconds=seconds, progress=False)
        for policy in "agent", "random":
            episodes = [exp.record(200, FRESH_SEED + i, policy) for i in range(10)]
            errors = [views.horizon_error(exp, episode, HORIZON) for episode in episodes]
            dream, held = np.transpose([(x.error[HORIZON], x.baseline[HORIZON]) for x in errors])
            variances = [episode.observations.var(0).mean() for episode in episodes]  # which those are divided by
            print(
                f"Pendulum-v1, {seconds:g} s, seed {seed}, {exp.updates:,} updates, ten episodes of {policy} play: "
                f"{HORIZON}-step error over holding the last frame {dream.sum() / held.sum():.3f}, and in the "
                f"observation's units {dream @ variances / (held @ variances):.3f} (target: at most 0.25). "
                f"By episode: {' '.join(f'{ratio:.2f}' for ratio in dream / held)}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", choices=["training", "play", "dream"], default=["training", "play", "dream"]
    )
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "ALE/Pong-v5"], help="for the training panel")
    parser.add_argument("--seconds", type=float, default=20, help="of each turn of training, and of play")
    parser.add_argument("--rounds", type=int, default=4, help="turns of training through the panel")
    parser.add_argument("--dream-seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0, help="of the Pendulum run")
    options = parser.parse_args()
    if {"training", "play"} & set(options.only):
        with (
            sync_playwright() as driver,
            tempfile.TemporaryDirectory() as home,
            serve(launch(driver), Path(home)) as lab,
        ):
            for env in options.envs if "training" in options.only else ():
                training_cost(lab, env, options.seconds, options.rounds)
            if "play" in options.only:
                play_rate(lab, options.seconds)
    if "dream" in options.only:
        dream_error(options.dream_seconds, options.seed)


if __name__ == "__main__":
    main()

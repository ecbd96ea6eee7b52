"""What each metric means and what healthy looks like, and the curves of a run."""

from typing import Any

import pandas as pd

from workbench.checks import check_names, checked
from workbench.experiment import Experiment
from workbench.runs.tensorboard import axis
from workbench.views.view import Chart, View, counted

METRICS = {  # column: title, meaning, what healthy looks like
    "score": ("Score", "The sum of a training game's rewards.", "rises, once the model is good."),
    "eval/score": ("Evaluation score", "The mean return of fresh games, every eval_every steps.", "follows the score."),
    "val/loss": (
        "Held-out loss",
        "The world model's loss on episodes that it does not train on.",
        "falls. If it rises while the total loss falls, the model is learning the data by heart.",
    ),
    "val/error": (
        "Held-out error",
        "The error of forecasts of those episodes, 1 to 50 steps ahead, over that of the mean observation.",
        "falls. Forecasts and the report use the weights at which it was lowest.",
    ),
    "dream_error": (
        "Dream error",
        "The error ten steps into a dream, over that of the mean observation.",
        "falls well below 1.",
    ),
    "dream_small_things": (
        "Small things in dreams",
        "The share of small, moving things in their place after ten steps.",
        "rises towards 1.",
    ),
    "relative_error": (
        "Relative error",
        "Reconstruction error over that of the mean observation. A carried key is predicted a step ahead.",
        "falls well below 1. At 1, only the average is learned.",
    ),
    "small_things": ("Small things", "The share of small, moving things that are drawn.", "rises towards 1."),
    "loss/obs": ("Reconstruction loss", "How badly the state redraws the observation.", "falls fast, then slowly."),
    "loss/dyn": (
        "Dynamics loss",
        "What an observation adds to the prediction; for the RSSM, in nats.",
        "rises as the state fills, then eases. An RSSM stuck at free_nats is empty, or foresees all.",
    ),
    "loss/world/tile": (
        "Tile loss",
        "The surprise at what a cell changes into, in the hardest frames.",
        "falls to about 1.",
    ),
    "loss/world/change": ("Change loss", "The surprise at whether a cell changes.", "falls to about 0.1."),
    "entries": ("Dictionary entries", "The tiles that the model knows.", "rises ever more slowly."),
    "length": ("Game length", "The steps in a training game.", "grows where staying alive pays."),
    "loss": ("Total loss", "The weighted sum that is minimised.", "falls, mostly with the reconstruction loss."),
    "loss/rep": ("Representation loss", "The same KL, training the posterior.", "follows the dynamics loss."),
    "loss/rew": ("Reward loss", "How badly rewards are predicted.", "falls, with bumps at new rewards."),
    "loss/con": ("Continue loss", "How badly an episode's end is predicted.", "falls to a little above 0."),
    "loss/policy": ("Actor loss", "Log-probabilities weighted by advantage.", "wanders near 0; judge by the score."),
    "loss/value": ("Critic loss", "The critic's error on imagined returns.", "falls, and rises when returns change."),
    "loss/repval": ("Replay critic loss", "The critic's error on real steps.", "follows the critic loss."),
    "loss/change/open_loop": ("Change loss", "How badly carried values are predicted, unobserved.", "falls."),
    "loss/change/next": ("Next-change loss", "The same, one step ahead.", "falls."),
    "loss/recall": ("Recall loss", "How badly the state recalls earlier observations.", "falls below its first 1."),
    "loss/rew/ahead": (
        "Reward-ahead loss",
        "The reward's error from the state before it.",
        "falls, unless rewards are random.",
    ),
    "explorer/score": ("Explorers' score", "The return of a game that was played at random.", "stays level."),
    "lapsing/score": ("Score with lapses", "The return of a game in which the agent had lapses.", "follows the score."),
    "entropy": (
        "Policy entropy",
        "How undecided the actor is, in nats.",
        "sinks slowly. An early crash ends exploring.",
    ),
    "imagined_return": (
        "Imagined return",
        "The discounted return in the model's dreams.",
        "moves with the score. Rising alone, the actor exploits the model's errors.",
    ),
    "return_scale": ("Return scale", "The spread that divides advantages.", "is smooth, once returns differ."),
    "grad_norm": ("Gradient norm", "The gradient's size before clipping.", "settles. If it keeps growing, lower lr."),
}


@checked
def curves(exp: Experiment, names: Any = None) -> View:
    """The columns `names` of `exp.metrics` against steps; by default all. `loss/obs` is the sum over the keys."""
    table = exp.metrics
    if len((of_keys := table.filter(like="loss/obs/")).columns):
        table["loss/obs"] = of_keys.sum(axis=1, min_count=1)
    known = [name for name in dict.fromkeys([*METRICS, *table]) if name not in ("step", "update")]
    if names is None:
        names = [name for name in known if name in table and name != "seconds" and name not in of_keys]
    check_names("metric", names := [names] if isinstance(names, str) else names, known)
    return View(title=totals(exp), charts=[curve(table, name) for name in names])


def totals(exp: Experiment) -> str:
    return f"{counted(exp.steps, 'step')}, {counted(exp.updates, 'update')}"


def progress(steps: int, updates: int) -> str:
    """A run on recordings takes no steps."""
    return counted(updates, "update") if updates and not steps else counted(steps, "step")


def curve(table: pd.DataFrame, name: str) -> Chart:
    table = table.reindex(columns=list({"step", "update", name}))
    x = axis(table, name) if table["step"].any() else "update"
    rows = table[[x, name]].dropna().to_numpy(float)
    title, *explanation = METRICS.get(name, (name,))
    note = "{}\nHealthy: {}".format(*explanation) if explanation else ""
    return Chart(title, rows[:, 0], {title: rows[:, 1]}, "training step" if x == "step" else x, note)

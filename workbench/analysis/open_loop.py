"""Dreams under given actions beside what really followed, as arrays. The report and the views share these."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.models.base import Model
from workbench.models.nested import pick

CONTEXT = 5  # steps that are observed before a dream, where the episode has them
Keys = dict[str, np.ndarray]  # by key, each with its values on the last axis


def flat(model: Model, observations: Any) -> Keys:
    """(time, values) for each key: a vector in its own units, a class as one-hot, an image in levels up to 255."""
    return {name: x.flatten(1).numpy(force=True) for name, x in model.observations.pack(observations).items()}


def width(model: Model) -> int:
    """The number of values in a flat observation."""
    return sum(map(math.prod, model.observations.shapes.values()))


def frames(model: Model, observations: Any) -> list[np.ndarray]:
    """Each image key as uint8 (time, height, width, channels)."""
    return [key.pack(pick(observations, key.path)).numpy(force=True) for key in model.observations.images]


def branch_points(steps: int, count: int) -> list[int]:
    return np.unique(np.linspace(min(CONTEXT, steps // 4), steps - 1, count).astype(int)).tolist()


def plans_from(actions: Any, starts: Sequence[int], steps: int) -> Any:
    """The (steps, starts, width) actions that follow each start. Past the end, the last is held."""
    return actions[np.minimum(np.arange(steps)[:, None] + starts, len(actions) - 1)]


def squared_errors(real: Keys, starts: Sequence[int], guesses: Sequence[Keys], steps: int) -> tuple[Keys, np.ndarray]:
    """By steps ahead, from 0: each key's sum over the starts of its mean squared error, and how many starts count.

    A guess of one step is held. Each counts for as long as the episode lasts.
    """
    sums, counts = {name: np.zeros(steps + 1) for name in real}, np.zeros(steps + 1)
    for start, guess in zip(starts, guesses, strict=True):
        for name, values in real.items():
            truth = values[start : start + steps + 1].astype(float)
            sums[name][: len(truth)] += np.square(guess[name][: len(truth)] - truth).mean(1)
        counts[: len(truth)] += 1
    return sums, counts


def relative(sums: Keys, variances: Mapping[str, float]) -> np.ndarray:
    """Each key's over its variance, averaged over the keys that have one."""
    shares = [sums[name] / variance for name, variance in variances.items() if variance]
    return np.mean(shares, 0) if shares else next(iter(sums.values())) * np.nan


def held(real: Keys, starts: Sequence[int]) -> list[Keys]:
    return [{name: values[start : start + 1] for name, values in real.items()} for start in starts]

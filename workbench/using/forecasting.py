"""From an episode and a plan to a mean and a band (docs/forecasts.md)."""

from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from torch import Tensor

from workbench.data.episode import Episode
from workbench.data.offline import HeldOut
from workbench.models.base import Model
from workbench.models.nested import class_counts
from workbench.using import bands, inference, open_loop

FUTURES, MOST_VALUES = (16, 128), 1e7  # the fewest and the most that a mean is taken over, and the values in them
LEAST_HISTORY = 30  # steps that a chart shows before the forecast


def plan_for(
    model: Model, episode: Episode, start: int, steps: int | None, actions: Any, by_agent: bool
) -> tuple[Tensor | None, int]:
    """The action vectors, or None if there are none to give, and the number of steps."""
    inference.check_step("start", start, episode)
    left = len(episode) - start
    if actions is not None:
        return (plan := inference.planned(model, actions, steps)[1]), len(plan)
    if by_agent or model.actions.components == [(True, 1)]:
        return None, steps or 15
    if (steps := steps or max(1, min(15, left))) > left:
        raise ValueError(f"Only {left} recorded actions follow step {start}. Give actions=, or lower start or steps.")
    return inference.recorded_vectors(model, episode.part(start, start + steps)), steps


def forecast(
    model: Model, given: HeldOut, start: int, steps: int, plan: Tensor | None, band: bands.Band | None
) -> dict[str, Any]:
    """The arrays of a `Forecast`. It is `given` one episode, and `start` is counted from the end of its past."""
    (episode,), start = given.watched, given.past + start
    count = int(np.clip(MOST_VALUES / (steps * open_loop.width(model)), *FUTURES))
    states = open_loop.states_at(model, [(episode, start)], count)
    (dreamt,) = open_loop.futures(model, states, count, steps, None if plan is None else plan[:, None], episode)
    mean, spread = bands.centre_and_spread(model, bands.numbers(model, dreamt, 2)[:, 1:])
    history = bands.numbers(model, episode.part(max(start - max(steps, LEAST_HISTORY), 0), start).observations)
    low = high = np.full_like(mean, np.nan)
    if band is not None:
        below, above = band.factor * (spread + band.padding)
        least, most = np.concatenate([_bounds(key.space) for key in model.observations.keys], 1)
        least = np.where(band.never_negative & (history >= 0).all(0), least.clip(min=0), least)
        # A bound gives way once the mean crosses it: the plan may lead where no recording has been.
        low = np.maximum(mean - below, least - 3 * (least - mean).clip(min=0))
        high = np.minimum(mean + above, most + 3 * (mean - most).clip(min=0))

    after = episode.part(start, start + steps)
    actual = bands.numbers(model, after.observations)[1:]
    if plan is not None and len(after):  # what happened under other actions is not this plan's outcome
        same = inference.recorded_vectors(model, after).isclose(plan[: len(after)], atol=1e-5).all(1)
        actual = actual[: int(same.cumprod(0).sum())]
    return dict(
        values=np.stack([mean, low, high]),
        history=history,
        actual=np.pad(actual, [(0, steps - len(actual)), (0, 0)], constant_values=np.nan),
        steps=np.arange(start + 1 - len(history), start + steps + 1) - given.past,
        times=_times(episode.times, start + 1 - len(history), start + steps + 1),
    )


def _bounds(space: Any) -> np.ndarray:
    """(2, values)."""
    if isinstance(space, gym.spaces.Box):
        return np.array([space.low, space.high], float).reshape(2, -1)
    first = np.ravel(getattr(space, "start", np.zeros(space.shape)))
    return np.array([first, first + (class_counts(space) or 2) - 1], float)


def _times(times: np.ndarray | None, first: int, end: int) -> np.ndarray | None:
    """Those of steps `first` up to `end`, carried on past the last: by the calendar, or else by the mean step."""
    if times is None or len(times) < 2:
        return None
    ahead = np.arange(1, end - len(times) + 1)
    if times.dtype.kind == "M":
        stamps = pd.DatetimeIndex(times[-100:])
        step = (len(stamps) > 2 and pd.infer_freq(stamps)) or (stamps[-1] - stamps[0]) / (len(stamps) - 1)
        later = pd.date_range(stamps[-1], periods=len(ahead) + 1, freq=step)[1:].to_numpy()
    else:
        later = times[-1] + ahead * ((times[-1] - times[0]) / (len(times) - 1))
        later = later if times.dtype.kind == "f" else later.round().astype(np.int64)
    return np.concatenate([times[first:end], later])

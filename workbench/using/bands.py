"""A band around a forecast, by split conformal prediction on episodes that were not trained on (docs/forecasts.md)."""

import math
from typing import Any, NamedTuple

import numpy as np

from workbench.data.offline import HeldOut
from workbench.envs.recordings import numbered
from workbench.models.base import Model
from workbench.models.nested import pick
from workbench.using import open_loop

FUTURES = 16  # from each held-out step
STARTS, WORK = (24, 256), 4e6  # the fewest and the most of those steps, and the values that are dreamt from them
FRESH, LENGTH = 20, 200  # episodes that an environment plays for it, and their steps beside those of the forecast
STEP_COST = 200  # of a step of the dynamics, counted in values
SPREAD_SHARE, ERROR_SHARE = 0.2, 0.02  # of the usual spread and error, which are added to a dream's own spread


def numbers(model: Model, observations: Any, axes: int = 1) -> np.ndarray:
    """All values side by side, after that many leading `axes`. Classes are given by number."""
    leaves = (numbered(key.space, pick(observations, key.path)) for key in model.observations.keys)
    return np.concatenate([x.reshape(*x.shape[:axes], -1) for x in leaves], -1, dtype=float)


def centre_and_spread(model: Model, futures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of (futures, steps, values): the mean, or the likeliest class, and the deviations (below, above) from it."""
    centre, keys = futures.mean(0), model.observations.keys
    classes = np.concatenate([np.full(math.prod(key.space.shape or ()), key.kind == "discrete") for key in keys])
    if classes.any():
        centre[:, classes] = np.apply_along_axis(_likeliest, 0, futures[..., classes])
    misses = futures - centre
    return centre, np.sqrt([np.square(side).mean(0) for side in (misses.clip(max=0), misses.clip(min=0))])


def _likeliest(classes: np.ndarray) -> float:
    distinct, counts = np.unique(classes, return_counts=True)
    return distinct[counts.argmax()]


class Band(NamedTuple):
    """It reaches `factor` × (a dream's spread + `padding`) to each side. Both are (steps, values)."""

    factor: np.ndarray
    padding: np.ndarray
    never_negative: np.ndarray  # (values,)
    supported: int  # the steps ahead for which there were enough independent errors


def calibrate(model: Model, held_out: HeldOut, steps: int, level: float, by_agent: bool) -> Band:
    """From the errors of dreams in `held_out`, under its recorded actions or `by_agent`."""
    needed, reach = math.ceil(round(level / (1 - level), 6)), min(steps, max(map(len, held_out.episodes)))
    count = max(int(np.clip(WORK / (reach * (open_loop.width(model) + STEP_COST)), *STARTS)), 2 * needed)
    places = open_loop.spread_over(held_out, count)
    reach = min(reach, max(len(episode) - start for episode, start in places))
    misses, spreads, usual, never_negative = [], [], np.zeros(()), np.array(True)
    for (episode, start), futures in zip(
        places, open_loop.futures_at(model, places, reach, FUTURES, by_agent=by_agent), strict=True
    ):
        centre, spread = centre_and_spread(model, numbers(model, futures, 2)[:, 1:])
        truth = numbers(model, episode.part(start, start + reach).observations)[1:]
        miss = np.pad(truth, [(0, reach - len(truth)), (0, 0)], constant_values=np.nan) - centre
        misses.append(np.abs(miss))
        spreads.append(np.where(miss < 0, *spread))
        usual, never_negative = usual + spread.mean(0) / len(places), never_negative & (truth >= 0).all(0)

    padding = SPREAD_SHARE * usual + ERROR_SHARE * np.sqrt(np.nanmean(np.square(misses), 0))
    scores = np.sort(np.divide(misses, np.maximum(spreads + padding, np.finfo(float).tiny)), 0)  # NaN comes last
    factor, supported = np.zeros_like(padding), 0
    for at in range(reach):
        known = [(id(episode), start) for episode, start in places if start + at < len(episode)]
        # Windows that overlap share their errors, so only those count as samples that do not.
        independent = len({(episode, start // (at + 1)) for episode, start in known})
        rank = math.ceil(round(len(known) * min(level * (independent + 1) / independent, 1), 6))
        factor[at] = scores[max(rank, 1) - 1, at]
        supported += supported == at and independent >= needed
    factor[max(supported - 1, 0) :] = np.maximum.accumulate(factor[max(supported - 1, 0) :])
    rows = np.minimum(np.arange(steps), reach - 1)  # beyond the data, it widens as a random walk does
    growth = np.sqrt(np.arange(1, steps + 1) / (rows + 1))[:, None]
    return Band(factor[rows], padding[rows] * growth, never_negative, supported)


def caveat(band: Band | None, steps: int, level: float, has_simulator: bool) -> str:
    """What the band cannot promise, if anything."""
    if band is None:
        return "There is no band, as no episodes are held out. Give from_data a validation, and open no compact copy."
    if band.supported == steps:
        return ""
    where = f" beyond step {band.supported:,} of the forecast" * bool(band.supported)
    kind, more = ("fresh", "") if has_simulator else ("held-out", ", or hold out more with validation=")
    return (
        f"There are too few {kind} steps for a {100 * level:g}% band{where}, so it spans their largest error, and may "
        f"hold less. Lower level or steps{more}."
    )

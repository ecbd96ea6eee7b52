"""How close a model's observations are to the real ones (docs/report.md, and docs/grid.md#measures)."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

SETTLING_STEPS = 20  # left out: the state knows little at first, and games open with a pause
VISIBLE, MAX_PIXELS = 24, 4  # a small thing's difference from the background, in levels, and its size
HAIR = 0.05  # of a value's standard deviation, within which a future counts as equal to it where it rests


def relative_error(real: np.ndarray, reconstructed: np.ndarray, variance: float | None = None) -> float:
    """The squared error over a `variance`, by default the episode's: 1 is only the background. NaN if that is 0."""
    skip = _first_counted(real)
    real, reconstructed = real[skip:].astype(np.float64), reconstructed[skip:]
    variance = real.var(0).mean() if variance is None else variance
    return float(np.square(real - reconstructed).mean() / variance) if variance else float("nan")


def coverage(
    real: Mapping[str, np.ndarray], starts: Sequence[int], futures: Sequence[Mapping[str, np.ndarray]]
) -> np.ndarray:
    """By steps ahead: the `real` values within the range of the (futures, time, values) from each start, and all.

    The truth takes any rank among the futures that equal it, so a value at rest is covered as often as a moving one
    should be. Only those values count that ever change.
    """
    counts = np.zeros((2, next(iter(futures[0].values())).shape[1]))
    for name, values in real.items():
        values = values[:, moves := (values != values[0]).any(0)].astype(float)
        same = np.diff(values, axis=0, prepend=np.nan, append=np.nan) == 0
        slack = HAIR * values.std(0) * (same[:-1] | same[1:] | (values == 0))
        for start, future in zip(starts, futures, strict=True):
            truth, near = (x[start : start + counts.shape[1]] for x in (values, slack))
            misses = future[name][:, : len(truth)][..., moves] - truth
            below, above = (misses < -near).sum(0), (misses > near).sum(0)
            ranks = 1 + len(misses) - below - above
            counts[0, : len(truth)] += (1 - (below == 0) / ranks - (above == 0) / ranks).sum(1)
            counts[1, : len(truth)] += moves.sum()
    return counts


def small_things(real: Sequence[np.ndarray], drawn: Mapping[int, Sequence[np.ndarray]], length: int) -> np.ndarray:
    """Count the small, moving things of the `real` videos, such as a ball, and those that a model draws at least half.

    `drawn` holds the model's videos of `length` frames, by their first step. Gives (2, length): drawn, and all.
    """
    counts = np.zeros((2, length))
    for key, video in enumerate(real):
        background = _background(video)
        marked = [_marked(frame, background) for frame in video]
        for step in range(max(_first_counted(video), 2), len(video)):
            blobs = cv2.connectedComponents(marked[step].astype(np.uint8))[1].astype(int)
            sizes, old = np.bincount(blobs.ravel()), np.bincount(blobs.ravel(), marked[step - 2].ravel())
            for at in (blobs == blob for blob in np.flatnonzero((sizes <= MAX_PIXELS) & (old == 0)) if blob):
                truth = video[step][at] - background[at]
                for first in (first for first in drawn if first <= step < first + length):
                    ours = drawn[first][key][step - first][at] - background[at]
                    counts[:, step - first] += (ours * truth).sum() >= np.square(truth).sum() / 2, 1
    return counts


def objects(
    real: Sequence[np.ndarray], drawn: Mapping[int, Sequence[np.ndarray]], horizons: Sequence[int]
) -> np.ndarray:
    """The objects that the same videos have lost and invented, and the real ones: (horizons, 3).

    An object is a connected patch that is not background. Only their numbers are compared, since a long dream may
    rightly have them elsewhere.
    """
    counts = np.zeros((len(horizons), 3))
    for key, video in enumerate(real):
        background = _background(video)
        for row, ahead in enumerate(horizons):
            for first in (first for first in drawn if first + ahead < len(video)):
                frames = video[first + ahead], drawn[first][key][ahead]
                true, ours = (cv2.connectedComponents(_marked(x, background).astype(np.uint8))[0] - 1 for x in frames)
                counts[row] += max(true - ours, 0), max(ours - true, 0), true
    return counts


def share(counts: np.ndarray) -> np.ndarray:
    """Of such counts. NaN where there are no things."""
    return counts[0] / np.where(counts[1], counts[1], np.nan)


def _first_counted(video: np.ndarray) -> int:
    return SETTLING_STEPS if len(video) > 2 * SETTLING_STEPS else 0


def _background(video: np.ndarray) -> np.ndarray:
    return np.median(video[_first_counted(video) :], 0).astype(np.float32)


def _marked(frame: np.ndarray, background: np.ndarray) -> np.ndarray:
    return np.abs(frame - background).max(-1) > VISIBLE

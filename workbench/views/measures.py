"""How close a model's observations are to the real ones (docs/grid.md#measures)."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

SETTLING_STEPS = 20  # left out: the state knows little at first, and games open with a pause
VISIBLE, MAX_PIXELS = 24, 4  # a small thing's difference from the background, in levels, and its size


def relative_error(real: np.ndarray, reconstructed: np.ndarray, variance: float | None = None) -> float:
    """The squared error over a `variance`, by default the episode's: 1 is only the background. NaN if that is 0."""
    skip = _first_counted(real)
    real, reconstructed = real[skip:].astype(np.float64), reconstructed[skip:]
    variance = real.var(0).mean() if variance is None else variance
    return float(np.square(real - reconstructed).mean() / variance) if variance else float("nan")


def small_things(real: Sequence[np.ndarray], drawn: Mapping[int, Sequence[np.ndarray]], length: int) -> np.ndarray:
    """Count the small, moving things of the `real` videos, such as a ball, and those that a model draws at least half.

    `drawn` holds the model's videos of `length` frames, by their first step. Gives (2, length): drawn, and all.
    """
    counts = np.zeros((2, length))
    for key, video in enumerate(real):
        background = np.median(video[_first_counted(video) :], 0).astype(np.float32)
        marked = [np.abs(frame - background).max(-1) > VISIBLE for frame in video]
        for step in range(max(_first_counted(video), 2), len(video)):
            blobs = cv2.connectedComponents(marked[step].astype(np.uint8))[1]
            sizes, old = np.bincount(blobs.ravel()), np.bincount(blobs.ravel(), marked[step - 2].ravel())
            for at in (blobs == blob for blob in np.flatnonzero((sizes <= MAX_PIXELS) & (old == 0)) if blob):
                truth = video[step][at] - background[at]
                for first in (first for first in drawn if first <= step < first + length):
                    ours = drawn[first][key][step - first][at] - background[at]
                    counts[:, step - first] += (ours * truth).sum() >= np.square(truth).sum() / 2, 1
    return counts


def share(counts: np.ndarray) -> np.ndarray:
    """Of such counts. NaN where there are no things."""
    return counts[0] / np.where(counts[1], counts[1], np.nan)


def _first_counted(video: np.ndarray) -> int:
    return SETTLING_STEPS if len(video) > 2 * SETTLING_STEPS else 0

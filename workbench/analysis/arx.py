"""An ARX model: the next values as a linear function of the last few values and actions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

ORDER = 12
ROWS_PER_WEIGHT = 5  # that an order needs, or a lower one is taken
RIDGE = 1e-9  # per row, on standardised inputs. It only settles inputs that are collinear
CHUNK = 2048  # rows of inputs that are held at a time
LIMIT = 1e6  # standard deviations, at which an unstable forecast is held


class ARX(NamedTuple):
    """`weights[k - 1]` give the change from k steps of history, so an episode's first steps need no made-up past."""

    weights: list[np.ndarray]
    mean: np.ndarray  # of the values, and then the actions
    scale: np.ndarray

    @property
    def order(self) -> int:
        return len(self.weights)

    def forecast(self, values: np.ndarray, actions: np.ndarray, plan: np.ndarray) -> np.ndarray:
        """The (steps, width) values that follow n + 1 `values` and the n `actions` between them, under a `plan`."""
        known, width = min(len(values), self.order), values.shape[1]
        rows = np.zeros((known + len(plan), len(self.mean)))
        rows[:known, :width], rows[:-1, width:] = (
            values[-known:],
            np.concatenate([actions[len(values) - known :], plan]),
        )
        rows = (rows - self.mean) / self.scale
        for at in range(known, len(rows)):
            history = rows[max(at - self.order, 0) : at][::-1]
            change = np.append(1, history) @ self.weights[len(history) - 1]
            rows[at, :width] = (history[0, :width] + change).clip(-LIMIT, LIMIT)
        return (rows * self.scale + self.mean)[known:, :width]


def fit_arx(episodes: Sequence[tuple[np.ndarray, np.ndarray]], order: int = ORDER) -> ARX:
    """By least squares, to episodes of (n + 1, width) values and (n, any width) actions.

    Each order is fitted to the steps that have that much history. The highest is the one that the data allow.
    """
    rows = np.concatenate([np.hstack([values[:-1], actions]) for values, actions in episodes], dtype=float)
    changes = np.concatenate([np.diff(values.astype(float), axis=0) for values, _ in episodes])
    history = np.concatenate([np.arange(1, len(actions) + 1) for _, actions in episodes])
    mean, scale = rows.mean(0), np.where(np.ptp(rows, 0) > 0, rows.std(0), 1)
    rows, changes = (rows - mean) / scale, changes / scale[: changes.shape[1]]
    while order > 1 and (history >= order).sum() < max(ROWS_PER_WEIGHT * order * len(mean), len(rows) / 2):
        order -= 1

    size, history, weights = 1 + order * len(mean), history.clip(max=order), list[np.ndarray]()
    gram, moments = np.zeros((size, size)), np.zeros((size, changes.shape[1]))
    for lags in range(order, 0, -1):  # the rows of a higher order count for this one too
        size, steps = 1 + lags * len(mean), np.flatnonzero(history == lags)
        gram, moments = gram[:size, :size], moments[:size]
        for chunk in (steps[at : at + CHUNK] for at in range(0, len(steps), CHUNK)):
            inputs = np.hstack([np.ones((len(chunk), 1)), *(rows[chunk - lag] for lag in range(lags))])
            gram += inputs.T @ inputs
            moments += inputs.T @ changes[chunk]
        factor = scipy.linalg.cho_factor(gram + RIDGE * gram[0, 0] * np.eye(size))
        weights.insert(0, scipy.linalg.cho_solve(factor, moments))
    return ARX(weights, mean, scale)

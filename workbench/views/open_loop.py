"""Dreams under given actions beside what really followed, as arrays. The report and the views share these."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from workbench.data.episode import Episode
from workbench.models.base import Model
from workbench.using import inference

CONTEXT = 5  # steps that are observed before a dream, where the episode has them
COMPONENTS, FITTED = 64, 4000  # of wider observations that the linear model reads; the steps that it is fitted to
Keys = dict[str, np.ndarray]  # by key, each with its values on the last axis


def flat(model: Model, observations: Any) -> Keys:
    """(time, values) for each key: a vector in its own units, a class as one-hot, an image in levels up to 255."""
    return {name: x.flatten(1).numpy(force=True) for name, x in model.observations.pack(observations).items()}


def branch_points(episode: Episode, count: int) -> list[int]:
    return np.unique(np.linspace(min(CONTEXT, len(episode) // 4), len(episode) - 1, count).astype(int)).tolist()


def plans_from(actions: Any, starts: Sequence[int], steps: int) -> Any:
    """The (steps, starts, width) actions that follow each start. Past the end, the last is held."""
    return actions[np.minimum(np.arange(steps)[:, None] + starts, len(actions) - 1)]


def dream_from(model: Model, episode: Episode, starts: list[int], plans: Any, seed: int) -> list[Any]:
    """The observations of one dream from each start, beginning with that step's."""
    with inference.looking(model, seed):
        sent = torch.as_tensor(plans, device=model.device)
        return [observations for observations, *_ in inference.dreams(model, episode, starts, len(plans), sent)]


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


class Linear:
    """The least-squares fit of a step's change to the observation, the action and a constant."""

    def __init__(self, episodes: Sequence[tuple[Keys, np.ndarray]], variances: Mapping[str, float]) -> None:
        """Each episode is its observations and its action vectors."""
        self.widths = {name: x.shape[1] for name, x in episodes[0][0].items()}
        self.units = np.concatenate([np.full(n, (n * variances[k]) ** 0.5 or 1) for k, n in self.widths.items()])
        every = max(1, sum(len(actions) for _, actions in episodes) * max(len(self.units) // 2000, 1) // FITTED)
        now, then = (
            np.concatenate([self._joined({name: x[part] for name, x in keys.items()}) for keys, _ in episodes])
            for part in (slice(0, -1, every), slice(1, None, every))
        )
        self.mean, self.basis = now.mean(0), np.eye(now.shape[1]) if now.shape[1] <= 4 * COMPONENTS else None
        if self.basis is None:
            centred = now - self.mean
            self.basis = np.linalg.qr(centred.T @ np.linalg.eigh(centred @ centred.T)[1][:, -COMPONENTS:])[0]
        inputs = self._inputs(now, np.concatenate([actions[::every] for _, actions in episodes]))
        self.weights = np.linalg.lstsq(inputs, then - now, rcond=1e-6)[0]

    def dream(self, real: Keys, starts: list[int], plans: np.ndarray) -> list[Keys]:
        path = [self._joined({name: x[starts] for name, x in real.items()})]
        for actions in plans:
            path.append((path[-1] + self._inputs(path[-1], actions) @ self.weights).clip(-1e30, 1e30))
        parts = np.split(np.stack(path, 1) * self.units, np.cumsum(list(self.widths.values()))[:-1], -1)
        return [dict(zip(self.widths, one, strict=True)) for one in zip(*parts, strict=True)]

    def _joined(self, keys: Keys) -> np.ndarray:
        return np.concatenate([keys[name] for name in self.widths], 1) / self.units

    def _inputs(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.concatenate([(observations - self.mean) @ self.basis, actions, np.ones((len(actions), 1))], 1)

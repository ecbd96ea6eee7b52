"""What a model must beat, fitted to the steps that the model has learnt from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.analysis.arx import fit_arx
from workbench.data.episode import Episode
from workbench.experiment import Experiment
from workbench.models.base import Model
from workbench.using import inference, open_loop
from workbench.using.open_loop import Keys

NAMES = ("last", "mean", "linear")
MOST_WIDTH, COMPONENTS = 256, 64  # of wider observations, `linear` reads so many principal components
MOST_VALUES, STEPS = 1e7, (1500, 100_000)  # that are taken from replay: values, and the least and the most steps


class Steps(NamedTuple):
    """n + 1 flat observations, and the n action vectors and rewards between them."""

    keys: Keys
    actions: np.ndarray
    rewards: np.ndarray


def steps_of(model: Model, episode: Episode) -> Steps:
    actions = inference.recorded_vectors(model, episode).numpy(force=True)
    return Steps(open_loop.flat(model, episode.observations), actions, episode.rewards)


def training_steps(exp: Experiment, seed: int) -> list[Steps]:
    """The episodes in replay. Of a large replay, they are stretches from all over it."""
    replay, stretches = exp.trainer.replay, []
    budget = int(np.clip(MOST_VALUES // open_loop.width(exp.agent), *STEPS))
    longest = budget if (replay.added - replay.oldest).sum() <= budget else budget // 30
    streams, positions = replay.slots(replay.oldest, replay.added)
    firsts = np.flatnonzero(replay.arrays["is_first"][streams, positions] | (np.diff(streams, prepend=-1) != 0))
    ends = np.append(firsts, len(streams))[1:]
    parts = [
        (at, min(at + longest + 1, b)) for a, b in zip(firsts, ends, strict=True) for at in range(a, b - 1, longest)
    ]
    for first, end in np.random.default_rng(seed).permutation(parts):
        slots = streams[first:end], positions[first:end]
        packed = replay.decoded(replay.observations(slots))
        keys = {name: packed[name].flatten(1).numpy(force=True) for name in exp.agent.observations.shapes}
        actions = replay.arrays["action"][slots][1:].clip(-exp.agent.actions.limit, exp.agent.actions.limit)
        stretches.append(Steps(keys, actions, replay.arrays["reward"][slots][1:]))
        if (budget := budget - (end - first)) <= 0:
            break
    return stretches


class Baselines:
    """`last` holds the last observation, `mean` is that of the `training` steps, and `linear` is an ARX model."""

    def __init__(self, training: Sequence[Steps]) -> None:
        self.widths = {name: values.shape[1] for name, values in training[0].keys.items()}
        self.mean_reward = np.concatenate([steps.rewards for steps in training]).mean()
        values = np.concatenate([self._joined(steps.keys) for steps in training])
        self.mean, self.units, self.basis, self.persistence = values.mean(0), np.ones(values.shape[1]), None, 0.0
        values -= self.mean
        if values.shape[1] > MOST_WIDTH:
            self.units = np.concatenate(
                [np.full(x.shape[1], np.linalg.norm(x) or 1) for x in self._keys(values).values()]
            )
            values /= self.units
            sample = values[:: max(1, len(values) // STEPS[0])]
            self.basis = np.linalg.qr(sample.T @ np.linalg.eigh(sample @ sample.T)[1][:, -COMPONENTS:])[0]
            values -= values @ self.basis @ self.basis.T  # what the components leave out fades at one rate
            self.persistence = float(np.vdot(values[1:], values[:-1]) / (np.vdot(values, values) or 1))
        self.arx = fit_arx([(self._encoded(steps.keys)[0], steps.actions) for steps in training])

    def forecasts(self, steps: Steps, starts: Sequence[int], horizon: int) -> dict[str, list[Keys]]:
        """By baseline, a forecast under the recorded actions from each start, beginning with that step."""
        (codes, rests), linear = self._encoded(steps.keys), []
        for start in starts:
            ahead = self.arx.forecast(codes[: start + 1], steps.actions[:start], steps.actions[start : start + horizon])
            path = np.concatenate([codes[start : start + 1], ahead])
            if self.basis is not None:
                path = path @ self.basis.T + self.persistence ** np.arange(len(path))[:, None] * rests[start]
            linear.append(self._keys(path * self.units + self.mean))
        mean = [self._keys(self.mean[None])] * len(starts)
        return {"last": open_loop.held(steps.keys, starts), "mean": mean, "linear": linear}

    def _encoded(self, keys: Keys) -> tuple[np.ndarray, np.ndarray]:
        """What the ARX model reads, and what that leaves out."""
        values = (self._joined(keys) - self.mean) / self.units
        if self.basis is None:
            return values, np.zeros(len(values))
        return (codes := values @ self.basis), values - codes @ self.basis.T

    def _joined(self, keys: Keys) -> np.ndarray:
        return np.concatenate([keys[name] for name in self.widths], 1, dtype=float)

    def _keys(self, values: np.ndarray) -> Keys:
        return dict(zip(self.widths, np.split(values, np.cumsum(list(self.widths.values()))[:-1], 1), strict=True))

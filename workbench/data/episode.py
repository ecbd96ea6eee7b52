"""An episode as plain arrays."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
import optree
import pandas as pd
from torch import Tensor

from workbench.models import nested

MOST_INFO_DEPTH = 8
STEP_TOLERANCE = 0.1  # by which the mean time steps of long episodes may differ, as months do


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """n + 1 observations, and the n actions and rewards between them. Time is the first axis of every array.

    Nested observations and actions are dicts or tuples of such arrays. A list with one value per step is stacked.
    Actions that are left out become zeros, and rewards NaN.
    `terminated` says whether it reached a terminal state (True) or was only cut off (False); None is unknown.
    `infos` holds the numbers that came in `info` with each observation, by key, with NaN where a step had none.
    `times` has the time of each observation, as numbers or `datetime64`. `columns` names the values of the "actions"
    and of the "observations", where those are plain arrays. Text in an array is the name of a class.
    """

    observations: Any
    actions: Any = None
    rewards: Any = None
    terminated: bool | None = None
    infos: dict[str, np.ndarray] = field(default_factory=dict)
    times: Any = None
    columns: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.terminated is not None:
            if np.ndim(self.terminated) or self.terminated not in (True, False):
                raise TypeError(f"terminated is one True or False for the whole episode, not {self.terminated!r}.")
            object.__setattr__(self, "terminated", bool(self.terminated))
        if self.rewards is None:
            object.__setattr__(self, "observations", time_first(self.observations))
            object.__setattr__(self, "rewards", np.full(max(1, *lengths(self.observations)) - 1, np.nan))
        if self.actions is None:
            object.__setattr__(self, "actions", np.zeros(len(self.rewards), np.int64))
        object.__setattr__(self, "rewards", np.asarray(self.rewards, np.float64))
        if self.rewards.ndim != 1:
            raise ValueError(f"rewards must hold one number per step, but its shape is {self.rewards.shape}.")
        for name, expected in ("observations", len(self) + 1), ("actions", len(self)):
            object.__setattr__(self, name, time_first(getattr(self, name)))
            if wrong := set(lengths(getattr(self, name))) - {expected}:
                raise ValueError(
                    f"An episode with {len(self)} rewards needs {expected} {name}, not {min(wrong)}. "
                    "It holds n + 1 observations, n actions and n rewards, as arrays or lists with time first. "
                    "A tuple stands for the parts of a Tuple space."
                )
        if self.times is not None:
            object.__setattr__(self, "times", times := np.asarray(self.times))
            if times.shape != (len(self) + 1,) or times.dtype.kind not in "iufM":
                raise ValueError(f"times must hold {len(self) + 1} numbers or datetime64, one for each observation.")

    def __len__(self) -> int:
        return len(self.rewards)

    def part(self, first: int, last: int) -> "Episode":
        """From observation `first` up to observation `last`, or to the end."""
        each: Any = optree.tree_map
        seen, infos, times = each(lambda x: x[first : last + 1], (self.observations, self.infos, self.times))
        actions, rewards = each(lambda x: x[first:last], (self.actions, self.rewards))
        return Episode(
            seen, actions, rewards, self.terminated if last >= len(self) else False, infos, times, self.columns
        )

    def with_action_order(self, columns: Sequence[str]) -> "Episode":
        """With its actions in the order of these `columns`, if it has the same ones in another order."""
        own = self.columns.get("actions", [])
        if own == list(columns) or sorted(own) != sorted(columns):
            return self
        actions = self.actions[:, list(map(own.index, columns))]
        return replace(self, actions=actions, columns=self.columns | {"actions": list(columns)})

    def __repr__(self) -> str:
        return f"<Episode of {len(self)} steps{'' if np.isnan(total := self.rewards.sum()) else f', return {total:g}'}>"


def check_time_steps(episodes: Sequence[Episode], names: Sequence[str]) -> None:
    """Refuse episodes that were logged at different rates: a model's step is one length of time."""
    steps = []
    for episode, name in zip(episodes, names, strict=True):
        if episode.times is not None and len(episode):
            span = episode.times[-1] - episode.times[0]
            seconds = pd.Timedelta(span).total_seconds() if episode.times.dtype.kind == "M" else span
            steps.append((len(episode), seconds / len(episode), name))
    longest, usual, other = max(steps, key=lambda x: x[0], default=(1, 0, ""))
    for length, step, name in steps:
        jitter = (1 / length + 1 / longest) / 4
        if abs(step - usual) > (STEP_TOLERANCE + jitter) * max(step, usual):
            raise ValueError(
                f"The time step of {name} is {step:g}, but that of {other} is {usual:g}. Resample them to one step, "
                "or pass time=False to read_episodes to pool them regardless."
            )


def numbers_in(info: Any, prefix: str = "") -> dict[str, np.ndarray]:
    """Copies of the numbers and arrays of numbers in an `info`. The keys of a nested one are joined with "/"."""
    found: dict[str, np.ndarray] = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, Mapping) and prefix.count("/") < MOST_INFO_DEPTH:
            found |= numbers_in(value, f"{prefix}{key}/")
        elif isinstance(value, int | float | list | tuple) or hasattr(value, "__array__"):
            with contextlib.suppress(ValueError, TypeError, RuntimeError):  # ragged, or not on the host
                if (array := np.asarray(value)).dtype.kind in "biuf":
                    found[f"{prefix}{key}"] = array.copy()
    return found


def stack_infos(steps: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """A key whose shape changes is left out."""
    stacked = {}
    for key in dict.fromkeys(key for step in steps for key in step):
        if len(shapes := {step[key].shape for step in steps if key in step}) == 1:
            missing = np.full(shapes.pop(), np.nan)
            stacked[key] = np.stack([step.get(key, missing) for step in steps])
    return stacked


def time_first(values: Any) -> Any:
    """A nest of arrays, from a list of steps or from a nest of sequences."""
    if isinstance(values, list) and values and isinstance(values[0], Mapping):
        values = {key: [step[key] for step in values] for key in values[0]}
    elif isinstance(values, list) and values and isinstance(values[0], tuple):
        values = tuple(map(list, zip(*values, strict=True)))
    if isinstance(values, Mapping):
        return {key: time_first(value) for key, value in values.items()}
    if isinstance(values, tuple):
        return tuple(map(time_first, values))
    if isinstance(values, Tensor):  # which may be on a GPU
        return values.numpy(force=True)
    if isinstance(values, list) and values and isinstance(values[0], Tensor):
        values = list(map(time_first, values))
    try:
        return np.asarray(values)
    except ValueError:  # values of uneven shape, such as a Sequence space gives
        return np.fromiter(values, object)


def stack(space: gym.Space, steps: list[Any]) -> Any:
    """One value of `space` per step, to arrays with time first."""
    return nested.build(space, lambda path, _: time_first([nested.pick(step, path) for step in steps]))


def take(space: gym.Space, arrays: Any, index: Any) -> Any:
    """Index the time axis of every array in a nest."""
    return nested.build(space, lambda path, _: nested.pick(arrays, path)[index])


def lengths(nest: Any) -> list[int]:
    """The length of each array in a nest."""
    return [len(leaf) if leaf.ndim else 0 for leaf in optree.tree_leaves(nest)]

"""Episodes with no environment: their spaces, which of them are held out, and how those are saved."""

import json
import math
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, cast

import gymnasium as gym
import numpy as np
import optree
from pydantic import Field

from workbench.checks import Share, checked
from workbench.data.episode import Episode, check_time_steps
from workbench.envs.recordings import Classes, space_of
from workbench.models import nested

MOST_CLASSES = 1024  # whole numbers that a key may span, to count as discrete
HISTORY = 1000  # steps that a model watches before it forecasts, where a log has them


@dataclass(frozen=True)
class HeldOut:
    """The end of a single log is `watched` from `past` steps earlier. Those are trained on, and never measured."""

    watched: list[Episode]
    past: int = 0

    @cached_property
    def episodes(self) -> list[Episode]:
        return [x.part(self.past, len(x)) for x in self.watched] if self.past else self.watched

    def with_past(self, episodes: list[Episode]) -> "HeldOut":
        """Any `episodes`, with their past if they are these."""
        return self if episodes == self.episodes else HeldOut(episodes)

    def shares_any(self, episodes: Sequence[Episode]) -> bool:
        return not set(map(_checksum, self.episodes)).isdisjoint(map(_checksum, episodes))


def prepare(episodes: Any, validation: Any) -> tuple[list[Episode], HeldOut, dict[str, Any]]:
    """What to train on, what to hold out, and the options that describe both. `validation` is a share, or episodes."""
    episodes = _listed(episodes, "episodes")
    if not isinstance(validation, Episode | Iterable):
        options = describe(episodes) | {"validation": (share := _share(validation))}
        return *split(episodes, share), options
    both = episodes + _listed(validation, "validation")
    options, both = describe(both) | {"validation": f"the last {len(both) - len(episodes)}"}, _aligned(both)
    return both[: len(episodes)], HeldOut(both[len(episodes) :]), options


def _listed(episodes: Any, name: str) -> list[Episode]:
    if isinstance(episodes, str | os.PathLike) or not (
        episodes := [episodes] if isinstance(episodes, Episode) else list(episodes)
    ):
        raise TypeError(f"Give one Episode or several as {name}, as read_episodes(path) returns them.")
    return episodes


@checked
def _share(validation: Annotated[Share, Field(lt=1)]) -> float:
    return validation


def describe(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The spaces, as JSON for `envs.recordings.space_of`, and a checksum of the data."""
    for number, episode in enumerate(episodes):
        if not isinstance(episode, Episode):
            raise TypeError(f"Episode {number} is a {type(episode).__name__}. Read files with read_episodes first.")
        if _layout(episode) != _layout(episodes[0]):
            raise ValueError(f"Episode {number} has {_layout(episode)}, but episode 0 has {_layout(episodes[0])}.")
    check_time_steps(episodes, [f"episode {number}" for number in range(len(episodes))])
    episodes, columns = _aligned(episodes), episodes[0].columns.get("actions", [])
    spaces = {kind: _space([getattr(x, kind) for x in episodes], kind) for kind in ("observations", "actions")}
    spaces["actions"] |= {"columns": columns} if columns[1:] else {}
    return spaces | {"checksum": zlib.crc32(np.array(list(map(_checksum, episodes))).tobytes())}


def split(episodes: Sequence[Episode], share: float) -> tuple[list[Episode], HeldOut]:
    """To train on, and to hold out. The data alone decides, so that all models of it can be compared.

    Copies of an episode stay together. Of a single episode, the end is held out.
    """
    checksums = list(map(_checksum, episodes := _aligned(episodes)))
    if not share:
        return list(episodes), HeldOut([])
    if len(distinct := sorted(set(checksums))) == 1:
        if (length := len(episodes[0])) < 3:
            raise ValueError(f"One episode of {length} steps leaves none to hold out. Record more.")
        cut = min(max(round((1 - share) * length), 1), length - 2)
        past = min(cut + 1, HISTORY)
        return [episodes[0].part(0, cut)], HeldOut([episodes[0].part(cut + 1 - past, length)], past)
    held = set(distinct[: min(max(round(share * len(distinct)), 1), len(distinct) - 1)])
    pairs = list(zip(episodes, checksums, strict=True))
    return [x for x, one in pairs if one not in held], HeldOut([x for x, one in pairs if one in held])


def settings_for(episodes: Sequence[Episode], spaces: Mapping[str, Any]) -> dict[str, Any]:
    """What takes the place of the preset's values, to train on these `episodes`."""
    steps, paid = sum(len(episode) + 1 for episode in episodes), not np.isnan(episodes[0].rewards).all()
    settings: dict[str, Any] = dict(envs=1, explorer_share=0, replay_size=steps + max(steps // 4, 10_000))
    settings |= dict(learn_rewards=paid, learn_agent=paid and getattr(space_of(spaces["actions"]), "n", 0) != 1)
    return settings


def to_arrays(episodes: Sequence[Episode], observations: gym.Space, actions: gym.Space) -> dict[str, np.ndarray]:
    arrays = {"lengths": np.array(list(map(len, episodes))), "rewards": np.concatenate([x.rewards for x in episodes])}
    for kind, space in ("observations", observations), ("actions", actions):
        for name, (path, leaf) in nested.leaves(space, "").items():
            values = np.concatenate([nested.pick(getattr(x, kind), path) for x in episodes])
            arrays[f"{kind}/{name}"] = leaf.numbers(values) if isinstance(leaf, Classes) else values
    labels = [{"columns": x.columns, "times": None if x.times is None else x.times.dtype.str} for x in episodes]
    arrays["labels"] = np.frombuffer(json.dumps(labels).encode(), np.uint8)
    arrays["times"] = np.frombuffer(b"".join(x.times.tobytes() for x in episodes if x.times is not None), np.uint8)
    return arrays | {"terminated": np.array([bool(x.terminated) for x in episodes])}


def from_arrays(arrays: Mapping[str, np.ndarray], observations: gym.Space, actions: gym.Space) -> list[Episode]:
    def part(kind: str, space: gym.Space, first: int, end: int) -> Any:
        def values(path: nested.Path, leaf: gym.Space) -> np.ndarray:
            stored = arrays[f"{kind}/{'/'.join(map(str, path))}"][first:end]
            return leaf.names[stored] if isinstance(leaf, Classes) else stored

        return nested.build(space, values)

    episodes, first, offset = [], 0, 0
    labels = json.loads(arrays["labels"].tobytes()) if "labels" in arrays else [{}] * len(arrays["lengths"])
    for number, (length, label) in enumerate(zip(arrays["lengths"], labels, strict=True)):
        times, end = None, first + length
        if label.get("times"):
            times = np.frombuffer(arrays["times"], label["times"], length + 1, offset)
            offset += times.nbytes
        seen = part("observations", observations, first + number, end + number + 1)
        steps = part("actions", actions, first, end), arrays["rewards"][first:end], arrays["terminated"][number]
        episodes.append(Episode(seen, *steps, times=times, columns=label.get("columns", {})))
        first = end
    return episodes


def _aligned(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode.with_action_order(episodes[0].columns.get("actions", [])) for episode in episodes]


def _layout(episode: Episode) -> dict[str, Any]:
    shapes = {x: optree.tree_map(lambda y: str(y.shape[1:]), getattr(episode, x)) for x in ("observations", "actions")}
    return shapes | {"rewards": not np.isnan(episode.rewards).all()}


def _checksum(episode: Episode) -> int:
    checksum, nest = 0, cast(Any, (episode.observations, episode.actions, episode.rewards))
    for values in list[Any](optree.tree_leaves(nest)):
        checksum = zlib.crc32(np.ascontiguousarray(values.tolist() if values.dtype.kind in "OU" else values), checksum)
    return checksum


def _space(values: list[Any], kind: str) -> dict[str, Any]:
    if isinstance(first := values[0], dict):
        return {"dict": {name: _space([x[name] for x in values], kind) for name in first}}
    if isinstance(first, tuple):
        return {"tuple": [_space([x[place] for x in values], kind) for place in range(len(first))]}
    if all(x.dtype.kind in "OU" and x.ndim == 1 and isinstance(x[0], str) for x in values):
        if len(names := sorted({str(name) for x in values for name in set(x.tolist())})) > MOST_CLASSES:
            raise ValueError(f"The {kind} have {len(names):,} texts such as {names[0]!r}, too many to be classes.")
        return {"classes": names}
    if (dtype := np.result_type(*{x.dtype for x in values})).kind not in "buif":
        raise ValueError(f"Each key of the {kind} must hold numbers, or one name for each step, not {first[0]!r}.")
    lows, highs = (np.array([extreme(x, 0) for x in values], float) for extreme in (np.fmin.reduce, np.fmax.reduce))
    low, high, box = np.nanmin(lows), np.nanmax(highs), {"shape": list(first.shape[1:]), "dtype": "float32"}
    if dtype.kind != "f" and first.ndim == 1 and high - low < MOST_CLASSES:
        return {"discrete": [int(high - low) + 1, int(low)]}
    if kind == "actions":
        bounds = np.vectorize(_outwards)(np.nan_to_num(np.nanmin(lows, 0)), np.nan_to_num(np.nanmax(highs, 0)))
        return box | {"bounds": [bound.tolist() for bound in bounds]}
    if first.ndim > 2 and dtype == np.uint8:
        return box | {"dtype": "uint8", "bounds": [0, 255]}
    if first.ndim > 2 and dtype.kind == "f" and 0 <= low < high <= 1:
        return box | {"bounds": [0, 1]}
    return box | {"dtype": "float32" if dtype == np.float32 else "float64"}


def _outwards(low: float, high: float) -> tuple[float, float]:
    """Round bounds, so that actions seen from -1.98 to 1.99 may be from -2 to 2."""
    unit = 10.0 ** (math.floor(math.log10(high - low or 1)) - 1)
    return math.floor(low / unit) * unit, (math.ceil(high / unit) + (high == low)) * unit

"""Multi-agent observation dicts: chosen keys joined into one float32 vector, with no space needed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiBinary, Space

from .arrays import FLOAT32, Array, Shape, as_array, batch_shape, cast, join, shared_batch
from .dispatch import flatdim
from .nested import FlatLeaf
from .paths import at

POLICY_OBS_KEYS = ("ego", "tasks", "others")
"""The keys that `flatten_obs_dict` requires, in the order it joins them."""
POLICY_OBS_FEATURE_RANKS = MappingProxyType({"ego": 1, "tasks": 2, "others": 2, "gat": 1, "reconfiguration": 1})
"""For each key of a policy's observation, how many of its trailing axes are features."""
CENTRAL_STATE_KEYS = ("agents", "tasks", "global", "focal")
"""The keys that `flatten_state_dict` requires, in the order it joins them."""
CENTRAL_STATE_FEATURE_RANKS = MappingProxyType({"agents": 2, "tasks": 2, "global": 1, "focal": 2})
"""For each key of the central state, how many of its trailing axes are features."""
_NEEDS_FLATTEN = "[{!r}]: expected an array of features, got {}; for choices and nested spaces, use flatten(space, x)"


@dataclass(frozen=True)
class DictLayout:
    """Which keys of a dict are joined: all of `keys`, then those of `optional` that are present.

    `ranks[key]` counts the trailing axes that are features. They are ravelled, and the axes before them are kept.
    """

    keys: Sequence[str]
    ranks: Mapping[str, int]
    optional: Sequence[str] = ()

    def __post_init__(self) -> None:
        names = [*self.keys, *self.optional]
        if isinstance(self.keys, str | set) or isinstance(self.optional, str | set) or len(set(names)) < len(names):
            raise ValueError(f"expected tuples of distinct keys, got {self.keys!r} and {self.optional!r}")
        for key in names:
            if not isinstance(rank := self.ranks.get(key), int | np.integer) or rank < 0:
                raise ValueError(f"expected a rank of 0 or more for {key!r}, got {rank!r}")
        object.__setattr__(self, "keys", tuple(self.keys))
        object.__setattr__(self, "optional", tuple(self.optional))
        object.__setattr__(self, "ranks", {key: int(self.ranks[key]) for key in names})

    def flatten(self, values: Any) -> Any:
        """Join a mapping into float32: a tensor if any value is one, else an array. Anything else is returned."""
        if not isinstance(values, Mapping):
            return values
        arrays = {}
        for key, value in self._select(values).items():
            if isinstance(value, Mapping | Space) or (isinstance(value, int | np.integer) and self.ranks[key]):
                raise TypeError(_NEEDS_FLATTEN.format(key, type(value).__name__))
            array = at((key,), as_array, value)
            arrays[key] = array if array.itemsize <= 4 else at((key,), cast, array, FLOAT32)  # it might overflow
        batch, features = self._shapes(arrays)
        return join([array.reshape(*batch, math.prod(features[key])) for key, array in arrays.items()], FLOAT32)

    def unflatten(self, space: Any, flat: Any) -> dict[str, Array]:
        """Split a vector, or a batch of them, into the keys that were joined, in the shapes and dtypes of `space`."""
        flat, parts = as_array(flat), {}
        batch = batch_shape(flat, (self.flatdim(space),))
        for leaf, (key, shape) in zip(self.flat_leaves(space), self._shapes_of(space)[1].items(), strict=True):
            parts[key] = at(leaf.path, cast, flat[..., leaf.slice], leaf.space.dtype, True).reshape(batch + shape)
        return parts

    def flat_leaves(self, space: Any) -> list[FlatLeaf]:
        """List the slice that each key of a `Dict` space takes."""
        leaves, start = [], 0
        for key, shape in self._shapes_of(space)[1].items():
            leaves.append(FlatLeaf((key,), str(key), space[key], slice(start, start + math.prod(shape))))
            start += math.prod(shape)
        return leaves

    def flatdim(self, space: Any) -> int:
        """Return the length of the joined vector, or the number of values in a space that is not a `Dict`."""
        if not isinstance(space, Mapping):
            return flatdim(space) if getattr(space, "shape", None) is None else math.prod(space.shape)
        return sum(map(math.prod, self._shapes_of(space)[1].values()))

    def flatten_space(self, space: Any) -> Space:
        """Return the unbounded float32 box of joined vectors. A space that is not a `Dict` is returned as it is."""
        if not isinstance(space, Mapping):
            return space
        return Box(-np.inf, np.inf, (*self._shapes_of(space)[0], self.flatdim(space)), np.float32)

    def _select(self, mapping: Mapping[str, Any]) -> dict[str, Any]:
        present = set(mapping)  # on a Dict space, `in` would test for a point, not a key
        if missing := [key for key in self.keys if key not in present]:
            raise KeyError(f"missing {missing}: expected the keys {list(self.keys)}, got {list(mapping)}")
        return {key: mapping[key] for key in (*self.keys, *self.optional) if key in present}

    def _shapes_of(self, space: Any) -> tuple[Shape, dict[str, Shape]]:
        if not isinstance(space, Mapping):
            raise TypeError(f"expected a Dict space, got {type(space).__name__}")
        for key, box in (boxes := self._select(space)).items():
            if not isinstance(box, Box | MultiBinary):
                raise TypeError(_NEEDS_FLATTEN.format(key, type(box).__name__))
        return self._shapes(boxes)

    def _shapes(self, parts: dict[str, Any]) -> tuple[Shape, dict[str, Shape]]:
        """Split the shapes of arrays or boxes into the leading axes that all share, and each key's features."""
        batches, features = {}, {}
        for key, part in parts.items():
            shape, rank = tuple(part.shape), self.ranks[key]
            if len(shape) < rank:
                raise ValueError(f"[{key!r}]: expected at least {rank} feature axes, got shape {shape}")
            batches[key], features[key] = shape[: len(shape) - rank], shape[len(shape) - rank :]
        return shared_batch({(key,): batch for key, batch in batches.items()}), features


POLICY_OBS = DictLayout(POLICY_OBS_KEYS, POLICY_OBS_FEATURE_RANKS, optional=("gat",))
CENTRAL_STATE = DictLayout(CENTRAL_STATE_KEYS, CENTRAL_STATE_FEATURE_RANKS)


def flatten_obs_dict(obs: Any) -> Any:
    """Join `ego`, `tasks`, `others` and, if present, `gat` into float32. What is not a mapping is returned."""
    return POLICY_OBS.flatten(obs)


def flatten_state_dict(state: Any) -> Any:
    """Join `agents`, `tasks`, `global` and `focal` into float32. What is not a mapping is returned."""
    return CENTRAL_STATE.flatten(state)


def flat_obs_dim(space: Space) -> int:
    """Return the length of `flatten_obs_dict` for points of `space`."""
    return POLICY_OBS.flatdim(space)


def flat_obs_space(space: Space) -> Space:
    """Return the space of `flatten_obs_dict` for points of `space`."""
    return POLICY_OBS.flatten_space(space)


def flat_state_space(space: Space) -> Space:
    """Return the space of `flatten_state_dict` for points of `space`."""
    return CENTRAL_STATE.flatten_space(space)

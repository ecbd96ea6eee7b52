"""`Discrete` and `MultiDiscrete`: one one-hot field for each choice."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from .arrays import Array, as_array, batch_shape, cast, like, require, to_numpy
from .dispatch import flatdim, flatten, flatten_space, unflatten


def _classes(space: Any) -> int:
    """Gymnasium keeps `n` in the space's own dtype, where a count such as 200 in int8 has wrapped around."""
    count = int(space.n)
    return count if count > 0 else count + 256**space.dtype.itemsize


def _fields(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the size and the first value of each field."""
    if isinstance(space, Discrete):
        return np.array([_classes(space)]), np.array([space.start])
    return space.nvec.astype(np.int64).ravel(), space.start.ravel()


@flatdim.register
def _flatdim(space: Discrete | MultiDiscrete) -> int:
    return int(_fields(space)[0].sum())


@flatten_space.register
def _flatten_space(space: Discrete | MultiDiscrete) -> Box:
    return Box(0, 1, (_flatdim(space),), space.start.dtype)


@flatten.register(Discrete)
def flatten_discrete(space: Any, x: Any) -> Array:
    if isinstance(x, int | np.integer) and 0 <= (index := int(x) - int(space.start)) < space.n:
        flat = np.zeros(space.n, space.dtype)  # the commonest call of all, so it skips the array machinery
        flat[index] = 1
        return flat
    return flatten_fields(space, x)


@flatten.register(MultiDiscrete)
def flatten_fields(space: Any, x: Any) -> Array:
    sizes, starts = _fields(space)
    values = to_numpy(cast(x, space.dtype))
    batch = batch_shape(values, space.shape)
    rows = values.reshape(math.prod(batch), len(sizes))
    indices = (rows - starts).view(f"u{rows.itemsize}")  # unsigned, as the difference may not fit a signed dtype
    bad = (rows < starts) | (indices >= sizes)
    if np.count_nonzero(bad):
        field = np.argwhere(bad)[0, 1]
        first = int(starts[field])
        require(~bad.reshape(values.shape), values, f"a value from {first} to {first + sizes[field].item() - 1}")
    ends = sizes.cumsum()
    length = ends[-1] if len(ends) else 0
    flat = np.zeros((len(rows), length), space.dtype)
    flat[np.arange(len(rows))[:, None], indices.astype(np.int64) + (ends - sizes)] = 1
    return like(flat.reshape(*batch, length), x)


@unflatten.register(Discrete | MultiDiscrete)
def _unflatten(space: Any, flat: Any, nearest: bool = False) -> Any:
    sizes, starts = _fields(space)
    offsets, length = sizes.cumsum() - sizes, int(sizes.sum())
    scores = to_numpy(as_array(flat))
    batch = batch_shape(scores, (length,))
    peaks = np.maximum.reduceat(scores, offsets, axis=-1)  # (*batch, fields)
    require(peaks > -np.inf, peaks, "a largest entry in each one-hot field")
    if not nearest:
        advice = "(pass nearest=True to decode soft output)"
        require((scores == 0) | (scores == 1), scores, f"0 or 1 {advice}")
        ones = np.add.reduceat(scores, offsets, axis=-1, dtype=np.int64)
        require(ones == 1, ones, f"the entries of each one-hot field to add up to 1 {advice}")
    positions = np.where(scores == peaks.repeat(sizes, axis=-1), np.arange(length), length)
    indices = np.minimum.reduceat(positions, offsets, axis=-1) - offsets
    values = indices.astype(space.dtype) + starts
    require(values >= starts, indices, f"a class whose value {space.dtype} can hold")
    return like(values.reshape(batch + space.shape), flat)[()]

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
    return _classes(space) if isinstance(space, Discrete) else int(space.nvec.sum(dtype=np.int64))


@flatten_space.register
def _flatten_space(space: Discrete | MultiDiscrete) -> Box:
    return Box(0, 1, (_flatdim(space),), space.start.dtype)


# One valid point takes a path of plain Python, since each NumPy call costs more than its work at that size.


@flatten.register(Discrete)
def flatten_discrete(space: Any, x: Any) -> Array:
    if isinstance(x, (int, np.integer)) and 0 <= (index := int(x) - int(space.start)) < (size := int(space.n)):
        flat = np.zeros(size, space.dtype)
        flat[index] = 1
        return flat
    return _flatten_batch(space, x)


@flatten.register(MultiDiscrete)
def flatten_multi_discrete(space: Any, x: Any) -> Array:
    if type(x) is not np.ndarray or x.dtype != space.dtype or x.shape != space.shape or x.ndim != 1 or len(x) > 100:
        return _flatten_batch(space, x)
    sizes, offset = space.nvec.tolist(), 0
    flat = np.zeros(sum(sizes), space.dtype)
    for value, start, size in zip(x.tolist(), space.start.tolist(), sizes, strict=True):
        if not 0 <= value - start < size:
            return _flatten_batch(space, x)  # which words the error
        flat[offset + value - start] = 1
        offset += size
    return flat


def _flatten_batch(space: Any, x: Any) -> Array:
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
    offsets, length = sizes.cumsum() - sizes, int(sizes.sum())
    flat = np.zeros((len(rows), length), space.dtype)
    flat[np.arange(len(rows))[:, None], indices.astype(np.int64) + offsets] = 1
    return like(flat.reshape(*batch, length), x)


@unflatten.register(Discrete | MultiDiscrete)
def _unflatten(space: Any, flat: Any, nearest: bool = False) -> Any:
    sizes, starts = _fields(space)
    scores = to_numpy(as_array(flat))
    batch = batch_shape(scores, (sum(sizes.tolist()),))
    indices, offset = np.empty((*batch, len(sizes)), np.int64), 0
    for field, size in enumerate(sizes.tolist()):
        indices[..., field] = scores[..., offset : offset + size].argmax(-1)
        offset += size
    values = indices.astype(space.dtype) + starts
    require(values >= starts, indices, "a class whose value fits the dtype of the space")
    point = values.reshape(batch + space.shape)[()]
    if nearest:
        peaks = np.maximum.reduceat(scores, sizes.cumsum() - sizes, axis=-1)
        require(peaks > -np.inf, peaks, "a largest entry in each one-hot field")
    else:
        encode = flatten_discrete if isinstance(space, Discrete) else flatten_multi_discrete
        expected = "a single 1 among zeros in each one-hot field (nearest=True decodes soft output)"
        require(scores == encode(space, point), scores, expected)
    return like(np.asarray(point), flat)[()]

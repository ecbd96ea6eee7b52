"""The leaves of fixed length: boxes are ravelled, choices become one-hots, and text becomes padded codes."""

import math
import reprlib
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Text, utils

from .arrays import Array, as_array, batch_shape, cast, like, map_points, map_rows, nearest_within, require, to_numpy
from .dispatch import flatdim, flatten, flatten_space, unflatten

INT32 = np.dtype(np.int32)


@flatten.register(Box | MultiBinary)
def flatten_box(space: Any, x: Any, copy: bool = True) -> Array:
    values, shape = _checked(space, x, copy), space.shape
    return values.ravel() if values.shape == shape else values.reshape(*batch_shape(values, shape), math.prod(shape))


def _checked(space: Any, x: Any, copy: bool) -> Array:
    values = cast(x, space.dtype, copy)  # A Box's bounds are not checked, as real environments overstep them.
    if isinstance(space, MultiBinary) and np.count_nonzero((bits := to_numpy(values)) >> 1):
        require(bits >> 1 == 0, bits, "0 or 1")
    return values


@unflatten.register(Box | MultiBinary)
def _unflatten_box(space: Any, flat: Any, nearest: bool = False) -> Array:
    values = as_array(flat)
    shape = batch_shape(values, (math.prod(space.shape),)) + space.shape
    if not nearest:
        return _checked(space, flat, copy=True).reshape(shape)
    low, high = (space.low, space.high) if isinstance(space, Box) else np.array([[0], [1]], space.dtype)
    return nearest_within(values.reshape(shape), low, high)


def _choices(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of classes of each choice, and the value of its first class."""
    if isinstance(space, MultiDiscrete):
        return space.nvec.astype(np.int64).ravel(), space.start.ravel()
    return np.array([_flatdim(space)]), np.array([space.start])


@flatdim.register
def _flatdim(space: Discrete | MultiDiscrete) -> int:
    if isinstance(space, MultiDiscrete):
        return int(space.nvec.sum(dtype=np.int64))
    # Gymnasium keeps `n` in the space's own dtype, where a count such as 200 in int8 has wrapped around.
    return count if (count := int(space.n)) > 0 else count + 256**space.start.itemsize


@flatten_space.register
def _flatten_space(space: Discrete | MultiDiscrete) -> Box:
    return Box(0, 1, (_flatdim(space),), space.start.dtype)


@flatten.register(Discrete | MultiDiscrete)
def flatten_choices(space: Any, x: Any) -> Array:
    """One valid point is encoded in plain Python, since each NumPy call costs more than its work at that size."""
    if type(space) is Discrete:
        if isinstance(x, (int, np.integer)) and 0 <= (index := int(x) - int(space.start)) < (size := int(space.n)):
            flat = np.zeros(size, space.dtype)
            flat[index] = 1
            return flat
    elif type(x) is np.ndarray and x.dtype == space.dtype and x.shape == space.shape and x.ndim == 1 and len(x) <= 100:
        sizes, offset = space.nvec.tolist(), 0
        flat = np.zeros(sum(sizes), space.dtype)
        for value, start, size in zip(x.tolist(), space.start.tolist(), sizes, strict=True):
            if not 0 <= value - start < size:
                return _one_hots(space, x)  # which words the error
            flat[offset + value - start] = 1
            offset += size
        return flat
    return _one_hots(space, x)


def _one_hots(space: Any, x: Any) -> Array:
    sizes, starts = _choices(space)
    values = to_numpy(cast(x, space.dtype))
    batch = batch_shape(values, space.shape)
    rows = values.reshape(math.prod(batch), len(sizes))
    indices = (rows - starts).view(f"u{rows.itemsize}")  # unsigned, as the difference may not fit a signed dtype
    if np.count_nonzero(bad := (rows < starts) | (indices >= sizes)):
        choice = np.argwhere(bad)[0, 1]
        first = int(starts[choice])
        require(~bad.reshape(values.shape), values, f"a value from {first} to {first + sizes[choice].item() - 1}")
    offsets, length = sizes.cumsum() - sizes, int(sizes.sum())
    flat = np.zeros((len(rows), length), space.dtype)
    flat[np.arange(len(rows))[:, None], indices.astype(np.int64) + offsets] = 1
    return like(flat.reshape(*batch, length), x)


@unflatten.register(Discrete | MultiDiscrete)
def _unflatten_choices(space: Any, flat: Any, nearest: bool = False) -> Any:
    sizes, starts = _choices(space)
    scores = to_numpy(as_array(flat))
    batch = batch_shape(scores, (sum(sizes.tolist()),))
    indices, offset = np.empty((*batch, len(sizes)), np.int64), 0
    for choice, size in enumerate(sizes.tolist()):
        indices[..., choice] = scores[..., offset : offset + size].argmax(-1)
        offset += size
    values = indices.astype(space.dtype) + starts
    require(values >= starts, indices, "a class whose value fits the dtype of the space")
    point = values.reshape(batch + space.shape)[()]
    if nearest:
        peaks = np.maximum.reduceat(scores, sizes.cumsum() - sizes, axis=-1)
        require(peaks > -np.inf, peaks, "a largest entry in each one-hot")
    else:
        expected = "a single 1 among zeros in each one-hot (nearest=True decodes soft output)"
        require(scores == flatten_choices(space, point), scores, expected)
    return like(np.asarray(point), flat)[()]


@flatten.register
def _flatten_text(space: Text, x: Any) -> Array:
    def encode(text: Any) -> Any:
        if not isinstance(text, str) or not space.min_length <= len(text) <= space.max_length:
            lengths = f"{space.min_length} to {space.max_length}"
            raise ValueError(f"expected a string of {lengths} characters, got {reprlib.repr(text)}")
        if unknown := set(text) - space.character_set:
            raise ValueError(f"expected characters from the space's charset, got {sorted(unknown)}")
        return utils.flatten(space, text)

    return map_points(encode, np.array(x, dtype=object), space.max_length, INT32)


@unflatten.register
def _unflatten_text(space: Text, flat: Any, nearest: bool = False) -> Any:
    padding = len(space.character_list)
    high = np.full(space.max_length, padding, INT32)
    high[: space.min_length] -= 1

    def decode(row: Array) -> str:
        codes = to_numpy(nearest_within(row, np.zeros_like(high), high) if nearest else cast(row, INT32))
        require((codes >= 0) & (codes <= high), codes, f"{space.min_length} or more codes from 0 to {padding - 1}")
        if not nearest:
            require((codes == padding) | (np.cumsum(codes == padding) == 0), codes, "only padding after the text")
        return utils.unflatten(space, codes)

    return map_rows(decode, flat, space.max_length)

"""`OneOf`: the index of the chosen space, then its vector, padded with that vector's first entry."""

import reprlib
from typing import Any

import numpy as np
from gymnasium.spaces import Box, OneOf

from .arrays import FLOAT32, Array, as_array, cast, check_fits, join, map_points, map_rows
from .boxes import nearest_within
from .dispatch import flatdim, flatten, flatten_space, unflatten
from .nested import flat_dtype, is_vector, promote
from .paths import at


def _dtype(space: OneOf, dtypes: list[np.dtype | None]) -> np.dtype:
    """Promote the options' dtypes, and widen the result if it cannot hold the last index."""
    dtype, last = promote(*dtypes) or FLOAT32, len(space.spaces) - 1
    fits = np.array(last).astype(dtype).item() == last and (dtype != np.float16 or last <= 2048)
    return dtype if fits else np.result_type(dtype, np.min_scalar_type(last))


@flatdim.register
def _flatdim(space: OneOf) -> int:
    is_vector(space)  # refuses absurd nesting
    return 1 + max(at((index,), flatdim, option) for index, option in enumerate(space.spaces))


@flatten_space.register
def _flatten_space(space: OneOf) -> Box:
    length = _flatdim(space)
    boxes = [flatten_space(option) for option in space.spaces]
    pairs = zip(space.spaces, boxes, strict=True)
    dtype = _dtype(space, [box.dtype if box.low.size else flat_dtype(option) for option, box in pairs])
    # An option of length 0 is padded with zeros.
    low = np.full(length, min(box.low.min().item() if box.low.size else 0 for box in boxes), dtype)
    high = np.full(length, max(box.high.max().item() if box.low.size else 0 for box in boxes), dtype)
    low[0], high[0] = 0, len(boxes) - 1
    return Box(low, high, dtype=dtype)


def _points(x: Any) -> np.ndarray:
    """Return an `(index, value)` pair, or nested tuples of them, as an object array of pairs."""
    if isinstance(x, tuple | list) and all(isinstance(item, tuple | list) for item in x):
        return np.stack([_points(item) for item in x]) if x else np.empty(0, object)
    point = np.empty((), object)
    point[()] = x
    return point


@flatten.register
def _flatten(space: OneOf, x: Any) -> Array:
    length, dtype = _flatdim(space), _dtype(space, [flat_dtype(option) for option in space.spaces])

    def encode(point: Any) -> Array:
        if not isinstance(point, tuple | list) or len(point) != 2:
            raise ValueError(f"expected an (index, value) pair, got {reprlib.repr(point)}")
        index = _index(space, point[0])
        flat = as_array(at((index,), flatten, space.spaces[index], point[1]))
        if flat.ndim != 1:
            raise ValueError("expected one value beside the index, got a batch; pass a tuple of (index, value) pairs")
        at((index,), check_fits, flat, dtype)
        if not len(flat):
            flat = np.zeros(length - 1, dtype)
        return join([np.array([index], dtype), flat, flat[[0] * (length - 1 - len(flat))]], dtype)

    return map_points(encode, _points(x), length, dtype)


@unflatten.register
def _unflatten(space: OneOf, flat: Any, nearest: bool = False) -> Any:
    def decode(row: Array) -> tuple[np.int64, Any]:
        first = nearest_within(row[:1], np.array([0]), np.array([len(space.spaces) - 1])) if nearest else row[:1]
        index = _index(space, first[0])
        option = space.spaces[index]
        return np.int64(index), at((index,), unflatten, option, row[1 : 1 + flatdim(option)], nearest)

    return map_rows(decode, flat, _flatdim(space))


def _index(space: OneOf, value: Any) -> int:
    index = cast(value, np.dtype(np.int64))
    if index.ndim or not 0 <= index < len(space.spaces):
        raise ValueError(f"expected an index from 0 to {len(space.spaces) - 1}, got {index}")
    return int(index)

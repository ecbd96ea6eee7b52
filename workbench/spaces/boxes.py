"""`Box` and `MultiBinary`: the values themselves, ravelled."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from .arrays import Array, as_array, batch_shape, cast, like, require, to_numpy
from .dispatch import flatdim, flatten, flatten_space, unflatten


@flatdim.register
def _flatdim(space: Box | MultiBinary) -> int:
    return math.prod(space.shape)


@flatten_space.register
def _flatten_space(space: Box | MultiBinary) -> Box:
    low, high = _bounds(space)
    return Box(low.flatten(), high.flatten(), dtype=low.dtype)


@flatten.register
def flatten_box(space: Box | MultiBinary, x: Any, copy: bool = True) -> Array:
    values = _checked(space, x, copy)
    shape = space.shape
    if values.shape == shape:
        return values.ravel()
    return values.reshape(*batch_shape(values, shape), math.prod(shape))


@unflatten.register
def _unflatten(space: Box | MultiBinary, flat: Any, nearest: bool = False) -> Array:
    values = as_array(flat)
    shape = batch_shape(values, (math.prod(space.shape),)) + space.shape
    if nearest:
        return nearest_within(values.reshape(shape), *_bounds(space))
    return _checked(space, flat, copy=True).reshape(shape)


def _checked(space: Any, x: Any, copy: bool) -> Array:
    # A Box's bounds are not checked, as real environments overstep them.
    values = cast(x, space.dtype, copy)
    if isinstance(space, MultiBinary):
        array = to_numpy(values)
        if np.count_nonzero(array >> 1):  # any bit but the lowest
            require((array == 0) | (array == 1), array, "0 or 1")
    return values


def _bounds(space: Box | MultiBinary) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(space, Box):
        return space.low, space.high
    return np.zeros(space.shape, space.dtype), np.ones(space.shape, space.dtype)


def nearest_within(values: Any, low: np.ndarray, high: np.ndarray) -> Array:
    """Return the closest values that lie within the bounds and have their dtype."""
    if (values != values).any():
        raise ValueError("expected numbers, got NaN, which has no nearest point")
    if low.dtype.kind == "f":
        return cast(values.clip(like(low, values), like(high, values)), low.dtype)
    array = to_numpy(values)
    if array.dtype.kind == "f":
        array = np.asarray(np.rint(array))
    with np.errstate(invalid="ignore"):
        result = array.astype(low.dtype)
    # Clip after the cast, since a float cannot hold every 64-bit bound.
    np.copyto(result, low, where=array <= low)
    np.copyto(result, high, where=array >= high)
    return like(result, values)

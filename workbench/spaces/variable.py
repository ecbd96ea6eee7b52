"""Spaces whose points vary in form. A `OneOf` is padded; a `Sequence` or `Graph` has each item flattened in place."""

import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Graph, GraphInstance, OneOf, Sequence, Space, Tuple

from . import arrays
from .arrays import FLOAT32, Array, as_array, cast, check_fits, join, map_points, map_rows, nearest_within, require
from .dispatch import flatdim, flatten, flatten_space, unflatten
from .nested import flat_dtype, has_items, is_vector
from .paths import at

INT64 = np.dtype(np.int64)


@flatdim.register
def _flatdim_one_of(space: OneOf) -> int:
    is_vector(space)  # refuses absurd nesting
    return 1 + max(at((index,), flatdim, option) for index, option in enumerate(space.spaces))


@flatten_space.register
def _flatten_space_one_of(space: OneOf) -> Box:
    length, dtype, boxes = _flatdim_one_of(space), _dtype(space), [flatten_space(option) for option in space.spaces]
    low = np.full(length, min(box.low.min().item() if box.low.size else 0 for box in boxes), dtype)
    high = np.full(length, max(box.high.max().item() if box.low.size else 0 for box in boxes), dtype)
    low[0], high[0] = 0, len(boxes) - 1
    return Box(low, high, dtype=dtype)


@flatten.register
def _flatten_one_of(space: OneOf, x: Any) -> Array:
    """The option's index, then its vector, padded with that vector's first entry, or with zeros if it is empty."""
    length, dtype = _flatdim_one_of(space), _dtype(space)

    def encode(point: Any) -> Array:
        if not isinstance(point, tuple | list) or len(point) != 2:
            raise ValueError(f"expected an (index, value) pair, got {reprlib.repr(point)}")
        index = _index(space, point[0])
        flat = as_array(at((index,), flatten, space.spaces[index], point[1]))
        if flat.ndim != 1:
            raise ValueError("expected one value beside the index, got a batch; pass a tuple of (index, value) pairs")
        at((index,), check_fits, flat, dtype)
        flat = flat if len(flat) else np.zeros(length - 1, dtype)
        return join([np.array([index], dtype), flat, flat[[0] * (length - 1 - len(flat))]], dtype)

    return map_points(encode, _pairs(x), length, dtype)


@unflatten.register
def _unflatten_one_of(space: OneOf, flat: Any, nearest: bool = False) -> Any:
    def decode(row: Array) -> tuple[np.int64, Any]:
        first = nearest_within(row[:1], np.array([0]), np.array([len(space.spaces) - 1])) if nearest else row[:1]
        option = space.spaces[index := _index(space, first[0])]
        return np.int64(index), at((index,), unflatten, option, row[1 : 1 + flatdim(option)], nearest)

    return map_rows(decode, flat, _flatdim_one_of(space))


def _dtype(space: OneOf) -> np.dtype:
    """Promote the options' dtypes, and widen the result if it cannot hold the last index."""
    dtype, last = flat_dtype(space.spaces) or FLOAT32, len(space.spaces) - 1
    fits = np.array(last).astype(dtype).item() == last and (dtype != np.float16 or last <= 2048)
    return dtype if fits else np.result_type(dtype, np.min_scalar_type(last))


def _pairs(x: Any) -> np.ndarray:
    """Return an `(index, value)` pair, or nested tuples of them, as an object array of pairs."""
    if isinstance(x, tuple | list) and all(isinstance(item, tuple | list) for item in x):
        return np.stack([_pairs(item) for item in x]) if x else np.empty(0, object)
    return np.fromiter([x], object).reshape(())


def _index(space: OneOf, value: Any) -> int:
    index = cast(value, INT64)
    if index.ndim or not 0 <= index < len(space.spaces):
        raise ValueError(f"expected an index from 0 to {len(space.spaces) - 1}, got {index}")
    return int(index)


@flatdim.register
def _flatdim(space: Sequence | Graph) -> int:
    raise ValueError(f"expected a space of fixed length, got a {type(space).__name__}; pad it into a Box")


@flatten_space.register
def _flatten_space(space: Sequence | Graph) -> Space:
    is_vector(space)  # refuses absurd nesting
    if isinstance(space, Sequence):
        return Sequence(flatten_space(space.feature_space), stack=space.stack)
    return Graph(flatten_space(space.node_space), None if space.edge_space is None else flatten_space(space.edge_space))


@flatten.register
def _flatten(space: Sequence | Graph, x: Any) -> Any:
    return _map_items(space, x, flatten, _flatten_stack)


@unflatten.register
def _unflatten(space: Sequence | Graph, flat: Any, nearest: bool = False) -> Any:
    return _map_items(space, flat, partial(unflatten, nearest=nearest), partial(_unflatten_stack, nearest=nearest))


def _map_items(space: Sequence | Graph, x: Any, one: Callable[..., Any], stack: Callable[..., Any]) -> Any:
    """Check the structure of `x`, and convert its items: `one` at a time, or a whole `stack`, with its count."""
    is_vector(space)  # refuses absurd nesting
    if isinstance(space, Sequence):
        if space.stack:
            return stack(space.feature_space, x)[0]
        if not has_items(x):
            raise ValueError(f"expected a tuple of items, got {reprlib.repr(x)}")
        return tuple(at((index,), one, space.feature_space, item) for index, item in enumerate(x))
    if not isinstance(x, GraphInstance):
        raise ValueError(f"expected a GraphInstance, got {reprlib.repr(x)}")
    nodes, node_count = at(("nodes",), stack, space.node_space, x.nodes)
    if x.edges is None and x.edge_links is None:
        return GraphInstance(nodes, None, None)
    if space.edge_space is None:
        raise ValueError("expected no edges and no edge_links, as the space has no edge_space")
    edges, edge_count = at(("edges",), stack, space.edge_space, x.edges)
    return GraphInstance(nodes, edges, at(("edge_links",), _checked_links, x.edge_links, node_count, edge_count))


def _checked_links(links: Any, node_count: int, edge_count: int) -> Array:
    ends = arrays.to_numpy(cast(links, INT64))
    if ends.shape != (edge_count, 2):
        raise ValueError(f"expected shape {(edge_count, 2)}, one row for each edge, got shape {ends.shape}")
    require((ends >= 0) & (ends < node_count), ends, f"node numbers below {node_count}")
    return cast(links, arrays.dtype_of(as_array(links)), copy=True)


def _flatten_stack(space: Space, items: Any) -> tuple[Any, int]:
    """A stack is a batch with one axis, so its items need a fixed length."""
    length = flatdim(space)
    empty = isinstance(items, tuple | list) and not items and not isinstance(space, Tuple)
    flat = np.zeros((0, length), flatten_space(space).dtype) if empty else flatten(space, items)
    return flat, _count(flat, length)


def _unflatten_stack(space: Space, flat: Any, nearest: bool) -> tuple[Any, int]:
    count = _count(flat, flatdim(space))
    return unflatten(space, flat, nearest), count


def _count(flat: Any, length: int) -> int:
    if len(axes := arrays.batch_shape(as_array(flat), (length,))) != 1:
        raise ValueError(f"expected a stack of items along one axis, got the leading axes {tuple(axes)}")
    return axes[0]

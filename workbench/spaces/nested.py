"""`Dict` and `Tuple`: their leaves' vectors side by side, in the space's order."""

import functools
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, OneOf, Sequence, Space, Tuple

from .arrays import FLOAT32, Array, as_array, batch_shape, check_fits, dtype_of, join, shared_batch
from .dispatch import flatdim, flatten, flatten_space, has_fixed_length, unflatten
from .leaves import flatten_box, flatten_choices
from .paths import Path, at, located

MAX_DEPTH = 64
ARRAY_SPACES = frozenset({Box, Discrete, MultiBinary, MultiDiscrete})


@dataclass(frozen=True)
class FlatLeaf:
    """Where one leaf of a space lies in the flat vector: `flat[..., leaf.slice]`."""

    path: Path
    label: str
    space: Space
    slice: slice


def flat_leaves(space: Space) -> list[FlatLeaf]:
    """List the leaves of `space` in flat order. The label of `['arm'][1]` is `arm.1`; a lone leaf's is `value`."""
    is_vector(space)  # refuses absurd nesting
    leaves, start = [], 0
    for path, leaf in walk(space):
        stop = start + at(path, flatdim, leaf)
        label = ".".join(repr(key) if "." in str(key) else str(key) for key in path) if path else "value"
        leaves.append(FlatLeaf(path, label, leaf, slice(start, stop)))
        start = stop
    return leaves


def children(space: Any) -> Iterable[tuple[Any, Space]]:
    return space.spaces.items() if isinstance(space.spaces, dict) else enumerate(space.spaces)


def is_container(space: Space) -> bool:
    """Whether `space` is a `Dict` or a `Tuple`. A subclass with a flatten of its own counts as a leaf."""
    return flatten.dispatch(type(space)) is _flatten


def walk(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """Yield each leaf with its path."""
    if is_container(space):
        for key, child in children(space):
            yield from walk(child, (*path, key))
    else:
        yield path, space


def is_vector(space: Any, depth: int = 0) -> bool:
    """Whether `space` flattens to one vector. Every recursion starts here, so this also limits the nesting."""
    if type(space) in ARRAY_SPACES:
        return True
    if depth >= MAX_DEPTH:
        raise ValueError(f"expected spaces nested at most {MAX_DEPTH} deep; does this one contain itself?")
    if type(space) in (Dict, Tuple) or isinstance(space, (Dict, Tuple, OneOf)):
        return all([is_vector(child, depth + 1) for _, child in children(space) if type(child) not in ARRAY_SPACES])
    for name in ("feature_space", "node_space", "edge_space") if isinstance(space, Sequence | Graph) else ():
        is_vector(getattr(space, name, None), depth + 1)
    return has_fixed_length(space)


def flat_dtype(spaces: Iterable[Any]) -> np.dtype | None:
    """Return the dtype of these spaces' joined vectors, or None if they have no leaves.

    Promotion goes level by level, as in Gymnasium. It is not associative, so the grouping matters.
    """

    def dtype(space: Any) -> np.dtype | None:
        if is_container(space):
            return flat_dtype(child for _, child in children(space))
        return (space if type(space) in ARRAY_SPACES else flatten_space(space)).dtype

    return _promote(*map(dtype, spaces))


@functools.lru_cache(maxsize=256)
def _promote(*dtypes: np.dtype | None) -> np.dtype | None:
    known = {dtype for dtype in dtypes if dtype is not None}
    return np.result_type(*known) if known else None


def has_items(x: Any) -> bool:
    return isinstance(x, (tuple, list)) or getattr(x, "ndim", 0) > 0


def _split(space: Any, x: Any) -> list[tuple[Any, Space, Any]]:
    """Pair each key and child of a container with its part of `x`."""
    spaces = space.spaces
    if isinstance(spaces, dict):
        if not isinstance(x, (dict, Mapping)):
            raise ValueError(f"expected a mapping with the keys {list(spaces)}, got {reprlib.repr(x)}")
        if spaces.keys() != x.keys():
            missing, extra = [key for key in spaces if key not in x], [key for key in x if key not in spaces]
            raise ValueError(f"expected exactly the space's keys; missing: {missing}, extra: {extra}")
        return [(key, child, x[key]) for key, child in spaces.items()]
    if not has_items(x) or len(x) != len(spaces):
        raise ValueError(f"expected a tuple of length {len(spaces)}, got {reprlib.repr(x)}")
    return [(key, child, x[key]) for key, child in enumerate(spaces)]


def _rebuild(space: Any, parts: Iterable[Any]) -> Any:
    return dict(zip(space.spaces, parts, strict=True)) if isinstance(space, Dict) else tuple(parts)


@flatdim.register
def _flatdim(space: Dict | Tuple) -> int:
    is_vector(space)
    return sum(at((key,), flatdim, child) for key, child in children(space))


@flatten_space.register
def _flatten_space(space: Dict | Tuple) -> Space:
    if not is_vector(space):
        parts = _rebuild(space, (at((key,), flatten_space, child) for key, child in children(space)))
        return Dict(parts, sort_keys=False) if isinstance(space, Dict) else Tuple(parts)
    boxes = [at(path, flatten_space, leaf) for key, child in children(space) for path, leaf in walk(child, (key,))]
    dtype = flat_dtype(child for _, child in children(space)) or FLOAT32
    low, high = join([box.low for box in boxes], dtype), join([box.high for box in boxes], dtype)
    return Box(np.asarray(low), np.asarray(high), dtype=dtype)


@flatten.register
def _flatten(space: Dict | Tuple, x: Any) -> Any:
    if not is_vector(space):
        return _rebuild(space, (at((key,), flatten, child, part) for key, child, part in _split(space, x)))
    parts: dict[Path, Array] = {}
    wide: list[Path] = []
    dtype = _gather(space, x, (), parts, wide) or FLOAT32
    shared_batch({path: part.shape[:-1] for path, part in parts.items()})
    for path in wide:
        at(path, check_fits, parts[path], dtype)
    return join(list(parts.values()), dtype)


def _gather(space: Space, x: Any, path: Path, parts: dict[Path, Array], wide: list[Path]) -> np.dtype | None:
    """Put every leaf's vector in `parts`, to be copied once however deep it lies, and return the promoted dtype.

    `wide` collects the leaves of 64-bit values, which a float may round.
    """
    dtypes = []
    for key, child, value in at(path, _split, space, x):
        encode, here = flatten.dispatch(type(child)), path + (key,)
        if encode is _flatten:
            dtypes.append(_gather(child, value, here, parts, wide))
            continue
        try:  # quicker than `at`
            part = encode(child, value, copy=False) if encode is flatten_box else encode(child, value)
            parts[here] = part = part if type(part) is np.ndarray else as_array(part)
        except (ValueError, NotImplementedError) as error:
            raise located(here, error) from None
        dtypes.append(dtype_of(part))
        if encode is not flatten_choices and part.itemsize == 8:
            wide.append(here)
    return _promote(*dtypes)


@unflatten.register
def _unflatten(space: Dict | Tuple, flat: Any, nearest: bool = False) -> Any:
    if is_vector(space):
        edges = np.cumsum([0, *(at((key,), flatdim, child) for key, child in children(space))]).tolist()
        flat = as_array(flat)
        batch_shape(flat, (edges[-1],))
        flat = _rebuild(space, (flat[..., start:stop] for start, stop in zip(edges, edges[1:], strict=False)))
    return _rebuild(space, (at((key,), unflatten, child, part, nearest) for key, child, part in _split(space, flat)))

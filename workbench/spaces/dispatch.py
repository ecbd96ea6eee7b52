"""The four dispatchers. Their bodies here leave the work to Gymnasium; the other modules register what it lacks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from gymnasium.spaces import Space, utils

from .arrays import as_array, map_rows


def _dispatcher(fallback: Callable[..., Any]) -> Any:
    """`functools.singledispatch`, which also gives way to a closer registration in Gymnasium's dispatcher."""
    name, ours = fallback.__name__, functools.singledispatch(fallback)
    registry, theirs = ours.registry, getattr(utils, name).registry

    def unknown(space: Any, *args: Any) -> None:
        kind = type(space).__name__
        raise NotImplementedError(f"{name} knows no space of type {kind}; add one with @{name}.register({kind})")

    def dispatch(kind: type) -> Callable[..., Any]:
        if kind in registry:
            return registry[kind]
        for base in kind.__mro__[:-1]:
            if base in registry or base in theirs:
                return registry.get(base, fallback)
        return unknown if (found := ours.dispatch(kind)) is fallback else found  # an abstract base is not in the MRO

    @functools.wraps(ours)
    def call(space: Space, *args: Any, **kwargs: Any) -> Any:
        return dispatch(type(space))(space, *args, **kwargs)

    call.dispatch = dispatch  # type: ignore[attr-defined]
    return call


def _nearest_is_optional(dispatcher: Any) -> Any:
    """Pass `nearest` only to the registered functions that have a parameter of that name."""
    takes_nearest = functools.cache(lambda function: "nearest" in inspect.signature(function).parameters)

    @functools.wraps(dispatcher)
    def call(space: Space, flat: Any, nearest: bool = False) -> Any:
        decode = dispatcher.dispatch(type(space))
        return decode(space, flat, nearest=nearest) if takes_nearest(decode) else decode(space, flat)

    return call


@_dispatcher
def flatdim(space: Space) -> int:
    """Return the length of the vector that a point of `space` flattens to."""
    return int(utils.flatdim(space))


@_dispatcher
def flatten_space(space: Space) -> Space:
    """Return the space of flattened points: one `Box`, unless a `Sequence` or `Graph` is inside."""
    return utils.flatten_space(space)


@_dispatcher
def flatten(space: Space, x: Any) -> Any:
    """Turn a point of `space` into a new vector, with Gymnasium's values, dtype and order.

    Leading batch axes are kept, and tensors stay tensors. Input that cannot be encoded exactly raises `ValueError`.
    """
    flat = utils.flatten(space, x)
    if has_fixed_length(space) and (shape := as_array(flat).shape) != (flatdim(space),):
        raise ValueError(
            f"expected {type(space).__name__} to flatten to shape ({flatdim(space)},), got {shape}; "
            "to take batches, register it with workbench.flatten"
        )
    return flat


@_nearest_is_optional
@_dispatcher
def unflatten(space: Space, flat: Any, nearest: bool = False) -> Any:
    """Turn a vector, or a batch of them, back into a point of `space`.

    A vector that `flatten` could not have made raises `ValueError`. With `nearest=True` it becomes the nearest point
    of the space instead: the largest entry of each one-hot wins, integers are rounded, and boxes are clipped.
    """
    decode = functools.partial(utils.unflatten, space)
    return map_rows(decode, flat, flatdim(space)) if has_fixed_length(space) else decode(flat)


def has_fixed_length(space: Space) -> bool:
    """Whether a leaf flattens to one vector. A user's own space does, unless it says otherwise."""
    try:
        return bool(space.is_np_flattenable)
    except (NotImplementedError, AttributeError):
        return True

"""How each key of an observation is treated, and the packed form that replay and the networks share.

A packed observation is a dict of tensors by key name: images as uint8 (..., height, width, channels), and
everything else as the vector that `flatten` makes of it: in float32, or in float64 if the space's numbers need that.
"""

import copy
import math
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from workbench.checks import check_names
from workbench.models import nested
from workbench.spaces import flatdim, flatten, unflatten
from workbench.spaces.dict_layout import POLICY_OBS

SMALLEST_FLOAT_IMAGE = 16  # a smaller grid of floats is more likely a table of features
FLOAT_IMAGE_RANGES = [(0, 1), (-1, 1), (-0.5, 0.5), (0, 255)]


class Packed(dict[str, Tensor]):
    """Its own type, so that an encoder can tell it from an observation that is a dict."""


@dataclass(frozen=True)
class VectorKey:
    name: str
    path: nested.Path
    space: gym.Space

    @cached_property
    def classes(self) -> list[int]:
        return nested.class_counts(self.space)

    @property
    def kind(self) -> str:
        return "discrete" if self.classes else "vector"

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (flatdim(self.space),)

    @cached_property
    def dtype(self) -> Any:
        """Float32 would hide small changes beside a large offset, as in a time stamp, until the mean is taken off."""
        return np.float32 if self.classes or np.can_cast(np.dtype(self.space.dtype), np.float32) else np.float64

    def pack(self, value: Any) -> Tensor:
        flat = flatten(self.space, value)
        if not isinstance(flat, Tensor):
            flat = torch.from_numpy(np.array(flat, self.dtype))
        _finite(narrow := flat.float())
        return narrow if self.dtype == np.float32 else flat.double()

    def unpack(self, flat: Tensor) -> Any:
        # Real environments overstep their float bounds, which `nearest` would clip to.
        return unflatten(self.space, flat, nearest=np.dtype(self.space.dtype).kind != "f")


@dataclass(frozen=True)
class ImageKey:
    name: str
    path: nested.Path
    space: gym.spaces.Box
    kind, dtype = "image", np.uint8

    @cached_property
    def axes(self) -> tuple[int, int]:
        """Height and width, counted from the end: a square pair of neighbouring axes, else the pair that spans most."""
        shape = self.space.shape
        height = max(range(-len(shape), -1), key=lambda at: (shape[at] == shape[at + 1] > 4, shape[at] * shape[at + 1]))
        return height, height + 1

    @cached_property
    def shape(self) -> tuple[int, ...]:
        height, width = (self.space.shape[axis] for axis in self.axes)
        return height, width, math.prod(self.space.shape) // (height * width)

    @cached_property
    def range(self) -> tuple[float, float]:
        return float(self.space.low.min()), float(self.space.high.max())

    @cached_property
    def _seen(self) -> set[str]:
        return set()

    def pack(self, value: Any) -> Tensor:
        image = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, order="C"))
        rank, (low, high) = len(self.space.shape), self.range
        if image.shape[-rank:] != self.space.shape:
            raise ValueError(f"expected a shape that ends in {self.space.shape}, got {tuple(image.shape)}")
        if image.dtype != torch.uint8 or (low, high) != (0, 255):
            levels = (_finite(image.float()) - low) * (255 / (high - low))
            if high == 255 and levels.max() > 1:
                self._seen.add("bright")  # after which a dark frame is only dark
            elif high == 255 and levels.frac().any() and not self._seen:
                raise ValueError(
                    "its values lie between 0 and 1, but its space goes up to 255, so they would be rounded to black. "
                    "Declare Box(0, 1, ...), or multiply the frames by 255"
                )
            if (levels - 127.5).abs().gt(130).any():
                warnings.warn(f"The image {self.name!r} is clipped to its space's {low} to {high}.", stacklevel=1)
            image = levels.round().clamp(0, 255).byte()
        return image.movedim(self.axes, (-rank, 1 - rank)).reshape(*image.shape[:-rank], *self.shape)

    def unpack(self, pixels: Tensor) -> Tensor:
        """(..., height, width, channels) in 0 to 255, back to the space's shape and units, as floats."""
        rank, (low, high) = len(self.space.shape), self.range
        channels = [self.space.shape[axis] for axis in range(-rank, 0) if axis not in self.axes]
        image = pixels.reshape(*pixels.shape[:-1], *channels).movedim((-rank, 1 - rank), self.axes)
        return low + image.float().clamp(0, 255) * ((high - low) / 255)


def _finite(value: Tensor) -> Tensor:
    if not value.isfinite().all():
        raise ValueError("it holds NaN or inf")
    return value


def _can_be_image(space: gym.Space) -> bool:
    return (
        isinstance(space, gym.spaces.Box)
        and 2 <= len(space.shape) <= 4
        and space.is_bounded()
        and bool(space.low.min() < space.high.max())
    )


def _kind(space: gym.Space) -> str:
    readable = gym.spaces.Box | gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary
    if not isinstance(space, readable) or not flatdim(space):
        return "ignore"
    if isinstance(space, gym.spaces.Box) and _can_be_image(space):
        key = ImageKey("", (), space)
        if space.dtype == np.uint8 and key.range == (0, 255):
            return "image"
        ranges = FLOAT_IMAGE_RANGES if space.dtype.kind == "f" else [(0, 255)]
        if min(key.shape[:2]) >= SMALLEST_FLOAT_IMAGE and key.range in ranges:
            return "image"
    return "vector"


def team_key_kinds(space: gym.Space, given: Mapping[str, str]) -> dict[str, str]:
    """A team's model reads what `flatten_obs_dict` joins, as plain numbers. Other keys are left out, unless `given`."""
    try:
        parts = POLICY_OBS.flat_leaves(space)
    except (KeyError, TypeError, ValueError):  # it is not such a dict
        return dict(given)
    joined = [part.label for part in parts if part.slice.stop > part.slice.start]
    if not joined or len(parts[0].space.shape or ()) != 1:  # with leading axes, it is several vectors
        return dict(given)
    leaves = nested.leaves(space, "observation")
    if unread := [name for name in leaves if name not in (*joined, *POLICY_OBS.keys, *given, "action_mask")]:
        advice = "Set key_kinds to 'vector' or 'image' to read one, or to 'ignore' to silence this"
        warnings.warn(f"flatten_obs_dict leaves out the keys {unread}. {advice}.", stacklevel=4)
    return {name: "vector" if name in joined else "ignore" for name in leaves} | dict(given)


class Observations:
    """An observation space as the networks see it. `kinds` overrides the guess per key: image, vector or ignore."""

    def __init__(self, space: gym.Space, kinds: Mapping[str, str] | None = None) -> None:
        self.space, self.kinds = space, (kinds := kinds or {})
        self.images: list[ImageKey] = []
        self.vectors: list[VectorKey] = []
        self.ignored: list[str] = []
        leaves = nested.leaves(space, "observation")
        check_names("observation key", kinds, leaves)
        check_names("kind of key", kinds.values(), ("image", "vector", "ignore"))
        for name, (path, leaf) in leaves.items():
            kind = kinds.get(name) or _kind(leaf)
            if kind == "ignore":
                self.ignored.append(name)
            elif kind == "vector":
                self.vectors.append(VectorKey(name, path, leaf))
            elif isinstance(leaf, gym.spaces.Box) and _can_be_image(leaf):
                self.images.append(ImageKey(name, path, leaf))
            else:
                raise ValueError(f"{name!r} is {leaf}, but an image must be a bounded Box with two to four axes.")
        self.keys: list[VectorKey | ImageKey] = [*self.vectors, *self.images]
        self.shapes = {key.name: key.shape for key in self.keys}
        if not self.keys:
            raise ValueError(f"The observation space {space} has no Box or discrete key to learn from.")

    def without(self, names: Collection[str]) -> "Observations":
        """The same space, of which these keys are not read. That may be all."""
        rest = copy.copy(self)
        rest.vectors = [key for key in self.vectors if key.name not in names]
        rest.images = [key for key in self.images if key.name not in names]
        rest.keys = [*rest.vectors, *rest.images]
        rest.shapes = {key.name: key.shape for key in rest.keys}
        return rest

    def warn_of_unread(self) -> None:
        if unread := [name for name in self.ignored if name not in self.kinds]:
            warnings.warn(f"The agent leaves out observation keys that are not arrays: {unread}.", stacklevel=3)

    def pack(self, observation: Any, batch: tuple[int, ...] | None = None) -> Packed:
        """Check and pack an observation of arrays or tensors. Its leading axes must be `batch`, if that is given."""
        packed = Packed()
        for key in self.keys:
            try:
                packed[key.name] = value = key.pack(nested.pick(observation, key.path))
                if batch is not None and (axes := tuple(value.shape[: -len(key.shape)])) != batch:
                    raise ValueError(f"expected values of {key.space} with leading axes {batch}, got {axes}")
            except ValueError as error:
                raise ValueError(f"Observation key {key.name!r}: {error}") from None
        return packed

    def unpack(self, packed: Mapping[str, Tensor]) -> Any:
        """Tensors in the space's structure, shapes and units. An ignored key is None."""
        values = {key.path: key.unpack(packed[key.name]) for key in self.keys}
        return nested.build(self.space, lambda path, _: values.get(path))

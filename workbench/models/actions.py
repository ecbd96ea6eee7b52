"""Between an environment's actions and the agent's: one vector of one-hot groups and values in [-1, 1]."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from workbench.models import nested
from workbench.spaces import flatdim, flatten, unflatten


class Actions:
    """An action space as the networks see it. `components` holds (is it discrete, width) for each actor head."""

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        self.components: list[tuple[bool, int]] = []
        self.leaves: dict[nested.Path, tuple[gym.Space, slice]] = {}
        self.width = 0
        for name, (path, leaf) in nested.leaves(space, "action").items():
            components = _components(name, leaf)
            self.components += components
            start, self.width = self.width, self.width + sum(width for _, width in components)
            self.leaves[path] = leaf, slice(start, self.width)
        if not self.width:
            raise ValueError(f"The action space {space} is empty, so there is nothing to choose.")
        # The bounds of recorded actions are only the range that was seen, which a plan or a later log may leave.
        self.limit = 1e6 if any(getattr(leaf, "is_seen_range", False) for leaf, _ in self.leaves.values()) else 1.0
        in_order: list[int] = []
        nested.build(space, lambda path, _: in_order.extend(range(self.width)[self.leaves[path][1]]))
        discrete = [kind for kind, width in self.components for _ in range(width)]
        self.choices = np.array([place for place in in_order if discrete[place]], int)  # in the space's own order

    def to_env(self, vector: np.ndarray) -> Any:
        """(..., width) to actions that are in the space."""
        return nested.build(self.space, lambda path, leaf: _to_env(leaf, vector[..., self.leaves[path][1]]))

    def from_env(self, action: Any) -> np.ndarray:
        """Actions of the space, with any leading batch axes, to (..., width)."""
        with torch.no_grad():
            return self.vectors(action).numpy(force=True)

    def vectors(self, action: Any) -> Tensor:
        """Likewise, as a tensor. Continuous actions that are tensors keep their gradient."""
        parts = [_from_env(leaf, nested.pick(action, path)) for path, (leaf, _) in self.leaves.items()]
        return torch.cat([part.to("cpu", torch.float32) for part in parts], -1)


def _components(name: str, space: gym.Space) -> list[tuple[bool, int]]:
    if isinstance(space, gym.spaces.Box):
        if not space.is_bounded() or np.abs(_bounds(space)).max(initial=0) >= _no_bound(space.dtype):
            raise ValueError(
                f"The action {name!r} is {space}, but the actor needs finite bounds that the task really has. Give the "
                "Box such a low and high. If ClipAction took them away, leave that wrapper out: actions are clipped."
            )
        return [(False, flatdim(space))]
    if isinstance(space, gym.spaces.MultiBinary):
        return [(True, 2)] * flatdim(space)
    if counts := nested.class_counts(space):
        return [(True, count) for count in counts]
    raise ValueError(f"The action {name!r} is {space}. Use Box, Discrete, MultiDiscrete or MultiBinary.")


def _no_bound(dtype: Any) -> float:
    """The size from which a bound only stands for infinity."""
    if dtype.kind == "f":
        return min(float(np.finfo(dtype).max), 1e15)
    return np.iinfo(dtype).max if dtype.itemsize >= 4 else np.inf


def _bounds(space: gym.spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    return space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)


def _to_env(space: gym.Space, vector: np.ndarray) -> Any:
    if isinstance(space, gym.spaces.Box):
        low, high = _bounds(space)
        vector = np.clip(low + (vector + 1) / 2 * (high - low), low, high)
    elif isinstance(space, gym.spaces.MultiBinary):
        vector = vector[..., 1::2]
    return unflatten(space, vector, nearest=True)


def _from_env(space: gym.Space, action: Any) -> Tensor:
    flat = flatten(space, action)
    flat = flat.cpu().double() if isinstance(flat, Tensor) else torch.from_numpy(np.array(flat, np.float64))
    if isinstance(space, gym.spaces.Box):
        low, high = map(torch.from_numpy, _bounds(space))
        return 2 * (flat - low) / (high - low).where(high > low, 1) - 1
    if isinstance(space, gym.spaces.MultiBinary):
        return torch.stack([1 - flat, flat], -1).flatten(-2)
    return flat

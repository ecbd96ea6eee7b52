"""Walking the Dicts and Tuples of a space, and the values that follow its structure."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from workbench.spaces.nested import MAX_DEPTH

Path = tuple[Any, ...]


def build(space: gym.Space, leaf: Callable[[Path, gym.Space], Any], path: Path = ()) -> Any:
    """A value with the structure of `space`, whose leaves are `leaf(path, leaf_space)`."""
    if len(path) > MAX_DEPTH:
        raise ValueError(f"This space nests Dicts or Tuples past the limit of {MAX_DEPTH} levels. Make it flatter.")
    if isinstance(space, gym.spaces.Dict):
        return {key: build(child, leaf, (*path, key)) for key, child in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(build(child, leaf, (*path, index)) for index, child in enumerate(space.spaces))
    return leaf(path, space)


def leaves(space: gym.Space, root: str) -> dict[str, tuple[Path, gym.Space]]:
    """Each leaf by name ("arm/1", or `root` for a bare space), sorted so that a Dict's own order does not matter."""
    found: list[tuple[Path, gym.Space]] = []
    build(space, lambda path, leaf: found.append((path, leaf)))
    named = {"/".join(map(str, path)) or root: (path, leaf) for path, leaf in found}
    if len(named) < len(found):
        raise ValueError(f"Two keys of {space} have the same name once nested keys are joined with '/'. Rename one.")
    return dict(sorted(named.items()))


def pick(value: Any, path: Path) -> Any:
    """The leaf of `value` at `path`."""
    try:
        for key in path:
            value = value[key]
    except (LookupError, TypeError):
        raise ValueError(f"The space has a key {''.join(f'[{key!r}]' for key in path)} that the value lacks.") from None
    return value


def class_counts(space: gym.Space) -> list[int]:
    """The widths of the one-hot groups that `flatten` makes of a discrete space; empty for any other."""
    if isinstance(space, gym.spaces.Discrete):
        return [int(space.n)]
    return np.ravel(space.nvec).tolist() if isinstance(space, gym.spaces.MultiDiscrete) else []


def prefixed(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """One object's saved state, as a part of its owner's."""
    return {f"{prefix}/{name}": value for name, value in state.items()}


def under(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """The way back from `prefixed`."""
    return {name.removeprefix(f"{prefix}/"): value for name, value in state.items() if name.startswith(f"{prefix}/")}

"""What stands in for the environment of an experiment that has only recordings."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from workbench.checks import check_names
from workbench.spaces import flatten
from workbench.spaces.leaves import flatten_choices

RECORDINGS = "your recordings"  # as the environment's name
NO_SIMULATOR = (
    "This needs a simulator, and the experiment has only recordings. Look at its held-out episodes, in "
    "exp.validation, or play in the model with exp.as_env()."
)


class Classes(gym.spaces.Discrete):
    """Classes that have `names`. A value is a name, or its number."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(len(names))
        self.names = np.array(names, str)

    def numbers(self, values: Any) -> Any:
        if isinstance(values, Tensor) or (text := np.asarray(values)).dtype.kind not in "OU":
            return values
        distinct, places = np.unique(text.astype(str), return_inverse=True)
        check_names("class", distinct.tolist(), known := {name: at for at, name in enumerate(self.names.tolist())})
        return np.array([known[name] for name in distinct], np.int64)[places]


@flatten.register
def _flatten_classes(space: Classes, values: Any) -> Any:
    return flatten_choices(space, space.numbers(values))


class SeenRange(gym.spaces.Box):
    """Actions whose bounds are only the range in the recordings. The actor keeps to it, and a user's plan need not."""

    is_seen_range = True
    columns: Sequence[str] = ()


class Recordings(gym.Env):
    """It has the spaces, and can begin at one of the recorded `firsts`, as a dream does. It cannot take a step."""

    def __init__(self, firsts: Sequence[Any], observations: Any, actions: Any, **_: Any) -> None:
        self.firsts, self.observation_space, self.action_space = (
            firsts,
            space_of(observations),
            space_of(actions, SeenRange),
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if not self.firsts:
            raise RuntimeError(NO_SIMULATOR)
        return numbered(self.observation_space, self.firsts[int(self.np_random.integers(len(self.firsts)))]), {}

    def step(self, action: Any) -> Any:
        raise RuntimeError(NO_SIMULATOR)


def numbered(space: gym.Space, value: Any) -> Any:
    """With classes by number, as Gymnasium's users expect them."""
    if isinstance(space, gym.spaces.Dict):
        return {name: numbered(child, value[name]) for name, child in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(numbered, space, value))
    return space.numbers(value) if isinstance(space, Classes) else value


def space_of(description: dict[str, Any], box: Any = gym.spaces.Box) -> gym.Space:
    """From the JSON that data/offline.py makes."""
    match description:
        case {"dict": children}:
            return gym.spaces.Dict({name: space_of(child, box) for name, child in children.items()})
        case {"tuple": children}:
            return gym.spaces.Tuple(space_of(child, box) for child in children)
        case {"discrete": [count, start]}:
            return gym.spaces.Discrete(count, start=start)
        case {"classes": names}:
            return Classes(names)
    shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"])
    low, high = (np.broadcast_to(x, shape).astype(dtype) for x in description.get("bounds", (-np.inf, np.inf)))
    space = box(low, high, shape, dtype.type)
    space.columns = description.get("columns", ())
    return space

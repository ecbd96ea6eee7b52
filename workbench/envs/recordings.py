"""What stands in for the environment of an experiment that has only recordings."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

RECORDINGS = "your recordings"  # as the environment's name
NO_SIMULATOR = (
    "This needs a simulator, and the experiment has only recordings. Look at its held-out episodes, in "
    "exp.validation, or play in the model with exp.as_env()."
)


class Recordings(gym.Env):
    """It has the spaces, and can begin at one of the recorded `firsts`, as a dream does. It cannot take a step."""

    def __init__(self, firsts: Sequence[Any], observations: Any, actions: Any, **_: Any) -> None:
        self.firsts, self.observation_space, self.action_space = firsts, space_of(observations), space_of(actions)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if not self.firsts:
            raise RuntimeError(NO_SIMULATOR)
        return self.firsts[int(self.np_random.integers(len(self.firsts)))], {}

    def step(self, action: Any) -> Any:
        raise RuntimeError(NO_SIMULATOR)


def space_of(description: dict[str, Any]) -> gym.Space:
    """From the JSON that data/offline.py makes."""
    match description:
        case {"dict": children}:
            return gym.spaces.Dict({name: space_of(child) for name, child in children.items()})
        case {"tuple": children}:
            return gym.spaces.Tuple(map(space_of, children))
        case {"discrete": [count, start]}:
            return gym.spaces.Discrete(count, start=start)
    shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"])
    low, high = (np.broadcast_to(x, shape).astype(dtype) for x in description.get("bounds", (-np.inf, np.inf)))
    return gym.spaces.Box(low, high, shape, dtype.type)

"""Looking through an environment's wrappers, for what they carry from game to game."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

Values = dict[str, np.ndarray]


def layers(env: Any) -> Iterator[Any]:
    """`env`, and whatever it wraps, from the outside in."""
    while env is not None:
        yield env
        env = None if env is getattr(env, "unwrapped", env) else getattr(env, "__dict__", {}).get("env")


class Statistics:
    """Each `RunningMeanStd` of an environment's wrappers, such as `NormalizeObservation`, as arrays to save or copy."""

    def __init__(self, env: Any) -> None:
        places: list[tuple[str, Any, str]] = []
        for layer in layers(env):
            for name, value in getattr(layer, "__dict__", {}).items():
                if type(value).__name__ == "RunningMeanStd":
                    places += [(f"{name}/{moment}", value, moment) for moment in ("mean", "var", "count")]
            if isinstance(layer, gym.wrappers.NormalizeReward):
                places.append(("discounted_reward", layer, "discounted_reward"))
        self._places = {f"{number}/{name}": (owner, field) for number, (name, owner, field) in enumerate(places)}

    def get(self) -> Values:
        return {name: np.array(getattr(*place)) for name, place in self._places.items()}

    def set(self, values: Values) -> None:
        for name in values.keys() & self._places.keys():
            is_count = name.endswith("/count")  # as an array, it would turn float32 moments into float64
            setattr(*self._places[name], values[name].item() if is_count else values[name].copy())

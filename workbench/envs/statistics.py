"""What an environment carries from game to game, in a form that can be saved and given to a copy."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from workbench.envs.interface import layers

Values = dict[str, np.ndarray]
MOMENTS = "mean", "var", "count"  # of Gymnasium's RunningMeanStd, and of its namesakes in other libraries


class Statistics:
    """What one environment's wrappers, such as `NormalizeObservation`, have learnt, and its random state."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._places = {f"{number}/{name}": place for number, (name, place) in enumerate(_places(env))}

    def get(self) -> Values:
        return {name: np.array(getattr(*place)) for name, place in self._places.items()}

    def set(self, values: Values) -> None:
        for name in values.keys() & self._places.keys():
            is_count = name.endswith("/count")  # as an array, it would turn float32 moments into float64
            setattr(*self._places[name], values[name].item() if is_count else values[name].copy())

    def get_random(self) -> dict[str, Any] | None:
        """None unless JSON can hold it. DeepMind Control's generator has no such state, and a team has none."""
        source = getattr(getattr(self._env, "np_random", None), "bit_generator", None)
        return dict(source.state) if isinstance(source, np.random.PCG64) else None

    def set_random(self, state: dict[str, Any]) -> None:
        self._env.np_random.bit_generator.state = state


def has_data(values: Values) -> bool:
    return any(value > 2 for name, value in values.items() if name.endswith("/count"))


def _places(env: Any) -> Iterator[tuple[str, tuple[Any, str]]]:
    for layer in layers(env):
        for name, value in getattr(layer, "__dict__", {}).items():
            if getattr(value, "__dict__", {}).keys() >= {*MOMENTS} and isinstance(value.mean, np.ndarray | float):
                yield from ((f"{name}/{moment}", (value, moment)) for moment in MOMENTS)
        if isinstance(layer, gym.wrappers.NormalizeReward):
            yield "discounted_reward", (layer, "discounted_reward")

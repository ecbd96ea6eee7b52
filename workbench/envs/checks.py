"""Checks on the numbers that users hand to environments."""

import operator
from typing import Any

import gymnasium as gym


def whole_number(name: str, value: Any, least: int) -> int:
    """`value` as a Python int. NumPy and torch integers pass; floats do not."""
    try:
        if operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")


def checked_seed(seed: Any) -> int | None:
    return None if seed is None else whole_number("seed", seed, 0)


def checked_action(space: gym.Space, action: Any) -> Any:
    """Refuse a discrete action outside `space`: environments index lists with it, where -1 means the last."""
    if not isinstance(space, gym.spaces.Discrete):
        return action
    first = int(space.start)
    index = whole_number("action", action, first)
    if index >= first + int(space.n):
        raise ValueError(f"action must be from {first} to {first + int(space.n) - 1}, got {action!r}.")
    return index

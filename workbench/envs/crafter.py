"""Crafter, which speaks the old Gym interface, as a Gymnasium environment. Importing this registers its ids."""

from typing import Any

import crafter
import gymnasium as gym
import numpy as np


class Crafter(gym.Env):
    """Death terminates an episode, and the game's own step limit truncates it. `options` go to `crafter.Env`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self.render_mode, self._options = render_mode, options
        self._game = crafter.Env(seed=0, **options)
        self.observation_space = gym.spaces.Box(0, 255, self._game.observation_space.shape, np.uint8)
        self.action_space = gym.spaces.Discrete(self._game.action_space.n)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._game = crafter.Env(seed=int(self.np_random.integers(2**31)), **self._options)  # its only way to be seeded
        self._picture = self._game.reset()
        return self._picture, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._picture, reward, done, info = self._game.step(action)
        dead = info["discount"] == 0
        return self._picture, reward, dead, bool(done and not dead), {**info, "player_pos": info["player_pos"].copy()}

    def render(self) -> Any:
        return self._picture.copy()  # drawing again at night would use up the game's random numbers


# The game picks creatures to remove from a set of objects, whose order depends on their addresses.
for _name, _reward in ("CrafterReward-v1", True), ("CrafterNoReward-v1", False):
    gym.register(_name, f"{__name__}:Crafter", nondeterministic=True, kwargs={"reward": _reward})

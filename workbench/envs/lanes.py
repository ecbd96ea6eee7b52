"""A user's `VectorEnv`, as separate environments that step together, whatever its autoreset mode."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, utils


class Lanes:
    """After `reset` or `step`, each lane has what it gave in `steps`, or its new episode's start in `firsts`, or both.

    Under next-step autoreset, a lane that has ended spends the following step on its reset.
    """

    def __init__(self, vector: VectorEnv) -> None:
        self.vector, self.count = vector, vector.num_envs
        self.mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.actions: list[Any] = [None] * self.count
        self.steps: dict[int, tuple] = {}
        self.firsts: dict[int, tuple] = {}
        self.resetting: set[int] = set()
        self.started = self.asked = False

    def reset(self, seed: int | None, options: dict[str, Any] | None = None) -> None:
        self.steps, self.resetting = {}, set()
        self.firsts = dict(enumerate(self._split(*self.vector.reset(seed=seed, options=options))))
        self.started, self.asked = True, False

    def begin(self) -> None:
        """Take one step with `actions`, if one is `asked` for."""
        if not self.asked:
            return
        space, self.asked = self.vector.single_action_space, False
        empty: Any = utils.create_empty_array(space, self.count)
        actions: Any = utils.concatenate(space, self.actions, empty)
        observations, rewards, terminated, truncated, infos = self.vector.step(actions)
        resetting, self.resetting, ended = self.resetting, set(), np.zeros(self.count, bool)
        for lane, (observation, info) in enumerate(self._split(observations, infos)):
            if lane in resetting:
                self.firsts[lane] = observation, info
                continue
            ended[lane] = bool(terminated[lane]) or bool(truncated[lane])
            if ended[lane] and self.mode is AutoresetMode.SAME_STEP:
                if "final_obs" not in info:
                    raise ValueError("With same-step autoreset, a vector environment must give info['final_obs'].")
                self.firsts[lane] = observation, info
                observation, info = info["final_obs"], info.get("final_info", {})
            self.steps[lane] = observation, rewards[lane], bool(terminated[lane]), bool(truncated[lane]), info
        if self.mode is AutoresetMode.NEXT_STEP:
            self.resetting = set(np.flatnonzero(ended).tolist())
        elif self.mode is AutoresetMode.DISABLED and ended.any():
            firsts = self._split(*self.vector.reset(options={"reset_mask": ended}))
            self.firsts |= {lane: first for lane, first in enumerate(firsts) if ended[lane]}

    def _split(self, observations: Any, infos: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
        """Copied, since a vector environment may write its next results into the same arrays."""
        each = utils.iterate(self.vector.observation_space, copy.deepcopy(observations))
        return [(observation, self._info(infos, lane)) for lane, observation in enumerate(each)]

    def _info(self, infos: dict[str, Any], lane: int) -> dict[str, Any]:
        """Gymnasium's DictInfoToList refuses an info that is not an array, such as one number for all lanes."""
        info = {}
        for key, value in infos.items():
            if not str(key).startswith("_") and (f"_{key}" not in infos or infos[f"_{key}"][lane]):
                if isinstance(value, dict):
                    info[key] = self._info(value, lane)
                elif isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
                    info |= {key: copy.copy(value[lane])} if len(value) == self.count else {}
        return info


class Lane(gym.Env):
    """One lane. Used as a plain environment, it resets all the lanes and gives all of them its action."""

    def __init__(self, lanes: Lanes, number: int = 0) -> None:
        self.lanes, self.number, self.env = lanes, number, lanes.vector
        self.observation_space, self.action_space = self.env.single_observation_space, self.env.single_action_space
        self.metadata, self.render_mode = self.env.metadata, self.env.render_mode

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self.lanes.reset(seed, options)
        return self.lanes.firsts.pop(self.number)

    def step(self, action: Any) -> Any:
        self.lanes.actions, self.lanes.asked = [action] * self.lanes.count, True
        self.lanes.begin()
        return self.lanes.steps.pop(self.number)

    def render(self) -> Any:
        return None if (frames := self.env.render()) is None else frames[self.number]

    def close(self) -> None:
        if not self.number:
            self.env.close()

"""One lane of a user's vector environment in training. The lanes reset and step together."""

from typing import Any

import numpy as np

from workbench.data.runner import EnvRunner, Game, Step
from workbench.envs.lanes import Lane
from workbench.models.agent import Agent


class LaneRunner(EnvRunner):
    """A lane cannot play its game again by itself, so a resumed run begins new episodes."""

    unrepeatable = "is a vector environment"

    def __init__(self, lane: Lane, agent: Agent, index: int) -> None:
        self.lanes = lane.lanes
        super().__init__(lane, agent, index)
        self.pool, self.atari, self.longest = self.lanes, False, 0

    @property
    def acting(self) -> list[int]:
        return [self.index] if self.in_episode else []

    def forget(self) -> None:
        super().forget()
        self.lanes.started = self.lanes.asked = False

    def reset(self, first_seed: int) -> dict[int, Step]:
        """Gives nothing where the reset takes the lane's next step."""
        if not self.lanes.started:
            self.lanes.reset(first_seed)
        self.seed, self.game = first_seed, Game(atari=False)
        if (first := self.lanes.firsts.pop(self.index, None)) is None:
            return {}
        return self._began(*first)

    def ask_step(self, action: np.ndarray) -> None:
        self.lanes.actions[self.index], self.lanes.asked = self.agent.actions.to_env(action), True

    def step(self, action: np.ndarray) -> dict[int, Step]:
        self.lanes.begin()
        return self._stepped(action, *self.lanes.steps.pop(self.index)) if self.in_episode else self.reset(0)

    def note(self, action: Any) -> None:
        pass

    def catch_up(self) -> bool:
        return False

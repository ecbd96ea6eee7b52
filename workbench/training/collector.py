"""Stepping environments with the agent, into replay."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from workbench.models.agent import Agent
from workbench.models.distributions import Sampler
from workbench.training.replay import Replay


@dataclass
class Game:
    """The score as it is reported: unclipped, and over the whole game where a lost life ends an episode."""

    score: float = 0.0
    length: int = 0
    over: bool = False

    def add(self, reward: Any, terminated: bool, truncated: bool, info: dict[str, Any]) -> None:
        self.score += np.asarray(info.get("raw_reward", reward)).item()
        self.length += 1
        self.over = bool(truncated or (terminated and info.get("game_over", True)))


class Collector:
    def __init__(self, envs: list[gym.Env], agent: Agent, replay: Replay, sampler: Sampler, seed: int) -> None:
        self.envs, self.agent, self.replay, self.sampler, self.seed = envs, agent, replay, sampler, seed
        self.steps = 0  # actions sent to the environments
        self.finished: list[Game] = []  # for the caller to take
        self._state = agent.rssm.initial(len(envs))
        self._action = torch.zeros(len(envs), agent.actions.width, device=agent.device)
        self._games = [Game() for _ in envs]
        self._seeded = [False] * len(envs)
        self._running = [False] * len(envs)

    def step(self) -> None:
        """Take one action in each environment. If anything raises, the next call starts new episodes."""
        try:
            self._step()
        except BaseException:
            self._games = [Game() for _ in self.envs]
            self._seeded, self._running = [False] * len(self.envs), [False] * len(self.envs)
            raise

    def _step(self) -> None:
        for stream, running in enumerate(self._running):
            if not running:
                self._reset(stream)
        newest = self.replay.newest()
        is_first = torch.from_numpy(self.replay.arrays["is_first"][newest])
        packed = self.replay.observations(newest)
        self._state, self._action = self.agent.act(self._state, packed, self._action, is_first, self.sampler)
        self.replay.store_states(newest, self._state)
        for stream, action in enumerate(self._action.numpy(force=True)):
            observation, reward, terminated, truncated, info = self.envs[stream].step(self.agent.actions.to_env(action))
            ended = bool(terminated or truncated)
            self._add(stream, observation, reward, action=action, is_first=False, is_last=ended, is_terminal=terminated)
            self.steps += 1
            self._running[stream] = not ended
            self._games[stream].add(reward, terminated, truncated, info)
            if self._games[stream].over:
                self.finished.append(self._games[stream])
                self._games[stream] = Game()

    def _reset(self, stream: int) -> None:
        # Only the first reset is seeded. The step count keeps a resumed run from repeating its first episodes.
        seed = int(np.random.SeedSequence([self.seed, stream, self.steps]).generate_state(1)[0] >> 1)
        observation, _ = self.envs[stream].reset(seed=None if self._seeded[stream] else seed)
        self._add(stream, observation, 0.0, is_first=True)
        self._seeded[stream] = self._running[stream] = True

    def _add(self, stream: int, observation: Any, reward: Any, **step: Any) -> None:
        try:
            packed = self.agent.observations.pack(observation, batch=())
            if np.size(reward) != 1 or not np.isfinite(number := np.asarray(reward, np.float32).item()):
                raise ValueError(f"The reward is {reward}, not a finite number")
        except ValueError as error:
            raise ValueError(f"At step {self.steps}, the environment gave a bad value. {error}") from None
        self.replay.add(stream, {name: value.numpy() for name, value in packed.items()}, {"reward": number, **step})

"""Stepping environments with the agent, into replay."""

import functools
import warnings
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch

from workbench.models.agent import Agent
from workbench.models.distributions import Sampler
from workbench.models.rssm import State
from workbench.training.player import Game, Player
from workbench.training.replay import Replay


class Collector:
    """The agent chooses actions for all environments in one batch, and they then take their steps in turn."""

    def __init__(self, envs: list[gym.Env], agent: Agent, replay: Replay, sampler: Sampler, seed: int) -> None:
        self.agent, self.replay, self.seed = agent, replay, seed
        self.act: Callable[..., tuple[State, torch.Tensor]] = functools.partial(agent.act, sampler=sampler)
        self.players = [Player(env, agent) for env in envs]
        self.steps = 0  # actions sent to the environments
        self.turn = 0  # the environment that steps next
        self.state = agent.rssm.initial(len(envs))
        self.actions = torch.zeros(len(envs), agent.actions.width)

    def step(self) -> Game | None:
        """One step of one environment; gives the game that it finished, if any.

        If anything raises, the episodes under way count as truncated, and the next call starts new ones.
        """
        try:
            if self.players[0].recorded_only:
                self._catch_up()
            if self.turn == 0:
                self._choose_actions()
            player = self.players[self.turn]
            self.replay.add(self.turn, player.step(self.actions[self.turn].numpy()))
        except BaseException as error:
            self._start_afresh()
            if type(error) is ValueError:
                raise ValueError(f"At step {self.steps}: {error}") from error
            error.add_note(f"Training stopped at step {self.steps}. The weights are good, and it can go on.")
            raise
        self.steps += 1
        self.turn = (self.turn + 1) % len(self.players)
        return player.game if player.game.over else None

    def _choose_actions(self) -> None:
        for stream, player in enumerate(self.players):
            if not player.in_episode:
                # The step count keeps a run that had to start afresh from repeating its first episodes.
                seed = np.random.SeedSequence([self.seed, stream, self.steps]).generate_state(1)[0] >> 1
                self.replay.add(stream, player.reset(int(seed)))
        newest = self.replay.newest()
        is_first, packed = torch.from_numpy(self.replay.arrays["is_first"][newest]), self.replay.observations(newest)
        self.state, actions = self.act(self.state, packed, self.actions, is_first)
        self.actions = actions.cpu()
        self.replay.store_states(newest, self.state)

    def _catch_up(self) -> None:
        if not all(player.catch_up() for player in self.players):
            self._start_afresh()
            warnings.warn(
                "The environment did not repeat the episode that was under way when this run was saved, since it has "
                "randomness or memory besides its np_random. That episode ends as truncated, and a new one starts.",
                stacklevel=6,
            )

    def _start_afresh(self) -> None:
        self.turn = 0
        for player in self.players:
            player.forget()

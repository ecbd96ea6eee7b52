"""Stepping environments with the agent, into replay."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from workbench.data.lane_runner import LaneRunner
from workbench.data.replay import Replay
from workbench.data.runner import EnvRunner, Game, Step
from workbench.data.team_runner import TeamRunner
from workbench.envs.lanes import Lane
from workbench.envs.team import Team
from workbench.models.agent import Agent, each


class Collector:
    """In a round, the agent chooses actions for all streams in one batch, and their steps enter replay in turn.

    The environments of a pool take their steps all at once, which changes nothing but the time.
    """

    def __init__(
        self, envs: Sequence[gym.Env | Team], agent: Agent, replay: Replay, act: Callable[..., Any], seed: int
    ) -> None:
        """`act` is `Agent.act`, under the random stream of training."""
        self.replay, self.act, self.seed = replay, act, seed
        kind: Any = {Team: TeamRunner, Lane: LaneRunner}.get(type(envs[0]), EnvRunner)
        self.runners: list[EnvRunner] = [kind(env, agent, index) for index, env in enumerate(envs)]
        self.pool = self.runners[0].pool
        self.chosen = self._asked = False  # this round's actions; and whether the pool has been given them
        self.steps = 0  # of the environments
        self.acted = 0  # agents, in the latest step
        self.turn = 0  # the environment that steps next
        self.state = each(agent.initial(replay.streams), torch.Tensor.detach)
        self.actions = torch.zeros(replay.streams, agent.actions.width)

    def step(self) -> Game | None:
        """One step of one environment; gives the game that it finished, if any.

        If anything raises, the episodes under way count as truncated, and the next call starts new ones.
        """
        self.prepare()
        with self._explained():
            runner = self.runners[self.turn]
            self.acted = len(runner.acting)
            self._add(runner.step(self.actions[runner.rows].numpy()))
        self.steps += bool(self.acted)
        self.turn = (self.turn + 1) % len(self.runners)
        self.chosen = self._asked = self.turn > 0
        return runner.game if runner.game.over else None

    def prepare(self) -> None:
        """Choose the actions of this round, unless that is done."""
        if self._asked:
            return
        with self._explained():
            if self.runners[0].recorded_only:
                self._catch_up()
            if not self.chosen:
                self._choose_actions()
            for runner in self.runners[self.turn :] if self.pool else ():
                runner.ask_step(self.actions[runner.rows].numpy())
        self.chosen = self._asked = True

    def step_ahead(self) -> None:
        """Let a pool's environments take the steps that are prepared. `step` then only has to enter them."""
        if self.pool and self._asked:
            with self._explained():
                self.pool.begin()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.start_afresh()
            if type(error) is ValueError:
                raise ValueError(f"At step {self.steps}: {error}") from error
            error.add_note(f"Training stopped at step {self.steps}. The weights are good, and it can go on.")
            raise

    def _choose_actions(self) -> None:
        # The step count keeps a run that had to start afresh from repeating its first episodes.
        seeds = {
            runner: int(np.random.SeedSequence([self.seed, runner.index, self.steps]).generate_state(1)[0] >> 1)
            for runner in self.runners
            if not runner.in_episode
        }
        for runner, seed in seeds.items():
            runner.ask_reset(seed)
        for runner, seed in seeds.items():
            self._add(runner.reset(seed))
        newest = self.replay.newest()
        is_first, packed = torch.from_numpy(self.replay.arrays["is_first"][newest]), self.replay.observations(newest)
        self.state, actions = self.act(self.state, self.actions, packed, is_first, self.replay.masks(newest))
        self.actions = actions.cpu()
        acting = [stream for runner in self.runners for stream in runner.acting]
        if len(acting) == self.replay.streams:
            self.replay.store_states(newest, self.state)
        elif acting:  # the batch keeps its shape, so the rows of absent agents mean nothing
            self.replay.store_states((acting, newest[1][acting]), each(self.state, lambda x: x[acting]))

    def _add(self, steps: dict[int, Step]) -> None:
        for stream, step in steps.items():
            self.replay.add(stream, step)

    def _catch_up(self) -> None:
        long = [runner.longest for runner in self.runners if len(runner.actions) > runner.longest]
        if long or not all(runner.catch_up() for runner in self.runners):
            self.start_afresh()
            cause = f"is over {long[0]:,} steps long" if long else self.runners[0].unrepeatable
            warnings.warn(
                "The environment did not repeat the episode that was under way when this run was saved, since it "
                f"{cause}. That episode ends as truncated, and a new one starts.",
                stacklevel=7,
            )

    def start_afresh(self) -> None:
        """The episodes under way count as truncated, and the next step begins new ones."""
        self.turn, self.chosen, self._asked = 0, False, False
        for runner in self.runners:
            runner.forget()

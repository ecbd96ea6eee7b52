"""One training environment of several agents, each with a stream of replay."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from workbench.data import masks
from workbench.data.runner import EnvRunner, Game, Step
from workbench.envs.team import Outcome, Team
from workbench.models import nested
from workbench.models.agent import Agent
from workbench.spaces import flatten_obs_dict
from workbench.spaces.dict_layout import POLICY_OBS
from workbench.spaces.nested import FlatLeaf


def joined_keys(space: gym.Space) -> dict[str, FlatLeaf]:
    """Each key's part of the vector that `flatten_obs_dict` makes. Empty for a space that needs `flatten`."""
    try:
        leaves = POLICY_OBS.flat_leaves(space)
    except (KeyError, TypeError, ValueError):
        return {}
    if len(leaves[0].space.shape or ()) != 1:  # it has leading axes, so it is several vectors
        return {}
    return {leaf.label: leaf for leaf in leaves if leaf.slice.stop > leaf.slice.start}


def key_kinds(space: gym.Space, given: dict[str, str]) -> dict[str, str]:
    """The model reads what `flatten_obs_dict` joins, as plain numbers. Other keys are left out, unless `given`."""
    if not (joined := joined_keys(space)):
        return given
    leaves = nested.leaves(space, "observation")
    if unread := [name for name in leaves if name not in (*joined, *POLICY_OBS.keys, *given, masks.KEY)]:
        advice = "Set key_kinds to 'vector' or 'image' to read one, or to 'ignore' to silence this"
        warnings.warn(f"flatten_obs_dict leaves out the keys {unread}. {advice}.", stacklevel=5)
    return {name: "vector" if name in joined else "ignore" for name in leaves} | given


class TeamGame(Game):
    """The score is the mean return of the agents that have acted."""

    def __init__(self) -> None:
        super().__init__()
        self.returns: dict[Any, float] = {}

    def begin(self, env: Team, seed: int | None) -> tuple[Any, Any]:
        env.reset(seed)
        return env.present, env.infos

    def play(self, env: Team, action: Any) -> tuple[Any, Any, bool]:
        self.add_outcomes(env, env.step(action))
        return env.present, env.infos, self.over

    def next_seed(self, env: Team) -> None:
        return None

    def add_outcomes(self, team: Team, outcomes: dict[Any, Outcome]) -> None:
        for name, outcome in outcomes.items():
            if not outcome.first:
                self.returns[name] = self.returns.get(name, 0.0) + np.asarray(outcome.reward).item()
        self.score = sum(self.returns.values()) / len(self.returns)
        self.length, self.over = self.length + 1, not team.present


class TeamRunner(EnvRunner):
    """Every game is seeded, since PettingZoo has no standard place for an environment's random state."""

    game: TeamGame

    def __init__(self, team: Team, agent: Agent, index: int) -> None:
        super().__init__(team.env, agent, index)
        self.team, self.joined = team, joined_keys(team.observation_space)
        self.streams = {name: index * len(team.names) + seat for seat, name in enumerate(team.names)}
        self.rows = slice(index * len(team.names), (index + 1) * len(team.names))

    @property
    def acting(self) -> list[int]:
        return [self.streams[name] for name in self.team.present]

    def reset(self, first_seed: int) -> dict[int, Step]:
        self.game, self.seed, self.in_episode = TeamGame(), first_seed, True
        self.actions, self.checksum, self.recorded_only = [], 0, False
        self.first_statistics = self.statistics.get()
        return self._steps(self.team.reset(first_seed), {})

    def step(self, action: np.ndarray) -> dict[int, Step]:
        """`action` has a row for every agent, present or not."""
        taken = self._taken(action)
        outcomes = self.team.step(self._for_env(action))
        steps = self._steps(outcomes, taken)
        self.note(action)
        self.game.add_outcomes(self.team, outcomes)
        self.in_episode = not self.game.over
        return steps

    def _next_seed(self, first_seed: int) -> int:
        return first_seed

    def _taken(self, action: np.ndarray) -> dict[Any, np.ndarray]:
        return {name: row for name, row in zip(self.team.names, action, strict=True) if name in self.team.present}

    def _for_env(self, action: np.ndarray) -> dict[Any, Any]:
        return {name: self.agent.actions.to_env(row) for name, row in self._taken(action).items()}

    def _steps(self, outcomes: dict[Any, Outcome], taken: dict[Any, np.ndarray]) -> dict[int, Step]:
        steps = {}
        for name, (observation, reward, terminated, truncated, first) in outcomes.items():
            try:
                step = self.checked(observation, reward, self.team.infos[name])
            except ValueError as error:
                raise ValueError(f"Agent {name!r}: {error}") from None
            flags = {"is_first": first, "is_last": terminated or truncated, "is_terminal": terminated}
            steps[self.streams[name]] = step | flags | {"action": taken.get(name, 0)}
        return steps

    def packed(self, observation: Any) -> dict[str, np.ndarray]:
        """Slices of the joined vector. `pack` takes over where `key_kinds` reads otherwise, and to name a fault."""
        joined, read = self.joined, self.agent.observations
        if not read.images and read.shapes.keys() == joined.keys():
            fits = all(np.shape(nested.pick(observation, leaf.path)) == leaf.space.shape for leaf in joined.values())
            if fits and np.isfinite(flat := np.asarray(flatten_obs_dict(observation))).all():
                return {name: flat[leaf.slice] for name, leaf in joined.items()}
        return super().packed(observation)

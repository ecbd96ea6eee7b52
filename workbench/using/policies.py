"""What acts in an environment outside training: the model or chance, alone or in a team."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from workbench.data.episode import Episode, numbers_in, stack, stack_infos
from workbench.data.masks import legal_actions
from workbench.envs.games import Outcomes
from workbench.envs.source import EvaluationGame
from workbench.models.actions import Actions
from workbench.models.base import Model
from workbench.models.observations import Packed
from workbench.models.rng import Rng, most_likely
from workbench.models.sequences import clipped
from workbench.using.inference import action_vectors, looking


class Policy:
    """`policy(observation)` samples an action of the agent. Call `reset()` at the start of each episode.

    Where the environment has an `action_mask` in its `info`, call `policy(observation, info)`.
    """

    def __init__(self, agent: Model, seed: int, greedy: bool = False) -> None:
        self.agent, self._rng, self._greedy = agent, Rng(seed, agent.device), greedy
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far."""
        self.state: Any = None
        self._action = torch.zeros(1, self.agent.actions.width, device=self.agent.device)

    def observe(self, observation: Any, action: Any = None) -> None:
        """Take in an observation and the `action` that led to it, without acting. With no action, an episode begins."""
        if action is None:
            self.reset()
        elif self.state is None:
            raise ValueError("An episode's first observation has no action. Begin with observe(observation, None).")
        else:
            self._action = action_vectors(self.agent, stack(self.agent.actions.space, [action]), 1)
        self._observe(observation)

    def __call__(self, observation: Any, info: Any = None) -> Any:
        agent = self.agent
        agent.require("policy")
        legal = legal_actions(agent.actions, observation, info)
        if legal is None and info is not None and agent.has("predict_legal"):
            legal = np.ones(agent.actions.width, bool)
        elif legal is None and agent.has("predict_legal") and self.state is None:
            warnings.warn(
                "This environment has an action_mask in its info. Without it the agent has to guess which actions "
                "are legal, so call policy(observation, info).",
                stacklevel=2,
            )
        self._observe(observation)
        with looking(agent, self._rng):
            choices = agent.choices(
                agent.features(self.state), None if legal is None else torch.from_numpy(legal)[None]
            )
            self._action = clipped(choices.mode() if self._greedy else choices.sample())
        return agent.actions.to_env(self._action[0].numpy(force=True))

    def _observe(self, observation: Any) -> None:
        with looking(self.agent, self._rng) as model, most_likely() if self._greedy else contextlib.nullcontext():
            packed = Packed({name: x[None] for name, x in model.observations.pack(observation, batch=()).items()})
            is_first = torch.tensor([self.state is None], device=model.device)
            self.state, _ = model.step(
                self.state or model.first_state(1), self._action, model.encoder(packed), is_first
            )


class RandomPolicy:
    """Samples the action space, and obeys a mask."""

    def __init__(self, space: gym.Space, seed: int) -> None:
        self._actions, self._random = Actions(copy.deepcopy(space)), np.random.default_rng(seed)
        self._actions.space.seed(seed)

    def reset(self) -> None:
        """It has nothing to forget."""

    def __call__(self, observation: Any, info: Any = None) -> Any:
        actions, action = self._actions, self._actions.space.sample()
        if (legal := legal_actions(actions, observation, info)) is None:
            return action
        vector, ends = actions.from_env(action), np.cumsum([width for _, width in actions.components])
        for (discrete, width), end in zip(actions.components, ends, strict=True):
            if discrete and len(choices := np.flatnonzero(legal[end - width : end])):
                vector[end - width : end] = np.arange(width) == self._random.choice(choices)
        return actions.to_env(vector)


class Players(dict[Any, Any]):
    """A policy for each name, from `make(seed)`, with a random stream of its own."""

    def __init__(self, names: Sequence[Any], make: Callable[[int], Any], seed: int) -> None:
        seeds = [seed, *np.random.SeedSequence(seed).generate_state(len(names) - 1).tolist()]
        super().__init__(zip(names, map(make, seeds), strict=True))

    def act(self, present: Mapping[Any, tuple[Any, ...]]) -> dict[Any, Any]:
        """From each one's observation and info. A player that is away forgets its episode."""
        for name in self.keys() - present.keys():
            self[name].reset()
        return {name: self[name](*outcome[:2]) for name, outcome in present.items()}


class TeamPolicy(Policy):
    """Maps observations and infos, as dicts by agent, to actions. One agent's bare observation gets a bare action."""

    def __init__(self, agent: Model, names: Sequence[Any], seed: int, greedy: bool = False) -> None:
        self._players = Players(names, lambda one: Policy(agent, one, greedy), seed)
        super().__init__(agent, seed, greedy)

    def reset(self) -> None:
        super().reset()
        self._players.act({})

    def __call__(self, observation: Any, info: Any = None) -> Any:
        if isinstance(observation, Mapping) and observation.keys() <= self._players.keys():
            return self._players.act({name: (x, (info or {}).get(name)) for name, x in observation.items()})
        return super().__call__(observation, info)


class OnePlayerView(gym.Wrapper):
    """A game as the player `name` has it, from its arrival to its end. Policies from `make(seed)` play the others."""

    def __init__(self, visit: EvaluationGame, name: Any, make: Callable[[int], Any]) -> None:
        super().__init__(gym.Env())
        self.visit, self.game, self.name, self._make = visit, visit.game, name, make
        self.observation_space, self.action_space = self.game.observation_space, self.game.action_space
        if not self.game.is_team:
            self.env = self.game.env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self.game.is_team:
            super().reset(seed=seed)
            seed = int(self.np_random.integers(2**31)) if seed is None else seed
        self._others = Players(self.game.names, self._make, seed or 0)
        self.visit.reset(seed, **({} if options is None else {"options": options}))
        while self.name not in self.game.present:
            if not self.game.present:
                raise ValueError(f"{self.name!r} took no part in this game. Choose another seed, or another agent.")
            self._advance({})
        return self.game.present[self.name][:2]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        outcome = self._advance({self.name: action})[self.name]
        return outcome.observation, outcome.reward, outcome.terminated, outcome.truncated, outcome.info

    def close(self) -> None:
        self.visit.close()

    def _advance(self, given: dict[Any, Any]) -> Outcomes:
        others = {name: outcome for name, outcome in self.game.present.items() if name not in given}
        return self.visit.step((self._others.act(others) if others else {}) | given)


def evaluate(players: Players, visit: EvaluationGame, episodes: int, seed: int, max_steps: int) -> np.ndarray:
    game, scores, cut_off, random = visit.game, list[float](), 0, np.random.default_rng(seed)
    visit.reset(seed)
    while True:
        players.act({})
        while game.present and game.length < max_steps:
            visit.step(players.act(game.present))
        abandoned = not game.over and game.length >= max_steps
        if game.over or abandoned:
            scores.append(game.score)
            cut_off += abandoned
        if len(scores) == episodes:
            break
        visit.reset(int(random.integers(2**31)) if abandoned else None)  # only a seed ends a game that has lives left
    if cut_off:
        warnings.warn(f"{cut_off} of {episodes} episodes were cut off at max_steps={max_steps}.", stacklevel=6)
    return np.array(scores)


def record(policy: Callable[..., Any], env: gym.Env, steps: int, seed: int) -> Episode:
    """The start of one episode."""
    observation, info = env.reset(seed=seed)
    observations, actions, rewards = [copy.deepcopy(observation)], [], []
    infos = [numbers_in(info)]
    for _ in range(steps):
        actions.append(policy(observations[-1], info))
        observation, reward, terminated, truncated, info = env.step(copy.deepcopy(actions[-1]))
        observations.append(copy.deepcopy(observation))
        rewards.append(reward)
        infos.append(numbers_in(info))
        if terminated or truncated:
            break
    arrays = stack(env.observation_space, observations), stack(env.action_space, actions), np.array(rewards)
    return Episode(*arrays, terminated=bool(terminated), infos=stack_infos(infos))

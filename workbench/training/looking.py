"""Using an agent without training it. Everything here has its own random stream and its own state."""

import copy
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from workbench.models import nested
from workbench.models.agent import Agent
from workbench.models.distributions import Sampler
from workbench.models.observations import Packed
from workbench.models.rssm import State
from workbench.training.episode import Episode, lengths, time_first
from workbench.training.player import Game

CHUNK = 256  # steps encoded or decoded at a time, which bounds the memory that a long episode takes
SETTLING_STEPS = 20  # left out of the relative error: the state knows little at first, and games open with a pause


class Policy:
    """`policy(observation)` samples an action of the agent. Call `reset()` at the start of each episode."""

    def __init__(self, agent: Agent, seed: int) -> None:
        self._agent, self._sampler = agent, Sampler(seed, agent.device)
        self.reset()

    def reset(self) -> None:
        self._state = self._agent.rssm.initial()
        self._action = torch.zeros(self._agent.actions.width, device=self._agent.device)
        self._is_first = torch.tensor(True)

    def __call__(self, observation: Any) -> Any:
        packed = self._agent.observations.pack(observation, batch=())
        self._state, self._action = self._agent.act(self._state, packed, self._action, self._is_first, self._sampler)
        self._is_first = torch.tensor(False)
        return self._agent.actions.to_env(self._action.numpy(force=True))


def evaluate(agent: Agent, env: gym.Env, episodes: int, seed: int, max_steps: int) -> np.ndarray:
    policy, games = Policy(agent, seed), [Game() for _ in range(episodes)]
    reset_seed: int | None = seed
    for game in games:
        ended = True
        while not game.over and game.length < max_steps:
            if ended:
                observation, _ = env.reset(seed=reset_seed)
                reset_seed = None
                policy.reset()
            observation, reward, terminated, truncated, info = env.step(policy(observation))
            game.add(env, reward, terminated, truncated, info)
            ended = terminated or truncated
        if not game.over:  # only a seeded reset is sure to abandon a game that has lives left
            reset_seed = int(env.np_random.integers(2**31))
    if capped := sum(not game.over for game in games):
        warnings.warn(f"{capped} of {episodes} episodes were cut off at max_steps={max_steps}.", stacklevel=3)
    return np.array([game.score for game in games])


def record(agent: Agent | None, env: gym.Env, steps: int, seed: int) -> Episode:
    """The start of one episode, played by the agent or, without one, at random."""
    action_space = copy.deepcopy(env.action_space)
    action_space.seed(seed)
    policy = Policy(agent, seed) if agent is not None else lambda _: action_space.sample()
    observations, actions, rewards = [copy.deepcopy(env.reset(seed=seed)[0])], [], []
    for _ in range(steps):
        actions.append(policy(observations[-1]))
        observation, reward, terminated, truncated, _ = env.step(copy.deepcopy(actions[-1]))
        observations.append(copy.deepcopy(observation))
        rewards.append(np.asarray(reward).item())
        if terminated or truncated:
            break
    return Episode(_stack(env.observation_space, observations), _stack(action_space, actions), np.array(rewards))


def reconstruct(agent: Agent, episode: Episode, seed: int) -> Any:
    states = _observe(agent, episode, len(episode), Sampler(seed, agent.device))
    return _decode(agent, states.features, episode, np.arange(len(episode) + 1))


@torch.no_grad()
def imagine(agent: Agent, episode: Episode, start: int, steps: int | None, actions: Any, seed: int) -> Episode:
    if start > len(episode):
        raise ValueError(f"start={start} is past the end of this episode. Give a step from 0 to {len(episode)}.")
    given = None
    if actions is not None:
        in_a_row = isinstance(actions, tuple) and not isinstance(agent.actions.space, gym.spaces.Tuple)
        actions = time_first(list(actions) if in_a_row else actions)
        count = min(lengths(actions))
        steps = steps or max(count, 1)
        if count < steps:
            raise ValueError(f"Imagining {steps} steps needs {steps} actions, not {count}.")
        actions = nested.build(agent.actions.space, lambda path, _: nested.pick(actions, path)[:steps])
        given = _action_vectors(agent, actions, steps)
    sampler = Sampler(seed, agent.device)
    state = _observe(agent, episode, start, sampler).at(-1)
    features, taken = agent.imagine(state, steps or 15, sampler, given)
    return Episode(
        _decode(agent, features, episode, np.full(len(features), start)),
        agent.actions.to_env(taken.numpy(force=True)) if actions is None else actions,
        agent.reward.predict(features[1:]).numpy(force=True),
    )


def relative_error(real: np.ndarray, reconstructed: np.ndarray) -> float:
    """The squared error of the reconstructions over that of the episode's own mean frame: 1 is only the background.

    NaN where nothing moves.
    """
    skip = SETTLING_STEPS if len(real) > 2 * SETTLING_STEPS else 0
    real, reconstructed = real[skip:].astype(np.float64), reconstructed[skip:]
    variance = real.var(0).mean()
    return float(np.square(real - reconstructed).mean() / variance) if variance else float("nan")


def _stack(space: gym.Space, steps: list[Any]) -> Any:
    return nested.build(space, lambda path, _: [nested.pick(step, path) for step in steps])


def _action_vectors(agent: Agent, actions: Any, count: int) -> Tensor:
    vectors = agent.actions.from_env(actions)
    if vectors.shape[:-1] != (count,) or not np.isfinite(vectors).all():
        raise ValueError(f"Expected {count} finite actions of {agent.actions.space}, one per step, time first.")
    return torch.from_numpy(vectors).to(agent.device)


@torch.no_grad()
def _observe(agent: Agent, episode: Episode, last: int, sampler: Sampler) -> State:
    """The posterior states of steps 0 to `last`. Nothing after `last` is read."""

    def packed(first: int, end: int) -> Packed:
        part = nested.build(agent.observations.space, lambda p, _: nested.pick(episode.observations, p)[first:end])
        return agent.observations.pack(part, batch=(end - first,))

    chunks = range(0, last + 1, CHUNK)
    tokens = torch.cat([agent.encoder.tokens(packed(first, min(first + CHUNK, last + 1))) for first in chunks])
    actions = tokens.new_zeros(last + 1, agent.actions.width)
    if last:
        seen = nested.build(agent.actions.space, lambda path, _: nested.pick(episode.actions, path)[:last])
        actions[1:] = _action_vectors(agent, seen, last)
    is_first = torch.arange(last + 1, device=agent.device) == 0
    return agent.rssm.observe(agent.rssm.initial(), tokens, actions, is_first, sampler)[0]


@torch.no_grad()
def _decode(agent: Agent, features: Tensor, like: Episode, steps: np.ndarray) -> Any:
    """Observations in the dtypes of `like`. A key that the model leaves out is copied from its `steps`."""
    chunks = [agent.decoder(chunk) for chunk in features.split(CHUNK)]

    def leaf(path: nested.Path, space: gym.Space) -> np.ndarray:
        real = nested.pick(like.observations, path)
        if nested.pick(chunks[0], path) is None:
            return real[steps]
        values = np.concatenate([nested.pick(chunk, path).numpy(force=True) for chunk in chunks])
        if space.dtype is not None and space.dtype.kind == "f":
            return values.astype(real.dtype if real.dtype.kind == "f" else space.dtype)
        return (values.round() if values.dtype.kind == "f" else values).astype(real.dtype)

    return nested.build(agent.observations.space, leaf)

"""A model to look at and to use, with the environments in which it plays."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from workbench.checks import Count, Index, check_memory, check_names, checked
from workbench.data.episode import Episode
from workbench.envs.games import Game
from workbench.envs.source import EvaluationGame
from workbench.models import nested
from workbench.models.base import Model
from workbench.models.rng import turn
from workbench.models.sequences import State, each
from workbench.using import dream_env, inference, policies
from workbench.using.inference import looking
from workbench.using.policies import Policy


class Future(NamedTuple):
    """N sequences of H steps. Entry [n, t] belongs to the state that follows action t of sequence n.

    What the model does not predict is None.
    """

    rewards: Tensor
    continues: Tensor  # the chance that the episode goes on
    values: Tensor  # the critic's
    features: Tensor  # (N, H, width)
    returns: (
        Tensor  # (N,): the discounted rewards, each weighted by the chance of getting that far, then the last value
    )


class ReadOnlyModel:
    """Every call that reads a model. None changes it, or what training does next, and any thread may make them."""

    def __init__(self, model: Model, game: Game, visit: Callable[[], EvaluationGame]) -> None:
        """`visit` gives an environment that is like `game`."""
        self._model, self._game, self._visit = model, game, visit

    @property
    def agent(self) -> Any:
        """The networks, as one `torch.nn.Module`. In DreamerV3, its `rssm` is the dynamics: the paper's or yours."""
        return self._model

    @checked
    def policy(self, seed: Index = 0, *, greedy: bool = False) -> Policy:
        """The agent for your own loop: `policy.reset()`, then `policy(observation, info)` for each action.

        If `greedy`, it takes the likeliest action. `policy.observe(observation, action)` takes in a step, not acting.
        """
        if self._game.is_team:
            return policies.TeamPolicy(self._model, self._game.names, seed, greedy)
        return Policy(self._model, seed, greedy)

    @checked
    def evaluate(
        self, episodes: Count = 10, seed: Index = 0, *, max_steps: Count = 27_000, greedy: bool = False
    ) -> np.ndarray:
        """The return of each of `episodes` whole games, each cut off after `max_steps`."""
        players = policies.Players(self._game.names, lambda one: Policy(self._model, one, greedy), seed)
        with contextlib.closing(self._visit()) as visit, turn(self._model.own_parts):
            return policies.evaluate(players, visit, episodes, seed, max_steps)

    @checked
    def record(self, steps: Count = 200, seed: Index = 0, policy: str = "agent", *, agent: Any = None) -> Episode:
        """One episode, up to `steps` long, played by the "agent" or at "random". In a team, `agent` says whose."""
        check_names("policy", [policy], ("agent", "random"))
        with self.make_env(agent, policy == "random") as env, turn(self._model.own_parts):
            players = policies.Players(self._game.names, self._player(policy == "random"), seed)
            episode = policies.record(players[self._name(agent)], env, steps, seed)
        return episode

    @checked
    def reconstruct(self, episode: Episode, seed: Index = 0) -> Any:
        """What the model makes of each observation, like `episode.observations` in structure, dtype and units."""
        with looking(self._model, seed) as model:
            features = inference.observe(model, episode, len(episode)).features
            return inference.decode(model, features, episode.observations, np.arange(len(episode) + 1))

    @checked
    def imagine(
        self, episode: Episode, start: Index = 20, steps: Count | None = None, actions: Any = None, seed: Index = 0
    ) -> Episode:
        """Watch `episode` up to step `start`, then dream `steps` more: by default 15, or one for each of `actions`.

        It begins with the reconstruction of step `start`, and is `terminated` if the model expects an ending. Without
        `actions`, the agent chooses them. A model that has no actor follows the recorded ones, as far as they go.
        """
        plans = None
        if actions is None and not self._model.has("policy") and self._model.actions.components != [(True, 1)]:
            inference.check_step("start", start, episode)
            if (steps := steps or max(1, min(15, len(episode) - start))) > len(episode) - start:
                raise ValueError(
                    f"This model has no actor, and only {len(episode) - start} recorded actions follow step {start}. "
                    "Lower start or steps, or give actions."
                )
            actions = inference.recorded_actions(self._model, episode.part(start, start + steps))
        if actions is not None:
            actions, vectors = inference.planned(self._model, actions, steps)
            steps, plans = len(vectors), vectors[:, None]
        with looking(self._model, seed) as model:
            ((drawn, taken, rewards, ends),) = inference.dreams(model, episode, [start], steps or 15, plans)
        order = getattr(self._model.actions.space, "columns", ())
        columns = episode.columns | ({"actions": list(order)} if order else {})
        return Episode(drawn, taken if plans is None else actions, rewards[1:], bool(ends[1:].any()), columns=columns)

    @checked
    def encode(self, episode: Episode, seed: Index = 0) -> np.ndarray:
        """The features of the model's whole state at each of the n + 1 observations: (n + 1, width)."""
        with looking(self._model, seed) as model:
            return inference.observe(model, episode, len(episode)).features.numpy(force=True)

    @checked
    def rollout(self, source: Any, start: Index | None = None, actions: Any = None, seed: Index = 0) -> Future:
        """Predict what follows each of N sequences of H `actions`, shaped (N, H, ...) in the environment's units.

        They start from step `start` of an episode, by default its last, or from a policy's state. The result has
        `rewards`, `continues`, `values` and `features` for each step, and the `returns` by which to choose.
        """
        if actions is None:
            raise TypeError("Give the actions to try, as in rollout(episode, start=20, actions=candidates).")
        vectors = self._model.actions.vectors(actions).to(self._model.device)
        if vectors.ndim != 3 or not vectors.numel():
            shapes = nested.build(self._model.actions.space, lambda _, space: ("N", "H", *(space.shape or ())))
            raise ValueError(f"actions must be N sequences of H steps, shaped {shapes}, not {(*vectors.shape[:-1],)}.")
        rows, steps, _ = inference.inside(self._model, vectors).shape
        with looking(self._model, seed) as model:
            state = self._state(source, start)
            width = model.features(state).shape[-1]
            check_memory(f"A rollout of {rows:,} × {steps:,} actions", 8 * rows * steps * (width + 1024))
            # The graph keeps copies of the weights, which training may change before the backward pass.
            copies = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)
            with torch.set_grad_enabled(vectors.requires_grad), copies:
                starts = each(state, lambda x: x.repeat_interleave(rows, 0))
                features = model.imagine_sequence(starts, steps, vectors.transpose(0, 1))[0][1:].transpose(0, 1)
                heads = [inference.predict(model, name, features) for name in ("reward", "continue", "value")]
                return Future._make((*heads, features, inference.returns(model, *heads)))

    @checked
    def as_env(
        self,
        num_envs: Count | None = None,
        *,
        max_steps: Count | None = None,
        render_mode: Literal["rgb_array"] | None = "rgb_array",
    ) -> Any:
        """The model as a `gymnasium.Env` with the real one's spaces, or with `num_envs` as a `VectorEnv`.

        An episode ends by the chance that the model predicts, or after `max_steps`, by default the real time limit.
        """
        self._model.require("predict_observation", "predict_reward")
        values = sum(map(math.prod, self._model.observations.shapes.values()))
        check_memory(f"A dream of num_envs={num_envs or 1:,}", (num_envs or 1) * (16 * values + 2**14))
        real = self.make_env()
        limit = max_steps or dream_env.time_limit(real) or self._usual_length()
        vector = dream_env.DreamVectorEnv(self._model, real, num_envs or 1, limit, render_mode)
        return vector if num_envs else dream_env.DreamEnv(vector)

    def make_env(self, name: Any = None, random: bool = False) -> gym.Env:
        """An environment to look at, and then close. Of a team, it is the seat of one agent, by default the first."""
        name = self._name(name)
        return policies.OnePlayerView(self._visit(), name, self._player(random))

    def _fresh_episodes(self, count: int, steps: int, seed: int, only_agent: bool = False) -> list[Episode]:
        """Half are played at random, and half by the agent if there is one."""
        players = ["agent" if only_agent else "random", "agent" if self._model.has("policy") else "random"]
        seeds = np.random.default_rng(seed).integers(2**31, size=count).tolist()
        return [self.record(steps, one, players[number // 2 % 2]) for number, one in enumerate(seeds)]

    def _usual_length(self) -> int | None:
        """The length at which games are cut off, if that is known."""
        return None

    def _name(self, name: Any) -> Any:
        if name is not None and name not in self._game.names:
            choices = f"Choose from {self._game.names}" if self._game.is_team else "Omit it"
            raise ValueError(f"There is no agent {name!r}. {choices}.")
        return self._game.names[0] if name is None else name

    def _player(self, random: bool) -> Callable[[int], Any]:
        model = self._model
        return lambda seed: policies.RandomPolicy(model.actions.space, seed) if random else Policy(model, seed)

    def _state(self, source: Any, start: int | None) -> State:
        if isinstance(source, Episode):
            start = len(source) if start is None else start
            return inference.observe(self._model, source, start).at([start])
        if not isinstance(source, Policy):
            raise TypeError(f"A rollout starts from an Episode or from exp.policy(), not from {type(source).__name__}.")
        if source.agent is not self._model or start is not None:
            raise ValueError(
                "A rollout starts from what a policy of the same experiment believes now. Leave out start."
            )
        if source.state is None:
            raise ValueError("This policy has seen nothing yet. Call policy.observe(observation, None) first.")
        return dict(source.state)

"""An episode into a model's states, and states into observations and predictions."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.checks import check_memory, check_names
from workbench.data.episode import Episode, lengths, take, time_first
from workbench.envs.recordings import Classes, SeenRange
from workbench.models import nested
from workbench.models.base import Model
from workbench.models.nn.shapes import shaped
from workbench.models.rng import Rng
from workbench.models.sequences import State, each

CHUNK = 256  # steps encoded or decoded at a time, which bounds the memory that a long episode takes


@contextlib.contextmanager
def looking(model: Model, seed: int | Rng) -> Iterator[Model]:
    """The model for the functions of this file: without gradients, and with a random stream that is not training's."""
    with torch.no_grad(), (seed if isinstance(seed, Rng) else Rng(seed, model.device)).active(model.own_parts):
        yield model


def dreams(
    model: Model,
    episode: Episode,
    starts: list[int],
    steps: int,
    plans: Tensor | None,
    context: int = 0,
) -> list[tuple[Any, Any, np.ndarray, np.ndarray]]:
    """The observations, actions, rewards and endings of one dream from each of `starts`.

    `plans` are (steps, dreams, width) action vectors, or None for the actor's. All but the actions begin `context`
    steps before the start. A model with no reward head gives NaN.
    """
    model.require("predict_observation", *["policy"] * (plans is None and model.actions.components != [(True, 1)]))
    seen, results = observe(model, episode, max(starts)), []
    values = seen.features.shape[-1] + sum(map(math.prod, model.observations.shapes.values()))
    check_memory(f"A dream of steps={steps:,}", len(starts) * steps * (8 * values + 4096))
    futures, taken = model.imagine_sequence(seen.at(starts), steps, plans)
    for start, future, vectors in zip(starts, futures.unbind(1), taken.unbind(1), strict=True):
        features = torch.cat([seen.features[start - context : start], future])
        time = np.arange(start - context, start + steps + 1).clip(max=start)
        drawn, actions = decode(model, features, episode.observations, time), vectors.numpy(force=True)
        results.append((drawn, to_env(model, actions), rewards(model, features), ends(model, features)))
    return results


def to_env(model: Model, vectors: np.ndarray) -> Any:
    """Action vectors as the user knows them: classes by name, and beyond the range of the recordings if they are."""
    actions = model.actions.to_env(vectors)

    def leaf(path: nested.Path, space: Any) -> Any:
        values = nested.pick(actions, path)
        if isinstance(space, SeenRange):
            shares = (vectors[..., model.actions.leaves[path][1]].reshape(np.shape(values)) + 1) / 2
            return (space.low + shares * (space.high - space.low)).astype(space.dtype)
        return space.names[values] if isinstance(space, Classes) else values

    return nested.build(model.actions.space, leaf)


def predict(model: Model, name: str, features: Tensor) -> Any:
    """The "reward", the chance to "continue" or the "value" of each state, or None if the model has no such head."""
    if not model.has(method := f"predict_{name}"):
        return None
    return shaped(method, getattr(model, method)(features), tuple(features.shape[:-1]))


def returns(model: Model, rewards: Any, continues: Any, values: Any) -> Tensor | None:
    """What each of (N, H) futures is worth, in the critic's units. A head that the model lacks counts as nothing."""
    if rewards is None:
        return None
    going_on = model.settings.discount * (torch.ones_like(rewards) if continues is None else continues)
    worth = torch.zeros_like(rewards[:, 0]) if values is None else values[:, -1]
    for step in reversed(range(rewards.shape[1])):
        worth = model.settings.reward_scale * rewards[:, step] + going_on[:, step] * worth
    return worth


def rewards(model: Model, features: Tensor) -> np.ndarray:
    """NaN from a model that has no reward head."""
    predicted = predict(model, "reward", features)
    return np.full(features.shape[:-1], np.nan) if predicted is None else predicted.numpy(force=True).astype(float)


def ends(model: Model, features: Tensor, luck: Any = 0.5) -> np.ndarray:
    """Whether an episode ends at each state: by default if that is likely, and by chance given uniform `luck`."""
    going_on = predict(model, "continue", features)
    return np.zeros(features.shape[:-1], bool) if going_on is None else going_on.numpy(force=True) <= luck


def check_step(name: str, step: int, episode: Episode) -> None:
    if step > len(episode):
        raise ValueError(f"{name}={step} is past the end of this episode. Give a step from 0 to {len(episode)}.")


def planned(model: Model, actions: Any, steps: int | None) -> tuple[Any, Tensor]:
    """The first `steps` of a user's `actions`, by default all: as arrays, and as the agent's vectors."""
    if isinstance(actions, pd.DataFrame):
        actions = _columns(model.actions.space, actions)
    in_a_row = isinstance(actions, tuple) and not isinstance(model.actions.space, gym.spaces.Tuple)
    actions = time_first(list(actions) if in_a_row else actions)
    if model.actions.space.shape == (1,) and np.ndim(actions) == 1:
        actions = actions[:, None]
    count = min(lengths(actions))
    steps = steps or max(count, 1)
    if count < steps:
        raise ValueError(f"Imagining {steps} steps needs {steps} actions, not {count}.")
    actions = take(model.actions.space, actions, slice(steps))
    return actions, inside(model, action_vectors(model, actions, steps))


def _columns(space: Any, table: pd.DataFrame) -> Any:
    """A table of actions, by the names of its columns where the actions have names."""
    names = list(space.keys() if isinstance(space, gym.spaces.Dict) else getattr(space, "columns", ()))
    check_names("action column", names, list(map(str, table)))
    if isinstance(space, gym.spaces.Dict):
        return {name: table[name].to_numpy() for name in names}
    return (table[names] if names else table.squeeze(axis=1)).to_numpy()


def inside(model: Model, vectors: Tensor) -> Tensor:
    if not (vectors.abs() <= model.actions.limit + 1e-4).all():
        raise ValueError(f"An action is outside {model.actions.space}. Clip your actions to its bounds.")
    return vectors


def recorded_actions(model: Model, episode: Episode) -> Any:
    """With their columns in the order that the model has learnt."""
    return episode.with_action_order(getattr(model.actions.space, "columns", ())).actions


def recorded_vectors(model: Model, episode: Episode) -> Tensor:
    """As they were taken: an environment clips actions to its bounds."""
    vectors = action_vectors(model, recorded_actions(model, episode), len(episode))
    return vectors.clamp(-model.actions.limit, model.actions.limit)


def action_vectors(model: Model, actions: Any, count: int) -> Tensor:
    vectors = model.actions.from_env(actions)
    if vectors.shape[:-1] != (count,) or not np.isfinite(vectors).all():
        raise ValueError(f"Expected {count} finite actions of {model.actions.space}, one per step, time first.")
    return torch.from_numpy(vectors).to(model.device)


class Observed(NamedTuple):
    """An episode as the model takes it in. Time is the first axis."""

    states: State
    features: Tensor
    tokens: Tensor
    actions: Tensor  # that led to each step

    def at(self, steps: list[int]) -> State:
        return each(self.states, lambda x: x[steps])


def encode(model: Model, episode: Episode, first: int, end: int) -> tuple[Tensor, Tensor]:
    """The tokens of steps `first` up to `end`, and the actions that led to them."""
    part = take(model.observations.space, episode.observations, slice(first, end))
    tokens = model.encoder(model.observations.pack(part, batch=(end - first,)))
    actions = tokens.new_zeros(end - first, model.actions.width)
    if end > 1:
        actions[0 if first else 1 :] = recorded_vectors(model, episode.part(max(first - 1, 0), end - 1))
    return tokens, actions


def observe(model: Model, episode: Episode, last: int, state: State | None = None) -> Observed:
    """Steps 0 to `last`. Nothing after `last` is read. `state` is that of step 0, if the episode has a past."""
    check_step("start", last, episode)
    chunks = (encode(model, episode, at, min(at + CHUNK, last + 1)) for at in range(0, last + 1, CHUNK))
    tokens, actions = map(torch.cat, zip(*chunks, strict=True))
    steps = [state or model.observe(model.first_state(1), actions[:1], tokens[:1])[0]]
    for at in range(1, last + 1):
        steps.append(model.observe(dict(steps[-1]), actions[at : at + 1], tokens[at : at + 1])[0])
    states = {name: torch.cat([step[name] for step in steps]) for name in steps[0]}
    return Observed(states, model.features(dict(states)), tokens, actions)


def decode(model: Model, features: Tensor, like: Any, steps: np.ndarray) -> Any:
    """Observations in the dtypes of the observations `like`, from whose `steps` any key left out is copied."""
    model.require("predict_observation")
    chunks = [model.predict_observation(chunk) for chunk in features.split(CHUNK)]

    def leaf(path: nested.Path, space: gym.Space) -> np.ndarray:
        real = nested.pick(like, path)
        if nested.pick(chunks[0], path) is None:
            return real[steps]
        values = np.concatenate([nested.pick(chunk, path).numpy(force=True) for chunk in chunks])
        if isinstance(space, Classes) and real.dtype.kind in "OU":
            return space.names[values.astype(int)]
        if space.dtype is not None and space.dtype.kind == "f":
            return values.astype(real.dtype if real.dtype.kind == "f" else space.dtype)
        return (values.round() if values.dtype.kind == "f" else values).astype(real.dtype)

    return nested.build(model.observations.space, leaf)

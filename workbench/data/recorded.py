"""Recorded episodes into replay. Everything is checked before anything is written."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import optree

from workbench.data import masks
from workbench.data.episode import Episode, take
from workbench.data.overlaps import Overlaps
from workbench.data.replay import Replay
from workbench.models import nested
from workbench.models.actions import Actions
from workbench.models.base import Model
from workbench.models.sequences import State

Steps = dict[str, np.ndarray]  # fields of replay, time first


def add_episodes(
    replay: Replay,
    episodes: Iterable[Episode],
    states: Callable[[Episode, int], State] | None,
    held_out: Sequence[Episode],
    grows: bool,
) -> int:
    """Gives the number of actions added. An episode that replay still holds from an earlier call is skipped.

    `states(episode, seed)` gives the states to store with an episode. What is `held_out` stays out. No episode of an
    earlier call has to make room: replay `grows`, or else these are refused.
    """
    load, planned, sizes, skipped = np.zeros_like(replay.added), [], [], 0
    grows &= replay.streams == 1 or not replay.oldest.any()  # or a longer ring would reach back to steps that are gone
    for number, (episode, steps) in enumerate(_to_train_on(replay.model, episodes, held_out)):
        if replay.holds(digest := _digest(steps)):
            skipped += 1
            continue
        steps |= _masks(replay.model, episode)
        sizes.append(len(episode) + 1)
        load[stream := _stream_for(replay, load, sizes[-1], replay.model.settings.batch_length)] += sizes[-1]
        if grows or load.max() < replay.capacity:  # past that, the rest is only counted
            if states is not None:
                steps |= replay.state_fields(states(episode, number), axes=1)
            planned.append((stream, steps, digest))
    kept = replay.added.copy()  # the first step of each stream that has to stay
    for digest, (stream, first) in replay.recorded.items():
        kept[stream] = min(kept[stream], first) if replay.holds(digest) else kept[stream]
    if (need := int((replay.added + load - kept).max()) + 1) > replay.capacity and sizes:
        if not grows:
            raise ValueError(
                f"These {len(sizes):,} episodes take {sum(sizes):,} steps, and do not fit in replay's {len(load)} × "
                f"{replay.capacity:,} beside any given before. Nothing was added. Add fewer, or start an experiment "
                f"with replay_size={(replay.added - kept).sum() + sum(sizes) + len(load) * (max(sizes) + 2):_}."
            )
        replay.grow(need if replay.oldest.any() else need + need // 4)
    if skipped:
        warnings.warn(f"{skipped:,} episodes are in replay already, and are not added again.", stacklevel=3)
    if lost := (np.maximum(replay.added + load - replay.capacity, 0) - replay.oldest).sum():
        warnings.warn(f"Replay is full, so these episodes replace {lost:,} of its oldest steps.", stacklevel=3)
    replay.insert(planned)
    return sum(sizes) - len(sizes)


def _to_train_on(
    model: Model, episodes: Iterable[Episode], held_out: Sequence[Episode]
) -> Iterator[tuple[Episode, Steps]]:
    """The episodes, or the pieces of them that are not `held_out`, each with its steps."""
    overlaps, number, cut = Overlaps([checked_steps(model, episode) for episode in held_out]), -1, 0
    for number, episode in enumerate(episodes):
        if not isinstance(episode, Episode):
            raise TypeError(f"Episode {number} is a {type(episode).__name__}, not an Episode. Nothing was added.")
        try:
            steps = checked_steps(model, episode)
        except ValueError as error:
            raise ValueError(f"Episode {number}: {str(error).rstrip('.')}. Nothing was added.") from None
        if (pieces := overlaps.pieces_outside(steps)) == [(0, len(episode))]:
            yield episode, steps
            continue
        cut += 1
        yield from ((piece := episode.part(*ends), checked_steps(model, piece)) for ends in pieces)
    if number < 0:
        raise ValueError("There are no episodes to add.")
    if cut:
        warnings.warn(f"{cut:,} episodes hold steps that are held out, and those steps stay out.", stacklevel=4)


def _stream_for(replay: Replay, load: np.ndarray, size: int, length: int) -> int:
    """The emptiest stream with room, but not one that would be too short to give a sequence of `length`."""
    total = replay.added + load + size
    short = total < length
    # The last of these counts most. One step of each stream is kept for an episode under way.
    preferences = np.where(short, -total, total), short, total > replay.capacity, load + size >= replay.capacity
    return int(np.lexsort(preferences)[0])


def checked_steps(model: Model, episode: Episode) -> Steps:
    if not (count := len(episode)):
        raise ValueError("It has no steps")
    episode = episode.with_action_order(getattr(model.actions.space, "columns", ()))
    _check_keys("Observation", model.observations.space, episode.observations)
    _check_keys("Action", model.actions.space, episode.actions)
    for key in model.observations.images:  # `pack` would clip them
        pixels, (low, high) = nested.pick(episode.observations, key.path), key.range
        slack = (high - low) / 100
        if pixels.dtype.kind not in "buif" or pixels.min() < low - slack or pixels.max() > high + slack:
            raise ValueError(f"Observation key {key.name!r}: it has values outside {low:g} to {high:g}")
    packed = model.observations.pack(episode.observations, batch=(count + 1,))
    for name, (path, leaf) in nested.leaves(model.actions.space, "action").items():
        try:
            vectors = Actions(leaf).from_env(nested.pick(episode.actions, path))
            if vectors.shape[:-1] != (count,):
                raise ValueError(f"expected values of {leaf} with leading axes {(count,)}, got {vectors.shape[:-1]}")
            if not (inside := (np.abs(vectors) <= model.actions.limit + 1e-4).all(-1)).all():
                raise ValueError(f"the one of step {inside.argmin()} is outside {leaf}")
        except ValueError as error:
            raise ValueError(f"Action key {name!r}: {error}") from None
    rewards = episode.rewards if model.settings.learn_rewards else np.zeros(count)
    if not (finite := np.abs(rewards) <= np.finfo(np.float32).max).all():
        raise ValueError(f"The reward of step {finite.argmin()} is {episode.rewards[finite.argmin()]}")
    if episode.terminated is None and model.settings.learn_rewards:
        raise ValueError("Say how it ended: Episode(..., terminated=True), or False if it was only cut off")
    time = np.arange(count + 1)
    return {
        **{f"obs/{name}": value.numpy() for name, value in packed.items()},
        "action": np.pad(model.actions.from_env(episode.actions), [(1, 0), (0, 0)]),
        "reward": np.pad(rewards, (1, 0)).astype(np.float32),
        "is_first": time == 0,
        "is_last": time == count,
        "is_terminal": (time == count) & bool(episode.terminated),
    }


def _masks(model: Model, episode: Episode) -> Steps:
    if not isinstance(episode.observations, dict) or masks.KEY not in episode.observations:
        return {}
    steps = (take(model.observations.space, episode.observations, step) for step in range(len(episode) + 1))
    legal = [masks.legal_actions(model.actions, observation) for observation in steps]
    return {} if any(mask is None for mask in legal) else {"mask": np.array(legal)}


def _check_keys(kind: str, space: gym.Space, values: Any) -> None:
    leaves, found = nested.leaves(space, kind.lower()), optree.tree_paths(values)
    expected = [path for path, _ in leaves.values()]
    if missing := [name for name, (path, _) in leaves.items() if path not in found]:
        raise ValueError(f"{kind} key {missing[0]!r} is missing. The space is {space}")
    if extra := ["/".join(map(str, path)) for path in found if path not in expected]:
        raise ValueError(f"{kind} key {extra[0]!r} is not in the space, which has {', '.join(leaves)}")


def _digest(steps: Steps) -> int:
    digest = hashlib.sha256()
    for values in steps.values():
        digest.update(np.ascontiguousarray(values).data)
    return int.from_bytes(digest.digest()[:8], signed=True)

"""Dreams from many steps at once, and their errors. Forecasts, validation, the report and the views share these."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workbench.checks import check_memory
from workbench.data.episode import Episode
from workbench.data.offline import HISTORY, HeldOut
from workbench.models.base import Model
from workbench.models.nested import pick
from workbench.models.sequences import State, each
from workbench.using import inference

CONTEXT = 5  # steps that are observed before a dream, where the episode has them
MOST_VALUES = 1e7  # of the features and observations that are dreamt in one batch
Keys = dict[str, np.ndarray]  # by key, each with its values on the last axis
Place = tuple[Episode, int]  # a step of an episode


def states_at(model: Model, places: Sequence[Place], copies: int = 1, history: int = HISTORY) -> State:
    """The state at each place, after up to twice that much `history`. `copies` rows each take in its last step anew.

    Neighbouring places share one stretch of their episode, and all stretches are watched side by side.
    """
    stretches, wanted = list[tuple[Episode, int]](), list[tuple[int, int]]()  # for each place: its stretch and time
    for episode, step in places:
        watched, first = stretches[-1] if stretches else (None, 0)
        begin = max(step - history, 0)
        if watched is not episode or not first <= begin <= first + min(wanted[-1][1], history):
            stretches.append((episode, first := begin))
        wanted.append((len(stretches) - 1, step - first))
    lengths, due = np.zeros(len(stretches), int), collections.defaultdict(list)
    for number, (stretch, time) in enumerate(wanted):
        lengths[stretch] = max(lengths[stretch], time + 1)
        due[time].append(number)
    order = np.argsort(-lengths, kind="stable")  # so that those that end drop off the bottom of the batch
    row_of, state, found = np.argsort(order), model.first_state(len(order)), dict[int, State]()
    for time in range(lengths.max()):
        rows = int((lengths > time).sum())
        if not (at := time % inference.CHUNK):
            chunks = []
            for stretch in order[:rows].tolist():
                (episode, first), end = stretches[stretch], min(time + inference.CHUNK, lengths[stretch])
                chunks.append(inference.encode(model, episode, first + time, first + end))
            tokens, actions = (pad_sequence(list(parts)) for parts in zip(*chunks, strict=True))
            actions[0] *= time > 0
        before = _rows(state, slice(rows))
        state = model.observe(dict(before), actions[at, :rows], tokens[at, :rows])[0]
        for number in due.get(time, ()):
            chosen = [int(row_of[wanted[number][0]])] * copies
            again = copies > 1 and model.observe(_rows(before, chosen), actions[at, chosen], tokens[at, chosen])[0]
            found[number] = again or _rows(state, chosen)
    return {name: torch.cat([found[number][name] for number in range(len(places))]) for name in state}


def _rows(state: State, rows: Any) -> State:
    return each(state, lambda x: x[rows])


def futures(model: Model, states: State, count: int, steps: int, plans: Tensor | None, like: Episode) -> Iterator[Any]:
    """For each `count` rows of `states`, their dreams as (count, steps + 1, ...) observations, `like` an episode's.

    `plans` are (steps, starts, width) action vectors, or None for the actor's.
    """
    model.require("predict_observation")
    starts = len(next(iter(states.values()))) // count
    size = count * (steps + 1) * (model.features(_rows(states, slice(1))).shape[-1] + width(model))
    check_memory(f"A dream of steps={steps:,}", 32 * size)
    group = max(int(MOST_VALUES // size), 1)
    for at in range(0, starts, group):
        actions = None if plans is None else plans[:, at : at + group].repeat_interleave(count, 1)
        features = model.imagine_sequence(_rows(states, slice(at * count, (at + group) * count)), steps, actions)[0]
        features = features.transpose(0, 1).flatten(0, 1)
        drawn = inference.decode(model, features, like.observations, np.zeros(len(features), int))
        leaves, structure = optree.tree_flatten(drawn)
        by_start = (x.reshape(-1, count, steps + 1, *x.shape[1:]) for x in list[Any](leaves))
        yield from map(structure.unflatten, zip(*by_start, strict=True))


def futures_at(
    model: Model, places: Sequence[Place], steps: int, count: int, history: int = HISTORY, by_agent: bool = False
) -> Iterator[Any]:
    """The `futures` from each place, under the recorded actions or `by_agent`."""
    recorded = (inference.recorded_vectors(model, episode.part(start, start + steps)) for episode, start in places)
    plans = None if by_agent else torch.cat([plans_from(actions, [0], steps) for actions in recorded], 1)
    return futures(model, states_at(model, places, count, history), count, steps, plans, places[0][0])


def spread_over(held_out: HeldOut, count: int) -> list[Place]:
    """Up to `count` of its steps, in order. They are random, as even ones could keep time with a cycle in the data."""
    firsts = np.array([held_out.past or min(CONTEXT, len(episode) // 4) for episode in held_out.watched])
    ends = np.cumsum(sizes := list(map(len, held_out.watched)) - firsts)
    chosen = np.sort(np.random.default_rng(0).choice(ends[-1], min(count, ends[-1]), replace=False))
    numbers = np.searchsorted(ends, chosen, "right")
    steps = chosen - (ends - sizes - firsts)[numbers]
    return [(held_out.watched[number], int(step)) for number, step in zip(numbers, steps, strict=True)]


def flat(model: Model, observations: Any) -> Keys:
    """(..., values) for each key: a vector in its own units, a class as one-hot, an image in levels up to 255."""
    packed, shapes = model.observations.pack(observations), model.observations.shapes
    return {name: x.flatten(-len(shapes[name])).numpy(force=True) for name, x in packed.items()}


def means(futures: Keys) -> Keys:
    return {name: values.mean(0) for name, values in futures.items()}


def width(model: Model) -> int:
    """The number of values in a flat observation."""
    return sum(map(math.prod, model.observations.shapes.values()))


def frames(model: Model, observations: Any) -> list[np.ndarray]:
    """Each image key as uint8 (time, height, width, channels)."""
    return [key.pack(pick(observations, key.path)).numpy(force=True) for key in model.observations.images]


def branch_points(steps: int, count: int) -> list[int]:
    return np.unique(np.linspace(min(CONTEXT, steps // 4), steps - 1, count).astype(int)).tolist()


def plans_from(actions: Any, starts: Sequence[int], steps: int) -> Any:
    """The (steps, starts, width) actions that follow each start. Past the end, the last is held."""
    return actions[np.minimum(np.arange(steps)[:, None] + starts, len(actions) - 1)]


def squared_errors(real: Keys, starts: Sequence[int], guesses: Sequence[Keys], steps: int) -> tuple[Keys, np.ndarray]:
    """By steps ahead, from 0: each key's sum over the starts of its mean squared error, and how many starts count.

    A guess of one step is held. Each counts for as long as the episode lasts.
    """
    sums, counts = {name: np.zeros(steps + 1) for name in real}, np.zeros(steps + 1)
    for start, guess in zip(starts, guesses, strict=True):
        for name, values in real.items():
            truth = values[start : start + steps + 1].astype(float)
            sums[name][: len(truth)] += np.square(guess[name][: len(truth)] - truth).mean(1)
        counts[: len(truth)] += 1
    return sums, counts


def variance(parts: Sequence[np.ndarray]) -> float:
    """Of some (time, values) arrays taken together, averaged over the values. It is exactly 0 if none changes."""
    total = sum(map(len, parts))
    mean = sum(part.sum(0, dtype=float) for part in parts) / total
    moves = any((part != parts[0][0]).any() for part in parts)
    return float(moves * sum(np.square(part - mean).mean(1).sum() for part in parts) / total)


def relative(sums: Keys, variances: Mapping[str, float]) -> np.ndarray:
    """Each key's over its variance, averaged over the keys that have one."""
    shares = [sums[name] / variance for name, variance in variances.items() if variance]
    return np.mean(shares, 0) if shares else next(iter(sums.values())) * np.nan


def held(real: Keys, starts: Sequence[int]) -> list[Keys]:
    return [{name: values[start : start + 1] for name, values in real.items()} for start in starts]

"""Episodes from several tables, made to agree on their columns, their time step and the kind of their action."""

import dataclasses
from typing import Any

import numpy as np

from workbench.data.episode import Episode, check_time_steps
from workbench.data.readers.rows import Found
from workbench.data.readers.table import plain

MOST_CHOICES = 32  # integers that one column of actions may span, to count as discrete


def pooled(found: list[Found]) -> list[Episode]:
    episodes = [_like(one, found[0]) for one in found]
    check_time_steps(episodes, [f"episode {number} (in {one.source})" for number, one in enumerate(found)])
    if all(one.may_be_choice for one in found) and _are_choices([episode.actions for episode in episodes]):
        return [dataclasses.replace(x, actions=x.actions[:, 0].astype(np.int64)) for x in episodes]
    return episodes


def _like(one: Found, first: Found) -> Episode:
    """With the order and the spelling of the first episode's columns."""
    if one.source == first.source:
        return one.episode
    changes: dict[str, Any] = {"columns": dict(one.episode.columns)}
    for field in "observations", "actions":
        ours, theirs = _names(one.episode, field), _names(first.episode, field)
        if not ours or not theirs:
            continue
        if sorted(map(plain, ours)) != sorted(map(plain, theirs)):
            raise ValueError(
                f"{one.source} has the {field} {ours}, but {first.source} has {theirs}. Name the columns that they "
                f"share with {field}=, or rename the others."
            )
        spelt = [name if name in ours else next(x for x in ours if plain(x) == plain(name)) for name in theirs]
        if isinstance(values := getattr(one.episode, field), dict):
            changes[field] = {name: values[own] for name, own in zip(theirs, spelt, strict=True)}
        else:
            changes[field] = values[:, list(map(ours.index, spelt))] if ours[1:] else values
            changes["columns"][field] = theirs
    return dataclasses.replace(one.episode, **changes)


def _names(episode: Episode, field: str) -> list[str]:
    return list(values) if isinstance(values := getattr(episode, field), dict) else episode.columns.get(field, [])


def _are_choices(actions: list[np.ndarray]) -> bool:
    """Whether they are a few integers with few holes between them, as 0, 2, 3 are and 20, 30, 40 are not."""
    if not all(x.shape[1:] == (1,) for x in actions):
        return False
    seen = np.unique(np.concatenate(actions))
    return bool((seen == seen.round()).all() and np.ptp(seen) < min(MOST_CHOICES, 3 * len(seen)))

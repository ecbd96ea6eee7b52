"""The rows of a table to episodes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.data.episode import Episode
from workbench.data.readers.budget import Budget
from workbench.data.readers.columns import Layout, find_columns, listed
from workbench.data.readers.table import Table, is_empty
from workbench.data.readers.times import CLOCK, check_gaps, holds_times, read_times


class Found(NamedTuple):
    source: str
    episode: Episode
    may_be_choice: bool = False  # whether its action is one column whose type is not float


def episodes_of(table: Table, layout: Layout, budget: Budget, video: Any = None) -> Iterator[Found]:
    """`video` is the frames that go with the rows, or a dict of such by key."""
    cameras = {} if video is None else video if isinstance(video, dict) else {"image": video}
    if table.frame.empty and not any(map(len, cameras.values())):
        raise ValueError(f"{table.source} has no rows or frames. Remove it, or record it again.")
    names = find_columns(table, layout, video is not None)
    if len(table.frame):
        table.end_with([name for use in names.values() for name in use])
    count = max([len(table.frame), *map(len, cameras.values())])
    keys = listed(layout.observations) or names["observations"]
    observed = {key: _observed(table, table.find(key), budget) for key in keys} | cameras
    bare = len(observed) == 1 and not isinstance(layout.observations, list) and not isinstance(video, dict)
    actions = {name: table.values(name) for name in names["actions"]}
    rewards = table.numbers(names["rewards"][0]).ravel() if names["rewards"] else None
    marks = {use: _marks(table, names[use], count) for use in ("terminated", "done", "truncated", "success")}
    ends = marks["terminated"] | marks["done"] | marks["truncated"]
    clock, stamps = _clock(table, names["time"], layout.dayfirst, required=not names["counter"])
    counter, ticks = _clock(table, names["counter"], layout.dayfirst) if names["counter"] else (clock, stamps)
    columns = _column_names(actions, observed if bare and video is None else {})
    may_be_choice = len(actions) == 1 and table.holds_integers(names["actions"][0])

    for places in _groups(table, names["episode"], ends, None if cameras else ticks, has_times=ticks is not None):
        if ticks is not None:
            check_gaps(table, counter, ticks, places[places < len(ticks)])
        acted, seen = places[:-1], places
        if layout.same_row:  # a table that is a row short begins at the second frame
            acted = places[1:] - (count - len(table.frame))
        elif rewards is not None and _last_reward_counts(rewards, actions, places, marks, ends):
            acted, seen = places, np.append(places, places[-1])
        if not len(acted):
            continue
        observations = {key: table.filled(key, values, seen) for key, values in observed.items()}
        episode = Episode(
            next(iter(observations.values())) if bare else observations,
            _joined({name: table.filled(name, values, acted) for name, values in actions.items()}),
            None if rewards is None else table.filled(names["rewards"][0], rewards, acted),
            marks["terminated"][places[-2:]].any() or (marks["success"] & ends)[places[-2:]].any(),
            times=_observation_times(ticks if stamps is None else stamps, places, len(seen)),
            columns=columns,
        )
        yield Found(table.source, episode, may_be_choice)


def _observed(table: Table, name: str, budget: Budget) -> np.ndarray:
    values = budget.shrunk(table.values(name))
    is_quantity = values.ndim == 1 and values.dtype.kind != "U" and not table.frame.attrs.get("keeps_dtypes")
    return values.astype(float) if is_quantity else values


def _joined(columns: dict[str, np.ndarray]) -> Any:
    """Columns of numbers as one vector. With text among them, each column is a key."""
    if any(values.dtype.kind == "U" for values in columns.values()):
        keys = {name: x if x.dtype.kind == "U" else x.astype(float) for name, x in columns.items()}
        return keys if len(keys) > 1 else keys.popitem()[1]
    return np.concatenate([x.reshape(len(x), -1) for x in columns.values()], 1, dtype=float) if columns else None


def _column_names(actions: dict[str, np.ndarray], bare: dict[str, np.ndarray]) -> dict[str, list[str]]:
    """A name for each value of the actions and of a `bare` observation, unless that is a dict or one array."""
    names = {}
    for field, columns in ("actions", actions), ("observations", bare):
        arrays = list(columns.values())
        if (len(arrays) == 1 and arrays[0].ndim == 1) or (arrays[1:] and all(x.dtype.kind != "U" for x in arrays)):
            names[field] = [k + f"[{at}]" * (x.ndim > 1) for k, x in columns.items() for at in range(x[0].size)]
    return names


def _marks(table: Table, names: list[str], count: int) -> np.ndarray:
    """The rows that any of these columns marks."""
    marks = np.zeros(count, bool)
    for name in names:
        values = np.nan_to_num(table.numbers(name)).ravel()[:count]
        marks[: len(values)] |= values != 0
    return marks


def _clock(table: Table, names: list[str], dayfirst: bool | None, required: bool = True) -> tuple[str, Any]:
    """The name and the values of the first of these columns. A date beside a time of day is joined with it."""
    timed = [name for name in names if holds_times(table, name)]
    of_day = [name for name in timed if table.frame[name].head(10).astype("string").str.strip().str.match(CLOCK).any()]
    dates = [name for name in timed if name not in of_day]
    chosen = [dates[0], of_day[0]] if dates and of_day else names[:1]
    try:
        return (chosen[0], read_times(table, chosen, dayfirst)) if chosen else ("", None)
    except ValueError:
        if required:
            raise
        return "", None


def _observation_times(times: Any, places: np.ndarray, length: int) -> np.ndarray | None:
    """The times at these places. A last observation that has no row comes one step later."""
    if times is None or len(known := times[places[places < len(times)]]) < 2 or is_empty(known).any():
        return None
    return np.append(known, known[-1] + (known[-1] - known[-2]))[:length]


def _last_reward_counts(
    rewards: np.ndarray, actions: dict[str, Any], places: np.ndarray, marks: dict[str, Any], ends: np.ndarray
) -> bool:
    """Nothing shows what an episode's last row led to, but it may hold the ending, or the only reward."""
    before, last = places[:-1], places[-1]
    if last >= len(rewards) or not np.isfinite(rewards[last]) or ends[before].any():
        return False  # the row only holds the last observation
    has_action = all(last < len(values) and not is_empty(values[[last]])[0] for values in actions.values())
    if not has_action and rewards[last] in (0, *rewards[before[-1:]]):
        return False  # it is padding
    is_over = marks["done"][last] and not marks["truncated"][last]
    return bool(marks["terminated"][last] or (rewards[last] and (is_over or not rewards[before].any())))


def _groups(table: Table, names: list[str], ends: np.ndarray, times: Any, has_times: bool) -> list[np.ndarray]:
    """The places of each episode's rows, in the order of `times` if those are given."""
    order = np.arange(len(ends))
    if times is not None and (len(times) < len(ends) or is_empty(times).any()):
        times = None
    if times is not None and (pd.Index(times).is_unique or _runs_backwards(times)):
        order = np.argsort(times, kind="stable") if pd.Index(times).is_unique else order[::-1]
    if not names:
        return _cut_at_endings(order, ends[order])
    column = table.frame[names[0]]
    numbers = pd.factorize(column if column.dtype.kind in "buif" else table.text(names[0]))[0]
    if (numbers < 0).any():
        raise table.refuse(numbers.argmin(), f"{names[0]!r} is empty. Give every row its episode.")
    if not has_times:
        _check_returns(table, names[0], numbers)
    numbers = np.pad(numbers, (0, len(ends) - len(numbers)), mode="edge")
    order = np.argsort(numbers, kind="stable") if times is None else np.lexsort((times, numbers))
    groups = np.split(order, np.bincount(numbers).cumsum()[:-1])
    for places in groups:
        if len(early := places[:-2][ends[places[:-2]]]):
            problem = f"its episode ends here, and yet goes on. Give what follows another {names[0]!r}."
            raise table.refuse(early[0], problem)
    return groups


def _runs_backwards(times: np.ndarray) -> bool:
    steps = np.diff(times.astype(float))
    return bool((steps < 0).sum() > 2 * (steps > 0).sum())


def _cut_at_endings(places: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
    """Where every ending is marked twice, the second row holds the last observation. So does a single last row."""
    cuts = np.flatnonzero(ends) + 1
    if len(cuts) % 2 == 0 and (cuts[1::2] - cuts[::2] == 1).all() and (cuts[2::2] - cuts[1:-1:2] > 1).all():
        cuts = cuts[1::2]
    return np.split(places, cuts[cuts < len(places) - 1])


def _check_returns(table: Table, name: str, numbers: np.ndarray) -> None:
    """Episodes may take turns row by row. One that comes back after a block of its rows may be of a later session."""
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
    blocks = pd.DataFrame({"episode": numbers[firsts], "long": np.diff(firsts, append=len(numbers)) > 1})
    if (returns := blocks.groupby("episode").long.shift(fill_value=False)).any():
        raise table.refuse(
            place := firsts[returns.argmax()],
            f"the {name!r} {table.text(name)[place]} comes back after other episodes, as if two sessions were joined. "
            "Give each episode its own label, or name a column that orders its rows with time=.",
        )

"""Named columns to episodes. Every error names its file and row."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import pandas as pd

from workbench.checks import check_names
from workbench.data.episode import Episode

USUAL = {  # the columns that have a use unless the call names another, in lower case
    "episode": ("episode", "episode_index", "episode_id"),
    "rewards": ("reward", "rewards", "next.reward"),
    "terminated": ("terminated", "terminations", "terminal", "terminals", "is_terminal"),
    "truncated": ("truncated", "truncations", "timeouts", "done", "dones", "next.done", "is_last"),
    "time": ("frame_index", "step", "frame", "time", "timestamp"),
}
UNOBSERVED = ("next_", "next.", "unnamed:", "is_first")  # how the names of other columns that are no observation begin
JITTER = 0.5  # of the usual time step, past which there is a gap


class Layout(NamedTuple):
    """Which columns a call names. None is the usual one, and False is none."""

    observations: Any = None
    actions: Any = None
    episode: Any = None
    rewards: Any = None
    terminated: Any = None
    time: Any = None
    same_row: bool = False

    @property
    def named(self) -> list[str]:
        return [name for given in self[:-1] if given for name in ([given] if isinstance(given, str) else given)]


@dataclasses.dataclass
class Room:
    """The bytes that may still be read, and the (width, height) of a frame."""

    left: float
    size: tuple[int, int]

    def check(self, path: Path, count: float) -> None:
        if count > self.left:
            raise MemoryError(
                f"{path} would take {count / 2**30:.3g} GiB, and {self.left / 2**30:.3g} GiB are left of the limit. "
                "Read fewer files, lower the size of the frames, or raise limit_gib."
            )

    def take(self, path: Path, count: float) -> None:
        self.check(path, count)
        self.left -= count

    @property
    def frame_bytes(self) -> int:
        return 3 * self.size[0] * self.size[1]

    def resized(self, frame: np.ndarray) -> np.ndarray:
        return cv2.resize(frame, self.size, interpolation=cv2.INTER_AREA).reshape(*self.size[::-1], -1)


def plain(name: Any) -> str:
    return str(name).strip().casefold()


class Table:
    """`columns` are arrays with time first, and `rows` the number by which a user knows each row."""

    def __init__(self, path: Path, columns: Mapping[str, Any], rows: Any = None, separator: str = ";") -> None:
        self.path, self.columns, self.separator = path, dict(columns), separator
        self.rows = np.arange(max(map(len, columns.values()), default=0)) if rows is None else rows

    def find(self, name: str) -> str:
        found = [name] if name in self.columns else [x for x in self.columns if plain(x) == plain(name)]
        try:
            check_names("column", [] if found else [name], self.columns)
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None
        if found[1:] or f"{found[0]}.1" in self.columns:  # as pandas renames the second
            raise ValueError(f"{self.path} has two columns named {name!r}. Rename one.")
        return found[0]

    def refuse(self, place: Any, problem: str) -> ValueError:
        return ValueError(f"{self.path}, row {self.rows[min(place, len(self.rows) - 1)]}: {problem}")

    def numbers(self, name: str) -> np.ndarray:
        """An empty cell is NaN."""
        if (values := self.columns[name]).dtype.kind in "buif":
            dotted = values % 1 > 0 if values.dtype.kind == "f" and self._has_decimal_commas() else np.array([])
            if dotted.any() and abs(values[dotted]).min() > 1:
                raise self._unclear_mark(dotted.argmax(), name, "point")
            return values
        if len(values) and isinstance(values[0], np.ndarray):  # a list in each row
            if (uneven := np.array([np.shape(row) != values[0].shape for row in values])).any():
                raise self.refuse(uneven.argmax(), f"{name!r} does not have the {len(values[0])} values of the first.")
            return np.array([row.tolist() for row in values]) if values[0].dtype == object else np.stack(values)
        text = pd.Series(values).astype("string").str.strip().replace("", None)
        if len(commas := text[text.str.contains(",", regex=False, na=False)]):
            could_be_thousands = self.separator != ";" and commas.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all()
            if could_be_thousands or text.str.contains(".", regex=False).any():
                raise self._unclear_mark(commas.index[0], name, "comma")
            text = text.str.replace(",", ".", regex=False)
        text = text.str.lower().str.replace("−", "-").replace({"true": "1", "false": "0"})
        try:
            return text.astype("Float64").to_numpy(float, na_value=np.nan)
        except ValueError:
            place = (pd.to_numeric(text, errors="coerce").isna() & text.notna()).to_numpy().argmax()
            raise self.refuse(place, f"{name!r} is {values[place]!r}, not a number. Mend or remove it.") from None

    def _has_decimal_commas(self) -> bool:
        texts = (pd.Series(x[:1000]) for x in self.columns.values() if self.separator == ";" and x.dtype == object)
        return any(text.astype("string").str.fullmatch(r"\s*[-−]?\d+,\d+\s*").any() for text in texts)

    def _unclear_mark(self, place: Any, name: str, mark: str) -> ValueError:
        fix = "Save the table with one decimal mark and no mark for thousands."
        return self.refuse(place, f"in the column {name!r}, a {mark} may mark decimals or thousands. {fix}")

    def whole(self, name: str, values: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The `values` at these `places`, none of which may be missing."""
        if len(places) and places[-1] >= len(values):
            raise self.refuse(len(values), f"{name!r} ends here, before the other columns do. Give them one length.")
        picked = values[places[0] : places[-1] + 1] if np.ptp(places) + 1 == len(places) else values[places]
        if picked.dtype.kind == "f" and not (finite := np.isfinite(picked).reshape(len(picked), -1).all(1)).all():
            raise self.refuse(
                places[finite.argmin()], f"{name!r} is empty, NaN or inf. Fill it in, or end the episode."
            )
        return picked


def episodes_of(table: Table, layout: Layout, room: Room, video: Any = None) -> list[Episode]:
    """`video` is the frames that go with the rows, or a dict of such by key."""
    names = _columns(table, layout, video is not None)
    observed = {key: _observed(table, column, room) for key, column in names["observations"].items()}
    observed |= {} if video is None else video if isinstance(video, dict) else {"image": video}
    if not observed:
        raise ValueError(f"{table.path} has no column to observe. Name some with observations=.")
    bare = len(observed) == 1 and not isinstance(layout.observations, list) and not isinstance(video, dict)
    if not (count := max(map(len, observed.values()))):
        raise ValueError(f"{table.path} has no rows or frames. Remove it, or record it again.")
    first = count - len(table.rows) if layout.same_row and table.columns else 0  # the row that has the second frame
    if len(table.rows) < count:
        table.rows = np.append(table.rows, table.rows[-1:].sum() + np.arange(1, 1 + count - len(table.rows)))
    steps = {name: table.numbers(name) for name in [*names["actions"], *filter(None, [names["rewards"]])]}
    ends, cuts = (_marked(table, names[kind], count) for kind in ("terminated", "truncated"))
    times = _times(table, names["time"])

    episodes = []
    for places in _groups(table, names["episode"], ends | cuts, count):
        _check_gaps(table, names["time"], times, places)
        acted, ended = places[1:] - first if layout.same_row else places[:-1], bool(ends[places[-2:]].any())
        if names["rewards"] and not layout.same_row and _last_reward_matters(steps[names["rewards"]], places, ends):
            acted, places = places, np.append(places, places[-1])
        if len(places) < 2:
            continue
        seen = {key: table.whole(key, values, places[: len(acted) + 1]) for key, values in observed.items()}
        taken = [table.whole(name, steps[name], acted).reshape(len(acted), -1) for name in names["actions"]]
        paid = names["rewards"] and table.whole(names["rewards"], steps[names["rewards"]], acted)
        actions = np.concatenate(taken, 1, dtype=float) if taken else None
        rewards = paid.reshape(len(acted)) if names["rewards"] else None
        episodes.append(Episode(next(iter(seen.values())) if bare else seen, actions, rewards, ended))
    return episodes


def _last_reward_matters(rewards: np.ndarray, places: np.ndarray, ends: np.ndarray) -> bool:
    """Nothing shows what an episode's last row led to, but it may hold the ending, or the only prize."""
    if places[-1] >= len(rewards) or not np.isfinite(last := rewards[places[-1]]).all():
        return False
    return bool(ends[places[-1]] or (last.any() and not rewards[places[:-1]].any()))


def _columns(table: Table, layout: Layout, has_video: bool) -> dict[str, Any]:
    """The table's own name for each column that has a use."""

    def listed(given: Any) -> dict[str, str]:
        return {name: table.find(name) for name in ([given] if isinstance(given, str) else given or ())}

    observations, found = listed(layout.observations), dict[str, Any]()
    named = set(listed(layout.named).values()) if table.columns else set()
    free = {plain(name): name for name in table.columns if name not in named}
    for kind, usual in USUAL.items():
        given, present = getattr(layout, kind, None), [free.pop(name) for name in usual if name in free]
        found[kind] = table.find(given) if given else present[0] if present and given is None else None
    actions = [free.pop(name) for name in list(free) if name.startswith("action") and name != "action_mask"]
    if layout.observations is None and not has_video:
        observations = {name: table.find(column) for name, column in free.items() if not name.startswith(UNOBSERVED)}
    actions = actions if layout.actions is None else list(listed(layout.actions).values())
    if has_video and table.columns and not (actions or observations or found["rewards"] or layout.actions == []):
        raise ValueError(f"{table.path} has the columns {', '.join(table.columns)}. Say which are actions=.")
    return found | {"observations": observations, "actions": actions}


def _observed(table: Table, name: str, room: Room) -> np.ndarray:
    values = table.numbers(name)
    if values.dtype == np.uint8 and values.ndim in (3, 4) and min(values.shape[1:3]) > max(room.size):
        return np.stack([room.resized(frame) for frame in values])
    return values.astype(float) if values.ndim == 1 and table.path.suffix.lower() != ".npz" else values


def _marked(table: Table, name: str | None, count: int) -> np.ndarray:
    marks = np.nan_to_num(table.numbers(name)).ravel()[:count] != 0 if name else np.zeros(0, bool)
    return np.pad(marks, (0, count - len(marks)))


def _times(table: Table, name: str | None) -> Any:
    try:
        return name and table.numbers(name).ravel().astype(float)
    except ValueError:
        if ":" not in str(table.columns[str(name)][0]) and str(table.columns[str(name)][0]).count("-") < 2:
            raise  # they are numbers, and no dates
        stamps = pd.to_datetime(pd.Series(table.columns[str(name)]), errors="coerce", format="mixed", utc=True)
        return (stamps - stamps.min()).dt.total_seconds().to_numpy()


def _groups(table: Table, name: str | None, ends: np.ndarray, count: int) -> list[np.ndarray]:
    """The places of each episode's rows. Those of several episodes may be mixed."""
    if name is None:
        cuts = np.flatnonzero(ends[: count - 1]) + 1
        return np.split(np.arange(count), cuts[cuts < count - 1])  # a single last row is the last observation
    labels = pd.Series(table.columns[name].ravel())
    numbers = pd.factorize(labels if labels.dtype.kind in "buif" else labels.astype("string").str.strip())[0]
    if (numbers < 0).any():
        raise table.refuse(numbers.argmin(), f"{name!r} is empty. Give every row its episode.")
    numbers = np.pad(numbers, (0, count - len(numbers)), mode="edge")
    groups = np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1])
    for early in (places[:-2][ends[places[:-2]]] for places in groups):
        if len(early):
            raise table.refuse(early[0], f"its episode ends here, and yet goes on. Give what follows another {name!r}.")
    return groups


def _check_gaps(table: Table, name: str | None, times: Any, places: np.ndarray) -> None:
    if name is None or len(places := places[places < len(times)]) < 2:
        return
    steps = np.diff(table.whole(name, times, places))
    usual = np.sort(steps)[(len(steps) - 1) // 2]
    if not (even := (steps > 0) & (np.abs(steps - usual) <= JITTER * usual)).all():
        at = even.argmin()
        raise table.refuse(
            places[at + 1],
            f"there is a gap: {name!r} moves by {steps[at]:g}, and usually by {usual:g}. Name the column that "
            "tells episodes apart with episode=, begin a new episode there, or pass time=False to read on regardless.",
        )

"""What each column of a table is for."""

from typing import Any, NamedTuple

from workbench.data.readers.table import Table, plain, without_unit
from workbench.data.readers.times import holds_times

USUAL = {  # the columns that have a use unless the call names another, in lower case and without a unit
    "episode": ("episode", "episode_index", "episode_id"),
    "rewards": ("reward", "rewards", "next.reward"),
    "terminated": ("terminated", "terminations", "terminal", "terminals", "is_terminal"),
    "done": ("done", "dones", "next.done"),
    "truncated": ("truncated", "truncations", "timeouts", "is_last"),
    "success": ("next.success",),
    "counter": ("frame_index", "step", "frame"),
    "time": ("time", "timestamp", "datetime", "date", "time_s", "time_ms"),
}
UNOBSERVED = ("next_", "next.", "unnamed:", "is_first")  # how the names of other columns that are no observation begin
REMARKS = ("note", "notes", "remark", "remarks", "comment", "comments")


class Layout(NamedTuple):
    """How a call says to read a table. For a column, None is the usual one, and False is none."""

    observations: Any = None
    actions: Any = None
    episode: Any = None
    rewards: Any = None
    terminated: Any = None
    time: Any = None
    same_row: bool = False
    decimal: str | None = None
    dayfirst: bool | None = None

    @property
    def named(self) -> list[str]:
        return [name for given in self[:6] for name in listed(given)]


def listed(given: Any) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def find_columns(table: Table, layout: Layout, has_video: bool) -> dict[str, list[str]]:
    """The table's names of the "observations", the "actions", and the columns of each use in `USUAL`."""
    named = set(map(table.find, layout.named))
    free = [name for name in table.frame.columns if name not in named and not plain(name).startswith("unnamed:")]
    found = {use: [x for word in words for x in free if without_unit(x) == word] for use, words in USUAL.items()}
    free = [name for name in free if not any(name in names for names in found.values())]
    dated = [name for name in free if holds_times(table, name)]
    found["time"] += dated
    found["actions"] = [name for name in free if plain(name).startswith("action") and plain(name) != "action_mask"]
    others = [name for name in free if name not in dated + found["actions"] and not plain(name).startswith(UNOBSERVED)]
    if "action" in map(plain, found["actions"]):  # then "action.x" is another encoding of it
        found["actions"] = [name for name in found["actions"] if not plain(name).startswith("action.")]
    observable = [] if has_video or layout.observations is not None else map(table.find, others)
    found["observations"] = [name for name in observable if not _is_remark(table, name)]
    for use in Layout._fields[:6]:
        if (given := getattr(layout, use)) is not None:
            found[use] = listed(given)
    if layout.time is not None:
        found["counter"] = []
    found = {use: list(map(table.find, names)) for use, names in found.items()}

    if len({without_unit(name) for name in found["rewards"]}) < len(found["rewards"]):
        raise ValueError(f"{table.source} has the columns {', '.join(found['rewards'])}. Choose one with rewards=.")
    if not has_video and not found["observations"]:
        raise ValueError(f"{table.source} has no column to observe. Name some with observations=.")
    if len(table.frame) and not (found["actions"] or found["observations"] or found["rewards"] or layout.actions == []):
        raise ValueError(f"{table.source} has the columns {', '.join(table.frame.columns)}. Say which are actions=.")
    return found


def _is_remark(table: Table, name: str) -> bool:
    if table.frame[name].isna().all():
        return True
    return table.holds_remarks(name) or (plain(name) in REMARKS and table.holds_text(name))

"""Files of recordings to episodes (docs/recorded.md). Nothing is downloaded, and nothing is unpickled."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from workbench.checks import Count, Positive, checked
from workbench.data import minari_data
from workbench.data.episode import Episode
from workbench.data.readers import frames, lerobot, tables
from workbench.data.readers.columns import Layout, Room, Table, episodes_of

MOST_CHOICES = 32  # whole numbers that one column of actions may span, to count as discrete
MOST_DEPTH = 8  # of folders in folders


@checked
def read_episodes(
    path: str | os.PathLike,
    observations: str | list[str] | None = None,
    actions: str | list[str] | None = None,
    episode: str | None = None,
    *,
    rewards: str | Literal[False] | None = None,
    terminated: str | None = None,
    time: str | Literal[False] | None = None,
    action_leads_to: Literal["next row", "same row"] = "next row",
    size: Count | tuple[Count, Count] = 64,
    limit_gib: Positive = 4,
) -> list[Episode]:
    """Read a table, an .npz, a video, a GIF, a folder of frames, a Minari or LeRobot dataset, or a folder of these.

    Args:
        path: The file or folder.
        observations: The columns that are observed, each as a key. By default, all that have no other use.
        actions: The columns of the action. By default, those whose names begin with "action".
        episode: The column that tells the episodes apart. By default "episode", or else a file is one episode.
        rewards: The column of rewards, by default "reward" if there is one.
        terminated: The column that marks a true ending, by default "terminated" if there is one.
        time: The column that is checked for gaps, by default "step" or "time" if there is one.
        action_leads_to: Whether a row's action and reward lead to the observation of the "next row" or the "same row".
        size: The side of the frames, or their (width, height).
        limit_gib: Data that would take more memory is refused.
    """
    if not (path := Path(path).expanduser()).exists():
        raise FileNotFoundError(f"There is no {path}. Give a file or a folder on this machine.")
    layout = Layout(observations, actions, episode, rewards, terminated, time, action_leads_to == "same row")
    room = Room(limit_gib * 2**30, (size, size) if isinstance(size, int) else size)
    if not (found := list(_read(path, layout, room, 0))):
        raise ValueError(f"{path} holds no table, video or folder of frames with at least two steps.")
    return _with_choices(found)


def _read(path: Path, layout: Layout, room: Room, depth: int) -> Iterator[Episode]:
    kind = path.suffix.lower()
    if path.is_dir():
        yield from _folder(path, layout, room, depth)
    elif kind in frames.VIDEOS:
        yield from _with_table(path, frames.read_video(path, room), _tables_beside(path), layout, room)
    elif kind in tables.READERS:
        yield from episodes_of(tables.READERS[kind](path, layout, room), layout, room)
    else:
        known = ", ".join([*tables.READERS, *frames.VIDEOS])
        raise ValueError(f"Cannot read {path.name}. Give a folder, or save it as one of: {known}.")


def _folder(path: Path, layout: Layout, room: Room, depth: int) -> Iterator[Episode]:
    inside = sorted((x for x in path.iterdir() if not x.name.startswith((".", "~$", "__"))), key=frames.natural_order)
    clips = [x for x in inside if x.is_dir() or x.suffix.lower() in frames.VIDEOS]
    if depth > MOST_DEPTH:
        raise ValueError(f"{path} is past the limit of {MOST_DEPTH} folders in folders. Give one that is further in.")
    if (path / "meta" / "info.json").is_file():
        yield from lerobot.episodes(path, layout, room)
    elif any((x / "metadata.json").is_file() and any(x.glob("*.hdf5")) for x in (path, path / "data")):
        yield from minari_data.read(path, room.take)
    elif pictures := [x for x in inside if x.suffix.lower() in frames.PICTURES]:
        if len(pictures) > 1 and not clips:
            own = [x for x in inside if x.suffix.lower() in tables.READERS]
            yield from _with_table(path, frames.read_pictures(pictures, room), own + _tables_beside(path), layout, room)
        else:
            raise ValueError(
                f"{path} holds {pictures[0].name}, but not frames alone. Put the frames of each episode, "
                f"at least two, in a folder of their own{'' if len(pictures) < 2 else f', away from {clips[0].name}'}."
            )
    else:
        taken = {table for clip in clips for table in _tables_beside(clip)}
        alone = [x for x in inside if x.is_file() and x.suffix.lower() in tables.READERS and x not in taken]
        for one in sorted(clips + alone, key=frames.natural_order):
            yield from _read(one, layout, room, depth + 1)


def _tables_beside(clip: Path) -> list[Path]:
    stem = clip.name if clip.is_dir() else clip.stem
    endings = (case(ending) for ending in tables.READERS for case in (str.lower, str.upper))
    found = [path for ending in endings if (path := clip.parent / f"{stem}{ending}").is_file()]
    return [path for number, path in enumerate(found) if not any(map(path.samefile, found[:number]))]


def _with_table(path: Path, video: np.ndarray, beside: list[Path], layout: Layout, room: Room) -> list[Episode]:
    if len(beside) > 1:
        raise ValueError(f"{path} has the tables {', '.join(x.name for x in beside)}. Keep one, or join them.")
    table = tables.READERS[beside[0].suffix.lower()](beside[0], layout, room) if beside else Table(path, {})
    if table.columns and len(table.rows) not in (len(video), len(video) - 1):
        raise ValueError(
            f"{table.path} has {len(table.rows):,} rows, the last of them row {table.rows[-1:].sum()}, and {path.name} "
            f"has {len(video):,} frames. Give one row for each frame; the last may be left out."
        )
    return episodes_of(table, layout, room, video)


def _with_choices(episodes: list[Episode]) -> list[Episode]:
    """One column of a few whole numbers is a discrete action, however a file spells them."""
    columns: list[Any] = [episode.actions for episode in episodes]
    if not all(isinstance(x, np.ndarray) and x.shape[1:] == (1,) and (x == x.round()).all() for x in columns):
        return episodes
    if max(x.max() for x in columns) - min(x.min() for x in columns) >= MOST_CHOICES:
        return episodes
    return [dataclasses.replace(x, actions=x.actions[:, 0].astype(np.int64)) for x in episodes]

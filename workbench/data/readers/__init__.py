"""Files of recordings to episodes (docs/recorded.md). Nothing is downloaded, and nothing is unpickled."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import optree
import pandas as pd
from pydantic import SkipValidation

from workbench.checks import Count, Positive, checked
from workbench.data import minari_data
from workbench.data.episode import Episode
from workbench.data.readers import formats, frames, lerobot
from workbench.data.readers.budget import Budget
from workbench.data.readers.columns import Layout
from workbench.data.readers.pooling import pooled
from workbench.data.readers.rows import Found, episodes_of
from workbench.data.readers.table import Table

MOST_DEPTH = 8  # of folders in folders


@checked
def read_episodes(
    path: SkipValidation[str | os.PathLike | pd.DataFrame],
    observations: str | list[str] | None = None,
    actions: str | list[str] | None = None,
    episode: str | None = None,
    *,
    rewards: str | Literal[False] | None = None,
    terminated: str | None = None,
    time: str | Literal[False] | None = None,
    action_leads_to: Literal["next row", "same row"] = "next row",
    decimal: Literal[".", ","] | None = None,
    dayfirst: bool | None = None,
    size: Count | tuple[Count, Count] = 64,
    limit_gib: Positive = 4,
) -> list[Episode]:
    """Read a DataFrame, a table, a video, a folder of frames, a Minari or LeRobot dataset, or a folder of these.

    Args:
        path: The file, the folder or the DataFrame.
        observations: The columns that are observed, each as a key. By default, all that have no other use.
        actions: The columns of the action. By default, those whose names begin with "action".
        episode: The column that tells the episodes apart. By default "episode", or else a file is one episode.
        rewards: The column of rewards, by default "reward" if there is one.
        terminated: The column that marks a true ending, by default "terminated" if there is one.
        time: The column that orders the rows and gives the step. By default "step", "time" or one of dates.
        action_leads_to: Whether a row's action and reward lead to the observation of the "next row" or the "same row".
        decimal: The decimal mark, where a number such as 1,234 leaves that open.
        dayfirst: Whether 3/9/2024 is in September, where the other dates leave that open.
        size: The side of the frames, or their (width, height).
        limit_gib: Data that would take more memory is refused.
    """
    same_row = action_leads_to == "same row"
    layout = Layout(observations, actions, episode, rewards, terminated, time, same_row, decimal, dayfirst)
    budget = Budget(limit_gib * 2**30, (size, size) if isinstance(size, int) else size)
    if isinstance(path, pd.DataFrame):
        table = Table(source := "The DataFrame", formats.numbered(path), decimal)
        found = list(episodes_of(table, layout, budget))
    elif not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file, a folder or a pandas DataFrame, not a {type(path).__name__}.")
    elif Path(source := os.path.expanduser(path)).exists():
        found = list(_read(Path(source), layout, budget, 0))
    else:
        raise FileNotFoundError(f"There is no {source}. Give a file or a folder on this machine.")
    if not found:
        raise ValueError(f"{source} holds no episode of at least two rows or frames.")
    return pooled(found)


def _read(path: Path, layout: Layout, budget: Budget, depth: int) -> Iterator[Found]:
    if path.is_dir():
        yield from _folder(path, layout, budget, depth)
    elif path.suffix.lower() in frames.VIDEOS:
        yield from _with_table(path, frames.read_video(path, budget), _tables_beside(path), layout, budget)
    elif formats.ending(path) in formats.READERS:
        yield from episodes_of(formats.read_table(path, layout, budget), layout, budget)
    else:
        known = ", ".join([*formats.READERS, *frames.VIDEOS])
        raise ValueError(f"Cannot read {path.name}. Give a folder, or one of: {known}. {formats.ANY_OTHER}")


def _folder(path: Path, layout: Layout, budget: Budget, depth: int) -> Iterator[Found]:
    inside = sorted((x for x in path.iterdir() if not x.name.startswith((".", "~$", "__"))), key=frames.natural_order)
    clips = [x for x in inside if x.is_dir() or x.suffix.lower() in frames.VIDEOS]
    if depth > MOST_DEPTH:
        raise ValueError(f"{path} is past the limit of {MOST_DEPTH} folders in folders. Give one that is further in.")
    if (path / "meta" / "info.json").is_file():
        yield from lerobot.episodes(path, layout, budget)
    elif minari_data.is_folder(path):
        for episode in minari_data.read(path, budget.take):
            shrunk = optree.tree_map(budget.shrunk, episode.observations)
            yield Found(str(path), dataclasses.replace(episode, observations=shrunk))
    elif pictures := [x for x in inside if x.suffix.lower() in frames.PICTURES]:
        if len(pictures) > 1 and not clips:
            tables = [*filter(_is_table, inside), *_tables_beside(path)]
            yield from _with_table(path, frames.read_pictures(pictures, budget), tables, layout, budget)
        else:
            raise ValueError(
                f"{path} holds {pictures[0].name}, but not frames alone. Put the frames of each episode, "
                f"at least two, in a folder of their own{'' if len(pictures) < 2 else f', away from {clips[0].name}'}."
            )
    else:
        taken = {table for clip in clips for table in _tables_beside(clip)}
        alone = [x for x in inside if _is_table(x) and x not in taken]
        for one in sorted(clips + alone, key=frames.natural_order):
            yield from _read(one, layout, budget, depth + 1)


def _is_table(path: Path) -> bool:
    return formats.ending(path) in formats.READERS and path.is_file() and not formats.is_prose(path)


def _tables_beside(clip: Path) -> list[Path]:
    stem = clip.name if clip.is_dir() else clip.stem
    endings = (case(ending) for ending in (*formats.READERS, ".csv.gz") for case in (str.lower, str.upper))
    found = [path for ending in endings if _is_table(path := clip.parent / f"{stem}{ending}")]
    return [path for number, path in enumerate(found) if not any(map(path.samefile, found[:number]))]


def _with_table(path: Path, video: np.ndarray, beside: list[Path], layout: Layout, budget: Budget) -> Iterator[Found]:
    if len(beside) > 1:
        raise ValueError(f"{path} has the tables {', '.join(x.name for x in beside)}. Keep one, or join them.")
    table = formats.read_table(beside[0], layout, budget) if beside else Table(str(path), pd.DataFrame())
    if beside and len(table.frame) not in (len(video), len(video) - 1):
        raise ValueError(
            f"{table.source} has {len(table.frame):,} rows, and {path.name} has {len(video):,} frames. "
            "Give one row for each frame; the last may be left out."
        )
    return episodes_of(table, layout, budget, video)

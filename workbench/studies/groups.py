"""Finding run folders, and sorting them into groups by what differs. Only JSON is read, and no lock is taken."""

import dataclasses
import glob
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.models.base import Model
from workbench.models.registry import MODELS, sizes_of
from workbench.runs.folder import INDEX, LABELS, RunFolder
from workbench.runs.identity import every_setting
from workbench.settings import UNSAVED

MOST_FOLDERS = 50_000
MOST_IN_A_LABEL = 3
_IGNORED = (*UNSAVED, "seed", "log_every", "save_every", "step", "update")  # when runs are grouped


@dataclasses.dataclass
class Run:
    path: Path
    env: str
    index: dict[str, Any]
    metrics: pd.DataFrame
    config: dict[str, Any]  # what decides its group


def read_runs(sources: Any, notes: list[str]) -> list[Run]:
    """`sources` is a folder or a pattern, any collection of them, or a dict from your names to such."""
    runs: dict[tuple[str | None, Path], Run] = {}
    waiting = set()
    for name, source in sources.items() if isinstance(sources, Mapping) else [(None, sources)]:
        for path in _folders(source):
            folder = RunFolder(path)
            if folder.index:
                runs[name, folder.path] = _read(path, folder, name)
            else:
                waiting.add(folder.path)
    if not runs:
        raise FileNotFoundError(f"No run is saved in {sources!r} yet. Runs save every `save_every` seconds.")
    if waiting:
        notes.append(f"Left out, with nothing saved yet: {len(waiting)} of the runs.")
    return list(runs.values())


def last_saves(sources: Any) -> dict[Path, int]:
    """When each run in `sources` was last saved. This is far quicker than reading them."""
    paths = _folders(sources.values() if isinstance(sources, Mapping) else sources)
    return {path: (path / INDEX).stat().st_mtime_ns for path in paths if (path / INDEX).exists()}


def _folders(source: Any) -> Iterator[Path]:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        roots = [path] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path)))]
        if not any(root.is_dir() for root in roots):
            raise FileNotFoundError(f"There is no folder {path}. Give a run's folder, or one that holds runs.")
        for root in roots:
            for count, (parent, children, files) in enumerate(os.walk(root, followlinks=True)):
                if count > MOST_FOLDERS:
                    raise ValueError(f"{root} holds over {MOST_FOLDERS:,} folders. Name one nearer to the runs.")
                is_run = INDEX in files or LABELS in files
                children[:] = [] if is_run else sorted(name for name in children if not name.startswith("."))
                if is_run:
                    yield Path(parent)
    elif isinstance(source, Iterable) and not isinstance(source, pd.DataFrame):
        for one in source:
            yield from _folders(one)
    else:
        raise TypeError(f"Expected run folders or a sweep's result, not a {type(source).__name__}.")


def _read(path: Path, folder: RunFolder, name: str | None) -> Run:
    metrics, labels, index = pd.DataFrame(folder.metrics()), folder.labels(), folder.index
    spaces = zlib.crc32(json.dumps(index["spaces"], sort_keys=True).encode())
    env = labels.get("env") or index["env"]["name"] or f"a function (spaces {spaces:08x})"
    settings = every_setting(index["settings"])
    widths = sizes_of(MODELS.get(settings["model"], Model)).get(settings["size"], {})
    settings |= {key: None for key in widths if settings[key] == widths[key]}  # these follow from the size
    changes = [
        f"{key} was {change[key][0]} until step {change['step']}"
        for change in index["changes"]
        for key in change
        if key not in _IGNORED
    ]
    config = {
        "name": name,
        **{key if key == "pixels" else f"env.{key}": value for key, value in index["env"]["options"].items()},
        **{part: labels.get(part, text) for part, text in index["parts"].items()},
        **{key: value for key, value in settings.items() if key not in _IGNORED},
        "earlier": "; ".join(changes) or None,
    }
    config = {key: json.dumps(v, sort_keys=True) if isinstance(v, dict | list) else v for key, v in config.items()}
    return Run(path, env, index, metrics, config)


def differing(runs: list[Run]) -> list[str]:
    """The entries of `config` that differ between runs of one environment."""
    names = dict.fromkeys(name for run in sorted(runs, key=lambda run: -len(run.config)) for name in run.config)
    envs = len({run.env for run in runs})
    return [name for name in names if len({(run.env, run.config.get(name)) for run in runs}) > envs]


def grouped(runs: list[Run], notes: list[str]) -> dict[str, dict[str, list[Run]]]:
    """The runs by environment and by label, one for each seed."""
    names = shown = differing(runs)

    def count(keys: list[str]) -> int:
        return len({(run.env, *map(run.config.get, keys)) for run in runs})

    if len(names) > MOST_IN_A_LABEL:  # as between presets: name only enough to tell the groups apart
        shown = [name for at, name in enumerate(names) if count(names[: at + 1]) > count(names[:at])]
    more = f" (+{len(names) - len(shown)} more)" * (shown != names)

    def order(run: Run) -> list[tuple[int, Any]]:
        values = map(run.config.get, names)
        return [(0, 0) if v is None else (2, v) if isinstance(v, str) else (1, v) for v in values]

    groups: dict[str, dict[str, dict[int, Run]]] = {run.env: {} for run in runs}
    for run in sorted(runs, key=lambda run: (order(run), -run.index["counters"]["steps"])):
        words = [f"{name}={run.config.get(name)}" for name in shown if name != "name"]
        label = ", ".join([str(run.config["name"])] * (run.config["name"] is not None) + words) + more or "your runs"
        kept = groups[run.env].setdefault(label, {}).setdefault(run.index["settings"]["seed"], run)
        if kept is not run:
            notes.append(
                f"Left out {run.path}: it has the settings and seed of {kept.path}. "
                "If they differ in another way, name them: compare({'a': ..., 'b': ...})."
            )
    return {
        env: {label: [seeds[seed] for seed in sorted(seeds)] for label, seeds in labels.items()}
        for env, labels in groups.items()
    }

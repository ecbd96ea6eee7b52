"""Where the training panel keeps its runs, as `<folder>/<environment>/<model>-<number>`, and what a folder holds."""

import contextlib
import json
import os
import re
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.envs import make_env
from workbench.experiment import Experiment, Folder
from workbench.models.observations import Observations
from workbench.models.parts import PARTS
from workbench.runs.folder import INDEX, RunFolder
from workbench.settings import UNSAVED, WIDTHS

RUNS = "runs"
SCORED_GAMES = 10
_COPY = "copy"


def saved_runs(folder: Folder = RUNS) -> pd.DataFrame:
    """A row for each run in `folder`, at any depth, with the one that was saved last at the top.

    The columns are `folder`, `env`, `model`, `steps`, `updates`, `score` (the mean of the last ten games), `age` (the
    seconds since the last save) and `problem`, which says why a run cannot be read and is otherwise empty.
    """
    paths = [Path(parent) for parent, _, files in os.walk(Path(folder).expanduser()) if INDEX in files]
    columns = ["folder", "env", "model", "steps", "updates", "score", "age", "problem"]
    return pd.DataFrame(map(_row, paths), columns=columns).sort_values("age", ignore_index=True)


def _row(path: Path) -> dict[str, Any]:
    row: dict[str, Any] = {"folder": path, "env": "", "model": "", "problem": ""}
    try:
        row["age"] = max(0.0, time.time() - _saved_at(path))
        run = RunFolder(path)
        scores = [metrics["score"] for metrics in run.metrics() if "score" in metrics][-SCORED_GAMES:]
        index = run.index
        row["env"] = run.labels().get("env") or str(index["env"]["name"] or "a function")
        row["model"] = "your own" if "dynamics" in index["parts"] else str(index["settings"].get("model", "rssm"))
        row |= {name: int(index["counters"][name]) for name in ("steps", "updates")}
        row["score"] = pd.Series(scores, dtype=float).mean()
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:  # one run must not hide the others
        row["problem"] = str(error)
    return row


def last_trained(root: Folder) -> str | None:
    """The environment of the run that a training panel with a picker saved last in `root`."""
    folder = Path(root).expanduser()
    paths = [index.parent for pattern in (INDEX, f"*/*-[0-9]*/{INDEX}") for index in folder.glob(pattern)]
    for path in sorted(paths, key=_saved_at, reverse=True):
        with contextlib.suppress(OSError, ValueError):
            name = RunFolder(path).index["env"]["name"]
            if name and (path == folder or (path.parent.name == _plain(name) and not path.name.startswith(_COPY))):
                return str(name)
    return None


class PanelRuns:
    """The experiment of each environment and preset, made with `options`: in memory, else on disk, else a new one."""

    def __init__(self, root: Path | None, options: Mapping[str, Any]) -> None:
        self.root, self.options = root, dict(options)
        self._opened: dict[tuple[str, str], Experiment] = {}  # with the latest last

    def presets(self, env: str) -> list[str]:
        """Those to choose from, the best first. Networks that `options` describe are meant for DreamerV3."""
        if "preset" in self.options:
            return [self.options["preset"]]
        pixels = {"pixels": True} if self.options.get("pixels") else {}
        with make_env(env, **{**(self.options.get("env_options") or {}), **pixels}) as made:
            if not Observations(made.observation_space, self.options.get("key_kinds") or {}).images:
                return ["quick"]
        return ["quick", "grid"] if self.options.keys() & {"size", *WIDTHS, *PARTS} else ["grid", "quick"]

    def opened(self, env: str) -> dict[str, Experiment]:
        return {preset: exp for (name, preset), exp in self._opened.items() if name == env}

    def last_used(self, env: str, presets: list[str]) -> str:
        if opened := list(self.opened(env)):
            return opened[-1]
        return max(presets, key=lambda preset: _saved_at(self._latest(env, preset)))

    def open(self, env: str, preset: str, afresh: bool = False) -> Experiment:
        """With `afresh`, a new run in the next folder. Call this only while none of the experiments trains."""
        key = env, preset
        if (exp := self._opened.get(key)) is not None and (afresh or exp.is_behind):
            if exp.steps and not exp.is_behind:
                exp.save()  # in case its last save failed
            self._opened.pop(key).close()
        if (exp := self._opened.pop(key, None)) is None:
            path = next_folder(self.root, env, self._stem(preset)) if afresh and self.root else self._latest(*key)
            exp = Experiment(env, **{**self.options, "preset": preset, "folder": path})
        self._opened[key] = exp
        return exp

    def is_saved(self, env: str, preset: str) -> bool:
        return bool(_saved_at(self._latest(env, preset)))

    def _latest(self, env: str, preset: str) -> Path | None:
        """The run with the highest number, or `root` itself if that is this run, or else the first folder."""
        if self.root is None:
            return None
        if numbered := _numbered(self.root, env, self._stem(preset)):
            return numbered[max(numbered)]
        index = RunFolder(self.root).index
        if index and index["env"]["name"] == env:
            saved = "grid" if index["settings"].get("model") == "grid" else "quick"
            if preset == self.options.get("preset", saved):
                return self.root
        return next_folder(self.root, env, self._stem(preset))

    def _stem(self, preset: str) -> str:
        """Other options make another run, so a checksum of them is in the name."""
        given = {name: value for name, value in self.options.items() if name not in ("preset", *UNSAVED)}
        text = json.dumps(given, sort_keys=True, default=lambda x: getattr(x, "__name__", callable(x) or str(x)))
        return _plain(str(preset)) + (f"-{zlib.crc32(text.encode()):08x}" if given else "")


def next_folder(root: Path, env: str, stem: str = _COPY) -> Path:
    return root / _plain(env) / f"{stem}-{max(_numbered(root, env, stem), default=0) + 1}"


def short_path(path: Path) -> str:
    """As the notebook's user would type it."""
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()


def _numbered(root: Path, env: str, stem: str) -> dict[int, Path]:
    found = {path: path.name.removeprefix(f"{stem}-") for path in (root / _plain(env)).glob(f"{stem}-*")}
    return {int(number): path for path, number in found.items() if number.isdecimal()}


def _saved_at(path: Path | None) -> float:
    """0 where there is no run."""
    return (path / INDEX).stat().st_mtime if path is not None and (path / INDEX).exists() else 0.0


def _plain(name: str) -> str:
    """A name as one folder's, whatever it holds."""
    return re.sub(r"[^\w.-]+", "-", name)[:80].strip(".-") or "unnamed"

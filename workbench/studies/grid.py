"""From a sweep's arguments to its runs: checked, named, and matched with what the folder holds (docs/studies.md)."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from workbench.envs.source import EnvSource
from workbench.models.parts import PARTS
from workbench.models.registry import preset_for, resolve_settings, split_keywords
from workbench.runs import identity
from workbench.runs.folder import INDEX, LABELS, RunFolder
from workbench.settings import UNSAVED

MOST_RUNS = 10_000
_NAME_THEM = "as in env={'easy': ..., 'hard': ...} or grid={'encoder': {'small': ..., 'large': ...}}"


@dataclasses.dataclass
class Run:
    env: Any
    keywords: dict[str, Any]  # of `Experiment`
    labels: dict[str, str]  # the names of the environment and of the user's own parts
    cell: dict[str, Any]  # the grid's values, as a table shows them
    folder: Path

    def check_is_in(self, folder: RunFolder) -> None:
        """Refuse a folder that holds anything but this run."""
        folder.check_usable()
        if not (index := folder.index):
            return
        source, preset, keywords = _split(self.env, self.keywords)
        settings, (given, parts) = resolve_settings(preset, keywords), split_keywords(keywords)
        if set((index.get("call") or {}).get("given", ())) - given.keys():
            with contextlib.closing(source):  # What the preset gives such a setting may depend on the spaces.
                settings = identity.settings_for(source.open(1)[0], preset, keywords)
        env = {"name": source.name, "options": identity.options_to_resume(index, source.name, source.options)}
        ours = identity.describe_choices(env, identity.settings_to_resume(index, preset, keywords, settings), parts)
        identity.check_same(ours | {"labels": self.labels}, index | {"labels": folder.labels() or self.labels}, folder)


def _split(env: Any, keywords: dict[str, Any]) -> tuple[EnvSource, str, dict[str, Any]]:
    """The arguments of `Experiment` as its environment, its preset and the rest."""
    rest = dict(keywords)
    pixels, options = rest.pop("pixels", False), rest.pop("env_options", None) or {}
    if not isinstance(pixels, bool) or not isinstance(options, Mapping):
        raise TypeError("pixels must be True or False, and env_options a dict.")
    identity.saved_env({"options": options})  # refuses what cannot be saved
    source = EnvSource(env, {**options, **({"pixels": True} if pixels else {})})
    return source, preset_for(rest.pop("preset", "quick"), rest), rest


def plan(env: Any, grid: Mapping[str, Any], seeds: Iterable[int], root: Path, fixed: dict[str, Any]) -> list[Run]:
    """Every run, seed by seed, so that an unfinished sweep has tried every cell. Nothing is written."""
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        raise TypeError(f"seeds must be a list, such as [0, 1, 2], not {seeds!r}.")
    for name, fix in {"seed": "seeds=[...]", "env": "a list as the first argument"}.items():
        if name in grid or name in fixed:
            raise ValueError(f"A sweep takes no setting {name!r}. Use {fix}.")
    if clash := [name for name in grid if name in fixed or name in UNSAVED]:
        raise ValueError(f"{clash[0]} is shared by every run, so it cannot be in the grid too. Give it one value.")
    axes = {name: _values(name, values) for name, values in {"seed": seeds, "env": env, **grid}.items()}
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise ValueError(f"That is {count:,} runs or more, and a sweep takes up to {MOST_RUNS:,}. Split it.")
    for name, value in fixed.items():
        axes[name] = _values(name, value) if name in ("model", *PARTS) else [(None, value)]
        if len(axes[name]) > 1:
            raise ValueError(f"{name} is shared by every run. To vary it, put it in the grid.")

    saved = {pair for path in root.glob(f"*/*/*/{LABELS}") for pair in RunFolder(path.parent).labels().items()}
    runs = [_run(dict(zip(axes, one, strict=True)), grid, root, saved) for one in itertools.product(*axes.values())]
    taken: set[str] = set()
    for run in runs:
        if (key := str(run.folder).casefold()) in taken:  # some file systems ignore case
            fix = f"Give each value and seed once, and each function its own name, {_NAME_THEM}."
            raise ValueError(f"Two runs would share {run.folder}. {fix}")
        taken.add(key)
    for run in runs:
        run.check_is_in(RunFolder(run.folder))
        if not run.folder.exists():
            _reuse_renamed(run, taken)
    return runs


def _values(name: str, values: Any) -> list[tuple[str | None, Any]]:
    """Each value of one axis, after the name that a dict gives it. A lone value counts as a list of one."""
    if isinstance(values, Mapping) and name in ("env", "model", *PARTS):
        named: list[Any] = [(str(label), value) for label, value in values.items()]
    elif isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        named = [(None, values)]
    else:
        named = [(None, v.item() if hasattr(v, "item") else v) for v in itertools.islice(values, MOST_RUNS + 1)]
    if not named:
        raise ValueError(f"{name} has no values. Give at least one.")
    return named


def _run(choice: dict[str, tuple[str | None, Any]], varied: Iterable[str], root: Path, saved: set[Any]) -> Run:
    keywords = {name: value for name, (_, value) in choice.items()}
    source, preset, rest = _split(keywords.pop("env"), keywords)
    settings, labels = resolve_settings(preset, rest), {}
    for name, maker in {"env": source.env, **split_keywords(rest)[1]}.items():
        if name != "env" and (not callable(maker) or isinstance(maker, torch.nn.Module)):
            raise TypeError(f"{name} must be a class, a function that makes the part, or None, not {maker!r}.")
        label = choice[name][0]
        labels[name] = label if label is not None else maker if isinstance(maker, str) else _label(name, maker, saved)
    values = dict(settings) | labels
    cell = {name: None if keywords[name] is None else values.get(name, keywords[name]) for name in varied}
    words = [f"{name}={json.dumps(v, sort_keys=True) if isinstance(v, Mapping) else v}" for name, v in cell.items()]
    folder = root / _safe(labels["env"]) / _safe(",".join(sorted(words)) or "default") / f"seed-{settings.seed}"
    return Run(source.env, keywords | {"seed": settings.seed}, labels, cell, folder)


def _reuse_renamed(run: Run, taken: set[str]) -> None:
    """When a grid gains or loses a setting, its cells get new names. Find the run under its old one."""
    for index in sorted(run.folder.parent.parent.glob(f"*/{run.folder.name}/{INDEX}")):
        if (key := str(index.parent).casefold()) not in taken:
            try:
                run.check_is_in(RunFolder(index.parent))
            except ValueError:
                continue
            run.folder = index.parent
            return taken.add(key)


def _name(thing: Any) -> str:
    """The name of a function or class, with the arguments if it is a `partial`. Saved sweeps are found by it."""
    if isinstance(thing, functools.partial):
        words = [*map(_name, thing.args), *(f"{key}={_name(value)}" for key, value in sorted(thing.keywords.items()))]
        return f"{_name(thing.func)}({', '.join(words)})"
    if hasattr(thing, "__name__"):
        return thing.__name__.strip("<>")
    return type(thing).__name__ if " at 0x" in repr(thing) else repr(thing)  # an address differs between processes


def _label(keyword: str, function: Any, saved: set[tuple[str, str]]) -> str:
    """A lambda or an inner function may hold other values under the same name, so it never resumes a saved run."""
    name = _name(function)
    found = sorted(label for key, label in saved if key == keyword and label.partition("(")[0] == name)
    if found and "<" in getattr(function, "__qualname__", ""):
        raise ValueError(
            f"Nothing says whether {name} is the function behind this folder's runs. If it is, give it their name: "
            f"{keyword}={{{found[0]!r}: ...}}. If not, give it another."
        )
    return name


def _safe(text: str) -> str:
    """One folder name. Where that is not the text itself, a digest keeps it apart from every other."""
    if re.fullmatch(r"[A-Za-z0-9][\w=,.+-]{0,78}[A-Za-z0-9]", text, re.ASCII):
        return text
    slug = re.sub(r"[^\w=,+-]+", "-", text, flags=re.ASCII)[:60].strip("-")
    return f"{slug or 'run'}~{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"

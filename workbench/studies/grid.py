"""From a sweep's arguments to its runs: checked, named, and matched with what the folder holds (docs/studies.md)."""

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

from workbench.checks import whole
from workbench.envs import resolve_name
from workbench.models.parts import PARTS
from workbench.models.registry import resolve_settings
from workbench.runs import identity
from workbench.runs.folder import INDEX, RunFolder
from workbench.settings import UNSAVED, Settings

MOST_RUNS = 10_000


@dataclasses.dataclass
class Run:
    env: Any
    arguments: dict[str, Any]  # the keywords of `Experiment`
    labels: dict[str, str]  # the names of the environment and of own parts
    cell: dict[str, Any]  # the grid's values, as a table shows them
    folder: Path

    def described(self, has_images: bool, continuous: bool, index: dict[str, Any] | None = None) -> dict[str, Any]:
        """The sections of an index that this run would write, on spaces of that kind, after the save `index`."""
        options = dict(self.arguments.get("env_options") or {}) | ({"pixels": True} if self.arguments["pixels"] else {})
        env = {"name": self.env if isinstance(self.env, str) else None, "options": options}
        settings, parts = _settings(self.arguments, has_images, continuous), [p for p in PARTS if p in self.labels]
        settings = identity.settings_to_resume(index or {}, self.arguments["preset"], self.arguments, settings)
        return identity.describe_choices(env, settings, parts) | {"labels": self.labels}

    def check_is_in(self, folder: RunFolder) -> None:
        folder.check_usable()
        if folder.index:
            ours = self.described(False, False, folder.index)
            identity.check_same(ours, folder.index | {"labels": folder.labels() or self.labels}, folder)


def plan(env: Any, grid: Mapping[str, Any], seeds: Iterable[int], folder: Path, fixed: dict[str, Any]) -> list[Run]:
    """Every run, seed by seed, so that an unfinished sweep has tried every cell. Nothing is written."""
    if not isinstance(grid, Mapping):
        raise TypeError(f"grid must be a dict from setting to values, such as {{'lr': [1e-3, 3e-3]}}, not {grid!r}.")
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        raise TypeError(f"seeds must be a list, such as [0, 1, 2], not {seeds!r}.")
    for name, fix in {"seed": "seeds=[...]", "env": "a list as the first argument"}.items():
        if name in grid or name in fixed:
            raise ValueError(f"A sweep takes no setting {name!r}. Use {fix}.")
    if clash := [name for name in grid if name in fixed or name in UNSAVED]:
        raise ValueError(f"{clash[0]} is shared by every run, so it cannot be in the grid too. Give it one value.")
    envs = list(env.items()) if isinstance(env, Mapping) else [(None, one) for one in _values("env", env)]
    axes = [_values("seeds", seeds), envs or _values("env", []), *(_values(name, grid[name]) for name in grid)]
    if (count := math.prod(map(len, axes))) > MOST_RUNS:
        raise ValueError(f"That is {count:,} runs or more, and a sweep takes up to {MOST_RUNS:,}. Split it.")

    runs = [
        _run(title, one, dict(zip(grid, values, strict=True)), seed, folder, fixed)
        for seed, (title, one), *values in itertools.product(*axes)
    ]
    taken: set[str] = set()
    for run in runs:
        if (key := str(run.folder).casefold()) in taken:  # some file systems ignore case
            raise ValueError(
                f"Two runs would share {run.folder}. Give each value and seed once, and each function its own name, "
                "as in env={'easy': ..., 'hard': ...}."
            )
        taken.add(key)
    for run in runs:
        run.check_is_in(RunFolder(run.folder))
        _adopt(run, taken)
    return runs


def _run(title: str | None, env: Any, cell: dict[str, Any], seed: Any, root: Path, fixed: dict[str, Any]) -> Run:
    seed = whole("seed", seed, 0)
    arguments = {"preset": "quick", "pixels": False, **fixed, **cell, "seed": seed}
    settings = _settings(arguments, has_images=False, continuous=False)
    if isinstance(env, str):
        env = resolve_name(env)
    elif not callable(env):
        raise TypeError(f"env must be a name or a function that makes a new environment, or a list, not {env!r}.")
    elif arguments["pixels"] or arguments.get("env_options"):
        raise ValueError("pixels and env_options are for an environment given by name. Set them inside your function.")
    if not isinstance(arguments["pixels"], bool) or not isinstance(arguments.get("env_options") or {}, Mapping):
        raise TypeError("pixels must be True or False, and env_options a dict.")
    identity.saved_env({"options": arguments.get("env_options")})  # checks
    labels = {"env": str(title) if title is not None else env if isinstance(env, str) else _title(env)}
    for name in PARTS:
        if (part := arguments.get(name)) is not None:
            if not callable(part) or hasattr(part, "forward") and not isinstance(part, type):
                raise TypeError(f"{name} must be a class, a function that makes the part, or None, not {part!r}.")
            labels[name] = _title(part)
    shown = {name: None if v is None else labels.get(name, getattr(settings, name, v)) for name, v in cell.items()}
    words = [f"{name}={json.dumps(v, sort_keys=True) if isinstance(v, Mapping) else v}" for name, v in shown.items()]
    folder = root / _safe(labels["env"]) / _safe(",".join(sorted(words)) or "default") / f"seed-{seed}"
    return Run(env, arguments, labels, shown, folder)


def _settings(arguments: dict[str, Any], has_images: bool, continuous: bool) -> Settings:
    changes = {k: v for k, v in arguments.items() if k not in ("preset", "pixels", "env_options", *PARTS)}
    return resolve_settings(arguments["preset"], changes)


def _values(name: str, values: Any) -> list[Any]:
    """A lone value counts as a list of one."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        return [values]
    if not (listed := list(itertools.islice(values, MOST_RUNS + 1))):
        raise ValueError(f"{name} has no values. Give at least one.")
    return [value.item() if hasattr(value, "item") else value for value in listed]


def _adopt(run: Run, taken: set[str]) -> None:
    """When a grid gains or loses a setting, its cells get new names. Find the run under its old one."""
    if run.folder.exists():
        return
    for index in sorted(run.folder.parent.parent.glob(f"*/{run.folder.name}/{INDEX}")):
        if (key := str(index.parent).casefold()) not in taken:
            try:
                run.check_is_in(RunFolder(index.parent))
            except ValueError:
                continue
            run.folder = index.parent
            return taken.add(key)


def _title(thing: Any) -> str:
    """A name that is the same in every process. Saved sweeps are found by it, so the rule cannot change.

    Functions made on the spot share a name, so theirs lists the plain values they hold, and a lambda's what it spells:
    `lambda: gym.make("Acrobot-v1")` is "lambda(gym, make, Acrobot-v1)".
    """
    if isinstance(thing, functools.partial):
        words = [*map(_title, thing.args), *(f"{k}={_title(v)}" for k, v in sorted(thing.keywords.items()))]
        return f"{_title(thing.func)}({', '.join(words)})"
    name, code = getattr(thing, "__name__", None), getattr(thing, "__code__", None)
    if name is None:
        return type(thing).__name__ if " at 0x" in repr(thing) else repr(thing)
    if code is None or "<" not in thing.__qualname__:
        return name
    held = [*(thing.__defaults__ or ()), *(cell.cell_contents for cell in thing.__closure__ or ())]
    if name == "<lambda>":
        held = [*code.co_names, *code.co_consts, *held]
    words = [getattr(v, "__name__", str(v)) for v in held if isinstance(v, str | int | float | type)]
    return name.strip("<>") + f"({', '.join(words)})" * bool(words)


def _safe(text: str) -> str:
    """One folder name. Where that is not the text itself, a digest keeps it apart from every other."""
    if re.fullmatch(r"[A-Za-z0-9][\w=,.+-]{0,78}[A-Za-z0-9]", text, re.ASCII):
        return text
    slug = re.sub(r"[^\w=,+-]+", "-", text, flags=re.ASCII)[:60].strip("-")
    return f"{slug or 'run'}~{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"

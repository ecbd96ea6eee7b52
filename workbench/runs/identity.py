"""Which run a folder holds, and whether a call may carry on with it."""

import json
import warnings
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from workbench.envs.games import Game, VectorGame
from workbench.envs.recordings import RECORDINGS, Recordings
from workbench.models import nested
from workbench.models.actions import Actions
from workbench.models.base import Model
from workbench.models.observations import Observations, team_key_kinds
from workbench.models.registry import FIELDS, change, resolve_settings, settings_of, split_keywords
from workbench.runs import migrations
from workbench.runs.folder import INDEX, RunFolder
from workbench.settings import UNSAVED, Settings


def describe_choices(env: dict[str, Any], settings: Settings, parts: Iterable[str]) -> dict[str, Any]:
    """The sections of the index that a call decides. `env` has the environment's name and options."""
    return {"env": saved_env(env), "settings": settings.saved(), "parts": dict.fromkeys(parts, "your own")}


def describe_spaces(model: Model, game: Game) -> dict[str, Any]:
    """The sections that the environment decides. A run refuses other `spaces`, and warns of other `bounds`."""
    spaces, bounds = {}, {}
    for key in model.observations.keys:
        spaces[f"observation {key.name!r}"] = f"{key.kind} {_layout(key.space)}"
    for image in model.observations.images:
        spaces[f"observation {image.name!r}"] += f" from {image.range[0]} to {image.range[1]}"
    for name, (_, leaf) in nested.leaves(model.actions.space, "action").items():
        limits = f" from {leaf.low.tolist()} to {leaf.high.tolist()}" if isinstance(leaf, gym.spaces.Box) else ""
        spaces[f"action {name!r}"] = _layout(leaf) + limits
    if game.is_team:
        spaces["agents"] = ", ".join(map(str, game.names))
    for key in model.observations.vectors:
        if isinstance(key.space, gym.spaces.Box):  # a long one is cut short, and told apart by a checksum
            both = np.array([key.space.low.ravel(), key.space.high.ravel()], np.float64)
            low, high = (", ".join(f"{x:g}" for x in side[:8]) for side in both)
            rest = f", … (checksum {zlib.crc32(both.tobytes())})" if both.shape[1] > 8 else ""
            bounds[key.name] = f"[{low}] to [{high}]{rest}"
    return {"spaces": spaces, "bounds": bounds}


def saved_env(env: dict[str, Any]) -> dict[str, Any]:
    """An environment's name and options as JSON gives them back. Refuses options that it cannot hold."""
    try:
        return json.loads(json.dumps(env))
    except TypeError as error:
        raise TypeError(f"env_options cannot be saved ({error}). Pass a function as env instead.") from None


def every_setting(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A run's `saved` settings, with those of other models at their defaults, so that any two can be compared."""
    return {name: field.default for name, field in FIELDS.items() if name not in UNSAVED} | dict(saved)


def check_same(ours: dict[str, Any], saved: dict[str, Any], folder: RunFolder) -> None:
    """Refuse with every difference between two descriptions, in the sections that `ours` has."""
    if "settings" in ours:
        ours, saved = (one | {"settings": every_setting(one["settings"])} for one in (ours, saved))
    differences = [
        f"\n  {name} ({section}): saved {saved[section].get(name)!r}, now {values.get(name)!r}"
        for section, values in ours.items()
        for name in (values | saved[section] if section != "bounds" else ())
        if saved[section].get(name) != values.get(name)
    ]
    if differences:
        raise ValueError(
            f"{folder.path} holds a different run:{''.join(differences)}\n"
            "Choose another folder, or change a setting of that run with Experiment.load(folder, lr=...). "
            "In a shell, that is: workbench train --folder FOLDER --lr ..."
        )
    before, now = saved.get("bounds", {}), ours.get("bounds", {})
    if changed := [f"{k!r} had {before[k]}, and has {now[k]}" for k in now if before.get(k) not in (None, now[k])]:
        warnings.warn(
            f"This environment's observations have other bounds than those of {folder.path}: {'; '.join(changed)}. "
            "If their units have changed, the model misreads them. Pass the environment that it was trained on.",
            stacklevel=2,
        )


def settings_for(game: Game, preset: str, keywords: Mapping[str, Any]) -> Settings:
    """Those of a new run in this environment."""
    given = resolve_settings(preset, keywords)
    kinds = team_key_kinds(game.observation_space, given.key_kinds) if game.is_team else given.key_kinds
    rows = {"envs": game.env.num_envs} if isinstance(game, VectorGame) else {}
    observations, recorded = Observations(game.observation_space, kinds), isinstance(game.env.unwrapped, Recordings)
    return resolve_settings(
        preset, {**rows, **keywords, "key_kinds": kinds}, (observations, Actions(game.action_space)), recorded
    )


def options_to_resume(index: dict[str, Any], name: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, or the run's own if they are what the same line meant when it was made."""
    saved = index.get("env", {}).get("options", {})
    if name == RECORDINGS and all(saved.get(key) == options[key] for key in ("checksum", "validation")):
        return saved  # the same data, whose spaces an earlier version may have described otherwise
    then = migrations.env({"name": name, "options": dict(options)})
    return then["options"] if index.get("env") == then else dict(options)


def settings_to_resume(index: dict[str, Any], preset: str, keywords: Mapping[str, Any], fresh: Settings) -> Settings:
    """`fresh`, with the saved run's value for each setting that both its call and this one leave to the `preset`.

    A preset's values depend on the version of the package, and a run keeps those that it began with.
    """
    call = index and (index.get("call") or migrations.call(index["settings"], preset))
    if not call or call["preset"] != preset:
        return fresh
    given, parts = split_keywords(keywords)
    chosen = {name: value for name, value in fresh if name in {*given, *call["given"], *UNSAVED}}
    dropped = {name: FIELDS[name].default for name in call["given"] if name in FIELDS.keys() - dict(fresh)}
    try:
        return settings_of(index["settings"] | dropped | chosen, parts)
    except ValueError:  # it is another model's run, as `check_same` then says
        return fresh


def settings_to_load(folder: RunFolder, env: Any, replay: bool, keywords: Mapping[str, Any]) -> Settings:
    """The saved settings with the changes among `keywords`, once it is clear that these suit this run."""
    if not (index := folder.index):
        below = sorted(str(path.parent.relative_to(folder.path)) for path in folder.path.glob(f"*/*/{INDEX}"))
        hint = f" Add one of the runs below it to the path: {', '.join(below)}." if below else ""
        raise FileNotFoundError(f"There is no saved run in {folder.path}.{hint}")
    if env is None and index["env"]["name"] is None:
        raise ValueError("This run's environment was made by a function. Pass it again: load(folder, env=...).")
    changes, parts = split_keywords(keywords)
    if missing := [f"{part}=..." for part in index["parts"] if part not in parts]:
        raise ValueError(f"This run has parts of your own. Pass them again: load(folder, {', '.join(missing)}).")
    if changes.get("model", (model := index["settings"]["model"])) != model:
        raise ValueError("A saved run cannot change model. Start a new experiment for that.")
    settings = change(
        settings_of(index["settings"], parts), changes if replay else {"replay_size": None, **changes}, parts
    )
    saved, fixed = every_setting(index["settings"]), settings.marked("fixed")
    if not (replay and index["replay"]):
        del fixed["replay_size"]
    if refused := [name for name in fixed if getattr(settings, name) != saved.get(name)]:
        raise ValueError(f"A saved run cannot change {', '.join(refused)}. Start a new experiment for that.")
    return settings


def _layout(space: gym.Space) -> str:
    if classes := nested.class_counts(space):
        return f"classes {classes} from {np.ravel(getattr(space, 'start', 0)).tolist()}"
    return f"{space.dtype} {list(space.shape or ())}"

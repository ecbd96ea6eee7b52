"""What a save holds: a trainer's whole state as JSON and safetensors, and the way back."""

import dataclasses
import importlib.metadata
import json
import warnings
import zlib
from collections.abc import Iterable
from typing import Any, cast

import gymnasium as gym
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from workbench.models import nested
from workbench.models.parts import described
from workbench.runs import migrations
from workbench.runs.folder import RunFolder
from workbench.runs.metric_files import save_metrics
from workbench.runs.replay_files import restore_replay, save_replay
from workbench.training.settings import UNSAVED, Settings
from workbench.training.trainer import Trainer

PACKAGES = ("dreamer-workbench", "torch", "numpy", "gymnasium", "ale-py")


def describe(trainer: Trainer, env: dict[str, Any]) -> dict[str, Any]:
    """What run this is, as JSON holds it. `env` has the environment's name and options."""
    observations, actions = trainer.agent.observations, trainer.agent.actions
    spaces = {f"observation {key.name!r}": f"{key.kind} {_layout(key.space)}" for key in observations.keys}
    for key in observations.images:
        spaces[f"observation {key.name!r}"] += f" from {key.range[0]} to {key.range[1]}"
    for name, (_, leaf) in nested.leaves(actions.space, "action").items():
        bounds = f" from {leaf.low.tolist()} to {leaf.high.tolist()}" if isinstance(leaf, gym.spaces.Box) else ""
        spaces[f"action {name!r}"] = _layout(leaf) + bounds
    if trainer.team is not None:
        spaces["agents"] = ", ".join(map(str, trainer.team.names))
    return describe_choices(env, trainer.settings, trainer.agent.own) | {"spaces": spaces}


def describe_choices(env: dict[str, Any], settings: Settings, parts: Iterable[str]) -> dict[str, Any]:
    """The sections of `describe` that are known before an environment is made."""
    return {"env": saved_env(env), "settings": _saved(settings), "parts": dict.fromkeys(parts, "your own")}


def saved_env(env: dict[str, Any]) -> dict[str, Any]:
    """An environment's name and options as JSON gives them back. Refuses options that it cannot hold."""
    try:
        return json.loads(json.dumps(env))
    except TypeError as error:
        raise TypeError(f"env_options cannot be saved ({error}). Pass a function as env instead.") from None


def space_kinds(spaces: dict[str, str]) -> tuple[bool, bool]:
    """From the `spaces` of a description: whether there is an image, and whether any action is continuous."""
    actions = [layout for name, layout in spaces.items() if name.startswith("action ")]
    return any(layout.startswith("image ") for layout in spaces.values()), any(" to " in layout for layout in actions)


def check_same(ours: dict[str, Any], saved: dict[str, Any], folder: RunFolder) -> None:
    """Refuse with every difference between two descriptions, in the sections that `ours` has."""
    settings = _saved(Settings()) | saved["settings"]  # a setting that is newer than the run was at its default
    saved = saved | {"settings": settings}
    if "env" in ours and migrations.env(ours["env"]) == saved["env"]:
        ours = ours | {"env": saved["env"]}
    differences = [
        f"\n  {name} ({section}): saved {saved[section].get(name)!r}, now {values.get(name)!r}"
        for section, values in ours.items()
        for name in values | saved[section]
        if saved[section].get(name) != values.get(name)
    ]
    if differences:
        raise ValueError(
            f"{folder.path} holds a different run:{''.join(differences)}\n"
            "Choose another folder, or change a setting of that run with Experiment.load(folder, lr=...)."
        )


def warn_of_other_bounds(trainer: Trainer, folder: RunFolder) -> None:
    ours, saved = _bounds(trainer), folder.index.get("bounds", {})
    if changed := [
        f"{name!r} had {saved[name]}, and has {ours[name]}"
        for name in ours
        if saved.get(name) not in (None, ours[name])
    ]:
        warnings.warn(
            f"This environment's observations have other bounds than those of {folder.path}: {'; '.join(changed)}. "
            "If their units have changed, the model misreads them. Pass the environment that it was trained on.",
            stacklevel=5,
        )


def save(
    trainer: Trainer, folder: RunFolder, env: dict[str, Any], with_replay: bool, compact: bool, home: RunFolder | None
) -> None:
    """Call inside `folder.writing()`. `home` is the run's own folder, of which `folder` may be a copy."""
    number, collector = folder.index.get("number", 0) + 1, trainer.collector
    optimizer, device = trainer.learner.optimizer, trainer.agent.device.type
    tensors = _named("agent/", trainer.agent.state_dict()) | {f"sampler/{device}": trainer.rng.generator.get_state()}
    tensors[f"sampler/lent/{device}"] = trainer.rng.lent.get_state()
    if compact:
        tensors |= {f"agent/{name}": value.detach().half() for name, value in trainer.agent.named_parameters()}
    else:
        tensors |= _named("optimizer/mean/", optimizer.means) | _named("optimizer/square/", optimizer.squares)
        tensors["optimizer/count"] = optimizer.count
    masks = {f"agent/{name}" for name, buffer in trainer.agent.named_buffers() if not buffer.isnan().any()}
    if broken := [name for name, value in tensors.items() if name not in masks and not value.isfinite().all()]:
        raise FloatingPointError(f"{broken[0]} holds NaN or inf, so it is not saved. Load the previous save.")
    for number_of_env, runner in enumerate(collector.runners):
        statistics = runner.statistics.get()
        if not any(np.isnan(value).any() for value in statistics.values()):  # one NaN would spoil the run for good
            tensors |= _named(f"statistics/{number_of_env}/", statistics)
    index: dict[str, Any] = {
        "number": number,
        "versions": {name: _version(name) for name in PACKAGES},
        **describe(trainer, env),
        "bounds": _bounds(trainer),
        "call": trainer.call,
        "changes": trainer.changes,
        "init": trainer.began_from,
        "frozen": [name for name, weight in trainer.agent.named_parameters() if _is_frozen(name, weight)],
        "counters": {name: getattr(trainer, name) for name in ("steps", "updates", "seconds", "owed")},
        "collector": None,
        "replay": None,
        "files": {},
    }
    if with_replay:
        index["replay"], index["files"] = save_replay(trainer.replay, folder, number)
        index["collector"] = {"turn": collector.turn, "games": [runner.record() for runner in collector.runners]}
        index["collector"]["chosen"] = collector.chosen
        tensors |= _named("collector/state/", collector.state)
        tensors["collector/actions"] = collector.actions
        if trainer.replay.recorded:
            tensors["replay/recorded"] = torch.tensor(trainer.replay.recorded)
        for stream, runner in enumerate(collector.runners):
            tensors[f"collector/game/{stream}"] = torch.from_numpy(np.array(runner.actions, np.float32))
            tensors |= _named(f"collector/statistics/{stream}/", runner.first_statistics)
    for update in trainer.kept if with_replay else ():
        if (name := _kept_name(update)) in folder.index.get("files", {}):
            index["files"][name] = folder.index["files"][name]
        elif (data := trainer.kept[update]) is not None:
            index["files"] |= folder.write(name, data)
        elif home is not None and name in home.index.get("files", {}):
            index["files"] |= folder.write(name, home.read(name))
    tensors = {name: value.to("cpu", copy=True).contiguous() for name, value in tensors.items()}
    index["files"] |= folder.write(f"state-{number:06}.safetensors", safetensors.torch.save(tensors))
    index["metrics"], files = save_metrics(trainer.rows, folder, number)
    folder.commit(index | {"files": index["files"] | files})
    if folder is home:
        trainer.kept = dict.fromkeys(_kept_in(folder))


def weights(folder: RunFolder) -> dict[str, Tensor]:
    return _under("agent/", safetensors.torch.load(folder.read(f"state-{folder.index['number']:06}.safetensors")))


def kept_bytes(trainer: Trainer, folder: RunFolder | None, update: int) -> bytes:
    return trainer.kept[update] or cast(RunFolder, folder).read(_kept_name(update))


def _kept_name(update: int) -> str:
    return f"kept-{update:06}.safetensors"


def _kept_in(folder: RunFolder) -> list[int]:
    return [int(name[5:].partition(".")[0]) for name in folder.index["files"] if name.startswith("kept-")]


def _is_frozen(name: str, weight: Tensor) -> bool:
    return not weight.requires_grad and not name.startswith("slow_critic.")


def restore(trainer: Trainer, folder: RunFolder, with_replay: bool, salvage: bool) -> None:
    """Put the folder's latest save into a new trainer. Its environments catch up when they are first stepped."""
    index, collector, device = folder.index, trainer.collector, trainer.agent.device
    tensors = safetensors.torch.load(folder.read(f"state-{index['number']:06}.safetensors"))
    tensors = migrations.state_tensors(tensors, index["format"], trainer.agent)
    if "agent/legal.out.weight" in tensors:
        trainer.replay.expect_masks()
    _check_fit("weights", _under("agent/", tensors), trainer.agent.state_dict(), folder)
    trainer.agent.load_state_dict(_under("agent/", tensors))
    for name in index.get("frozen", ()):
        trainer.agent.get_parameter(name).requires_grad_(False)
    trainer.kept, trainer.began_from = dict.fromkeys(_kept_in(folder)), index.get("init")
    if "optimizer/count" in tensors:  # which a compact copy lacks
        optimizer = trainer.learner.optimizer
        optimizer.count.copy_(tensors["optimizer/count"])
        for moments, prefix in (optimizer.means, "optimizer/mean/"), (optimizer.squares, "optimizer/square/"):
            moments |= {name: value.to(device, copy=True) for name, value in _under(prefix, tensors).items()}
    for generator, prefix in (trainer.rng.generator, "sampler/"), (trainer.rng.lent, "sampler/lent/"):
        if (state := tensors.get(prefix + device.type)) is not None:
            generator.set_state(state)
    trainer.rows = folder.read_rows(salvage or not with_replay)
    counters = index["counters"]
    collector.steps, trainer.updates = counters["steps"], counters["updates"]
    trainer.seconds, trainer.owed = counters["seconds"], counters["owed"]
    now = dataclasses.asdict(trainer.settings)
    before = _saved(Settings()) | index["settings"]
    changed = {name: [old, now[name]] for name, old in before.items() if old != now[name]}
    trainer.changes = index["changes"] + [{"step": trainer.steps, "update": trainer.updates, **changed}] * bool(changed)
    _restore_statistics(trainer, tensors, folder)
    if with_replay and index["replay"]:
        _check_fit("states", acting := _under("collector/state/", tensors), collector.state, folder)
        restore_replay(trainer.replay, folder)
        trainer.replay.recorded = tensors.get("replay/recorded", torch.empty(0)).tolist()
        collector.turn, collector.actions = index["collector"]["turn"], tensors["collector/actions"]
        collector.chosen = index["collector"].get("chosen", collector.turn > 0)
        collector.state = {name: acting[name].to(device) for name in collector.state}
        for stream, (runner, record) in enumerate(zip(collector.runners, index["collector"]["games"], strict=True)):
            statistics = _arrays(f"collector/statistics/{stream}/", tensors)
            runner.load(record, tensors[f"collector/game/{stream}"].numpy(), statistics)


def _restore_statistics(trainer: Trainer, tensors: dict[str, Tensor], folder: RunFolder) -> None:
    whole = True
    for number, runner in enumerate(trainer.collector.runners):
        runner.statistics.set(saved := _arrays(f"statistics/{number}/", tensors))
        whole &= saved.keys() == runner.statistics.get().keys()
    if not whole and trainer.steps:
        warnings.warn(
            f"{folder.path} does not hold the statistics of the same wrappers as this environment has, such as "
            "NormalizeObservation, so the model may misread it. Pass the environment that it was trained on. If the "
            "run is older than saved statistics, train it for a while before you evaluate it.",
            stacklevel=2,
        )


def _bounds(trainer: Trainer) -> dict[str, str]:
    """Of the vectors. A long one is cut short, and told apart by a checksum."""
    bounds = {}
    for key in trainer.agent.observations.vectors:
        if isinstance(key.space, gym.spaces.Box):
            both = np.array([key.space.low.ravel(), key.space.high.ravel()], np.float64)
            low, high = (", ".join(f"{x:g}" for x in side[:8]) for side in both)
            rest = f", … (checksum {zlib.crc32(both.tobytes())})" if both.shape[1] > 8 else ""
            bounds[key.name] = f"[{low}] to [{high}]{rest}"
    return bounds


def _saved(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(settings).items() if name not in UNSAVED}


def _check_fit(what: str, saved: dict[str, Tensor], ours: dict[str, Tensor], folder: RunFolder) -> None:
    before, now = described(saved), described(ours)
    if names := [name for name in before | now if before.get(name) != now.get(name)]:
        differences = "; ".join(f"{name}: saved {before.get(name)}, now {now.get(name)}" for name in names[:5])
        raise ValueError(f"The {what} in {folder.path} do not fit ({differences}). Pass parts like the saved ones.")


def _named(prefix: str, tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {prefix + name: torch.as_tensor(value) for name, value in tensors.items()}


def _arrays(prefix: str, tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: value.numpy() for name, value in _under(prefix, tensors).items()}


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _layout(space: gym.Space) -> str:
    if classes := nested.class_counts(space):
        return f"classes {classes} from {np.ravel(getattr(space, 'start', 0)).tolist()}"
    return f"{space.dtype} {list(space.shape or ())}"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # run from a checkout that was never installed
        return None

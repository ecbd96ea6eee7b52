"""What a save holds: a trainer's whole state as JSON and safetensors, and the way back."""

import dataclasses
import importlib.metadata
import json
from typing import Any

import gymnasium as gym
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from workbench.models import nested
from workbench.models.rssm import State
from workbench.training.folder import RunFolder
from workbench.training.replay_files import restore_replay, save_replay
from workbench.training.trainer import Trainer

PACKAGES = ("dreamer-workbench", "torch", "numpy", "gymnasium", "ale-py")


def describe(trainer: Trainer) -> dict[str, Any]:
    """The settings, the user's own parts and the spaces, as JSON holds them. The device is not part of a run."""
    settings = {name: value for name, value in dataclasses.asdict(trainer.settings).items() if name != "device"}
    observations, actions = trainer.agent.observations, trainer.agent.actions
    spaces = {f"observation {key.name!r}": f"{key.kind} {_layout(key.space)}" for key in observations.keys}
    spaces |= {f"action {name!r}": _layout(leaf) for name, (_, leaf) in nested.leaves(actions.space, "action").items()}
    return {"settings": settings, "parts": dict.fromkeys(trainer.parts, "your own"), "spaces": spaces}


def save(trainer: Trainer, folder: RunFolder, env: dict[str, Any], with_replay: bool) -> None:
    """Call inside `folder.writing()`. `env` says which environment this is."""
    number, collector = folder.index.get("number", 0) + 1, trainer.collector
    tensors = {
        **{f"agent/{name}": value for name, value in trainer.agent.state_dict().items()},
        **{f"optimizer/{name}": value for name, value in trainer.learner.optimizer.state_dict().items()},
        f"sampler/{trainer.agent.device.type}": trainer.sampler.generator.get_state(),
    }
    index: dict[str, Any] = {
        "number": number,
        "versions": {name: _version(name) for name in PACKAGES},
        "env": env,
        **describe(trainer),
        "changes": trainer.changes,
        "counters": {name: getattr(trainer, name) for name in ("steps", "updates", "seconds", "owed")},
        "collector": None,
        "replay": None,
        "files": {},
    }
    if with_replay:
        index["replay"], index["files"] = save_replay(trainer.replay, folder, number)
        index["collector"] = {"turn": collector.turn, "games": [player.record() for player in collector.players]}
        tensors |= {f"collector/{name}": value for name, value in collector.state._asdict().items()}
        tensors["collector/actions"] = collector.actions
        for stream, player in enumerate(collector.players):
            tensors[f"collector/game/{stream}"] = torch.from_numpy(np.array(player.actions, np.float32))
    tensors = {name: value.to("cpu", copy=True).contiguous() for name, value in tensors.items()}
    index["files"] |= folder.write(f"state-{number:06}.safetensors", safetensors.torch.save(tensors))
    index["files"] |= folder.write(f"metrics-{number:06}.json", json.dumps(trainer.rows).encode())
    folder.commit(index)


def restore(trainer: Trainer, folder: RunFolder) -> None:
    """Put the folder's latest save into a new trainer. Its environments catch up when they are first stepped."""
    index, collector, device = folder.index, trainer.collector, trainer.agent.device
    tensors = safetensors.torch.load(folder.read(f"state-{index['number']:06}.safetensors"))
    try:
        trainer.agent.load_state_dict(_under("agent/", tensors))
        trainer.learner.optimizer.load_state_dict(_under("optimizer/", tensors))
    except RuntimeError as error:
        raise ValueError(f"The weights in {folder.path} do not fit. Pass the parts it was made with. {error}") from None
    if (state := tensors.get(f"sampler/{device.type}")) is not None:
        trainer.sampler.generator.set_state(state)
    trainer.rows = json.loads(folder.read(f"metrics-{index['number']:06}.json"))
    counters = index["counters"]
    collector.steps, trainer.updates = counters["steps"], counters["updates"]
    trainer.seconds, trainer.owed = counters["seconds"], counters["owed"]
    now = describe(trainer)["settings"]
    changed = {name: [old, now[name]] for name, old in index["settings"].items() if old != now[name]}
    trainer.changes = index["changes"] + [{"step": trainer.steps, "update": trainer.updates, **changed}] * bool(changed)
    if index["replay"]:
        restore_replay(trainer.replay, folder)
        collector.turn, collector.actions = index["collector"]["turn"], tensors["collector/actions"]
        collector.state = State(*(tensors[f"collector/{name}"].to(device) for name in State._fields))
        for stream, (player, record) in enumerate(zip(collector.players, index["collector"]["games"], strict=True)):
            player.load(record, tensors[f"collector/game/{stream}"].numpy())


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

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
from workbench.training.folder import RunFolder
from workbench.training.replay import Replay
from workbench.training.trainer import Trainer

PACKAGES = ("dreamer-workbench", "torch", "numpy", "gymnasium", "ale-py")
STEPS_PER_FILE = 8192


def describe(trainer: Trainer) -> dict[str, Any]:
    """The settings and the spaces, as JSON holds them. The device is not part of a run."""
    settings = {name: value for name, value in dataclasses.asdict(trainer.settings).items() if name != "device"}
    observations, actions = trainer.agent.observations, trainer.agent.actions
    spaces = {f"observation {key.name!r}": f"{key.kind} {_layout(key.space)}" for key in observations.keys}
    spaces |= {f"action {name!r}": _layout(leaf) for name, (_, leaf) in nested.leaves(actions.space, "action").items()}
    return {"settings": settings, "spaces": spaces}


def save(trainer: Trainer, folder: RunFolder, source: dict[str, Any], with_replay: bool) -> None:
    """Call inside `folder.writing()`. `source` says which environment this is."""
    number, replay = folder.index.get("number", 0) + 1, trainer.replay
    tensors = {f"{part}/{name}": value for part, module in _modules(trainer) for name, value in module.items()}
    tensors[f"sampler/{trainer.agent.device.type}"] = trainer.sampler.generator.get_state()
    index: dict[str, Any] = {
        "number": number,
        "versions": {name: _version(name) for name in PACKAGES},
        **source,
        **describe(trainer),
        "counters": {name: getattr(trainer, name) for name in ("steps", "updates", "seconds", "owed")},
        "replay": None,
        "files": {},
    }
    if with_replay:
        small = [name for name in replay.arrays if not name.startswith("obs/")]
        tensors |= {f"replay/{name}": rows for name, rows in _rows(replay, small, replay.oldest, replay.added).items()}
        frames, index["files"] = _save_frames(replay, folder, number)
        index["replay"] = {
            "first": replay.oldest.tolist(),
            "end": replay.added.tolist(),
            "fresh": replay.fresh.tolist(),
            "random": replay.random.bit_generator.state,
            "frames": frames,
        }
    index["files"] |= folder.write(f"state-{number:06}.safetensors", safetensors.torch.save(tensors))
    index["files"] |= folder.write(f"metrics-{number:06}.json", json.dumps(trainer.rows).encode())
    folder.commit(index)


def restore(trainer: Trainer, folder: RunFolder) -> None:
    """Put the folder's latest save into a new trainer. Each environment then starts a new episode."""
    index, replay = folder.index, trainer.replay
    tensors = safetensors.torch.load(folder.read(f"state-{index['number']:06}.safetensors"))
    trainer.agent.load_state_dict(_under("agent/", tensors))
    trainer.learner.optimizer.load_state_dict(_under("optimizer/", tensors))
    if (state := tensors.get(f"sampler/{trainer.agent.device.type}")) is not None:
        trainer.sampler.generator.set_state(state)
    trainer.rows = json.loads(folder.read(f"metrics-{index['number']:06}.json"))
    counters = index["counters"]
    trainer.collector.steps, trainer.updates = counters["steps"], counters["updates"]
    trainer.seconds, trainer.owed = counters["seconds"], counters["owed"]
    if saved := index["replay"]:
        replay.added, replay.fresh = np.array(saved["end"]), np.array(saved["fresh"])
        replay.random.bit_generator.state = saved["random"]
        _put_rows(replay, _under("replay/", tensors), saved)
        for span in saved["frames"]:  # oldest first, so that newer steps overwrite them in the ring
            _put_rows(replay, safetensors.torch.load(folder.read(span["file"])), span)


def _save_frames(replay: Replay, folder: RunFolder, number: int) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """Observations never change, so only those that no earlier save holds are written."""
    earlier = (folder.index.get("replay") or {}).get("frames", [])
    spans = [span for span in earlier if (span["end"] > replay.oldest).any()]
    files = {span["file"]: folder.index["files"][span["file"]] for span in spans}
    first = np.maximum(spans[-1]["end"] if spans else 0, replay.oldest)
    while (first < replay.added).any():
        end = np.minimum(first + max(1, STEPS_PER_FILE // len(first)), replay.added)
        name = f"frames-{number:06}-{len(spans)}.safetensors"
        rows = _rows(replay, [f"obs/{key}" for key in replay.keys], first, end)
        files |= folder.write(name, safetensors.torch.save(rows))
        spans.append({"file": name, "first": first.tolist(), "end": end.tolist()})
        first = end
    return spans, files


def _rows(replay: Replay, names: list[str], first: np.ndarray, end: np.ndarray) -> dict[str, Tensor]:
    slots = replay.slots(first, end)
    return {name: torch.from_numpy(replay.arrays[name][slots]) for name in names}


def _put_rows(replay: Replay, rows: dict[str, Tensor], span: dict[str, Any]) -> None:
    slots = replay.slots(np.array(span["first"]), np.array(span["end"]))
    for name, values in rows.items():
        replay.arrays[name][slots] = values.numpy()


def _modules(trainer: Trainer) -> list[tuple[str, dict[str, Tensor]]]:
    return [("agent", trainer.agent.state_dict()), ("optimizer", trainer.learner.optimizer.state_dict())]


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

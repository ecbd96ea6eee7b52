"""A trainer and its history, as JSON and safetensors in a run folder, and the way back (docs/runs.md)."""

import contextlib
import importlib.metadata
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from workbench.data import offline
from workbench.models.nested import prefixed, under
from workbench.runs import identity, increments, migrations
from workbench.runs.folder import RunFolder
from workbench.training.trainer import Trainer
from workbench.training.validation import Best

PACKAGES = ("dreamer-workbench", "torch", "numpy", "gymnasium", "ale-py")
SECTIONS = ("counters", "collector", "replay")  # of the index, which hold what is no array in the trainer's state

_in_training: dict[Path, tuple["Run", Callable[[], None]]] = {}  # by this process, and how to stop each


class Run:
    """`home` is the folder that it was read from, and `folder` the one that it saves to. Either may be None."""

    def __init__(self, trainer: Trainer, env: dict[str, Any], spaces: dict[str, Any]) -> None:
        """`env` has the environment's name and options, and `spaces` is from `identity.describe_spaces`."""
        self.trainer, self.env, self.spaces = trainer, env, spaces
        self.home: RunFolder | None = None
        self.folder: RunFolder | None = None
        self.call: dict[str, Any] | None = None  # the "preset", and the names of the settings "given" beside it
        self.changes: list[dict[str, Any]] = []  # to the settings or the environment, as the run was loaded again
        self.began_from: str | None = None  # what `init` took
        self.kept: dict[int, bytes | None] = {}  # snapshots by update; None once `home` holds one
        self.held_out = offline.HeldOut([])
        self.best: Best | None = None  # on what is held out, among the updates at which that is due
        self._copies: dict[Path, RunFolder] = {}

    def describe(self) -> dict[str, Any]:
        return identity.describe_choices(self.env, self.trainer.settings, self.trainer.model.own) | self.spaces

    def view_of(self, trainer: Trainer) -> "Run":
        """The same history for another trainer, with no folder to save to."""
        run = Run(trainer, self.env, self.spaces)
        run.home, run.call, run.began_from = self.home, self.call, self.began_from
        run.changes, run.kept, run.held_out = list(self.changes), dict(self.kept), self.held_out
        return run

    def take_over(self, folder: RunFolder) -> None:
        """Begin in `folder`, or carry on if it holds this very run. An earlier experiment that trains there stops."""
        earlier, stop = _in_training.get(folder.path, (None, None))
        if theirs := earlier.describe() if earlier else folder.index:
            identity.check_same(self.describe(), theirs, folder)
        if stop:  # the cell that made it is being run again
            stop()
            folder = RunFolder(folder.path)
        folder.check_usable()
        self.home = self.folder = folder
        if folder.index:
            folder.read_whole(lambda: self._restore(folder, True, False))

    def load(self, folder: RunFolder, replay: bool, salvage: bool) -> None:
        """Open a run that has the same parts and spaces, and record what else has changed."""
        ours = self.describe()
        identity.check_same({name: ours[name] for name in ("parts", *self.spaces)}, folder.index, folder)
        folder.read_whole(lambda: self._restore(folder, replay, salvage))
        self.home, self.folder = folder, folder if replay else None
        before, when = identity.every_setting(folder.index["settings"]), self.trainer.totals()
        if changed := {name: [before.get(name), x] for name, x in ours["settings"].items() if x != before.get(name)}:
            self.changes.append(when | changed)
        if call := folder.index.get("call"):
            self.call = call | {"given": sorted({*call["given"], *changed})}
        if ours["env"] != folder.index["env"]:
            self.changes.append(when | {"env": [folder.index["env"], ours["env"]]})
            self.trainer.collector.start_afresh()

    @contextlib.contextmanager
    def training(self, stop: Callable[[], None]) -> Iterator[None]:
        """Be the folder's writer, until the block ends or an experiment that takes over calls `stop`.

        It saves at the end, also after an error: neither a failing environment nor a refused update has touched the
        weights.
        """
        with contextlib.ExitStack() as stack:
            if self.folder is not None:
                stack.enter_context(self.folder.writing())
                _in_training[self.folder.path] = self, stop
                stack.callback(_in_training.pop, self.folder.path)
            try:
                yield
            finally:
                self.trainer.log_updates()
                if self.folder and (self.trainer.steps or self.trainer.replay.recorded):  # or it claims no folder
                    self.save(None)

    def save(self, folder: RunFolder | None, replay: bool = True, compact: bool = False) -> None:
        """To its own folder, or to a copy that it has begun."""
        if self.folder is not None and (folder is None or folder.path == self.folder.path):
            if not replay:
                raise ValueError("That would delete this run's replay. Save a copy: save('runs/copy', replay=False).")
            folder = self.folder
        elif folder is None:
            raise ValueError("This experiment has no folder. Give one: save('runs/name').")
        elif folder.index and folder.path not in self._copies:
            raise FileExistsError(f"{folder.path} holds another run. Choose a new folder.")
        else:
            folder = self._copies.setdefault(folder.path, folder)
        with folder.writing():
            self._write(folder, replay, compact)

    def keep(self) -> None:
        """Take a snapshot of the weights, in float16."""
        self.kept[self.trainer.updates] = _serialised(self.trainer.weights(half=True))

    def kept_weights(self, update: Any) -> dict[str, Tensor]:
        if update not in self.kept:
            choices = f"Choose from {sorted(self.kept)}" if self.kept else "Train with keep_every=... to keep some"
            raise ValueError(f"This run has no snapshot of update {update!r}. {choices}.")
        data = self.kept[update] or self.home.read(_kept_name(update))  # type: ignore[union-attr]
        return migrations.weights(safetensors.torch.load(data), self.trainer.model)

    @property
    def _spaces(self) -> tuple[Any, Any]:
        return self.trainer.model.observations.space, self.trainer.model.actions.space

    def _write(self, folder: RunFolder, replay: bool, compact: bool) -> None:
        trainer, number, files = self.trainer, folder.index.get("number", 0) + 1, dict[str, int]()
        state = trainer.state_dict(replay, compact)
        tensors = {name: torch.as_tensor(x) for name, x in state.items() if isinstance(x, Tensor | np.ndarray)}
        buffers = prefixed("agent", dict(trainer.model.named_buffers()))  # in which inf may be a mask
        for name, value in tensors.items():
            if (value.isnan() if name in buffers else ~value.isfinite()).any():
                raise FloatingPointError(f"{name} holds NaN or inf, so it is not saved. Load the previous save.")
        plain = {name: value for name, value in state.items() if name not in tensors}
        if best := self.best:
            halved = dict(trainer.model.named_parameters()) if compact else {}
            tensors |= prefixed("best", {name: x.half() if name in halved else x for name, x in best.weights.items()})
        index = {
            "number": number,
            "versions": {name: _version(name) for name in PACKAGES},
            **self.describe(),
            "call": self.call,
            "changes": self.changes,
            "init": self.began_from,
            "best": best and {"update": best.update, "error": best.error},
            "past": self.held_out.past,
            "frozen": [name for name, weight in trainer.model.named_parameters() if not weight.requires_grad],
            **{section: under(section, plain) or None for section in SECTIONS},
        }
        if replay:
            parts, files = increments.save_replay(trainer.replay, folder, number)
            index["replay"] |= parts
        for update, data in self.kept.items() if replay else ():
            if (name := _kept_name(update)) in folder.index.get("files", {}):
                files[name] = folder.index["files"][name]
            elif data or (self.home and name in self.home.index["files"]):
                files |= folder.write(name, data or self.home.read(name))  # type: ignore[union-attr]
        if self.held_out.watched and not compact:
            if (name := _validation_name(self.held_out.past)) in folder.index.get("files", {}) and folder.is_whole(
                name
            ):
                files[name] = folder.index["files"][name]
            else:
                arrays = offline.to_arrays(self.held_out.watched, *self._spaces)
                files |= folder.write(name, safetensors.numpy.save(arrays))
        files |= folder.write(f"state-{number:06}.safetensors", _serialised(tensors))
        index["metrics"], metrics = increments.save_metrics(trainer.rows, folder, number)
        folder.commit(index | {"files": files | metrics})
        if folder is self.home:
            self.kept = _kept_in(folder)

    def _restore(self, folder: RunFolder, replay: bool, salvage: bool) -> None:
        trainer, index = self.trainer, folder.index
        state = migrations.tensors(read_state(folder), index, trainer.model)
        for section in SECTIONS:
            state |= prefixed(section, index[section] or {})
        if index["counters"]["steps"] and under("statistics/0", state).keys() != trainer.collector.statistics[0].keys():
            warnings.warn(
                f"{folder.path} does not hold the statistics of the same wrappers as this environment has, such as "
                "NormalizeObservation, so the model may misread it. Pass the environment that it was trained on. If "
                "the run is older than saved statistics, train it for a while before you evaluate it.",
                stacklevel=2,
            )
        trainer.load_state_dict(state, replay and bool(index["replay"]))
        if replay and index["replay"]:
            increments.restore_replay(trainer.replay, folder)
        for name in index.get("frozen", ()):
            trainer.model.get_parameter(name).requires_grad_(False)
        if (name := _validation_name(past := index.get("past", 0))) in index["files"]:
            arrays = safetensors.numpy.load(folder.read(name))
            self.held_out = offline.HeldOut(offline.from_arrays(arrays, *self._spaces), past)
        if best := index.get("best"):
            self.best = Best(best["update"], best["error"], under("best", state))
        trainer.rows = folder.read_rows(salvage or not replay)
        self.kept, self.began_from, self.changes = _kept_in(folder), index.get("init"), list(index["changes"])


def read_state(folder: RunFolder) -> dict[str, Any]:
    return safetensors.torch.load(folder.read(f"state-{folder.index['number']:06}.safetensors"))


def _serialised(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: value.to("cpu", copy=True).contiguous() for name, value in tensors.items()})


def _validation_name(past: int) -> str:
    """An older run gains its past in a new file, so that a save which is cut short leaves the old one whole."""
    return f"validation-000001{f'-{past}' if past else ''}.safetensors"


def _kept_name(update: int) -> str:
    return f"kept-{update:06}.safetensors"


def _kept_in(folder: RunFolder) -> dict[int, bytes | None]:
    return {int(name[5:].partition(".")[0]): None for name in folder.index["files"] if name.startswith("kept-")}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # run from a checkout that was never installed
        return None

"""The state that panels observe: the experiment, the thread that trains it, and where its runs are kept."""

import contextvars
import json
import re
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import traitlets

from workbench.envs import make_env
from workbench.experiment import Experiment
from workbench.models.observations import Observations
from workbench.models.parts import PARTS
from workbench.models.registry import CLASSES, MODELS, PRESETS
from workbench.runs.folder import INDEX, RunFolder
from workbench.settings import UNSAVED, WIDTHS

RUNS, COPY = "runs", "copy"
SECONDS_BETWEEN_SAVES = 20


class Worker(traitlets.HasTraits):
    """Runs `work` on a thread. `work` should return soon after `stopping` is set. Its exception is kept as `error`."""

    running = traitlets.Bool()

    def __init__(self, work: Callable[[], object]) -> None:
        self.stopping, self._work, self._lock = threading.Event(), work, threading.RLock()
        self.error: Exception | None = None
        self._thread: threading.Thread | None = None
        # The thread speaks for the cell that made it. Else its widgets would answer to a page that may be reloaded.
        self._context = contextvars.copy_context()

    def start(self) -> None:
        with self._lock:
            if not self.running:
                self.stopping.clear()
                self.error, self.running = None, True
                self._thread = threading.Thread(
                    None, self._context.copy().run, "workbench-panel", [self._run], daemon=True
                )
                self._thread.start()

    def stop(self) -> None:
        """Ask the work to stop, and wait until it has."""
        with self._lock:
            self.stopping.set()
            if self._thread is not None:
                self._thread.join()

    def _run(self) -> None:
        try:
            self._work()
        except Exception as error:
            self.error = error
        finally:
            self.running = False


class Session(Worker):
    """An experiment and its training. Runs are kept in `folder` as `<environment>/<preset>-<number>`."""

    revision = traitlets.Int()  # rises when another run is opened, and when training has changed this one
    elapsed = traitlets.Float()  # the seconds trained since Start, set about once a second
    opening = traitlets.Bool()

    def __init__(self, experiment: Experiment | None = None) -> None:
        super().__init__(self._train)
        self.seconds, self.env, self.preset, self.presets = 180.0, "", "", list[str]()
        self.folder: Path | None = None
        self.options: dict[str, Any] = {}
        self.opened: dict[tuple[str, str], Experiment] = {}  # by environment and preset, with the latest last
        self.copies = weakref.WeakKeyDictionary[Experiment, Path]()  # of experiments that have no folder
        self._current: Any = experiment  # or the error that kept it from opening
        self._totals = 0, 0

    @property
    def experiment(self) -> Experiment:
        if isinstance(self._current, Exception):
            raise self._current
        return self._current

    def configure(self, folder: Path | None, options: dict[str, Any], experiment: Experiment | None) -> None:
        """With no `experiment`, `open` comes next."""
        if (folder, options) != (self.folder, self.options):
            self.opened.clear()
            self.copies.clear()
        self.folder, self.options, self._current, self.env = folder, options, experiment, ""
        if experiment is not None:
            self.announce()

    def open(self, env: str, preset: str = "", afresh: bool = False) -> None:
        """Stop, and move to the run of `env` and `preset`: by default, of the preset that it had last."""
        with self._lock:
            self.stop()
            self._open(env, preset, afresh)

    def held(self, path: Path) -> Experiment | None:
        """The experiment that it has open in that folder."""
        candidates = [self._current, *self.opened.values()]
        return next((exp for exp in candidates if isinstance(exp, Experiment) and exp.folder == path), None)

    def forget(self, path: Path) -> None:
        """Let go of a run that has been deleted, so that nothing saves it again."""
        exp = self.held(path)
        for key in [key for key, other in self.opened.items() if other is exp]:
            self.opened.pop(key).close()
        if not self.running and self.env and exp is self._current:
            self.open(self.env, self.preset)
        elif not self.running and (exp is self._current or path in self.copies.values()):
            self.announce()

    def experiments(self) -> dict[str, Experiment]:
        """Those of this environment by preset, with any that is only on the disk so far."""
        for preset in self.presets if self.env else ():
            if (self.env, preset) not in self.opened and saved_at(self._latest(preset)):
                self.opened = {(self.env, preset): self._make(preset)} | self.opened
        return {preset: exp for (env, preset), exp in self.opened.items() if env == self.env}

    def announce(self, always: bool = True) -> None:
        """Tell the observers. Unless `always`, only if something else has trained the experiment."""
        totals = (self._current.steps, self._current.updates) if isinstance(self._current, Experiment) else (0, 0)
        if always or (totals != self._totals and not self.running):
            self._totals = totals
            self.revision += 1

    def _open(self, env: str, preset: str, afresh: bool = False) -> None:
        failed = self.error is not None
        self.env, self.preset, self.error, self.opening = env, preset, None, True
        try:
            if not preset:
                self.presets = []  # in case the next line fails
                self.presets = presets_for(env, self.options)
                used = [name for other, name in reversed(self.opened) if other == env]
                self.preset = used[0] if used else max(self.presets, key=lambda name: saved_at(self._latest(name)))
            if (exp := self.opened.get(key := (env, self.preset))) is not None and (afresh or exp.is_behind):
                if exp.steps and not exp.is_behind and (failed or saved_at(exp.folder)):  # else it was deleted
                    exp.save()  # in case its last save failed
                self.opened.pop(key).close()
            exp = self.opened.pop(key) if key in self.opened else self._make(self.preset, afresh)
            self._current = self.opened[key] = exp
        except Exception as error:
            self._current = error
        finally:
            self.opening = False
        self.announce()

    def _make(self, preset: str, afresh: bool = False) -> Experiment:
        path, seed = self._latest(preset, afresh), 0
        if path is not None:  # each new run has the next seed
            seed = RunFolder(path).index["settings"]["seed"] if saved_at(path) else int(path.name.split("-")[-1]) - 1
        return Experiment(self.env, **{"seed": seed, **self.options, "preset": preset, "folder": path})

    def _latest(self, preset: str, afresh: bool = False) -> Path | None:
        """The folder with the highest number, or the next. Other options make another run, so they are in the name."""
        if self.folder is None:
            return None
        given = {name: value for name, value in self.options.items() if name not in ("preset", *UNSAVED)}
        text = json.dumps(given, sort_keys=True, default=lambda x: getattr(x, "__name__", callable(x) or str(x)))
        stem = f"{preset}-{zlib.crc32(text.encode()):08x}" if given else preset
        path = numbered(self.folder, self.env, stem, afresh)
        index = {} if afresh or path.exists() else RunFolder(self.folder).index
        is_this_run = index and (index["env"]["name"], preset_of(index)) == (self.env, preset)
        return self.folder if is_this_run else path

    def _train(self) -> None:
        if self.env and (isinstance(self._current, Exception) or self._current.is_behind):
            self._open(self.env, self.preset)
        exp, started = self.experiment, time.monotonic()
        save = paced(self._save, every=SECONDS_BETWEEN_SAVES, share=0.01)

        def after_each_step() -> None:
            if self.stopping.is_set():
                exp.stop(wait=False)
            elif (elapsed := time.monotonic() - started) >= self.elapsed + 1:
                save()
                self.elapsed = elapsed

        try:
            self.elapsed = 0
            exp.train(seconds=self.seconds, progress=False, advise=False, callback=after_each_step)
        finally:
            if exp.folder is None:  # else `train` has saved
                self._save()
            self.announce()

    def _save(self) -> None:
        if (exp := self.experiment).folder is not None:
            exp.save()
        elif self.folder is not None and (exp.steps or exp.updates):
            path = self.copies.get(exp) or numbered(self.folder, exp.title.removeprefix("Experiment on "), COPY, True)
            exp.save(path)
            self.copies[exp] = path


def presets_for(env: str, options: dict[str, Any]) -> list[str]:
    """The Model menu, best first: the first preset of each model that suits the observations."""
    if "preset" in options:
        return [options["preset"]]
    pixels = {"pixels": True} if options.get("pixels") else {}
    with make_env(env, **{**(options.get("env_options") or {}), **pixels}) as made:
        observations = Observations(made.observation_space, options.get("key_kinds") or {})
    menu = [model for model in CLASSES if model is not MODELS["rssm"]] or CLASSES  # the paper's takes hours
    dreamer, *others = (next(iter(model.presets)) for model in menu if model.suits(observations))
    describes_networks = options.keys() & {"model", "size", "image_net", *WIDTHS, *PARTS}
    return [dreamer, *others] if describes_networks else [*others, dreamer]


def preset_label(name: str) -> str:
    is_other = name in PRESETS and "model" in PRESETS[name].presets[name]
    return f"{name} ({'not ' * is_other}DreamerV3)"


def preset_of(index: dict[str, Any]) -> str:
    """Of a saved run. One that does not say is taken to have the default."""
    return str((index.get("call") or {}).get("preset", next(iter(PRESETS))))


def numbered(root: Path, env: str, stem: str, new: bool) -> Path:
    """`root/env/stem-<number>`, of the run with the highest number so far, or a `new` one."""
    parent, stem = root / folder_name(env), folder_name(stem)
    endings = [path.name.removeprefix(f"{stem}-") for path in parent.glob(f"{stem}-*")]
    highest = max((int(ending) for ending in endings if ending.isdecimal()), default=0)
    is_gone = not any((parent / f"{stem}-{highest}").glob("state-*"))  # a deleted run may leave the user's files
    return parent / f"{stem}-{highest + (new or is_gone)}"


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", str(name))[:80].strip(".-") or "unnamed"


def saved_at(path: Path | None) -> float:
    """0 where there is no run."""
    return (path / INDEX).stat().st_mtime if path is not None and (path / INDEX).exists() else 0.0


def paced(job: Callable[[], object], every: float, share: float) -> Callable[[], None]:
    """`job`, skipped unless `every` seconds have passed and it stays within its `share` of the time."""
    due = time.monotonic() + every

    def run() -> None:
        nonlocal due
        if (started := time.monotonic()) >= due:
            job()
            due = started + max(every, (time.monotonic() - started) / share)

    return run

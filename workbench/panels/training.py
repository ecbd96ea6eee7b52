"""Start and stop training, and watch the curves, the reconstructions and a dream."""

import contextlib
import html
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.checks import checked_number
from workbench.experiment import Experiment, Folder
from workbench.panels.base import Panel, Runner, button, menu, note, replaced_panels, row
from workbench.panels.picker import EnvironmentPicker
from workbench.panels.progress import Progress
from workbench.panels.run_folders import RUNS, PanelRuns, next_folder, short_path
from workbench.panels.stage import export_buttons
from workbench.runs.folder import RunFolder

SECONDS_BETWEEN_SAVES = 20


class TrainingPanel(Panel):
    """Train in the background for `seconds` at each press of Start, and keep the runs in `folder`.

    `source` is an `EnvironmentPicker`, or an `Experiment`. With a picker, each environment and model has its own run,
    made with `options`, which carries on in a later kernel. An experiment is saved in its own folder or, if it has
    none, as a copy. With `folder=None`, the panel writes no run.
    """

    def __init__(
        self,
        source: Experiment | EnvironmentPicker,
        seconds: float = 180,
        *,
        folder: Folder | None = RUNS,
        **options: Any,
    ) -> None:
        if not isinstance(source, Experiment | EnvironmentPicker):
            raise TypeError(f"TrainingPanel needs an Experiment or an EnvironmentPicker, not {source!r}.")
        if isinstance(source, Experiment) and source.folder and folder not in (RUNS, None):
            options["folder"] = folder
        if options and isinstance(source, Experiment):
            raise TypeError(f"Give {', '.join(options)} to Experiment(...); this panel does not change an experiment.")
        seconds = checked_number("seconds", seconds, float)
        self.folder = None if folder is None else RunFolder(folder).path
        super().__init__()
        self._source, self._runs = source, PanelRuns(self.folder, options)
        self._copy: Path | None = None  # of an experiment that has no folder
        self._lock, self._switching, self._rested = threading.RLock(), False, ""
        self.followers: dict[Panel, Callable[[], object]] = {}
        self._successor: TrainingPanel | None = None
        for earlier in replaced_panels():
            if isinstance(earlier, TrainingPanel) and earlier._successor is None:
                earlier._successor, self.followers = self, earlier.followers
                if (earlier.folder, earlier._runs.options) == (self.folder, options):
                    self._runs, self._copy = earlier._runs, earlier._copy if earlier._source is source else None
                break

        self._runner = Runner(self, self._train, "Start training")
        self._seconds = widgets.FloatText(seconds, step=30, layout={"width": "80px"})
        self._status, self._where = widgets.HTML().add_class("wb-status"), widgets.HTML().add_class("wb-where")
        self._model, self._progress = menu("Model", {}, "260px"), Progress(self)
        choices = [self._model] * isinstance(source, EnvironmentPicker)
        if choices and self.folder is not None:
            choices.append(button(self, "Start afresh", "plus", self._start_afresh))
        controls = row(self._runner.widget, note("for"), self._seconds, note("seconds"), *choices)
        export = export_buttons(self, "training", lambda: (self._progress.view(), None))
        body = [self._status, self._where, self._progress.widget, row(export, self._progress.more)]
        self._body = widgets.VBox([*body, self._progress.others]).add_class("wb-body")
        self.set_children(controls, self._body)
        self._model.observe(self._model_chosen, "value")
        try:
            self._switch()
        except Exception:  # a run that does not open must leave a way to start afresh
            if isinstance(source, Experiment) or not self._runs.is_saved(source.value, self._model.value):
                raise
        if isinstance(source, EnvironmentPicker):
            source.on_change(self.guarded(lambda _: self._switch()))

    @property
    def experiment(self) -> Experiment:
        """The experiment of the environment and the model that are chosen now."""
        if self._successor is not None:  # panels further down still hold this one
            return self._successor.experiment
        if self.failure is not None:
            raise self.failure
        return self._progress.experiment

    @property
    def experiments(self) -> dict[str, Experiment]:
        """The picked environment's experiment for each model that the menu has been on, by its preset."""
        return self._runs.opened(self._source.value) if isinstance(self._source, EnvironmentPicker) else {}

    def start(self) -> None:
        """Press Start. Training goes on in the background; `stop` ends it."""
        self._runner.start()

    def snapshot(self) -> bytes:
        return self._progress.png()

    def catch_up(self) -> None:
        """A cell may have trained the experiment."""
        if self.failure is None and not self._runner.running and self._rested != self._progress.totals():
            self.guarded(self._switch)(self._model.value)

    # Choosing the run.

    def _model_chosen(self, change: Any) -> None:
        self.guarded(self._switch)(change.new)

    def _start_afresh(self) -> None:
        self._switch(self._model.value, afresh=True)
        self.start()

    def _switch(self, preset: str | None = None, afresh: bool = False) -> None:
        """Stop, and show the picked environment's run of `preset`: by default, of the one that it had last."""
        if self.closed:
            return
        with self._lock, self._refreshing_followers():
            self._switching = True
            try:
                self.stop()
                self._open(preset, afresh)
            finally:
                self._switching = False

    def _open(self, preset: str | None, afresh: bool = False) -> None:
        with self.replacing(self._body):
            self._status.value = "Opening the run…"
            if isinstance(source := self._source, EnvironmentPicker):
                if preset is None:
                    self._offer([], None)
                    presets = self._runs.presets(source.value)
                    self._offer(presets, preset := self._runs.last_used(source.value, presets))
                source = self._runs.open(source.value, preset, afresh)
            self._progress.show(source)
            self._rest()

    def _offer(self, presets: list[str], chosen: str | None) -> None:
        self._model.unobserve(self._model_chosen, "value")
        self._model.options = {f"{name} ({'not ' * (name == 'grid')}DreamerV3)": name for name in presets}
        self._model.value = chosen
        self._model.observe(self._model_chosen, "value")

    @contextlib.contextmanager
    def _refreshing_followers(self) -> Iterator[None]:
        """Also after an error, since what they show is then out of date."""
        try:
            yield
        finally:
            for panel, refresh in list(self.followers.items()):
                if panel.closed:
                    self.followers.pop(panel, None)
                elif not self._switching:
                    refresh()

    # Training it.

    def _train(self, stopping: threading.Event) -> None:
        seconds = checked_number("seconds", self._seconds.value, float)
        with self._refreshing_followers():
            if self.failure is not None or self._progress.experiment.is_behind:
                self._open(self._model.value)
            self._seconds.disabled = True
            try:
                self._train_for(seconds, stopping)
            finally:
                self._seconds.disabled = False
                self._progress.draw()
                self._rest()

    def _train_for(self, seconds: float, stopping: threading.Event) -> None:
        exp, progress, started = self._progress.experiment, self._progress, time.monotonic()

        def report() -> None:
            left = f"{max(0, started + seconds - time.monotonic()):.0f} s left"
            self._status.value = f"Training on {exp.agent.device}: {progress.totals()}, {left}"

        may_play = exp.settings.envs > 1  # a lone environment may be a robot, whose episode that would cut short
        jobs = [
            _paced(self._save, every=SECONDS_BETWEEN_SAVES, share=0.01),
            _paced(lambda: progress.compare(may_play), every=3, share=0.04),
            _paced(progress.draw_curves, every=2, share=0.01),
            lambda: progress.draw_frames(time.monotonic() - started),
            report,
        ]
        tick = _paced(lambda: [job() for job in jobs], every=1)  # all at once, since each repaint takes a core

        def between_updates() -> None:
            if stopping.is_set():
                exp.stop()
            tick()

        report()
        advised, exp._advised = exp._advised, None
        try:
            exp.train(seconds=seconds, progress=False, callback=between_updates)
        finally:
            exp._advised = advised
            if exp.folder is None:  # else `train` has saved
                self._save()
        progress.compare()

    def _save(self) -> None:
        exp = self._progress.experiment
        if exp.folder is not None:
            exp.save()
        elif self.folder is not None and exp.steps:
            path = self._copy or next_folder(self.folder, exp.title.removeprefix("Experiment on "))
            exp.save(path)
            self._copy = path
        self._say_where()

    def _rest(self) -> None:
        self._rested = self._progress.totals()
        stopped = f"Stopped at {self._rested}. Start training carries on from there."
        self._status.value = stopped if self._progress.experiment.steps else "Ready. The model is untrained."
        self._say_where()

    def _say_where(self) -> None:
        def code(path: Path) -> str:
            return f"<code>{html.escape(short_path(path))}</code>"

        if (folder := self._progress.experiment.folder) is not None:
            index = RunFolder(folder).index
            saved = f"Saved in {code(folder)}, at {index.get('counters', {}).get('steps', 0):,} steps."
            self._where.value = saved if index else f"It will be saved in {code(folder)}."
        elif self.folder is None:
            self._where.value = "Nothing is saved, as <code>folder</code> is None."
        elif self._copy is None:
            self._where.value = f"This experiment has no folder, so a copy will be saved under {code(self.folder)}."
        else:
            advice = "To carry on in another kernel, give that to <code>Experiment</code> as its <code>folder</code>."
            self._where.value = f"A copy is saved in {code(self._copy)}. {advice}"


Source = Experiment | TrainingPanel


def check_source(kind: type, source: object) -> None:
    if not isinstance(source, Experiment | TrainingPanel):
        raise TypeError(f"{kind.__name__} needs an Experiment or a TrainingPanel, not {source!r}.")


def experiment_of(source: Source) -> Experiment:
    return source if isinstance(source, Experiment) else source.experiment


def follow(panel: Panel, source: Source, refresh: Callable[[], object]) -> None:
    """Refresh `panel`, while it is open, whenever a `TrainingPanel` stops or moves to another run."""
    if isinstance(source, TrainingPanel):
        source.followers[panel] = panel.guarded(refresh)


def _paced(job: Callable[[], object], every: float, share: float = 1) -> Callable[[], None]:
    """`job`, skipped unless `every` seconds have passed and it stays within its `share` of the time."""
    due = time.monotonic() + every

    def run() -> None:
        nonlocal due
        if (started := time.monotonic()) >= due:
            job()
            due = started + max(every, (time.monotonic() - started) / share)

    return run

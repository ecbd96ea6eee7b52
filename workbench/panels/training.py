"""Start and stop training, and watch the curves and the reconstructions."""

import html
import threading
import time
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import numpy as np

from workbench.experiment import Experiment
from workbench.panels import charts
from workbench.panels.base import Panel, Runner, note, replaced_panels, row
from workbench.panels.comparison import Comparison, FrameRow
from workbench.panels.picker import EnvironmentPicker
from workbench.training.episode import Episode
from workbench.training.settings import checked_number

FRAMES_PER_SECOND = 10
SHARE_OF_TIME = 0.025  # that each kind of redrawing may take from training
PREVIEW_STEPS = 150


class TrainingPanel(Panel):
    """Train in the background for `seconds` at each press of Start.

    `source` is an `Experiment`, or an `EnvironmentPicker` whose choice gets one, made with `options`. Each
    environment keeps its experiment, also when the cell is run again with the same `options`.
    """

    def __init__(self, source: Experiment | EnvironmentPicker, seconds: float = 180, **options: Any) -> None:
        if not isinstance(source, Experiment | EnvironmentPicker):
            raise TypeError(f"TrainingPanel needs an Experiment or an EnvironmentPicker, not {source!r}.")
        if options and isinstance(source, Experiment):
            raise TypeError(f"Give {', '.join(options)} to Experiment(...); this panel does not change an experiment.")
        seconds = checked_number("seconds", seconds, float)
        super().__init__()
        self._source, self._options = source, options
        self._experiments: dict[str, Experiment] = {}
        self._callbacks: list[Callable[[], object]] = []
        self._successor: TrainingPanel | None = None
        for earlier in replaced_panels():
            if isinstance(earlier, TrainingPanel) and earlier._successor is None:
                earlier._successor, self._callbacks = self, earlier._callbacks
                if earlier._options == options:
                    self._experiments = earlier._experiments
                break

        self._runner = Runner(self, self._train, "Start training")
        self._seconds = widgets.BoundedFloatText(seconds, min=0, max=1e9, step=30, layout={"width": "80px"})
        self._status = widgets.HTML().add_class("wb-status")
        self._facts, self._curves, self._traces, self._frames = (*(widgets.HTML() for _ in range(3)), FrameRow())
        controls = row(self._runner.widget, note("for"), self._seconds, note("seconds"), self._status)
        self.set_children(controls, self._frames.widget, self._traces, self._curves, self._facts)
        self._show_experiment()
        if isinstance(source, EnvironmentPicker):
            source.on_change(self.guarded(self._follow_picker))

    @property
    def experiment(self) -> Experiment:
        """The experiment of the environment that is picked now."""
        if self._successor is not None:  # panels further down still hold this one
            return self._successor.experiment
        if isinstance(self._source, Experiment):
            return self._source
        if (name := self._source.value) not in self._experiments:
            self._experiments[name] = Experiment(name, **self._options)
        return self._experiments[name]

    def start(self) -> None:
        """Press Start. Training goes on in the background; `stop` ends it."""
        self._runner.start()

    def snapshot(self) -> bytes:
        title = f"{repr(self._shown).splitlines()[0]}: {self._totals()}"
        frames = self._comparison.frames(self._comparison.length // 2)
        return charts.to_png(title, self._comparison.traces[:4] + self._charts(), frames)

    def _follow_picker(self, _: str) -> None:
        if not self.closed:
            self.stop()
            self._show_experiment()

    def _show_experiment(self) -> None:
        self._shown = self.experiment
        self._episode: Episode | None = None
        self._errors: dict[int, float] = {}
        self._compare()
        self._rest()

    def _rest(self) -> None:
        self._draw_curves()
        self._frames.show(self._comparison.frames(self._comparison.length // 2))
        self._status.value = f"Stopped at {self._totals()}." if self._shown.steps else "Ready. The model is untrained."
        self._facts.value = f'<pre class="wb-note">{html.escape(repr(self._shown).rsplit(chr(10), 1)[0])}</pre>'
        for callback in self._callbacks:
            callback()

    def _train(self, stopping: threading.Event) -> None:
        if self.experiment is not self._shown:  # making it failed before, and says why again if it still does
            self._show_experiment()
        experiment, seconds, started = self._shown, self._seconds.value, time.monotonic()

        def play() -> None:
            elapsed = time.monotonic() - started
            self._frames.show(self._comparison.frames(int(elapsed * FRAMES_PER_SECOND) % self._comparison.length))
            left = f"{max(0, seconds - elapsed):.0f} s left"
            self._status.value = f"Training on {experiment.agent.device}: {self._totals()}, {left}"

        jobs = [_paced(play, 1 / FRAMES_PER_SECOND), _paced(self._draw_curves, 1), _paced(self._compare, 2)]

        def between_updates() -> None:
            if stopping.is_set():
                experiment.stop()
            for job in jobs:
                job()

        try:
            experiment.train(seconds=seconds, progress=False, callback=between_updates)
            self._compare()
        finally:
            self._rest()

    def _compare(self) -> None:
        """Images come from one fixed game of random play; vectors, which cost little, from the agent's latest."""
        if not self._shown.agent.observations.images:
            self._episode = self._shown.record(PREVIEW_STEPS)
        elif self._episode is None:
            self._episode = self._shown.record(PREVIEW_STEPS, policy="random")
        self._comparison = Comparison(self._shown, self._episode)
        if self._shown.updates:
            self._errors[self._shown.steps] = self._comparison.relative_error
        self._traces.value = charts.to_html(self._comparison.traces[:4]) if self._comparison.traces else ""

    def _draw_curves(self) -> None:
        self._curves.value = charts.to_html(self._charts())

    def _charts(self) -> list[charts.Chart]:
        metrics = self._shown.metrics
        metrics["decoder"] = metrics.filter(like="loss/obs/").sum(axis=1, min_count=1)

        def curve(title: str, column: str) -> charts.Chart:
            rows = metrics.reindex(columns=["step", column]).dropna().to_numpy(float)
            return charts.Chart(title, rows[:, 0], {title: rows[:, 1]})

        errors = {"error": np.array(list(self._errors.values()))}
        return [
            curve("Score", "score"),
            curve("Reconstruction loss", "decoder"),
            curve("Dynamics loss", "loss/dyn"),
            charts.Chart("Relative error", np.array(list(self._errors)), errors),
        ]

    def _totals(self) -> str:
        return f"{self._shown.steps:,} steps, {self._shown.updates:,} updates"


def _paced(job: Callable[[], None], interval: float) -> Callable[[], None]:
    """`job`, skipped unless `interval` seconds have passed and it stays within its share of the time."""
    due = 0.0

    def run() -> None:
        nonlocal due
        if (started := time.monotonic()) >= due:
            job()
            due = started + max(interval, (time.monotonic() - started) / SHARE_OF_TIME)

    return run

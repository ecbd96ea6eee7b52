"""Scrub through an episode: what happened, what the model made of it, and the difference."""

import itertools

import ipywidgets as widgets

from workbench.experiment import Experiment
from workbench.panels import charts
from workbench.panels.base import Panel, note, row
from workbench.panels.comparison import Comparison, FrameRow
from workbench.panels.training import TrainingPanel

TRACES_PER_PAGE = 8


class ReconstructionViewer(Panel):
    """A fresh episode of up to `steps`, beside its reconstruction. Given a `TrainingPanel`, it follows that panel."""

    def __init__(self, source: Experiment | TrainingPanel, steps: int = 300) -> None:
        if not isinstance(source, Experiment | TrainingPanel):
            raise TypeError(f"ReconstructionViewer needs an Experiment or a TrainingPanel, not {source!r}.")
        super().__init__()
        self._source, self._steps, self._seeds = source, steps, itertools.count(1)
        self._policy = widgets.Dropdown(
            options={"the agent": "agent", "random actions": "random"}, layout={"width": "140px"}
        )
        self._page = widgets.Dropdown(layout={"width": "140px"})
        self._step = widgets.IntSlider(description="Step", style={"description_width": "initial"})
        self._step.layout.width = "min(600px, 80%)"
        self._play = widgets.Play(interval=100, show_repeat=False)
        widgets.jslink((self._play, "value"), (self._step, "value"))
        again = widgets.Button(description="New episode", icon="refresh")
        self._status, self._traces, self._frames = widgets.HTML().add_class("wb-status"), widgets.HTML(), FrameRow()
        controls = row(again, note("played by"), self._policy, self._page, self._status)
        self.set_children(controls, self._frames.widget, self._traces, row(self._play, self._step))
        self._record()

        record = self.guarded(self._record)
        again.on_click(record)
        self._policy.observe(record, "value")
        self._page.observe(self._draw, "value")
        self._step.observe(self._draw, "value")  # not guarded: a snapshot at each step would make scrubbing lag
        if isinstance(source, TrainingPanel):
            source._callbacks.append(lambda: self.closed or record())

    def snapshot(self) -> bytes:
        title = f"Step {self._step.value}. {self._status.value}"
        return charts.to_png(title, self._visible_traces(), self._comparison.frames(self._step.value))

    def _record(self, *_: object) -> None:
        experiment = self._source if isinstance(self._source, Experiment) else self._source.experiment
        episode = experiment.record(self._steps, next(self._seeds), self._policy.value)
        self._comparison = comparison = Comparison(experiment, episode)
        count = len(comparison.traces)
        firsts = range(0, count, TRACES_PER_PAGE)
        self._page.options = {f"values {i + 1}–{min(i + TRACES_PER_PAGE, count)}": i for i in firsts}
        self._page.layout.display = None if count > TRACES_PER_PAGE else "none"
        self._step.max = self._play.max = len(episode)
        self._step.value = len(episode) // 2
        self._status.value = (
            f"After {experiment.updates:,} updates, the relative error is {comparison.relative_error:.2f}."
            if experiment.updates
            else "The model is untrained, so there is little to see yet."
        )
        self._draw()

    def _visible_traces(self) -> list[charts.Chart]:
        return self._comparison.traces[self._page.value or 0 :][:TRACES_PER_PAGE]

    def _draw(self, *_: object) -> None:
        step = min(self._step.value, self._comparison.length - 1)  # the browser may lag behind a new episode
        self._frames.show(self._comparison.frames(step))
        self._traces.value = charts.to_html(self._visible_traces(), step) if self._comparison.traces else ""

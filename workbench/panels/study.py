"""Compare run folders, live or finished. `workbench.compare` gives the same as tables and a figure."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.panels.base import Panel, menu, warnings
from workbench.panels.session import Worker
from workbench.panels.stage import data_url
from workbench.studies.groups import last_saves
from workbench.studies.study import Study, compare
from workbench.views.view import to_png

SECONDS_BETWEEN_READS = 10


class StudyPanel(Panel):
    """`workbench.compare`, with controls; it takes the same arguments. `study` is the result on show."""

    def __init__(
        self,
        runs: Any,
        x: str = "steps",
        metric: str = "score",
        *,
        points: int = 20,
        published: Path | None = None,
        frames_per_step: int | None = None,
    ) -> None:
        self._runs = runs = list(runs) if isinstance(runs, Iterator) else runs
        self._published, self._saves = published, last_saves(runs)
        self._compare = functools.partial(compare, runs, points=points, frames_per_step=frames_per_step, warn=False)
        study = self._compare(x, metric, published=published)
        super().__init__()
        self._metric, self._x = menu("Show", []), menu("by", {"steps": "steps", "wall time": "seconds"}, 130, value=x)
        self._figure, self._table = widgets.Image(format="png").add_class("wb-study"), widgets.HTML()
        self._reader = Worker(self._keep_reading)
        self.controls.children = [self._metric, self._x, self.start_and_stop(self._reader, "Follow live runs", "Stop")]
        self.body.children = [self._figure, self._table]
        self._show(study)
        self.on_edit(self.refresh, self._metric, self._x)

    def refresh(self) -> None:
        """Read the folders again."""
        with self.drawing(), self.replacing(self.body):
            choice = self._x.value, self._metric.value
            self._show(self._compare(*choice, published=self._published if choice == ("steps", "score") else None))

    def catch_up(self) -> None:
        """Redraw if a cell has trained a run or added one."""
        with contextlib.suppress(OSError):  # the folder is gone
            if (saves := last_saves(self._runs)) != self._saves:
                self._saves = saves
                self.attempt(self.refresh)

    def snapshot(self) -> bytes:
        return bytes(self._figure.value)

    def _keep_reading(self) -> None:
        while not self._reader.stopping.is_set():
            self.refresh()
            self.update_snapshot()
            self._reader.stopping.wait(SECONDS_BETWEEN_READS)

    def _show(self, study: Study) -> None:
        self.study, self._figure.value = study, to_png(study.figure())
        self._metric.options = tuple(dict.fromkeys([*self._metric.options, *study.metrics]))
        self._metric.value = study.metric
        table = study.table[["env", "group", "seeds", study.x, "iqm", "low", "high"]]
        table = table.rename(columns={study.x: f"at {study.x}", "iqm": f"{study.metric} (interquartile mean)"})
        shown = table.to_html(index=False, border=0, na_rep="–", float_format=_number) + warnings(study.notes)
        files = {"csv": data_url("text/csv", study.to_csv().encode()), "png": data_url("image/png", self.snapshot())}
        links = (f'<a download="study.{kind}" href="{url}">Download {kind.upper()}</a>' for kind, url in files.items())
        self._table.value = f"{shown}<p>{''.join(links)}</p>"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

"""List the saved runs, and look into any of them."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import pandas as pd

from workbench.checks import check_names
from workbench.experiment import Experiment, Folder
from workbench.models.parts import PARTS
from workbench.panels.base import Panel, code, column, menu, open_panels, refill, row, short_path
from workbench.panels.episodes import DreamPanel, LatentsPanel
from workbench.panels.session import RUNS, preset_of, saved_at
from workbench.panels.training import TrainingPanel
from workbench.runs.folder import INDEX, RunFolder
from workbench.training.trainer import LAST_GAMES
from workbench.views.metrics import progress
from workbench.views.view import View, counted

_SECONDS_IN = {"days": 86_400, "hours": 3600, "minutes": 60}


def saved_runs(folder: Folder = RUNS) -> pd.DataFrame:
    """A row for each run in `folder`, at any depth, with the one that was saved last at the top.

    The columns are `folder`, `env`, `model`, `steps`, `updates`, `score` (the mean of the last ten games), `age` (the
    seconds since the last save) and `problem`, which says why a run cannot be read and is otherwise empty.
    """
    columns = ["folder", "env", "model", "steps", "updates", "score", "age", "problem"]
    return pd.DataFrame(map(_read_run, _saves(folder)), columns=columns).sort_values("age", ignore_index=True)


def _saves(folder: Folder) -> dict[Path, float]:
    paths = (Path(parent) for parent, _, files in os.walk(Path(folder).expanduser()) if INDEX in files)
    return {path: saved_at(path) for path in paths}


def _read_run(path: Path) -> dict[str, Any]:
    facts = {"folder": path, "env": "", "model": "", "age": max(0.0, time.time() - saved_at(path)), "problem": ""}
    try:
        run = RunFolder(path)
        scores, index = [metrics["score"] for metrics in run.metrics() if "score" in metrics], run.index
        facts["env"] = run.labels().get("env") or str(index["env"]["name"] or "a function")
        facts["model"] = "your own" if {"model", "dynamics"} & set(index["parts"]) else preset_of(index)
        facts |= {name: int(index["counters"][name]) for name in ("steps", "updates")}
        facts["score"] = pd.Series(scores[-LAST_GAMES:], dtype=float).mean()
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:  # one run must not hide the others
        facts["problem"] = str(error)
    return facts


class RunBrowser(Panel):
    """The runs in a folder, or in that of a `TrainingPanel`. Any of them can be looked at, trained or deleted.

    `own` is for runs that need your code: `env=`, and parts such as `encoder=`. `table` is what `saved_runs` gives,
    and `experiment` is the run that was opened last, with its replay only if that was to train it.
    """

    def __init__(self, source: Folder | TrainingPanel = RUNS, **own: Any) -> None:
        check_names("keyword", own, ["env", "model", *PARTS])
        folder: Any = (source.folder or RUNS) if isinstance(source, TrainingPanel) else source
        self._root = Path(folder).expanduser().resolve()
        super().__init__()
        self.experiment: Experiment | None = None
        self._opened_path: Path | None = None
        self._training: TrainingPanel | None = None
        self._own, self._opened = own, self.on_close.enter_context(contextlib.ExitStack())
        self._list, self._title, self._run = widgets.HTML(), widgets.HTML(), menu("Run", {}, 420)
        kinds: list[Any] = [("Open dream", "moon-o", DreamPanel), ("Open latents", "th", LatentsPanel)]
        kinds.append(("Train further", "play", TrainingPanel))
        self._buttons = [self.button(label, icon, self._open, kind) for label, icon, kind in kinds]
        self._buttons.append(self.button("Delete…", "trash", self._ask))
        choices = row(self._run, *self._buttons, self.button("Refresh", "refresh", self._read))
        self._question = row()
        self.controls.children = [column(self._list, choices, self._question, self._title)]
        self._read()
        if isinstance(source, TrainingPanel):
            self.observe(source.session, "revision", lambda: self.attempt(self._read))

    def catch_up(self) -> None:
        """Read the folder again if a cell has saved or deleted a run."""
        if _saves(self._root) != self._saves:
            self.attempt(self._read)

    def stop(self) -> None:
        """End the training that Train further has opened."""
        if self._training is not None:
            self._training.stop()

    def _read(self) -> None:
        self._saves = _saves(self._root)
        self.table, chosen = saved_runs(self._root), self._run.value
        lines = [[short_path(run.folder), *_describe(run)] for run in self.table.itertuples()]
        table = pd.DataFrame(lines, columns=["run", "environment", "model", "trained for", "score", "saved"])
        heading = f"holds {counted(len(lines), 'run')}, as of {time.strftime('%H:%M')}."
        rows = table.to_html(index=False, border=0) if lines else ""
        self._list.value = f'The folder {code(short_path(self._root))} {heading}<div class="wb-scroll">{rows}</div>'
        self.stage.show(View(title=f"{short_path(self._root)} {heading}", text=[", ".join(x) for x in lines[:20]]))
        self._run.options = runs = {short_path(path): path for path in self.table["folder"]}
        self._run.value = chosen if chosen in runs.values() else next(iter(runs.values()), None)
        for control in self._run, *self._buttons:
            control.disabled = not runs

    def _ask(self) -> None:
        delete = self.button(f"Delete {short_path(self._run.value)} for good", "trash", self._delete, self._run.value)
        delete.button_style = "danger"
        refill(self._question, [delete, self.button("Keep it", "", refill, self._question, [])])

    def _delete(self, path: Path) -> None:
        refill(self._question, [])
        RunFolder(path).delete()  # which refuses one that is training
        if path == self._opened_path:
            self._close_run()
        for panel in _training_panels():
            if panel is not self._training:
                panel.session.forget(path)
        self._read()

    def _close_run(self) -> None:
        self.body.children, self._title.value, self.experiment = [], "", None
        self._opened_path = self._training = None
        self._opened.close()

    def _open(self, kind: Any) -> None:
        if self._training is not None and self._training.session.running:
            raise RuntimeError("The run below is training. Press its Stop first.")
        self._close_run()
        path = self._run.value
        # A training panel that has this run open shares it, so that neither falls behind the other.
        held = (panel.session.held(path) for panel in _training_panels() if kind is TrainingPanel)
        exp = next((exp for exp in held if exp and not exp.is_behind), None) or self._load(path, kind is TrainingPanel)
        panel = self._opened.enter_context(contextlib.closing(kind(exp)))
        self.experiment, self._opened_path, self.body.children = exp, path, [panel.widget]
        self._title.value = code(short_path(path))
        if kind is TrainingPanel:
            self._training = panel
            panel.observe(panel.session, "revision", self._after_training)
        else:
            self._title.value += f", at {progress(exp.steps, exp.updates)}"

    def _load(self, path: Path, replay: bool) -> Experiment:
        index = RunFolder(path).index
        needed = [*index["parts"], *["env"] * (index["env"]["name"] is None)] if index else []
        if missing := [f"{name}=..." for name in needed if name not in self._own]:
            raise ValueError(f"This run needs code of your own. Pass it: RunBrowser(folder, {', '.join(missing)}).")
        own = {name: self._own[name] for name in needed}
        return self._opened.enter_context(Experiment.load(path, replay=replay, **own))

    def _after_training(self) -> None:
        self.attempt(self._read)
        for panel in _training_panels():
            panel.catch_up()


def _training_panels() -> list[TrainingPanel]:
    return [panel for panel in open_panels if isinstance(panel, TrainingPanel)]


def _describe(run: Any) -> list[str]:
    if run.problem:
        return [run.problem, "", "", "", ""]
    ago = next((f"{run.age // n:.0f} {unit} ago" for unit, n in _SECONDS_IN.items() if run.age >= 2 * n), "just now")
    score = "–" if pd.isna(run.score) else f"{run.score:,.1f}"
    return [run.env, run.model, progress(int(run.steps), int(run.updates)), score, ago]

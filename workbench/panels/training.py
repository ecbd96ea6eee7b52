"""Start and stop training, and watch the curves, the reconstructions and a dream."""

import contextlib
import dataclasses
import math
import weakref
from html import escape
from typing import Any

import ipywidgets as widgets
from pydantic import SkipValidation

from workbench import views
from workbench.checks import Positive, checked
from workbench.data.episode import Episode
from workbench.experiment import Experiment, Folder
from workbench.panels.base import Panel, cell_state, code, column, menu, note, row, short_path, warnings
from workbench.panels.picker import EnvironmentPicker
from workbench.panels.session import RUNS, Session, paced, preset_label
from workbench.panels.stage import Stage
from workbench.runs.folder import RunFolder
from workbench.views.metrics import progress, totals
from workbench.views.view import MAX_TRACES, View, counted, to_png

PREVIEW_STEPS, PREVIEW_STEPS_PER_SECOND = 100, 4
DREAM_START, DREAM_STEPS = 30, 16
MEASURED_STEPS, MEASURED_DREAMS = 10, 8
MAIN_CURVES = 4


class TrainingPanel(Panel):
    """Train in the background for `seconds` at each press of Start, and keep the runs in `folder`.

    `source` is an `EnvironmentPicker`, or an `Experiment`. With a picker, each environment and model has its own run,
    made with `options`, which carries on in a later kernel. An experiment is saved in its own folder or, if it has
    none, as a copy. With `folder=None`, the panel writes no run.
    """

    @checked
    def __init__(
        self,
        source: SkipValidation[Experiment | EnvironmentPicker],
        seconds: Positive = 180,
        *,
        folder: SkipValidation[Folder | None] = RUNS,
        **options: Any,
    ) -> None:
        if not isinstance(source, Experiment | EnvironmentPicker):
            raise TypeError(f"TrainingPanel needs an Experiment or an EnvironmentPicker, not {source!r}.")
        if isinstance(source, Experiment) and source.folder and folder not in (RUNS, None):
            options["folder"] = folder
        if options and isinstance(source, Experiment):
            raise TypeError(f"Give {', '.join(options)} to Experiment(...); this panel does not change an experiment.")
        self.folder = None if folder is None else RunFolder(folder).path
        super().__init__()
        self.session = session = cell_state(Session)
        self._seconds, session.seconds = widgets.FloatText(seconds, step=30, layout={"width": "80px"}), seconds
        self._model, self._afresh = menu("Model", {}, 260), widgets.Button(description="Start afresh", icon="plus")
        self._status, self._facts = widgets.HTML().add_class("wb-status"), widgets.HTML()
        self._where, self._advice, self._dream, self._curves = widgets.HTML(), widgets.HTML(), Stage(), Stage()
        self._all = widgets.Checkbox(description="All metrics", indent=False, layout={"width": "auto"})
        self._episodes = weakref.WeakKeyDictionary[Experiment, tuple[Episode, dict[str, Any]]]()
        self._jobs = [paced(self._preview, every=3, share=0.04), paced(self._draw_curves, every=2, share=0.01)]
        self.observe(session, "running", lambda: self.attempt(self._report, snapshot=False))
        run = [self.start_and_stop(session, "Start training", "Stop"), note("for"), self._seconds, note("seconds")]
        choices = [] if isinstance(source, Experiment) else [self._model, self._afresh][: 1 if folder is None else 2]
        export = row(self.export_buttons("training", lambda: (self._view(), None)), self._all)
        self._results = column(self.stage, self._dream, self._curves)
        self.controls.children = [*run, *choices]
        self.body.children = [self._status, self._where, self._advice, self._results, export, self._facts]

        self._afresh.on_click(lambda _: self._start_afresh())
        self.on_edit(self._draw_curves, self._all)
        self.on_edit(lambda: session.open(session.env, self._model.value), self._model, guard=lambda choose: choose())
        self.observe(self._seconds, "value", lambda: setattr(session, "seconds", self._seconds.value))
        self.observe(session, "opening", lambda: session.opening and self.body.add_class("wb-waiting"))
        self.observe(session, "elapsed", self._tick)
        self.observe(session, "revision", lambda: self.attempt(self._show, snapshot=not session.running))
        session.configure(self.folder, options, source if isinstance(source, Experiment) else None)
        if isinstance(source, EnvironmentPicker):
            self.observe(source.choice, "value", lambda: session.open(source.choice.value))
            session.open(source.value)

    @property
    def experiment(self) -> Experiment:
        """The experiment of the environment and the model that are chosen now."""
        return self.session.experiment

    @property
    def experiments(self) -> dict[str, Experiment]:
        """The picked environment's experiment for each model that the menu has been on or that has a saved run."""
        return self.session.experiments()

    def start(self) -> None:
        """Press Start. Training goes on in the background; `stop` ends it."""
        if not self.closed:
            self.session.start()

    def catch_up(self) -> None:
        """Redraw if something else has trained the experiment."""
        self.session.announce(always=False)

    def snapshot(self) -> bytes:
        return to_png(*(view.figure() for view in (self._view(), self._dream.view) if view.title))

    def _start_afresh(self) -> None:
        if not self.session.running:  # as it is at the second click of two
            self.session.open(self.session.env, self.session.preset, afresh=True)
            self.start()

    def _show(self) -> None:
        self._model.options = {preset_label(name): name for name in self.session.presets}
        self._model.value = self.session.preset or None
        with self.replacing(self.body):
            self._facts.value = f'<pre class="wb-note">{escape(self.experiment.description())}</pre>'
            pictures, curves = [self.stage, self._dream], [self._curves]
            has_images = self.experiment.agent.observations.images
            self._results.children = pictures + curves if has_images else curves + pictures
            self._preview(may_play=True)
            self._draw_curves()
        self._report()

    def _tick(self) -> None:
        """All at once, since each repaint takes a core."""
        with self.drawing():
            for job in self._jobs:
                job()
            view = self.stage.view
            self.stage.show(view, view.steps[int(self.session.elapsed * PREVIEW_STEPS_PER_SECOND) % len(view.steps)])
            self._report()

    def _report(self) -> None:
        session = self.session
        self._seconds.disabled = self._afresh.disabled = session.running
        if self.failure is not None:
            return
        exp, left = self.experiment, max(0, session.seconds - session.elapsed)
        if session.running:
            self._status.value = f"Training on {exp.agent.device}: {exp.status()}, {left:.0f} s left"
        elif exp.steps or exp.updates:
            self._status.value = f"Stopped at {exp.status()}. Start training carries on from there."
        else:
            self._status.value = "Ready. The model is untrained."
        self._where.value = _where_saved(exp.folder or session.copies.get(exp), exp, self.folder)

    def _preview(self, may_play: bool = False) -> None:
        try:
            self._draw_episode(self.experiment, may_play)
        except ValueError as error:  # a model that cannot draw still trains
            self.stage.show(View(title="", text=[str(error)]))
            self._dream.show(View(title=""))

    def _draw_episode(self, exp: Experiment, may_play: bool) -> None:
        """Images come from one fixed game of random play; vectors, which cost little, from the agent's latest."""
        may_play |= exp.settings.envs > 1  # a lone environment may be a robot, whose episode that would cut short
        if may_play and exp.agent.has("policy") and not exp.agent.observations.images:
            self._episodes[exp] = _agents_game(exp)
        elif exp not in self._episodes:
            self._episodes[exp] = exp.example(PREVIEW_STEPS, policy="random"), {}
        episode, pictures = self._episodes[exp]
        start = min(DREAM_START, len(episode) // 3)
        dream = views.dream(exp, episode, start, min(DREAM_STEPS, len(episode) - start), futures=1)
        # The tile model reconstructs by looking patches up, which says nothing of what it has learnt.
        shown, measures = _dreamed(exp, episode, dream) if exp.settings.model == "tiles" else _seen(exp, episode)
        measures = {name: x for name, x in measures.items() if not math.isnan(x)}
        if exp.updates and measures and not exp.trainer.has_logged(*measures):
            exp.trainer.log(measures)
        text = [f"{shown.title}." if exp.updates else "Before the first update."]
        shown = dataclasses.replace(shown, text=text, traces=shown.traces[: 0 if pictures else MAX_TRACES])
        self.stage.show(dataclasses.replace(shown, videos=pictures | shown.videos))
        videos = {label: video for label, video in dream.videos.items() if not label.endswith("Error")}
        text = [f"{dream.title}."]
        text += [f"These are the first {MAX_TRACES} of {len(dream.traces)} values."] * (len(dream.traces) > MAX_TRACES)
        strip = View(title="A dream", text=text, steps=dream.steps, start=start, videos=videos)
        self._dream.show(dataclasses.replace(strip, traces=dream.traces[:MAX_TRACES]))

    def _draw_curves(self) -> None:
        exp = self.experiment
        score, *logged = views.curves(exp).charts
        if not len(score.x):
            score = score._replace(note="No training game has ended yet.")
        logged.sort(key=lambda chart: chart.title == views.METRICS["length"][0])  # after the losses
        charts = [score] * exp.has_simulator + [*(chart for chart in logged if len(chart.x))]
        self._curves.show(View(title="Curves", charts=charts if self._all.value else charts[:MAIN_CURVES]))
        self._advice.value = warnings(exp.advice().values())

    def _view(self) -> View:
        """The reconstruction with the curves."""
        model = f", {preset_label(self.session.preset)}" if self.session.env else ""
        title = f"{self.experiment.title}{model}: {totals(self.experiment)}"
        return dataclasses.replace(self.stage.view, title=title, charts=self._curves.view.charts)


def _agents_game(exp: Experiment) -> tuple[Episode, dict[str, Any]]:
    """With the environment's own picture, if it can draw one. That often needs a package that training does not."""
    with contextlib.suppress(Exception):
        watched = views.watch(exp, PREVIEW_STEPS, render=True)
        return watched.episode, {"The agent plays": watched.videos["Environment"]}
    return exp.example(PREVIEW_STEPS), {}


def _seen(exp: Experiment, episode: Episode) -> tuple[View, dict[str, float]]:
    seen = views.reconstruction(exp, episode)
    measures = {"relative_error": seen.relative_error, "small_things": seen.small_things}
    return dataclasses.replace(seen, captions=()), measures


def _dreamed(exp: Experiment, episode: Episode, dream: View) -> tuple[View, dict[str, float]]:
    steps = min(MEASURED_STEPS, max(1, len(episode) // 2))
    ahead = views.horizon_error(exp, episode, steps, MEASURED_DREAMS)
    error, small = float(ahead.error[-1]), float(ahead.small_things[-1])
    things = "" if math.isnan(small) else f", {small:.0%} of small things in place"
    title = f"Dreams after {counted(exp.updates, 'update')}, {counted(steps, 'step')} ahead: error {error:.2f}{things}"
    shown = View(title=title, steps=dream.steps, captions=dream.captions, videos=dream.videos)
    return shown, {"dream_error": error, "dream_small_things": small}


Source = SkipValidation[Experiment | TrainingPanel]


def session_of(source: Source) -> Session:
    if not isinstance(source, Experiment | TrainingPanel):
        raise TypeError(f"This panel needs an Experiment or a TrainingPanel, not {source!r}.")
    return Session(source) if isinstance(source, Experiment) else source.session


def _where_saved(path: Any, exp: Experiment, root: Any) -> str:
    if path is None and root is None:
        return "Nothing is saved, as <code>folder</code> is None."
    if path is None:
        return f"This experiment has no folder, so a copy will be saved under {code(short_path(root))}."
    if not (index := RunFolder(path).index):
        return f"It will be saved in {code(short_path(path))}."
    size = sum(file.stat().st_size for file in path.iterdir()) / 1e6
    saved = progress(index["counters"]["steps"], index["counters"]["updates"])
    where = f"{code(short_path(path))}, at {saved} ({size:,.1f} MB)."
    advice = "To carry on in another kernel, give that to <code>Experiment</code> as its <code>folder</code>."
    return f"Saved in {where}" if exp.folder else f"A copy is saved in {where} {advice}"

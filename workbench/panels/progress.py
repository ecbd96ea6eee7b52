"""What the training panel shows of an experiment: a reconstruction, a dream and the curves."""

import dataclasses
import html
import weakref

import ipywidgets as widgets
import pandas as pd

from workbench import views
from workbench.data.episode import Episode
from workbench.experiment import Experiment
from workbench.panels import charts, pictures
from workbench.panels.base import Panel
from workbench.panels.stage import FrameRow, Stage
from workbench.training.advice import advice
from workbench.views.comparing import scores
from workbench.views.contents import MOST_TRACES
from workbench.views.metrics import curve, shown_metrics
from workbench.views.view import View

PREVIEW_STEPS, PREVIEW_STEPS_PER_SECOND = 100, 4
DREAM_START, DREAM_STEPS = 30, 16
GRID = "The grid model: its state is a grid of cells with shared weights. It is not DreamerV3's RSSM."
SMALL_THINGS = "The share of small, moving things, such as a ball, that are drawn.\nHealthy: rises towards 1."

# The relative error and the small things, by step.
_measured: weakref.WeakKeyDictionary[Experiment, dict[int, tuple[float, float]]] = weakref.WeakKeyDictionary()


class Progress:
    """`widget` shows the `experiment` that `show` was given. The checkbox `more` fills `others` with more curves."""

    experiment: Experiment

    def __init__(self, panel: Panel) -> None:
        self._scores, self._traces, self._dreamed, self._curves, self._facts = (widgets.HTML() for _ in range(5))
        self._frames, self._stage, self.others = FrameRow(), Stage(), widgets.HTML()
        self.more = widgets.Checkbox(description="All metrics", indent=False, layout={"width": "auto"})
        self.more.observe(panel.guarded(lambda _: self.draw_curves()), "value")
        self._advice = widgets.HTML().add_class("wb-advice")
        parts = [self._scores, self._frames.widget, self._traces, self._dreamed, self._stage.widget, self._curves]
        self.widget = widgets.VBox([self._advice, *parts, self._facts]).add_class("wb-body")

    def show(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self._episode: Episode | None = None
        self.compare()
        self.draw()

    def totals(self) -> str:
        return f"{self.experiment.steps:,} steps, {self.experiment.updates:,} updates"

    def compare(self, may_play: bool = True) -> None:
        """Images come from one fixed game of random play; vectors, which cost little, from the agent's latest."""
        exp = self.experiment
        if may_play and not exp.agent.observations.images:
            self._episode = exp.record(PREVIEW_STEPS)
        elif self._episode is None:
            self._episode = exp.record(PREVIEW_STEPS, policy="random")
        self._comparison = seen = views.reconstruction(exp, self._episode)
        self._updates = exp.updates
        if exp.updates:
            _measured.setdefault(exp, {})[exp.steps] = seen.relative_error, seen.small_things
        start = min(DREAM_START, len(self._episode) // 3)
        dream = views.dream(exp, self._episode, start, min(DREAM_STEPS, len(self._episode) - start), futures=1)
        videos = {label: video for label, video in dream.videos.items() if not label.endswith("Error")}
        self._dream = dataclasses.replace(dream, videos=videos, traces=dream.traces[:MOST_TRACES], charts=[])
        cut = f" These are the first {MOST_TRACES} of {len(seen.traces)} values." * (len(seen.traces) > MOST_TRACES)
        self._scores.value = self._summary() + cut
        self._traces.value = charts.to_html(seen.traces[:MOST_TRACES])
        self._dreamed.value = f"{html.escape(dream.title)}."
        self._stage.show(self._dream, None)

    def draw(self) -> None:
        self.draw_curves()
        self._frames.show(self._comparison.frames(len(self._comparison.steps) // 2))
        facts = f'<pre class="wb-note">{html.escape(self.experiment.description())}</pre>'
        self._facts.value = html.escape(GRID) * self._is_grid() + facts

    def draw_frames(self, seconds: float) -> None:
        """The episode plays in a loop."""
        self._frames.show(
            self._comparison.frames(int(seconds * PREVIEW_STEPS_PER_SECOND) % len(self._comparison.steps))
        )

    def draw_curves(self) -> None:
        main, others = self._charts()
        self._advice.value = "".join(f"<p>{html.escape(x)}</p>" for x in advice(self.experiment.trainer).values())
        self._curves.value, self.others.value = charts.to_html(main), charts.to_html(others)

    def view(self) -> View:
        """The reconstruction with the curves."""
        seen, model = self._comparison, " (grid, not DreamerV3's RSSM)" * self._is_grid()
        title = f"{self.experiment.title}{model}: {self.totals()}"
        captions = [f"{caption}. {self._summary()}" for caption in seen.captions]
        return dataclasses.replace(seen, title=title, captions=captions, charts=sum(self._charts(), []))

    def png(self) -> bytes:
        return pictures.stacked(self.view().png(), self._dream.png())

    def _summary(self) -> str:
        measured = scores(self._comparison.relative_error, self._comparison.small_things)
        return f"After {self._updates:,} updates: {measured}." if self._updates else "Before the first update."

    def _is_grid(self) -> bool:
        return self.experiment.settings.model == "grid" and "dynamics" not in self.experiment.agent.own

    def _charts(self) -> tuple[list[charts.Chart], list[charts.Chart]]:
        """The main curves, and the others if they are asked for."""
        exp = self.experiment
        rows = [(step, *values) for step, values in list(_measured.get(exp, {}).items())]
        table = pd.DataFrame(rows, columns=["step", "relative_error", "Small things"])
        main = [curve(table, "relative_error")]
        names = shown_metrics(exp)
        own = [name for name in names if name not in views.METRICS]  # those of the dynamics come first
        first = "loss/dyn" if "loss/dyn" in names else next(iter(own), "loss")
        if small := pd.notna(self._comparison.small_things):
            main += [curve(table, "Small things")._replace(note=SMALL_THINGS)]
        main += views.curves(exp, ["score", "loss/obs"] if small else ["score", "loss/obs", first]).charts
        titles = [chart.title for chart in main]
        return main, [
            chart for chart in views.curves(exp).charts if chart.title not in titles
        ] if self.more.value else []

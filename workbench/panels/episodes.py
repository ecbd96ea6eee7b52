"""The panels over one episode: its reconstruction, the agent's thoughts, the model's state, or dreams from it."""

import functools
import itertools
import math
from html import escape
from typing import Any

import ipywidgets as widgets
import numpy as np

from workbench import views
from workbench.checks import Count, checked
from workbench.data.episode import Episode
from workbench.experiment import Experiment
from workbench.panels.base import Panel, column, menu, note, refill, row, slider, warnings
from workbench.panels.stage import Stage
from workbench.panels.training import Source, session_of
from workbench.using.controls import Controls
from workbench.views.inside import Cell
from workbench.views.view import View, counted, to_png

EDIT_STEPS, BOARD_HEIGHT = 40, 256  # of the dream after an edit of cells; in pixels


class EpisodePanel(Panel):
    """A fresh episode of up to `steps`, played again whenever the session changes. `view` is what it shows."""

    view: Any
    name: str  # of its exports
    stage_size = 192, 230  # the height of a frame and the width of a chart

    @checked
    def __init__(self, source: Source, steps: Count = 300) -> None:
        self.session, self._steps, self._seeds = session_of(source), steps, itertools.count(1)
        super().__init__(Stage(*self.stage_size))
        self._status, self._step, self._jumps = widgets.HTML().add_class("wb-status"), slider("Step", 640), row()
        self._policy = menu("Played by", {"the agent": "agent", "random actions": "random"})
        self.controls.children = [self.button("New episode", "refresh", self._record), self._policy, self._status]
        self.body.children = self._lay_out()
        self.on_edit(self._record, self._policy)
        self.observe(self.session, "revision", lambda: self.attempt(self._record))
        self.attempt(self._record)

    def _lay_out(self) -> list[widgets.Widget]:
        self._on_scrub(self._step)
        return [self.scrubber(self._step), self._jumps, self.stage, self.export_buttons(self.name, self.stage)]

    def _on_scrub(self, *controls: widgets.Widget) -> None:
        """A snapshot at each step would make scrubbing lag."""
        self.on_edit(self._draw, *controls, guard=functools.partial(self.attempt, snapshot=False))

    def _look(self, exp: Experiment, seed: int) -> int:
        """Play an episode, and give the last step that the slider may reach."""
        raise NotImplementedError

    def _episode(self, exp: Experiment, seed: int) -> Episode:
        if not exp.agent.has("policy"):
            self._policy.value = "random"
        self._policy.layout.display = None if exp.has_simulator else "none"
        return exp.example(self._steps, seed, self._policy.value)

    def _record(self) -> None:
        with self.replacing(self.body):
            self._status.value, self._exp = "", self.session.experiment
            self._step.max = self._look(self._exp, next(self._seeds))
            self._step.value = self._step.max // 2
        self._draw()

    def _describe(self, exp: Experiment, text: str) -> None:
        self._status.value = escape(text) if exp.updates else "The model is untrained, so there is little to see yet."

    def _offer_jumps(self) -> None:
        self._describe(self._exp, f"{self.view.title}. The model had made {counted(self._exp.updates, 'update')}.")
        jumps = [self.button(f"Step {step}", "", self._jump, step) for step in self.view.surprises()]
        refill(self._jumps, [note("Jump to a surprise:"), *jumps])

    def _jump(self, step: int) -> None:
        self._step.value = step
        self._draw()

    def _draw(self) -> None:
        self.stage.show(self.view, self._step.value)


class ReconstructionViewer(EpisodePanel):
    """An episode beside its reconstruction and the error."""

    name = "reconstruction"

    def _look(self, exp: Experiment, seed: int) -> int:
        self.view = views.reconstruction(exp, self._episode(exp, seed))
        self._describe(exp, f"{self.view.title}.")
        return len(self.view.steps) - 1


class WatchPanel(EpisodePanel):
    """The agent plays, with its action probabilities, its value, and predicted against real reward."""

    name, stage_size = "watch", (192, 320)

    def _look(self, exp: Experiment, seed: int) -> int:
        self._policy.layout.display = "none"
        self.view = views.watch(exp, self._steps, seed)
        self._describe(exp, f"{self.view.title}.")
        return len(self.view.episode)


class LatentsPanel(EpisodePanel):
    """The prior and the posterior through an episode, its surprises, and what each latent draws."""

    name, stage_size = "latents", (160, 720)

    def _lay_out(self) -> list[widgets.Widget]:
        self._latent, self._class, self._edited = menu("Change latent", {}, 240), slider("to class", 320), Stage(160)
        self._on_scrub(self._latent, self._class)
        editor = [row(self._latent, self._class), self._edited, self.export_buttons("edit", self._edited)]
        return [*super()._lay_out(), *editor]

    def _look(self, exp: Experiment, seed: int) -> int:
        self.view = view = views.latents(exp, self._episode(exp, seed))
        self._edit, self._class.max = functools.lru_cache(1)(view.edit), view.posterior.shape[-1] - 1
        carries = ["unused" if i in view.unused else f"{nats:.2f} nats" for i, nats in enumerate(view.information)]
        self._latent.options = {f"{i} ({carries[i]})": i for i in (-view.information).argsort().tolist()}
        self._latent.index = 0
        self._offer_jumps()
        return len(view.steps) - 1

    def _draw(self) -> None:
        super()._draw()
        self._edited.show(self._edit(self._step.value, self._latent.value), self._class.value)


class CellsPanel(EpisodePanel):
    """For the grid and tile models: surprise as a heat map. Click a cell to erase or copy it, and see the dream.

    `edited` is the view of that dream.
    """

    name, stage_size = "cells", (192, 720)

    @property
    def edited(self) -> View:
        with self.lock:
            return self._edit(self._step.value, copy=self._edits, steps=EDIT_STEPS)

    def _lay_out(self) -> list[widgets.Widget]:
        self._picture, self._cells, self._dream = widgets.Image(), widgets.GridBox(), Stage(BOARD_HEIGHT)
        self._board = widgets.Box([self._picture, self._cells]).add_class("wb-board")
        self._tool = widgets.ToggleButtons(options=["Erase", "Copy"], style={"button_width": "80px"})
        self._ahead, self._hint = slider("Steps after the edit", 420, max=EDIT_STEPS), note("").add_class("wb-note")
        self._on_scrub(self._ahead)
        self.on_edit(lambda: self._pick(None), self._tool)
        tools = row(self._tool, self.button("Undo edits", "undo", self._draw, True), self._hint)
        export = self.export_buttons("edited", lambda: (self.edited, self._dream.step))
        return [*super()._lay_out(), tools, row(self._board, self._dream), self.scrubber(self._ahead), export]

    def _look(self, exp: Experiment, seed: int) -> int:
        self.view = view = views.cells(exp, self._episode(exp, seed))
        self._edit, self._edited_step = functools.lru_cache(2)(view.edit), None
        (rows, columns), (height, width, _) = view.heat.shape[1:], exp.agent.observations.images[0].shape
        refill(self._cells, [self.button("", "", self._click, cell) for cell in np.ndindex(rows, columns)])
        self._cells.layout.grid_template_rows = f"repeat({rows}, minmax(0, 1fr))"
        self._cells.layout.grid_template_columns = f"repeat({columns}, minmax(0, 1fr))"
        self._width, zoom = width, BOARD_HEIGHT / (rows * math.ceil(height / rows))  # the last cells may overhang
        self._picture.layout.height, self._board.layout.height = f"{zoom * height}px", f"{BOARD_HEIGHT}px"
        self._board.layout.width = f"{zoom * columns * math.ceil(width / columns)}px"
        self._offer_jumps()
        return len(view.steps) - 1

    def _draw(self, undo: bool = False) -> None:
        super()._draw()
        if undo or self._edited_step != self._step.value:
            self._edits: tuple[tuple[Cell | None, Cell], ...] = ()
            self._edited_step, self._ahead.value = self._step.value, 0
            self._pick(None)
        is_needed = self._edits or self._ahead.value  # else scrubbing stays quick
        dream = self.edited if is_needed else self._edit(self._step.value, steps=1)
        self._dream.show(dream, self._step.value + self._ahead.value)
        video = next(video for label, video in dream.videos.items() if label.endswith("Edited"))
        self._picture.value = to_png(video[0, :, : self._width])

    def _click(self, cell: Cell) -> None:
        if self._tool.value == "Copy" and self._picked is None:
            return self._pick(cell)
        self._edits += ((self._picked, cell),)
        self._pick(None)
        self._draw()

    def _pick(self, cell: Cell | None) -> None:
        self._picked = cell
        for place, button in zip(np.ndindex(self.view.heat.shape[1:]), self._cells.children, strict=True):
            button.button_style = "warning" if place == cell else ""
        asks = "the cell to erase" if self._tool.value == "Erase" else "where to put it" if cell else "the cell to copy"
        self._hint.value = f"Click {asks}. Then press ▶ below to see the dream go on."


class DreamPanel(EpisodePanel):
    """Real, imagined and error from a branch point on, under the recorded actions, the agent's, or your own."""

    name, stage_size = "dream", (192, 310)
    _controls: Any = None

    def _lay_out(self) -> list[widgets.Widget]:
        self._step.description, self._step.continuous_update = "Observe up to step", False
        self._horizon = slider("Dream for", 300, value=15, min=1, max=100, continuous_update=False)
        self._mode = menu("Actions", {"as recorded": "recorded", "the agent's": "agent", "as edited": "edited"})
        self._futures = menu("Futures", range(1, 7), 120, value=3)
        self._when = widgets.SelectionSlider(description="Model at update", options=["now"], continuous_update=False)
        self._boxes, self._warning, self._seed = column(), widgets.HTML(), 0
        self.on_edit(self._draw, self._step, self._horizon, self._mode, self._futures, self._when)
        return [
            row(self._step, self._horizon, self._when),
            row(self._mode, self._futures, self.button("Sample again", "random", self._draw, True)),
            self._boxes,
            note("Edit the actions and press Enter. A *3 after one repeats it, and the last is held."),
            self._warning,
            self.stage,
            self.export_buttons(self.name, self.stage),
        ]

    def _look(self, exp: Experiment, seed: int) -> int:
        self._played = episode = self._episode(exp, seed)
        self._at = functools.lru_cache(4)(lambda update: exp if update == "now" else exp.at(update))
        self._mean_error = functools.cache(lambda model, _, steps: views.horizon_error(model, episode, steps).charts[0])
        self._when.options = [*exp.kept, "now"]
        self._when.value, self._when.layout.display = "now", None if exp.kept else "none"
        if (controls := Controls(exp)) != self._controls:
            look = {"continuous_update": False, "layout": {"width": "auto"}}
            refill(self._boxes, [widgets.Text(description=control.name, **look) for control in controls])
            self.on_edit(self._read_boxes, *self._boxes.children)
            self._mode.value, self._typed = "recorded", list[str]()
        self._controls = controls
        return len(episode) - 1

    def _read_boxes(self) -> None:
        """Emptying a box brings the recorded actions back."""
        typed = [box.value for box in self._boxes.children]
        self._mode.value, self._typed = ("edited", typed) if all(map(str.strip, typed)) else ("recorded", [])
        self._draw()

    def _draw(self, resample: bool = False) -> None:
        self._seed, self._warning.value = self._seed + resample, ""
        with self.replacing(self.stage):
            exp, episode, start, steps = self._at(self._when.value), self._played, self._step.value, self._horizon.value
            self._describe(exp, f"An episode seen by the model after {counted(exp.updates, 'update')}.")
            actions = self._typed_actions(steps) if self._mode.value == "edited" else self._mode.value
            if self._mode.value == "recorded" and steps > len(episode) - start:
                steps = len(episode) - start
                self._warning.value = warnings([f"The recording ends after {steps} of these steps."])
            self.view = views.dream(exp, episode, start, steps, actions, self._futures.value, self._seed)
            self.view.charts.insert(1, self._mean_error(exp, exp.updates, min(self._horizon.value, len(episode))))
            self.stage.show(self.view)
            if self._mode.value != "edited":
                settings = self._controls.settings(self.view.futures[0].actions).T
                for control, box, sequence in zip(self._controls, self._boxes.children, settings, strict=True):
                    box.value = control.write(sequence)

    def _typed_actions(self, steps: int) -> Any:
        for box, text in zip(self._boxes.children, self._typed, strict=False):
            box.value = text
        texts = [box.value for box in self._boxes.children]
        sequences = [control.read(text, steps) for control, text in zip(self._controls, texts, strict=True)]
        typed = max(sum(int(word.partition("*")[2] or 1) for word in text.replace(",", " ").split()) for text in texts)
        if typed > steps:
            self._warning.value = warnings([f"Only the first {steps} of your {typed:,} actions are dreamed."])
        return self._controls.actions(np.transpose(sequences))

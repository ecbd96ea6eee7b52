"""Play inside the model, with the real game beside it."""

import time
from typing import Annotated, Any

import ipywidgets as widgets
import traitlets
from pydantic import Field

from workbench.checks import Count, checked
from workbench.data.episode import Episode
from workbench.panels.base import Panel, column, menu, note, refill, row
from workbench.panels.session import Worker
from workbench.panels.stage import Screen, Stage
from workbench.panels.training import Source, session_of
from workbench.using.controls import Control
from workbench.views import Play
from workbench.views.view import MAX_TRACES

TRACED_STEPS = 60
RECEIPT_EVERY = 10  # frames; the game runs at most twice as many ahead of the browser
PATIENCE = 10  # seconds with no receipt, after which the game pauses: its tab is hidden or gone
PLAYERS = {"you": "you", "the agent": "game", "the agent, in the dream": "dream"}
SYNCS = {"never": 0, "every 5 steps": 5, "every 15 steps": 15, "every 50 steps": 50}
COMMANDS = "Enter pauses, N steps, R re-syncs, and P swaps between you and the agent."


class GameScreen(Screen):
    running = traitlets.Bool().tag(sync=True)
    receipt = traitlets.Int().tag(sync=True)  # the number of a frame, which the browser sends back once it is painted


class PlayPanel(Panel):
    """The real game and the dream under the same keys, at up to `fps` steps a second. `play` is its `views.Play`."""

    play: Any = None

    @checked
    def __init__(self, source: Source, fps: Annotated[Count, Field(le=60)] = 15) -> None:
        self.session, self._screen, self._game = session_of(source), GameScreen(), Worker(self._run)
        super().__init__(Stage(256, screen=self._screen))
        self._held, self._tapped = set[str](), set[str]()  # keys; a tap since the last step counts too
        self._sent = self._painted = 0
        self._player, self._sync = menu("Player", PLAYERS, 210), menu("Re-sync", SYNCS, 170)
        self._speed = menu("Speed", {f"{n} a second": n for n in sorted({5, 10, 15, 30, fps})}, 160, value=fps)
        self._inputs, self._help = row(), column()
        buttons = [
            self.start_and_stop(self._game, "Play", "Pause"),
            self.button("Step", "step-forward", self._do, "step"),
            self.button("Re-sync", "eye", self._do, "sync"),
            self.button("New game", "refresh", self._do, "reset"),
        ]
        self.controls.children = [*buttons, self._player, self._sync, self._speed]
        export = self.export_buttons("play", lambda: (self.play.view(), self.stage.step))
        self.body.children = [self.stage, self._inputs, self._help, export]
        self._screen.on_msg(self._receive)
        self.observe(self._game, "running", lambda: setattr(self._screen, "running", self._game.running))
        self.observe(self.session, "revision", lambda: self.attempt(self._open))
        self.attempt(self._open)

    @property
    def episodes(self) -> list[Episode]:
        """What was really played in the present environment; see `Play.episodes`."""
        with self.lock:
            return self.play.episodes if self.play else []

    def _open(self) -> None:
        with self.replacing(self.body):
            if self.play is None or self.play.experiment is not self.session.experiment:
                if self.play is not None:
                    self._game.stopping.set()
                    self.play.close()
                self.play = None  # in case the next line fails
                self.play = self.on_close.enter_context(Play(self.session.experiment))
                refill(self._inputs, map(_input, self.play.controls))
                keys = f"{self.play.controls.key_help()} With no key held, the buttons or sliders decide."
                refill(self._help, [note(keys), note(COMMANDS)])
            if not self._game.running:
                self.play.catch_up()
            self._draw()

    def _receive(self, _: Screen, message: dict[str, Any], buffers: object) -> None:
        keys, command = set(message["keys"]), message["command"]
        self._tapped |= keys - self._held if self._game.running else set()
        self._held, self._painted = keys, max(self._painted, message.get("frame", 0))
        if command == "pause" or (command == "toggle" and self._game.running):
            self.stop()
        elif command in ("start", "toggle"):
            self._game.start()
        elif command == "swap":
            self._player.value = "game" if self._player.value == "you" else "you"
        elif command in ("step", "sync"):
            self.attempt(self._do, command, snapshot=False)

    def _do(self, command: str) -> None:
        if command == "step":
            self._game.stopping.set()
        if self.play is not None:
            {"step": self._step, "sync": self.play.sync, "reset": self.play.reset}[command]()
            self._draw()

    def _run(self) -> None:
        with self.lock:
            if self.play is not None:
                self.play.catch_up()
        self._painted, due, stopping = self._sent, time.monotonic(), self._game.stopping
        while self.play and not stopping.wait(max(due - time.monotonic(), 0.002)) and time.monotonic() < due + PATIENCE:
            with self.lock:
                if self._sent - self._painted < 2 * RECEIPT_EVERY and not stopping.is_set():
                    period, self._sent = 1 / self._speed.value, self._sent + 1
                    due = max(due, time.monotonic() - period) + period
                    self._step()
                    self._draw()
                    self._screen.receipt = self._sent - self._sent % RECEIPT_EVERY
                    if self.play.over:
                        break

    def _step(self) -> None:
        play, player, keys, self._tapped = self.play, self._player.value, self._tapped | self._held, set()
        play.sync_every = self._sync.value or None
        if play.over:
            play.reset()
        elif player == "you":
            resting = [control.value for control in self._inputs.children]
            play.step(play.controls.actions(play.controls.pressed(keys, resting)))
        else:
            play.step(play.agent_action(player))
        if self.stage.step == 0:  # a game's very first frame may be unlike all others, as in Pong
            play.sync()

    def _draw(self) -> None:
        view = self.play.view(TRACED_STEPS if self.play.experiment.agent.observations.vectors else 1)
        del view.traces[MAX_TRACES:]
        self.stage.show(view, int(view.steps[-1]))


def _input(control: Control) -> widgets.ValueWidget:
    """Buttons for a choice, and a slider for a number. Each starts where it does least."""
    name, choices, low, high = control
    if not choices:
        return widgets.FloatSlider(control.resting, min=low, max=high, step=(high - low) / 40, description=name)
    options = {choice: index for index, choice in enumerate(choices)}
    return widgets.ToggleButtons(
        options=options, value=control.resting, description=name, style={"button_width": "auto"}
    )

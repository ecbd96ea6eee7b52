"""What every panel shares: controls, errors shown in place, a picture for saved notebooks, and cleaning up."""

import atexit
import collections
import contextlib
import itertools
import re
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from html import escape
from pathlib import Path
from typing import Any, TypeVar

import anywidget
import ipywidgets as widgets
import traitlets
from IPython import get_ipython
from IPython.display import display, update_display

from workbench.panels.session import Worker
from workbench.panels.stage import Stage
from workbench.views.view import View

# A panel is three outputs in a row: the widget, this switch, and the snapshot. While the widget is alive the switch
# hides the snapshot. In a reopened notebook it hides the dead widget's "model not found" instead.
_SWITCH = """<style class="wb-switch">
.jp-OutputArea-child:has(.wb-switch),
.jp-OutputArea-child:has(+ * .wb-switch):not(:has(.wb-panel)),
.jp-OutputArea-child:has(.wb-panel) + :has(.wb-switch) + .jp-OutputArea-child { display: none; }
</style>"""
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_SELF_EXPLAINING = ValueError, TypeError, RuntimeError, ImportError, OSError, MemoryError  # unlike a KeyError
State = TypeVar("State")

open_panels: list["Panel"] = []
_cell_states: dict[tuple[str, object, int], Any] = {}
_made_in_this_cell: collections.Counter[object] = collections.Counter()


class KernelWatch(anywidget.AnyWidget):
    """Brings the style sheet, greys its panel out once the kernel is gone, and keeps its snapshot after a reload."""

    panel = traitlets.Unicode().tag(sync=True)  # the id of the panel's widget, and of its snapshot's output
    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    _css = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")


class Panel:
    """A row of `controls`, an `error`, and a `body`. Running a cell again first closes the panels that it made.

    Callbacks come from several threads, so they take turns under `lock`. Never wait for a worker while holding it.
    """

    def __init__(self, stage: Stage | None = None) -> None:
        self.closed, self.cell, self.lock, self._drawing = False, _current_cell(), threading.RLock(), False
        self.failure: Exception | None = None  # why the panel has no result to show
        self.worker: Worker | None = None
        self.stage, self.controls, self.error, self.body = stage or Stage(), row(), widgets.HTML(), column()
        self.widget = widgets.VBox().add_class("wb-panel")
        self._id, self._displayed = self.widget.model_id, False
        self.widget.children = KernelWatch(panel=self._id).add_class("wb-watch"), self.controls, self.error, self.body
        self.on_close = contextlib.ExitStack()
        open_panels.append(self)

    # Making controls.

    def observe(self, source: Any, name: str, callback: Callable[[], object]) -> None:
        """Call back whenever a trait of `source` changes, for as long as the panel is open."""
        source.observe(handler := lambda _: callback(), name)
        self.on_close.callback(source.unobserve, handler, name)

    def on_edit(self, callback: Callable[[], object], *controls: widgets.Widget, guard: Any = None) -> None:
        """`attempt` the callback when the user changes a control, but not when the panel itself does."""

        def changed(_: object) -> None:
            with self.lock:
                by_user = not self._drawing
            if by_user:
                (guard or self.attempt)(callback)

        for control in controls:
            control.observe(changed, "value")

    def button(self, label: str, icon: str, callback: Callable[..., object], *args: object) -> widgets.Button:
        made = widgets.Button(description=label, icon=icon, layout={"width": "auto"})
        made.on_click(lambda _: self.attempt(callback, *args))
        return made

    def start_and_stop(self, worker: Worker, start: str, stop: str) -> widgets.HBox:
        """Two buttons, so that a double click cannot undo itself. Stop is answered even while a cell runs."""
        begin = widgets.Button(description=start, icon="play", button_style="primary", layout={"width": "auto"})
        end = widgets.Button(description=stop, icon="stop", button_style="warning", layout={"width": "auto"})
        begin.on_click(lambda _: worker.start())
        end.on_click(lambda _: worker.stopping.set())
        self.worker, end.disabled = worker, True

        def changed() -> None:
            begin.disabled, end.disabled = worker.running, not worker.running
            self.show_error(worker.error or self.failure)
            if not worker.running:
                self.update_snapshot()

        self.observe(worker, "running", changed)
        return widgets.HBox([begin, end])

    def scrubber(self, slider: widgets.IntSlider) -> widgets.HBox:
        """The slider beside a ▶ that moves it."""
        play = widgets.Play(interval=100, max=slider.max, show_repeat=False)
        self.observe(slider, "max", lambda: setattr(play, "max", slider.max))
        self.on_close.callback(widgets.jslink((play, "value"), (slider, "value")).close)
        return row(play, slider)

    def export_buttons(self, name: str, shown: Callable[[], tuple[View, int | None]] | Stage) -> widgets.HBox:
        """Buttons that write what a stage shows, or another view and step, to a new file in exports/."""
        saved = widgets.HTML().add_class("wb-note")

        def export(kind: str) -> None:
            paths = (Path("exports", f"{name}-{number}.{kind}") for number in itertools.count(1))
            path = next(path for path in paths if not path.exists())
            try:
                if self.failure is None:
                    saved.value = "Drawing…"
                    view, step = (shown.view, shown.step) if isinstance(shown, Stage) else shown()
                    view.export(path, step)
            finally:
                saved.value = f"Saved {code(path)}" if path.exists() else ""

        return row(*(self.button(f"Export {kind.upper()}", "download", export, kind) for kind in ("png", "gif")), saved)

    # Running callbacks.

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Take a turn. Controls that are set meanwhile do not count as edited."""
        with self.lock:
            before, self._drawing = self._drawing, True
            try:
                yield
            finally:
                self._drawing = before

    def attempt(self, callback: Callable[..., object], *args: object, snapshot: bool = True) -> None:
        """Call back, show any error in the panel, and bring the snapshot up to date."""
        with self.drawing():
            try:
                self.error.value = ""
                callback(*args)
                if self.failure is not None:
                    self.show_error(self.failure)
            except Exception as error:
                self.show_error(error)
            if snapshot:
                self.update_snapshot()

    @contextlib.contextmanager
    def replacing(self, result: widgets.Widget) -> Iterator[None]:
        """Dim `result` while the block makes the next. If that fails, hide it, and keep the error as `failure`."""
        result.add_class("wb-waiting")
        try:
            self.failure = None
            yield
            result.remove_class("wb-failed")
        except BaseException as error:
            self.failure = error if isinstance(error, Exception) else RuntimeError("This was interrupted. Try again.")
            self.show_error(self.failure)
            result.add_class("wb-failed")
            raise
        finally:
            result.remove_class("wb-waiting")

    def show_error(self, error: Exception | None) -> None:
        message = str(error) if isinstance(error, _SELF_EXPLAINING) and str(error) else repr(error)
        summary = re.sub(r"(?<!-m )(?<!%)\bpip install", "%pip install", message)
        details = escape("".join(traceback.format_exception(error)))
        shown = f'<details class="wb-error"><summary>{escape(summary)}</summary><pre>{details}</pre></details>'
        self.error.value = "" if error is None else shown

    # In a notebook.

    def snapshot(self) -> bytes:
        """A PNG of what the panel shows now. A saved notebook keeps it in place of the widgets."""
        return self.stage.view.png(self.stage.step)

    def update_snapshot(self) -> None:
        if self._displayed and not self.closed:
            update_display(self._snapshot_bundle(), display_id=self._id, raw=True)

    def catch_up(self) -> None:
        """Called after each cell, which may have changed what the panel shows."""

    def stop(self) -> None:
        """Stop the panel's background work and wait for it to end."""
        if self.worker is not None and not self.closed:
            self.worker.stop()

    def close(self) -> None:
        """Stop the background work and take the widgets down, leaving the snapshot."""
        self.stop()
        with self.lock:
            if not self.closed:
                self.closed = True
                open_panels.remove(self)
                self.on_close.close()
                _close_widgets(self.widget)

    def _ipython_display_(self) -> None:
        if not self.closed:
            display({_WIDGET_VIEW: self.widget._repr_mimebundle_()[_WIDGET_VIEW], "text/plain": ""}, raw=True)
            display({"text/html": _SWITCH, "text/plain": ""}, raw=True)
        display(self._snapshot_bundle(), raw=True, display_id=self._id)
        self._displayed = True

    def _snapshot_bundle(self) -> dict[str, Any]:
        name = type(self).__name__
        with self.lock:
            png = self.snapshot() if self.failure is None else View(title=name, text=[str(self.failure)]).png()
        return {"image/png": png, "text/plain": f"<{name}>"}


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children).add_class("wb-row")


def column(*children: widgets.Widget) -> widgets.VBox:
    return widgets.VBox(children).add_class("wb-body")


def note(text: str) -> widgets.HTML:
    return widgets.HTML(f'<span class="wb-note">{escape(text)}</span>')


def code(text: object) -> str:
    return f"<code>{escape(str(text))}</code>"


def warnings(sentences: Iterable[str]) -> str:
    return "".join(f'<div class="wb-warning">{escape(sentence)}</div>' for sentence in sentences)


def menu(label: str, options: Any, width: int = 200, **more: Any) -> widgets.Dropdown:
    return widgets.Dropdown(options=options, description=label, layout={"width": f"{width}px"}, **more)


def slider(label: str, width: int, **more: Any) -> widgets.IntSlider:
    return widgets.IntSlider(description=label, layout={"width": f"{width}px", "max_width": "80%"}, **more)


def short_path(path: Path) -> str:
    """As the notebook's user would type it."""
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()


def refill(box: widgets.Box, children: Iterable[widgets.Widget]) -> None:
    """Give `box` new children, and free the earlier ones: ipywidgets keeps every open widget for ever."""
    earlier, box.children = box.children, tuple(children)
    for child in earlier:
        _close_widgets(child)


def _close_widgets(widget: widgets.Widget) -> None:
    widget.close()
    for child in getattr(widget, "children", ()):
        _close_widgets(child)


def cell_state(kind: Callable[[], State]) -> State:
    """A `kind()` that belongs to the running cell, which gets the same one each time, so other cells can observe it."""
    if (cell := _current_cell()) is None:
        return kind()
    _made_in_this_cell[kind] += 1
    return _cell_states.setdefault((cell, kind, _made_in_this_cell[kind]), kind())


def _current_cell() -> str | None:
    """The id of the running cell, or its source where the front end sends no id."""
    kernel = getattr(get_ipython(), "kernel", None)
    request = kernel.get_parent() if kernel else {}
    return request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code")


def _before_cell(_: object) -> None:
    _made_in_this_cell.clear()
    for panel in [panel for panel in open_panels if panel.cell is not None and panel.cell == _current_cell()]:
        panel.close()


def _after_cell(result: Any) -> None:
    if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):  # it only reached the main thread
        _stop_all()
    for panel in list(open_panels):
        panel.catch_up()


@atexit.register
def _stop_all() -> None:
    workers = [panel.worker for panel in open_panels if panel.worker is not None]
    for worker in workers:
        worker.stopping.set()  # a kernel that is shutting down has only seconds for all of them to save
    for worker in workers:
        worker.stop()


if shell := get_ipython():
    shell.events.register("pre_run_cell", _before_cell)
    shell.events.register("post_run_cell", _after_cell)

"""What every panel shares: its look, errors shown in place, a snapshot for saved notebooks, and a background thread."""

import atexit
import contextlib
import functools
import html
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
from IPython import get_ipython
from IPython.display import display

from workbench.panels import pictures

STYLE = """<style>
.wb-panel { gap: 8px; padding: 12px; border: 1px solid var(--jp-border-color2); border-radius: 6px; }
.wb-panel .widget-html-content { line-height: 1.45; color: var(--jp-ui-font-color1); min-width: 0; }
.wb-panel .widget-html:has(> .widget-html-content:empty), .wb-style { display: none; }
.wb-panel :is(code, pre) { font-family: var(--jp-code-font-family); white-space: pre-wrap; overflow-wrap: anywhere; }
.wb-panel .widget-inline-hbox .widget-label { width: initial; }
.wb-panel table { border-collapse: collapse; }
.wb-panel th, .wb-panel td { padding: 1px 12px 1px 0; text-align: left; vertical-align: top; }
.wb-panel th, .wb-note { color: var(--jp-ui-font-color2); font-weight: normal; }
.wb-row { flex-flow: row wrap; gap: 6px 12px; align-items: center; }
.wb-code { display: block; padding: 6px 10px; border-radius: 4px; background: var(--jp-layout-color2); }
.wb-error { padding: 6px 10px; border-left: 3px solid var(--jp-error-color1); background: var(--jp-layout-color2); }
.wb-advice p { margin: 0; padding: 6px 10px; border-left: 3px solid var(--jp-warn-color1); line-height: 1.4; }
.wb-error summary { cursor: pointer; overflow-wrap: anywhere; }
.wb-pixels { image-rendering: pixelated; object-fit: contain; outline: 1px solid var(--jp-border-color2); }
.wb-warning, .wb-gone { padding: 4px 10px; border-left: 3px solid var(--jp-warn-color1); overflow-wrap: anywhere; }
.wb-gone { color: var(--jp-ui-font-color1); font-size: var(--jp-ui-font-size1); }
.wb-watch:not(:has(.wb-gone)), .wb-panel .wb-failed { display: none !important; }
.wb-panel[inert] > :not(.wb-watch), .wb-waiting { opacity: 0.35; }
.wb-panel[inert]::before, .wb-panel[inert] .jupyter-widgets-disconnected::before { content: none; }
.wb-options { grid-template-columns: repeat(auto-fill, minmax(290px, 1fr)); gap: 4px 16px; }
.wb-scroll { max-height: 240px; overflow: auto; }
.wb-stack, .wb-body { gap: 8px; }
.wb-stack > .wb-row:not(:has(img, .wb-bars)) { display: none; }
.wb-charts { display: flex; flex-wrap: wrap; gap: 8px 12px; }
.wb-small { line-height: 1.35; white-space: pre-line; font-size: 12px; }
.wb-caption, .wb-bars { font-variant-numeric: tabular-nums; }
.wb-bars { display: grid; grid-auto-flow: column; gap: 0 14px; justify-content: start; font-size: 12px; }
.wb-bars div { display: flex; gap: 5px; align-items: center; justify-content: end; white-space: nowrap; }
.wb-bars i { width: 64px; height: 10px; background: var(--jp-layout-color2); }
.wb-bars b { display: block; height: 100%; }
.wb-panel .wb-strip td { padding: 0 3px 3px 0; width: 92px; }
.wb-panel .wb-strip th { vertical-align: middle; }
.wb-panel .wb-strip .wb-branch { border-left: 3px solid #e8821e; padding-left: 4px; }
.wb-strip img { display: block; width: 100%; }
.wb-screen { display: grid; gap: 6px; padding: 8px; border: 2px solid var(--jp-border-color2); border-radius: 4px; }
.wb-screen { cursor: pointer; outline: none; color: var(--jp-ui-font-color1); font-size: var(--jp-ui-font-size1); }
.wb-screen:focus { border-color: var(--jp-brand-color1); }
.wb-screen:focus .wb-unfocused, .wb-screen:not(:focus) .wb-focused { display: none; }
.wb-screen canvas { height: 256px; }
</style>"""

# A panel is three outputs in a row: the widget, this switch, and the snapshot. While the widget is alive the switch
# hides the snapshot. In a reopened notebook it hides the dead widget's "model not found" instead.
_SWITCH = """<style class="wb-switch">
.jp-OutputArea-child:has(.wb-switch),
.jp-OutputArea-child:has(+ * .wb-switch):not(:has(.wb-panel)),
.jp-OutputArea-child:has(.wb-panel) + :has(.wb-switch) + .jp-OutputArea-child { display: none; }
</style>"""
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"

open_panels: list["Panel"] = []
_replaced_panels: list["Panel"] = []


class KernelWatch(anywidget.AnyWidget):
    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")


class Panel:
    """A box of widgets. Subclasses call `set_children`, write `snapshot`, and release what they hold in `close`.

    Running a cell again first closes the panels that it made before.
    """

    def __init__(self) -> None:
        self.closed = False
        self._cell = _current_cell()
        self.runners: list[Runner] = []
        self._snapshots: list[Any] = []
        self._style = widgets.HTML(STYLE).add_class("wb-style")
        self._watch = KernelWatch().add_class("wb-watch")
        self.error = widgets.HTML()
        self.failure: Exception | None = None  # why the panel has no result to show
        self.widget = widgets.VBox([self._style, self._watch, self.error]).add_class("wb-panel")
        self._snapshot_time = 0.0
        open_panels.append(self)
        _watch_cells()

    def set_children(self, controls: widgets.Widget, *rest: widgets.Widget) -> None:
        """Fill the panel from the top. Errors appear under `controls`, where the user is looking."""
        self.widget.children = [self._style, self._watch, controls, self.error, *rest]

    def snapshot(self) -> bytes:
        """A PNG of what the panel shows now. A saved notebook keeps it in place of the widgets."""
        raise NotImplementedError

    def update_snapshot(self, every: float = 0.0) -> None:
        """Redraw the snapshot, unless that was done in the last `every` seconds."""
        if self._snapshots and not self.closed and time.monotonic() - self._snapshot_time >= every:
            self._snapshot_time = time.monotonic()
            bundle = self._snapshot_bundle()
            for handle in self._snapshots:
                handle.update(bundle, raw=True)

    def catch_up(self) -> None:
        """Called after each cell, which may have changed what the panel shows."""

    def guarded(self, callback: Callable[..., object]) -> Callable[..., None]:
        """`callback`, made fit for a widget or a thread: its error shows in the panel, and the snapshot follows it."""

        @functools.wraps(callback)
        def run(*args: Any, **kwargs: Any) -> None:
            with self.showing_errors():
                self.error.value = ""
                try:
                    callback(*args, **kwargs)
                finally:
                    self.update_snapshot()
                if self.failure is not None:
                    self.show_error(self.failure)

        return run

    @contextlib.contextmanager
    def replacing(self, result: widgets.Widget) -> Iterator[None]:
        """Dim `result` while the block makes the next. If that fails, hide it, and keep the error as `failure`."""
        result.add_class("wb-waiting")
        try:
            yield
        except BaseException as error:
            self.failure = error if isinstance(error, Exception) else RuntimeError("This was interrupted. Try again.")
            self.show_error(self.failure)
            result.add_class("wb-failed")
            raise
        else:
            self.failure = None
            result.remove_class("wb-failed")
        finally:
            result.remove_class("wb-waiting")

    @contextlib.contextmanager
    def showing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.show_error(error)

    def show_error(self, error: Exception) -> None:
        summary = html.escape(f"{type(error).__name__}: {error}")
        details = html.escape("".join(traceback.format_exception(error)))
        self.error.value = f'<details class="wb-error"><summary>{summary}</summary><pre>{details}</pre></details>'

    def stop(self) -> None:
        """Stop the panel's background work and wait for it to end."""
        for runner in self.runners:
            runner.stop()

    def close(self) -> None:
        """Stop the background work and take the widgets down, leaving the snapshot."""
        self.stop()
        if not self.closed:
            self.closed = True
            open_panels.remove(self)
            _close_widgets(self.widget)

    def _ipython_display_(self) -> None:
        if not self.closed:
            view = self.widget._repr_mimebundle_()[_WIDGET_VIEW]
            display({_WIDGET_VIEW: view, "text/plain": ""}, raw=True)
            display({"text/html": _SWITCH, "text/plain": ""}, raw=True)
        self._snapshots.append(display(self._snapshot_bundle(), raw=True, display_id=True))

    def _snapshot_bundle(self) -> dict[str, Any]:
        png = self.snapshot() if self.failure is None else pictures.sheet({}, str(self.failure).splitlines())
        return {"image/png": png, "text/plain": f"<{type(self).__name__}>"}


class Runner:
    """Start and Stop buttons, in `widget`, for `work(stopping)` on a background thread of `panel`.

    `work` should return soon after the event `stopping` is set. Its exception shows in the panel.
    """

    def __init__(
        self, panel: Panel, work: Callable[[threading.Event], object], start: str = "Start", stop: str = "Stop"
    ) -> None:
        self._panel, self._work, self._stop_label = panel, work, stop
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._start_button = widgets.Button(description=start, icon="play", button_style="primary")
        self._start_button.on_click(lambda _: self.start())
        self.widget = widgets.HBox([self._start_button])
        panel.runners.append(self)

    @property
    def running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self) -> None:
        """Start the work, unless it is running."""
        with self._lock:
            if self.running or self._panel.closed:
                return
            self._stopping.clear()
            # A button made inside a click's callback is answered even while a cell runs; an older one would wait.
            button = widgets.Button(description=self._stop_label, icon="stop", button_style="warning")
            button.on_click(self._ask_to_stop)
            self.widget.children = [button]
            self._thread = threading.Thread(target=self._run, args=(button,), name="workbench-panel", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """Ask the work to stop, and wait until it has."""
        with self._lock:
            self._stopping.set()
            thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _ask_to_stop(self, button: widgets.Button) -> None:
        button.disabled = True
        self._stopping.set()

    def _run(self, stop_button: widgets.Button) -> None:
        try:
            self._panel.guarded(self._work)(self._stopping)
        finally:
            self.widget.children = [self._start_button]
            stop_button.close()


def row(*children: widgets.Widget) -> widgets.HBox:
    """Widgets side by side, wrapping on a narrow screen."""
    return widgets.HBox(children).add_class("wb-row")


def note(text: str) -> widgets.HTML:
    """Plain text in a quieter colour."""
    return widgets.HTML(f'<span class="wb-note">{html.escape(text)}</span>')


def button(panel: Panel, label: str, icon: str, callback: Callable[..., object], *args: object) -> widgets.Button:
    """A button that calls `callback(*args)`, guarded by `panel`."""
    made = widgets.Button(description=label, icon=icon, layout={"width": "auto"})
    made.on_click(panel.guarded(lambda _: callback(*args)))
    return made


def menu(label: str, options: Mapping[str, Any], width: str = "200px", **more: Any) -> widgets.Dropdown:
    return widgets.Dropdown(options=options, description=label, layout={"width": width}, **more)


def slider(label: str, width: str, **more: Any) -> widgets.IntSlider:
    return widgets.IntSlider(description=label, layout={"width": width}, **more)


def replaced_panels() -> list[Panel]:
    """The panels, now closed, that the running cell made last time."""
    return list(_replaced_panels)


def refill(box: widgets.Box, children: Iterable[widgets.Widget]) -> None:
    """Give `box` new children, and free the earlier ones."""
    earlier, box.children = box.children, tuple(children)
    for child in earlier:
        _close_widgets(child)


def _close_widgets(widget: widgets.Widget) -> None:
    """Free a widget and those inside it; ipywidgets keeps every open one for ever."""
    widget.close()
    for child in getattr(widget, "children", ()):
        _close_widgets(child)


def _current_cell() -> str | None:
    """The id of the running cell, or its source where the front end sends no id."""
    kernel = getattr(get_ipython(), "kernel", None)
    request = kernel.get_parent() if kernel else {}
    return request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code")


@functools.cache
def _watch_cells() -> None:
    atexit.register(_stop_all)
    if shell := get_ipython():
        shell.events.register("pre_run_cell", _before_cell)
        shell.events.register("post_run_cell", _after_cell)


def _before_cell(info: object) -> None:
    cell = _current_cell()
    _replaced_panels[:] = [panel for panel in open_panels if cell is not None and panel._cell == cell]
    for panel in _replaced_panels:
        panel.close()


def _after_cell(result: Any) -> None:
    _replaced_panels.clear()
    if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):  # It only reached the main thread.
        _stop_all()
    for panel in list(open_panels):
        panel.catch_up()


def _stop_all() -> None:
    for runner in [runner for panel in open_panels for runner in panel.runners]:
        runner._stopping.set()  # A kernel that is shutting down has only seconds for all of them to save.
    for panel in list(open_panels):
        panel.stop()

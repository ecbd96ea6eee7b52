"""A view on screen, as HTML and SVG. matplotlib, which draws the saved pictures, is too slow for a live panel."""

import base64
from html import escape
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import numpy as np
import traitlets
from matplotlib.ticker import MaxNLocator

from workbench.views.view import COLOURS, Bars, Chart, View, thinned, to_png

TRACES_PER_PAGE, MAX_BARS, BARS_PER_COLUMN = 8, 8, 6
CHART_WIDTH = 230
_LEFT, _TOP, _BOTTOM, _HEIGHT = 44, 6, 110, 130  # of a chart, in pixels


class Screen(anywidget.AnyWidget):
    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    value = traitlets.Unicode().tag(sync=True)


class Stage(widgets.VBox):
    """Shows a `view` at one `step`. Without a step, as in `View.figure`, a dream is a film strip."""

    def __init__(self, height: int = 192, chart_width: int = CHART_WIDTH, screen: Screen | None = None) -> None:
        self.view, self.step = View(title=""), None
        self._height, self._chart_width, self._screen = height, chart_width, screen or Screen()
        self._first = widgets.BoundedIntText(description="Chart from value", step=TRACES_PER_PAGE)
        self._first.layout = {"width": "200px", "display": "none"}
        self._first.observe(lambda _: self.show(self.view, self.step), "value")
        super().__init__([self._screen, self._first])

    def show(self, view: View, step: Any = None) -> None:
        self.view, self.step, index = view, step, view.index(step)
        self._first.max = max(0, len(view.traces) - 1)
        self._first.layout.display = None if len(view.traces) > TRACES_PER_PAGE else "none"
        parts, cursor = [f"<div>{escape(line)}</div>" for line in view.text], None
        if step is None and view.start is not None:
            parts += [_strip(view)] if view.videos else []
        else:
            parts += [f'<div class="wb-caption">{escape(view.captions[index])}</div>'] if view.captions else []
            cursor = view.steps[index] if len(view.steps) > 1 else None
            frames = [_frame(label, video[index], self._height) for label, video in view.videos.items()]
            parts.append(_row(frames + [_bars(bars, index) for bars in view.bars[:MAX_BARS]]))
        traces = view.traces[self._first.value :][:TRACES_PER_PAGE]
        parts.append(_row([_chart(trace, cursor, CHART_WIDTH) for trace in traces]))
        width = self._chart_width if len(view.charts) < 4 else CHART_WIDTH
        parts.append(_row([_chart(chart, cursor, width) for chart in view.charts]))
        self._screen.value = "".join(parts)


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _row(parts: list[str]) -> str:
    return f'<div class="wb-row">{"".join(parts)}</div>' if parts else ""


def _frame(label: str, frame: np.ndarray, height: int) -> str:
    sharp = 'class="wb-pixels"' if len(frame) <= height else ""  # shrinking with sharp pixels would drop thin sprites
    picture = f'<img {sharp} height="{height}" src="{data_url("image/png", to_png(frame))}">'
    return f'<div><div class="wb-note wb-small">{escape(label)}</div>{picture}</div>'


def _strip(view: View) -> str:
    observed, dreamed = view.strip()

    def line(label: str, cells: list[str]) -> str:
        kinds = [' class="wb-branch"' if index == dreamed[0] else "" for index in observed + dreamed]
        return f"<tr><th>{escape(label)}</th>{''.join(map('<td{}>{}</td>'.format, kinds, cells))}</tr>"

    heading = f'<td colspan="{len(observed)}">Observed</td><td colspan="{len(dreamed)}" class="wb-branch">Dreamed</td>'
    lines = [f"<tr><th></th>{heading}</tr>", line("Step", [str(view.steps[index]) for index in observed + dreamed])]
    lines += [line(name, [_frame("", video[i], 92) for i in observed + dreamed]) for name, video in view.videos.items()]
    return f'<table class="wb-strip">{"".join(lines)}</table>'


def _bars(bars: Bars, index: int) -> str:
    lines = (
        f'<div><span>{escape(label)}</span><i><b style="width:{min(value / bars.top, 1):.0%};'
        f'background:{COLOURS[0]}"></b></i>{abs(value):.2f}</div>'
        for label, value in zip(bars.labels, bars.values[index], strict=True)
    )
    style = f"grid-template-rows:repeat({min(BARS_PER_COLUMN, len(bars.labels))},auto)"
    return f'<div>{escape(bars.title)}<div class="wb-bars" style="{style}">{"".join(lines)}</div></div>'


def _chart(chart: Chart, cursor: int | None, width: int) -> str:
    keys = zip(chart.lines, COLOURS, strict=False) if len(chart.lines) > 1 else ()
    legend = "".join(f' <small style="color:{colour}">━&nbsp;{escape(label)}</small>' for label, colour in keys)
    return (
        f'<div style="width:{width}px"><div>{escape(chart.title)}{legend}</div>'
        f'<svg width="{width}" height="{_HEIGHT}" font-size="11" fill="var(--jp-ui-font-color2)">'
        f'{_plot(chart, cursor, width - 14)}</svg><div class="wb-note wb-small">{escape(chart.note)}</div></div>'
    )


def _plot(chart: Chart, cursor: int | None, right: int) -> str:
    lines = [(thinned(y), colour, 1.6) for y, colour in zip(chart.lines.values(), COLOURS, strict=False)]
    lines = [(thinned(y), lines[-1][1], 0.5) for y in chart.faint] + lines
    if not (limits := chart.limits()):
        return _label(right / 2, _HEIGHT / 2, "middle", "nothing yet")
    first = chart.x.min() if len(chart.x) > 1 else 0
    span = first, max(chart.x.max(), first + 1)
    ticks = MaxNLocator(3).tick_values(*limits)
    parts = [_label(_LEFT, 126, "start", f"{first:,.0f}"), _label(right, 126, "end", f"{span[1]:,.0f}")]
    parts.append(_label((_LEFT + right) / 2, 126, "middle", chart.x_label))
    for tick, level in zip(ticks, np.linspace(_BOTTOM, _TOP, len(ticks)), strict=True):
        parts.append(f'<path d="M{_LEFT} {level:.1f}H{right}" stroke="var(--jp-border-color2)"/>')
        parts.append(_label(_LEFT - 4, level + 4, "end", f"{tick:.6g}"))
    across = np.interp(thinned(chart.x), span, (_LEFT, right)).tolist()
    for y, colour, thickness in lines:
        down = np.interp(y, (ticks[0], ticks[-1]), (_BOTTOM, _TOP)).tolist()
        if points := [f"{a:.1f} {b:.1f}" for a, b in zip(across, down, strict=True) if b == b]:  # not NaN
            style = f'fill="none" stroke="{colour}" stroke-width="{thickness if len(points) > 1 else 5}"'
            parts.append(f'<path class="wb-line" d="M{"L".join(points)}h0" {style} stroke-linecap="round"/>')
    for at, dashes in (cursor, "none"), (chart.start, "3"):
        if at is not None:
            style = f'stroke="var(--jp-ui-font-color1)" stroke-dasharray="{dashes}"'
            parts.append(f'<path d="M{np.interp(at, span, (_LEFT, right)):.1f} {_TOP}V{_BOTTOM}" {style}/>')
    return "".join(parts)


def _label(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'

"""Small line charts: SVG for live panels, where matplotlib would slow training, and matplotlib for snapshots."""

import html
import io
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLOURS = ("#2f86d6", "#e8821e")  # readable on light and dark backgrounds
MOST_POINTS = 250
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 230, 130, 44, 14, 6, 20


class Chart(NamedTuple):
    title: str
    x: np.ndarray
    lines: Mapping[str, np.ndarray]
    x_label: str = "step"


def to_html(charts: Sequence[Chart], cursor: int | None = None) -> str:
    """The charts side by side, wrapping. `cursor` marks one x."""
    return f'<div style="display:flex;flex-wrap:wrap;gap:4px 10px">{"".join(_svg(c, cursor) for c in charts)}</div>'


def to_png(title: str, charts: Sequence[Chart], frames: Mapping[str, np.ndarray]) -> bytes:
    """One picture of labelled `frames` and `charts`, four to a row."""
    frame_rows, chart_rows = math.ceil(len(frames) / 4), math.ceil(len(charts) / 4)
    figure = Figure((9.6, 0.5 + 1.9 * (frame_rows + chart_rows)), dpi=80, layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", fontsize=11, parse_math=False)
    grid = figure.add_gridspec(max(1, frame_rows + chart_rows), 4)
    for index, (label, frame) in enumerate(frames.items()):
        axes = figure.add_subplot(grid[index])
        axes.imshow(frame, interpolation="nearest", cmap="gray", vmin=0, vmax=255)
        axes.set_title(label, fontsize=10, parse_math=False)
        axes.set_axis_off()
    for index, chart in enumerate(charts):
        axes = figure.add_subplot(grid[4 * frame_rows + index])
        for (label, y), colour in zip(chart.lines.items(), COLOURS, strict=False):
            axes.plot(_thinned(chart.x), _thinned(y), color=colour, label=label, marker="." * (len(y) == 1))
        axes.set_title(chart.title, fontsize=10, parse_math=False)
        axes.set_xlabel(chart.x_label, fontsize=8)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        if len(chart.lines) > 1 and not index:
            axes.legend(fontsize=8, frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": None})
    return buffer.getvalue()


def _thinned(values: np.ndarray) -> np.ndarray:
    """Means of neighbouring values, where there are more than a chart can show."""
    edges = np.arange(0, len(values), max(1, math.ceil(len(values) / MOST_POINTS)))
    return np.add.reduceat(values.astype(np.float64), edges) / np.diff([*edges, len(values)]) if len(values) else values


def _ticks(values: np.ndarray) -> np.ndarray:
    low, high = values.min(), values.max()
    return np.asarray(MaxNLocator(3).tick_values(*((low, high) if high > low else (low - 1, high + 1))))


def _svg(chart: Chart, cursor: int | None) -> str:
    lines = {label: _thinned(y) for label, y in chart.lines.items()}
    x, heights = _thinned(chart.x), np.concatenate(list(lines.values()))
    heights = heights[np.isfinite(heights)]
    parts = [f'<text x="{_WIDTH / 2}" y="{_HEIGHT / 2}" text-anchor="middle">nothing yet</text>']
    if len(heights):
        end, y_ticks = max(chart.x.max(), 1), _ticks(heights)
        left, right, top, bottom = _LEFT, _WIDTH - _RIGHT, _TOP, _HEIGHT - _BOTTOM

        def across(value: np.ndarray | int) -> np.ndarray:
            return np.asarray(np.interp(value, (0, end), (left, right)))

        def down(value: np.ndarray) -> np.ndarray:
            return np.interp(value, y_ticks[[0, -1]], (bottom, top))

        parts = [
            f'<path d="M{left} {y:.1f}H{right}" stroke="var(--jp-border-color2)"/>'
            f'<text x="{left - 4}" y="{y + 4:.1f}" text-anchor="end">{tick:.4g}</text>'
            for tick, y in zip(y_ticks, down(y_ticks), strict=True)
        ]
        parts.append(f'<text x="{left}" y="{_HEIGHT - 4}">0</text>')
        parts.append(f'<text x="{right}" y="{_HEIGHT - 4}" text-anchor="end">{chart.x_label} {end:,.0f}</text>')
        for y, colour in zip(lines.values(), COLOURS, strict=False):
            points = [f"{a:.1f} {b:.1f}" for a, b in zip(across(x), down(y), strict=True) if np.isfinite(b)]
            style = f'fill="none" stroke="{colour}" stroke-width="{1.6 if len(points) > 1 else 5}"'
            parts.append(f'<path class="wb-line" d="M{"L".join(points)}h0" {style} stroke-linecap="round"/>')
        if cursor is not None:
            parts.append(f'<path d="M{across(cursor):.1f} {top}V{bottom}" stroke="var(--jp-ui-font-color1)"/>')
    keys = zip(lines, COLOURS, strict=False) if len(lines) > 1 else ()
    legend = "".join(f' <small style="color:{colour}">{html.escape(label)}</small>' for label, colour in keys)
    return (
        f'<div style="width:{_WIDTH}px"><div>{html.escape(chart.title)}{legend}</div>'
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="11" fill="var(--jp-ui-font-color2)">'
        f"{''.join(parts)}</svg></div>"
    )

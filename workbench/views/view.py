"""What a view holds, and the renderer of every saved picture. Figures are laid out by hand, which is quick to draw."""

import io
import math
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from pydantic import Field

from workbench.checks import Positive, checked
from workbench.files import write_file
from workbench.views.movies import MOVIES

COLOURS = ("#2f86d6", "#e8821e")  # readable on light and dark backgrounds
MAX_POINTS, MAX_TRACES = 400, 4
LEAST_RANGE = 2e-3  # of a chart, as a share of its largest value
STRIP_OBSERVED, STRIP_DREAMED = 2, 8  # the columns of a film strip
_WIDTH, _MARGIN, _LINE, _FRAME, _STRIP_FRAME, _CHART_WIDTH, _CHART_HEIGHT = 10.0, 0.15, 0.19, 1.8, 0.86, 2.42, 2.1
_TEXT: dict[str, Any] = {"fontsize": 9, "parse_math": False}  # names from environments stay text


class Chart(NamedTuple):
    title: str
    x: np.ndarray
    lines: Mapping[str, np.ndarray]
    x_label: str = "step"
    note: str = ""  # how to read it
    faint: Sequence[np.ndarray] = ()  # more lines like the last, drawn thinly
    start: int | None = None  # where observation ends

    def limits(self) -> tuple[float, float] | None:
        """Of the y axis, wide enough that rounding noise looks flat. None if there is no value."""
        lines = [y[np.isfinite(y)] for y in map(thinned, [*self.lines.values(), *self.faint])]
        if not len(values := np.concatenate(lines)):
            return None
        low, high = float(values.min()), float(values.max())
        size = max(-low, high, 0 if lines[0].any() else 1)  # beside a line of zeros, 1e-5 is noise
        if len(lines) > 1 and len(set(lines[0])) > 1:  # the real values set the scale, however little they move
            return low, high
        margin = max(LEAST_RANGE * size - (high - low), 0) / 2 if low < high else size / 2
        return low - margin, high + margin


class Bars(NamedTuple):
    title: str
    labels: Sequence[str]
    values: np.ndarray  # (time, labels)
    top: float = 1.0


@dataclass(kw_only=True, eq=False, repr=False)
class View:
    """Pictures and charts over `steps`. Videos, bars and captions have one entry for each step."""

    title: str
    text: Sequence[str] = ()  # lines under the title
    steps: np.ndarray = field(default_factory=lambda: np.arange(1))
    captions: Sequence[str] = ()
    videos: dict[str, np.ndarray] = field(default_factory=dict)  # uint8 (time, height, width), or with RGB last
    traces: list[Chart] = field(default_factory=list)  # one for each number in the observation
    charts: list[Chart] = field(default_factory=list)
    bars: list[Bars] = field(default_factory=list)
    start: int | None = None  # of a dream: the last step that was observed

    def index(self, step: int | None) -> int:
        """The position of `step` in the arrays. None is the middle step."""
        first, last = int(self.steps[0]), int(self.steps[-1])
        return len(self.steps) // 2 if step is None else between("step", step, first, last) - first

    def strip(self) -> tuple[list[int], list[int]]:
        """The indices that a dream's film strip shows: the last observed, and some of the dreamed."""
        last, end = self.index(self.start), len(self.steps) - 1
        dreamed = np.linspace(last + 1, end, min(STRIP_DREAMED, end - last)).round().astype(int)
        return list(range(last + 1))[-STRIP_OBSERVED:], dreamed.tolist()

    def figure(self, step: int | None = None) -> Figure:
        """The view at `step`. Without one, a dream is a film strip and any other view shows its middle step."""
        return _Drawing(self, step).figure

    def png(self, step: int | None = None) -> bytes:
        return to_png(self.figure(step))

    @checked
    def export(
        self, path: str | os.PathLike, step: int | None = None, fps: Annotated[Positive, Field(ge=0.1, le=50)] = 10
    ) -> Path:
        """Write `figure(step)` to a .png file, or every step to a .gif or an .mp4."""
        if (kind := Path(path).suffix.lower()) not in (".png", *MOVIES):
            raise ValueError(f"Cannot export {Path(path).name!r}. End its name with .png, .gif or .mp4.")
        data = self.png(step) if kind == ".png" else MOVIES[kind](_Drawing(self, self.steps[0]).pages(), fps)
        return write_file(path, data)

    def __repr__(self) -> str:
        return f"<{self.title}>"

    def _repr_png_(self) -> bytes:
        return self.png()


def between(name: str, value: int, low: int, high: int) -> int:
    if value not in range(low, high + 1):
        raise ValueError(f"{name} must be between {low} and {high}, not {value!r}.")
    return int(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def thinned(values: np.ndarray) -> np.ndarray:
    """Means of neighbouring values, where there are more than a chart can show."""
    edges = np.arange(0, len(values), max(1, math.ceil(len(values) / MAX_POINTS)))
    return np.add.reduceat(values.astype(np.float64), edges) / np.diff([*edges, len(values)]) if len(values) else values


def to_png(*parts: Figure | np.ndarray) -> bytes:
    """Figures or uint8 frames of one width, from the top down."""
    pixels = [np.asarray(x) if isinstance(x, np.ndarray) else _rendered(x) for x in parts]
    Image.fromarray(np.concatenate(pixels)).save(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


def _rendered(figure: Figure) -> np.ndarray:
    (canvas := FigureCanvasAgg(figure)).draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


class _Drawing:
    """A view's figure. Positions are in inches from the top left."""

    def __init__(self, view: View, step: int | None) -> None:
        self.view, is_strip = view, step is None and view.start is not None
        text = [wrapped for line in view.text for wrapped in textwrap.wrap(line, 135, subsequent_indent="    ")]
        title = textwrap.wrap(view.title, 105, subsequent_indent="    ") or [""]
        charts, top = view.traces[:MAX_TRACES] + view.charts, 0.41 + _LINE * len(title + text)
        frames = math.ceil(len(view.videos) / 5) * (_FRAME + 0.3)
        if is_strip and view.videos:
            frames = len(view.videos) * (_STRIP_FRAME + 0.04) + 0.45
        self.charts_top = top + frames
        self.height = self.charts_top + math.ceil((len(charts) + 2 * len(view.bars)) / 4) * _CHART_HEIGHT
        self.figure = Figure((_WIDTH, self.height), dpi=90)
        for number, line in enumerate(title):
            self._write(0.25 + _LINE * number, line).set_fontsize(11)
        for number, line in enumerate(text, len(title)):
            self._write(0.29 + _LINE * number, line)
        self.caption = self._write(top - 0.12, "")
        self.images = self._strip(top + 0.3) if is_strip else self._frames(top + 0.25)
        self.bars = [self._bars(2 * number, bars) for number, bars in enumerate(view.bars)]
        self.cursors = []
        for number, chart in enumerate(charts, 2 * len(view.bars)):
            axes = self._chart(number, chart)
            if not is_strip and len(view.steps) > 1 and np.array_equal(chart.x, view.steps):
                self.cursors.append(axes.axvline(view.steps[0], color="#333", linewidth=0.8))
        if not is_strip:
            self.move(view.index(step))

    def move(self, index: int) -> list[Any]:
        """Show another step, and give the artists that depend on it."""
        self.caption.set_text(self.view.captions[index] if self.view.captions else "")
        for image, video in zip(self.images, self.view.videos.values(), strict=True):
            image.set_data(video[index])
        for patches, bars in zip(self.bars, self.view.bars, strict=True):
            for patch, value in zip(patches, bars.values[index], strict=True):
                patch.set_height(value)
        for cursor in self.cursors:
            cursor.set_xdata([self.view.steps[index]] * 2)
        return [self.caption, *self.cursors, *self.images, *(patch for patches in self.bars for patch in patches)]

    def pages(self) -> Iterator[np.ndarray]:
        """Every step. What stays the same is drawn once."""
        canvas: Any = FigureCanvasAgg(self.figure)
        for artist in self.move(0):
            artist.set_visible(False)
        canvas.draw()
        still = canvas.copy_from_bbox(self.figure.bbox)
        for index in range(len(self.view.steps)):
            canvas.restore_region(still)
            for artist in self.move(index):
                artist.set_visible(True)
                self.figure.draw_artist(artist)
            yield np.asarray(canvas.buffer_rgba())[..., :3]

    def _write(self, top: float, text: str) -> Any:
        return self.figure.text(_MARGIN / _WIDTH, 1 - top / self.height, text, **_TEXT)

    def _axes(self, left: float, top: float, width: float, height: float, title: str) -> Axes:
        box = left / _WIDTH, 1 - (top + height) / self.height, width / _WIDTH, height / self.height
        (axes := self.figure.add_axes(box)).set_title(title, loc="left", **_TEXT)
        return axes

    def _picture(self, left: float, top: float, side: float, title: str, frame: np.ndarray) -> Any:
        (axes := self._axes(left, top, side, side, title)).set_axis_off()
        sharp = len(frame) <= side * self.figure.dpi  # shrinking with sharp pixels would drop thin sprites
        return axes.imshow(frame, interpolation="nearest" if sharp else "antialiased", cmap="gray", vmin=0, vmax=255)

    def _frames(self, top: float) -> list[Any]:
        return [
            self._picture(_MARGIN + i % 5 * (_FRAME + 0.15), top + i // 5 * (_FRAME + 0.3), _FRAME, label, video[0])
            for i, (label, video) in enumerate(self.view.videos.items())
        ]

    def _strip(self, top: float) -> list[Any]:
        """A row for each video. Nothing in it moves, so it gives no images."""
        (observed, dreamed), pitch = self.view.strip(), _STRIP_FRAME + 0.03
        headings = {observed[0]: "Observed", dreamed[0]: "Dreamed"}
        for row, (label, video) in enumerate(self.view.videos.items()):
            self._write(top + (row + 0.6) * pitch, label.replace(": ", "\n")).set_fontsize(8)
            for column, index in enumerate(observed + dreamed):
                title = "" if row else f"{headings.get(index, '')}\nstep {self.view.steps[index]}"
                left = 0.9 + column * pitch + 0.1 * (index in dreamed)
                axes = self._picture(left, top + row * pitch, _STRIP_FRAME, title, video[index]).axes
                if index == dreamed[0]:
                    axes.plot([-0.075] * 2, [0, 1], c=COLOURS[1], transform=axes.transAxes, clip_on=False)
        return []

    def _chart_axes(self, number: int, title: str, span: int = 1) -> Axes:
        left, top = _MARGIN + number % 4 * _CHART_WIDTH, self.charts_top + number // 4 * _CHART_HEIGHT
        axes = self._axes(left + 0.45, top + 0.25, span * _CHART_WIDTH - 0.6, _CHART_HEIGHT - 0.95, title)
        axes.tick_params(labelsize=7)
        axes.yaxis.get_offset_text().set_fontsize(7)
        axes.locator_params(nbins=4)
        axes.spines[["top", "right"]].set_visible(False)
        return axes

    def _bars(self, number: int, bars: Bars) -> Any:
        axes = self._chart_axes(number, bars.title, span=2)
        upright = sum(len(label) + 2 for label in bars.labels) > 70  # the letters that fit along the axis
        axes.set_xticks(range(len(bars.labels)), bars.labels, rotation=90 * upright, parse_math=False)
        axes.set_ylim(0, bars.top)
        return axes.bar(range(len(bars.labels)), bars.values[0], color=COLOURS[0])

    def _chart(self, number: int, chart: Chart) -> Axes:
        axes, x = self._chart_axes(number, chart.title), thinned(chart.x)
        for (label, y), colour in zip(chart.lines.items(), COLOURS, strict=False):
            axes.plot(x, thinned(y), color=colour, label=label, linewidth=1.2, marker="." * (len(y) == 1))
        for y in chart.faint:
            axes.plot(x, thinned(y), color=COLOURS[len(chart.lines) - 1], linewidth=0.8, alpha=0.4)
        if limits := chart.limits():
            axes.update_datalim([(x[0], y) for y in limits], updatex=False)
            axes.ticklabel_format(axis="y", useOffset=False)
        if chart.start is not None:
            axes.axvline(chart.start, color="#777", linestyle="--", linewidth=0.8)
        if len(chart.lines) > 1:
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.28), ncols=2, fontsize=7, frameon=False)
        axes.set_xlabel(chart.x_label, fontsize=8, labelpad=1)
        return axes

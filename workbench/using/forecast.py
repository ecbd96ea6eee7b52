"""A forecast as arrays, as a table and as a fan chart."""

import io
import math
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.checks import check_names, safe_csv
from workbench.data.episode import Episode
from workbench.envs.recordings import Classes
from workbench.files import write_file
from workbench.models import nested
from workbench.models.observations import Observations

MOST_CHARTS, FRAMES = 8, 6
REAL, FORECAST = "#2f86d6", "#e8821e"


class _Value(NamedTuple):
    """One number of an observation that is no image."""

    label: str
    column: int
    key: Any


class Forecast:
    """`mean`, `low` and `high` are like the observation, with time first, and [0] is one step on.

    `update` is that of the weights, and `note` says so, and what the band of this `level` cannot promise.
    """

    def __init__(
        self,
        observations: Observations,
        like: Episode,
        values: np.ndarray,
        history: np.ndarray,
        actual: np.ndarray,
        steps: np.ndarray,
        times: np.ndarray | None,
        level: float,
        update: int,
        note: str,
    ) -> None:
        """The arrays have all values side by side. `steps` and `times` span the `history` and the forecast."""
        self.level, self.update, self.note = level, update, note
        self._values, self._history, self._actual, self._steps, self._times = values, history, actual, steps, times
        self._images, self._shown, first = observations.images, list[_Value](), 0
        parts, names = {}, like.columns.get("observations", [])
        for key in observations.keys:
            shape = key.space.shape or ()
            part = values[..., first : first + math.prod(shape)]
            if key.kind == "discrete":  # the classes within the band, or with no band all of them
                lowest = np.ravel(key.space.start)  # type: ignore[union-attr]
                part[1] = np.fmax(np.ceil(part[1] - 1e-9), lowest).astype(int)
                part[2] = np.fmin(np.floor(part[2] + 1e-9), lowest + nested.class_counts(key.space) - 1)
            parts[key.path] = _like(key, part.reshape(3, -1, *shape), nested.pick(like.observations, key.path))
            for at, index in enumerate(np.ndindex(shape) if key.kind != "image" else ()):
                label = key.name + (str(list(index)) if part.shape[-1] > 1 else "")
                named = not key.path and len(names) == part.shape[-1]
                self._shown.append(_Value(names[at] if named else label, first + at, key))
            first += part.shape[-1]
        self.mean, self.low, self.high = (
            nested.build(observations.space, lambda path, _, at=at: parts[path][at] if path in parts else None)  # type: ignore[misc]
            for at in range(3)
        )

    @property
    def table(self) -> pd.DataFrame:
        """A row for each step and value, images aside. `actual` is empty where it is not known."""
        now, tables = len(self._history), []
        when = {"step": self._steps[now:]} | ({} if self._times is None else {"time": self._times[now:]})
        for label, column, key in self._shown:
            found = dict(zip(["mean", "low", "high"], self._values[..., column], strict=True))
            table = pd.DataFrame(found | {"actual": self._actual[:, column]})
            if isinstance(key.space, Classes):
                table = table.map(dict(enumerate(key.space.names.tolist())).get)
            tables.append(pd.DataFrame(when | {"key": label}).join(table))
        if not tables:
            return pd.DataFrame(columns=[*when, "key", "mean", "low", "high", "actual"])
        return pd.concat(tables).sort_values("step", kind="stable", ignore_index=True)

    def plot(self, axes: Axes | Sequence[Axes]) -> None:
        """Draw the first values into matplotlib `axes`, one into each: the history, the band and the truth."""
        x, now = self._steps if self._times is None else self._times, len(self._history)
        for one, (label, column, key) in zip(np.ravel(np.array(axes)), self._shown, strict=False):
            real = np.concatenate([self._history[:, column], self._actual[:, column]])
            mean, low, high = np.insert(self._values[..., column], 0, real[now - 1], 1)
            one.fill_between(
                x[now - 1 :], low, high, color=FORECAST, alpha=0.25, lw=0, label=f"{100 * self.level:g}% band"
            )
            one.plot(x[now - 1 :], mean, color=FORECAST, label="forecast")
            one.plot(x, real, color=REAL, linewidth=1.2, label="recorded")
            one.axvline(x[now - 1], color="#777", linestyle="--", linewidth=0.8)
            one.set_ylabel(label, parse_math=False)
            one.set_xlabel("step" if self._times is None else "time")
            one.tick_params("x", labelrotation=30 * (x.dtype.kind == "M"))
            one.spines[["top", "right"]].set_visible(False)
            if isinstance(key.space, Classes):
                one.set_yticks(range(len(key.space.names)), key.space.names, parse_math=False)

    def figure(self) -> Figure:
        """A fan chart for each of the first values, and some mean frames of each image."""
        charts, more = min(len(self._shown), MOST_CHARTS), f" The first {MOST_CHARTS} values are shown."
        words = textwrap.wrap(f"{self._title}. {self.note}{more * (len(self._shown) > charts)}", 125)
        rows = math.ceil(charts / 2) + len(self._images)
        figure = Figure((10, 2.4 * rows + 0.4 + 0.2 * len(words)), dpi=90, layout="constrained")
        figure.suptitle("\n".join(words), x=0.01, ha="left", fontsize=10, parse_math=False)
        grid = figure.add_gridspec(rows, FRAMES)
        span = FRAMES // min(max(charts, 1), 2)
        self.plot([figure.add_subplot(grid[at // 2, at % 2 * span : (at % 2 + 1) * span]) for at in range(charts)])
        if charts:
            figure.legend(
                *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
            )
        for row, key in enumerate(self._images, rows - len(self._images)):
            video = key.pack(nested.pick(self.mean, key.path)).numpy()
            for place, at in enumerate(np.unique(np.linspace(0, len(video) - 1, FRAMES).astype(int))):
                (axes := figure.add_subplot(grid[row, place])).set_axis_off()
                axes.imshow(
                    video[at, ..., -3:] if key.shape[-1] % 3 == 0 else video[at, ..., -1], "gray", vmin=0, vmax=255
                )
                axes.set_title(f"{at + 1} ahead", fontsize=9)
        return figure

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write the table to a .csv file, or the chart to a .png."""
        check_names("file ending", [kind := Path(path).suffix.lower()], (".csv", ".png"))
        if kind == ".csv" and not self._shown:
            raise ValueError("A forecast of images has no table. Export a .png, or take the frames from its mean.")
        return write_file(path, safe_csv(self.table).encode() if kind == ".csv" else self._repr_png_())

    @property
    def _title(self) -> str:
        return f"Forecast from step {self._steps[len(self._history) - 1]:,} to {self._steps[-1]:,}"

    def __repr__(self) -> str:
        return f"<{self._title}. {self.note}>"

    def _repr_png_(self) -> bytes:
        self.figure().savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def _like(key: Any, values: np.ndarray, real: np.ndarray) -> Any:
    """Classes and pixels as the episode has them. Any other mean needs floats, and so does a missing band."""
    if isinstance(key.space, Classes) and real.dtype.kind in "OU":
        return key.space.names[values.astype(int)]
    whole = key.kind != "vector" and real.dtype.kind != "f"
    return [x.round().astype(real.dtype) if whole and np.isfinite(x).all() else x for x in values]

"""A report as a table with charts, and its exports."""

import base64
import html
import math
import os
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from workbench.analysis.verdict import number, verdict
from workbench.checks import check_names, safe_csv
from workbench.files import write_file
from workbench.views.view import to_png

MOST_CHARTS = 12
BASELINE_STYLES = {"last": ":", "mean": "-.", "linear": "--"}
MEANINGS = {
    "error": "The squared error of the mean future, over each key's variance. 0 is exact, and 1 is the data's mean.",
    "rmse": "The root of that squared error, for one key in its own units.",
    "coverage": "How often the truth lies within nine sampled futures. 0.8 is right; less is overconfident.",
    "small_things": "The share of small, moving things that a dream has in their place.",
    "objects_kept": "The share of the real objects that a dream still has, wherever they are. The rest are lost.",
    "objects_invented": "The objects that a dream has too many, over the real ones.",
    "action_gain": "The share of the error under shuffled actions that the true ones remove. 0 ignores the actions.",
    "reward_rmse": "The error of each reward, foreseen a step ahead.",
    "ending_ratio": "Endings foreseen over real ones. 1 is right.",
    "ending_brier": "The squared error of the chance of an ending.",
    "score": "The mean return of the agent that samples, of the greedy one, and of random play.",
}
_LATEX = {x: rf"\{x}" for x in "&%$#_{}"} | {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "\n": " "}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}


@dataclass(eq=False, repr=False)
class Card:
    """`table` has a row for each model, measure and horizon, with the `low` and `high` of a 95% interval."""

    table: pd.DataFrame
    title: str
    note: str = ""  # on the baselines and the weights

    @property
    def verdict(self) -> str:
        """Whether each model beats the baselines, in words."""
        return verdict(self.table)

    def figure(self, heading: bool = True) -> Figure:
        """A chart for each measure that has several horizons, or else for each that has one, under the verdict."""
        words = [self.title, *(x for line in self.verdict.splitlines() for x in textwrap.wrap(line, 125))] * heading
        timed = self.table.dropna(subset="horizon")
        lines = timed.groupby("measure").filter(lambda rows: rows.horizon.nunique() > 1)
        charts = list((lines if len(lines) else timed).groupby("measure", sort=False))
        charts = sorted(charts, key=lambda chart: str(chart[0]).startswith("rmse"))[:MOST_CHARTS]
        rows, models = max(math.ceil(len(charts) / 4), 1), list(self.table.model.unique())
        figure, drawn = Figure((10, 2.3 * rows + 0.4 + 0.2 * len(words)), dpi=90, layout="constrained"), {}
        for place, (measure, table) in enumerate(charts, 1):
            axes = figure.add_subplot(rows, min(len(charts), 4), place)
            for model, line in table.groupby("model", sort=False):
                color = "#777" if model in BASELINE_STYLES else f"C{models.index(model)}"
                style = BASELINE_STYLES.get(str(model), "-")
                (drawn[model],) = axes.plot(line.horizon, line.value, color=color, linestyle=style, marker=".")
                axes.fill_between(line.horizon.astype(int), line.low, line.high, color=color, alpha=0.15, lw=0)
            axes.set_title(str(measure), loc="left", fontsize=9, parse_math=False)
            axes.set_yscale("log" if measure == "error" and (table.value > 0).all() else "linear")
            axes.set_xticks(sorted(table.horizon.unique())[:: math.ceil(table.horizon.nunique() / 8)])
            axes.set_xlabel("steps ahead", fontsize=8)
            axes.tick_params(which="both", labelsize=7)
            axes.spines[["top", "right"]].set_visible(False)
        legend = figure.legend(
            drawn.values(), [f" {x}" for x in drawn], loc="outside lower center", ncols=5, frameon=False
        )
        for text in (*legend.get_texts(), figure.suptitle("\n".join(words), x=0.01, ha="left", fontsize=10)):
            text.set_parse_math(False)
        return figure

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write it to a .html, .csv, .tex or .png file."""
        writers = {".html": self._page, ".csv": lambda: safe_csv(self.table), ".tex": self._latex}
        check_names("file ending", [kind := Path(path).suffix.lower()], (*writers, ".png"))
        return write_file(path, to_png(self.figure()) if kind == ".png" else writers[kind]().encode())

    def __repr__(self) -> str:
        return f"{self.title}\n{self.verdict}\n\n{self._cells().to_string(index=False)}\n\n{self.note}"

    def _repr_html_(self) -> str:
        chart = base64.b64encode(to_png(self.figure(heading=False))).decode()
        said = "".join(f"<p><b>{html.escape(line)}</b></p>" for line in self.verdict.splitlines())
        shown = {measure.partition("/")[0] for measure in self.table.measure}
        notes = "".join(f"<li><b>{name}</b>: {html.escape(x)}</li>" for name, x in MEANINGS.items() if name in shown)
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><h3>{html.escape(self.title)}</h3>{said}'
            f'<img alt="Each measure against the horizon" style="max-width:100%" src="data:image/png;base64,{chart}">'
            f"{self._cells().to_html(index=False, border=0)}<p>{html.escape(self.note)} Brackets hold 95% intervals "
            f"over episodes, where there are at least five.</p><ul>{notes}</ul></div>"
        )

    def _cells(self) -> pd.DataFrame:
        """A row for each measure and horizon, and a column for each model."""
        models, rows = list(self.table.model.unique()), dict[tuple[str, str], dict[str, str]]()
        for model, measure, horizon, value, low, high in self.table.itertuples(index=False):
            row = rows.setdefault((measure, "" if pd.isna(horizon) else str(horizon)), {})
            row[model] = number(value) + f" [{number(low)}, {number(high)}]" * (number(low) != number(high))
        order = sorted(rows, key=lambda key: [*MEANINGS, kind := key[0].partition("/")[0]].index(kind))
        cells = [[*key, *(rows[key].get(model, "") for model in models)] for key in order]
        return pd.DataFrame(cells, columns=["measure", "horizon", *models])

    def _page(self) -> str:
        style = "body{font:15px system-ui;max-width:960px;margin:auto}td,th{padding:2px 12px;text-align:right}"
        head = f'<!doctype html><meta charset="utf-8"><title>{html.escape(self.title)}</title><style>{style}</style>'
        return head + self._repr_html_()

    def _latex(self) -> str:
        """It needs the package booktabs."""
        cells, escapes = self._cells(), str.maketrans(_LATEX)
        head, *body = (" & ".join(x.translate(escapes) for x in row) + r" \\" for row in [cells.columns, *cells.values])
        begin = rf"\begin{{tabular}}{{l{'r' * (cells.shape[1] - 1)}}}"
        return "\n".join([begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])

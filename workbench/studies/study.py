"""The interquartile mean over seeds, and its bootstrap interval, along each group's training."""

import dataclasses
import functools
import io
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from workbench.checks import Count, check_names, checked, safe_csv
from workbench.files import write_file
from workbench.studies.groups import differing, grouped, read_runs
from workbench.studies.published import read_published, seeds_in_steps
from workbench.training.trainer import LAST_GAMES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ENOUGH_SEEDS = 5
RESAMPLES = 2000
OF_GAMES = ("score", "length")  # a run's is the mean of its last games, as everywhere else
_COLUMN_OF = {"steps": "step", "seconds": "seconds"}
_MARGIN = 1 + 1e-9  # keeps a value on the edge of a window inside it, despite rounding


@dataclasses.dataclass(frozen=True, eq=False)
class Study:
    """What `compare` returns.

    Attributes:
        x: "steps" or "seconds", which is also the name of that column in `curves` and `table`.
        metric: The name of the metric that is compared.
        curves: One row per point, with `env`, `group`, `published`, `seeds`, the x, the interquartile mean `iqm`,
            and `low` and `high`, the ends of its 95% bootstrap interval.
        table: One row per group, with the settings that differ, at the last x that all of its environment's reach.
        notes: What to beware of, such as too few seeds or runs that were left out.
        metrics: The names that `metric` can take for these runs.
    """

    x: str
    metric: str
    curves: pd.DataFrame
    table: pd.DataFrame
    notes: list[str]
    metrics: list[str]

    def figure(self) -> "Figure":
        """A matplotlib figure of `curves`, with a chart for each environment."""
        from workbench.studies.figure import draw  # matplotlib is slow to import, and training does without it

        return draw(self.curves, self.x, self.metric)

    def to_csv(self) -> str:
        """`curves` and the metric's name as CSV. A label that a spreadsheet would run gets an apostrophe in front."""
        return safe_csv(self.curves.assign(metric=self.metric))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `curves` to a .csv file, or the figure to a .png, .pdf or .svg file."""
        check_names("file ending", [kind := Path(path).suffix.lower()], (".csv", ".png", ".pdf", ".svg"))
        buffer = io.BytesIO()
        if kind == ".csv":
            buffer.write(self.to_csv().encode())
        else:
            self.figure().savefig(buffer, format=kind[1:], dpi=150)
        write_file(path, buffer.getvalue())

    def __repr__(self) -> str:
        return self.table[["env", "group", "seeds", self.x, "iqm", "low", "high"]].to_string(index=False)


@checked
def compare(
    runs: Any,
    x: str = "steps",
    metric: str = "score",
    *,
    points: Annotated[Count, Field(le=1000)] = 20,
    published: Path | None = None,
    frames_per_step: Count | None = None,
    warn: bool = True,
) -> Study:
    """Compare runs, live or finished, grouped by the settings that differ.

    Args:
        runs: A run folder, a folder of them, a pattern or a sweep's result; a list of those; or a dict of named ones.
        x: "steps", or "seconds" of wall time spent training.
        metric: A column of `Experiment.metrics`. A run's score is the mean of its last ten games.
        points: How many windows the longest run is cut into, each with one point.
        published: A file of published scores to draw beneath.
        frames_per_step: For `published`, where the environment is neither Atari nor DeepMind Control by name.
        warn: Whether the result's `notes` are also raised as warnings.

    Returns:
        A `Study` of each group's interquartile mean over seeds, read from the runs' last saves.

    Raises:
        FileNotFoundError: If `runs` holds no saved run.
    """
    check_names("x", [x], _COLUMN_OF, {"time": "seconds", "wall time": "seconds"})
    if published is not None and (x != "steps" or metric not in ("score", "eval/score")):
        raise ValueError("A published file holds scores by frames, so it needs x='steps' and a score as metric.")
    tasks = None if published is None else read_published(published)
    notes: list[str] = []
    found = read_runs(runs, notes)
    logged = dict.fromkeys(["score", *(name for run in found for name in run.metrics)])
    metrics = [name for name in logged if name not in ("step", "update", "seconds")]
    check_names("metric", [metric], metrics, {"return": "score", "reward": "score"})
    usable = [run for run in found if metric in run.metrics and run.metrics[metric].notna().any()]
    if not usable:
        raise ValueError(f"No run has saved a {metric} yet. Train until a game ends, or choose another metric.")
    if len(usable) < len(found):
        notes.append(f"Left out, with no {metric} yet: {len(found) - len(usable)} of the runs.")

    curves, table, names = [], [], differing(usable)
    for env, groups in grouped(usable, notes).items():
        totals = {label: [run.index["counters"][x] for run in group] for label, group in groups.items()}
        ends = {label: min(values) for label, values in totals.items()}  # a curve stops with its shortest run
        common, longest = min(ends.values()), max(ends.values())
        edges = common + longest / points * np.arange(-points, points + 1)
        for label, group in groups.items():
            seeds = [run.metrics.set_index(_COLUMN_OF[x])[metric].dropna() for run in group]
            if metric in OF_GAMES:
                seeds = [seed.rolling(LAST_GAMES, min_periods=1).mean() for seed in seeds]
            curve = _curve(seeds, edges[edges <= ends[label] * _MARGIN], common, latest=metric in OF_GAMES)
            config = {name: group[0].config.get(name) for name in names if name != "name"}
            curves.append(curve.assign(env=env, group=label, published=False))
            table.append({"env": env, "group": label, **config, "seeds": len(group), x: common, **_at(curve, common)})
            latest = max(max(seed.index[seed.index <= common], default=0) for seed in seeds)
            if curve.empty:
                notes.append(f"{env}, {label}: no curve, since one run ends before another's first {metric}.")
            elif 0 < latest < 0.8 * common:
                notes.append(f"{env}, {label}: the {metric} at {common:,.0f} {x} is the one logged at {latest:,.0f}.")
            if ends[label] < 0.75 * max(totals[label]):
                notes.append(f"{env}, {label}: the curve stops with its shortest run, at {ends[label]:,.0f} {x}.")
        theirs = seeds_in_steps(tasks, sum(groups.values(), []), frames_per_step, notes) if tasks else {}
        for label, seeds in theirs.items():
            if (start := max(seed.index[0] for seed in seeds)) > longest:
                notes.append(f"{env}, {label}: the scores begin at {start:,.0f} steps, after your runs end.")
                continue
            # Far enough for every seed to have a score at or after the end of your runs, if all go that far.
            end = max(seed.index[min(seed.index.searchsorted(longest), len(seed) - 1)] for seed in seeds)
            end = min(end, *(seed.index[-1] for seed in seeds))
            curve = _curve(seeds, np.append(edges[edges < end], end))
            curves.append(curve.assign(env=env, group=label, published=True))
            table.append({"env": env, "group": label, "seeds": len(seeds), x: common, **_at(curve, common)})
    if few := sorted({row["seeds"] for row in table if row["seeds"] < ENOUGH_SEEDS}):
        notes.append(
            f"Too few seeds: {' or '.join(map(str, few))} in a group. With fewer than {ENOUGH_SEEDS}, an interval is "
            f"too narrow, so read a difference as a hint.{' One seed gives no interval.' * (1 in few)}"
        )
    for note in notes if warn else ():
        warnings.warn(note, stacklevel=5)  # past `checked`
    columns = ["env", "group", "published", "seeds", x, "iqm", "low", "high"]
    joined = pd.concat(curves, ignore_index=True).rename(columns={"x": x})[columns]
    return Study(x, metric, joined, pd.DataFrame(table), notes, metrics)


def _curve(
    seeds: list[pd.Series], edges: np.ndarray, point_at: float | None = None, latest: bool = False
) -> pd.DataFrame:
    """A seed's value in a window is the mean or the `latest` of what it logged there, or else its value before.

    A window's point stands where the last of its values was logged, except that there is one at the edge `point_at`.
    """
    from scipy import stats  # slow to import, and training does without it

    inside = [seed[seed.index <= edges[-1] * _MARGIN] for seed in seeds]
    windows = [seed.groupby(np.searchsorted(edges * _MARGIN, seed.index)) for seed in inside]
    places = pd.concat([window.apply(lambda seed: seed.index.max()) for window in windows], axis=1).max(axis=1)
    if point_at is not None:
        places.loc[np.searchsorted(edges, point_at)] = point_at
    means = pd.concat([window.last() if latest else window.mean() for window in windows], axis=1)
    means = means.reindex(places.index.sort_values()).ffill().dropna()
    curve = pd.DataFrame({"x": places[means.index].to_numpy(float), "seeds": len(seeds)})
    curve[["iqm", "low", "high"]] = np.nan
    if len(values := means.to_numpy(float)):
        iqm = functools.partial(stats.trim_mean, proportiontocut=0.25)
        curve["iqm"] = iqm(values, axis=1)
        if len(seeds) > 1:
            options = {"n_resamples": RESAMPLES, "method": "percentile", "vectorized": True, "batch": 200, "rng": 0}
            curve["low"], curve["high"] = stats.bootstrap([values], iqm, axis=1, **options).confidence_interval
    return curve


def _at(curve: pd.DataFrame, x: float) -> dict[str, float]:
    names = ("iqm", "low", "high")
    return {name: np.interp(x, curve["x"], curve[name], np.nan, np.nan) if len(curve) else np.nan for name in names}

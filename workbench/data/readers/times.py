"""The times of a table's rows, which order them and give the step."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from workbench.data.readers.table import Table

DAY_AND_MONTH = r"^(\d{1,2})([./-])(\d{1,2})\2\d{2}"  # in either order
DATE = r"\d{4}-\d\d$|\d{1,4}([./-])\d\d?\1\d+(?:[ T]|$)|(?:\w+,? )?(?:\d\d?[ -][a-z]{3,}|[a-z]{3,}\.? \d\d?),?[ -]\d\d"
CLOCK = r"\d\d?:\d\d"
JITTER = 0.5  # of the usual time step, past which there is a gap


def holds_times(table: Table, name: str) -> bool:
    """Whether a column has dates, or times of day."""
    column = table.frame[name]
    if column.dtype.kind in "mM" or isinstance(column.dtype, pd.PeriodDtype):
        return True
    first = column.dropna().head(10)
    if column.dtype.kind not in "OU" or first.empty:
        return False
    return bool(first.astype("string").str.strip().str.match(f"{DATE}|{CLOCK}", case=False).mean() > 0.5)


def read_times(table: Table, names: list[str], dayfirst: bool | None) -> np.ndarray:
    """Dates, or else numbers, from one column or from a date and a time of day. A time of day alone gives seconds."""
    column = table.frame[names[0]]
    if not holds_times(table, names[0]):
        return table.numbers(names[0]).ravel().astype(float)
    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy()
    if column.dtype.kind == "M" and not names[1:]:
        return pd.to_datetime(column, utc=True).to_numpy("datetime64[us]")
    text = table.text(names[0]) + (" " + table.text(names[1]) if names[1:] else "")
    if not text.str.match(CLOCK).any():
        return _dates(table, names[0], text, dayfirst)
    stamps = _dates(table, names[0], "1970-01-01 " + text, dayfirst)
    return np.unwrap((stamps - np.datetime64(0, "s")) / np.timedelta64(1, "s"), period=86_400)  # past midnight


def _dates(table: Table, name: str, text: pd.Series, dayfirst: bool | None) -> np.ndarray:
    first = text.dropna().head(1).str.extract(DAY_AND_MONTH).dropna()
    orders = [False] if first.empty else [dayfirst] if dayfirst is not None else [True]
    if len(first) and dayfirst is None and first.iloc[0, 1] != ".":  # with points, the day comes first
        numbers = text.str.extract(DAY_AND_MONTH)[[0, 2]].astype(float).max()
        orders = [True] if numbers[0] > 12 else [False] if numbers[2] > 12 else [False, True]
    readings = [_parsed(text, order) for order in orders]
    if (unread := np.isnat(readings[0]) & text.notna().to_numpy()).any():
        raise table.refuse(place := unread.argmax(), f"{name!r} is {text[place]!r}, not a date. Mend or remove it.")
    if len(readings) == 1 or np.array_equal(readings[0], readings[1], equal_nan=True):
        return readings[0]
    gaps = [_gaps(np.diff(np.unique(reading))).sum() for reading in readings]
    if gaps[0] == gaps[1]:
        raise table.refuse(
            place := (readings[0] != readings[1]).argmax(),
            f"{name!r} is {text[place]!r}, where the day or the month may come first. Pass dayfirst=True or False.",
        )
    return readings[np.argmin(gaps)]


def _parsed(text: pd.Series, dayfirst: bool) -> np.ndarray:
    """Quickly for the dates that are written like the first, and one by one for the others."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        stamps = pd.to_datetime(text, dayfirst=dayfirst, errors="coerce", utc=True)
        others = pd.to_datetime(text[stamps.isna()], format="mixed", dayfirst=dayfirst, errors="coerce", utc=True)
    return stamps.dt.as_unit("us").fillna(others.dt.as_unit("us")).to_numpy("datetime64[us]")


def check_gaps(table: Table, name: str, times: np.ndarray, places: np.ndarray) -> None:
    if len(places) > 1 and (gaps := _gaps(steps := np.diff(table.filled(name, times, places)))).any():
        step, usual = (_step_text(x) for x in (steps[gaps.argmax()], _usual(steps)))
        raise table.refuse(
            places[gaps.argmax() + 1],
            f"there is a gap or a repeat: {name!r} moves by {step}, and usually by {usual}. Name the column that "
            "tells episodes apart with episode=, begin a new episode there, or pass time=False to read on regardless.",
        )


def _step_text(step: Any) -> str:
    return str(pd.Timedelta(step)) if isinstance(step, np.timedelta64) else f"{step:g}"


def _usual(steps: np.ndarray) -> Any:
    return np.sort(steps)[(len(steps) - 1) // 2] if len(steps) else 0


def _gaps(steps: np.ndarray) -> np.ndarray:
    steps = steps.astype(float)
    return (steps <= 0) | (np.abs(steps - _usual(steps)) > JITTER * _usual(steps))

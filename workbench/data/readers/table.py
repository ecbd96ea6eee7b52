"""A DataFrame's columns as numbers or as classes. Every error names its file and row."""

import re
from typing import Any

import numpy as np
import pandas as pd

from workbench.checks import check_names

NUMBER = r"[-+−]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?"
LIKE_A_NUMBER = r"[-+−(]?[$€£]?\s?[-+−]?[.,]?\d|true$|false$|nan$"  # as "12 kg" and "$1,200" begin
GROUPED = r"[-+]?[1-9]\d{0,2}(?:[%s]\d{3})+(?:[%s]\d*)?"  # with the marks for thousands and for decimals
SUMMARIES = {"total", "totals", "grand total", "sum", "average", "mean"}
MOST_NAMES = 32  # that a column of text may hold, to be observed without being asked for


def plain(name: Any) -> str:
    return " ".join(str(name).split()).casefold()


def without_unit(name: str) -> str:
    """Such as "reward" for "Reward (pts)"."""
    return re.sub(r" ?[(\[]\D+[)\]]$", "", plain(name))


class Table:
    """The index of `frame` holds the number by which a user knows each row."""

    def __init__(self, source: str, frame: pd.DataFrame, decimal: str | None = None) -> None:
        names = [" ".join(str(name).split()) or f"Unnamed: {at}" for at, name in enumerate(frame.columns)]
        self.source, self.decimal = source, decimal
        self.frame = frame.set_axis(names, axis=1)

    def find(self, name: str) -> str:
        """The table's own spelling of a column's name."""
        for spelling in str, plain, without_unit:
            if len(found := [x for x in self.frame.columns if spelling(x) in (name, plain(name))]) > 1:
                raise ValueError(f"{self.source} has two columns named {name!r}. Rename one.")
            if found:
                return found[0]
        try:
            check_names("column", [name], list(self.frame.columns))
        except ValueError as error:
            raise ValueError(f"{self.source}: {error}") from None
        return name

    def refuse(self, place: Any, problem: str) -> ValueError:
        rows = self.frame.index
        return ValueError(f"{self.source}, row {rows[place] if place < len(rows) else rows[-1] + 1}: {problem}")

    def end_with(self, names: list[str]) -> None:
        """Drop the last rows, as far as these columns are empty in them. Refuse a last row that sums up the others."""
        self.frame = self.frame.loc[: self.frame[names].last_valid_index()]
        for at, cell in enumerate(self.frame.iloc[-1]):
            is_summary = isinstance(cell, str) and plain(cell).rstrip(":") in SUMMARIES
            if is_summary and (self.frame.iloc[:, at] == cell).sum() == 1:
                raise self.refuse(len(self.frame) - 1, f"{cell!r} marks a summary, which is no step. Remove that row.")

    def text(self, name: str) -> pd.Series:
        """By place, with NA for an empty cell."""
        return self.frame[name].astype("string").str.strip().replace("", None).reset_index(drop=True)

    def holds_text(self, name: str) -> bool:
        """Whether it is mostly words."""
        if (column := self.frame[name]).dtype == "category":
            return True
        if column.dtype.kind not in "OU" or self._holds_lists(name):
            return False
        return bool(self.text(name).dropna().str.lower().str.match(LIKE_A_NUMBER).astype(float).mean() < 0.5)

    def holds_remarks(self, name: str) -> bool:
        """Whether it is text that names no classes, being mostly empty or seldom the same."""
        if not self.holds_text(name):
            return False
        text = self.text(name)
        return bool(text.isna().mean() > 0.5 or text.nunique() > MOST_NAMES or text.nunique() == len(text) > 2)

    def holds_integers(self, name: str) -> bool:
        """Whether its type allows it to be a choice. Integers with an empty cell have become floats in pandas."""
        column = self.frame[name]
        return column.dtype.kind != "f" or (column.dtype == np.float64 and column.hasnans)

    def values(self, name: str) -> np.ndarray:
        """Numbers, or the names of classes. An empty cell is NaN, or ""."""
        if self.frame[name].dtype == "category":
            return self.text(name).fillna("").to_numpy(str)
        if not self.holds_text(name) or (text := self.text(name).fillna("")).str.fullmatch(NUMBER).any():
            return self.numbers(name)
        spellings = {plain(word): word for word in text.value_counts(ascending=True).index}  # the commonest wins
        return text.map({word: spellings[plain(word)] for word in text.unique()}).to_numpy(str)

    def numbers(self, name: str) -> np.ndarray:
        """An empty cell is NaN. A list in each cell gives further axes, and then the empty last rows are left out."""
        if (column := self.frame[name]).dtype.kind in "buif":
            return column.to_numpy(float, na_value=np.nan) if column.hasnans else np.asarray(column)
        if not self._holds_lists(name):
            return self._parsed(name)
        rows = column.loc[: column.last_valid_index()].tolist()
        if (uneven := np.array([np.shape(row) != np.shape(rows[0]) for row in rows])).any():
            raise self.refuse(uneven.argmax(), f"{name!r} does not have the {len(rows[0])} values of the first.")
        return np.array([row.tolist() for row in rows] if np.asarray(rows[0]).dtype == object else rows)

    def filled(self, name: str, values: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The `values` at these `places`, none of which may be missing."""
        if places.max() >= len(values):
            raise self.refuse(len(values), f"{name!r} ends here, before the other columns do. Give them one length.")
        picked = values[places[0] : places[-1] + 1] if (np.diff(places) == 1).all() else values[places]
        if (empty := is_empty(picked)).any():
            raise self.refuse(places[empty.argmax()], f"{name!r} is empty, NaN or inf. Fill it in, or end the episode.")
        return picked

    def _holds_lists(self, name: str) -> bool:
        return isinstance(self.frame[name].iloc[0], np.ndarray | list | tuple)

    def _parsed(self, name: str) -> np.ndarray:
        """Numbers that pandas has left as text."""
        cells = self.text(name)
        text = cells.str.lower().str.replace("−", "-").replace({"true": "1", "false": "0"})
        decimal = self.decimal or self.frame.attrs.get("decimal", ".")
        other = "." if decimal == "," else ","
        if len(marked := text[text.str.contains(other, regex=False, na=False)]):
            grouped = marked.str.fullmatch(GROUPED % (other, decimal))
            if self.decimal:
                text[marked.index] = marked.str.replace(other, "").where(grouped, "unreadable")
            elif grouped.all() or (grouped.any() and text.str.contains(decimal, regex=False).any()):
                raise self.refuse(
                    place := grouped.idxmax(),
                    f"{name!r} is {cells[place]!r}, where {other!r} may mark decimals or thousands. "
                    'Say which mark is the decimal one, with decimal="." or decimal=",".',
                )
        text = text.str.replace(",", ".")
        try:
            return text.astype("Float64").to_numpy(float, na_value=np.nan)
        except ValueError:
            place = (pd.to_numeric(text, errors="coerce").isna() & text.notna()).idxmax()
            raise self.refuse(
                place,
                f"{name!r} is {cells[place]!r}, not a number. Mend the cell or remove the row. If the column holds "
                'classes, pass a DataFrame in which its type is "category".',
            ) from None


def is_empty(values: np.ndarray) -> np.ndarray:
    """For each row."""
    if values.dtype.kind in "biu":
        return np.zeros(len(values), bool)
    return (values == "" if values.dtype.kind == "U" else ~np.isfinite(values)).reshape(len(values), -1).any(1)

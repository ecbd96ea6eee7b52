"""Each format of table as a DataFrame, whose index holds the number by which a user knows each row."""

import csv
import gzip
import itertools
import re
import statistics
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.checks import extra
from workbench.data.readers.budget import Budget
from workbench.data.readers.columns import USUAL, Layout
from workbench.data.readers.table import NUMBER, Table, plain

HEAD_LINES = 100  # in which the header is looked for
ANY_OTHER = "Or read it with pandas, and pass the DataFrame."


def ending(path: Path) -> str:
    """Such as ".csv", also of a compressed "log.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(path: Path, layout: Layout, budget: Budget) -> Table:
    try:
        return Table(str(path), READERS[ending(path)](path, layout, budget), layout.decimal)
    except (ValueError, EOFError, csv.Error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise ValueError(f"Cannot read {path}: {str(error).strip()}") from None


def is_prose(path: Path) -> bool:
    """Whether this is a .txt in which most words are no numbers, as in a README."""
    if path.suffix.lower() != ".txt":
        return False
    with path.open("rb") as file:
        lines = file.read(2**16).split(b"\n")[:HEAD_LINES]
    words = re.findall(rb"[^\s,;|]+", b" ".join(lines[len(lines) // 2 :]))
    return 3 * sum(bool(re.search(rb"\d", word)) for word in words) <= len(words)


def _read_csv(path: Path, layout: Layout, budget: Budget) -> pd.DataFrame:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        budget.take(path, 2 * file.seek(0, 2))
    with opener(path, "rt", encoding="utf-8-sig", errors="backslashreplace") as file:
        head = [line.lstrip("# ") for line in itertools.islice(file, HEAD_LINES)]  # np.savetxt writes "# names"
        if "\0" in "".join(head):
            raise ValueError(f"it is not UTF-8 text. Save it as CSV UTF-8. {ANY_OTHER}")
        separator, rows = _split(head, "\t;|, " if ending(path) == ".txt" else "\t;|,")
        header = _header(rows, layout)
        names, cells = rows[header], " ".join(itertools.chain(*rows[header + 1 :]))
        has_commas = separator == ";" and re.search(r"\d,\d", cells)
        labels = [plain(layout.episode)] if layout.episode else USUAL["episode"]
        file.seek(0)
        for _ in range(header + 1 + sum(cell.count("\n") for row in rows[: header + 1] for cell in row)):
            file.readline()
        try:
            with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):  # it would drop cells
                frame = pd.read_csv(
                    file,
                    sep=separator,
                    decimal=(decimal := layout.decimal or ("," if has_commas else ".")),
                    names=range(len(names)),
                    dtype={at: str for at, name in enumerate(names) if plain(name) in labels},  # 1.1 is not 1.10
                    index_col=False,
                    keep_default_na=False,  # "None" may be a class
                    na_values=[""],
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    low_memory=False,
                )
        except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
            raise ValueError(
                f"a row does not fit its header in row {header + 1} (counted from there: {str(error).strip()}). "
                "With decimal commas, separate the columns by semicolons."
            ) from None
    frame.columns, frame.index, frame.attrs["decimal"] = names, frame.index + header + 2, decimal
    return frame.dropna(how="all")


def _split(lines: list[str], separators: Iterable[str]) -> tuple[str, list[list[str]]]:
    """The cells of these lines, by the first separator that splits both a row of names and the rows below it."""
    for separator in separators:
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        if _width(rows) > 1 and any(len(row) > 1 and _names(row) for row in rows):
            return separator, rows
    return "\t", list(csv.reader(lines, delimiter="\t"))  # one column


def _header(rows: list[list[str]], layout: Layout) -> int:
    """The first row with the most of the columns that the call names, and then the most names."""
    named, width = set(map(plain, layout.named)), _width(rows)
    scores = [(len(named & set(map(plain, row))), min(_names(row), width), len(row) == width) for row in rows]
    if not any(found or names for found, names, _ in scores):
        raise ValueError(f"it has no row of column names in its first {HEAD_LINES}. Add one. {ANY_OTHER}")
    return scores.index(max(scores))


def _names(row: list[str]) -> int:
    """How many cells are filled, or 0 if one is a number or none has a letter."""
    cells = [cell.strip() for cell in row if cell.strip()]
    has_number = any(re.fullmatch(NUMBER, cell.lower()) for cell in cells)
    return 0 if has_number or not any(map(str.isalpha, "".join(cells))) else len(cells)


def _width(rows: list[list[str]]) -> int:
    """The usual number of cells in a row. In a tie the later rows count, since a title comes first."""
    return statistics.mode([len(row) for row in reversed(rows) if "".join(row).strip()] or [0])


def _read_excel(path: Path, layout: Layout, budget: Budget) -> pd.DataFrame:
    extra("openpyxl", "data")
    budget.take(path, _unpacked_size(path))
    book = pd.read_excel(path, None, header=None, dtype=object, keep_default_na=False, na_values=[""])
    if len(sheets := [name for name, sheet in book.items() if len(sheet)]) != 1:
        raise ValueError(f"one sheet must be filled, not {sheets}. Pass pd.read_excel(path, sheet_name) instead.")
    frame = book[sheets[0]]
    rows = [["" if pd.isna(cell) else str(cell) for cell in row] for row in frame.head(HEAD_LINES).to_numpy()]
    header = _header(rows, layout)
    frame.columns, frame.index = rows[header], frame.index + 1
    return frame.iloc[header + 1 :].dropna(how="all").infer_objects()


def _read_parquet(path: Path, layout: Layout, budget: Budget) -> pd.DataFrame:
    about = extra("pyarrow.parquet", "data").read_metadata(path)
    groups = map(about.row_group, range(about.num_row_groups))
    chunks = [group.column(number) for group in groups for number in range(about.num_columns)]
    budget.take(path, sum(max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks))
    return numbered(pd.read_parquet(path))


def _read_npz(path: Path, layout: Layout, budget: Budget) -> pd.DataFrame:
    """An array that ends early leaves empty cells."""
    budget.take(path, _unpacked_size(path))
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: values for name, values in file.items() if values.ndim}
    except ValueError:
        raise ValueError("it must hold plain arrays of numbers or text, as np.savez writes them.") from None
    frame = pd.DataFrame({name: pd.Series(list(x) if x.ndim > 1 else pd.array(x)) for name, x in arrays.items()})
    frame.attrs["keeps_dtypes"] = True
    return frame


def _unpacked_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    """With rows that count from 0. An index of times, or one that has a name, becomes a column."""
    if isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex) and frame.index.name is None:
        frame = frame.rename_axis("timestamp")
    return frame.reset_index([name for name in frame.index.names if name and name not in frame]).reset_index(drop=True)


READERS = dict.fromkeys([".csv", ".tsv", ".txt"], _read_csv)
READERS |= {".xlsx": _read_excel, ".parquet": _read_parquet, ".npz": _read_npz}

"""CSV, Parquet and .npz files as named columns."""

import itertools
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.checks import extra
from workbench.data.readers.columns import Layout, Room, Table, plain

HEAD_LINES, LONGEST_LINE = 100, 2**20  # in which the header is looked for
SEPARATORS = "\t;|,"
NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")


def read_csv(path: Path, layout: Layout, room: Room) -> Table:
    room.take(path, 2 * path.stat().st_size)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = list(itertools.islice(iter(lambda: file.readline(LONGEST_LINE), ""), HEAD_LINES))
    if "\0" in "".join(head):
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
    header, separator = _header(path, head, [plain(name) for name in layout.named])
    options: dict[str, Any] = dict(sep=separator, skiprows=header, skip_blank_lines=False, skipinitialspace=True)
    options |= dict(encoding="utf-8-sig", encoding_errors="replace", keep_default_na=False, na_values=[""])
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):  # it would drop cells
            table = pd.read_csv(path, index_col=False, low_memory=False, **options)
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise ValueError(
            f"{path} has a row that does not fit its header in row {header + 1} ({str(error).strip()}). With decimal "
            "commas, separate the columns by semicolons."
        ) from None
    table = table.dropna(how="all")
    columns = {str(name).strip(): table[name].to_numpy() for name in table}
    if len(columns) < table.shape[1]:
        raise ValueError(f"{path} has two columns of the same name, in row {header + 1}. Rename one.")
    return Table(path, columns, table.index.to_numpy() + header + 2, separator)


def _header(path: Path, head: list[str], named: list[str]) -> tuple[int, str]:
    """Its line and its separator. It has the most of the `named` columns, and then the most names, and no number."""
    best = (0, 0, 0, 0), ","
    for (line, text), separator in itertools.product(enumerate(head), SEPARATORS):
        cells = [cell for part in text.split(separator) if (cell := plain(part).strip('"').strip())]
        found = len(set(cells) & set(named))
        if not found and any(map(NUMBER.fullmatch, cells)):
            continue
        following = next((x for x in head[line + 1 :] if x.strip(f" \r\n{SEPARATORS}")), "")
        has_data = any(NUMBER.fullmatch(plain(cell).strip('"')) for cell in following.split(separator))
        if cells and (found or has_data):
            best = max(best, ((found, len(cells), separator != ",", -line), separator))
    if not best[0][1]:
        raise ValueError(f"{path} has no row of column names, with numbers below, in its first {HEAD_LINES}. Add one.")
    return -best[0][3], best[1]


def read_parquet(path: Path, layout: Layout, room: Room) -> Table:
    arrow, parquet = extra("pyarrow", "data"), extra("pyarrow.parquet", "data")
    try:
        about = (file := parquet.ParquetFile(path)).metadata
        groups = map(about.row_group, range(about.num_row_groups))
        chunks = [group.column(number) for group in groups for number in range(about.num_columns)]
        room.take(path, sum(max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks))
        data = file.read()
    except arrow.ArrowInvalid as error:
        raise ValueError(f"{path} is damaged, or is no Parquet file: {error}") from None
    columns = {name: data[name].to_numpy() for name in data.column_names if not name.startswith("__index_level")}
    return Table(path, columns)


def read_npz(path: Path, layout: Layout, room: Room) -> Table:
    try:
        with zipfile.ZipFile(path) as archive:
            room.take(path, sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as arrays:
            return Table(path, {name: values for name, values in arrays.items() if np.ndim(values)})
    except (zipfile.BadZipFile, ValueError) as error:
        raise ValueError(f"{path} must hold plain arrays of numbers, as np.savez writes them: {error}") from None


READERS = {".csv": read_csv, ".tsv": read_csv, ".parquet": read_parquet, ".npz": read_npz}

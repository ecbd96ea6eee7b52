"""A run's metrics as TensorBoard's files."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

EVERY_SECONDS = 30
SUFFIX = ".workbench"  # tells the package's event files from the user's


def axis(table: pd.DataFrame, name: str) -> str:
    """What to draw a metric against: "step", or "update" if steps stood still while it was being logged."""
    updates = table.dropna(subset=name).groupby("step")["update"].nunique()
    return "update" if updates.max() > min(2, len(updates)) else "step"  # a pause can put two rows at one step


def remove_events(folder: Path) -> None:
    for path in folder.glob(f"events.out.tfevents.*{SUFFIX}"):
        path.unlink()


@contextlib.contextmanager
def writing(rows: list[dict[str, Any]], folder: Path, x: str) -> Iterator[Callable[[], None]]:
    """Gives a function that now and then writes the new `rows`, against "update" if that is their `x` or `axis`."""
    from torch.utils.tensorboard import SummaryWriter

    axes: dict[str, str] = {}
    writer: Any = None
    written, due = 0, time.monotonic()

    def write(now: bool = False) -> None:
        nonlocal axes, writer, written, due
        if not now and time.monotonic() < due:
            return
        table, before = pd.DataFrame(list(rows)), axes
        axes = {name: x if x == "update" else axis(table, name) for name in table}
        if writer is None or not before.items() <= axes.items():
            closing.close()
            remove_events(folder)  # they have another axis, or may hold rows that a killed process never saved
            writer, written = closing.enter_context(SummaryWriter(str(folder), filename_suffix=SUFFIX)), 0
        for row in rows[written : len(table)]:
            for name in row.keys() - {x, "step"}:
                writer.add_scalar(name, row[name], row[axes[name]])
        writer.flush()
        written, due = len(table), time.monotonic() + EVERY_SECONDS

    with contextlib.ExitStack() as closing:
        try:
            yield write
        finally:
            write(now=True)

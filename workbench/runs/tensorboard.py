"""A run's metrics as TensorBoard's files."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

EVERY_SECONDS = 30


@contextlib.contextmanager
def writing(rows: list[dict[str, Any]], folder: Path, x: str) -> Iterator[Callable[[], None]]:
    """Gives a function that now and then writes the new `rows`, against their `x`."""
    from torch.utils.tensorboard import SummaryWriter

    for earlier in folder.glob("events.out.tfevents.*"):  # may hold rows that a killed process never saved
        earlier.unlink()
    written, due = 0, time.monotonic()

    def write(now: bool = False) -> None:
        nonlocal written, due
        if now or time.monotonic() >= due:
            for row in rows[written:]:
                for name in row.keys() - {x}:
                    writer.add_scalar(name, row[name], row[x])
                written += 1
            writer.flush()
            due = time.monotonic() + EVERY_SECONDS

    with SummaryWriter(str(folder)) as writer:
        try:
            yield write
        finally:
            write(now=True)

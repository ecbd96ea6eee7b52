"""What a run reports while it trains away from a notebook: lines for a log, and TensorBoard's files."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from workbench.experiment import Experiment

EVERY_SECONDS = 30


@contextlib.contextmanager
def reports(exp: Experiment, log: bool, tensorboard: Path | None) -> Iterator[Callable[[], None]]:
    """A callback for `exp.train` that reports every half minute, to the log and to that folder if they are given."""
    writer, rows_written, last_time = None, 0, time.monotonic()
    if tensorboard:
        from torch.utils.tensorboard import SummaryWriter

        exp.save()  # a folder that holds other files must hold a run
        for earlier in tensorboard.glob("events.out.tfevents.*"):  # may hold rows that a killed process never saved
            earlier.unlink()
        writer = SummaryWriter(str(tensorboard))

    def write_new_rows() -> None:
        nonlocal rows_written
        if writer:
            for _, row in exp.metrics.iloc[rows_written:].iterrows():
                for name, number in row.drop("step").dropna().items():
                    writer.add_scalar(str(name), number, int(row["step"]))
                rows_written += 1
            writer.flush()

    def callback() -> None:
        nonlocal last_time
        if time.monotonic() - last_time > EVERY_SECONDS:
            if log:
                print(exp.status(), flush=True)
            write_new_rows()
            last_time = time.monotonic()

    with writer or contextlib.nullcontext():
        try:
            yield callback
        finally:
            write_new_rows()

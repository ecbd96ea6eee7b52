"""The loop behind `Experiment.train`: a budget, a progress bar, one thread at a time, and a clean end on Ctrl-C."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from workbench.training.trainer import Trainer


class Interrupted(KeyboardInterrupt):
    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of a traceback."""
        return [str(self)]


class ExperimentLock:
    """Only one thread at a time may train, save or otherwise change an experiment."""

    def __init__(self) -> None:
        self.stopping, self.closed = threading.Event(), False
        self._busy = threading.RLock()
        self._training: threading.Thread | None = None

    @contextlib.contextmanager
    def training(self, trainer: Trainer) -> Iterator[None]:
        if self._training is not None:
            raise RuntimeError("This experiment is training already. Press Stop, or call stop(), first.")
        with self._busy:
            self._training = threading.current_thread()
            self.stopping.clear()
            try:
                with _deferred_interrupt(self.stopping, trainer):
                    yield
            finally:
                self._training = None

    def changing(self, why: str = "") -> contextlib.AbstractContextManager[object]:
        """For the thread that trains, or for any while none does."""
        if self._training not in (None, threading.current_thread()):
            raise RuntimeError(
                f"{why}This experiment is training in another thread. Press Stop, or call stop(), first."
            )
        return self._busy

    def stop(self, wait: bool) -> None:
        self.stopping.set()
        with self._busy if wait else contextlib.nullcontext():
            pass


class Budget:
    """How much more to train, counted from now. The first limit to be reached ends it."""

    def __init__(self, trainer: Trainer, **limits: float | None) -> None:
        self.trainer = trainer
        self.limits = {name: limit for name, limit in limits.items() if limit is not None}
        if not self.limits:
            raise ValueError("Say how much to train: train(seconds=60), train(steps=10_000) or train(updates=500).")
        self._start = self._totals()

    def share(self) -> float:
        """The part of the budget that is spent, from 0 to 1."""
        now = self._totals()
        shares = {name: (now[name] - self._start[name]) / limit if limit else 1 for name, limit in self.limits.items()}
        if shares.get("steps", 0) >= 1 and self.limits["steps"] and self.trainer.update_due:
            shares["steps"] = 0.999  # the last step's updates belong to it
        return min(1, max(shares.values()))

    def _totals(self) -> dict[str, float]:
        return {"seconds": time.monotonic(), "steps": self.trainer.steps, "updates": self.trainer.updates}


def turns(budget: Budget, stopping: threading.Event, progress: bool) -> Iterator[None]:
    """Yield for as long as training should go on."""
    trainer = budget.trainer
    style = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    title = f"Training on {trainer.model.device}"
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")  # which paints stderr red, like an error
    stream = sys.stdout if in_notebook else sys.stderr
    with tqdm(total=1, desc=title, bar_format=style, file=stream, disable=not progress) as bar:
        shown = 0.0
        while True:
            share = budget.share()
            done = share >= 1 or stopping.is_set()
            if progress and (done or time.monotonic() - shown > 0.5):
                shown, bar.n = time.monotonic(), share
                bar.set_postfix_str(trainer.status())
            if done:
                return
            yield


@contextlib.contextmanager
def _deferred_interrupt(stopping: threading.Event, trainer: Trainer) -> Iterator[None]:
    """Make Ctrl-C set `stopping`, and raise it only after the block, so that no update is left half applied.

    A second Ctrl-C does not wait for an environment, which may hang.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupted = False

    def handler(*_: Any) -> None:
        nonlocal interrupted
        if interrupted and not trainer.updating:
            raise KeyboardInterrupt
        interrupted = True
        stopping.set()

    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if interrupted:
        raise Interrupted("Training stopped cleanly. Call train() again to go on.")

"""A vector environment whose rows are shared among processes.

Gymnasium's `AsyncVectorEnv` needs a process for every row, and loses it for good at an error or a Ctrl-C.
"""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import numpy as np
import optree
import psutil
from gymnasium.vector import AutoresetMode, VectorEnv

from workbench.settings import Settings

CLOSING_SECONDS = 10  # that environments get to close, before their processes are killed
STARTING_SECONDS = 120  # that they get to be made, beyond the limit of a step
_starting = threading.Lock()


class Workers(VectorEnv):
    """Each process holds `make(rows)`, a vector of its own. If one dies or hangs, all end; a reset starts new ones."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}

    def __init__(self, make: Callable[[range], VectorEnv], count: int, settings: Settings) -> None:
        try:
            self._recipe = cloudpickle.dumps(make)  # which can send a notebook's classes
        except Exception as error:
            raise TypeError(
                f"With env_workers, the env function is sent to other processes, but {error}. Make that object inside "
                "the function, or leave out env_workers."
            ) from error
        ends = [count * worker // settings.env_workers for worker in range(settings.env_workers + 1)]
        self.num_envs, self._timeout = count, settings.env_timeout
        self._rows = [range(first, end) for first, end in itertools.pairwise(ends)]
        self._pipes: list[Any] = []
        self._latest: dict[int, tuple] = {}  # each worker's answer
        self._start()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if not self._pipes:
            self._start()
        mask, jobs = (options or {}).get("reset_mask", np.ones(self.num_envs, bool)), {}
        for worker, rows in enumerate(self._rows):
            if mask[rows].any():
                seeds = seed and seed[rows.start : rows.stop]
                jobs[worker] = "reset", {"seed": seeds, "options": (options or {}) | {"reset_mask": mask[rows]}}
        repeated = sum(len(actions) for _, actions in (options or {}).get("games", ()))
        answers = self._ask(jobs, min(self._timeout * (1 + repeated), max(self._timeout, 86_400)))
        return _joined(answers, 0), _joined(answers, -1)

    def step(self, actions: np.ndarray) -> Any:
        jobs = {worker: ("step", {"actions": actions[rows]}) for worker, rows in enumerate(self._rows)}
        answers = self._ask(jobs, self._timeout)
        return tuple(_joined(answers, place) for place in range(5))

    def close_extras(self, **_: Any) -> None:
        if self._pipes:
            with contextlib.suppress(Exception):  # they are killed in any case
                self._ask(dict.fromkeys(range(len(self._rows)), ("close", {})), CLOSING_SECONDS)
            self._end()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._processes: list[Any] = []
        self._kill = weakref.finalize(self, _kill, self._processes)
        with _starting, _without_main():
            for rows in self._rows:
                ours, theirs = context.Pipe()
                self._processes.append(context.Process(target=_serve, args=(theirs, self._recipe, rows), daemon=True))
                self._processes[-1].start()
                self._pipes.append(ours)
                theirs.close()
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._end)
            self._ask(dict.fromkeys(range(len(self._rows)), ("__repr__", {})), STARTING_SECONDS + self._timeout)
            on_error.pop_all()

    def _ask(self, jobs: dict[int, Any], seconds: float) -> list[tuple]:
        """Have each of these workers call a method of its vector. Gives the latest answers of all."""
        deadline, worker = time.monotonic() + seconds, 0
        try:
            for worker, job in jobs.items():
                self._pipes[worker].send(job)
            for worker in jobs:
                if not self._pipes[worker].poll(max(deadline - time.monotonic(), 0)):
                    raise TimeoutError
                self._latest[worker] = cloudpickle.loads(self._pipes[worker].recv_bytes())
        except BaseException as error:  # after any failure, or a second Ctrl-C, nobody knows what is in the pipes
            (process := self._processes[worker]).join(isinstance(error, EOFError | ConnectionError) * 5)
            self._end()
            who = f"The worker of environment {', '.join(map(str, self._rows[worker]))}"
            if isinstance(error, TimeoutError):
                raise TimeoutError(
                    f"{who} gave no answer for {seconds:g} s. If it is only slow, raise env_timeout."
                ) from None
            if isinstance(error, EOFError | ConnectionError):
                hint = "It may have crashed or run out of memory. Without env_workers, you can debug it here"
                raise RuntimeError(f"{who} died, with exit code {process.exitcode}. {hint}.") from None
            raise
        for worker in jobs:
            if isinstance(failure := self._latest[worker], Exception):
                raise failure
        return [self._latest[worker] for worker in range(len(self._rows))]

    def _end(self) -> None:
        self._kill()
        self._pipes = []


def _joined(answers: list[tuple], place: int) -> Any:
    return optree.tree_map(lambda *parts: np.concatenate(parts), *(answer[place] for answer in answers))


def _serve(pipe: Any, recipe: bytes, rows: range) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and training ends cleanly by itself
    threading.Thread(target=_end_with_parent, daemon=True).start()
    vector = None
    with contextlib.suppress(EOFError):
        for method, keywords in iter(pipe.recv, None):
            try:
                vector = vector or cloudpickle.loads(recipe)(rows)
                pipe.send_bytes(cloudpickle.dumps(getattr(vector, method)(**keywords)))
            except Exception as error:
                pipe.send_bytes(_pickled(error))
    _end_with_parent()


def _pickled(error: Exception) -> bytes:
    """With its traceback as a note. Many errors can be pickled but not unpickled, and then only the note travels."""
    error.add_note(note := "In a worker:\n" + "".join(traceback.format_exception(error)))
    try:
        cloudpickle.loads(data := cloudpickle.dumps(error))
    except Exception:
        return cloudpickle.dumps(RuntimeError(note))
    return data


def _kill(processes: list[Any]) -> None:
    for process in processes:
        _kill_children(process.pid)
        process.kill()
        process.join()


def _kill_children(pid: int) -> None:
    """Whatever the environments have started."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            child.kill()


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    _kill_children(os.getpid())
    os._exit(1)


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    """A spawned process would run the user's script again, which seldom has a `__main__` guard."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main

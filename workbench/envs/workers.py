"""Environments in processes of their own, on Gymnasium's `AsyncVectorEnv`.

Its `step` would batch the observations, merge the infos and reset by itself. So each of its environments is a `Host`
of some of ours, and is only ever `call`ed. What comes back is then exactly what the environment gave.
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import gymnasium as gym
import psutil

from workbench.envs.proxy import Answer, Job, Pool, Served

CLOSING_SECONDS = 10  # that environments get to close, before their processes are killed
STARTING_SECONDS = 120  # that they get to be made, beyond the limit of a step
_starting = threading.Lock()


class Host(gym.Env):
    """What lives in a worker. Jobs and answers travel by cloudpickle, which can send a notebook's classes."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, worker: int) -> None:
        self.worker = worker
        self.served: dict[int, Served] = {}

    def open(self, recipe: bytes, shares: list[range]) -> bytes:
        # Ctrl-C reaches every process, and training ends cleanly by itself.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        try:
            make, specs = cloudpickle.loads(recipe)
            gym.registry.update(specs)
            for number in shares[self.worker]:
                self.served[number] = Served(make(number))
        except Exception as error:
            return _packed(Answer(None, error))
        return _packed(Answer(None, None))

    def do(self, jobs: list[bytes]) -> dict[int, bytes]:
        mine = cloudpickle.loads(jobs[self.worker])
        return {number: _packed(self.served[number].do(job)) for number, job in mine.items()}

    def shut(self) -> None:
        while self.served:
            with contextlib.suppress(Exception):
                self.served.popitem()[1].env.close()


class Workers(Pool):
    """`make(number)` makes each of `count` environments. `specs` are the entries of Gymnasium's registry that it needs.

    If a worker dies or hangs, all are ended. The next job starts new ones.
    """

    def __init__(self, make: Callable[[int], Any], specs: dict, count: int, workers: int, timeout: float) -> None:
        super().__init__()
        try:
            self._recipe = cloudpickle.dumps((make, specs))
        except Exception as error:
            raise TypeError(
                f"With env_workers, the env function is sent to other processes, but {error}. Make that object inside "
                "the function, or leave out env_workers."
            ) from error
        self._shares, self._timeout = [range(worker, count, workers) for worker in range(workers)], timeout
        self._vector: Any = None
        self._waiting = False
        self._statistics: dict[int, Any] = {}  # the latest, for a new worker
        self._start()

    def close(self) -> None:
        if self._vector is not None:
            with contextlib.suppress(Exception):
                self._timeout = min(self._timeout, CLOSING_SECONDS)
                self._receive()
                self._vector.call_async("shut")
                self._vector.call_wait(CLOSING_SECONDS)
            self._end()

    def _start(self) -> None:
        with _starting, _without_main():
            hosts = [lambda worker=worker: Host(worker) for worker in range(len(self._shares))]
            self._vector = gym.vector.AsyncVectorEnv(hosts, shared_memory=False, context="spawn")
        self._kill = weakref.finalize(self, _kill, self._vector)
        with self._watching(STARTING_SECONDS + self._timeout):
            self._vector.call_async("open", self._recipe, self._shares)
            answers = self._vector.call_wait(STARTING_SECONDS + self._timeout)
        for answer in map(cloudpickle.loads, answers):
            if answer.error is not None:
                self.close()
                raise answer.error

    def _send(self, jobs: dict[int, Job]) -> None:
        if self._vector is None:
            self._start()
            self._send({number: ("statistics.set", (values,), {}) for number, values in self._statistics.items()})
        self._receive()
        shares = [cloudpickle.dumps({n: jobs[n] for n in share if n in jobs}) for share in self._shares]
        with self._watching(self._timeout):
            self._vector.call_async("do", shares)
        self._waiting = True

    def _receive(self) -> None:
        if self._waiting:
            with self._watching(self._timeout):
                shares = self._vector.call_wait(self._timeout)
            answers = {number: cloudpickle.loads(answer) for share in shares for number, answer in share.items()}
            self._answers |= answers
            self._statistics |= {number: answer.statistics for number, answer in answers.items() if answer.statistics}
            self._waiting = False

    @contextlib.contextmanager
    def _watching(self, limit: float) -> Iterator[None]:
        """After any failure, or a second Ctrl-C, nobody knows what is left in the pipes."""
        try:
            yield
        except multiprocessing.TimeoutError:
            silent = [worker for worker, pipe in enumerate(self._vector.parent_pipes) if not pipe.poll()]
            self._end()
            raise TimeoutError(
                f"{self._named(silent)} gave no answer for {limit:g} s, so the workers were ended. If the environment "
                "is only slow, raise env_timeout."
            ) from None
        except (EOFError, OSError) as error:
            processes = self._vector.processes
            multiprocessing.connection.wait([process.sentinel for process in processes], 5)
            dead = {n: p.exitcode for n, p in enumerate(processes) if p.join(0.05) or p.exitcode is not None}
            self._end()
            raise RuntimeError(
                f"{self._named(list(dead))} died, with exit code {next(iter(dead.values()), None)}, so the workers "
                "were ended. It may have crashed or run out of memory. Without env_workers, you can debug it here."
            ) from error
        except BaseException:
            self._end()
            raise

    def _named(self, workers: list[int]) -> str:
        numbers = sorted(number for worker in workers for number in self._shares[worker])
        return f"The worker of environment {', '.join(map(str, numbers))}" if numbers else "An environment's worker"

    def _end(self) -> None:
        self._kill()
        self._vector, self._waiting = None, False
        self.begun.clear()


def _kill(vector: Any) -> None:
    """Also whatever the environments have started. Gymnasium's own `close` can wait for ever."""
    for process in vector.processes:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True) if process.is_alive() else ():
                child.kill()
        process.kill()
        process.join()
    for pipe in filter(None, vector.parent_pipes):
        pipe.close()
    vector.closed = True


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    """A spawned process would run the user's script again, which seldom has a `__main__` guard."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _packed(answer: Answer) -> bytes:
    """An error gains its traceback as a note. What cannot make the trip becomes an error that says so."""
    note = "" if answer.error is None else "In a worker:\n" + "".join(traceback.format_exception(answer.error))
    try:
        if answer.error is not None:
            answer.error.add_note(note)
            cloudpickle.loads(cloudpickle.dumps(answer))  # many errors can be pickled, but not unpickled
        return cloudpickle.dumps(answer)
    except Exception as error:
        cause = f"With env_workers, all that an environment returns is sent between processes, but {error}."
        return cloudpickle.dumps(Answer(None, RuntimeError(note) if note else TypeError(cause)))

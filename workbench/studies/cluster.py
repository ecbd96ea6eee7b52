"""Starting Ray on this machine or joining a cluster, and leaving it again (docs/studies.md)."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
import urllib.parse
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psutil

# Ray has no option for these two, so they are replaced in `ray._private` while it runs. Before raising its bound in
# pyproject.toml, search its source for new uses of "169.254", "metadata.google" and `node_ip_address_from_perspective`.
PRIVATE_TO_RAY: dict[tuple[str, str], Any] = {
    # With clusters on, Ray finds its address by a route to the internet, and listens there even if given 127.0.0.1.
    # RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER is read into this constant on import, so it reaches only Ray's new processes.
    ("ray_constants", "ENABLE_RAY_CLUSTER"): False,
    # The API server queries cloud metadata addresses even with the dashboard and reports off. Tasks do not need it.
    ("services", "start_api_server"): lambda *_, **__: (None, None),
}


@contextlib.contextmanager
def connected(address: str | None, cpus: int | None) -> Iterator[None]:
    """Ray, for the length of the block. A connection that the user has made is used, and left open."""
    import ray

    if ray.is_initialized():
        if address is not None or cpus is not None:
            raise ValueError("Ray is connected already. Leave out address and workers, or call ray.shutdown() first.")
        yield
        return
    if address not in (None, "auto"):
        _check_answers(str(address))
    with contextlib.ExitStack() as cleanup:
        options: dict[str, Any] = {"address": address}
        cleanup.callback(ray.shutdown)
        if address is None:
            cleanup.enter_context(kept_to_this_machine())
            allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
            cpus = cpus or (None if allowed == os.cpu_count() else allowed)  # Ray reads quotas, but not affinity
            options = {"address": "local", "num_cpus": cpus, "include_dashboard": False, "object_store_memory": 2**28}
            options["resources"] = {"TPU": 0}  # Ray asks Google's metadata server about any TPU that it finds
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(**options, logging_level=logging.ERROR)
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in place
        yield


def check_fits(needs: dict[str, float]) -> None:
    """Ray would wait for ever for a node that is large enough."""
    import ray

    nodes = [{name: node["Resources"].get(name, 0) for name in needs} for node in ray.nodes() if node["Alive"]]
    if not any(all(node[name] >= needs[name] for name in needs) for node in nodes):
        have = " or ".join(sorted({"{CPU:g} CPUs and {GPU:g} GPUs".format(**node) for node in nodes}))
        raise ValueError(f"No node fits cpus={needs['CPU']:g} and gpus={needs['GPU']:g}: there are {have}. Lower them.")


@contextlib.contextmanager
def kept_to_this_machine() -> Iterator[None]:
    """A Ray that starts in this block uses loopback alone, and none of its processes outlives the block."""
    import ray

    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),  # workers import what we can
    }
    with contextlib.ExitStack() as cleanup:
        for (module, name), value in PRIVATE_TO_RAY.items():
            if not hasattr(owner := sys.modules.get(f"ray._private.{module}"), name):
                raise RuntimeError(
                    f"Ray {ray.__version__} has no {module}.{name}, so it cannot be kept to this machine. Install the "
                    'tested version with pip install ".[ray]" in a clone of the workbench, or call ray.init() yourself.'
                )
            cleanup.enter_context(mock.patch.object(owner, name, value))
        cleanup.enter_context(mock.patch.dict(os.environ, variables))
        cleanup.callback(_stop, psutil.Process().children())
        yield


def _stop(earlier: list[psutil.Process]) -> None:
    """Shut Ray down, and kill what it leaves behind: a worker that hangs, or a start that was interrupted."""
    import ray

    started = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child not in earlier and any(ray.__path__[0] in word for word in child.cmdline()):
                started += [child, *child.children(recursive=True)]
    ray.shutdown()
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(started, timeout=5)


def _check_answers(address: str) -> None:
    """Ray would try a wrong address for many minutes."""
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"No Ray cluster answers at {address!r} ({error}). Give the address that `ray start --head` printed, "
            "or leave it out to use this machine."
        ) from None

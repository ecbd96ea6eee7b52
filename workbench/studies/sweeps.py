"""Many runs at once. Ray schedules and retries them (docs/studies.md)."""

import contextlib
import dataclasses
import importlib.util
import pickle
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import pandas as pd
import torch
from tqdm import tqdm

from workbench.checks import Count, Index, NonNegative, Positive, check_names, checked
from workbench.envs import resolve_name
from workbench.experiment import Experiment
from workbench.runs.folder import LABELS, RunFolder
from workbench.studies import cluster
from workbench.studies.grid import Run, plan
from workbench.training.loop import Interrupted
from workbench.training.trainer import LAST_GAMES

SECONDS_TO_SAVE = 60


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """What `sweep` returns. Iterating gives the runs' folders, so `compare` takes it as it is.

    Attributes:
        table: One row per run, with `env`, the grid's settings, `seed`, `status` ("finished" or "failed"), `steps`,
            `updates`, `seconds`, `score` (the mean of the last ten games), `error` and `folder`.
        tracebacks: The whole error of each failed run, by its folder.
    """

    table: pd.DataFrame
    tracebacks: dict[str, str]

    def __iter__(self) -> Iterator[str]:
        return iter(self.table["folder"])

    def __repr__(self) -> str:
        formats = {"seconds": "{:.0f}".format, "score": "{:.1f}".format}
        return self.table.drop(columns=["folder", "error"]).to_string(index=False, formatters=formats)


@checked
def sweep(
    env: Any,
    grid: Mapping[str, Any] | None = None,
    seeds: Any = (0, 1, 2),
    *,
    steps: Count,
    folder: Path,
    cpus: Positive = 1,
    gpus: NonNegative = 0,
    workers: Count | None = None,
    address: str | None = None,
    retries: Index = 3,
    progress: bool = True,
    **fixed: Any,
) -> Sweep:
    """Train every environment with every combination of `grid`'s values and every seed, up to `steps` in total.

    Args:
        env: A name or a function, as for `Experiment`; a list of them; or a dict from your names to them.
        grid: From a keyword of `Experiment` to its values, as in `{"lr": [1e-3, 3e-3]}`. A dict names own parts.
        seeds: Each combination is trained once with each of these.
        steps: The environment steps that each run should have at the end, including those it has already.
        folder: Holds a run folder for each run. Finished ones are skipped, and the others resumed.
        cpus: The CPUs that each run reserves, and its torch threads: a whole number, or a fraction of one.
        gpus: The GPUs that each run reserves, likewise. At 0, runs use the CPU.
        workers: How many runs at a time on this machine. By default, as many as fit.
        address: "HOST:PORT" or "auto", for a Ray cluster whose nodes all see `folder`. By default, Ray is started
            on this machine for the one call.
        retries: How often a run whose process was killed is resumed.
        progress: Whether to show a progress bar.
        **fixed: Keywords of `Experiment` that every run shares.

    Returns:
        A `Sweep`. A run that raises an error is reported in its row, with a warning, and the others go on.

    Raises:
        ValueError: Before any training, if an argument is bad or `folder` holds runs with other shared settings.
    """
    needs = {"CPU": cpus, "GPU": gpus}
    if any(amount > 1 and amount % 1 for amount in needs.values()):
        raise ValueError("cpus and gpus must each be a whole number, or a fraction below 1.")
    if workers is not None and address is not None:
        raise ValueError("workers is for this machine. A cluster runs as many as fit, so leave it out, or raise cpus.")
    if workers is not None:  # Ray is given whole CPUs, which would have room for more runs that take a fraction
        needs["CPU"] = max(1, cpus)
    check_names("device", [device := str(fixed.get("device", "auto"))], ("auto", "cpu", "cuda"), {"gpu": "cuda"})
    fixed["device"] = ("cuda" if gpus else "cpu") if device == "auto" else device
    if device == "cuda" and not gpus:
        raise ValueError("device='cuda' needs a share of a GPU for each run, such as gpus=0.25.")

    runs = plan(env, grid or {}, seeds, folder.expanduser(), fixed)
    errors: dict[Path, str] = {}
    if unfinished := [run for run in runs if _counters(RunFolder(run.folder))["steps"] < steps]:
        if not importlib.util.find_spec("ray"):
            raise ImportError('A sweep needs Ray. In a clone of the workbench, run: pip install ".[ray]"')
        pickles = {run.folder: _pickle(run) for run in unfinished}
        try:
            with cluster.connected(address, workers and workers * int(needs["CPU"])):
                cluster.check_fits(needs)
                for run in unfinished:
                    RunFolder(run.folder).label(run.labels)
                done = len(runs) - len(pickles)
                with tqdm(desc="Runs", total=len(runs), initial=done, file=sys.stdout, disable=not progress) as bar:
                    errors = _train_all(pickles, steps, needs, retries, bar)
        except KeyboardInterrupt:
            raise Interrupted(f"Interrupted. The runs are saved in {folder}. Run this again to go on.") from None
    table = pd.DataFrame([_row(run, errors) for run in runs])
    if errors:
        warnings.warn(f"{len(errors)} of {len(runs)} runs failed. Their rows say why.", stacklevel=5)  # past `checked`
    return Sweep(table, {str(path): text for path, text in errors.items()})


def _counters(folder: RunFolder) -> dict[str, float]:
    return {name: folder.index["counters"][name] if folder.index else 0 for name in ("steps", "updates", "seconds")}


def _row(run: Run, errors: dict[Path, str]) -> dict[str, Any]:
    folder, scores = RunFolder(run.folder), []
    try:
        scores = [row["score"] for row in folder.metrics() if "score" in row][-LAST_GAMES:]
    except (OSError, ValueError) as damage:
        errors.setdefault(run.folder, str(damage))
    error = errors.get(run.folder)
    return {
        "env": run.labels["env"],
        **run.cell,
        "seed": run.keywords["seed"],
        "status": "failed" if error else "finished",
        **_counters(folder),
        "score": pd.Series(scores, dtype=float).mean(),
        "error": error and error.partition("\n\n")[0],
        "folder": str(run.folder),
    }


def _pickle(run: Run) -> bytes:
    """The run with its functions and classes, and its environment's registration, which a notebook may have made."""
    spec = gym.registry[run.env] if isinstance(run.env, str) else None
    if spec is not None and str(spec.entry_point).startswith("__main__:"):
        maker: Any = gym.envs.registration.load_env_creator(str(spec.entry_point))
        spec = dataclasses.replace(spec, entry_point=maker)
    try:
        return cloudpickle.dumps((run.env, spec, run.keywords))
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        fix = "Make what it uses, such as a file or a lock, inside the function or class."
        raise TypeError(f"{' or '.join(run.labels.values())} cannot be sent to a worker ({error}). {fix}") from None


def _train(pickled: bytes, folder: Path, steps: int, threads: int) -> str | None:
    """One run, in a worker. Gives the error as text, since the caller may be unable to unpickle it."""
    try:
        if not (folder / LABELS).exists():
            raise FileNotFoundError(f"This node does not see {folder}. Mount it at the same path on every node.")
        torch.set_num_threads(threads)
        with warnings.catch_warnings():  # this may import dm_control, which turns on every DeprecationWarning
            env, spec, keywords = pickle.loads(pickled)  # from `_pickle`, never from a folder
        if spec is not None:
            with contextlib.suppress(ValueError):
                resolve_name(env)  # imports the package that provides it, if that is a well-known one
            gym.registry[env] = spec
        with Experiment(env, folder=folder, **keywords) as exp:
            exp.train(steps=max(0, steps - exp.steps), progress=False)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}"
    return None


def _train_all(
    pickles: dict[Path, bytes], steps: int, needs: dict[str, float], retries: int, bar: tqdm
) -> dict[Path, str]:
    """Gives the errors, by folder. On an interrupt, the runs under way save first."""
    import ray

    task = ray.remote(num_cpus=needs["CPU"], num_gpus=needs["GPU"], max_retries=retries)(_train)
    pending, errors = {}, {}
    try:
        for folder, pickled in pickles.items():
            pending[task.remote(pickled, folder.resolve(), steps, max(1, int(needs["CPU"])))] = folder
        while pending:
            for done in ray.wait(list(pending), timeout=1)[0]:
                folder = pending.pop(done)
                try:
                    error = ray.get(done)
                except ray.exceptions.RayError as lost:
                    error = f"{type(lost).__name__}: its process was lost, and retries={retries} are used up.\n\n{lost}"
                if error:
                    errors[folder] = error
                bar.update()
    finally:
        for unfinished in reversed(pending):  # those that wait go first, so that none starts in a freed place
            ray.cancel(unfinished)
        if pending:
            ray.wait(list(pending), num_returns=len(pending), timeout=SECONDS_TO_SAVE)
    return errors

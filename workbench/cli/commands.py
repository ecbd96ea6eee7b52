"""The subcommands, and how their errors and signals reach a shell."""

import contextlib
import functools
import importlib
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import tyro
from tyro.conf import OmitArgPrefixes, Positional, UseAppendAction, arg

from workbench.checks import check_names
from workbench.cli.flags import COUNT, FOLDER, NO_HINT, Count, Folder, Modules, Pairs, RunFlags, pairs, values
from workbench.cli.lab import lab
from workbench.data.readers import read_episodes
from workbench.envs import resolve_name
from workbench.experiment import Experiment
from workbench.studies import sweeps
from workbench.views import reporting

LOG_SECONDS = 30  # between two lines of a log
_REFUSALS = (ValueError, TypeError, ImportError, RuntimeError, FloatingPointError, MemoryError, gym.error.Error)


def train(
    env: Annotated[Positional[str | None], arg(metavar="ENV"), NO_HINT] = None,
    folder: Annotated[Path | None, FOLDER, arg(help_behavior_hint="(default: runs/ENV)")] = None,
    seconds: Annotated[float | None, NO_HINT] = None,
    steps: Annotated[int | None, COUNT, NO_HINT] = None,
    updates: Annotated[int | None, COUNT, NO_HINT] = None,
    tensorboard: bool = False,
    *,
    run: OmitArgPrefixes[RunFlags],
) -> None:
    """Train an agent, or go on with a saved run. Ctrl-C and SIGTERM save first.

    Args:
        env: Such as cartpole or ALE/Pong-v5. Leave it out to go on with the run in --folder, with changed settings.
        folder: Where the run is saved. The same command again carries on with it.
        seconds: Train for this many more seconds. Of several limits, the first reached ends training.
        steps: Train for this many more environment steps.
        updates: Train for this many more updates.
        tensorboard: Also write the metrics to FOLDER/tensorboard.
    """
    if seconds is None and steps is None and updates is None:
        raise ValueError("Say how much to train, with --seconds, --steps or --updates.")
    _import(run.modules)
    if env is not None:
        folder = folder or Path("runs", resolve_name(env).replace("/", "-"))
        exp = Experiment(env, folder=folder, tensorboard=tensorboard, **run.keywords([env]))
    elif folder is None:
        raise ValueError("Name an environment, as in `workbench train cartpole`, or a saved run with --folder.")
    elif run.preset or run.pixels or any(run.env_options):
        raise ValueError("A saved run keeps its --preset, --pixels and --env-options. Leave them out, or name ENV.")
    else:
        exp = Experiment.load(folder, tensorboard=tensorboard, **run.keywords([]))

    terminal, due = sys.stderr.isatty(), time.monotonic() + LOG_SECONDS

    def callback() -> None:
        nonlocal due
        if not terminal and time.monotonic() > due:
            print(exp.status(), flush=True)
            due = time.monotonic() + LOG_SECONDS

    with exp:
        print(exp, flush=True)
        exp.train(seconds=seconds, steps=steps, updates=updates, progress=terminal, callback=callback)
        print(f"Saved in {folder}: {exp.status()}")


def sweep(
    envs: Annotated[Positional[tuple[str, ...]], arg(metavar="ENV ..."), NO_HINT],
    steps: Count,
    folder: Folder = Path("runs/sweep"),
    grid: Annotated[Pairs, arg(metavar="NAME=VALUE,VALUE ...")] = (),
    seeds: Annotated[UseAppendAction[tuple[tuple[Count, ...], ...]], arg(help_behavior_hint="(default: 0 1 2)")] = (),
    cpus: float = 1,
    gpus: float = 0,
    workers: Annotated[int | None, COUNT, arg(help_behavior_hint="(default: as many as fit)")] = None,
    address: Annotated[str | None, arg(metavar="HOST:PORT"), NO_HINT] = None,
    retries: Count = 3,
    *,
    run: OmitArgPrefixes[RunFlags],
) -> None:
    """Train every combination of environment, settings and seed, on Ray. The same command again finishes the rest.

    Args:
        envs: Such as cartpole or ALE/Pong-v5.
        steps: Train each run up to this many environment steps in total.
        folder: Holds a run folder for each run.
        grid: The settings to vary, as in lr=1e-3,3e-3 horizon=15,30.
        seeds: Each combination is trained once with each.
        cpus: CPUs, and threads, for each run.
        gpus: GPUs for each run, such as 0.25.
        workers: How many runs at a time on this machine.
        address: A Ray cluster, whose nodes all see --folder.
        retries: How often a run whose process was killed is resumed.
    """
    if "seed" in run.settings:
        raise ValueError("A sweep takes no --seed. Use --seeds.")
    _import(run.modules)
    varied = {name.replace("-", "_"): listed for name, listed in pairs(grid, values).items()}
    options: dict[str, Any] = run.keywords(envs)
    options |= dict(cpus=cpus, gpus=gpus, workers=workers, address=address, retries=retries)
    every_seed = sum(seeds, ()) if seeds else (0, 1, 2)
    result = sweeps.sweep(envs, varied, every_seed, steps=steps, folder=folder, progress=sys.stdout.isatty(), **options)
    print(result, flush=True)
    if result.tracebacks:
        sys.exit("\n".join(f"workbench: error: {path}: {text}" for path, text in result.tracebacks.items()))


def evaluate(
    folder: Positional[Folder], episodes: Count = 10, seed: Count = 0, max_steps: Count = 27_000, modules: Modules = ()
) -> None:
    """Play a saved run's agent. Each game's return goes to stdout, and their mean to stderr.

    Args:
        folder: A saved run. It may be training meanwhile.
        episodes: How many whole games to play.
        seed: Decides the games and the agent's sampling.
        max_steps: Cut off a game after this many steps.
        modules: Import a module of yours that registers the environment.
    """
    _import(modules)
    with Experiment.load(folder, replay=False) as exp:
        returns = exp.evaluate(episodes, seed, max_steps=max_steps)
    print(*returns, sep="\n", flush=True)
    print(f"Mean of {len(returns)} games: {returns.mean():g}", file=sys.stderr)


def report(
    folders: Annotated[Positional[tuple[str, ...]], arg(metavar="FOLDER ..."), NO_HINT],
    out: Annotated[tuple[str, ...], arg(metavar="FILE ..."), NO_HINT] = (),
    episodes: Annotated[str | None, arg(metavar="PATH"), NO_HINT] = None,
    horizons: tuple[int, ...] = (1, 5, 15),
    seed: Count = 0,
    games: Count = 10,
    modules: Modules = (),
) -> None:
    """Measure saved runs beside two baselines, and print the table.

    Args:
        folders: Saved runs, which may be training meanwhile.
        out: Also write it to these .html, .csv, .tex or .png files.
        episodes: Recordings to measure on, in place of the held-out or fresh episodes.
        horizons: The steps ahead at which dreams are measured.
        seed: Decides the episodes and the dreams.
        games: How many games an agent plays for each score.
        modules: Import a module of yours that registers the environment.
    """
    _import(modules)
    check_names("file ending", [Path(path).suffix.lower() for path in out], (".html", ".csv", ".tex", ".png"))
    with contextlib.ExitStack() as stack:
        models = {folder: stack.enter_context(Experiment.load(folder, replay=False)) for folder in folders}
        card = reporting.report(models, episodes and read_episodes(episodes), list(horizons), seed, games)
    print(card, flush=True)
    for path in out:
        card.export(path)


def main() -> None:
    words, jupyter_flags = sys.argv[1:], []
    if words[:1] == ["lab"] and "--" in words:
        words, jupyter_flags = words[: words.index("--")], words[words.index("--") + 1 :]
    open_lab = functools.partial(lab, jupyter_flags=tuple(jupyter_flags))
    warnings.formatwarning = lambda message, *_: f"workbench: warning: {message}\n"  # type: ignore[assignment]
    with _plain_refusals(), _exit_codes_of_signals():
        tyro.extras.subcommand_cli_from_dict(
            {"train": train, "sweep": sweep, "evaluate": evaluate, "report": report, "lab": open_lab},
            prog="workbench",
            description="Train DreamerV3 on any Gymnasium environment, and look inside.",
            args=words,
            config=(tyro.conf.DisallowNone, tyro.conf.FlagCreatePairsOff),
        )


def _import(modules: Sequence[str]) -> None:
    if modules:
        sys.path.insert(0, str(Path.cwd()))  # as `python -m` does, and an installed script does not
    for module in modules:
        if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py"):
            raise ValueError(f"--import takes a module's name, such as my_envs for ./my_envs.py, not {module!r}.")
        importlib.import_module(module)


@contextlib.contextmanager
def _plain_refusals() -> Iterator[None]:
    """An error that the package raises is one message. One from elsewhere, such as user code, keeps its traceback."""
    try:
        yield
    except (OSError, *_REFUSALS) as error:
        origin = error.__cause__ if type(error.__cause__) is ValueError else error  # training adds the step to these
        *_, (frame, _) = traceback.walk_tb(origin.__traceback__)
        raiser = frame.f_globals.get("__name__", "").partition(".")[0]
        if not isinstance(error, OSError) and raiser not in ("workbench", "gymnasium", "importlib"):
            raise
        sys.exit(" ".join([f"workbench: error: {error}", *getattr(error, "__notes__", ())]))


@contextlib.contextmanager
def _exit_codes_of_signals() -> Iterator[None]:
    """SIGTERM does whatever Ctrl-C would, which in training is to save. Either exits with 128 + its number."""
    cause = signal.SIGINT

    def terminate(*_: Any) -> None:
        nonlocal cause
        cause = signal.SIGTERM
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # schedulers repeat it, which must not cut the save short
        interrupt = signal.getsignal(signal.SIGINT)
        (interrupt if callable(interrupt) else signal.default_int_handler)(signal.SIGINT, None)

    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except KeyboardInterrupt:
        print(f"workbench: stopped by {cause.name}", file=sys.stderr)
        sys.exit(128 + cause)

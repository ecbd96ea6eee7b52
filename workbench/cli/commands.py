"""The subcommands, and how their errors and signals reach a shell."""

import contextlib
import functools
import importlib
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import tyro
from tyro.conf import OmitArgPrefixes, Positional, UseAppendAction, arg

from workbench.cli import flags, reporting
from workbench.cli.flags import COUNT, FOLDER, Count, Folder, Pairs, SettingFlags
from workbench.cli.lab import open_lab
from workbench.envs import resolve_name
from workbench.experiment import Experiment
from workbench.models.registry import PRESETS
from workbench.studies import sweeps

Modules = Annotated[UseAppendAction[tuple[str, ...]], arg(name="import", metavar="MODULE")]
_NO_DEFAULT = arg(help_behavior_hint="")
Preset = Annotated[str | None, arg(metavar="|".join(PRESETS), help_behavior_hint="(default: quick)")]
_REFUSALS = (ValueError, TypeError, ImportError, RuntimeError, FloatingPointError, MemoryError, gym.error.Error)
# The library's advice, and the same for a shell.
_ADVICE = {
    r"seeds=\[\.\.\.\]": "--seeds",
    r"Experiment\.load\(folder, lr=\.\.\.\)": "`workbench train --folder FOLDER --lr ...`",
    r"import that package first": "add --import MODULE",
    r"Run `import (\S+)` first": r"Add `--import \1`",
}


def train(
    env: Annotated[Positional[str | None], arg(metavar="ENV"), _NO_DEFAULT] = None,
    folder: Annotated[Path | None, FOLDER, arg(help_behavior_hint="(default: runs/ENV)")] = None,
    seconds: Annotated[float | None, _NO_DEFAULT] = None,
    steps: Annotated[int | None, COUNT, _NO_DEFAULT] = None,
    updates: Annotated[int | None, COUNT, _NO_DEFAULT] = None,
    preset: Preset = None,
    pixels: bool = False,
    env_options: Pairs = (),
    modules: Modules = (),
    tensorboard: bool = False,
    *,
    settings: OmitArgPrefixes[SettingFlags],
) -> None:
    """Train an agent, or go on with a saved run. Ctrl-C and SIGTERM save first.

    Args:
        env: Such as cartpole or ALE/Pong-v5. Leave it out to go on with the run in --folder, with changed settings.
        folder: Where the run is saved. The same command again carries on with it.
        seconds: Train for this many more seconds. Of several limits, the first reached ends training.
        steps: Train for this many more environment steps.
        updates: Train for this many more updates.
        preset: The settings to start from.
        pixels: Learn from the rendered picture.
        env_options: Options for the environment, as in obs_type=ram.
        modules: Import a module of yours that registers the environment.
        tensorboard: Also write the metrics to FOLDER/tensorboard.
    """
    if seconds is None and steps is None and updates is None:
        raise ValueError("Say how much to train, with --seconds, --steps or --updates.")
    if tensorboard:
        reporting.require_tensorboard()
    _import(modules)
    changes = flags.given_settings(settings)
    if env is not None:
        folder = folder or Path("runs", resolve_name(env).replace("/", "-"))
        options = flags.pairs(env_options)
        exp = Experiment(env, preset or "quick", folder=folder, pixels=pixels, env_options=options, **changes)
    elif folder is None:
        raise ValueError("Name an environment, as in `workbench train cartpole`, or a saved run with --folder.")
    elif preset or pixels or any(env_options):
        raise ValueError("A saved run keeps its --preset, --pixels and --env-options. Leave them out, or name ENV.")
    else:
        exp = Experiment.load(folder, **changes)

    with exp, contextlib.ExitStack() as cleanup:
        print(exp, flush=True)
        terminal = sys.stderr.isatty()
        reports: list[Callable[[], object]] = [] if terminal else [lambda: print(exp.trainer.status(), flush=True)]
        if tensorboard:
            exp.save()  # a folder that holds other files must hold a run
            reports.append(
                cleanup.enter_context(reporting.tensorboard_writer(exp, folder.expanduser() / "tensorboard"))
            )
        callback = reporting.now_and_then(reports)
        exp.train(seconds=seconds, steps=steps, updates=updates, progress=terminal, callback=callback)
        print(f"Saved in {folder}: {exp.trainer.status()}")


def sweep(
    envs: Annotated[Positional[tuple[str, ...]], arg(metavar="ENV ...", help_behavior_hint="")],
    steps: Count,
    folder: Folder = Path("runs/sweep"),
    grid: Annotated[Pairs, arg(metavar="NAME=VALUE,VALUE ...")] = (),
    seeds: Annotated[UseAppendAction[tuple[tuple[Count, ...], ...]], arg(help_behavior_hint="(default: 0 1 2)")] = (),
    cpus: float = 1,
    gpus: float = 0,
    workers: Annotated[int | None, COUNT, arg(help_behavior_hint="(default: as many as fit)")] = None,
    address: Annotated[str | None, arg(metavar="HOST:PORT"), _NO_DEFAULT] = None,
    retries: Count = 3,
    preset: Preset = None,
    pixels: bool = False,
    env_options: Pairs = (),
    modules: Modules = (),
    *,
    settings: OmitArgPrefixes[SettingFlags],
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
        preset: The settings to start from.
        pixels: Learn from the rendered picture.
        env_options: Options for the environments, as in obs_type=ram.
        modules: Import a module of yours that registers an environment.
    """
    _import(modules)
    given = {"preset": preset, "pixels": pixels, "env_options": flags.pairs(env_options)}
    options: dict[str, Any] = {name: value for name, value in given.items() if value} | flags.given_settings(settings)
    options |= dict(steps=steps, folder=folder, cpus=cpus, gpus=gpus, workers=workers, address=address, retries=retries)
    every_seed = sum(seeds, ()) if seeds else (0, 1, 2)
    result = sweeps.sweep(envs, flags.grid(grid), every_seed, progress=sys.stdout.isatty(), **options)
    print(result, flush=True)
    if result.tracebacks:
        sys.exit("\n".join(f"workbench: error: {path}: {text}" for path, text in result.tracebacks.items()))


def evaluate(
    folder: Positional[Folder],
    episodes: Count = 10,
    seed: Count = 0,
    max_steps: Count = 27_000,
    modules: Modules = (),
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


def lab(
    folder: Positional[Folder] = Path("notebooks"),
    jupyter_flags: tyro.conf.Suppress[tuple[str, ...]] = (),
) -> None:
    """Open the notebooks in JupyterLab, on localhost. Flags after -- go to JupyterLab.

    Args:
        folder: Where the notebooks are copied to. One that is there already is left as it is.
    """
    open_lab(folder, jupyter_flags)


def main() -> None:
    words, jupyter_flags = sys.argv[1:], []
    if words[:1] == ["lab"] and "--" in words:
        words, jupyter_flags = words[: words.index("--")], words[words.index("--") + 1 :]
    commands: dict[str, Callable[..., None]] = {
        "train": train,
        "sweep": sweep,
        "evaluate": evaluate,
        "lab": functools.partial(lab, jupyter_flags=tuple(jupyter_flags)),
    }
    warnings.formatwarning = lambda message, *_: f"workbench: warning: {message}\n"  # type: ignore[assignment]
    with _plain_refusals(), _exit_codes_of_signals():
        tyro.extras.subcommand_cli_from_dict(
            commands,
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
    """A refusal is one message. A fault elsewhere, as in the user's environment, keeps its traceback."""
    try:
        yield
    except (OSError, *_REFUSALS) as error:
        origin = error.__cause__ if type(error.__cause__) is ValueError else error  # training adds the step to these
        *_, (frame, _) = traceback.walk_tb(origin.__traceback__)
        raiser = frame.f_globals.get("__name__", "").partition(".")[0]
        if not isinstance(error, OSError) and raiser not in ("workbench", "gymnasium", "importlib"):
            raise
        message = str(error)
        for python, shell in _ADVICE.items():
            message = re.sub(python, shell, message)
        sys.exit(f"workbench: error: {message}")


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

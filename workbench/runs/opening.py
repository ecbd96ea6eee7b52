"""Opening a run folder: what `load` may change, and carrying on from the latest save."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from workbench.envs import make_env
from workbench.envs.interface import layers
from workbench.envs.proxy import Proxy
from workbench.models.parts import PARTS
from workbench.runs import checkpoints, migrations
from workbench.runs.folder import INDEX, RunFolder
from workbench.training.settings import FIXED, UNSAVED, Settings
from workbench.training.trainer import Trainer

_in_training: dict[Path, tuple[Trainer, dict[str, Any], Callable[[], None]]] = {}  # by this process


def env_options(env: Any, options: Mapping[str, Any], folder: RunFolder | None) -> dict[str, Any]:
    """`options`, or the run's own if they are what the same line meant when it was made."""
    then = migrations.env({"name": env, "options": dict(options)})
    return then["options"] if folder is not None and folder.index.get("env") == then else dict(options)


def own_settings(index: dict[str, Any], preset: str, given: Iterable[str], fresh: Settings) -> Settings:
    """`fresh`, with the saved run's value for each setting that both its call and this one leave to the `preset`.

    A preset's values depend on the device and on the version of the package, and a run keeps those that it began with.
    """
    if not index:
        return fresh
    call = index.get("call") or migrations.call(index["settings"], preset, *checkpoints.space_kinds(index["spaces"]))
    if call is None or call["preset"] != preset:
        return fresh
    chosen = {*given, *call["given"], *UNSAVED} & vars(fresh).keys()
    return Settings().replace(index["settings"] | {name: getattr(fresh, name) for name in chosen})


def call_to_load(index: dict[str, Any], settings: Settings) -> dict[str, Any] | None:
    """The run's call, in which a setting that `load` has changed counts as given."""
    if (call := index.get("call")) is None:
        return None
    saved = vars(Settings().replace(index["settings"]))
    changed = [name for name, value in vars(settings).items() if value != saved[name] and name not in UNSAVED]
    return call | {"given": sorted({*call["given"], *changed})}


def settings_to_load(folder: RunFolder, env: Any, replay: bool, changes: Mapping[str, Any]) -> Settings:
    """The saved settings with `changes`, once it is clear that the arguments of `load` suit this run."""
    if not (index := folder.index):
        below = sorted(str(path.parent.relative_to(folder.path)) for path in folder.path.glob(f"*/*/{INDEX}"))
        hint = f" Add one of the runs below it to the path: {', '.join(below)}." if below else ""
        raise FileNotFoundError(f"There is no saved run in {folder.path}.{hint}")
    name = index["env"]["name"]
    if env is None and name is None:
        raise ValueError("This run's environment was made by a function. Pass it again: load(folder, env=...).")
    if missing := [f"{part}=..." for part in index["parts"] if changes.get(part) is None]:
        raise ValueError(f"This run has parts of your own. Pass them again: load(folder, {', '.join(missing)}).")
    changes = {key: value for key, value in changes.items() if key not in PARTS}
    saved = Settings().replace(index["settings"])
    settings = saved.replace(changes if replay else {"replay_size": None, **changes})
    fixed = [key for key in FIXED if key != "replay_size" or (replay and index["replay"])]
    if refused := [key for key in fixed if getattr(settings, key) != getattr(saved, key)]:
        raise ValueError(f"A saved run cannot change {', '.join(refused)}. Start a new experiment for that.")
    return settings.with_widths()


def stands_in(made: Any, source: dict[str, Any]) -> bool:
    """Whether a function has `made` what the run's name and options make: the same layers, with the same numbers."""

    def traits(env: Any) -> list[Any]:
        plain = int, float, str
        real = (layer for layer in layers(env) if not isinstance(layer, Proxy))
        return [(type(x), {k: v for k, v in vars(x).items() if isinstance(v, plain)}) for x in real]

    with contextlib.suppress(Exception), make_env(source["name"], **source["options"]) as named:
        return traits(named) == traits(made)
    return True  # the name cannot be made here, which is why there is a function


def resume(
    trainer: Trainer, folder: RunFolder, source: dict[str, Any], take_over: bool, replay: bool, salvage: bool
) -> RunFolder:
    """Put the latest save, if any, into a new trainer, and give the folder as it was then.

    With `take_over`, this must be the very same run, and it stops an earlier experiment that trains there.
    """
    earlier = _in_training.get(folder.path) if take_over else None
    ours = checkpoints.describe(trainer, source)
    if theirs := folder.index if earlier is None else checkpoints.describe(*earlier[:2]):
        checkpoints.check_same(ours if take_over else {k: ours[k] for k in ("parts", "spaces")}, theirs, folder)
    if earlier is not None:  # the cell that made it is being run again
        _, _, stop = earlier
        stop()
        folder = RunFolder(folder.path)
    folder.check_usable()
    if folder.index:
        checkpoints.warn_of_other_bounds(trainer, folder)
        folder.read_whole(lambda: checkpoints.restore(trainer, folder, replay, salvage))
    return folder


@contextlib.contextmanager
def training_in(
    folder: RunFolder, trainer: Trainer, source: dict[str, Any], stop: Callable[[], None]
) -> Iterator[None]:
    """Be the folder's writer, until the block ends or an experiment that takes over calls `stop`."""
    with folder.writing():
        _in_training[folder.path] = trainer, source, stop
        try:
            yield
        finally:
            del _in_training[folder.path]

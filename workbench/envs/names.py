"""From what a person types to an id in Gymnasium's registry."""

import difflib
import importlib
import re
import warnings

import ale_py
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

gym.register_envs(ale_py)

# The packages whose environments work by name. From how their ids begin, in lower case and without punctuation, to the
# modules to import and what pip installs.
FAMILIES = {
    "minigrid": (["minigrid"], "minigrid"),
    "babyai": (["minigrid"], "minigrid"),
    "minatar": (["minatar.gym"], "minatar"),
    "dmcontrol": (["dm_control", "shimmy"], '"shimmy[dm-control]"'),
    "crafter": (["workbench.envs.crafter"], "crafter"),
}


def resolve_name(name: str) -> str:
    """The registered id that `name` means: `ms_pacman` gives `ALE/MsPacman-v5`, and `cartpole` `CartPole-v1`.

    Case, spaces and punctuation do not matter, and the namespace and version may be left out. Only the packages of
    `FAMILIES` are ever imported, so a name read from a file cannot choose code to run.
    """
    if not isinstance(name, str):
        raise TypeError(f"An environment name must be a string such as 'CartPole-v1', got {name!r}.")
    name = name.strip()
    if ":" in name:
        module, _, rest = name.partition(":")
        raise _unknown(f"{name!r} names a module. Run `import {module}`, then use {rest!r}.", module)
    for family in FAMILIES:
        if plain(name).startswith(family) and not _matching(name):
            _import_family(family, name)
    if name in gym.registry:
        return name

    specs = _matching(name)
    if not specs:
        near = _near_names(name)
        hint = f" Did you mean {', '.join(near)}?" if near else ""
        raise _unknown(f"Unknown environment {name!r}.{hint} If a package provides it, import that first.", "MODULE")
    # `pong` means ALE/Pong, not its older alias Pong or MinAtar's.
    specs = [spec for spec in specs if spec.namespace == ("ALE" if is_atari(spec.id) else None)] or specs
    if len({(spec.namespace, spec.name) for spec in specs}) > 1:
        raise ValueError(f"{name!r} could mean {' or '.join(spec.id for spec in specs)}. Give the whole id.")
    return max(specs, key=lambda spec: spec.version or 0).id


def _unknown(message: str, module: str) -> ValueError:
    error = ValueError(message)
    error.add_note(f"On the command line, pass --import {module}.")
    return error


def _import_family(family: str, name: str) -> None:
    """Put the ids of `family` in Gymnasium's registry, because `name` looks like one of them."""
    modules, package = FAMILIES[family]
    try:
        with warnings.catch_warnings():  # dm_control would turn on every DeprecationWarning, for good
            imported = [importlib.import_module(module) for module in modules]
    except ImportError as error:
        raise ImportError(f"{name} needs a package that is missing ({error}). Run: pip install {package}") from error
    if family == "minatar" and "MinAtar/Breakout-v0" not in gym.registry:  # the others register on import
        imported[0].register_envs()


def _near_names(name: str) -> list[str]:
    """The current ids that contain `name` or are spelt nearly like it, best first."""
    title = _split(name)[1]
    ids: dict[str, list[str]] = {}
    for spec in current_specs():
        ids.setdefault(plain(spec.name), []).append(spec.id)
    containing = sorted((known for known in ids if title and title in known), key=len)
    titles = dict.fromkeys(containing + difflib.get_close_matches(title, ids, 5))
    return [env_id for known in titles for env_id in ids[known]][:5]


def current_specs() -> list[EnvSpec]:
    """The newest version of each environment registered so far, without the older aliases of the Atari games."""
    specs = sorted(list(gym.registry.values()), key=lambda spec: spec.version or 0)
    newest = {(spec.namespace, spec.name): spec for spec in specs if spec.namespace or not is_atari(spec.id)}
    return sorted(newest.values(), key=lambda spec: (spec.namespace or "", spec.name))


def is_atari(env_id: str) -> bool:
    return gym.registry[env_id].entry_point in ("ale_py.env:AtariEnv", "ale_py:AtariEnv", ale_py.AtariEnv)


def _matching(name: str) -> list[EnvSpec]:
    namespace, title, version = _split(name)
    specs = [spec for spec in list(gym.registry.values()) if plain(spec.name) == title]
    if namespace is None and any(not spec.namespace and not is_atari(spec.id) for spec in specs):
        specs = [spec for spec in specs if spec.namespace in (None, "ALE")]  # never a port, such as phys2d/CartPole
    return [s for s in specs if namespace in (None, plain(s.namespace or "")) and version in (None, s.version)]


def _split(name: str) -> tuple[str | None, str, int | None]:
    """`ALE/Ms_Pacman-v5` gives `("ale", "mspacman", 5)`; a missing part gives None."""
    namespace, slash, title = name.strip().rpartition("/")
    version = re.search(r"[-_ ]v(\d+)$", title, re.IGNORECASE)
    if version:
        title = title[: version.start()]
    return plain(namespace) if slash else None, plain(title), int(version[1]) if version else None


def plain(text: str) -> str:
    """A name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", text).lower()

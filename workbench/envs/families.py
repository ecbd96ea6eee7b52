"""The well-known packages whose environments work by name. No other module is ever imported for a name."""

import importlib
import warnings

import gymnasium as gym

# How a family's ids begin, in lower case and without punctuation: the modules to import, and what pip installs.
FAMILIES = {
    "minigrid": (["minigrid"], "minigrid"),
    "babyai": (["minigrid"], "minigrid"),
    "minatar": (["minatar.gym"], "minatar"),
    "dmcontrol": (["dm_control", "shimmy"], '"shimmy[dm-control]"'),
    "crafter": (["workbench.envs.crafter"], "crafter"),
}


def register_family(family: str, name: str) -> None:
    """Put the ids of `family` in Gymnasium's registry, because `name` looks like one of them."""
    modules, package = FAMILIES[family]
    try:
        with warnings.catch_warnings():  # dm_control would turn on every DeprecationWarning, for good
            imported = [importlib.import_module(module) for module in modules]
    except ImportError as error:
        raise ImportError(f"{name} needs a package that is missing ({error}). Run: pip install {package}") from error
    if family == "minatar" and "MinAtar/Breakout-v0" not in gym.registry:  # the others register on import
        imported[0].register_envs()

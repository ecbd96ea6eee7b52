"""The kinds of flag that tyro lacks: a Python literal, NAME=VALUE, and a setting that may be left out."""

import ast
import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from tyro.conf import UseAppendAction, arg
from tyro.constructors import PrimitiveConstructorSpec

from workbench.envs import AtariWrapper, resolve_name
from workbench.envs.names import is_atari
from workbench.models.registry import FIELDS, PRESETS

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def value(text: str) -> Any:
    """The one Python literal that `text` spells, or else the text itself, if that cannot be a mistyped literal."""
    try:
        (literal,) = ast.literal_eval(f"[{text},]")
        return literal
    except (ValueError, SyntaxError, TypeError):
        if set(text) & set(",()[]{}'\""):
            fix = "Put spaces between options, not commas. Text with commas or brackets needs quotes: \"'a,b'\""
            raise ValueError(f"{text!r} is not one value. {fix}.") from None
        return _WORDS.get(text.strip().lower(), text.strip())


def _folder(text: str) -> Path:
    if not text:
        raise ValueError("the folder's name is empty. For the current directory, write a dot.")
    return Path(text)


def _word(metavar: str, read: Callable[[str], Any]) -> Any:
    return PrimitiveConstructorSpec(1, metavar, lambda words: read(words[0]), lambda _: True, lambda one: [str(one)])


NO_HINT = arg(help_behavior_hint="")
COUNT, FOLDER = _word("INT", value), _word("FOLDER", _folder)  # A count may be 1e5. The library checks it.
Count = Annotated[int, COUNT]
Folder = Annotated[Path, FOLDER]
Modules = Annotated[UseAppendAction[tuple[str, ...]], arg(name="import", metavar="MODULE")]
Pairs = Annotated[UseAppendAction[tuple[tuple[str, ...], ...]], arg(metavar="NAME=VALUE ..."), NO_HINT]


def _setting_flag(name: str) -> Any:
    field = FIELDS[name]
    meaning = arg(help=field.description, help_behavior_hint="")
    if name in _DICTS:
        return typing.Required[Annotated[Pairs, meaning]]  # tyro cannot leave out a repeatable flag: it gives ()
    return Annotated[Any, _word("VALUE", str if field.annotation is str else value), meaning]


# Given `Settings` itself, tyro would fill in the paper's defaults over the preset's. It leaves out a TypedDict's keys.
_DICTS = [name for name, field in FIELDS.items() if isinstance(field.default, dict)]
_FLAGS = {name: _setting_flag(name) for name in FIELDS}
SettingFlags = typing.TypedDict("SettingFlags", _FLAGS, total=False)  # type: ignore[misc]  # noqa: UP013
SettingFlags.__doc__ = "Each replaces the preset's value, or the saved run's."


@dataclasses.dataclass
class RunFlags:
    """What to train.

    Attributes:
        preset: The settings to start from.
        pixels: Learn from the rendered picture.
        env_options: Options for the environment, as in obs_type=ram.
        modules: Import a module of yours that registers the environment.
    """

    settings: SettingFlags
    preset: Annotated[str | None, arg(metavar="|".join(PRESETS), help_behavior_hint="(default: quick)")] = None
    pixels: bool = False
    env_options: Pairs = ()
    modules: Modules = ()

    def keywords(self, envs: Iterable[str]) -> dict[str, Any]:
        """The keywords of `Experiment` that were typed, for these environments."""
        options = pairs(self.env_options)
        for env in envs if options else ():
            _check_switches(resolve_name(env), options)
        settings: Any = self.settings
        others: dict[str, Any] = {"preset": self.preset, "pixels": self.pixels, "env_options": options}
        others |= {name: pairs(settings[name]) for name in _DICTS}
        return {k: v for k, v in settings.items() if k not in _DICTS} | {k: v for k, v in others.items() if v}


def _check_switches(env_id: str, options: Mapping[str, Any]) -> None:
    """An option whose default is True or False takes nothing else, since Python counts any text as true."""
    spec = gym.registry[env_id]
    maker: Any = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    makers: list[Any] = [AtariWrapper] if is_atari(env_id) else []
    makers += [base.__init__ for base in reversed(maker.__mro__)] if hasattr(maker, "__mro__") else [maker]
    defaults = {name: p.default for one in makers for name, p in inspect.signature(one).parameters.items()}
    for name, given in options.items():
        if isinstance(spec.kwargs.get(name, defaults.get(name)), bool) and given not in (True, False, None):
            raise ValueError(f"{name} must be true or false, not {given!r}.")


def pairs(repeats: Iterable[Iterable[str]], read: Callable[[str], Any] = value) -> dict[str, Any]:
    """`[["map_name=8x8"], ["is_slippery=false"]]` gives `{"map_name": "8x8", "is_slippery": False}`."""
    result = {}
    for word in (word for words in repeats for word in words):
        name, _, text = word.partition("=")
        if not (name and text) or name in result:
            raise ValueError(f"Expected NAME=VALUE with each name once, as in lr=1e-3, but got {word!r}.")
        result[name] = read(text)
    return result


def values(text: str) -> list[Any]:
    """`1m,12m` gives `["1m", "12m"]`. The list may be in square brackets."""
    text = text.strip().removeprefix("[").removesuffix("]")
    if "{" in text:  # dicts hold commas of their own
        return value(f"[{text}]")
    if re.search(r"(^|,)\s*(,|$|0\d)", text):  # as in 1,000
        raise ValueError(f"Expected commas only between values, as in lr=1e-3,3e-3, but got {text!r}.")
    return [value(word) for word in text.split(",")]

"""The kinds of flag that tyro lacks: a count such as 1e3, a Python literal, and NAME=VALUE."""

import ast
import dataclasses
import re
import typing
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import UseAppendAction, arg
from tyro.constructors import PrimitiveConstructorSpec

from workbench.settings import Settings

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def value(text: str) -> Any:
    """The Python literal that `text` spells, or else the text itself."""
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _count(text: str) -> float:
    """A fraction is passed on, for the library to refuse by name."""
    return int(text) if text.isdigit() else int(number) if (number := float(text)).is_integer() else number


def _folder(text: str) -> Path:
    if not text:
        raise ValueError("the folder's name is empty. For the current directory, write a dot.")
    return Path(text)


def _word(metavar: str, read: Callable[[str], Any]) -> Any:
    return PrimitiveConstructorSpec(1, metavar, lambda words: read(words[0]), lambda _: True, lambda one: [str(one)])


COUNT, FOLDER = _word("INT", _count), _word("FOLDER", _folder)
Count = Annotated[int, COUNT]
Folder = Annotated[Path, FOLDER]
Pairs = Annotated[UseAppendAction[tuple[tuple[str, ...], ...]], arg(metavar="NAME=VALUE ...", help_behavior_hint="")]


def _flag(setting: dataclasses.Field) -> Any:
    """`Settings` alone judges the values."""
    described = arg(help=setting.metadata.get("help"), help_behavior_hint="")
    if setting.name in _DICTS:
        return typing.Required[Annotated[Pairs, described]]  # tyro cannot leave out a repeatable flag: it gives ()
    kinds: Any = typing.get_args(setting.type) or [setting.type]
    metavar = "|".join("None" if kind is type(None) else kind.__name__.upper() for kind in kinds)
    return Annotated[Any, _word(metavar, str if setting.type is str else value), described]


_DICTS = [name for name, default in vars(Settings()).items() if isinstance(default, dict)]
_FLAGS = {setting.name: _flag(setting) for setting in dataclasses.fields(Settings)}
# tyro leaves out the keys that have no flag, so `--lr-decay None` differs from saying nothing.
SettingFlags = typing.TypedDict("SettingFlags", _FLAGS, total=False)  # type: ignore[misc]  # noqa: UP013
SettingFlags.__doc__ = "Each replaces the preset's value, or the saved run's."


def given_settings(flags: Any) -> dict[str, Any]:
    return {name: pairs(v) if name in _DICTS else v for name, v in flags.items() if v or name not in _DICTS}


def pairs(repeats: Iterable[Iterable[str]]) -> dict[str, Any]:
    """`[["map_name=8x8"], ["is_slippery=false"]]` gives `{"map_name": "8x8", "is_slippery": False}`."""
    result = {}
    for word in (word for words in repeats for word in words):
        name, equals, text = word.partition("=")
        if not (name and equals):
            raise ValueError(f"Expected NAME=VALUE, as in max_episode_steps=200, but got {word!r}.")
        if text.lower() in ("no", "n", "off"):
            warnings.warn(f"{word} gives the text {text!r}, which counts as true. Write {name}=false.", stacklevel=1)
        result[name] = value(text)
    return result


def grid(repeats: Iterable[Iterable[str]]) -> dict[str, list[Any]]:
    """`[["size=1m,12m", "lr-decay=None,1e3"]]` gives `{"size": ["1m", "12m"], "lr_decay": [None, 1000.0]}`."""
    result = {}
    for word in (word for words in repeats for word in words):
        name, _, text = word.partition("=")
        name, text = name.strip().replace("-", "_"), text.strip().removeprefix("[").removesuffix("]")
        if not (name and text) or name in result or re.search(r"\d,0\d", text):
            raise ValueError(
                f"Expected each setting once, with commas only between values, as in lr=1e-3,3e-3, but got {word!r}."
            )
        listed = value(f"[{text}]")
        result[name] = listed if isinstance(listed, list) else [value(part.strip()) for part in text.split(",")]
    return result

"""Numbers and names as users give them."""

import contextlib
import difflib
import functools
import importlib
import inspect
import numbers
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any, ParamSpec, TypeVar

import gymnasium as gym
import pandas as pd
import psutil
import pydantic
import torch
from pydantic import BeforeValidator, Field
from pydantic_core import PydanticCustomError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _number(value: Any) -> Any:
    """NumPy's numbers pass, and so does 1e5 for a whole one. pydantic alone would also take True and "5"."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise PydanticCustomError("number_type", "Input should be a number")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


Whole = Annotated[int, BeforeValidator(_number)]
Real = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Index = Annotated[Whole, Field(ge=0)]
Count = Annotated[Whole, Field(ge=1)]
NonNegative = Annotated[Real, Field(ge=0)]
Positive = Annotated[Real, Field(gt=0)]
Share = Annotated[Real, Field(ge=0, le=1)]


@contextlib.contextmanager
def plain_errors(positional: Iterable[str] = (), title: str = "Settings") -> Iterator[None]:
    """Turn pydantic's report on `title` into one sentence. `positional` names the arguments that it only numbers."""
    try:
        yield
    except pydantic.ValidationError as report:
        if report.title != title:  # it comes from the user's own code
            raise
        error = report.errors()[0]
        if error["type"] == "value_error":
            raise error["ctx"]["error"] from None
        name, *keys = error["loc"]
        name = f"{[*positional, name][name] if isinstance(name, int) else name}" + "".join(f"[{k!r}]" for k in keys)
        if not error["msg"].startswith("Input should"):
            raise TypeError(f"{name}: {error['msg']}.") from None
        kind = TypeError if error["type"].endswith(("_type", "_of")) else ValueError
        raise kind(f"{name} must{error['msg'].removeprefix('Input should')}, not {error['input']!r}.") from None


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Check and convert the arguments by their annotations, such as `Count`."""
    validated = pydantic.validate_call(config={"arbitrary_types_allowed": True, "defer_build": True})(function)
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with plain_errors(names, function.__qualname__):
            return validated(*arguments, **keywords)

    return call


def check_names(
    what: str, names: Iterable[object], known: Collection[str], synonyms: Mapping[str, str] | None = None
) -> None:
    """Raise for the first of `names` that is not `known`, pointing to the nearest that is."""
    for name in names:
        if name not in known:
            meanings = {**{word.lower(): word for word in known}, **(synonyms or {})}
            typed = str(name).lower()
            nearest = difflib.get_close_matches(typed, meanings, n=1, cutoff=0.7)
            nearest += [word for word in meanings if len(typed) > 1 and typed in word]
            hint = f" Did you mean {meanings[nearest[0]]!r}?" if nearest else ""
            raise ValueError(f"Unknown {what} {name!r}.{hint} The choices are: {', '.join(known)}.")


def integer(name: str, value: Any, least: int) -> int:
    """For environments, which like Gymnasium take NumPy's and torch's integers but no float."""
    try:
        if operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")


def checked_seed(seed: Any) -> int | None:
    return None if seed is None else integer("seed", seed, 0)


def checked_action(space: gym.Space, action: Any) -> Any:
    """Refuse a discrete action outside `space`: environments index lists with it, where -1 means the last."""
    if not isinstance(space, gym.spaces.Discrete):
        return action
    first = int(space.start)
    index = integer("action", action, first)
    if index >= first + int(space.n):
        raise ValueError(f"action must be from {first} to {first + int(space.n) - 1}, got {action!r}.")
    return index


def extra(module: str, name: str) -> Any:
    """A module that comes with the package's extra of that `name`."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(f'This needs {module}. Run: pip install "dreamer-workbench[{name}]"') from None


def safe_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run gets an apostrophe in front."""
    return table.replace(r"^(\s*[=+@-])", r"'\1", regex=True).to_csv(index=False)


def check_memory(what: str, need: float, device: torch.device | None = None) -> None:
    """Refuse `what` if it needs more bytes than the `device` has, by default this machine's main memory."""
    on_gpu = device is not None and device.type == "cuda"
    total = torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().total
    if need > total:
        has = f"{'the GPU' if on_gpu else 'this machine'} has {total / 2**30:,.0f} GiB"
        raise MemoryError(f"{what} needs about {need / 2**30:,.0f} GiB, and {has}. Lower that.")

"""Key paths into nested spaces, and errors that name them."""

from collections.abc import Callable
from typing import Any

Path = tuple[str | int, ...]


def brackets(path: Path) -> str:
    """Write a path as it is typed in Python: `['arm'][1]`."""
    return "".join(f"[{key!r}]" for key in path)


class PathError(ValueError):
    """A problem with one part of a nested value or space. Its arguments are the path and the problem."""

    def __str__(self) -> str:
        path, problem = self.args
        return f"{brackets(path)}: {problem}" if path else problem


def located(path: Path, error: Exception) -> Exception:
    """Return `error` with `path` put in front of what it says."""
    if isinstance(error, NotImplementedError):
        return NotImplementedError(f"{brackets(path)}: {error}")
    inner, problem = error.args if isinstance(error, PathError) else ((), str(error))
    return PathError(path + inner, problem).with_traceback(error.__traceback__)


def at(path: Path, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` for the part at `path`, so that its errors name that part."""
    try:
        return function(*args)
    except (ValueError, NotImplementedError) as error:
        raise located(path, error) from None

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


def at(path: Path, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, and put `path` in front of any `ValueError` that it raises."""
    try:
        return function(*args)
    except PathError as error:
        raise PathError(path + error.args[0], error.args[1]) from error.__cause__
    except ValueError as error:
        raise PathError(path, str(error)) from error
    except NotImplementedError as error:
        error.add_note(f"inside {brackets(path)}")
        raise

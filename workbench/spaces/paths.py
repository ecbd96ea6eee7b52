"""Key paths into nested spaces, and errors that name them."""

from collections.abc import Callable
from typing import Any

Path = tuple[str | int, ...]


def brackets(path: Path) -> str:
    """Write a path as it is typed in Python: `['arm'][1]`."""
    return "".join(f"[{key!r}]" for key in path)


def located(path: Path, error: Exception) -> Exception:
    """Return an error like `error` that starts with `path`, followed by the path that it already names."""
    inner, problem = getattr(error, "path_and_problem", ((), str(error)))
    path += inner
    kind = NotImplementedError if isinstance(error, NotImplementedError) else ValueError
    result: Any = kind(f"{brackets(path)}: {problem}" if path else problem)
    result.path_and_problem = path, problem
    return result.with_traceback(error.__traceback__)


def at(path: Path, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` for the part at `path`, so that its errors name that part."""
    try:
        return function(*args)
    except (ValueError, NotImplementedError) as error:
        raise located(path, error) from None

"""One class out of several, for a run that takes settings from more than one design."""

import functools
from typing import Any


def mixed(*classes: type) -> Any:
    """A subclass of all, in which the earlier override the later. If one already is, that one."""
    needed = [one for one in classes if not any(other is not one and issubclass(other, one) for other in classes)]
    if len(needed) == 1:
        return needed[0]
    return _subclass(tuple(dict.fromkeys([*needed, classes[-1]])))


@functools.cache
def _subclass(bases: Any) -> type:
    return type(bases[0].__name__, bases, {"__module__": bases[0].__module__})

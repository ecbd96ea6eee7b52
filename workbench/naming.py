"""The refusal for a misspelt name."""

import difflib
from collections.abc import Collection, Iterable


def check_names(what: str, names: Iterable[object], known: Collection[str]) -> None:
    """Raise for the first of `names` that is not `known`, pointing to the nearest that is."""
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(f"Unknown {what} {name!r}.{hint} The choices are: {', '.join(known)}.")

"""The refusal for a misspelt name."""

import difflib
from collections.abc import Collection, Iterable, Mapping


def check_names(
    what: str, names: Iterable[object], known: Collection[str], synonyms: Mapping[str, str] | None = None
) -> None:
    """Raise for the first of `names` that is not `known`, pointing to the nearest that is."""
    for name in names:
        if name not in known:
            meanings = {**{word.lower(): word for word in known}, **(synonyms or {})}
            nearest = difflib.get_close_matches(str(name).lower(), meanings, n=1, cutoff=0.4)
            hint = f" Did you mean {meanings[nearest[0]]!r}?" if nearest else ""
            raise ValueError(f"Unknown {what} {name!r}.{hint} The choices are: {', '.join(known)}.")

"""Finding held-out steps again in further episodes, as in a log that has grown, or was cut elsewhere."""

from collections.abc import Mapping, Sequence

import numpy as np

WINDOW = 32  # steps in a row that agree in every value, from which two episodes count as one recording


class Overlaps:
    """Both the `held_out` episodes and those to search are given as fields of replay, time first."""

    def __init__(self, held_out: Sequence[Mapping[str, np.ndarray]]) -> None:
        self.windows: dict[int, set[int]] = {}  # by length
        self.is_tail = len(held_out) == 1
        for moves in map(_transitions, held_out):
            length = min(WINDOW, len(moves))
            self.windows.setdefault(length, set()).update(_windows(moves, length).tolist())

    def pieces_outside(self, steps: Mapping[str, np.ndarray]) -> list[tuple[int, int]]:
        """The first and the last observation of each stretch that is not held out."""
        free, moves = np.ones(len(steps["reward"]), bool), _transitions(steps) if self.windows else np.zeros(0)
        for length, known in self.windows.items():
            # Short games agree with the middle of others by chance. The end of a single log may lie anywhere.
            windows = _windows(moves if length == WINDOW or self.is_tail else moves[:length], length)
            found = np.flatnonzero([window in known for window in windows.tolist()])
            for run in np.split(found, np.flatnonzero(np.diff(found) > 1) + 1) if len(found) else ():
                matched = moves[run[0] : run[-1] + length]
                if len(matched) == len(moves) or (matched != matched[0]).any():  # a system at rest repeats itself
                    free[run[0] : run[-1] + length + 1] = False
        edges = np.flatnonzero(np.diff(free, prepend=False, append=False)).reshape(-1, 2)
        return [(first, end - 1) for first, end in edges.tolist() if end - first > 1]


def _transitions(steps: Mapping[str, np.ndarray]) -> np.ndarray:
    """A hash of each step's observation, with the action and the observation that follow it."""
    seen, acted = (
        [hash(b"".join(x.tobytes() for x in row)) for row in zip(*(steps[name] for name in names), strict=True)]
        for names in ([name for name in steps if name.startswith("obs/")], ["action"])
    )
    return np.array([hash(move) for move in zip(seen, acted[1:], seen[1:], strict=False)]).astype(np.uint64)


def _windows(moves: np.ndarray, length: int) -> np.ndarray:
    """A hash of each `length` of them in a row."""
    hashes = np.zeros(max(len(moves) - length + 1, 0), np.uint64)
    for offset in range(length):
        hashes = hashes * np.uint64(1_000_003) + moves[offset : offset + len(hashes)]
    return hashes

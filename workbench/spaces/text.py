"""`Text`: each character's place in the character set, padded with the size of that set."""

import reprlib
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Text

from .arrays import Array, cast, map_points, map_rows, require, to_numpy
from .boxes import nearest_within
from .dispatch import flatdim, flatten, flatten_space, unflatten

INT32 = np.dtype(np.int32)


@flatdim.register
def _flatdim(space: Text) -> int:
    return space.max_length


@flatten_space.register
def _flatten_space(space: Text) -> Box:
    return Box(0, len(space.character_list), (space.max_length,), INT32)


@flatten.register
def _flatten(space: Text, x: Any) -> Array:
    def encode(text: Any) -> np.ndarray:
        if not isinstance(text, str) or not space.min_length <= len(text) <= space.max_length:
            raise ValueError(
                f"expected a string of {space.min_length} to {space.max_length} characters, got {reprlib.repr(text)}"
            )
        if unknown := set(text) - space.character_set:
            raise ValueError(f"expected characters from the space's charset, got {sorted(unknown)}")
        codes = np.full(space.max_length, len(space.character_list), INT32)
        codes[: len(text)] = [space.character_index(character) for character in text]
        return codes

    return map_points(encode, np.array(x, dtype=object), space.max_length, INT32)


@unflatten.register
def _unflatten(space: Text, flat: Any, nearest: bool = False) -> Any:
    padding = len(space.character_list)
    high = np.full(space.max_length, padding, INT32)
    high[: space.min_length] -= 1

    def decode(row: Array) -> str:
        codes = to_numpy(nearest_within(row, np.zeros_like(high), high) if nearest else cast(row, INT32))
        require((codes >= 0) & (codes <= padding), codes, f"character codes from 0 to {padding}")
        require(codes <= high, codes, f"at least {space.min_length} characters before the padding")
        if not nearest:
            require((codes == padding) | (np.cumsum(codes == padding) == 0), codes, "only padding after the text")
        return "".join(space.character_list[code] for code in codes if code != padding)

    return map_rows(decode, flat, space.max_length)

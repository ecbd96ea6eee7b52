"""How the tile model keeps frames in replay, and which of them it draws."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from workbench.models.observations import Packed
from workbench.models.tiles.dictionary import Dictionary
from workbench.models.tiles.scene import Scene

CANDIDATES = 16  # for each step that is drawn by priority
UNSEEN, LEAST, MOST = 1.5, 0.05, 8.0  # the priority of a new frame, and the bounds of the others', in nats


class Codec:
    """Replay holds each frame as its tiles. The dictionary and the rewards' classes learn from what enters."""

    def __init__(self, dictionary: Dictionary, scene: Scene) -> None:
        self.dictionary, self.scene = dictionary, scene
        self.fields = {f"obs/{dictionary.name}": ((dictionary.width,), np.int16)}

    def encode(self, step: Mapping[str, Any], before: Mapping[str, Any]) -> Mapping[str, Any]:
        """`before` has the `fields` of the stream's last step."""
        (field,) = self.fields
        if step[field].ndim == 1:
            return step
        frame, tiles = (torch.as_tensor(x[field]) for x in (step, before))
        self.scene.count(float(step["reward"]))
        return {**step, field: self.dictionary.learn(frame.byte(), tiles.long()).numpy()}

    def decode(self, packed: Packed) -> Packed:
        return Packed({name: self.dictionary.draw(tiles) for name, tiles in packed.items()})


def stressed_rows(size: int) -> int:
    return size // 2


def prioritised(replay: Any, size: int, length: int) -> Any:
    """Steps, each as the last of a sequence. The `stressed_rows` are drawn by their last loss, the others uniformly.

    In place of what came before its episode, a sequence repeats the first step. The batch's `start` has the states
    that are stored with the drawn steps, and its `weight` undoes the priority.
    """
    streams, steps = replay.uniform(CANDIDATES * size, 1, replay.oldest + (replay.added - replay.oldest > 1))
    surprise = replay.arrays["state/surprise"][streams, steps % replay.capacity]
    odds = np.where(surprise > 0, surprise.clip(LEAST, MOST), UNSEEN).astype(float)
    chosen = replay.random.choice(len(odds), size, p=odds / odds.sum())
    stressed = stressed_rows(size)
    chosen[stressed:] = np.arange(size - stressed)
    streams, steps = streams[chosen, None], steps[chosen, None] + np.arange(1 - length, 1)
    steps = np.maximum(steps, replay.oldest[streams])
    first = np.where(replay.arrays["is_first"][streams, steps % replay.capacity], steps, 0).max(1, keepdims=True)
    positions = np.maximum(steps, first) % replay.capacity
    drawn = replay.draw((streams, positions), start=(streams[:, 0], positions[:, -1]))
    weight = replay.send(
        np.where(np.arange(size) < stressed, odds.mean() / odds[chosen], 1)[:, None].astype(np.float32)
    )
    return drawn._replace(batch=drawn.batch._replace(weight=weight), slots=(streams, positions[:, -1:]))

"""Drawing more of the sequences that hold an ending or a change of reward, which small batches would seldom meet."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.checks import Share
from workbench.models.base import Losses, Model
from workbench.models.dreamer import DreamerV3
from workbench.models.sequences import Batch
from workbench.settings import Settings, setting

NO_CHANCES = ("obs", "recall", "mask", "policy", "value", "extra", "extra_reward")  # the losses that are not reweighted
Ratio = Callable[[np.ndarray, np.ndarray], np.ndarray]


class OversamplingSettings(Settings):
    ending_share: Share = setting(0.0, "The share of a batch's sequences that hold a recent terminal step.")
    event_share: Share = setting(0.0, "The share that hold a recent change of reward or an ending.")
    reweight: bool = setting(True, "Weights those two kinds of sequence down, so that chances stay true.")

    def unused(self) -> dict[str, str]:
        return super().unused() | ({} if self.ending_share or self.event_share else {"reweight": "an event_share"})


class Oversampling(Model):
    settings_class = OversamplingSettings
    settings: OversamplingSettings

    def sample(self, replay: Any) -> Any:
        s, size, length = self.settings, self.settings.batch_size, self.settings.batch_length
        streams, starts = replay.uniform(size, length)
        endings = size - round(size * s.ending_share)
        events = max(0, endings - round(size * s.event_share))
        oversampled = [
            (rows.stop - rows.start, _move_to_events(replay, streams[rows], starts[rows], length, rewards))
            for rows, rewards in ((slice(endings, size), False), (slice(events, endings), True))
            if rows.start < rows.stop
        ]
        drawn = replay.sequences(streams, starts, length)
        if not (oversampled and s.reweight):
            return drawn
        likelier = 1 + sum(count / size * (ratio(streams, starts) - 1) for count, ratio in oversampled)
        weight = replay.send(np.reciprocal(likelier, dtype=np.float32)[:, None])
        return drawn._replace(batch=drawn.batch._replace(weight=weight))

    def losses(self, batch: Batch) -> Losses:
        """A whole model of the user's applies `batch.weight` itself."""
        losses = super().losses(batch)
        if batch.weight is None or not isinstance(self, DreamerV3):
            return losses
        chances = [name for name in losses.terms if name.partition("/")[0] not in NO_CHANCES]
        return losses._replace(terms=losses.terms | {name: batch.weight * losses.terms[name] for name in chances})


def _move_to_events(replay: Any, streams: np.ndarray, starts: np.ndarray, length: int, rewards: bool) -> Ratio:
    """Move these sequences to where each holds a recent terminal step, or with `rewards` a change of reward too.

    Gives a function of sequences: how many times likelier each is to be drawn so than uniformly.
    """
    added, arrays = replay.added, replay.arrays
    first = np.maximum(replay.lowest + length - 1, replay.recent).clip(max=added)
    recent = replay.slots(first, added)
    wanted = arrays["is_terminal"][recent]
    if rewards:
        reward, began = arrays["reward"][recent], arrays["is_first"][recent]
        wanted = wanted | (reward != 0) & (reward != np.roll(reward, 1)) & ~np.roll(began, 1)
    if len(events := np.flatnonzero(wanted)):
        chosen = replay.random.choice(events, len(streams))
        streams[:] = recent[0][chosen]
        steps = first[streams] + (recent[1][chosen] - first[streams]) % replay.capacity
        starts[:] = np.minimum(steps - replay.random.integers(length, size=len(streams)), added[streams] - length)
    counts, before = added - first, np.concatenate([[0], wanted.cumsum()])
    sequences = np.maximum(added - length + 1 - replay.lowest, 0).sum()

    def ratio(streams: np.ndarray, starts: np.ndarray) -> np.ndarray:
        offsets = (counts.cumsum() - counts)[streams]
        begin, end = (offsets + (at - first[streams]).clip(min=0) for at in (starts, starts + length))
        held = before[end] - before[begin]
        return held * sequences / (len(events) * length) if len(events) else np.ones(len(starts))

    return ratio

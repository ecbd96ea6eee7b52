"""Sequences that stop observing at a random step, which train the dream directly."""

from typing import Any

import numpy as np
from torch import Tensor

from workbench.checks import NonNegative, Share
from workbench.models.base import Losses, Model
from workbench.models.sequences import Batch, State, Terms, stacked, where
from workbench.settings import Settings, setting


class BlindSettings(Settings):
    blind_share: Share = setting(0.0, "The share of sequences that stop observing at a random step, and dream on.")
    blind_weight: NonNegative = setting(1.0, "The weight of such a dreamt step's reconstruction.")

    def unused(self) -> dict[str, str]:
        return super().unused() | ({} if self.blind_share else {"blind_weight": "a blind_share"})


class Blind(Model):
    """A batch's extra "blind", (B, T), marks the steps whose observation the model does not get."""

    settings_class = BlindSettings
    settings: BlindSettings

    def sample(self, replay: Any) -> Any:
        drawn, s = super().sample(replay), self.settings
        if not s.blind_share:
            return drawn
        chosen = replay.random.random(s.batch_size) < s.blind_share
        first_blind = np.where(chosen, replay.random.integers(1, s.batch_length, s.batch_size), s.batch_length)
        blind = np.arange(s.batch_length) >= first_blind[:, None]
        blind &= (replay.arrays["is_first"][drawn.slots] & blind).cumsum(1) == 0  # nobody can foresee a new episode
        batch = drawn.batch._replace(extra=drawn.batch.extra | {"blind": replay.send(blind)})
        return drawn._replace(batch=batch, worth_storing=~blind)

    def _observe_batch(self, batch: Batch, tokens: Tensor) -> tuple[State, Terms]:
        if "blind" not in batch.extra:
            return super()._observe_batch(batch, tokens)
        state, states, losses = batch.start, [], []
        for action, seen, is_first, blind in zip(
            *(x.unbind(1) for x in (batch.action, tokens, batch.is_first, batch.extra["blind"])), strict=True
        ):
            state, loss = self.observe_or_imagine(*self.reset(state, action, is_first), seen, blind)
            states.append(state)
            losses.append(loss)
        return stacked(states), stacked(losses)

    def observe_or_imagine(self, state: State, action: Tensor, tokens: Tensor, blind: Tensor) -> tuple[State, Terms]:
        """Like `observe`, but the rows that are `blind` imagine this step."""
        seen, losses = self.observe(dict(state), action, tokens)
        return where(blind, self.imagine(state, action), seen), {name: x * ~blind for name, x in losses.items()}

    def losses(self, batch: Batch) -> Losses:
        losses = super().losses(batch)
        if "blind" not in batch.extra:
            return losses
        drawn = {name: x for name, x in losses.terms.items() if name.startswith("obs/")}
        weighted = {name: x.where(~batch.extra["blind"], self.settings.blind_weight * x) for name, x in drawn.items()}
        return losses._replace(terms=losses.terms | weighted)

"""With `gain`, each key is measured from its mean, in units of its deviation, and predicting that mean costs `gain`.

In the paper's units, a ball of four pixels or a pole's angle costs less than the latent bits that would describe it,
and a short run learns only the background. `quick` and the grid both build on this.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.checks import Positive
from workbench.models.base import Model
from workbench.models.nn.scaling import Scale
from workbench.models.observations import ImageKey, VectorKey
from workbench.models.sequences import Batch
from workbench.settings import Settings, setting

SAMPLE_STEPS = 1000
MISFIT = 20  # how many times too wide a deviation that came with loaded weights may be
GROWTH = 1.5  # of an element's spread, below which it keeps its scale
# A new scale upsets the networks, so it takes a batch this far out in their units, which for a vector is 20 deviations.
LIMIT = 3.0
SHARED_LIMIT, SHARED_EVERY = 1.5, 20  # where keys compete, a closer look every so many updates


class StandardisingSettings(Settings):
    gain: Positive | None = setting(
        None, "Standardises observations, and weights their loss against the KL.", fixed=True
    )
    rescale: bool = setting(False, "With gain, standardise a key again when its values outgrow their scale.")

    def unused(self) -> dict[str, str]:
        return super().unused() | ({} if self.gain else {"rescale": "a gain"})


class Standardised(Scale):
    """`weight` multiplies its loss."""

    def __init__(self, key: ImageKey | VectorKey, gain: float) -> None:
        super().__init__(key)
        self.sigmoid, self.weight = False, 1.0 if self.classes else gain / math.prod(key.shape)
        if key.dtype == np.float64:
            self.mean = self.mean.double()

    def loss(self, output: Tensor, value: Tensor) -> Tensor:
        return self.weight * super().loss(output, value)

    @property
    def calibrated(self) -> bool:
        mean, deviation = (127.5, 255) if self.is_image else (0, 1)
        return bool(self.mean.ne(mean).any() or self.deviation.ne(deviation).any())

    def calibrate(self, values: Tensor, growth: float | None = None) -> None:
        """Take the mean and deviation of (steps, ...) values. An image has one deviation for all its pixels.

        With a `growth`, only those elements change that have begun to move, or lie that many times as far out.
        Without, a scale that came with loaded weights stays, unless it is far too wide for these values.
        """
        values = values.to(self.mean.device)
        if self.is_image:
            variance, mean = torch.var_mean(values.float(), 0, correction=0)
            deviation = variance.mean().sqrt().clamp(min=1)
            reach = (variance + (mean - self.mean).square()).mean().sqrt()
        else:
            variance, mean = robust_moments(values.double())
            deviation = variance.sqrt().where(variance.sqrt() > self._rounding(mean) + 1e-37, 1)  # 1 marks a still one
            reach = (variance + (mean - self.mean).square()).sqrt()
        if growth is None:
            chosen = new = (MISFIT * deviation < self.deviation) & (deviation != 1) | (not self.calibrated)
        else:
            new = self._started_varying(values)
            chosen = new | (reach > growth * self.deviation)
        deviation = deviation.float().where(new, deviation.float().maximum(self.deviation))
        self.mean.copy_(mean.where(chosen, self.mean))
        self.deviation.copy_(deviation.where(chosen, self.deviation))

    def outgrown(self, values: Tensor, limit: float) -> Tensor:
        """Whether an element of (steps, ...) values has begun to move, or is typically over `limit` once scaled."""
        scaled = self(values) if self.is_image or self.symlog else self(values).abs().log1p()
        size = scaled.norm() / scaled.numel() ** 0.5 if self.is_image else scaled.square().mean(0).sqrt()
        return ((size > limit) | self._started_varying(values)).any()

    def _rounding(self, mean: Tensor) -> Tensor:
        """An element that varies by no more than this has not moved."""
        return 2 * torch.finfo(self.mean.dtype).eps * mean.abs()

    def _started_varying(self, values: Tensor) -> Tensor:
        if self.is_image:
            return torch.zeros_like(self.deviation, dtype=torch.bool)
        return (self.deviation == 1) & ((values - self.mean).abs().amax(0) > 4 * self._rounding(self.mean))


class Standardising(Model):
    settings_class = StandardisingSettings
    settings: StandardisingSettings

    def _make_scale(self, key: ImageKey | VectorKey) -> Scale:
        return Standardised(key, self.settings.gain) if self.settings.gain else super()._make_scale(key)

    @torch.no_grad()
    def calibrate(self, replay: Any, batch: Batch, updates: int) -> None:
        """At the first update, and when the data has outgrown a scale. A resumed run does the same."""
        super().calibrate(replay, batch, updates)
        if not updates and (scales := self._standardised()):
            sample = replay.spread(SAMPLE_STEPS)
            for scale in scales:
                scale.calibrate(sample[scale.name])
        learning = [weight.requires_grad for weight in self.encoder.parameters()]
        if not self.settings.rescale or (learning and not any(learning)):
            return  # a frozen encoder could not follow
        inputs = [x for x in self.encoder.modules() if isinstance(x, Standardised)]
        limit = SHARED_LIMIT if len(inputs) > 1 and updates % SHARED_EVERY == 0 else LIMIT
        steps = {name: values.flatten(0, 1) for name, values in batch.observation.items()}
        if names := [x.name for x in inputs if not x.classes and x.outgrown(steps[x.name], limit)]:
            sample = replay.spread(SAMPLE_STEPS)
            for scale in self._standardised():
                if scale.name in names:
                    scale.calibrate(torch.cat([sample[scale.name], steps[scale.name]]), GROWTH)

    def _standardised(self) -> list[Standardised]:
        return [x for x in self.modules() if isinstance(x, Standardised) and not x.classes]


def robust_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """The variance and mean of each column. If outliers dominate the variance, the top and bottom 1% are ignored."""
    ordered, tail = values.sort(0).values, len(values) // 100
    plain, tame = (torch.var_mean(x, 0, correction=0) for x in (values, ordered[tail : len(values) - tail]))
    glitched = (plain[0] > 100 * tame[0]) & (tame[0] > 0)
    return tame[0].where(glitched, plain[0]), tame[1].where(glitched, plain[1])

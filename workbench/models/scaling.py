"""The units in which the networks see observations and predict them.

The paper's units are symlog for vectors and x / 255 for images. There, a ball of four pixels or a pole's angle
costs less than the latent bits that would describe it, and a short run learns only the background. With a `gain`,
a key is measured from its mean, in units of its deviation, and predicting that mean costs `gain`.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.distributions import symexp, symlog
from workbench.models.observations import ImageKey, Observations, Packed, VectorKey

DISCRETE_WEIGHT = 2.0  # of a cross-entropy, with `balance`
MISFIT = 20  # how many times too wide a deviation that came with loaded weights may be


class Scale(nn.Module):
    """One key's packed values to the networks' units (`forward`) and back (`inverse`), and the loss in those units."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, key: ImageKey | VectorKey, gain: float | None, balance: bool = False) -> None:
        super().__init__()
        self.name, self.is_image, self.centred = key.name, key.kind == "image", gain is not None
        self.classes = key.classes if isinstance(key, VectorKey) else []
        self.rank = len(key.shape)
        self.loss_scale = DISCRETE_WEIGHT if gain and balance else 1.0
        if gain and not self.classes:
            self.loss_scale = gain / math.prod(key.shape) ** (0.5 if balance else 1)
        exact = self.centred and key.dtype == np.float64
        dtype = torch.float64 if exact else torch.float32
        self.register_buffer("mean", torch.full(key.shape, 127.5 if self.is_image else 0.0, dtype=dtype))
        self.register_buffer("deviation", torch.tensor(255.0) if self.is_image else torch.ones(key.shape))

    @property
    def calibrated(self) -> bool:
        mean, deviation = (127.5, 255) if self.is_image else (0, 1)
        return bool(self.mean.ne(mean).any() or self.deviation.ne(deviation).any())

    @property
    def rounding(self) -> Tensor:
        """An element that varies by no more than this has not moved."""
        return 2 * torch.finfo(self.mean.dtype).eps * self.mean.abs()

    def calibrate(self, values: Tensor, growth: float | None = None) -> None:
        """Take the mean and deviation of (steps, ...) values. An image has one deviation for all its pixels.

        With a `growth`, only those elements change that have begun to move, or lie that many times as far out.
        Without, a scale that came with loaded weights stays, unless it is far too wide for these values.
        """
        if not self.centred or self.classes:
            return
        values = values.to(self.mean.device)
        if self.is_image:
            variance, mean = torch.var_mean(values.float(), 0, correction=0)
            deviation = variance.mean().sqrt().clamp(min=1)
            reach = (variance + (mean - self.mean).square()).mean().sqrt()
        else:
            variance, mean = _robust_moments(values.double())
            moves = variance.sqrt() > 2 * torch.finfo(self.mean.dtype).eps * mean.abs() + 1e-37
            deviation = variance.sqrt().where(moves, 1)  # 1 marks a still one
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
        scaled = self(values)
        size = scaled.norm() / scaled.numel() ** 0.5 if self.is_image else scaled.square().mean(0).sqrt()
        return ((size > limit) | self._started_varying(values)).any()

    def _started_varying(self, values: Tensor) -> Tensor:
        if self.is_image:
            return torch.zeros_like(self.deviation, dtype=torch.bool)
        return (self.deviation == 1) & ((values - self.mean).abs().amax(0) > 4 * self.rounding)

    def forward(self, value: Tensor) -> Tensor:
        value = value.to(self.mean.device)
        if self.classes:
            return value
        scaled = value.to(self.mean.dtype, copy=True).sub_(self.mean).float().div_(self.deviation)
        return scaled if self.is_image else symlog(scaled.clamp_(-1e30, 1e30))  # a tiny deviation can overflow it

    def inverse(self, output: Tensor) -> Tensor:
        if self.classes:
            return output
        return self.mean + self.deviation * (self._squash(output) if self.is_image else symexp(output))

    def loss(self, output: Tensor, value: Tensor) -> Tensor:
        """Cross-entropy for a discrete key, else the squared error, summed over the key's own axes."""
        if self.classes:
            log_probs = torch.cat([logits.log_softmax(-1) for logits in output.split(self.classes, -1)], -1)
            return -self.loss_scale * (value * log_probs).sum(-1)
        predicted, real = self._squash(output).flatten(-self.rank), self(value).flatten(-self.rank)
        squared_error = F.mse_loss(predicted, real, reduction="none").sum(-1)
        return self.loss_scale * squared_error  # equation 8, which the authors' code does not halve

    def _squash(self, output: Tensor) -> Tensor:
        """The paper's images come through a sigmoid; here both they and their targets are shifted by -0.5."""
        return output.sigmoid() - 0.5 if self.is_image and not self.centred else output


class FlatEncoder(nn.Module):
    """The tokens of a model that brings no encoder: every key, scaled and flattened, side by side."""

    def __init__(self, observations: Observations, gain: float | None) -> None:
        super().__init__()
        self.scales: Any = nn.ModuleList(Scale(key, gain) for key in observations.keys)
        self.width = sum(map(math.prod, observations.shapes.values()))

    def forward(self, packed: Packed) -> Tensor:
        return torch.cat([scale(packed[scale.name]).flatten(-scale.rank) for scale in self.scales], -1)


def _robust_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """The variance and mean of each column. If outliers dominate the variance, the top and bottom 1% are ignored."""
    ordered, tail = values.sort(0).values, len(values) // 100
    plain, tame = (torch.var_mean(x, 0, correction=0) for x in (values, ordered[tail : len(values) - tail]))
    glitched = (plain[0] > 100 * tame[0]) & (tame[0] > 0)
    return tame[0].where(glitched, plain[0]), tame[1].where(glitched, plain[1])

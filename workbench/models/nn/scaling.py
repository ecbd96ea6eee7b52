"""The units in which the networks see observations and predict them: symlog for vectors, and x / 255 for images."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.nn.distributions import symexp, symlog
from workbench.models.observations import ImageKey, Packed, VectorKey


class Scale(nn.Module):
    """One key's packed values to the networks' units (`forward`) and back (`inverse`), and the loss in those units."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, key: ImageKey | VectorKey) -> None:
        super().__init__()
        self.name, self.is_image, self.rank = key.name, key.kind == "image", len(key.shape)
        self.classes = key.classes if isinstance(key, VectorKey) else []
        self.symlog, self.sigmoid = not self.is_image, self.is_image  # which a vector and a drawn image go through
        self.register_buffer("mean", torch.full(key.shape, 127.5 if self.is_image else 0.0))
        self.register_buffer("deviation", torch.tensor(255.0) if self.is_image else torch.ones(key.shape))

    def forward(self, value: Tensor) -> Tensor:
        if self.classes:
            return value.to(self.mean.device)
        scaled = self.standardised(value)
        return symlog(scaled.clamp_(-1e30, 1e30)) if self.symlog else scaled  # a tiny deviation can overflow it

    def standardised(self, value: Tensor) -> Tensor:
        return value.to(self.mean.device, self.mean.dtype, copy=True).sub_(self.mean).float().div_(self.deviation)

    def inverse(self, output: Tensor) -> Tensor:
        if self.classes:
            return output
        return self.mean + self.deviation * (symexp(output) if self.symlog else self._squash(output))

    def loss(self, output: Tensor, value: Tensor) -> Tensor:
        """Cross-entropy for a discrete key, else the squared error, summed over the key's own axes."""
        if self.classes:
            log_probs = torch.cat([logits.log_softmax(-1) for logits in output.split(self.classes, -1)], -1)
            return -(value * log_probs).sum(-1)
        predicted, real = self._squash(output).flatten(-self.rank), self(value).flatten(-self.rank)
        return F.mse_loss(predicted, real, reduction="none").sum(-1)  # equation 8, which the authors do not halve

    def _squash(self, output: Tensor) -> Tensor:
        """Here both the sigmoid and its targets are shifted by -0.5."""
        return output.sigmoid() - 0.5 if self.sigmoid else output


class FlatEncoder(nn.Module):
    """The tokens of a model that brings no encoder: every key, scaled and flattened, side by side."""

    def __init__(self, scales: Sequence[Scale]) -> None:
        super().__init__()
        self.scales: Any = nn.ModuleList(scales)
        self.width = sum(math.prod(scale.mean.shape) for scale in scales)

    def forward(self, packed: Packed) -> Tensor:
        return torch.cat([scale(packed[scale.name]).flatten(-scale.rank) for scale in self.scales], -1)

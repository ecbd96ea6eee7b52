"""DreamerV3's optimiser: adaptive gradient clipping, then LaProp, with a linear warm-up."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

CLIP, SMALLEST_NORM = 0.3, 1e-3
BETA_MEAN, BETA_SQUARE, EPSILON = 0.9, 0.999, 1e-20
MOST_DECAY = 8


class Optimizer(nn.Module):
    """Its state is three buffers: the step count, and two running moments over all parameters laid end to end."""

    count: Tensor
    mean: Tensor
    square: Tensor

    def __init__(self, parameters: Sequence[Tensor], lr: float, warmup: int, decay: int | None = None) -> None:
        """The rate has halved after `decay` steps."""
        super().__init__()
        self.weights, self.lr, self.warmup, self.decay = list(parameters), lr, warmup, decay
        self.sizes = [weight.numel() for weight in self.weights]
        zeros = self.weights[0].new_zeros
        self.register_buffer("count", zeros((), dtype=torch.int64))
        self.register_buffer("mean", zeros(sum(self.sizes)))
        self.register_buffer("square", zeros(sum(self.sizes)))
        # Scratch space, kept because fresh memory of this size costs more than the arithmetic done in it.
        self._flat, self._root = torch.empty_like(self.mean), torch.empty_like(self.mean)
        self._views = [part.view_as(w) for part, w in zip(self._flat.split(self.sizes), self.weights, strict=True)]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], norms: Tensor, good: Tensor, shares: Sequence[float] = ()) -> None:
        """`norms` holds each gradient's norm, which the caller has already; `shares`, each one's part of the rate.

        Unless `good`, the gradients count as zero and the moments do not decay, so that nothing changes.
        """
        limits = CLIP * norms_of(self.weights).clamp(min=SMALLEST_NORM)
        for gradient, shrink, view in zip(gradients, good * (limits / norms).clamp(max=1), self._views, strict=True):
            torch.mul(gradient, shrink, out=view)
        flat, root = self._flat.nan_to_num_(), self._root

        rate = self.lr * good
        if self.warmup:
            rate = rate * (self.count / self.warmup).clamp(max=1)
        if self.decay:
            rate = rate / (1 + self.count / self.decay).clamp(max=MOST_DECAY)
        self.square.mul_(torch.where(good, BETA_SQUARE, 1)).addcmul_(flat, flat, value=1 - BETA_SQUARE)
        torch.rsqrt(self.square, out=root)  # far quicker than sqrt on some CPUs
        torch.div(self._correction(BETA_SQUARE).rsqrt(), root, out=root).add_(EPSILON)
        self.mean.mul_(torch.where(good, BETA_MEAN, 1)).addcdiv_(flat, root, value=1 - BETA_MEAN)
        torch.mul(self.mean, rate / self._correction(BETA_MEAN), out=flat)
        self.count += good
        for view, share in zip(self._views, shares, strict=False):
            if share != 1:
                view.mul_(share)
        torch._foreach_sub_(self.weights, self._views)

    def _correction(self, beta: float) -> Tensor:
        return (1 - beta ** (self.count.double() + 1)).float()


def norms_of(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors)))

"""DreamerV3's optimiser: adaptive gradient clipping (Brock et al., 2021), then LaProp (Ziyin et al., 2020).

In place of LaProp, a matrix can get Muon (Jordan et al., 2024), which the paper does not use.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from workbench.models.base import Rate
from workbench.models.nested import prefixed, under
from workbench.models.nn.layers import as_matrices
from workbench.settings import Settings

CLIP, SMALLEST_NORM = 0.3, 1e-3
BETA_MEAN, BETA_SQUARE, EPSILON = 0.9, 0.999, 1e-20
MOST_DECAY = 8

Named = Mapping[str, Tensor]


class Optimizer:
    """It keeps two running moments for each weight, by name. A weight that it has not met starts them at zero."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings, self.count = settings, torch.zeros((), dtype=torch.int64, device=device)
        self.means: dict[str, Tensor] = {}
        self.squares: dict[str, Tensor] = {}

    def lr(self) -> Tensor:
        """The learning rate rises linearly over `warmup` updates, and has halved after `lr_decay`."""
        settings, count = self.settings, self.count
        rate = settings.lr * ((count / settings.warmup).clamp(max=1) if settings.warmup else torch.ones_like(count))
        if settings.lr_decay:
            rate = rate / (1 + count / settings.lr_decay).clamp(max=MOST_DECAY)
        return rate

    @torch.no_grad()
    def step(self, weights: Named, gradients: Named, rates: Mapping[str, Rate], good: Tensor) -> None:
        """Unless `good`, which stays on the device, nothing changes."""
        settings, lr = self.settings, good * self.lr()
        muon = settings.muon_lr / settings.lr if settings.muon_lr and settings.lr else 0
        shrinks = (CLIP * norms(weights.values()).clamp(min=SMALLEST_NORM) / norms(gradients.values())).clamp(max=1)
        to_square, to_mean = good * (1 - BETA_SQUARE), good * (1 - BETA_MEAN)
        square_bias, mean_bias = ((1 - beta ** (self.count.double() + 1)).float() for beta in (BETA_SQUARE, BETA_MEAN))
        stride, epsilon = lr / mean_bias, torch.full_like(lr, EPSILON)
        by_shape: dict[torch.Size, dict[str, Tensor]] = {}  # Muon takes the matrices of one shape together
        for (name, weight), shrink in zip(weights.items(), shrinks, strict=True):
            if name not in self.means or self.means[name].shape != weight.shape:
                self.means[name], self.squares[name] = torch.zeros_like(weight), torch.zeros_like(weight)
            gradient, rate = (gradients[name] * shrink).nan_to_num_(), rates[name]
            if muon and rate.muon_share:
                nesterov = as_matrices(gradient.lerp_(self.means[name].lerp_(gradient, to_mean), BETA_MEAN))
                by_shape.setdefault(nesterov.shape, {})[name] = nesterov
                continue
            square = self.squares[name].lerp_(gradient * gradient, to_square)
            mean = self.means[name].lerp_(gradient.div_((square / square_bias).sqrt_().add_(epsilon)), to_mean)
            weight.addcmul_(mean, stride, value=-rate.share)
        for group in by_shape.values():
            for name, step in zip(group, orthogonal(torch.cat(list(group.values()))).chunk(len(group)), strict=True):
                weight, rate = weights[name], rates[name]
                step = step.reshape(weight.shape).add_(weight, alpha=rate.decay)
                weight.addcmul_(step, lr, value=-muon * rate.muon_share * rate.share)
        self.count += good

    def state_dict(self) -> dict[str, Tensor]:
        return {"count": self.count} | prefixed("mean", self.means) | prefixed("square", self.squares)

    def load_state_dict(self, state: Named) -> None:
        """An empty state, such as a compact copy has, starts a new warm-up."""
        self.count.fill_(state.get("count", 0))
        self.means, self.squares = (
            {name: value.to(self.count.device, copy=True) for name, value in under(moment, state).items()}
            for moment in ("mean", "square")
        )


def norms(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors)))


def orthogonal(step: Tensor) -> Tensor:
    """`step` with its singular values near 1, by Muon's five Newton–Schulz iterations."""
    x = as_matrices(step)
    tall = x.shape[1] / x.shape[2]
    x = (x.mT if tall > 1 else x) / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT * tall**0.5 if tall > 1 else x).reshape(step.shape)

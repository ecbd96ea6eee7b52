"""DreamerV3's optimiser: adaptive gradient clipping (Brock et al., 2021), then LaProp (Ziyin et al., 2020).

In place of LaProp, a matrix can get Muon (Jordan et al., 2024), which the paper does not use.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

CLIP, SMALLEST_NORM = 0.3, 1e-3
BETA_MEAN, BETA_SQUARE, EPSILON = 0.9, 0.999, 1e-20
PATCH_PACE = 5.0

Named = Mapping[str, Tensor]


class Optimizer:
    """It keeps two running moments for each weight, by name. A weight that it has not met starts them at zero."""

    def __init__(self, device: torch.device, muon_share: float | None = None) -> None:
        """With a `muon_share`, hidden matrices get Muon at that multiple of the rate."""
        self.muon_share = muon_share
        self.count = torch.zeros((), dtype=torch.int64, device=device)
        self.means: dict[str, Tensor] = {}
        self.squares: dict[str, Tensor] = {}

    @torch.no_grad()
    def step(self, weights: Named, gradients: Named, rate: Tensor, shares: Mapping[str, float], good: Tensor) -> None:
        """A weight takes its share of the `rate`. Unless `good`, which stays on the device, nothing changes."""
        limits = CLIP * norms(weights).clamp(min=SMALLEST_NORM)
        shrinks = (limits / norms(gradients)).clamp(max=1)
        to_square, to_mean = good * (1 - BETA_SQUARE), good * (1 - BETA_MEAN)
        square_bias, mean_bias = ((1 - beta ** (self.count.double() + 1)).float() for beta in (BETA_SQUARE, BETA_MEAN))
        stride = good * rate / mean_bias
        for (name, weight), shrink in zip(weights.items(), shrinks, strict=True):
            if name not in self.means or self.means[name].shape != weight.shape:
                self.means[name], self.squares[name] = torch.zeros_like(weight), torch.zeros_like(weight)
            gradient = (gradients[name] * shrink).nan_to_num_()
            if self.muon_share and (pace := muon_pace(name, weight)):
                nesterov = gradient.lerp(self.means[name].lerp_(gradient, to_mean), BETA_MEAN)
                weight.addcmul_(orthogonal(nesterov), good * rate, value=-self.muon_share * pace * shares.get(name, 1))
                continue
            square = self.squares[name].lerp_(gradient * gradient, to_square)
            mean = self.means[name].lerp_(gradient / (square / square_bias).sqrt_().add_(EPSILON), to_mean)
            weight.addcmul_(mean, stride, value=-shares.get(name, 1))
        self.count += good


def norms(tensors: Named) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(tensor) for tensor in tensors.values()])


def muon_pace(name: str, weight: Tensor) -> float:
    """0 for a bias, a narrow map such as that of an action, or a network's last map, which the package names so.

    The exception is the map that draws the grid's patches. It starts at zero, and a ball is tens of deviations bright.
    """
    if "weight" not in name or weight.ndim < 2 or min(as_matrices(weight).shape[-2:]) < 16:
        return 0
    return PATCH_PACE if name == "decoder.own.out.weight" else not {"out", "heads", "gather"} & set(name.split("."))


def as_matrices(weight: Tensor) -> Tensor:
    """A block-linear map is a stack of matrices, and a convolution is one."""
    return weight if weight.ndim == 3 else weight.flatten(1)[None]


def orthogonal(step: Tensor) -> Tensor:
    """`step` with its singular values near 1, by Muon's five Newton–Schulz iterations."""
    x = as_matrices(step)
    tall = x.shape[1] / x.shape[2]
    x = (x.mT if tall > 1 else x) / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT * tall**0.5 if tall > 1 else x).reshape(step.shape)

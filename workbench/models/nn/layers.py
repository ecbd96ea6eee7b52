"""The building blocks of every network. All act on the last axis, and images are channels-last."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.checks import check_memory

BLOCKS = 8  # of a block-linear map
KERNEL = 5
NORM_EPSILON = 1e-4


def initial_weight(shape: tuple[int, ...], fan_in: int, scale: float = 1.0) -> nn.Parameter:
    """A normal cut at ±2. The factor 1.1368 restores the variance that the cut removes."""
    check_memory(f"A layer of {' × '.join(f'{side:,}' for side in shape)} weights", 16 * math.prod(shape))
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape)) * (scale * 1.1368 / math.sqrt(fan_in)))


class Linear(nn.Module):
    muon_share = 1.0

    def __init__(self, inputs: int, outputs: int, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = initial_weight((outputs, inputs), inputs, scale)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Output(Linear):
    """A network's last map, which Muon leaves alone."""

    muon_share = 0.0


class BlockLinear(nn.Module):
    """Cuts its input into equal, contiguous groups and maps each with its own matrix: (..., block, outputs in block).

    Every block also reads the whole of `shared`, after its own group.
    """

    def __init__(self, inputs: int, outputs: int, shared: int = 0) -> None:
        super().__init__()
        self.widths = [inputs // BLOCKS, shared]
        self.weight = initial_weight((BLOCKS, sum(self.widths), outputs // BLOCKS), inputs + BLOCKS * shared)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, shared: Tensor | None = None) -> Tensor:
        groups = x.reshape(-1, BLOCKS, self.widths[0]).transpose(0, 1)
        own, common = (self.weight, self.weight) if shared is None else self.weight.split(self.widths, 1)
        blocks = torch.baddbmm(self.bias.view(BLOCKS, 1, -1), groups, own)
        if shared is not None:
            blocks = blocks.baddbmm(shared.reshape(-1, self.widths[1]).expand(BLOCKS, -1, -1), common)
        return blocks.transpose(0, 1).view(*x.shape[:-1], BLOCKS, blocks.shape[-1])


class Conv(nn.Module):
    """A 5×5 convolution with same padding, of (frames, height, width, channels)."""

    muon_share = 1.0

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = initial_weight((outputs, inputs, KERNEL, KERNEL), inputs * KERNEL**2)
        self.bias = nn.Parameter(torch.zeros(outputs))


class PoolConv(Conv):
    """The convolution, then a 2×2 max-pool."""

    def forward(self, x: Tensor) -> Tensor:
        pooled = F.max_pool2d(F.conv2d(x.movedim(-1, 1), self.weight, padding=KERNEL // 2), 2)
        return pooled.movedim(1, -1) + self.bias  # the same as before the pool, on a quarter of the values


class UpsampleConv(Conv):
    """Nearest-neighbour doubling, then the convolution.

    A 5×5 window on the doubled image covers only 3×3 pixels of the original. So each of the four positions in a
    doubled pixel gets a 3×3 kernel of summed taps, which gives the same result from 36% of the arithmetic.
    """

    def forward(self, x: Tensor) -> Tensor:
        places = torch.arange(KERNEL, device=x.device)
        source = ((places[:2, None, None] + places[:, None]) // 2 == places[:3]).float()  # (position, tap, pixel)
        taps = torch.einsum("aiy,bjx->ijabyx", source, source).flatten(0, 1)
        weight = torch.einsum("oct,tabyx->abocyx", self.weight.flatten(2), taps).flatten(0, 2)
        positions = F.conv2d(x.movedim(-1, 1), weight, self.bias.repeat(4), padding=1).movedim(1, -1)
        frames, height, width, _ = x.shape
        return positions.unflatten(-1, (2, -1)).transpose(2, 3).reshape(frames, 2 * height, 2 * width, len(self.bias))


class NormAct(nn.Module):
    """RMS norm with a learned scale and no shift, then SiLU."""

    centred = False  # takes the mean off first. A CPU has one operation for that norm, and about eight for the other

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        norm, scale = F.layer_norm if self.centred else F.rms_norm, self.scale
        return F.silu(norm(x.float(), scale.shape, scale, eps=NORM_EPSILON)).to(x.dtype)


class Layer(nn.Module):
    """A linear map of any kind, then norm and activation."""

    def __init__(self, inputs: int, outputs: int, kind: type[Linear | Conv] = Linear) -> None:
        super().__init__()
        self.map = kind(inputs, outputs)
        self.norm = NormAct(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.map(x))


def tanh(x: Tensor) -> Tensor:
    """A CPU's own is several times slower than its sigmoid."""
    return torch.sigmoid(2 * x).mul(2).sub_(1)


def keep_magnitude(layer: Any, spread: float) -> None:
    """Start `layer` with random biases. With none, its norm hides how large a short input is, such as one torque."""
    nn.init.normal_(layer.map.bias, std=spread)


def mlp(inputs: int, units: int, layers: int) -> nn.Sequential:
    return nn.Sequential(*(Layer(units if index else inputs, units) for index in range(layers)))


def as_matrices(weight: Tensor) -> Tensor:
    """A block-linear map is a stack of matrices, and a convolution is one."""
    return weight if weight.ndim == 3 else weight.flatten(1)[None]


def full_precision(x: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)

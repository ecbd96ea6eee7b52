"""The building blocks of every network. All act on the last axis, and images are channels-last."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.sizes import BLOCKS

NORM_EPSILON = 1e-4
KERNEL = 5


def initial_weight(shape: tuple[int, ...], fan_in: int, scale: float = 1.0) -> nn.Parameter:
    """A normal cut at ±2. The factor 1.1368 restores the variance that the cut removes."""
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape)) * (scale * 1.1368 / math.sqrt(fan_in)))


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = initial_weight((outputs, inputs), inputs, scale)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class BlockLinear(nn.Module):
    """Cuts its input into equal, contiguous groups and maps each with its own matrix."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = initial_weight((BLOCKS, inputs // BLOCKS, outputs // BLOCKS), inputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        groups = x.reshape(-1, *self.weight.shape[:2]).transpose(0, 1)  # (block, rows, inputs in block)
        return torch.bmm(groups, self.weight).transpose(0, 1).reshape(*x.shape[:-1], len(self.bias)) + self.bias


class Conv(nn.Module):
    """A 5×5 convolution with same padding, on (frames, height, width, channels)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = initial_weight((outputs, inputs, KERNEL, KERNEL), inputs * KERNEL**2)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x.movedim(-1, 1), self.weight, self.bias, padding=KERNEL // 2).movedim(1, -1)


class PoolConv(Conv):
    """The convolution, then a 2×2 max-pool."""

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(super().forward(x).movedim(-1, 1), 2).movedim(1, -1)


class DoubleConv(Conv):
    """Nearest-neighbour doubling, then the convolution."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.interpolate(x.movedim(-1, 1), scale_factor=2).movedim(1, -1))


class NormAct(nn.Module):
    """RMS norm with a learned scale and no shift, then SiLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(F.rms_norm(x, self.scale.shape, self.scale, NORM_EPSILON))


class Layer(nn.Module):
    """A linear map of any kind, then norm and activation."""

    def __init__(self, inputs: int, outputs: int, kind: type[Linear | BlockLinear | Conv] = Linear) -> None:
        super().__init__()
        self.map = kind(inputs, outputs)
        self.norm = NormAct(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.map(x))


def mlp(inputs: int, units: int, layers: int) -> nn.Sequential:
    return nn.Sequential(*(Layer(units if index else inputs, units) for index in range(layers)))

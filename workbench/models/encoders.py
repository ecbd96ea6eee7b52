"""Observations to tokens."""

import math
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models import parts
from workbench.models.layers import Layer, PoolConv, initial_weight, keep_magnitude, mlp
from workbench.models.observations import ImageKey, Observations, Packed
from workbench.models.scaling import Scale
from workbench.settings import Settings

DEPTH_MULTIPLES = (2, 3, 4, 4)
SHRINK = 2 ** len(DEPTH_MULTIPLES)


def canvas(images: list[ImageKey]) -> tuple[int, int, int]:
    """The shape on which the convolutions see all images: joined on the channel axis, sides a multiple of 16."""
    heights, widths, channels = zip(*(key.shape for key in images), strict=True)
    return math.ceil(max(heights) / SHRINK) * SHRINK, math.ceil(max(widths) / SHRINK) * SHRINK, sum(channels)


class ConvEncoder(nn.Module):
    """The paper's image encoder: four stages of convolution and max-pool."""

    def __init__(self, images: list[ImageKey], sizes: Settings) -> None:
        super().__init__()
        self.canvas = height, width, channels = canvas(images)
        depths = [channels, *(sizes.depth * multiple for multiple in DEPTH_MULTIPLES)]
        self.stages = nn.Sequential(*(Layer(a, b, PoolConv) for a, b in zip(depths, depths[1:], strict=False)))
        self.width = height * width // SHRINK**2 * depths[-1]

    def forward(self, images: list[Tensor]) -> Tensor:
        height, width, _ = self.canvas
        joined = images[0]
        if joined.shape[-3:] != self.canvas:
            joined = torch.cat([F.pad(x, (0, 0, 0, width - x.shape[-2], 0, height - x.shape[-3])) for x in images], -1)
        return self.stages(joined.reshape(-1, *self.canvas)).reshape(*joined.shape[:-3], self.width)


class DenseEncoder(nn.Module):
    """One layer over all pixels: far quicker to learn on a fixed screen, and worse on one that scrolls."""

    def __init__(self, images: list[ImageKey], sizes: Settings) -> None:
        super().__init__()
        self.layer = Layer(sum(math.prod(key.shape) for key in images), sizes.units)
        self.width = sizes.units

    def forward(self, images: list[Tensor]) -> Tensor:
        return self.layer(torch.cat([x.flatten(-3) for x in images], -1) if images[1:] else images[0].flatten(-3))


class LinesEncoder(nn.Module):
    """One layer over a few weighted sums along each row and each column, which tell where a small thing is."""

    def __init__(self, images: list[ImageKey], sizes: Settings) -> None:
        super().__init__()
        sums, sides = 2 * sizes.depth, [(key.shape[0], math.prod(key.shape[1:])) for key in images]
        self.down = nn.ParameterList(initial_weight((sums, height), height) for height, _ in sides)
        self.across = nn.ParameterList(initial_weight((row, sums), row) for _, row in sides)
        self.layer = Layer(sums * sum(map(sum, sides)), sizes.units)
        self.width = sizes.units

    def forward(self, images: list[Tensor]) -> Tensor:
        sums = []
        for image, down, across in zip(images, self.down, self.across, strict=True):
            rows = image.flatten(-2)  # (..., height, width × channels)
            sums += [(down.expand(*rows.shape[:-2], -1, -1) @ rows).flatten(-2), (rows @ across).flatten(-2)]
        return self.layer(torch.cat(sums, -1))


IMAGE_ENCODERS: dict[str, Any] = {"conv": ConvEncoder, "dense": DenseEncoder, "lines": LinesEncoder}


class Encoder(nn.Module):
    """Maps an observation, with any leading batch axes, to (..., width) tokens: the vectors', then the images'."""

    def __init__(self, observations: Observations, sizes: Settings, own: nn.Module | None = None) -> None:
        super().__init__()
        self.observations = observations
        self.scales = nn.ModuleList(Scale(key, sizes.gain) for key in observations.keys)
        self.width, self.own = 0, own
        if own is not None:
            with torch.no_grad():
                self.width = self(Packed({key.name: torch.zeros(2, *key.shape) for key in observations.keys})).shape[-1]
            return
        # A one-hot of many classes is otherwise lost among the first layer's biases.
        balanced = bool(sizes.gain and sizes.balance)
        self.sizes = [float(np.mean(key.classes or 1)) ** (balanced / 2) for key in observations.vectors]
        if observations.vectors:
            self.vectors = mlp(sum(key.shape[0] for key in observations.vectors), sizes.units, sizes.layers)
            self.width += sizes.units
            if sizes.gain:
                keep_magnitude(cast(Layer, self.vectors[0]), 2.0)
        if observations.images:
            self.images = IMAGE_ENCODERS[sizes.image_net](observations.images, sizes)
            self.width += self.images.width

    def forward(self, observation: Any) -> Tensor:
        packed = observation if isinstance(observation, Packed) else self.observations.pack(observation)
        scaled = [scale(packed[key.name]) for scale, key in zip(self.scales, self.observations.keys, strict=True)]
        if self.own is not None:
            return parts.encode(self.own, self.observations.shapes, scaled)
        count = len(self.observations.vectors)
        vectors, images, tokens = scaled[:count], scaled[count:], []
        if vectors:
            tokens.append(self.vectors(torch.cat([x * size for x, size in zip(vectors, self.sizes, strict=True)], -1)))
        if images:
            tokens.append(self.images(images))
        return torch.cat(tokens, -1)

"""Observations to tokens."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.nn.layers import Layer, PoolConv
from workbench.models.nn.scaling import Scale
from workbench.models.nn.shapes import encode
from workbench.models.observations import ImageKey, Observations, Packed

DEPTH_MULTIPLES = (2, 3, 4, 4)
SHRINK = 2 ** len(DEPTH_MULTIPLES)


def canvas(images: list[ImageKey]) -> tuple[int, int, int]:
    """The shape on which the convolutions see all images: joined on the channel axis, sides a multiple of 16."""
    heights, widths, channels = zip(*(key.shape for key in images), strict=True)
    return math.ceil(max(heights) / SHRINK) * SHRINK, math.ceil(max(widths) / SHRINK) * SHRINK, sum(channels)


class ConvEncoder(nn.Module):
    """The paper's image encoder: four stages of convolution and max-pool."""

    def __init__(self, images: list[ImageKey], depth: int) -> None:
        super().__init__()
        self.canvas = height, width, channels = canvas(images)
        depths = [channels, *(depth * multiple for multiple in DEPTH_MULTIPLES)]
        self.stages = nn.Sequential(*(Layer(a, b, PoolConv) for a, b in zip(depths, depths[1:], strict=False)))
        self.width = height * width // SHRINK**2 * depths[-1]

    def forward(self, images: list[Tensor]) -> Tensor:
        height, width, _ = self.canvas
        joined = images[0]
        if joined.shape[-3:] != self.canvas:
            joined = torch.cat([F.pad(x, (0, 0, 0, width - x.shape[-2], 0, height - x.shape[-3])) for x in images], -1)
        return self.stages(joined.reshape(-1, *self.canvas)).reshape(*joined.shape[:-3], self.width)


class Encoder(nn.Module):
    """Maps an observation, with any leading batch axes, to (..., width) tokens: the vectors', then the images'.

    `vectors` reads those keys joined, and `images` a list. In place of both, `own` reads a dict of all keys.
    """

    def __init__(
        self, observations: Observations, scales: list[Scale], vectors: Any = None, images: Any = None, own: Any = None
    ) -> None:
        super().__init__()
        self.observations, self.scales = observations, nn.ModuleList(scales)
        self.own, self.vectors, self.images = own, vectors, images
        with torch.no_grad():
            self.width = self(Packed({key.name: torch.zeros(2, *key.shape) for key in observations.keys})).shape[-1]

    def forward(self, observation: Any) -> Tensor:
        packed = observation if isinstance(observation, Packed) else self.observations.pack(observation)
        scaled = [scale(packed[key.name]) for scale, key in zip(self.scales, self.observations.keys, strict=True)]
        if self.own is not None:
            return encode(self.own, self.observations.shapes, scaled)
        count = len(self.observations.vectors)
        vectors, images, tokens = scaled[:count], scaled[count:], []
        if vectors:
            tokens.append(self.vectors(torch.cat(vectors, -1)))
        if images:
            tokens.append(self.images(images))
        return torch.cat(tokens, -1)

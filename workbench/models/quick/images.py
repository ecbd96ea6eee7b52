"""Image networks that learn a fixed screen in minutes, where the paper's convolutions take hours."""

import math

import torch
from torch import Tensor, nn

from workbench.models.nn.layers import Layer, Linear, Output, initial_weight
from workbench.models.observations import ImageKey
from workbench.models.quick.settings import QuickSettings


class DenseEncoder(nn.Module):
    """One layer over all pixels: far quicker to learn on a fixed screen, and worse on one that scrolls."""

    def __init__(self, images: list[ImageKey], sizes: QuickSettings) -> None:
        super().__init__()
        self.layer = Layer(sum(math.prod(key.shape) for key in images), sizes.units)

    def forward(self, images: list[Tensor]) -> Tensor:
        return self.layer(torch.cat([x.flatten(-3) for x in images], -1) if images[1:] else images[0].flatten(-3))


class LinesEncoder(nn.Module):
    """One layer over a few weighted sums along each row and each column, which tell where a small thing is."""

    def __init__(self, images: list[ImageKey], sizes: QuickSettings) -> None:
        super().__init__()
        sums, sides = 2 * sizes.depth, [(key.shape[0], math.prod(key.shape[1:])) for key in images]
        self.down = nn.ParameterList(initial_weight((sums, height), height) for height, _ in sides)
        self.across = nn.ParameterList(initial_weight((row, sums), row) for _, row in sides)
        self.layer = Layer(sums * sum(map(sum, sides)), sizes.units)

    def forward(self, images: list[Tensor]) -> Tensor:
        sums = []
        for image, down, across in zip(images, self.down, self.across, strict=True):
            rows = image.flatten(-2)  # (..., height, width × channels)
            sums += [(down.expand(*rows.shape[:-2], -1, -1) @ rows).flatten(-2), (rows @ across).flatten(-2)]
        return self.layer(torch.cat(sums, -1))


class DenseDecoder(nn.Module):
    """One layer, then one linear map to all pixels of each image. It starts by drawing the mean frame."""

    def __init__(self, images: list[ImageKey], width: int, sizes: QuickSettings) -> None:
        super().__init__()
        self.shapes = [key.shape for key in images]
        self.layer = Layer(width, sizes.units)
        self.heads = nn.ModuleList(Output(sizes.units, math.prod(shape), scale=0) for shape in self.shapes)

    def forward(self, features: Tensor) -> list[Tensor]:
        hidden = self.layer(features)
        return [head(hidden).unflatten(-1, shape) for head, shape in zip(self.heads, self.shapes, strict=True)]


class LinesDecoder(nn.Module):
    """Draws each image as a sum of a few products: a profile down the rows times a coloured one across the columns.

    A small thing can be put anywhere by one such product, where a linear map needs a hidden unit for every place.
    """

    def __init__(self, images: list[ImageKey], width: int, sizes: QuickSettings) -> None:
        super().__init__()
        self.shapes, self.products = [key.shape for key in images], 4 * sizes.depth
        self.layer = Layer(width, sizes.units)
        self.down = nn.ModuleList(Linear(sizes.units, self.products * height) for height, *_ in self.shapes)
        self.across = nn.ModuleList(
            Linear(sizes.units, self.products * math.prod(row), scale=0) for _, *row in self.shapes
        )

    def forward(self, features: Tensor) -> list[Tensor]:
        hidden, images = self.layer(features), []
        for down, across, shape in zip(self.down, self.across, self.shapes, strict=True):
            profiles = (
                down(hidden).unflatten(-1, (self.products, -1)),
                across(hidden).unflatten(-1, (self.products, -1)),
            )
            images.append((profiles[0].mT @ profiles[1]).unflatten(-1, shape[1:]))
        return images


ENCODERS = {"dense": DenseEncoder, "lines": LinesEncoder}
DECODERS = {"dense": DenseDecoder, "lines": LinesDecoder}

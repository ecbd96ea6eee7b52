"""A state's features back to observations."""

import math
from typing import Any

from torch import Tensor, nn

from workbench.models import parts
from workbench.models.encoders import DEPTH_MULTIPLES, SHRINK, canvas
from workbench.models.layers import BlockLinear, Layer, Linear, NormAct, Output, UpsampleConv, mlp
from workbench.models.observations import ImageKey, Observations, Packed, VectorKey
from workbench.models.scaling import Scale
from workbench.settings import BLOCKS, Settings


class VectorDecoder(nn.Module):
    def __init__(self, vectors: list[VectorKey], width: int, sizes: Settings) -> None:
        super().__init__()
        self.deter = sizes.deter
        self.mlp = mlp(width, sizes.units, sizes.layers)
        self.heads = nn.ModuleList(Output(sizes.units, key.shape[0]) for key in vectors)

    def forward(self, features: Tensor) -> list[Tensor]:
        hidden = self.mlp(features.roll(-self.deter, -1))  # the authors put the sample first here
        return [head(hidden) for head in self.heads]


class ConvDecoder(nn.Module):
    """The paper's image decoder: a small map from `deter` and the sample, doubled four times.

    The features of another dynamics need not have those two parts, so all of them take the sample's path.
    """

    def __init__(self, images: list[ImageKey], width: int, sizes: Settings) -> None:
        super().__init__()
        rows, columns, channels = canvas(images)
        depths = [sizes.depth * multiple for multiple in reversed(DEPTH_MULTIPLES)]
        if depths[0] % BLOCKS:
            raise ValueError(f"depth must be even, so that the image decoder's {BLOCKS} blocks get equal channels.")
        self.shapes = [key.shape for key in images]
        self.split = [sizes.deter, width - sizes.deter] if width == sizes.features else [0, width]
        self.grid = (rows // SHRINK, columns // SHRINK, depths[0])
        self.from_deter = BlockLinear(sizes.deter, math.prod(self.grid)) if self.split[0] else None
        self.from_stoch = nn.Sequential(
            Layer(self.split[1], 2 * sizes.units), Linear(2 * sizes.units, math.prod(self.grid))
        )
        self.norm = NormAct(depths[0])
        self.stages = nn.Sequential(*(Layer(a, b, UpsampleConv) for a, b in zip(depths, depths[1:], strict=False)))
        self.out = UpsampleConv(depths[-1], channels)
        self.out.muon_share = 0.0

    def forward(self, features: Tensor) -> list[Tensor]:
        deter, stoch = features.reshape(-1, features.shape[-1]).split(self.split, -1)
        grid = self.from_stoch(stoch).unflatten(-1, self.grid)
        if self.from_deter is not None:
            grid = self.from_deter(deter).unflatten(-1, (*self.grid[:2], -1)).movedim(1, 3).flatten(3) + grid
        images = self.out(self.stages(self.norm(grid)))
        if images.shape[1:] == self.shapes[0]:
            return [images.view(*features.shape[:-1], *self.shapes[0])]
        return [
            image[:, : shape[0], : shape[1]].reshape(*features.shape[:-1], *shape)
            for image, shape in zip(images.split([shape[-1] for shape in self.shapes], -1), self.shapes, strict=True)
        ]


class DenseDecoder(nn.Module):
    """One layer, then one linear map to all pixels of each image. It starts by drawing the mean frame."""

    def __init__(self, images: list[ImageKey], width: int, sizes: Settings) -> None:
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

    def __init__(self, images: list[ImageKey], width: int, sizes: Settings) -> None:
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


IMAGE_DECODERS = {"conv": ConvDecoder, "dense": DenseDecoder, "lines": LinesDecoder}


class Decoder(nn.Module):
    """Maps (..., features) to tensors with the observation's structure, shapes and units."""

    def __init__(self, observations: Observations, width: int, sizes: Settings, own: nn.Module | None = None):
        super().__init__()
        self.observations, self.width = observations, width
        self.scales = nn.ModuleList(Scale(key, sizes.gain, sizes.balance) for key in observations.keys)
        self.own, vectors, images = own, observations.vectors, observations.images
        self.vectors = VectorDecoder(vectors, width, sizes) if vectors and own is None else None
        self.images = IMAGE_DECODERS[sizes.image_net](images, width, sizes) if images and own is None else None

    def forward(self, features: Tensor, target: Packed | None = None) -> Any:
        """With a `target`, it gives the loss of each key and step instead."""
        outputs = self._outputs(features)
        if target is not None:
            return {scale.name: scale.loss(output.float(), target[scale.name]) for scale, output in outputs}
        return self.observations.unpack({scale.name: scale.inverse(output) for scale, output in outputs})

    def _outputs(self, features: Tensor) -> list[tuple[Any, Tensor]]:
        if features.shape[-1] != self.width:
            raise ValueError(f"Expected the {self.width} features of a state, got {features.shape[-1]}.")
        if self.own is not None:
            outputs = parts.decode(self.own, self.observations.shapes, features)
        else:
            outputs = [output for net in (self.vectors, self.images) if net is not None for output in net(features)]
        return list(zip(self.scales, outputs, strict=True))

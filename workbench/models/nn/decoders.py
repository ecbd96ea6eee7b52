"""A state's features back to observations."""

import math
from typing import Any

from torch import Tensor, nn

from workbench.models.nn.encoders import DEPTH_MULTIPLES, SHRINK, canvas
from workbench.models.nn.layers import BLOCKS, BlockLinear, Layer, Linear, NormAct, Output, UpsampleConv, mlp
from workbench.models.nn.scaling import Scale
from workbench.models.nn.shapes import decode
from workbench.models.observations import ImageKey, Observations, Packed, VectorKey


class VectorDecoder(nn.Module):
    def __init__(self, vectors: list[VectorKey], width: int, deter: int, units: int, layers: int) -> None:
        super().__init__()
        self.deter = deter
        self.mlp = mlp(width, units, layers)
        self.heads = nn.ModuleList(Output(units, key.shape[0]) for key in vectors)

    def forward(self, features: Tensor) -> list[Tensor]:
        hidden = self.mlp(features.roll(-self.deter, -1))  # the authors put the sample first here
        return [head(hidden) for head in self.heads]


class ConvDecoder(nn.Module):
    """The paper's image decoder: a small map from `deter` and the sample, doubled four times.

    The first `deter` of the `width` features take one path, and the rest another.
    """

    def __init__(self, images: list[ImageKey], width: int, deter: int, units: int, depth: int) -> None:
        super().__init__()
        rows, columns, channels = canvas(images)
        depths = [depth * multiple for multiple in reversed(DEPTH_MULTIPLES)]
        if depths[0] % BLOCKS:
            raise ValueError(f"depth must be even, so that the image decoder's {BLOCKS} blocks get equal channels.")
        self.shapes = [key.shape for key in images]
        self.split = [deter, width - deter]
        self.grid = (rows // SHRINK, columns // SHRINK, depths[0])
        self.from_deter = BlockLinear(deter, math.prod(self.grid)) if self.split[0] else None
        self.from_stoch = nn.Sequential(Layer(self.split[1], 2 * units), Linear(2 * units, math.prod(self.grid)))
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


class Decoder(nn.Module):
    """Maps (..., width) features to tensors with the observation's structure, shapes and units.

    `vectors` and `images` each give a list of outputs. In place of both, `own` gives a dict of all keys.
    """

    def __init__(
        self,
        observations: Observations,
        scales: list[Scale],
        width: int,
        vectors: Any = None,
        images: Any = None,
        own: Any = None,
    ) -> None:
        super().__init__()
        self.observations, self.width, self.scales = observations, width, nn.ModuleList(scales)
        self.own, self.vectors, self.images = own, vectors, images

    def forward(self, features: Tensor, target: Packed | None = None) -> Any:
        """With a `target`, it gives the loss of each key and step instead."""
        if target is None:
            return self.observations.unpack(self.packed(features))
        return {scale.name: scale.loss(x.float(), target[scale.name]) for scale, x in self._outputs(features)}

    def packed(self, features: Tensor) -> dict[str, Tensor]:
        return {scale.name: scale.inverse(output) for scale, output in self._outputs(features)}

    def _outputs(self, features: Tensor) -> list[tuple[Any, Tensor]]:
        if features.shape[-1] != self.width:
            raise ValueError(f"Expected the {self.width} features of a state, got {features.shape[-1]}.")
        if self.own is not None:
            outputs = decode(self.own, self.observations.shapes, features)
        else:
            outputs = [output for net in (self.vectors, self.images) if net is not None for output in net(features)]
        return list(zip(self.scales, outputs, strict=True))

"""The grid model's encoder, dynamics and decoder.

A flat latent has to learn "a ball at x" for every x, and a cell learns it once for all. Each cell has a memory h and
a code z of its patch of the picture. Tensors here are (rows, cells, channels), with the cells in reading order.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.nn.distributions import LatentProbs, sample_one_hot
from workbench.models.nn.layers import Linear, Output, full_precision, initial_weight, mlp
from workbench.models.observations import ImageKey, Observations
from workbench.models.sequences import State

MOST_CELLS = 8  # along each side, so a larger image has larger patches
DYN_SCALE = 3.0  # of the mean squared error of the predicted codes, in units of the gain
SKETCH = 8  # numbers of each cell's code that the classes of chance guess
SHARPNESS = 12.0  # nats for a guess that is wrong by as much as there is to see. Slighter matters of chance blur
Shape = tuple[int, int]


def grid_of(images: list[ImageKey]) -> Shape:
    """Rows and columns of cells. All images are cut into the same grid."""
    if not images:
        raise ValueError("The grid model needs an image, and this observation has none. Add pixels=True, or use quick.")
    height, width = (max(key.shape[axis] for key in images) for axis in (0, 1))
    side = math.ceil(max(height, width) / MOST_CELLS)
    return math.ceil(height / side), math.ceil(width / side)


def patch_of(shape: tuple[int, ...], grid: Shape) -> tuple[int, int, int]:
    return math.ceil(shape[0] / grid[0]), math.ceil(shape[1] / grid[1]), shape[2]


def to_patches(images: Tensor, grid: Shape) -> Tensor:
    """(rows, height, width, channels) to (rows, cells, values), padded at the bottom and the right."""
    height, width, _ = patch_of(images.shape[1:], grid)
    if any(padding := (0, 0, 0, grid[1] * width - images.shape[2], 0, grid[0] * height - images.shape[1])):
        images = F.pad(images, padding)
    return images.reshape(len(images), grid[0], height, grid[1], -1).transpose(2, 3).flatten(3).flatten(1, 2)


def from_patches(patches: Tensor, grid: Shape, shape: tuple[int, ...]) -> Tensor:
    height, width, channels = patch_of(shape, grid)
    images = patches.reshape(len(patches), *grid, height, -1).transpose(2, 3)
    return images.reshape(len(patches), grid[0] * height, grid[1] * width, channels)[:, : shape[0], : shape[1]]


def norm_act(x: Tensor) -> Tensor:
    """On a CPU, a layer norm takes under half the time of the RMS norm that the paper's layers have."""
    return F.silu(F.layer_norm(x, x.shape[-1:]))


class Map(nn.Module):
    """A linear map without bias."""

    muon_share = 1.0

    def __init__(self, inputs: int, outputs: int, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = initial_weight((outputs, inputs), inputs, scale)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class Neighbours(Map):
    """A 3×3 convolution over the cells, with a bias for each position."""

    def __init__(self, grid: Shape, inputs: int, outputs: int) -> None:
        super().__init__(9 * inputs, outputs)
        self.grid, self.place = grid, nn.Parameter(0.1 * torch.randn(math.prod(grid), outputs))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.view(len(self.weight), 3, 3, -1).movedim(-1, 1)
        x = F.conv2d(x.unflatten(1, self.grid).movedim(-1, 1), weight, padding=1)
        return x.movedim(1, -1).flatten(1, 2) + self.place


class Code(nn.Module):
    """One hidden layer, and an output within ±1."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = Linear(inputs, hidden), Map(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(norm_act(self.first(x))).tanh()


class GridEncoder(nn.Module):
    """A code for each patch. The code of the other keys is repeated in every cell, after it."""

    def __init__(self, observations: Observations, sizes: Any) -> None:
        super().__init__()
        self.grid = grid_of(observations.images)
        if sizes.depth % 2 or sizes.stoch != 1:
            raise ValueError('The grid model needs an even depth and stoch=1. Use preset="grid", or size="grid".')
        self.images, self.others = ([key.name for key in keys] for keys in (observations.images, observations.vectors))
        self.first = Linear(sum(math.prod(patch_of(key.shape, self.grid)) for key in observations.images), sizes.hidden)
        nn.init.normal_(self.first.bias, std=0.3)  # or the norm would blow up an empty patch
        self.second = Map(sizes.hidden, sizes.depth)
        if self.others:
            self.vectors = mlp(sum(key.shape[0] for key in observations.vectors), sizes.units, sizes.layers)
            self.vectors.append(Map(sizes.units, sizes.depth))
            nn.init.normal_(self.vectors[0].get_parameter("map.bias"), std=2.0)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        patches = [to_patches(inputs[name], self.grid) for name in self.images]
        codes = self.second(norm_act(self.first(torch.cat(patches, -1) if patches[1:] else patches[0])))
        if self.others:
            shared = self.vectors(torch.cat([inputs[name] for name in self.others], -1))
            codes = torch.cat([codes, shared[:, None].expand_as(codes)], -1)
        return codes.tanh().flatten(1)


class GridDynamics(nn.Module):
    """A convolutional GRU over each cell's [h, z]. z is predicted from h, or corrected by the cell's patch.

    Nothing in a cell is sampled. What is a matter of chance comes from one small categorical latent for the whole
    picture, so that a dream shows one future and not the blur of all.
    """

    sketch: Tensor

    def __init__(self, tokens: int, actions: int, sizes: Any, grid: Shape) -> None:
        super().__init__()
        self.sizes, self.grid, cells = sizes, grid, math.prod(grid)
        if tokens % cells:
            raise ValueError(
                f"For the grid model, your encoder must return (rows, {cells} × any), not (rows, {tokens})."
            )
        self.split, hidden, narrow = [sizes.deter, tokens // cells], sizes.hidden, sizes.depth
        self.shape = cells, channels = cells, sum(self.split)
        self.inward, self.neighbours = Map(channels, narrow), Neighbours(grid, narrow, hidden)
        self.gather, self.spread = Map(cells * narrow, narrow), Map(narrow, hidden, 0.3)
        self.gather.muon_share = 0.0
        self.action = Map(actions, 2 * hidden, 0.5 * math.sqrt(actions))
        self.residual = Map(hidden, hidden)
        self.candidate, self.gate = Map(hidden, sizes.deter), Linear(hidden, sizes.deter)
        self.predict, self.correct = Code(sizes.deter, hidden, self.split[1]), Code(channels, hidden, self.split[1])

        self.hints, self.guesses = Map(hidden, narrow // 2), Map(hidden, (1 + sizes.classes) * SKETCH, 0.01)
        self.register_buffer("sketch", nn.init.orthogonal_(torch.empty(self.split[1], SKETCH)))
        logits = *mlp(narrow // 2, hidden, 1), Linear(hidden, sizes.classes, 0)
        self.prior = nn.Sequential(*logits, LatentProbs(sizes.classes, sizes.unimix))
        self.chance = Map(sizes.classes, hidden)
        self.summary = Summary(grid, channels, sizes)

    def initial(self, rows: int = 1) -> State:
        return {"cells": self.gate.weight.new_zeros(rows, *self.shape)}

    def observe(self, state: State, action: Tensor, tokens: Tensor) -> tuple[State, dict[str, Tensor]]:
        return self.observe_or_imagine(state, action, tokens, None)

    def observe_or_imagine(
        self, state: State, action: Tensor, tokens: Tensor, blind: Tensor | None
    ) -> tuple[State, dict[str, Tensor]]:
        """Rows that are `blind` keep their predicted codes, but are still told how chance fell."""
        cells, codes = state["cells"], tokens.unflatten(1, (self.shape[0], -1))
        x, prior, fits = self.score_classes(cells, action, codes)
        memory = self.update_memory(cells, x, sample_one_hot(posterior := fits.detach().softmax(-1))[:, 0])
        predicted, codes = self.predict(memory), self.correct(torch.cat([memory, codes], -1))
        losses = {
            "dyn": DYN_SCALE * (self.sizes.gain or 1) * (predicted - codes.detach()).square().mean((1, 2)),
            "chance": -(posterior * prior.log()).sum((1, 2)) - fits.amax((1, 2)),
        }
        if blind is not None:
            codes, losses["dyn"] = predicted.where(blind[:, None, None], codes), losses["dyn"] * ~blind
        return {"cells": torch.cat([memory, codes], -1)}, losses

    def score_classes(self, cells: Tensor, action: Tensor, codes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What each cell has gathered, the prior of chance, and how well each class fits the next `codes`.

        Each class guesses a sketch of those codes, and the fits are the posterior's logits. Only the best guess learns,
        as in k-means, which drives the classes apart. A posterior that is learnt by gradient falls silent.
        """
        x = self.mix_cells(cells, action)
        prior, real = self.chance_prior(x), (codes - codes.mean(1, keepdim=True)).detach().float() @ self.sketch
        guesses = self.guesses(x).float().unflatten(-1, (-1, SKETCH))  # a shared one first, so that no class lags
        errors = (guesses[:, :, 1:] + (guesses[:, :, 0] - real)[:, :, None]).square().sum(1).sum(-1)
        return x, prior, -SHARPNESS * (errors / (real.square().sum((1, 2))[:, None] + 1))[:, None]

    def imagine(self, state: State, action: Tensor, chance: Tensor | None = None) -> State:
        x = self.mix_cells(state["cells"], action)
        memory = self.update_memory(
            state["cells"], x, sample_one_hot(self.chance_prior(x))[:, 0] if chance is None else chance
        )
        return {"cells": torch.cat([memory, self.predict(memory)], -1)}

    def features(self, state: State) -> Tensor:
        """The cells, which the decoder reads, and then a summary of them, which the heads read."""
        return torch.cat([state["cells"].flatten(1), self.summary(state["cells"])], -1)

    def to_replay(self, state: State) -> State:
        return state | {"cells": state["cells"].half()}

    def from_replay(self, stored: State) -> State:
        return stored | {"cells": stored["cells"].float()}

    def mix_cells(self, cells: Tensor, action: Tensor) -> Tensor:
        """Each cell takes in its neighbours, the whole grid and the action."""
        x = F.layer_norm(self.inward(cells), (self.sizes.depth,))
        shift, factor = self.action(action)[:, None].chunk(2, -1)
        overall = self.spread(norm_act(self.gather(x.flatten(1))))[:, None]
        return norm_act(self.neighbours(x) + (overall + shift)) * (1 + factor)

    def chance_prior(self, x: Tensor) -> Tensor:
        return self.prior(self.hints(x).amax(1))

    def update_memory(self, cells: Tensor, x: Tensor, chance: Tensor) -> Tensor:
        """The cells' next memories."""
        x = x + norm_act(self.residual(x) + self.chance(chance)[:, None])
        return cells[..., : self.sizes.deter].lerp(self.candidate(x).float().tanh(), self.gate(x).float().sigmoid())


class Summary(nn.Module):
    """Finds patterns among neighbouring cells, and keeps each one's peak, its total and where it is."""

    moments: Tensor

    def __init__(self, grid: Shape, channels: int, sizes: Any) -> None:
        super().__init__()
        y, x = torch.meshgrid(*(torch.linspace(-1.5, 1.5, count) for count in grid), indexing="ij")
        moments = torch.stack([torch.ones_like(x), x, y]).flatten(1) * 4 / x.numel()
        self.register_buffer("moments", moments, persistent=False)
        narrow, patterns = sizes.depth // 2, 2 * sizes.depth
        self.inward, self.neighbours = Map(channels, narrow), Neighbours(grid, narrow, patterns)
        self.last = Linear(4 * patterns, sizes.units)

    def forward(self, cells: Tensor) -> Tensor:
        x = self.inward(cells)
        x = self.neighbours(x - x.mean(1, keepdim=True)).relu()
        peaks = x.max(1).values if x.requires_grad else x.amax(1)  # the quicker one, backwards or forwards
        return norm_act(self.last(torch.cat([peaks, (self.moments @ x).flatten(1)], -1)))


class OnSummary(nn.Module):
    """A head that reads only the summary at the end of the features."""

    def __init__(self, width: int, head: nn.Module) -> None:
        super().__init__()
        self.width, self.head = width, head

    def forward(self, features: Tensor) -> object:
        return self.head(features[..., -self.width :])


class GridDecoder(nn.Module):
    """Each cell draws its own patch, and the other keys are read from the mean cell."""

    def __init__(self, observations: Observations, dynamics: GridDynamics, sizes: Any) -> None:
        super().__init__()
        self.grid, self.shape = dynamics.grid, dynamics.shape
        self.images = {key.name: key.shape for key in observations.images}
        self.others = {key.name: key.shape[0] for key in observations.vectors}
        self.values = [math.prod(patch_of(shape, self.grid)) for shape in self.images.values()]
        self.first, self.place = (
            Map(self.shape[1], sizes.hidden),
            nn.Parameter(torch.zeros(self.shape[0], sizes.hidden)),
        )
        self.out = Map(sizes.hidden, sum(self.values), scale=0)
        self.out.muon_share = 5.0  # it starts at zero, and a ball is tens of deviations bright
        if self.others:
            self.vectors = mlp(self.shape[1], sizes.units, sizes.layers)
            self.heads = nn.ModuleList(Output(sizes.units, width) for width in self.others.values())

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        cells = features[:, : math.prod(self.shape)].unflatten(1, self.shape)
        with full_precision(cells):  # most patches are nearly right, and bfloat16 rounds by more than their error
            patches = self.out(norm_act(self.first(cells.float()) + self.place)).split(self.values, -1)
        pairs = zip(self.images.items(), patches, strict=True)
        outputs = {name: from_patches(part, self.grid, shape) for (name, shape), part in pairs}
        if self.others:
            hidden = self.vectors(cells.mean(1))
            outputs |= {name: head(hidden) for name, head in zip(self.others, self.heads, strict=True)}
        return outputs

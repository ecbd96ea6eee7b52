"""Frames as grids of tiles, each an entry in a dictionary of real patches (after Dedieu et al., 2025)."""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.observations import ImageKey, Packed

GRID_SIDE = 16  # by default, tiles are as large as it takes to have about this many each way
FIRST_PRICE = 4e-4 * 255**2  # of an entry, in squared error for each of its values
PRICE_POWER = 5
CHUNK = 4096  # patches that are compared with the entries at a time


class Dictionary(nn.Module):
    """The encoder of the tile model. Entries are only ever added, so a stored tile keeps its meaning.

    Each entry runs up a `debt`: the squared error of the patches that it stands in for. When that passes a price, the
    patch at hand becomes an entry. So both a frequent patch and a strange one get in, as in Meyerson's online facility
    location (2001). The price rises without bound as the room runs out, which keeps some for new scenes.
    """

    entries: Tensor  # (capacity, values), in whole levels from 0 to 255
    squares: Tensor  # the sum of each one's squared values
    size: Tensor
    debt: Tensor

    def __init__(self, key: ImageKey, side: int | None, capacity: int) -> None:
        super().__init__()
        height, width, channels = self.shape = key.shape
        self.name, self.side = key.name, side or math.ceil(math.sqrt(height * width) / GRID_SIDE)
        self.grid = math.ceil(height / self.side), math.ceil(width / self.side)
        self.width = math.prod(self.grid)
        self.register_buffer("entries", torch.zeros(capacity, self.side**2 * channels))
        self.register_buffer("squares", torch.zeros(capacity))
        self.register_buffer("size", torch.ones((), dtype=torch.int64))
        self.register_buffer("debt", torch.zeros(capacity, dtype=torch.float64))
        self._host: tuple[int | None, Any] = None, None

    def forward(self, packed: Packed) -> Tensor:
        """The (..., cells) tiles of (..., height, width, channels) frames. Replay's are tiles already."""
        frames = packed[self.name].to(self.entries.device)
        if frames.dtype != torch.uint8:
            return frames.float()
        patches = self.cut(frames.reshape(-1, *self.shape))
        new = F.pad((patches[1:] != patches[:-1]).any(-1), (0, 0, 1, 0), value=True)
        tiles = torch.zeros_like(new, dtype=torch.int64)
        tiles[new] = torch.cat([self.nearest(chunk.float())[1] for chunk in patches[new].split(CHUNK)])
        latest = (new * torch.arange(len(new), device=new.device)[:, None]).cummax(0).values
        return tiles.gather(0, latest).view(*frames.shape[:-3], -1).float()

    def learn(self, frame: Tensor, before: Tensor) -> Tensor:
        """The tiles of one frame on the host, for which entries may be added. The tiles `before` it only save time.

        Learning reads values at every turn, so on a GPU it is done by a copy on the host, which the buffers follow.
        """
        if self.size.is_cpu:
            return self._learn(frame, before)
        version, host = self._host
        if version != self.size._version:  # something else has written the buffers, as loading does
            self._host = (None, None)
            host = copy.deepcopy(self).cpu()
        size, tiles = int(host.size), host._learn(frame, before)
        self.debt.copy_(host.debt, non_blocking=True)
        if host.size > size:
            for name in "entries", "squares", "size":
                self.get_buffer(name).copy_(host.get_buffer(name), non_blocking=True)
        self._host = self.size._version, host
        return tiles

    def _learn(self, frame: Tensor, before: Tensor) -> Tensor:
        patches, tiles = self.cut(frame[None])[0].float(), before.clone()
        (cells,) = (patches != self.entries.index_select(0, before)).any(-1).nonzero(as_tuple=True)
        patches = patches.index_select(0, cells)
        errors, nearest = self.nearest(patches)
        self.debt.index_add_(0, nearest, errors.double())
        while len(cells) and (size := int(self.size)) < len(self.entries):
            price = FIRST_PRICE * patches.shape[1] / (1 - size / len(self.entries)) ** PRICE_POWER
            worst, place = (errors * (self.debt[nearest].maximum(errors) > price)).max(0)
            if not worst:
                break
            self.entries[size], self.debt[nearest[place]] = patches[place], 0
            self.squares[size] = patches[place].square().sum()
            self.size += 1
            to_new = (patches - patches[place]).square().sum(-1)
            errors, nearest = errors.minimum(to_new), nearest.where(errors <= to_new, size)
        return tiles.index_copy_(0, cells, nearest)

    def nearest(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """The squared error of each patch's nearest entry, and that entry."""
        size = int(self.size)
        nearest = torch.addmm(self.squares[:size], patches, self.entries[:size].T, alpha=-2).argmin(-1)
        return (patches - self.entries.index_select(0, nearest)).square().sum(-1), nearest

    def cut(self, frames: Tensor) -> Tensor:
        """(frames, cells, values). A frame that is no whole number of tiles is filled up with black."""
        (rows, columns), side = self.grid, self.side
        padded = F.pad(frames, (0, 0, 0, columns * side - self.shape[1], 0, rows * side - self.shape[0]))
        return padded.reshape(len(frames), rows, side, columns, -1).transpose(2, 3).reshape(len(frames), self.width, -1)

    def draw(self, tiles: Tensor) -> Tensor:
        """The frames of (..., cells) tiles."""
        (rows, columns), side, (height, width, channels) = self.grid, self.side, self.shape
        patches = F.embedding(tiles.long(), self.entries).view(-1, rows, columns, side, side * channels)
        frames = patches.transpose(2, 3).reshape(*tiles.shape[:-1], rows * side, columns * side, channels)
        return frames[..., :height, :width, :]

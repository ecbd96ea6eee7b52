"""What the data has shown so far, in the form that the tile model's networks read it."""

import torch
from torch import Tensor, nn

from workbench.models.tiles.dictionary import Dictionary

OCTAVES, PER_OCTAVE = 16, 4  # rewards are told apart from 2^-16 to 2^16, to within a fifth of their size
REWARD_CLASSES = 4 * OCTAVES * PER_OCTAVE + 3  # the middle one is no reward


class Scene(nn.Module):
    usual: Tensor  # (cells,): each cell's most frequent tile
    activity: Tensor  # (cells,): the share of frames in which it has another
    spontaneous: Tensor  # (cells,): how often it changes with nothing going on near it
    moves: Tensor  # (cells,): whether it has ever been seen to change. In a dream, nothing enters the others
    mean: Tensor  # of the entries' values at the first update
    deviation: Tensor
    reward_sums: Tensor  # by class
    reward_counts: Tensor

    def __init__(self, dictionary: Dictionary) -> None:
        super().__init__()
        cells, values = dictionary.width, dictionary.entries.shape[1]
        self.register_buffer("usual", torch.zeros(cells, dtype=torch.int64))
        self.register_buffer("activity", torch.zeros(cells))
        self.register_buffer("spontaneous", torch.zeros(cells))
        self.register_buffer("moves", torch.zeros(cells, dtype=torch.bool))
        self.register_buffer("mean", torch.zeros(values))
        self.register_buffer("deviation", torch.tensor(255.0))
        self.register_buffer("reward_sums", torch.zeros(REWARD_CLASSES, dtype=torch.float64))
        self.register_buffer("reward_counts", (torch.arange(REWARD_CLASSES) == REWARD_CLASSES // 2).double())

    def fit(self, dictionary: Dictionary, tiles: Tensor, first: bool) -> None:
        """To the (frames, cells) `tiles` of a sample of replay."""
        self.usual.copy_(tiles.cpu().mode(0).values)
        self.activity.copy_((tiles != self.usual).float().mean(0))
        if first:
            entries = dictionary.entries[: int(dictionary.size)]
            self.mean.copy_(entries.mean(0))
            self.deviation.copy_((entries - self.mean).square().mean().sqrt().clamp(min=1))

    def count(self, reward: float) -> None:
        if reward:
            place = int(reward_class(torch.tensor(reward)))
            self.reward_sums[place] += reward
            self.reward_counts[place] += 1

    @property
    def rewards(self) -> Tensor:
        """The mean of the rewards of each class, so a game's few values come back exactly."""
        return (self.reward_sums / self.reward_counts.clamp(min=1)).float()

    @property
    def reward_unit(self) -> Tensor:
        """The mean size of a reward that is not zero."""
        return (self.reward_sums.abs().sum() / (self.reward_counts.sum() - 1)).nan_to_num(1).float()


def reward_class(rewards: Tensor) -> Tensor:
    size = ((rewards.abs().log2().clamp(-OCTAVES, OCTAVES) + OCTAVES) * PER_OCTAVE).round() + 1
    return (rewards.sign() * size).long() + REWARD_CLASSES // 2

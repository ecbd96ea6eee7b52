"""The networks that read a state's features: reward, continuation, critic and actor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.actions import Actions
from workbench.models.distributions import Categorical, Joint, Normal, TwoHot, two_hot_bins
from workbench.models.layers import Layer, Linear, mlp
from workbench.models.sizes import Architecture

ACTOR_SCALE = 0.01  # of the last map, so that the first policy is close to uniform


class TwoHotHead(nn.Module):
    """Predicts one number, at first exactly zero."""

    bins: Tensor

    def __init__(self, sizes: Architecture, layers: int) -> None:
        super().__init__()
        self.mlp = mlp(sizes.features, sizes.units, layers)
        self.out = Linear(sizes.units, sizes.bins, scale=0)
        self.register_buffer("bins", two_hot_bins(sizes.bins), persistent=False)

    def forward(self, features: Tensor) -> TwoHot:
        return self.output(self.mlp(features))

    def output(self, hidden: Tensor) -> TwoHot:
        return TwoHot(self.out(hidden).float(), self.bins)

    @torch.no_grad()
    def predict(self, features: Tensor) -> Tensor:
        return self(features).mean()


class ContinueHead(nn.Sequential):
    """The logit, (..., 1), of an episode going on."""

    def __init__(self, sizes: Architecture) -> None:
        super().__init__(Layer(sizes.features, sizes.units), Linear(sizes.units, 1))

    @property
    def mlp(self) -> list[nn.Module]:
        return [self[0]]

    def output(self, hidden: Tensor) -> Tensor:
        return self[1](hidden).float()


class CategoricalHead(nn.Module):
    def __init__(self, units: int, width: int) -> None:
        super().__init__()
        self.logits = Linear(units, width, ACTOR_SCALE)

    def forward(self, hidden: Tensor) -> Categorical:
        return Categorical(self.logits(hidden).float())


class NormalHead(nn.Module):
    def __init__(self, units: int, width: int) -> None:
        super().__init__()
        self.mean = Linear(units, width, ACTOR_SCALE)
        self.deviation = Linear(units, width, ACTOR_SCALE)

    def forward(self, hidden: Tensor) -> Normal:
        return Normal(self.mean(hidden).float().tanh(), 0.9 * (self.deviation(hidden).float() + 2).sigmoid() + 0.1)


class Actor(nn.Module):
    """Gives a distribution over the agent's action vector, with one head per component."""

    def __init__(self, actions: Actions, sizes: Architecture) -> None:
        super().__init__()
        self.mlp = mlp(sizes.features, sizes.units, sizes.layers)
        self.heads = nn.ModuleList(
            (CategoricalHead if discrete else NormalHead)(sizes.units, width) for discrete, width in actions.components
        )

    def forward(self, features: Tensor) -> Joint:
        return self.output(self.mlp(features))

    def output(self, hidden: Tensor) -> Joint:
        return Joint([head(hidden) for head in self.heads])


def together(features: Tensor, *heads: Any) -> list[Any]:
    """`head(features)` for each head. Their first maps are one product, which reads the wide features only once."""
    maps = [head.mlp[0].map for head in heads]
    mapped = F.linear(features, torch.cat([map.weight for map in maps]), torch.cat([map.bias for map in maps]))
    outputs = []
    for head, hidden in zip(heads, mapped.chunk(len(heads), -1), strict=True):
        first, *rest = head.mlp
        hidden = first.norm(hidden)
        for layer in rest:
            hidden = layer(hidden)
        outputs.append(head.output(hidden))
    return outputs

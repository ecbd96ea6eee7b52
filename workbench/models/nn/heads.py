"""The networks that read a state's features: reward, continuation, critic and actor."""

from collections.abc import Sequence

from torch import Tensor, nn

from workbench.models.nn.distributions import Categorical, Huber, Joint, TanhNormal, TwoHot, symlog, two_hot_bins
from workbench.models.nn.layers import Layer, Output, mlp

ACTOR_SCALE = 0.01  # of the last map, so that the first policy is close to uniform


class TwoHotHead(nn.Module):
    """Predicts one number, at first exactly zero."""

    bins: Tensor

    def __init__(self, width: int, units: int, layers: int, bins: int) -> None:
        super().__init__()
        self.mlp, self.out = mlp(width, units, layers), Output(units, bins, scale=0)
        self.register_buffer("bins", two_hot_bins(bins), persistent=False)

    def forward(self, features: Tensor) -> TwoHot:
        return TwoHot(self.out(self.mlp(features)).float(), self.bins)


def favour_small_bins(model: nn.Module) -> None:
    """Start each two-hot head near 0. Far bins are so large that any weight on them drowns small differences."""
    for head in model.modules():
        if isinstance(head, TwoHotHead):
            head.out.bias.data = -2 * symlog(head.bins).abs()


class HuberHead(nn.Module):
    def __init__(self, width: int, units: int, layers: int) -> None:
        super().__init__()
        self.mlp, self.out = mlp(width, units, layers), Output(units, 1, scale=0)

    def forward(self, features: Tensor) -> Huber:
        return Huber(self.out(self.mlp(features)).float().squeeze(-1))


class ContinueHead(nn.Sequential):
    """The logit, (..., 1), of an episode going on."""

    def __init__(self, width: int, units: int) -> None:
        super().__init__(Layer(width, units), Output(units, 1))


class CategoricalHead(nn.Module):
    def __init__(self, units: int, width: int) -> None:
        super().__init__()
        self.logits = Output(units, width, ACTOR_SCALE)

    def forward(self, hidden: Tensor) -> Categorical:
        return Categorical(self.logits(hidden).float())


class NormalHead(nn.Module):
    def __init__(self, units: int, width: int, least: float, most: float) -> None:
        super().__init__()
        self.mean, self.deviation = Output(units, width, ACTOR_SCALE), Output(units, width, ACTOR_SCALE)
        self.least, self.most = least, most

    def forward(self, hidden: Tensor) -> TanhNormal:
        deviation = (self.most - self.least) * (self.deviation(hidden).float() + 2).sigmoid() + self.least
        return TanhNormal(self.mean(hidden).float(), deviation)


class Actor(nn.Module):
    """Gives a distribution over the agent's action vector, with a head for each (is it discrete, width) component."""

    def __init__(
        self, width: int, units: int, layers: int, components: Sequence[tuple[bool, int]], std: tuple[float, float]
    ) -> None:
        super().__init__()
        self.mlp = mlp(width, units, layers)
        self.heads = nn.ModuleList(
            CategoricalHead(units, size) if discrete else NormalHead(units, size, *std) for discrete, size in components
        )

    def forward(self, features: Tensor) -> Joint:
        hidden = self.mlp(features)
        return Joint([head(hidden) for head in self.heads])

"""The networks that read a state's features: reward, continuation, legal actions, critic and actor."""

from torch import Tensor, nn

from workbench.models.actions import Actions
from workbench.models.distributions import Categorical, Joint, Normal, TwoHot, symlog, two_hot_bins
from workbench.models.layers import Layer, Output, mlp
from workbench.settings import Settings

ACTOR_SCALE = 0.01  # of the last map, so that the first policy is close to uniform
LEGAL_FROM = -2.0  # a logit, about 12%: an action that is legal only now and then must still be learnt about


class TwoHotHead(nn.Module):
    """Predicts one number, at first exactly zero."""

    bins: Tensor

    def __init__(self, width: int, sizes: Settings, layers: int = 1) -> None:
        super().__init__()
        self.mlp = mlp(width, sizes.units, layers)
        self.out = Output(sizes.units, sizes.bins, scale=0)
        self.register_buffer("bins", two_hot_bins(sizes.bins), persistent=False)
        if sizes.reward_gain:
            self.favour_the_centre()

    def favour_the_centre(self) -> None:
        """Far bins are so large that any weight on them drowns small differences in noise."""
        self.out.bias.data = -2 * symlog(self.bins).abs()

    def forward(self, features: Tensor) -> TwoHot:
        return TwoHot(self.out(self.mlp(features)).float(), self.bins)


class ContinueHead(nn.Sequential):
    """The logit, (..., 1), of an episode going on."""

    def __init__(self, width: int, sizes: Settings) -> None:
        super().__init__(Layer(width, sizes.units), Output(sizes.units, 1))


class LegalHead(nn.Module):
    """The logit of each choice being legal, from the last `width` features. At first, all count as legal."""

    def __init__(self, width: int, units: int, actions: int) -> None:
        super().__init__()
        self.width, self.layer, self.out = width, Layer(width, units), Output(units, actions, scale=0)

    def forward(self, features: Tensor) -> Tensor:
        return self.out(self.layer(features[..., -self.width :])).float()


class CategoricalHead(nn.Module):
    def __init__(self, units: int, width: int) -> None:
        super().__init__()
        self.logits = Output(units, width, ACTOR_SCALE)

    def forward(self, hidden: Tensor) -> Categorical:
        return Categorical(self.logits(hidden).float())


class NormalHead(nn.Module):
    def __init__(self, units: int, width: int) -> None:
        super().__init__()
        self.mean = Output(units, width, ACTOR_SCALE)
        self.deviation = Output(units, width, ACTOR_SCALE)

    def forward(self, hidden: Tensor) -> Normal:
        return Normal(self.mean(hidden).float().tanh(), 0.9 * (self.deviation(hidden).float() + 2).sigmoid() + 0.1)


class Actor(nn.Module):
    """Gives a distribution over the agent's action vector, with one head per component."""

    def __init__(self, width: int, sizes: Settings, actions: Actions) -> None:
        super().__init__()
        self.mlp = mlp(width, sizes.units, sizes.layers)
        self.heads = nn.ModuleList(
            (CategoricalHead if discrete else NormalHead)(sizes.units, size) for discrete, size in actions.components
        )

    def forward(self, features: Tensor) -> Joint:
        hidden = self.mlp(features)
        return Joint([head(hidden) for head in self.heads])

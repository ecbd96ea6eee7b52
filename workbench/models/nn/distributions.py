"""The distributions that the networks output. Equation numbers are those of arXiv:2301.04104v2."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workbench.models import rng

LARGEST_BIN = math.expm1(20)  # of the two-hot heads


def symlog(x: Tensor) -> Tensor:
    """Equation 9."""
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


def sample_one_hot(probs: Tensor) -> Tensor:
    """Over the last axis, by inverting the cumulative distribution."""
    if rng.takes_mode():
        return torch.zeros_like(probs).scatter(-1, probs.argmax(-1, keepdim=True), 1.0)
    point = rng.uniform((*probs.shape[:-1], 1), probs.device)
    index = probs.detach()[..., :-1].cumsum(-1).le_(point).sum(-1, keepdim=True).long()
    return probs.new_zeros(probs.shape).scatter_(-1, index, 1.0)


def sample_normal(mean: Tensor, deviation: Tensor) -> Tensor:
    if rng.takes_mode():
        return mean
    if torch.compiler.is_exporting():  # ONNX has no erfinv
        return mean + deviation * torch.randn_like(mean)
    return mean + deviation * math.sqrt(2) * (2 * rng.uniform(mean.shape, mean.device) - (1 - 2**-24)).erfinv()


class LatentProbs(nn.Module):
    """Flat logits to (..., stoch, classes) probabilities, of which a share `unimix` is uniform."""

    def __init__(self, classes: int, unimix: float) -> None:
        super().__init__()
        self.classes, self.unimix = classes, unimix

    def forward(self, logits: Tensor) -> Tensor:
        probs = logits.float().unflatten(-1, (-1, self.classes)).mT.softmax(-2).mT  # a CPU is slow on a short last axis
        return (1 - self.unimix) * probs + (self.unimix / self.classes or 1e-20)  # never 0, whose log the KL takes


def sample_latent(probs: Tensor) -> Tensor:
    """Flattened one-hot samples, through which the gradient passes straight to the probabilities."""
    sample = sample_one_hot(probs)
    return (sample + (probs - probs.detach()) if probs.requires_grad else sample).flatten(-2)


def kl(p: Tensor, q: Tensor) -> Tensor:
    """KL(p ‖ q) between (..., stoch, classes) probabilities, summed over the latents."""
    return (p * (p.log() - q.log())).sum((-2, -1))


def two_hot_bins(count: int) -> Tensor:
    """symexp(linspace(-20, 20, count)), built from one half so that it is exactly symmetric."""
    negative = symexp(torch.linspace(-20, 0, count // 2 + 1))
    return torch.cat([negative, -negative[:-1].flip(0)])


class TwoHot:
    """A distribution over fixed bins that stands for one number."""

    def __init__(self, logits: Tensor, bins: Tensor) -> None:
        self.logits, self.bins = logits, bins

    def mean(self) -> Tensor:
        """Equation 10. Mirrored bins are paired first, so uniform logits give exactly 0."""
        probs, half = self.logits.softmax(-1), len(self.bins) // 2
        return probs[..., :half].flip(-1).sub_(probs[..., half + 1 :]).mul_(-self.bins[half + 1 :]).sum(-1)

    def loss(self, *targets: Tensor) -> Tensor:
        """Equation 11, summed over `targets`. Each is shared between its two neighbouring bins."""
        target = torch.stack(targets, -1).detach()
        above = torch.searchsorted(self.bins, target).clamp(1, len(self.bins) - 1)
        below = above - 1
        share = ((target - self.bins[below]) / (self.bins[above] - self.bins[below])).clamp(0, 1)
        log_probs = self.logits.log_softmax(-1).gather(-1, torch.cat([below, above], -1))
        return -(torch.cat([1 - share, share], -1) * log_probs).sum(-1)


class Huber:
    """One number, learnt by the authors' soft Huber loss."""

    def __init__(self, value: Tensor) -> None:
        self.value = value

    def mean(self) -> Tensor:
        return self.value

    def loss(self, *targets: Tensor) -> Tensor:
        errors = torch.stack(targets, -1).detach() - self.value[..., None]
        return ((errors.square() + 1).sqrt() - 1).sum(-1)


class Categorical:
    """One discrete action, as a one-hot vector."""

    def __init__(self, logits: Tensor) -> None:
        self.log_probs = logits.log_softmax(-1)
        self.width = logits.shape[-1]

    def sample(self) -> Tensor:
        return sample_one_hot(self.log_probs.exp())

    def mode(self) -> Tensor:
        return torch.zeros_like(self.log_probs).scatter_(-1, self.log_probs.argmax(-1, keepdim=True), 1.0)

    def log_prob(self, action: Tensor) -> Tensor:
        return (action * self.log_probs).sum(-1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)


class Masked(Categorical):
    """`choice` among the `legal` classes alone."""

    def __init__(self, choice: Categorical, legal: Tensor) -> None:
        self.legal = legal
        super().__init__(choice.log_probs.clamp(min=-1e3).where(self.legal, -1e4))

    def sample(self) -> Tensor:
        """Rounding in the cumulative sum can land on a class of probability 0, about once in ten million draws."""
        drawn = super().sample()
        return drawn.where((drawn * self.legal).sum(-1, keepdim=True) > 0, self.mode())


class Continuous:
    """A vector of continuous actions, from a torch distribution. Samples are not clipped here."""

    def __init__(self, distribution: torch.distributions.Distribution) -> None:
        self.distribution, self.width = distribution, (*distribution.batch_shape, *distribution.event_shape)[-1]

    def sample(self) -> Tensor:
        """`Normal.sample` reads a value on the host before torch 2.14, which a CUDA graph cannot."""
        with torch.no_grad():
            return self.distribution.rsample() if self.distribution.has_rsample else self.distribution.sample()

    def mode(self) -> Tensor:
        return self.distribution.mode

    def log_prob(self, action: Tensor) -> Tensor:
        return self._summed(self.distribution.log_prob(action))

    def entropy(self) -> Tensor:
        return self._summed(self.distribution.entropy())

    def _summed(self, values: Tensor) -> Tensor:
        return values if self.distribution.event_shape else values.sum(-1)


class TanhNormal(Continuous):
    """A normal whose mean has gone through tanh."""

    def __init__(self, before_tanh: Tensor, deviation: Tensor) -> None:
        self.before_tanh, self.mean, self.deviation = before_tanh, before_tanh.tanh(), deviation
        super().__init__(torch.distributions.Normal(self.mean, deviation, validate_args=False))

    def sample(self) -> Tensor:
        return sample_normal(self.mean, self.deviation)


class Joint:
    """Independent action components, side by side in one vector."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts

    @classmethod
    def of(cls, result: Any, components: Sequence[tuple[bool, int]], batch: Sequence[int]) -> "Joint":
        """From a user's torch distribution for each of the action's `components`: (is it discrete, width)."""
        given = result if isinstance(result, list | tuple) else [result]
        expected = [("categorical" if discrete else "continuous", (*batch, size)) for discrete, size in components]
        if (found := [_kind_and_shape(one) for one in given]) != expected:
            raise ValueError(
                "Your actor must return a torch.distributions.Distribution for each part of the action, in a list if "
                f"there are several. Expected {expected}, not {found}."
            )
        pairs = zip(given, components, strict=True)
        return cls([Categorical(one.logits.float()) if discrete else Continuous(one) for one, (discrete, _) in pairs])

    def masked(self, legal: Tensor, taken: Tensor | None = None) -> "Joint":
        """`legal` is like an action, with True at each class that may be chosen. So may that of `taken`."""
        parts, end = [], 0
        for part in self.parts:
            places, end = slice(end, end + part.width), end + part.width
            if isinstance(part, Categorical):
                allowed = legal[..., places] | ~legal[..., places].any(-1, keepdim=True)  # all, if none is
                part = Masked(part, allowed if taken is None else allowed | (taken[..., places] > 0))
            parts.append(part)
        return Joint(parts)

    def sample(self) -> Tensor:
        return torch.cat([part.sample() for part in self.parts], -1)

    def mode(self) -> Tensor:
        return torch.cat([part.mode() for part in self.parts], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        pieces = action.split([part.width for part in self.parts], -1)
        return torch.stack([part.log_prob(piece) for part, piece in zip(self.parts, pieces, strict=True)]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)


class Uniform(Continuous):
    def __init__(self, ones: Tensor) -> None:
        super().__init__(torch.distributions.Uniform(-ones, ones, validate_args=False))
        self.ones = ones

    def sample(self) -> Tensor:
        return 2 * rng.uniform(self.ones.shape, self.ones.device) - 1


def uniform_policy(components: Sequence[tuple[bool, int]], features: Tensor) -> Joint:
    """Random play, for each row of `features`."""
    parts: list[Any] = []
    for discrete, width in components:
        one = features.new_ones(*features.shape[:-1], width)
        parts.append(Categorical(one) if discrete else Uniform(one))
    return Joint(parts)


def _kind_and_shape(one: Any) -> tuple[str, Any]:
    if isinstance(one, torch.distributions.Categorical | torch.distributions.OneHotCategorical):
        return "categorical", tuple(one.param_shape)
    if isinstance(one, torch.distributions.Distribution):
        return "continuous", (*one.batch_shape, *one.event_shape)
    return type(one).__name__, None

"""With `reward_gain`: rewards, values and advantages in units that are taken from the task. The paper has none.

Its two-hot bins suit any reward from about 1 upwards, and none that is far smaller or that varies little about a large
mean. Here the bins count from a centre, in units of a typical reward.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.dreamer import DreamerV3
from workbench.models.nn.heads import favour_small_bins
from workbench.models.quick.settings import QuickSettings
from workbench.models.sequences import Batch, Terms

CENTRE_RATE = 0.5  # the share of the critic's mean error that its centre takes up in each update
SPREAD_RATE = 0.05  # of the running deviation of advantages
LEAST_SPREAD = 0.05  # in units. Smaller advantages are mostly the networks' noise, and leave the actor to explore
FAR = 1e5  # units from the centre, at which a reward has the units measured again
MISFIT = 20  # the factor by which the units that came with loaded weights may be off


class InUnits(nn.Module):
    """A head that learns (x − centre) / unit, and takes and gives x."""

    centre: Tensor
    unit: Tensor

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head
        self.register_buffer("centre", torch.zeros(()))
        self.register_buffer("unit", torch.ones(()))

    def forward(self, *inputs: Tensor) -> "Scaled":
        return Scaled(self.head(*inputs), self)

    def standardised(self, value: Tensor) -> Tensor:
        return (value - self.centre) / self.unit


class Scaled:
    def __init__(self, prediction: Any, units: InUnits) -> None:
        self.prediction, self.units = prediction, units

    def mean(self) -> Tensor:
        return self.units.centre + self.units.unit * self.prediction.mean()

    def loss(self, *targets: Tensor) -> Tensor:
        return self.prediction.loss(*map(self.units.standardised, targets))


def measure(rewards: Tensor) -> tuple[float, float]:
    """The usual reward, and a typical size of a reward or of its difference from that, whichever is smaller."""
    centre = rewards.median()
    distances = (rewards - centre).abs()
    sizes = [float(x[x > 0].quantile(0.75)) for x in (rewards.abs(), distances) if x.any()]
    return float(centre), max(min(sizes, default=1), 10 * float(distances.max()) / FAR)


class InTaskUnits(DreamerV3):
    """Its continue head learns the plain chance of going on, since noise about γ would hide a rare ending."""

    settings: QuickSettings
    reward_varies: Tensor
    advantage_spread: Tensor

    def __init__(self, *arguments: Any, **own: Any) -> None:
        super().__init__(*arguments, **own)
        if self.settings.reward_gain:
            favour_small_bins(self)
            self.reward, self.critic, self.slow_critic = map(InUnits, (self.reward, self.critic, self.slow_critic))
            self.register_buffer("reward_varies", torch.tensor(False))
            self.register_buffer("advantage_spread", torch.zeros(()))

    def calibrate(self, replay: Any, batch: Batch, updates: int) -> None:
        """Measure at the first update, once a reward differs from the others, and when a batch's rewards go far."""
        super().calibrate(replay, batch, updates)
        if not self.settings.reward_gain:
            return
        head, rewards = self.reward, batch.reward[~batch.is_first]
        outgrown = bool((head.standardised(rewards).abs() > FAR * self.reward_varies).any())
        if updates and not outgrown:
            return
        recent = torch.from_numpy(replay.latest("reward")[~replay.latest("is_first")])
        if not len(recent := torch.cat([recent, rewards.cpu()]).double()):
            return
        centre, unit = measure(recent)
        fits = 1 / MISFIT < unit / head.unit < MISFIT and abs(centre - head.centre) < MISFIT * unit
        if outgrown or not (fits and self.reward_varies):
            head.centre.fill_(centre)
            head.unit.fill_(unit)
            self.reward_varies.fill_(bool((recent != centre).any()))
            self.advantage_spread.zero_()
            for critic in self.critic, self.slow_critic:
                critic.centre.mul_(1 if updates else 0)
                critic.unit.fill_(unit * abs(self.settings.reward_scale) or 1)

    def reward_loss(self, features: Tensor, batch: Batch) -> Tensor:
        """The 0 that stands for a first step's reward may lie far from any real one."""
        loss, gain = super().reward_loss(features, batch), self.settings.reward_gain
        return gain * loss * ~batch.is_first if gain else loss

    def continue_loss(self, features: Tensor, batch: Batch) -> Tensor:
        if not (gain := self.settings.reward_gain):
            return super().continue_loss(features, batch)
        logits = self.continues(features).squeeze(-1).float()
        return gain * F.binary_cross_entropy_with_logits(logits, 1.0 * ~batch.is_terminal, reduction="none")

    def predict_discount(self, features: Tensor) -> Tensor:
        return super().predict_discount(features) * (self.settings.discount if self.settings.reward_gain else 1)

    def predict_continue(self, features: Tensor) -> Tensor:
        return super().predict_discount(features) if self.settings.reward_gain else super().predict_continue(features)

    def normalise(self, advantage: Tensor, returns: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Terms]:
        """By the advantages' own deviation: the range of returns leaves the actor too random where games are long.

        The critic's centre follows the values, so that its finest bins are where they are.
        """
        if not self.settings.reward_gain:
            return super().normalise(advantage, returns, weight)
        total = weight.sum().clamp(min=1e-6)
        error = (weight * advantage).sum() / total
        advantage, critic, before = advantage - error, self.critic, self.advantage_spread
        now = ((weight * (advantage / critic.unit).square()).sum() / total).sqrt()
        spread = before.lerp(now, SPREAD_RATE).where(before > 0, now)
        statistics = {"advantage_spread": spread, "critic.centre": critic.centre + CENTRE_RATE * error}
        return advantage, spread.clamp(min=LEAST_SPREAD) * critic.unit, statistics

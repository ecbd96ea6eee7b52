"""With `reward_gain`: rewards, values and advantages in units that are taken from the task. The paper has none.

Its two-hot bins suit any reward from about 1 upwards, and none that is far smaller or that varies little about a large
mean. Here the bins count from a centre, in units of a typical reward.
"""

from typing import Any

import torch
from torch import Tensor, nn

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

    def forward(self, features: Tensor) -> "Scaled":
        return Scaled(self.head(features), self)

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


def keep_in_units(agent: Any, replay: Any, rewards: Tensor, first: bool) -> None:
    """Measure at the `first` update, once a reward differs from the others, and when a batch's `rewards` go far."""
    head = agent.reward
    outgrown = bool((head.standardised(rewards).abs() > FAR * agent.reward_varies).any())
    if not (first or outgrown):
        return
    recent = torch.from_numpy(replay.latest("reward")[~replay.latest("is_first")])
    if not len(recent := torch.cat([recent, rewards.cpu()]).double()):
        return
    centre, unit = measure(recent)
    fits = 1 / MISFIT < unit / head.unit < MISFIT and abs(centre - head.centre) < MISFIT * unit
    if outgrown or not (fits and agent.reward_varies):
        head.centre.fill_(centre)
        head.unit.fill_(unit)
        agent.reward_varies.fill_(bool((recent != centre).any()))
        agent.advantage_spread.zero_()
        for critic in agent.critic, agent.slow_critic:
            critic.centre.mul_(0 if first else 1)
            critic.unit.fill_(unit * abs(agent.settings.reward_scale) or 1)


def standardise_advantage(agent: Any, advantage: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """In place of equation 7: the centred advantage, what to divide it by, and the next running statistics.

    The range of returns says little of how much one action matters, so dividing by it leaves the actor too random where
    games are long. The critic's centre follows the values, so that its finest bins are where they are.
    """
    total = weight.sum().clamp(min=1e-6)
    error = (weight * advantage).sum() / total
    advantage, critic, before = advantage - error, agent.critic, agent.advantage_spread
    now = ((weight * (advantage / critic.unit).square()).sum() / total).sqrt()
    spread = before.lerp(now, SPREAD_RATE).where(before > 0, now)
    statistics = {"advantage_spread": spread, "critic.centre": critic.centre + CENTRE_RATE * error}
    return advantage, spread.clamp(min=LEAST_SPREAD) * critic.unit, statistics

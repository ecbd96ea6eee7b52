"""With `action_critic`, the critic values continuous actions, and the actor follows its slope.

REINFORCE needs thousands of imagined steps to tell which way a torque should go, and a slope tells it from one state.
Such a critic can also learn from real steps, whoever chose their actions.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from workbench.models import parts
from workbench.models.base import Losses, Rate
from workbench.models.dreamer import DreamerV3
from workbench.models.dreamer.returns import lambda_return
from workbench.models.nn.distributions import Huber, sample_normal
from workbench.models.nn.heads import Actor
from workbench.models.nn.layers import Output, keep_magnitude, mlp
from workbench.models.quick.settings import QuickSettings
from workbench.models.quick.units import CENTRE_RATE
from workbench.models.sequences import Batch, State, clipped, each

TARGET_NOISE = 0.3  # the share of the actor's deviation with which a state is valued
SATURATION_COST = 0.01  # of the square of the actor's mean before tanh, where the slope would vanish
UNIT_RATE, OF_RETURNS, OF_REWARDS = 0.02, 0.2, 5.0  # the critic's unit follows the larger of these times their spreads
CRITIC_SHARE = 0.5  # of the learning rate


class ActionCritic(nn.Module):
    def __init__(self, width: int, units: int, layers: int, actions: int) -> None:
        super().__init__()
        self.mlp: Any = mlp(width + actions, units, layers)
        self.out = Output(units, 1, scale=0)
        keep_magnitude(self.mlp[0], 0.5)

    def forward(self, features: Tensor, action: Tensor) -> Huber:
        return Huber(self.out(self.mlp(torch.cat([features, action], -1))).float().squeeze(-1))


class WithoutLatents(nn.Module):
    """A head that skips the features from `first` to `end`. Beside carried keys alone, the latents are mostly noise."""

    def __init__(self, head: nn.Module, first: int, end: int) -> None:
        super().__init__()
        self.head, self.first, self.end = head, first, end

    def forward(self, features: Tensor, *arguments: Tensor) -> Any:
        return self.head(torch.cat([features[..., : self.first], features[..., self.end :]], -1), *arguments)


class WithGradientSize(torch.autograd.Function):
    """The identity, whose gradient is scaled to a root mean square of `size`. So one entropy suits all rewards."""

    @staticmethod
    def forward(context: Any, values: Tensor, size: float) -> Tensor:
        context.size = size
        return values.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.size * gradients[0] / (gradients[0].square().mean().sqrt() + 1e-20), None


class ValuingActions(DreamerV3):
    settings: QuickSettings
    action_weights: ClassVar[tuple[str, ...]] = ("actor.head.heads", "critic.head.head")
    value_unit: Tensor  # that the critic's is moving towards

    def make_actor(self, own: nn.Module | None) -> Any:
        s, components = self.settings, self.actions.components
        if not s.action_critic:
            return super().make_actor(own)
        if not s.reward_gain or {"actor", "critic"} & set(self.own) or any(discrete for discrete, _ in components):
            raise ValueError(
                "action_critic needs continuous actions, a reward_gain, and the package's actor and critic."
            )
        return self._reading(Actor, s.layers, components, (s.min_std, s.max_std))

    def make_critic(self, own: nn.Module | None) -> Any:
        if not self.settings.action_critic:
            return super().make_critic(own)
        self.register_buffer("value_unit", torch.ones(()))
        return self._reading(ActionCritic, self.settings.layers, self.actions.width)

    def _reading(self, kind: Any, *arguments: Any) -> nn.Module:
        s = self.settings
        end = s.features if len(self.carried) == len(self.observations.keys) else s.deter
        return WithoutLatents(kind(self.width - (end - s.deter), 2 * s.units, *arguments), s.deter, end)

    def predict_value(self, features: Tensor) -> Tensor:
        if not self.settings.action_critic:
            return super().predict_value(features)
        return self.critic(features, self.actor(features).mode()).mean()

    def actor_critic_losses(self, batch: Batch, states: State, replayed: Tensor) -> Losses:
        s = self.settings
        if not s.action_critic:
            return super().actor_critic_losses(batch, states, replayed)
        real, usable = replayed.detach(), ~batch.is_last[:, :-1]
        policy = self.actor(real)
        mean, deviation = (torch.cat([getattr(x, name) for x in policy.parts], -1) for name in ("mean", "deviation"))

        # The critic learns the λ-returns of real steps, and of the first step of each dream.
        with torch.no_grad():
            value = self.slow_critic(real, clipped(sample_normal(mean, TARGET_NOISE * deviation))).mean()
            last = slice(-(s.imagine_last or 0), None)
            dreamt = self._dream(each(states, lambda x: x[:, last].flatten(0, 1)))
            taken = real[:, :-1], clipped(batch.action[:, 1:]), self.replayed_returns(real, batch, value)
            features, actions, returns = (torch.cat([x.flatten(0, 1), y]) for x, y in zip(taken, dreamt, strict=False))
            shares = (s.real_share, usable), (1 - s.real_share, ~batch.is_terminal[:, last])
            weight = torch.cat([share * x.flatten() / x.sum().clamp(min=1) for share, x in shares])
        critic = self.critic(features, actions)

        # The actor climbs the slow critic, which takes no gradient. Clipping an action lets the slope through.
        action = WithGradientSize.apply(
            sample_normal(mean, deviation), self.loss_scale("policy") / batch.reward.numel()
        )
        worth = self.slow_critic(real, action + (clipped(action) - action).detach()).prediction.mean()
        saturation = torch.cat([part.before_tanh for part in policy.parts], -1).square().sum(-1)
        entropy = policy.entropy()

        terms = {
            "policy": SATURATION_COST * saturation - s.entropy * entropy - worth,
            "value": (weight * critic.loss(returns)).sum(),
        }
        metrics = {
            "entropy": entropy.detach().mean(),
            "imagined_return": dreamt[2].mean(),
            "return_scale": self.critic.unit.clone(),
        }
        if self.extra_reward is not None:
            metrics["extra_reward"] = dreamt[3].mean()
        spread = (OF_RETURNS * returns.std()).maximum(OF_REWARDS * dreamt[4].std())
        statistics = {
            "critic.centre": self.critic.centre + CENTRE_RATE * (weight * (returns - critic.mean().detach())).sum(),
            "value_unit": spread.maximum(self.reward.unit * (abs(s.reward_scale) or 1)),
        }
        return Losses(terms, states, metrics, statistics)

    def _dream(self, starts: State) -> tuple[Tensor, ...]:
        """The first features and actions of a dream from each, and their returns. Also its extra and whole rewards."""
        s = self.settings
        features, actions = self.imagine_sequence(starts, s.horizon)
        bonus = parts.extra_reward(self, features[:-1], actions)
        reward = s.reward_scale * self.predict_reward(features[1:]) + bonus
        calm = [sample_normal(x.mean, TARGET_NOISE * x.deviation) for x in self.actor(features[1:]).parts]
        value = self.slow_critic(features[1:], clipped(torch.cat(calm, -1))).mean()
        returns = lambda_return(
            reward, self.predict_discount(features[1:]), value, torch.full_like(value, s.return_lambda)
        )
        return features[0], clipped(actions[0]), returns[0], bonus, reward

    def after_update(self, applied: Tensor) -> None:
        """Units from random play become too small, so the critic's follows. Its values stay as they are."""
        if self.settings.action_critic and self.loss_scale("value") and self.critic.head.head.out.weight.requires_grad:
            factor = 1 + applied * UNIT_RATE * (self.value_unit / self.critic.unit - 1)
            self.critic.unit.mul_(factor)
            for critic in self.critic, self.slow_critic:
                for weight in critic.head.head.out.parameters():
                    weight.div_(factor)
        super().after_update(applied)

    def rates(self) -> dict[str, Rate]:
        rates = super().rates()
        critic = [name for name in rates if name.startswith("critic.") and self.settings.action_critic]
        return rates | {name: rates[name]._replace(share=CRITIC_SHARE) for name in critic}

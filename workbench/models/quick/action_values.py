"""With `action_critic`, the critic values actions, and the actor learns from it which are better.

REINFORCE needs thousands of imagined steps to tell which way a torque should go, and a slope tells it from one state.
Nor does it learn of a choice that the actor has given up. Such a critic values every choice, and can learn from real
steps too, whoever took them.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from workbench.models import parts
from workbench.models.base import Losses
from workbench.models.dreamer import DreamerV3
from workbench.models.dreamer.returns import lambda_return
from workbench.models.nn.distributions import Categorical, Joint, TanhNormal, sample_normal, uniform_policy
from workbench.models.nn.heads import Actor
from workbench.models.nn.layers import Output, keep_magnitude, mlp
from workbench.models.quick.settings import QuickSettings
from workbench.models.quick.units import CENTRE_RATE, LEAST_SPREAD
from workbench.models.sequences import Batch, State, clipped, each

STEADY = 0.3  # the share of the actor's spread with which a state is valued, and with which it plays outside training
SATURATION_COST = 0.01  # of the square of the actor's mean before tanh, where the slope would vanish
UNIT_RATE, OF_RETURNS, OF_REWARDS = 0.02, 0.2, 5.0  # the critic's unit follows the larger of these times their spreads
ADVANTAGE_RATE = 0.3  # multiplies their outputs. They are smaller than values, and would drown in the optimiser's noise


class ActionValue:
    def __init__(self, base: Tensor, advantages: Tensor, action: Tensor) -> None:
        """The `advantages` are like an action, and hold what each discrete choice adds."""
        self.value, self.advantages = base + (advantages * action).sum(-1), advantages

    def mean(self) -> Tensor:
        return self.value

    def loss(self, target: Tensor) -> Tensor:
        """Squared, since any gentler loss would make light of a rare ending."""
        return (self.value - target).square() / 2


class ActionCritic(nn.Module):
    """It reads an action's continuous parts, and has an output for each discrete choice. Those may be chances."""

    is_discrete: Tensor
    centring: Tensor  # takes each discrete part's mean off its advantages, and leaves none for other parts

    def __init__(self, width: int, units: int, layers: int, components: Sequence[tuple[bool, int]]) -> None:
        super().__init__()
        is_discrete = torch.tensor([discrete for discrete, size in components for _ in range(size)])
        self.register_buffer("is_discrete", is_discrete, persistent=False)
        blocks = [discrete * (torch.eye(size) - 1 / size) for discrete, size in components]
        self.register_buffer("centring", torch.block_diag(*blocks), persistent=False)
        self.mlp: Any = mlp(width + len(is_discrete), units, layers)
        self.out = Output(units, 1 + len(is_discrete), scale=0)
        keep_magnitude(self.mlp[0], 0.5)

    def forward(self, features: Tensor, action: Tensor) -> ActionValue:
        outputs = self.out(self.mlp(torch.cat([features, action * ~self.is_discrete], -1))).float()
        return ActionValue(outputs[..., 0], ADVANTAGE_RATE * outputs[..., 1:] @ self.centring, action)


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
        s = self.settings
        if not s.action_critic:
            return super().make_actor(own)
        if not s.reward_gain or {"actor", "critic"} & set(self.own):
            raise ValueError("action_critic needs a reward_gain, and the package's actor and critic.")
        return self._reading(Actor, s.layers, self.actions.components, (s.min_std, s.max_std))

    def make_critic(self, own: nn.Module | None) -> Any:
        if not self.settings.action_critic:
            return super().make_critic(own)
        self.register_buffer("value_unit", torch.ones(()))
        return self._reading(ActionCritic, self.settings.layers, self.actions.components)

    def _reading(self, kind: Any, *arguments: Any) -> nn.Module:
        s = self.settings
        end = s.features if len(self.carried) == len(self.observations.keys) else s.deter
        return WithoutLatents(kind(self.width - (end - s.deter), 2 * s.units, *arguments), s.deter, end)

    def choices(self, features: Tensor, mask: Tensor | None = None) -> Joint:
        """The actor's spread is there to explore. The critic has not reckoned with it, so other play has less."""
        if not self.settings.action_critic:
            return super().choices(features, mask)
        return self.masked(Joint([narrowed(part) for part in self.actor(features).parts]), features, mask, None)

    def exploring(self, features: Tensor, mask: Tensor | None) -> Joint:
        return super().choices(features, mask)

    def predict_value(self, features: Tensor) -> Tensor:
        if not self.settings.action_critic:
            return super().predict_value(features)
        return self.critic(features, typical(self.policy(features), 0)).mean()

    def actor_critic_losses(self, batch: Batch, states: State, replayed: Tensor) -> Losses:
        s = self.settings
        if not s.action_critic:
            return super().actor_critic_losses(batch, states, replayed)
        real, last = replayed.detach(), slice(-(s.imagine_last or 0), None)
        policy = self.policy(real, batch.mask)

        # The critic learns the λ-returns of real steps, and of the first step of each dream.
        with torch.no_grad():
            value = self.slow_critic(real, typical(policy, STEADY))
            real_returns = self.replayed_returns(real, batch, value.mean(), _agreement(policy, batch.action))
            anything = self.masked(uniform_policy(self.actions.components, real), real, batch.mask, None)
            tried = anything.sample()[:, last].flatten(0, 1)  # a dream's first action, so that none is forgotten
            dreamt_returns, rewards, bonus = self._dream(each(states, lambda x: x[:, last].flatten(0, 1)), tried)
            features = torch.cat([real[:, :-1].flatten(0, 1), real[:, last].flatten(0, 1)])
            actions = clipped(torch.cat([batch.action[:, 1:].flatten(0, 1), tried]))
            returns = torch.cat([real_returns.flatten(), dreamt_returns])
            shares = (s.real_share, ~batch.is_last[:, :-1]), (1 - s.real_share, ~batch.is_terminal[:, last])
            weight = torch.cat([share * usable.flatten() / usable.sum().clamp(min=1) for share, usable in shares])
        critic = self.critic(features, actions)

        actor_loss = self._slope_loss(policy, real) + self._choice_loss(policy, value.prediction.advantages)
        terms = {"policy": actor_loss * ~batch.is_terminal, "value": (weight * critic.loss(returns)).sum()}
        metrics = {
            "entropy": policy.entropy().detach().mean(),
            "imagined_return": dreamt_returns.mean(),
            "return_scale": self.critic.unit.clone(),
        }
        if self.extra_reward is not None:
            metrics["extra_reward"] = bonus.mean()
        mean = (weight * returns).sum()
        spread = (OF_RETURNS * (weight * (returns - mean).square()).sum().sqrt()).maximum(OF_REWARDS * rewards.std())
        statistics = {
            "critic.centre": self.critic.centre + CENTRE_RATE * (weight * (returns - critic.mean().detach())).sum(),
            "value_unit": spread.maximum(self._reward_unit()),
        }
        return Losses(terms, states, metrics, statistics)

    def _dream(self, state: State, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The returns of a first `action`, if the actor goes on. Also the dreams' whole and extra rewards."""
        s, seen, taken, valued = self.settings, [self.features(state)], [], []
        for step in range(s.horizon):
            taken.append(action)
            state = self.imagine(dict(state), clipped(action))
            seen.append(self.features(state))
            valued.append(typical(policy := self.policy(seen[-1]), STEADY))
            action = policy.sample() if step + 1 < s.horizon else action
        features = torch.stack(seen)
        bonus = parts.extra_reward(self, features[:-1], torch.stack(taken))
        reward = s.reward_scale * self.predict_reward(features[1:]) + bonus
        value = self.slow_critic(features[1:], torch.stack(valued)).mean()
        discount = self.predict_discount(features[1:])
        return lambda_return(reward, discount, value, torch.full_like(value, s.return_lambda))[0], reward, bonus

    def _slope_loss(self, policy: Joint, features: Tensor) -> Any:
        """Continuous parts climb the slow critic, which takes no gradient."""
        if not (normals := [part for part in policy.parts if isinstance(part, TanhNormal)]):
            return 0
        action = WithGradientSize.apply(policy.sample(), self.loss_scale("policy") / features[..., 0].numel())
        action = typical(policy, 0).detach().where(self._critic.is_discrete, clipped(action))
        costs = [
            SATURATION_COST * x.before_tanh.square().sum(-1) - self.settings.entropy * x.entropy() for x in normals
        ]
        return sum(costs) - self.slow_critic(features, action).prediction.mean()

    def _choice_loss(self, policy: Joint, advantages: Tensor) -> Any:
        """Discrete parts learn the softmax of their advantages, which is the best policy at that `entropy`."""
        loss: Any = 0
        for part, gains in zip(policy.parts, advantages.split([x.width for x in policy.parts], -1), strict=True):
            if isinstance(part, Categorical):
                legal = getattr(part, "legal", torch.ones_like(gains, dtype=torch.bool))
                gains = (gains - (gains * legal).sum(-1, keepdim=True) / legal.sum(-1, keepdim=True)) * legal
                spread = (gains.square().sum() / legal.sum()).sqrt()
                spread = spread.maximum(LEAST_SPREAD * self._reward_unit() / self.critic.unit)
                logits = gains / (spread * max(self.settings.entropy, 1e-6))
                loss = loss - (logits.where(legal, -torch.inf).softmax(-1) * part.log_probs).sum(-1)
        return loss

    def _reward_unit(self) -> Tensor:
        return self.reward.unit * (abs(self.settings.reward_scale) or 1)

    @property
    def _critic(self) -> ActionCritic:
        return self.critic.head.head

    def after_update(self, applied: Tensor) -> None:
        """Units from random play become too small, so the critic's follows. Its values stay as they are."""
        if self.settings.action_critic and self.loss_scale("value") and self._critic.out.weight.requires_grad:
            factor = 1 + applied * UNIT_RATE * (self.value_unit / self.critic.unit - 1)
            self.critic.unit.mul_(factor)
            for critic in self.critic, self.slow_critic:
                for weight in critic.head.head.out.parameters():
                    weight.div_(factor)
        super().after_update(applied)


def narrowed(part: Any) -> Any:
    if isinstance(part, Categorical):
        return Categorical(part.log_probs / STEADY)
    return TanhNormal(part.before_tanh, STEADY * part.deviation)


def typical(policy: Joint, noise: float) -> Tensor:
    """An action to value: the chances of discrete parts, and the others drawn with that share of their deviation."""

    def one(part: Any) -> Tensor:
        if isinstance(part, Categorical):
            return part.log_probs.exp()
        return clipped(sample_normal(part.mean, noise * part.deviation)) if noise else part.mean

    return torch.cat([one(part) for part in policy.parts], -1)


def _agreement(policy: Joint, actions: Tensor) -> Tensor:
    """(B, T − 1): after each of (B, T) `actions`, the chance that the actor makes the next one's discrete choices.

    What follows a choice that it would not make says nothing of its returns (Precup et al., 2000).
    """
    pairs = zip(policy.parts, actions.roll(-1, 1).split([x.width for x in policy.parts], -1), strict=True)
    logs = [part.log_prob(taken) for part, taken in pairs if isinstance(part, Categorical)]
    return sum(logs, torch.zeros_like(actions[..., 0])).exp()[:, 1:]

"""DreamerV3's losses, in the paper's order: B sequences of T steps, and H imagined steps from each.

Equation numbers are those of arXiv:2301.04104v2.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.models import parts
from workbench.models.actions import Actions
from workbench.models.base import Losses
from workbench.models.dreamer.agent import Agent
from workbench.models.dreamer.returns import by_advantages, by_percentiles, lambda_return
from workbench.models.dreamer.settings import PRESETS, SIZES
from workbench.models.observations import Observations
from workbench.models.sequences import Batch, State, Terms, each, joined


class DreamerV3(Agent):
    presets, sizes = PRESETS, SIZES
    loss_scales = {"rep": 0.1, "repval": 0.3}  # the β of equation 2, and that of the critic on real steps

    @classmethod
    def adapt(
        cls, preset: str, observations: Observations, actions: Actions, given: Mapping[str, Any], recorded: bool
    ) -> dict[str, Any]:
        if preset == "dmc_vision" and not observations.images:
            raise ValueError("dmc_vision learns from pictures, and this observation has none. Add pixels=True.")
        return super().adapt(preset, observations, actions, given, recorded)

    def losses(self, batch: Batch) -> Losses:
        """Everything that one update minimises. No weight or statistic changes here."""
        return self._losses(batch, with_agent=self.has("policy"))

    def _world_losses(self, batch: Batch) -> Losses:
        return self._losses(batch, with_agent=False)

    def _losses(self, batch: Batch, with_agent: bool) -> Losses:
        tokens = self.encoder(batch.observation)
        states, dynamics_terms = self._observe_batch(batch, tokens)
        features = self.sequence_features(states)
        batch = batch._replace(tokens=tokens)
        behaviour = self.actor_critic_losses(batch, states, features) if with_agent else Losses({}, states)
        terms = joined(
            self.prediction_losses(batch, states, features),
            dynamics_terms,
            self.mask_losses(features, batch),
            parts.extra_losses(self, features, batch.with_tokens(tokens)),
            behaviour.terms,
        )
        return behaviour._replace(terms=terms)

    # The world model.

    def prediction_losses(self, batch: Batch, states: State, features: Tensor) -> Terms:
        """The first line of equation 3. Its other two lines are in `RSSM.losses`."""
        terms = self.decoder_losses(features, batch)
        if self.has("predict_reward"):
            terms["rew"] = self.reward_loss(features if self.settings.reward_grad else features.detach(), batch)
        return terms | {"con": self.continue_loss(features, batch)}

    def decoder_losses(self, features: Tensor, batch: Batch) -> Terms:
        """A key whose scale is 0 is drawn from detached features, so that it shapes nothing and can still be seen."""
        keys = [scale.name for scale in self.decoder.scales]
        off = [name for name in keys if not self.loss_scale(f"obs/{name}")]
        shaping = self.decoder(features, batch.observation) if len(off) < len(keys) else {}
        detached = self.decoder(features.detach(), batch.observation) if off else {}
        return {f"obs/{name}": (detached if name in off else shaping)[name] for name in keys}

    def total(self, terms: Terms) -> Tensor:
        """The decoder of such a key learns too, and adds nothing to the total's value."""
        unscaled = [x.mean() for name, x in terms.items() if name.startswith("obs/") and not self.loss_scale(name)]
        return super().total(terms) + sum(loss - loss.detach() for loss in unscaled)

    def reward_loss(self, features: Tensor, batch: Batch) -> Tensor:
        return self.reward(features).loss(batch.reward)

    def continue_loss(self, features: Tensor, batch: Batch) -> Tensor:
        logits, target = self.continues(features).squeeze(-1).float(), self.settings.discount * ~batch.is_terminal
        return F.binary_cross_entropy_with_logits(logits, target, reduction="none")

    # The actor and the critic.

    def actor_critic_losses(self, batch: Batch, states: State, replayed: Tensor) -> Losses:
        """Learning in imagination, from the `states` of the batch. Only "repval" reaches the world model."""
        settings = self.settings
        last = slice(-(settings.imagine_last or 0), None)  # by default, all T steps
        starts, shape = each(states, lambda x: x[:, last].detach()), batch.reward[:, last].shape
        with torch.no_grad():
            rollout = self.imagine_sequence(each(starts, lambda x: x.flatten(0, 1)), settings.horizon)
            features, actions = (x.unflatten(1, shape) for x in rollout)  # (H + 1, B, T, ...) and (H, B, T, ...)
        policy, critic = self.policy(features[:-1], taken=actions), self.critic(features[:-1])

        with torch.no_grad():
            bonus = parts.extra_reward(self, features[:-1], actions)
            reward = settings.reward_scale * self.predict_reward(features[1:]) + bonus
            discount = self.predict_discount(features)  # γ·c
            value = torch.cat([critic.mean(), self.critic(features[-1:]).mean()])
            slow_value = self.slow_critic(features[:-1]).mean()
            weight = discount[:-1].cumprod(0)
            returns = lambda_return(reward, discount[1:], value[1:], torch.full_like(reward, settings.return_lambda))
            advantage, scale, statistics = self.normalise(returns - value[:-1], returns, weight)

        entropy = policy.entropy()
        objective = policy.log_prob(actions) * (advantage / scale) + settings.entropy * entropy  # equation 6
        terms = {
            "policy": (-weight * objective).mean(0),
            "value": (weight * critic.loss(returns, slow_value)).mean(0),  # equation 5, and a pull to the slow critic
        }
        if settings.replays_values:
            terms["repval"] = self.replay_value_loss(replayed[:, last], batch.at(last), returns[0])
        metrics = {"entropy": entropy.detach().mean(), "imagined_return": returns.mean(), "return_scale": scale}
        if self.extra_reward is not None:
            metrics["extra_reward"] = bonus.mean()
        return Losses(terms, states, metrics, statistics)

    def normalise(self, advantage: Tensor, returns: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Terms]:
        """The advantage, what to divide it by, and the next running statistics."""
        if self.settings.return_norm == "percentiles":
            scale, return_range = by_percentiles(returns, self.return_range)
            return advantage, scale, {"return_range": return_range}
        if self.settings.return_norm == "advantages":
            mean, scale, moments = by_advantages(advantage, self.advantage_moments)
            return advantage - mean, scale, {"advantage_moments": moments}
        return advantage, advantage.new_ones(()), {}

    def replay_value_loss(self, features: Tensor, steps: Batch, value: Tensor) -> Tensor:
        """Equation 5 on real steps, with the imagined return from each as its `value`."""
        features = features if self.settings.value_grad else features.detach()
        returns = self.replayed_returns(features, steps, value)
        with torch.no_grad():
            slow_value = self.slow_critic(features.detach()[:, :-1]).mean()
        return ~steps.is_last[:, :-1] * self.critic(features[:, :-1]).loss(returns, slow_value)

    @torch.no_grad()
    def replayed_returns(self, features: Tensor, steps: Batch, value: Tensor, trace: Tensor | float = 1) -> Tensor:
        """The λ-returns, (B, T − 1), of the rewards of real (B, T) `steps` with a `value` each. `trace` scales λ."""
        settings, bonus = self.settings, parts.extra_reward(self, features.detach()[:, :-1], steps.action[:, 1:])
        reward = settings.reward_scale * steps.reward[:, 1:] + bonus
        discount, mix = settings.discount * ~steps.is_terminal[:, 1:], settings.return_lambda * ~steps.is_last[:, 1:]
        return lambda_return(reward.T, discount.T, value[:, 1:].T, (trace * mix).T).T

    def after_update(self, applied: Tensor) -> None:
        """The slow critic moves a little towards the critic."""
        for fast, slow in zip(self.critic.parameters(), self.slow_critic.parameters(), strict=True):
            slow.lerp_(fast, applied * self.settings.slow_rate)
        for statistic, slow_statistic in zip(self.critic.buffers(), self.slow_critic.buffers(), strict=True):
            slow_statistic.copy_(statistic)

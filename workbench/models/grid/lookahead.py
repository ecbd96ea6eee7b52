"""Training the actor by trying actions in the model, in place of the paper's imagined rollouts (docs/grid.md).

REINFORCE needs many imagined steps to average its noise away, and a large state makes each one dear. Here a few
actions are tried from the same state, and the actor moves towards those that turn out best.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.models import rng
from workbench.models.base import Losses
from workbench.models.dreamer import DreamerV3
from workbench.models.dreamer.returns import RATE
from workbench.models.dreamer.settings import DreamerSettings
from workbench.models.nn.distributions import Categorical, Joint, Masked
from workbench.models.parts import extra_reward
from workbench.models.sequences import Batch, State, clipped, each
from workbench.settings import Several, setting

OLD_POLICY_WEIGHT = 0.7  # in the actor's target. Below 1, the actor never stops exploring
TEMPERATURE = 0.5  # of that target, in deviations of the tried actions' values
TRIED_SCALE, REAL_SCALE = 0.3, 0.5  # of the actor's two losses
LOWEST_LOG_PROB = -4.0  # below which an action is not pushed down further
STARTS = 16  # states from which actions are tried
RECENT_STEPS = 4000  # among which the actor's states are drawn, so that their actions are nearly its own


class LookaheadSettings(DreamerSettings):
    tries: Several | None = setting(None, "Train the actor by holding so many actions for horizon steps.", limit=1000)

    def unused(self) -> dict[str, str]:
        return super().unused() | dict.fromkeys(["imagine_last", "return_norm"] if self.tries else [], "tries=None")


class Lookahead(DreamerV3):
    settings_class = LookaheadSettings
    settings: LookaheadSettings
    task_statistics = ("value_spreads",)
    value_spreads: Tensor  # the running deviations of tried values and of real advantages

    def __init__(self, *arguments: Any, **own: Any) -> None:
        super().__init__(*arguments, **own)
        self.register_buffer("value_spreads", torch.zeros(2))

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **keywords: Any) -> Any:
        """The saved agent may have been trained without `tries`."""
        return super().load_state_dict({"value_spreads": self.value_spreads, **state_dict}, *arguments, **keywords)

    def sample(self, replay: Any) -> Any:
        drawn = super().sample(replay)
        if not (self.settings.tries and self.has("policy")):
            return drawn
        recent = _sample_recent(replay, 3 * self.settings.batch_size, min(5, self.settings.batch_length))
        return drawn._replace(batch=drawn.batch._replace(extra=drawn.batch.extra | {"recent": recent}))

    def actor_critic_losses(self, batch: Batch, states: State, replayed: Tensor) -> Losses:
        """The actor learns on the extra "recent", whose states come straight from replay."""
        if not (tries := self.settings.tries):
            return super().actor_critic_losses(batch, states, replayed)
        settings, (recent, recent_states) = self.settings, batch.extra["recent"]
        stored = self.sequence_features(recent_states)
        mask = None if recent.mask is None else recent.mask[:, :-1]
        policy, critic = self.policy(stored[:, :-1], mask, recent.action[:, 1:]), self.critic(stored[:, :-1])
        usable = ~recent.is_last[:, :-1]
        with torch.no_grad():
            value = self.slow_critic(stored.detach()).mean()
            returns = self.replayed_returns(stored, recent, value)
            advantage = (returns - value[:, :-1]) * usable

        first = stored[:STARTS, 0]
        choosing = self.policy(first, None if mask is None else mask[:STARTS, 0])
        with torch.no_grad():
            actions, log_chance = candidates(choosing, tries)
            tried = self.try_out(each(recent_states, lambda x: x[:STARTS, 0]), first, actions)  # (tries, rows)
            now = torch.stack([tried.std(0).mean(), advantage.std()])
            spreads = self.value_spreads.lerp(now, RATE).where(self.value_spreads > 0, now)
            among_tried, among_real = spreads.clamp(min=1e-3 * getattr(self.critic, "unit", 1))
        log_probs = torch.stack([choosing.log_prob(action) for action in actions])
        target = (OLD_POLICY_WEIGHT * log_probs.detach() - log_chance + tried / (TEMPERATURE * among_tried)).softmax(0)
        towards_tried = -(target * (log_probs - log_chance).log_softmax(0)).sum(0)
        taken = policy.log_prob(recent.action[:, 1:]).clamp(min=LOWEST_LOG_PROB * len(policy.parts))
        entropy = policy.entropy()
        towards_real = -(advantage - advantage.mean()) / among_real * taken * usable - settings.entropy * entropy

        dreamed = self.critic(first).loss((target * tried).sum(0))
        terms = {
            "policy": TRIED_SCALE * (towards_tried * usable[:STARTS, 0]).mean() + REAL_SCALE * towards_real.mean(),
            "value": (dreamed * usable[:STARTS, 0]).mean() + (critic.loss(returns) * usable).mean(),
        }
        if settings.replays_values:
            with torch.no_grad():
                targets = self.replayed_returns(replayed, batch, self.slow_critic(replayed.detach()).mean())
            read = replayed if settings.value_grad else replayed.detach()
            terms["repval"] = ~batch.is_last[:, :-1] * self.critic(read[:, :-1]).loss(targets)
        metrics = {"entropy": entropy.detach().mean(), "imagined_return": tried.mean(), "return_scale": among_tried}
        return Losses(terms, states, metrics, {"value_spreads": spreads})

    def try_out(self, state: State, features: Tensor, actions: Tensor) -> Tensor:
        """What each of (tries, rows, ...) `actions` is worth if it is held for `horizon` steps."""
        state, features = each(state, lambda x: torch.cat([x] * len(actions))), features.repeat(len(actions), 1)
        held, worth, weight = (
            clipped(actions.flatten(0, 1)),
            torch.zeros_like(features[:, 0]),
            torch.ones_like(features[:, 0]),
        )
        for _ in range(self.settings.horizon):
            bonus, state = extra_reward(self, features, held), self.imagine(state, held)
            features = self.features(state)
            worth = worth + weight * (self.settings.reward_scale * self.predict_reward(features) + bonus)
            weight = weight * self.predict_discount(features)
        return (worth + weight * self.slow_critic(features).mean()).view(actions.shape[:2])


def _sample_recent(replay: Any, size: int, length: int) -> tuple[Batch, State]:
    """Sequences without observations, and their stored states, which cost far less than a batch's."""
    end = replay.added - (replay.added > length)  # the agent may not have taken in the newest step yet
    lowest = np.maximum(replay.oldest, end - length - RECENT_STEPS // len(end))
    streams, starts = replay.uniform(size, length, lowest, end)
    slots = streams[:, None], (starts[:, None] + np.arange(length)) % replay.capacity
    states = replay.stored_states((streams.repeat(length), slots[1].ravel()))
    return replay.steps(slots), each(states, lambda x: x.unflatten(0, (size, length)))


def candidates(policy: Joint, count: int) -> tuple[Tensor, Tensor]:
    """(count, rows, ...) actions to try, and the log of each one's chance of being tried, up to a constant.

    A discrete part goes through its legal choices in a random order, and a continuous one is sampled from the actor.
    """
    actions, log_chances = [], []
    for part in policy.parts:
        if isinstance(part, Categorical):
            legal = part.legal if isinstance(part, Masked) else torch.ones_like(part.log_probs, dtype=torch.bool)
            order = (rng.uniform(legal.shape, legal.device) + ~legal).argsort(-1)
            places = torch.arange(max(count, part.width), device=order.device)
            chosen = order.gather(-1, places[:count] % legal.sum(-1, keepdim=True))
            actions.append((chosen.T[..., None] == places[: part.width]).float())
            log_chances.append(torch.zeros_like(actions[-1][..., 0]))
        else:
            actions.append(torch.stack([part.sample() for _ in range(count)]))
            log_chances.append(part.log_prob(actions[-1]))
    return torch.cat(actions, -1), torch.stack(log_chances).sum(0)

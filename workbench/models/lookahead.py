"""Training the actor by trying actions in the model, in place of the paper's imagined rollouts (docs/grid.md).

REINFORCE needs many imagined steps to average its noise away, and a large state makes each one dear. Here a few
actions are tried from the same state, and the actor moves towards those that turn out best.
"""

from typing import Any

import torch
from torch import Tensor

from workbench.models import rng
from workbench.models.base import Batch, Losses, State, clipped, each
from workbench.models.distributions import Categorical, Joint, Masked
from workbench.models.returns import RETURN_RATE, extra_reward, replayed_returns
from workbench.settings import Settings

OLD_POLICY_WEIGHT = 0.7  # in the actor's target. Below 1, the actor never stops exploring
TEMPERATURE = 0.5  # of that target, in deviations of the tried actions' values
TRIED_SCALE, REAL_SCALE = 0.3, 0.5  # of the actor's two losses
LOWEST_LOG_PROB = -4.0  # below which an action is not pushed down further
STARTS = 16  # states from which actions are tried
RECENT_STEPS = 4000  # among which the actor's states are drawn, so that their actions are nearly its own


def sample_recent(replay: Any, settings: Settings) -> tuple[Batch, State]:
    """Stored states cost far less than a batch's, so there are more sequences of them."""
    return replay.recent(3 * settings.batch_size, min(5, settings.batch_length), RECENT_STEPS)


def lookahead_losses(agent: Any, batch: Batch, batch_states: State, features: Tensor) -> Losses:
    """`features` are those of `batch`. The actor learns on `batch.extra`, whose states come straight from replay."""
    settings, (recent, states) = agent.settings, batch.extra
    stored = agent.sequence_features(states)
    mask = None if recent.mask is None else recent.mask[:, :-1]
    policy, critic = agent.policy(stored[:, :-1], mask, recent.action[:, 1:]), agent.critic(stored[:, :-1])
    usable = ~recent.is_last[:, :-1]
    with torch.no_grad():
        value = agent.slow_critic(stored.detach()).mean()
        returns = replayed_returns(agent, stored, recent, value)
        advantage = (returns - value[:, :-1]) * usable
        replayed = replayed_returns(agent, features, batch, agent.slow_critic(features.detach()).mean())

    first = stored[:STARTS, 0]
    choosing = agent.policy(first, None if mask is None else mask[:STARTS, 0])
    with torch.no_grad():
        actions, log_chance = candidates(choosing, settings.tries or 2)
        tried = try_out(agent, each(states, lambda x: x[:STARTS, 0]), first, actions, settings)  # (tries, rows)
        now = torch.stack([tried.std(0).mean(), advantage.std()])
        spreads = agent.value_spreads.lerp(now, RETURN_RATE).where(agent.value_spreads > 0, now)
        among_tried, among_real = spreads.clamp(min=1e-3 * (agent.critic.unit if settings.reward_gain else 1))
    log_probs = torch.stack([choosing.log_prob(action) for action in actions])
    target = (OLD_POLICY_WEIGHT * log_probs.detach() - log_chance + tried / (TEMPERATURE * among_tried)).softmax(0)
    towards_tried = -(target * (log_probs - log_chance).log_softmax(0)).sum(0)
    taken = policy.log_prob(recent.action[:, 1:]).clamp(min=LOWEST_LOG_PROB * len(policy.parts))
    entropy = policy.entropy()
    towards_real = -(advantage - advantage.mean()) / among_real * taken * usable - settings.entropy * entropy

    dreamed = agent.critic(first).loss((target * tried).sum(0))
    terms = {
        "policy": TRIED_SCALE * (towards_tried * usable[:STARTS, 0]).mean() + REAL_SCALE * towards_real.mean(),
        "value": (dreamed * usable[:STARTS, 0]).mean() + (critic.loss(returns) * usable).mean(),
        "repval": ~batch.is_last[:, :-1] * agent.critic(features[:, :-1]).loss(replayed),
    }
    metrics = {"entropy": entropy.detach().mean(), "imagined_return": tried.mean(), "return_scale": among_tried}
    if batch.weight is not None:
        terms["repval"] = batch.weight * terms["repval"]
    return Losses(terms, batch_states, metrics, {"value_spreads": spreads})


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


def try_out(agent: Any, state: State, features: Tensor, actions: Tensor, settings: Settings) -> Tensor:
    """What each of (tries, rows, ...) `actions` is worth if it is held for `horizon` steps."""
    state, features = each(state, lambda x: torch.cat([x] * len(actions))), features.repeat(len(actions), 1)
    held, worth, weight = clipped(actions.flatten(0, 1)), torch.zeros_like(features[:, 0]), 1
    for _ in range(settings.horizon):
        bonus, state = extra_reward(agent, features, held), agent.imagine(state, held)
        features = agent.features(state)
        worth = worth + weight * (settings.reward_scale * agent.reward(features).mean() + bonus)
        weight = weight * agent.predict_discount(features)
    return (worth + weight * agent.slow_critic(features).mean()).view(actions.shape[:2])

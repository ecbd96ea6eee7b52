"""DreamerV3's losses, in the paper's order: B sequences of T steps, and H imagined steps from each.

Equation numbers are those of arXiv:2301.04104v2. docs/update.md walks through this file.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.models.base import Batch, Losses, State, Terms, clipped, each, joined
from workbench.models.lookahead import lookahead_losses
from workbench.models.parts import named_losses
from workbench.models.returns import RETURN_RATE, extra_reward, lambda_return, percentiles, replayed_returns
from workbench.models.units import standardise_advantage

if TYPE_CHECKING:
    from workbench.models.agent import Agent

RETURN_PERCENTILES = (0.05, 0.95)


def compute_losses(agent: Agent, batch: Batch, with_agent: bool = True) -> Losses:
    """Everything that one update minimises. The agent is left as it is."""
    tokens = agent.encoder(batch.observation)
    states, dynamics_terms = agent.observe_sequence(batch.start, batch.action, tokens, batch.is_first, batch.blind)
    features = agent.sequence_features(states)
    learn = lookahead_losses if agent.settings.tries else actor_critic_losses
    behaviour = learn(agent, batch, states, features) if with_agent else Losses({}, states)
    terms = joined(
        prediction_losses(agent, features, batch),
        memory_losses(agent, features, tokens, batch),
        mask_losses(agent, features, batch),
        dynamics_terms,
        extra_losses(agent, features, batch.with_tokens(tokens)),
        behaviour.terms,
    )
    if not agent.has("predict_reward"):
        terms = {name: term for name, term in terms.items() if name not in ("rew", "rew/ahead")}
    if batch.weight is not None:
        terms |= {
            name: batch.weight * terms[name] for name in terms.keys() & {"rew", "rew/ahead", "con", *dynamics_terms}
        }
    return behaviour._replace(terms=terms)


# The world model.


def prediction_losses(agent: Agent, features: Tensor, batch: Batch) -> Terms:
    """The first line of equation 3. Its other two lines are in `RSSM.losses`."""
    settings = agent.settings
    off = [key.name for key in agent.observations.keys if not agent.loss_scale(f"obs/{key.name}")]
    shaping = agent.decoder(features, batch.observation) if len(off) < len(agent.observations.keys) else {}
    detached = agent.decoder(features.detach(), batch.observation) if off else {}
    continues = agent.continues(features).squeeze(-1).float()
    drawn = {f"obs/{name}": (detached if name in off else shaping)[name] for name in agent.observations.shapes}
    if batch.blind is not None:
        drawn = {name: loss.where(~batch.blind, settings.blind_weight * loss) for name, loss in drawn.items()}
    reward = agent.reward(features).loss(batch.reward)
    target = agent.learnt_discount * ~batch.is_terminal
    going_on = F.binary_cross_entropy_with_logits(continues, target, reduction="none")
    if settings.reward_gain:  # the 0 that stands for a first step's reward may lie far from any real one
        reward, going_on = settings.reward_gain * reward * ~batch.is_first, settings.reward_gain * going_on
    return {**drawn, "rew": reward, "con": going_on}


def memory_losses(agent: Agent, features: Tensor, tokens: Tensor, batch: Batch) -> Terms:
    if agent.memory is None:
        return {}
    gain = agent.settings.reward_gain
    terms = agent.memory(features, tokens, batch, agent.reward.standardised(batch.reward) if gain else batch.reward)
    return terms | {"rew/ahead": (gain or 1) * terms["rew/ahead"]}


def mask_losses(agent: Agent, features: Tensor, batch: Batch) -> Terms:
    """Not in the paper: imagination needs to know which actions are legal. A step without a mask has only zeros."""
    if agent.legal is None or batch.mask is None:
        return {}
    errors = F.binary_cross_entropy_with_logits(agent.legal(features), batch.mask.float(), reduction="none")
    return {"mask": errors.sum(-1) * batch.mask.any(-1)}


# The actor and the critic.


def actor_critic_losses(agent: Agent, batch: Batch, states: State, replayed: Tensor) -> Losses:
    """Learning in imagination, from the `states` of the batch. Only "repval" reaches the world model."""
    settings = agent.settings
    last = slice(-(settings.imagine_last or 0), None)  # in the paper, all T steps
    starts, shape = each(states, lambda x: x[:, last].detach()), batch.reward[:, last].shape
    with torch.no_grad():
        rollout = agent.imagine_sequence(each(starts, lambda x: x.flatten(0, 1)), settings.horizon)
        features, actions = (x.unflatten(1, shape) for x in rollout)  # (H + 1, B, T, ...) and (H, B, T, ...)
    policy, critic = agent.policy(features[:-1], taken=actions), agent.critic(features[:-1])

    with torch.no_grad():
        bonus = extra_reward(agent, features[:-1], actions)
        reward = settings.reward_scale * agent.reward(features[1:]).mean() + bonus
        discount = agent.predict_discount(features)  # γ·c
        value = torch.cat([critic.mean(), agent.critic(features[-1:]).mean()])
        slow_value = agent.slow_critic(features[:-1]).mean()
        weight = discount[:-1].cumprod(0)
        returns = lambda_return(reward, discount[1:], value[1:], torch.full_like(reward, settings.return_lambda))

        advantage = returns - value[:-1]
        if settings.reward_gain:
            advantage, scale, statistics = standardise_advantage(agent, advantage, weight)
        else:
            return_range = agent.return_range.lerp(percentiles(returns, RETURN_PERCENTILES), RETURN_RATE)  # equation 7
            scale, statistics = (return_range[1] - return_range[0]).clamp(min=1), {"return_range": return_range}
        advantage = advantage / scale

    entropy = policy.entropy()
    terms = {
        "policy": (-weight * (policy.log_prob(actions) * advantage + settings.entropy * entropy)).mean(0),  # equation 6
        "value": (weight * critic.loss(returns, slow_value)).mean(0),  # equation 5, and a pull towards the slow critic
    }
    if agent.loss_scale("repval") or not settings.explorers:
        repval = replay_value_loss(agent, replayed[:, last], batch.at(last), returns[0])
        terms["repval"] = repval if batch.weight is None else batch.weight * repval
    metrics = {"entropy": entropy.detach().mean(), "imagined_return": returns.mean(), "return_scale": scale}
    if agent.extra_reward is not None:
        metrics["extra_reward"] = bonus.mean()
    return Losses(terms, states, metrics, statistics)


def replay_value_loss(agent: Agent, features: Tensor, steps: Batch, value: Tensor) -> Tensor:
    """Equation 5 on real steps, with the imagined return from each as its `value`."""
    returns = replayed_returns(agent, features, steps, value)
    with torch.no_grad():
        slow_value = agent.slow_critic(features.detach()[:, :-1]).mean()
    return ~steps.is_last[:, :-1] * agent.critic(features[:, :-1]).loss(returns, slow_value)


# What a user adds.


def extra_losses(agent: Agent, features: Tensor, batch: Batch) -> Terms:
    terms = dict(agent.loss(features, batch))
    if agent.extra_loss is not None:
        terms |= named_losses("extra_loss", "extra", agent.extra_loss(features, batch))
    if (loss := getattr(agent.extra_reward, "loss", None)) is not None:
        as_imagined = batch._replace(action=clipped(batch.action))
        terms |= named_losses("extra_reward.loss", "extra_reward", loss(features, as_imagined))
    return terms

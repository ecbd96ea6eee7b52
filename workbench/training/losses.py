"""DreamerV3's losses, in the paper's order: B sequences of T steps, and H imagined steps from each.

Equation numbers are those of arXiv:2301.04104v2. docs/update.md walks through this file.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.data.replay import Batch
from workbench.models.agent import Agent, clipped, each
from workbench.models.parts import named_losses
from workbench.models.rssm import State
from workbench.training.lookahead import lookahead_losses
from workbench.training.returns import (
    RETURN_RATE,
    Behaviour,
    extra_reward,
    lambda_return,
    percentiles,
    replayed_returns,
)
from workbench.training.settings import Settings

# The β of equation 2, of the critic on replay, and of the grid model's chance. Any other loss counts once.
SCALES = {"rep": 0.1, "repval": 0.3, "chance": 0.3}
RETURN_PERCENTILES = (0.05, 0.95)

Terms = dict[str, Tensor]


class Losses(NamedTuple):
    total: Tensor
    terms: Terms  # unscaled, one value per step
    states: State  # (B, T, ...) posteriors
    return_range: Tensor  # the agent's next `return_range`
    metrics: Terms  # scalars that are only logged


def compute_losses(agent: Agent, batch: Batch, settings: Settings) -> Losses:
    """Everything that one update minimises. The agent is left as it is."""
    tokens = agent.encoder(batch.observation)
    states, dynamics_terms = agent.observe(batch.start, batch.action, tokens, batch.is_first, batch.blind)
    features = agent.features(states)
    behaviour = (lookahead_losses if settings.tries else actor_critic_losses)(agent, batch, states, features, settings)
    terms = joined(
        prediction_losses(agent, features, batch, settings),
        mask_losses(agent, features, batch),
        dynamics_terms,
        extra_losses(agent, features, batch._replace(tokens=tokens)),
        behaviour.terms,
    )
    total = torch.stack([weighted(name, term.mean(), settings) for name, term in terms.items()]).sum()  # equation 2
    return Losses(total, terms, states, behaviour.return_range, behaviour.metrics)


# The world model.


def prediction_losses(agent: Agent, features: Tensor, batch: Batch, settings: Settings) -> Terms:
    """The first line of equation 3. Its other two lines are in `RSSM.losses`."""
    off = [key.name for key in agent.observations.keys if not loss_scale(f"obs/{key.name}", settings)]
    shaping = agent.decoder.losses(features, batch.observation) if len(off) < len(agent.observations.keys) else {}
    detached = agent.decoder.losses(features.detach(), batch.observation) if off else {}
    continues = agent.continues(features).squeeze(-1).float()
    drawn = {f"obs/{name}": (detached if name in off else shaping)[name] for name in agent.observations.shapes}
    if batch.blind is not None:
        drawn = {name: loss.where(~batch.blind, settings.blind_weight * loss) for name, loss in drawn.items()}
    return {
        **drawn,
        "rew": agent.reward(features).loss(batch.reward),
        "con": F.binary_cross_entropy_with_logits(continues, settings.discount * ~batch.is_terminal, reduction="none"),
    }


def mask_losses(agent: Agent, features: Tensor, batch: Batch) -> Terms:
    """Not in the paper: imagination needs to know which actions are legal. A step without a mask has only zeros."""
    if agent.legal is None or batch.mask is None:
        return {}
    errors = F.binary_cross_entropy_with_logits(agent.legal(features), batch.mask.float(), reduction="none")
    return {"mask": errors.sum(-1) * batch.mask.any(-1)}


# The actor and the critic.


def actor_critic_losses(agent: Agent, batch: Batch, states: State, replayed: Tensor, settings: Settings) -> Behaviour:
    """Learning in imagination, from the `states` of the batch. Only "repval" reaches the world model."""
    last = slice(-(settings.imagine_last or 0), None)  # in the paper, all T steps
    starts, shape = each(states, lambda x: x[:, last].detach()), batch.reward[:, last].shape
    with torch.no_grad():
        rollout = agent.imagine(each(starts, lambda x: x.flatten(0, 1)), settings.horizon)
        features, actions = (x.unflatten(1, shape) for x in rollout)  # (H + 1, B, T, ...) and (H, B, T, ...)
    policy, critic = agent.policy(features[:-1], taken=actions), agent.critic(features[:-1])

    with torch.no_grad():
        bonus = extra_reward(agent, features[:-1], actions)
        reward = settings.reward_scale * agent.reward(features[1:]).mean() + bonus
        discount = agent.continues(features).squeeze(-1).float().sigmoid()  # it has learnt γ·c
        value = torch.cat([critic.mean(), agent.critic(features[-1:]).mean()])
        slow_value = agent.slow_critic(features[:-1]).mean()
        weight = discount[:-1].cumprod(0)
        returns = lambda_return(reward, discount[1:], value[1:], torch.full_like(reward, settings.return_lambda))

        return_range = agent.return_range.lerp(percentiles(returns, RETURN_PERCENTILES), RETURN_RATE)  # equation 7
        scale = (return_range[1] - return_range[0]).clamp(min=1)
        advantage = (returns - value[:-1]) / scale

    entropy = policy.entropy()
    terms = {
        "policy": (-weight * (policy.log_prob(actions) * advantage + settings.entropy * entropy)).mean(0),  # equation 6
        "value": (weight * critic.loss(returns, slow_value)).mean(0),  # equation 5, and a pull towards the slow critic
        "repval": replay_value_loss(agent, replayed[:, last], batch.at(last), returns[0], settings),
    }
    metrics = {"entropy": entropy.detach().mean(), "imagined_return": returns.mean(), "return_scale": scale}
    if agent.extra_reward is not None:
        metrics["extra_reward"] = bonus.mean()
    return Behaviour(terms, return_range, metrics)


def replay_value_loss(agent: Agent, features: Tensor, steps: Batch, value: Tensor, settings: Settings) -> Tensor:
    """Equation 5 on real steps, with the imagined return from each as its `value`."""
    returns = replayed_returns(agent, features, steps, value, settings)
    with torch.no_grad():
        slow_value = agent.slow_critic(features.detach()[:, :-1]).mean()
    return ~steps.is_last[:, :-1] * agent.critic(features[:, :-1]).loss(returns, slow_value)


# What a user adds and changes.


def extra_losses(agent: Agent, features: Tensor, batch: Batch) -> Terms:
    terms: Terms = {}
    if agent.extra_loss is not None:
        terms |= named_losses("extra_loss", "extra", agent.extra_loss(features, batch))
    if (loss := getattr(agent.extra_reward, "loss", None)) is not None:
        as_imagined = batch._replace(action=clipped(batch.action))
        terms |= named_losses("extra_reward.loss", "extra_reward", loss(features, as_imagined))
    return terms


def joined(*groups: Terms) -> Terms:
    names = [name for group in groups for name in group]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Your dynamics has a loss {twice[0]!r}, and so has another part. Give it another name.")
    return {name: term for group in groups for name, term in group.items()}


def loss_scale(name: str, settings: Settings) -> float:
    """A scale for "obs" holds for "obs/camera" too, unless that has its own."""
    scales = SCALES | settings.loss_scales
    while name and name not in scales:
        name = name.rpartition("/")[0]
    return scales.get(name, 1.0)


def weighted(name: str, loss: Tensor, settings: Settings) -> Tensor:
    if scale := loss_scale(name, settings):
        return scale * loss
    return loss - loss.detach() if name.startswith("obs/") else torch.zeros_like(loss)  # the decoder goes on learning

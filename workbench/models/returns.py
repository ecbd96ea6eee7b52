"""From rewards to returns."""

import math
from typing import Any

import torch
from torch import Tensor

from workbench.models.base import Batch, clipped
from workbench.models.parts import shaped

RETURN_RATE = 0.01  # of the running statistics by which advantages are divided


@torch.no_grad()
def replayed_returns(agent: Any, features: Tensor, steps: Batch, value: Tensor) -> Tensor:
    """The λ-returns, (B, T − 1), of the real rewards of (B, T) `steps`, given a `value` of each."""
    settings, bonus = agent.settings, extra_reward(agent, features.detach()[:, :-1], steps.action[:, 1:])
    reward = settings.reward_scale * steps.reward[:, 1:] + bonus
    discount, mix = settings.discount * ~steps.is_terminal[:, 1:], settings.return_lambda * ~steps.is_last[:, 1:]
    return lambda_return(reward.T, discount.T, value[:, 1:].T, mix.T).T


def lambda_return(reward: Tensor, discount: Tensor, value: Tensor, mix: Tensor) -> Tensor:
    """Equation 5:  R[t] = r[t] + d[t]·((1 − λ[t])·v[t] + λ[t]·R[t+1]),  and past the end R is the last v.

    Time is the first axis. Row t of each argument belongs to the state that follows state t.
    """
    immediate, carried = reward + discount * (1 - mix) * value, discount * mix
    returns = [value[-1]]
    for t in reversed(range(len(reward))):
        returns.append(immediate[t] + carried[t] * returns[-1])
    return torch.stack(returns[:0:-1])


def percentiles(values: Tensor, shares: tuple[float, ...]) -> Tensor:
    """As `torch.quantile` gives them. That reads a value on the host, which a CUDA graph cannot."""
    ordered = values.flatten().sort().values
    places = [share * (len(ordered) - 1) for share in shares]
    return torch.stack([ordered[math.floor(at)].lerp(ordered[math.ceil(at)], at % 1) for at in places])


def extra_reward(agent: Any, features: Tensor, actions: Tensor) -> Tensor:
    if agent.extra_reward is None:
        return features.new_zeros(())
    return shaped("extra_reward", agent.extra_reward(features, clipped(actions)), (*features.shape[:-1],)).float()

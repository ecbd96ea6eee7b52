"""From rewards to returns, and from returns to the advantages that train the actor."""

import math

import torch
from torch import Tensor

RATE = 0.01  # of the running statistics


def lambda_return(reward: Tensor, discount: Tensor, value: Tensor, mix: Tensor) -> Tensor:
    """Equation 5:  R[t] = r[t] + d[t]·((1 − λ[t])·v[t] + λ[t]·R[t+1]),  and past the end R is the last v.

    Time is the first axis. Row t of each argument belongs to the state that follows state t.
    """
    immediate, carried = reward + discount * (1 - mix) * value, discount * mix
    returns = [value[-1]]
    for t in reversed(range(len(reward))):
        returns.append(immediate[t] + carried[t] * returns[-1])
    return torch.stack(returns[:0:-1])


def by_percentiles(returns: Tensor, return_range: Tensor) -> tuple[Tensor, Tensor]:
    """Equation 7: the scale of the returns, and their next running 5th and 95th percentiles.

    The scale is at least 1, or sparse rewards would magnify noise.
    """
    return_range = return_range.lerp(percentiles(returns, (0.05, 0.95)), RATE)
    return (return_range[1] - return_range[0]).clamp(min=1), return_range


def by_advantages(advantage: Tensor, moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The advantages' running mean and deviation, and their next running moments of order 0, 1 and 2."""
    moments = moments.lerp(torch.stack([advantage.new_ones(()), advantage.mean(), advantage.square().mean()]), RATE)
    mean, square = moments[1:] / moments[0]
    return mean, (square - mean**2).relu().sqrt().clamp(min=1e-8), moments


def percentiles(values: Tensor, shares: tuple[float, ...]) -> Tensor:
    """As `torch.quantile` gives them. That reads a value on the host, which a CUDA graph cannot."""
    ordered = values.flatten().sort().values
    places = [share * (len(ordered) - 1) for share in shares]
    return torch.stack([ordered[math.floor(at)].lerp(ordered[math.ceil(at)], at % 1) for at in places])

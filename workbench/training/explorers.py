"""Environments that play at random beside the agent's, so that the model goes on seeing what the actor avoids."""

import torch
from torch import Tensor

from workbench.models import rng
from workbench.models.base import Model
from workbench.models.nn.distributions import uniform_policy


def explore(
    model: Model, chances: Tensor, chosen: Tensor, last: Tensor, is_first: Tensor, mask: Tensor | None
) -> Tensor:
    """The `chosen` actions of all players. The last ones have `chances`, (rows, 2), to repeat or to act at random."""
    if not (rows := len(chances)):
        return chosen
    last, uniform = last[-rows:].to(model.device), uniform_policy(model.actions.components, chosen[-rows:])
    drawn = rng.uniform((rows,), model.device)
    repeats = (drawn > 1 - chances[:, 0]) & ~is_first[-rows:].to(model.device)
    if mask is not None:
        legal = mask[-rows:].to(model.device)
        uniform, repeats = uniform.masked(legal), repeats & ((last * ~legal).eq(0).all(-1) | ~legal.any(-1))
    new = uniform.sample().where((drawn < chances[:, 1])[:, None], chosen[-rows:])
    return torch.cat([chosen[:-rows], last.where(repeats[:, None], new)])

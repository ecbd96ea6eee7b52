"""Environments that play at random beside the agent's, so that the model goes on seeing what the actor avoids.

Holding each action for a while carries them further than a new one at each step would (Dabney et al., 2021).
"""

import torch
from torch import Tensor

from workbench.models import rng
from workbench.models.base import Model
from workbench.models.distributions import uniform_policy

HOLDS = 4  # the explorers hold an action for 2, 4, 8 or 16 steps on average


def explore(model: Model, chosen: Tensor, last: Tensor, is_first: Tensor, mask: Tensor | None) -> Tensor:
    """The `chosen` actions of all players, with random ones in the rows of the last `explorers` environments."""
    if not (rows := model.settings.explorers * len(chosen) // model.settings.envs):
        return chosen
    last, uniform = last[-rows:].to(model.device), uniform_policy(model.actions.components, chosen[-rows:])
    lengths = 2.0 ** (1 + torch.arange(1, rows + 1, device=model.device) % HOLDS)
    held = (rng.uniform((rows,), model.device) * lengths > 1) & ~is_first[-rows:].to(model.device)
    if mask is not None:
        legal = mask[-rows:].to(model.device)
        uniform, held = uniform.masked(legal), held & ((last * ~legal).eq(0).all(-1) | ~legal.any(-1))
    return torch.cat([chosen[:-rows], last.where(held[:, None], uniform.sample())])

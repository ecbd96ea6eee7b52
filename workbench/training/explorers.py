"""Environments that play at random beside the agent's, so that the model goes on seeing what the actor avoids.

Holding each action for a while carries them further than a new one at each step would (Dabney et al., 2021).
"""

import torch
from torch import Tensor

from workbench.models import rng
from workbench.models.base import Model
from workbench.models.distributions import uniform_policy

HOLDS = 4  # the explorers hold an action for 2, 4, 8 or 16 steps on average
MOST_LAPSES = 0.6  # the chance of a lapse at a step rises from one environment to the next, up to this
SLIPS = 0.25  # the share of the lapses that are a random action. The others repeat the last


def explore(model: Model, chosen: Tensor, last: Tensor, is_first: Tensor, mask: Tensor | None) -> Tensor:
    """The `chosen` actions of all players, with lapses in some environments and random play in the last ones."""
    settings, device = model.settings, model.device
    lapsing, random = (count * len(chosen) // settings.envs for count in (settings.lapsing, settings.explorers))
    if not (rows := lapsing + random):
        return chosen
    last, uniform = last[-rows:].to(device), uniform_policy(model.actions.components, chosen[-rows:])
    lapses = MOST_LAPSES * torch.arange(1, lapsing + 1, device=device) / max(lapsing, 1)
    lengths = 2.0 ** (1 + torch.arange(1, random + 1, device=device) % HOLDS)
    luck = rng.uniform((rows,), device)
    held = (luck > torch.cat([1 - (1 - SLIPS) * lapses, 1 / lengths])) & ~is_first[-rows:].to(device)
    slips = luck < torch.cat([SLIPS * lapses, torch.ones_like(lengths)])
    if mask is not None:
        legal = mask[-rows:].to(device)
        uniform, held = uniform.masked(legal), held & ((last * ~legal).eq(0).all(-1) | ~legal.any(-1))
    return torch.cat(
        [chosen[:-rows], last.where(held[:, None], uniform.sample().where(slips[:, None], chosen[-rows:]))]
    )

"""The tile model's agent. It is model-free: Munchausen Q-learning (Vieillard et al., 2020) from replay."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.nn.distributions import Categorical, Joint, symlog
from workbench.models.nn.layers import Linear, Output
from workbench.models.sequences import Batch, Terms
from workbench.models.tiles.dictionary import Dictionary
from workbench.models.tiles.scene import Scene
from workbench.models.tiles.settings import TileSettings
from workbench.models.tiles.world import Block, cosines, normed

NOTICED, SHAPES = 32, 48  # cells that it reads of a frame; the width in which it reads each
FAINT = 0.05 * 255  # the difference in a tile's values below which it is not scaled up
LOGIT_GAIN = 10.0  # without it, the small `entropy` would make the values of actions learn far slower than V
OLD_POLICY_WEIGHT = 0.8  # of the log-probability that stays in the target


class Things(NamedTuple):
    """The cells that the agent reads, of all frames in one list."""

    rows: Tensor
    cells: Tensor  # the number of cells for one that only fills the list
    looks: Tensor  # how each differs from the cell's usual tile, and from its last


def notice(dictionary: Dictionary, scene: Scene, now: Tensor, before: Tensor) -> Things:
    """The cells that have just changed, then the unusual ones, each by how busy that cell is."""
    interest = 2 * (now != before) + (now != scene.usual)
    cells = (interest + 0.9 * scene.activity).topk(min(NOTICED, now.shape[1]), sorted=False).indices
    rows = torch.arange(len(now), device=now.device)[:, None].expand_as(cells)
    counts = interest.gather(1, cells) > 0
    # A CUDA graph needs fixed shapes, and a CPU is faster without the fillers.
    rows, cells, counts = (x[counts] if now.is_cpu else x.flatten() for x in (rows, cells, counts))
    tiles = torch.stack([now[rows, cells], scene.usual[cells], before[rows, cells]], 1)
    pixels = F.embedding(tiles, dictionary.entries)
    differences = pixels[:, :1] - pixels[:, 1:]
    looks = differences * (differences.square().mean(-1, keepdim=True) + FAINT**2).rsqrt()
    return Things(rows, cells.where(counts, now.shape[1]), looks.flatten(1))


class Player(nn.Module):
    """Gives a value V and a policy π. The value of an action is Q = V + entropy · log π."""

    waves: Tensor

    def __init__(self, dictionary: Dictionary, components: Sequence[tuple[bool, int]], settings: TileSettings) -> None:
        super().__init__()
        self.widths, width = [count for _, count in components], settings.hidden
        self.register_buffer("waves", F.pad(cosines(dictionary.grid, width), (0, 0, 0, 1)))
        self.shapes, self.things = Linear(2 * dictionary.entries.shape[1], SHAPES), Linear(SHAPES, width)
        self.gather, self.act = Linear(width, width), Output(sum(self.widths), width, 0.3)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(settings.layers)))
        self.head = Output(width, 1 + sum(self.widths), 0.0)

    def forward(self, things: Things, action: Tensor) -> tuple[Tensor, Tensor]:
        """The values and the logits, after the last `action`."""
        each = self.things(self.shapes(things.looks).relu()) * F.embedding(things.cells, self.waves)
        pooled = each.new_zeros(len(action), each.shape[1]).index_add_(0, things.rows, each)
        output = self.head(normed(self.blocks(self.gather(pooled / 3) + self.act(action)))).float()
        return output[:, 0], output[:, 1:] * LOGIT_GAIN

    def policy(self, logits: Tensor, mask: Tensor | None = None) -> Joint:
        choices = Joint([Categorical(part) for part in logits.split(self.widths, -1)])
        return choices if mask is None else choices.masked(mask)


def agent_losses(
    players: Sequence[Player], dictionary: Dictionary, scene: Scene, batch: Batch, settings: TileSettings
) -> tuple[Terms, Terms]:
    """The loss and metrics of the first of two `players`, whose targets come from the second.

    Returns are Retrace's (Munos et al., 2016), as if random play had made the data: a bad action cuts them short.
    """
    tiles, is_first = batch.observation[dictionary.name].long(), batch.is_first[:, 1:]
    now, before = tiles[:, 1:], tiles[:, 1:].where(is_first[..., None], tiles[:, :-1])
    things, taken = notice(dictionary, scene, now.flatten(0, 1), before.flatten(0, 1)), batch.action[:, 2:]
    found = []
    for player in players:
        value, logits = (x.unflatten(0, is_first.shape) for x in player(things, batch.action[:, 1:].flatten(0, 1)))
        policy = player.policy(logits[:, :-1], None if batch.mask is None else batch.mask[:, 1:-1] | (taken > 0))
        found.append((value, policy.log_prob(taken), policy))
    (value, log_prob, policy), (slow_value, slow_log_prob, _) = found

    reward = settings.reward_scale * symlog(batch.reward[:, 2:] / scene.reward_unit) / math.log(2)
    going_on, real = settings.discount * ~batch.is_terminal[:, 2:], ~is_first[:, 1:]
    advantage = settings.entropy * slow_log_prob
    errors = reward + OLD_POLICY_WEIGHT * advantage.clamp(min=-1) + going_on * slow_value[:, 1:]
    errors = errors - (slow_q := slow_value[:, :-1] + advantage)
    traces = settings.return_lambda * real * (slow_log_prob.exp() * math.prod(player.widths)).clamp(max=1)
    sums = [errors[:, -1]]
    for step in reversed(range(errors.shape[1] - 1)):
        sums.append(errors[:, step] + going_on[:, step] * traces[:, step + 1] * sums[-1])
    target = (slow_q + torch.stack(sums[::-1], 1)).detach()
    loss = real * F.huber_loss(value[:, :-1] + settings.entropy * log_prob, target, reduction="none")
    return {"agent": loss}, {"entropy": policy.entropy().mean(), "value": value.mean()}

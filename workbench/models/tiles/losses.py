"""How the tile model's world learns: in the cells where something happens, and yet with their true chances."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.models import rng
from workbench.models.base import Losses
from workbench.models.sequences import Batch
from workbench.models.tiles.dictionary import Dictionary
from workbench.models.tiles.pasts import dreamt_past, past_of
from workbench.models.tiles.replaying import stressed_rows
from workbench.models.tiles.scene import Scene, reward_class
from workbench.models.tiles.world import World

LOSSES = ("change", "tile", "rew", "con")
DREAMT_SHARE = 0.2  # of the frames, whose past is the world's own
CELLS = 6  # of each kind, changing and not, for each frame of a batch
# The odds that a cell which stays is drawn: near a change, or far from any. To those is added if it is beside one that
# changes now, or if it often changes suddenly, and most if another does. They are multiplied for the last worst cell.
NEAR, FAR, BESIDE, RIVAL, WORST = 1.0, 0.15, 2.0, 8.0, 8.0
BUSY = 0.05  # the activity from which a cell is drawn less, to leave room for what is rare
STAYING_WEIGHT, FAR_WEIGHT = 0.25, 4.0  # of a cell's loss
SPONTANEOUS_RATE, OFTEN = 0.002, 0.002


def world_losses(world: World, dictionary: Dictionary, scene: Scene, batch: Batch, stress: bool = True) -> Losses:
    """Of the last step of each sequence, given the `WINDOW` steps up to it.

    Surprising frames teach rare events fast, and make them seem common. Dreamt pasts distort the chances too. So only
    the first half of the batch is stressed in these ways, and the network is told so. It dreams as in the other half.
    """
    assert batch.weight is not None
    tiles, real, reward = batch.observation[dictionary.name], ~batch.is_first[:, -1], batch.reward[:, -1]
    true, following, numbers = past_of(tiles, batch), tiles[:, -1].long(), torch.arange(len(real), device=real.device)
    dreamt, stressed = (round(DREAMT_SHARE * len(real)), stressed_rows(len(real))) if stress else (0, 0)
    own = dreamt_past(world, dictionary, scene, batch, dreamt) if dreamt else {k: x[:0] for k, x in true.items()}
    state = {name: torch.cat([own[name], x[dreamt:]]) for name, x in true.items()}
    now, calm = state["tiles"][:, -1], ~world.near_change(state["ages"])
    changes, far = following != now, calm & (now == scene.usual)

    worst = torch.where(
        torch.arange(now.shape[1], device=now.device) == batch.start["worst_cell"][:, None] - 1, WORST, 1
    )
    rivals = calm * (0.25 + (changes & far).any(1, keepdim=True)) * (scene.spontaneous / OFTEN).clamp(max=1)
    odds = torch.where(far, FAR, NEAR) + BESIDE * world.within(changes, 1) + RIVAL * rivals
    boost, count = real[:, None] * worst * (1 + scene.activity / BUSY).rsqrt(), CELLS * len(now)
    (changing, of_changing), (staying, of_staying) = (_spread(x * boost, count) for x in (changes, ~changes * odds))
    drawn = torch.cat([changing, staying])
    rows, cells = drawn // now.shape[1], drawn % now.shape[1]
    counts = torch.cat([(of_changing > 0).expand(count), (of_staying > 0).expand(count)])
    # What the cells' odds know of the outcome is undone: by these weights, and STAYING_WEIGHT by a shift of the logits.
    weights = torch.where(changes, 1, STAYING_WEIGHT * of_staying / of_changing.clamp(min=1) / odds) / worst
    weights = (weights * torch.where(far, FAR_WEIGHT, 1)).take(drawn)

    context = world.context(dictionary, scene, state, batch.action[:, -1])
    context = context._replace(summary=context.summary + (numbers < stressed)[:, None] * world.stressed)
    past = world.from_past(context, state, reward.sign(), rows, cells)
    hidden = world.hidden(context, past, world.drawn(context, following, now, ~calm), rows, cells)
    logits, changed = world.change(hidden)[:, 0].float(), changes.take(drawn).float()
    change_loss, plain = (
        counts * F.binary_cross_entropy_with_logits(x, changed, reduction="none")
        for x in (logits - math.log(STAYING_WEIGHT), logits)
    )
    logits = world.choices(
        context, hidden[:count], state["tiles"][rows[:count], :, cells[:count]], scene.usual[cells[:count]]
    )
    tile_loss = counts[:count] * F.cross_entropy(logits, following.take(changing), reduction="none")
    reward_loss = real * F.cross_entropy(context.rewards, reward_class(reward), reduction="none")
    ending_loss = real * F.binary_cross_entropy_with_logits(
        context.ending, batch.is_terminal[:, -1].float(), reduction="none"
    )

    errors = (plain + F.pad(tile_loss, (0, count))).detach()
    surprise, place = torch.zeros_like(odds).flatten().scatter_reduce(0, drawn, errors, "amax").view_as(odds).max(1)
    stored = {"surprise": surprise + (reward_loss + ending_loss).detach() + 1e-3, "worst_cell": place + 1}
    terms = (
        2 * change_loss * weights,
        tile_loss * weights[:count],
        *(x * batch.weight[:, 0] for x in (reward_loss, ending_loss)),
    )
    return Losses(
        {f"world/{name}": term for name, term in zip(LOSSES, terms, strict=True)},
        {name: value.where(numbers >= dreamt, batch.start[name])[:, None] for name, value in stored.items()},
        {"entries": dictionary.size.float()},
        {
            "scene.spontaneous": scene.spontaneous.lerp((changes & far)[dreamt:].float().mean(0), SPONTANEOUS_RATE),
            "scene.moves": scene.moves | (tiles != tiles[:, :1]).flatten(0, 1).any(0),
        },
    )


def _spread(odds: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`count` flat indices, evenly spread by these `odds`, and the odds' sum."""
    total = odds.flatten().double().cumsum(0)
    points = (torch.arange(1, count + 1, device=odds.device) - rng.uniform((), odds.device).double()) / count
    return torch.searchsorted(total, points * total[-1]).clamp(max=len(total) - 1), total[-1].float()

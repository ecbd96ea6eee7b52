"""How the tile model's world learns: from a corrupted past, and in the cells where something happens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.models import rng
from workbench.models.base import Losses
from workbench.models.sequences import Batch, State
from workbench.models.tiles.dictionary import Dictionary
from workbench.models.tiles.scene import SIMILAR, Scene, reward_class
from workbench.models.tiles.world import OLDEST, PAST, World

LOSSES = ("change", "tile", "rew", "con")
WINDOW = OLDEST + 2  # steps that it takes to know the ages before the last one
CELLS = 6  # of each kind, changing and not, for each frame of a batch
NEAR, FAR, WORST = 1.0, 0.15, 8.0  # the odds that a cell is drawn: near a change, elsewhere, and if it was the worst
BUSY = 0.05  # the activity from which a cell is drawn less, to leave room for what is rare
STRAY = 0.002  # the chance that a cell near a change holds a tile from elsewhere
BLURRED, BLINKED, LOST = 0.7, 0.1, 0.25  # in the worst frames: the shares that are similar, erased once, and erased
FAIR = 0.25  # the corruption level from which a frame's loss says too little of the frame to be its priority
SPONTANEOUS_RATE = 0.002


def world_losses(world: World, dictionary: Dictionary, scene: Scene, batch: Batch) -> Losses:
    """Of the last step of each sequence, given the `WINDOW` steps up to it."""
    tiles, real = batch.observation[dictionary.name], ~batch.is_first[:, -1]
    true, following, reward = past_of(tiles[:, :-1], batch), tiles[:, -1].long(), batch.reward[:, -1]
    corruption_level = rng.uniform(real.shape, real.device) ** 3
    state = corrupted(true, scene, world.near_change(true["ages"]), corruption_level[:, None, None])
    now = state["tiles"][:, -1]
    changes, near = following != now, world.near_change(state["ages"]) | (now != scene.usual)

    worst = torch.arange(now.shape[1], device=now.device) == batch.start["worst_cell"][:, None] - 1
    odds = torch.where(near, NEAR, FAR)
    boost = real[:, None] * torch.where(worst, WORST, 1) * (1 + scene.activity / BUSY).rsqrt()
    count = CELLS * len(now)
    (changing, of_changing), (staying, of_staying) = (_spread(x * boost, count) for x in (changes, ~changes * odds))
    drawn = torch.cat([changing, staying])
    rows, cells = drawn // now.shape[1], drawn % now.shape[1]
    counts = torch.cat([(of_changing > 0).expand(count), (of_staying > 0).expand(count)])

    context = world.context(dictionary, scene, state, batch.action[:, -1])
    hidden = world.hidden(context, world.from_past(context, state, reward.sign(), rows, cells), following, rows, cells)
    # Changes are drawn more often than they happen. Adding that ratio here leaves the network with the true odds.
    ratio = (of_staying.clamp(min=1) / of_changing.clamp(min=1) / odds.take(drawn)).log()
    logits, changed = world.change(hidden)[:, 0].float(), changes.take(drawn).float()
    # Priorities use the uncorrected loss, so that changing cells are replayed enough.
    change_loss, uncorrected = (
        counts * F.binary_cross_entropy_with_logits(x, changed, reduction="none") for x in (logits + ratio, logits)
    )
    own = state["tiles"][rows[:count], :, cells[:count]]
    logits = world.choices(context, hidden[:count], own, scene.usual[cells[:count]], dictionary.size)
    tile_loss = counts[:count] * F.cross_entropy(logits, following.take(changing), reduction="none")
    reward_loss = real * F.cross_entropy(context.rewards, reward_class(reward), reduction="none")
    ending_loss = real * F.binary_cross_entropy_with_logits(
        context.ending, batch.is_terminal[:, -1].float(), reduction="none"
    )

    errors = (uncorrected + F.pad(tile_loss, (0, count))).detach() * (state["tiles"] == true["tiles"]).all(1).take(
        drawn
    )
    surprise, place = torch.zeros_like(odds).flatten().scatter_reduce(0, drawn, errors, "amax").view_as(odds).max(1)
    stored = {"surprise": surprise + (reward_loss + ending_loss).detach() + 1e-3, "worst_cell": place + 1}
    stored = {name: value.where(corruption_level < FAIR, batch.start[name]) for name, value in stored.items()}
    assert batch.weight is not None
    terms = 2 * change_loss, tile_loss, reward_loss * batch.weight[:, 0], ending_loss * batch.weight[:, 0]
    spontaneous = scene.spontaneous.lerp((changes & ~near).float().mean(0), SPONTANEOUS_RATE)
    return Losses(
        {f"world/{name}": term for name, term in zip(LOSSES, terms, strict=True)},
        {name: value[:, None] for name, value in stored.items()},
        {"entries": dictionary.size.float()},
        {"scene.spontaneous": spontaneous},
    )


def past_of(tiles: Tensor, batch: Batch) -> State:
    """The state after the (rows, OLDEST + 1, cells) `tiles`, which are all steps of the batch but the last."""
    changed = (tiles[:, 1:] != tiles[:, :-1]) | batch.is_first[:, 1:-1, None]
    recency = torch.arange(1, OLDEST + 1, dtype=torch.uint8, device=tiles.device)[:, None]
    ages = OLDEST - (changed * recency).amax(1).long()
    return {"tiles": tiles[:, -PAST:].long(), "ages": ages, "actions": batch.action[:, -PAST:-1]}


def corrupted(state: State, scene: Scene, near: Tensor, corruption_level: Tensor) -> State:
    """With the faults that a dream makes. The target keeps none of them, so the model learns to heal.

    Most frames have a low `corruption_level`, so that it still trusts a past that agrees with itself.
    """
    tiles, ages = state["tiles"], state["ages"]
    uniforms, (stray, source, lasting, loss) = (rng.uniform(x, ages.device) for x in (tiles.shape, (4, *ages.shape)))
    moving = (ages < PAST)[:, None] & (tiles != scene.usual)
    similar = scene.similar.take(tiles * SIMILAR + (uniforms * 2**20).long() % SIMILAR)
    erased = moving & (uniforms > 1 - BLINKED * corruption_level) | (ages < OLDEST)[:, None] & (
        loss[:, None] < LOST * corruption_level
    )
    faulty = scene.usual.where(erased, similar.where(moving & (uniforms < BLURRED * corruption_level), tiles))

    total = (moving[:, -1] + 1e-4).cumsum(1)  # a stray tile is a copy of one that moves
    copies = tiles[:, -1].gather(1, torch.searchsorted(total, source * total[:, -1:]))
    stray, age = stray < STRAY * torch.where(near, 1, FAR), ((OLDEST + 2) ** lasting**2).long() - 1
    held = stray[:, None] & (torch.arange(PAST - 1, -1, -1, device=ages.device)[:, None] <= age[:, None])
    faulty = copies[:, None].where(held, faulty)

    older = age.where(stray, ages).clamp(PAST - 1, OLDEST)
    redone = torch.where(faulty[:, 1] != faulty[:, 0], 1, older) * (faulty[:, 2] == faulty[:, 1])
    return state | {"tiles": faulty, "ages": ages.where((faulty == tiles).all(1), redone)}


def _spread(odds: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`count` flat indices, evenly spread by these `odds`, and the odds' sum."""
    total = odds.flatten().double().cumsum(0)
    points = (torch.arange(1, count + 1, device=odds.device) - rng.uniform((), odds.device).double()) / count
    return torch.searchsorted(total, points * total[-1]).clamp(max=len(total) - 1), total[-1].float()

"""The pasts from which the tile model's world learns: real ones, and some with the mistakes that it makes itself."""

import torch
from torch import Tensor

from workbench.models import rng
from workbench.models.sequences import Batch, State
from workbench.models.tiles.dictionary import Dictionary
from workbench.models.tiles.scene import Scene
from workbench.models.tiles.world import OLDEST, PAST, World, advanced

WINDOW = OLDEST + PAST + 2  # steps that it takes to know the ages before the last one, and before its past
DREAMT_CELLS, PASSES = 40, 2  # of each frame
LOST_SHARE, LOST_REACH = 0.5, 3  # of the dreamt pasts, in which a patch is erased; the bound of its radius


def past_of(tiles: Tensor, batch: Batch, step: int = -1) -> State:
    """The state before that `step`, counted from the end, of a batch's first (rows, WINDOW, cells) `tiles`."""
    rows = len(tiles)
    tiles, is_first = tiles[:, step - OLDEST - 1 : step], batch.is_first[:rows, step - OLDEST : step]
    changed = (tiles[:, 1:] != tiles[:, :-1]) | is_first[..., None]
    recency = torch.arange(1, OLDEST + 1, dtype=torch.uint8, device=tiles.device)[:, None]
    ages = OLDEST - (changed * recency).amax(1).long()
    return {"tiles": tiles[:, -PAST:].long(), "ages": ages, "actions": batch.action[:rows, step + 1 - PAST : step]}


@torch.no_grad()
def dreamt_past(world: World, dictionary: Dictionary, scene: Scene, batch: Batch, count: int) -> State:
    """That of the first `count` rows' last step, with frames that the world has drawn. The target stays real.

    The first pass reads the real cells before each, so chance mostly falls as it did. In the next, mistakes spread.
    Three frames seldom lose as much as a long dream does, so some also lack a patch until the last.
    """
    tiles = batch.observation[dictionary.name][:count]
    state = past_of(tiles, batch, -1 - PAST)
    lost = _patch(state, scene, dictionary.grid)
    state["tiles"] = scene.usual.where(lost[:, None], state["tiles"])
    for step in range(-1 - PAST, -1):
        real, now, near = tiles[:, step].long(), state["tiles"][:, -1], world.near_change(state["ages"])
        action, reward, is_first = (x[:count, step] for x in (batch.action, batch.reward, batch.is_first))
        interest = 4 * (real != now) + (state["ages"] == 0) + (now != scene.usual)
        interest = near * (interest + 2 * rng.uniform(now.shape, now.device))
        chosen = interest.topk(min(DREAMT_CELLS, now.shape[1]), sorted=False).indices
        rows, cells = torch.arange(count, device=now.device)[:, None].expand_as(chosen).flatten(), chosen.flatten()

        context = world.context(dictionary, scene, state, action)
        past, own = world.from_past(context, state, reward.sign(), rows, cells), state["tiles"][rows, :, cells]
        drawn, uniforms = world.drawn(context, real, now, near), rng.uniform((len(rows), 3), now.device)
        for _ in range(PASSES):
            hidden = world.hidden(context, past, drawn, rows, cells)
            new = world.next_tiles(context, hidden, own, scene.usual[cells], uniforms, uniforms.new_zeros(len(rows)))
            drawn = drawn._replace(tiles=real.scatter(1, chosen, new.view_as(chosen)))
        dreamt = scene.usual.where(lost, drawn.tiles) if step < -2 else drawn.tiles
        state = advanced(state, action, dreamt.where(near & ~is_first[:, None], real))
        state["ages"] *= ~is_first[:, None]
    return state


def _patch(state: State, scene: Scene, grid: tuple[int, int]) -> Tensor:
    """(rows, cells): a rectangle around a random cell that moves, without the cells that have long been still."""
    ages, device = state["ages"], state["ages"].device
    places = torch.cartesian_prod(*(torch.arange(side, device=device) for side in grid))
    moving, luck = (ages < PAST) & (state["tiles"][:, -1] != scene.usual), rng.uniform((len(ages), 1, 3), device)
    centres = places[(moving + rng.uniform(ages.shape, device)).argmax(1)]
    inside = ((places - centres[:, None]).abs() <= LOST_REACH * luck[..., :2]).all(-1)
    return inside & (luck[..., 2] < LOST_SHARE) & (ages < OLDEST)

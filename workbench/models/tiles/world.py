"""One small network that predicts each cell's next tile from the tiles around it. dream.js does the same."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models import rng
from workbench.models.nn.layers import Linear, Output
from workbench.models.sequences import State
from workbench.models.tiles.dictionary import Dictionary
from workbench.models.tiles.scene import REWARD_CLASSES, Scene
from workbench.models.tiles.settings import TileSettings

PAST, REACH = 3, 2  # frames that a cell reads, and cells each way
AROUND = (2 * REACH + 1) ** 2
EARLIER = AROUND // 2  # of those cells, in reading order. It also reads their next tiles
OLDEST = 31  # a cell's age is the steps since it changed, up to this
NOTICED, SUMMARY, KEY = 48, 64, 48  # cells in the summary of a frame; its width; that of the choice of an entry
SHAPES = 96  # the width in which an entry's pixels are read
SPONTANEOUS = 1e-4  # the rate of changes out of the blue from which a dream always evaluates a cell
NEVER = -1e4  # as a logit


class Block(nn.Module):
    """A residual SwiGLU layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = Linear(width, 2 * width), Linear(width, width, 0.5)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(normed(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


def normed(x: Tensor) -> Tensor:
    return x * (x.float().square().mean(-1, keepdim=True) + 1e-4).rsqrt()


def cosines(grid: tuple[int, int], width: int) -> Tensor:
    """(cells, width) random waves of the position, from a few cells long to longer than the frame."""
    places = torch.cartesian_prod(*map(torch.arange, grid)).float() * 16 / max(grid)
    frequencies = torch.randn(2, width) * torch.logspace(-1.1, -0.1, width)
    return 2**0.5 * (places @ frequencies + 2 * torch.pi * torch.rand(width)).cos()


def advanced(state: State, action: Tensor, tiles: Tensor) -> State:
    """The state's past, one frame later. Before an episode's first frame its tiles are -1, and that frame repeats."""
    past = state["tiles"].where(state["tiles"] >= 0, tiles[:, None])
    return state | {
        "tiles": torch.cat([past[:, 1:], tiles[:, None]], 1),
        "ages": (state["ages"] + 1).clamp(max=OLDEST) * (tiles == state["tiles"][:, -1]),
        "actions": torch.cat([state["actions"][:, 1:], action[:, None]], 1),
    }


class Context(NamedTuple):
    """What the cells of some frames share."""

    embeddings: Tensor  # (entries + 1, width). The last is of a cell outside the frame
    keys: Tensor  # (entries, KEY)
    unused: Tensor  # (entries,): NEVER for those that the dictionary does not hold yet
    summary: Tensor  # (rows, width)
    gains: Tensor  # (rows, width), by which the actions scale the first layer
    rewards: Tensor  # (rows, classes) logits
    ending: Tensor  # (rows,) logits


class Drawn(NamedTuple):
    """The next frames, as far as they are known."""

    tiles: Tensor  # (rows, cells)
    sums: Tensor  # (rows, cells, depth), of the sudden changes before each cell


class World(nn.Module):
    neighbours: Tensor  # (cells, AROUND). The number of cells stands for the outside

    def __init__(self, dictionary: Dictionary, actions: int, settings: TileSettings) -> None:
        super().__init__()
        self.grid, cells, (entries, values) = dictionary.grid, dictionary.width, dictionary.entries.shape
        width, depth, window = settings.units, settings.depth, 2 * REACH + 1
        numbers = F.pad(torch.arange(cells).view(self.grid), [REACH] * 4, value=cells)
        neighbours = numbers.unfold(0, window, 1).unfold(1, window, 1).reshape(cells, -1)
        self.register_buffer("neighbours", neighbours, persistent=False)

        self.embed_hidden, self.embed = Linear(values, SHAPES), Output(SHAPES, depth)
        self.embed_free = nn.Parameter(torch.zeros(entries + 1, depth))
        self.key, self.key_free = Linear(SHAPES, KEY), nn.Parameter(torch.zeros(entries, KEY))
        self.notice, self.notice_age = Linear(PAST * depth, SUMMARY), nn.Parameter(torch.randn(OLDEST + 1, SUMMARY) / 2)
        self.notice_place = nn.Parameter(cosines(self.grid, SUMMARY))
        self.gather, self.mix = Linear(SUMMARY, width), Block(width)
        self.act, self.outcome = Output(PAST * actions, width), Output(width, REWARD_CLASSES + 1, 0.1)
        self.around, self.earlier = Linear(PAST * AROUND * depth, width), Linear(EARLIER * depth, width, 0.5)
        self.place = nn.Parameter(0.2 * cosines(self.grid, width))
        self.age, self.sign = nn.Parameter(torch.zeros(OLDEST + 1, width)), nn.Parameter(torch.randn(3, width) / 4)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(settings.layers)))
        self.change, self.query = Output(width, 1, 0.1), Output(width, KEY + PAST, 0.3)
        self.steer, self.far = Output(PAST * actions, width, 0.5), Output(depth, width, 0.5)
        self.far_place, self.stressed = nn.Parameter(cosines(self.grid, depth)), nn.Parameter(torch.randn(width))

    def tables(self, dictionary: Dictionary, scene: Scene, keys: bool = True) -> tuple[Tensor, Tensor]:
        """Each entry's embedding and key: a function of its pixels, plus a free vector."""
        used = int(dictionary.size) if scene.mean.is_cpu else len(self.key_free)  # a CUDA graph needs fixed shapes
        shapes = self.embed_hidden((dictionary.entries[:used] - scene.mean) / scene.deviation).relu()
        embeddings = F.pad(self.embed(shapes), (0, 0, 0, len(self.embed_free) - used)) + self.embed_free
        return embeddings, self.key(shapes[: used * keys]) + self.key_free[: used * keys]

    def context(self, dictionary: Dictionary, scene: Scene, state: State, action: Tensor, keys: bool = True) -> Context:
        """The summary reads the cells that changed last or are unusual. It also predicts the reward and the ending."""
        embeddings, table = self.tables(dictionary, scene, keys)
        tiles, ages = state["tiles"], state["ages"]
        interest = OLDEST - ages + OLDEST // 2 * (tiles[:, -1] != scene.usual)
        order = interest * ages.shape[1] + torch.arange(ages.shape[1], device=ages.device)  # without ties
        cells = order.topk(min(NOTICED, ages.shape[1]), sorted=False).indices
        seen = F.embedding(tiles.mT.gather(1, cells[..., None].expand(-1, -1, PAST)), embeddings).flatten(2)
        things = (self.notice(seen) + F.embedding(ages.gather(1, cells), self.notice_age)).relu()
        weights = (interest.gather(1, cells)[:, None] > 0) / NOTICED**0.5
        pooled = (weights @ (things * F.embedding(cells, self.notice_place)))[:, 0]
        actions = torch.cat([state["actions"].flatten(1), action], 1)
        summary = self.mix(self.gather(pooled) + self.act(actions))
        outcome = self.outcome(normed(summary)).float()
        rewards = outcome[:, 1:].where(scene.reward_counts > 0, NEVER)
        unused = NEVER * (torch.arange(len(table), device=ages.device) >= dictionary.size)
        return Context(embeddings, table, unused, summary, 1 + self.steer(actions), rewards, outcome[:, 0] - 5)

    def from_past(self, context: Context, state: State, sign: Tensor, rows: Tensor, cells: Tensor) -> Tensor:
        """The first layer of these `cells` of these `rows`. `sign` is that of each row's reward."""
        x = self.around(self._read(context, state["tiles"], rows, self.neighbours[cells]))
        x = x * F.embedding(rows, context.gains) + F.embedding(
            rows, context.summary + F.embedding(sign.long() + 1, self.sign)
        )
        return x + F.embedding(cells, self.place) + F.embedding(state["ages"][rows, cells], self.age)

    def hidden(self, context: Context, past: Tensor, drawn: Drawn, rows: Tensor, cells: Tensor) -> Tensor:
        """The last layer. Of the frame that is being `drawn`, a cell reads only those before it."""
        near = self._read(context, drawn.tiles[:, None], rows, self.neighbours[cells, :EARLIER])
        far = F.embedding(rows * drawn.tiles.shape[1] + cells, drawn.sums.flatten(0, 1))
        return normed(self.blocks(past + self.earlier(near) + self.far(far.asinh())))

    def drawn(self, context: Context, tiles: Tensor, now: Tensor, near: Tensor) -> Drawn:
        """A change from `now` is sudden if it is not `near` an earlier one, as when a ball is served."""
        sudden = (tiles != now) & ~near
        each = sudden[..., None] * (F.embedding(tiles, context.embeddings) + self.far_place)
        return Drawn(tiles, F.pad(each[:, :-1].cumsum(1), (0, 0, 1, 0)))

    def _read(self, context: Context, frames: Tensor, rows: Tensor, places: Tensor) -> Tensor:
        """The embeddings at some `places` of all `frames`, one channel after the other, which a CPU gathers fastest."""
        frames, count = F.pad(frames, (0, 1), value=len(self.key_free)), frames.shape[1]
        starts = (rows * count + torch.arange(count, device=rows.device)[:, None]) * frames.shape[-1]
        tiles = frames.take(starts[:, None] + places.T).flatten(0, 1)
        return context.embeddings.T.contiguous().index_select(1, tiles.flatten()).view(-1, len(rows)).T

    def choices(self, context: Context, hidden: Tensor, own: Tensor, usual: Tensor) -> Tensor:
        """The logits of the entry that a cell changes into. Its `own` earlier tiles and its `usual` one get a bonus."""
        query, bonus = self.query(hidden).split([KEY, PAST], -1)
        bonus = F.pad(4 * bonus.float(), (0, 1), value=NEVER)  # the last is for the tile that it has now
        places = torch.cat([usual[:, None], own], 1)
        return F.linear(query, context.keys, context.unused).float().scatter_add_(1, places, bonus)

    def near_change(self, ages: Tensor) -> Tensor:
        """Whether each cell has a cell in reach that has just changed."""
        return self.within(ages < PAST - 1, REACH)

    def within(self, marked: Tensor, reach: int) -> Tensor:
        frames = marked.view(-1, 1, *self.grid).float()
        return F.conv2d(frames, frames.new_ones(1, 1, 2 * reach + 1, 2 * reach + 1), padding=reach).flatten(1) > 0.5

    def dream(
        self, dictionary: Dictionary, scene: Scene, state: State, action: Tensor, settings: TileSettings
    ) -> State:
        """Draw the reward, then each cell given those before it, so that a ball lands in one place.

        All cells are drawn at once, and again with the same uniforms wherever what they read has since changed.
        That soon settles on the frame that drawing them one by one would give.
        """
        context, now = self.context(dictionary, scene, state, action), state["tiles"][:, -1]
        reward = scene.rewards[draw(context.rewards, rng.uniform((len(now),), now.device), cut=0)]
        near = self.near_change(state["ages"])
        active = near & scene.moves | (now != scene.usual) | (scene.spontaneous > SPONTANEOUS)
        active[:, 0] = True  # so that there is one
        all_rows, all_cells = active.nonzero(as_tuple=True)
        past = self.from_past(context, state, reward.sign(), all_rows, all_cells)
        uniforms = rng.uniform((len(past), 3), now.device)
        drawn = self.drawn(context, now.clone(), now, near)
        due = torch.arange(len(past) * bool(dictionary.size > 1), device=now.device)
        while len(due):
            rows, cells = all_rows[due], all_cells[due]
            hidden, own = self.hidden(context, past[due], drawn, rows, cells), state["tiles"][rows, :, cells]
            cuts = torch.where(near[rows, cells], settings.cut, settings.sudden_cut)
            tiles = self.next_tiles(context, hidden, own, scene.usual[cells], uniforms[due], cuts)
            new, stale = tiles != drawn.tiles[rows, cells], F.pad(torch.zeros_like(active), (0, 1))
            drawn.tiles[rows, cells], stale[rows[new, None], self.neighbours[cells[new], -EARLIER:]] = tiles, True
            if (new & ~near[rows, cells]).any():
                before, drawn = drawn, self.drawn(context, drawn.tiles, now, near)
                stale[:, :-1] |= (drawn.sums != before.sums).any(-1)
            (due,) = stale[all_rows, all_cells].nonzero(as_tuple=True)
        return advanced(state, action, drawn.tiles) | {"reward": reward, "ending": context.ending.sigmoid()}

    def next_tiles(
        self, context: Context, hidden: Tensor, own: Tensor, usual: Tensor, uniforms: Tensor, cuts: Tensor
    ) -> Tensor:
        """Of some cells, each of which has its `own` past, three `uniforms` and one of the `cuts`."""
        changes = draw(F.pad(self.change(hidden).float(), (1, 0)), uniforms[:, 0], cuts[:, None]) > 0
        # A CUDA graph needs fixed shapes, and a CPU is faster without the cells that stay.
        tiles, at = own[:, -1].clone(), changes if hidden.is_cpu else slice(None)
        logits = self.choices(context, hidden[at], own[at], usual[at])
        tiles[at] = draw_entry(logits, usual[at], uniforms[at, 1:], cuts[at][:, None]).where(changes[at], tiles[at])
        return tiles

    def surprise(self, dictionary: Dictionary, scene: Scene, state: State, action: Tensor, after: State) -> Tensor:
        context, following = self.context(dictionary, scene, state, action), after["tiles"][:, -1]
        rows, cells = torch.ones_like(following).nonzero(as_tuple=True)
        sign = (after["reward"] / scene.reward_unit).round().sign()
        changes = (following != state["tiles"][:, -1]).flatten()
        drawn = self.drawn(context, following, state["tiles"][:, -1], self.near_change(state["ages"]))
        hidden = self.hidden(context, self.from_past(context, state, sign, rows, cells), drawn, rows, cells)
        nats = F.binary_cross_entropy_with_logits(self.change(hidden)[:, 0], changes.float(), reduction="none")
        own, usual = state["tiles"][rows, :, cells][changes], scene.usual[cells[changes]]
        logits = self.choices(context, hidden[changes], own, usual)
        nats[changes] += F.cross_entropy(logits, following.flatten()[changes], reduction="none")
        return nats.view_as(following)

    def for_browser(self, dictionary: Dictionary, scene: Scene) -> dict[str, Any]:
        size, (embeddings, keys) = int(dictionary.size), self.tables(dictionary, scene)
        data: dict[str, Any] = {name: x for name, x in self.named_parameters() if not name.startswith(("embed", "key"))}
        data |= dict(embeddings=torch.cat([embeddings[:size], embeddings[-1:]]), keys=keys[:size])
        data |= dict(entries=dictionary.entries[:size].byte(), usual=scene.usual, rewards=scene.rewards)
        data |= dict(possible=scene.reward_counts > 0, moves=scene.moves, spontaneous=scene.spontaneous > SPONTANEOUS)
        data |= dict(neighbours=self.neighbours, layers=len(self.blocks), shape=dictionary.shape)
        return data | dict(side=dictionary.side, grid=self.grid, PAST=PAST, OLDEST=OLDEST, NOTICED=NOTICED)


def draw_entry(logits: Tensor, usual: Tensor, uniforms: Tensor, cut: Tensor | float) -> Tensor:
    """First whether it is the `usual` one. Else the cut would favour that over a thing's many looks, and erase it."""
    others = logits.scatter(1, usual[:, None], NEVER)
    kinds = torch.cat([others.logsumexp(1, keepdim=True), logits.gather(1, usual[:, None])], 1)
    return usual.where(draw(kinds, uniforms[:, 0], cut) > 0, draw(others, uniforms[:, 1], cut))


def draw(logits: Tensor, uniforms: Tensor, cut: Tensor | float) -> Tensor:
    odds = (logits - logits.amax(-1, keepdim=True)).clamp(min=-50).exp()
    total = (odds * (odds > cut + 1e-20)).cumsum(-1)
    return torch.searchsorted(total, (1 - uniforms[:, None]) * total[:, -1:])[:, 0]

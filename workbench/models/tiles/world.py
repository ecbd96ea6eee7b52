"""One small network that predicts each cell's next tile from the tiles around it. dream.js does the same."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models import rng
from workbench.models.base import State
from workbench.models.layers import Linear, Output
from workbench.models.tiles.dictionary import Dictionary
from workbench.models.tiles.scene import REWARD_CLASSES, Scene
from workbench.settings import Settings

PAST, REACH, STRIDE = 3, 2, 3  # frames that a cell reads; cells each way; a frame takes STRIDE² passes
OLDEST = 31  # a cell's age is the steps since it changed, up to this
NOTICED, SUMMARY, KEY = 48, 64, 48  # cells in the summary of a frame; its width; that of the choice of an entry
SPONTANEOUS = 1e-4  # the rate of changes out of the blue from which a dream always evaluates a cell
CUT = 0.1  # a choice that is less likely than this times the likeliest is never dreamt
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

    embeddings: Tensor  # (entries + 2, width): also of a cell outside the frame, and of one not yet decided
    keys: Tensor  # (entries, KEY)
    summary: Tensor  # (rows, width)
    rewards: Tensor  # (rows, classes) logits
    ending: Tensor  # (rows,) logits


class World(nn.Module):
    neighbours: Tensor  # (cells, 25). The number of cells stands for the outside
    passes: Tensor  # (cells,)
    decided: Tensor  # (cells, 25): whether that neighbour comes in an earlier pass

    def __init__(self, dictionary: Dictionary, actions: int, settings: Settings) -> None:
        super().__init__()
        self.grid, cells, (entries, values) = dictionary.grid, dictionary.width, dictionary.entries.shape
        width, depth, window = settings.units, settings.depth, 2 * REACH + 1
        numbers = F.pad(torch.arange(cells).view(self.grid), [REACH] * 4, value=cells)
        neighbours = numbers.unfold(0, window, 1).unfold(1, window, 1).reshape(cells, -1)
        passes = (torch.cartesian_prod(*map(torch.arange, self.grid)) % STRIDE * torch.tensor([STRIDE, 1])).sum(-1)
        decided = F.pad(passes, (0, 1), value=STRIDE**2)[neighbours] < passes[:, None]
        for name, value in dict(neighbours=neighbours, passes=passes, decided=decided).items():
            self.register_buffer(name, value, persistent=False)

        self.embed, self.embed_free = Output(values, depth, 0.7), nn.Parameter(torch.zeros(entries + 2, depth))
        self.key_hidden, self.key = Linear(values, KEY), Linear(KEY, KEY)
        self.key_free = nn.Parameter(torch.zeros(entries, KEY))
        self.notice, self.notice_age = Linear(PAST * depth, SUMMARY), nn.Parameter(torch.randn(OLDEST + 1, SUMMARY) / 2)
        self.notice_place = nn.Parameter(cosines(self.grid, SUMMARY))
        self.gather, self.mix = Linear(SUMMARY, width), Block(width)
        self.act, self.outcome = Output(PAST * actions, width), Output(width, REWARD_CLASSES + 1, 0.1)
        self.around = Linear((PAST + 1) * window**2 * depth, width)
        self.place = nn.Parameter(0.2 * (cosines(self.grid, width) + torch.randn(STRIDE**2, width)[passes]))
        self.age, self.sign = nn.Parameter(torch.zeros(OLDEST + 1, width)), nn.Parameter(torch.randn(3, width) / 4)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(settings.layers)))
        self.change, self.query = Output(width, 1, 0.1), Output(width, KEY + PAST, 0.3)

    def tables(self, dictionary: Dictionary, scene: Scene, keys: bool = True) -> tuple[Tensor, Tensor]:
        """Each entry's embedding and key: a function of its pixels, plus a free vector."""
        pixels = (dictionary.entries - scene.mean) / scene.deviation
        used = keys * (int(dictionary.size) if pixels.is_cpu else len(pixels))  # a CUDA graph needs fixed shapes
        embeddings = F.pad(self.embed(pixels), (0, 0, 0, 2)) + self.embed_free
        return embeddings, self.key(self.key_hidden(pixels[:used]).relu()) + self.key_free[:used]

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
        summary = self.mix(self.gather(pooled) + self.act(torch.cat([state["actions"].flatten(1), action], 1)))
        outcome = self.outcome(normed(summary)).float()
        rewards = outcome[:, 1:].where(scene.reward_counts > 0, NEVER)
        return Context(embeddings, table, summary, rewards, outcome[:, 0] - 5)

    def hidden(self, context: Context, state: State, frames: Tensor, sign: Tensor, rows: Tensor, cells: Tensor) -> Tensor:
        """Of these `cells` of these `rows`. `frames` come from `framed`, and `sign` is that of each row's reward."""
        starts = (rows[:, None] * (PAST + 1) + torch.arange(PAST + 1, device=rows.device)) * frames.shape[-1]
        around = frames.take(starts[..., None] + self.neighbours[cells, None])
        around[:, -1] = around[:, -1].where(self.decided[cells], len(context.embeddings) - 1)
        shared = context.summary + F.embedding(sign.long() + 1, self.sign)
        seen = context.embeddings.T.contiguous().index_select(1, around.flatten(1).T.flatten())  # fastest this way round
        x = self.around(seen.view(self.around.weight.shape[1], len(rows)).T) + F.embedding(rows, shared)
        x = x + F.embedding(cells, self.place) + F.embedding(state["ages"][rows, cells], self.age)
        return normed(self.blocks(x))

    def framed(self, state: State, following: Tensor) -> Tensor:
        """The past frames and the `following` one, each with a last cell for the outside."""
        return F.pad(torch.cat([state["tiles"], following[:, None]], 1), (0, 1), value=len(self.key_free))

    def choices(self, context: Context, hidden: Tensor, own: Tensor, usual: Tensor, size: Tensor) -> Tensor:
        """The logits of the entry that a cell changes into. Its `own` earlier tiles and its `usual` one get a bonus."""
        query, bonus = self.query(hidden).split([KEY, PAST], -1)
        unused = NEVER * (torch.arange(len(context.keys), device=size.device) >= size)
        bonus = F.pad(4 * bonus.float(), (0, 1), value=NEVER)  # the last is for the tile that it has now
        places = torch.cat([usual[:, None], own], 1)
        return F.linear(query, context.keys, unused).float().scatter_add_(1, places, bonus)

    def near_change(self, ages: Tensor) -> Tensor:
        """Whether each cell has a cell in reach that has just changed."""
        recent = (ages < PAST - 1).view(-1, 1, *self.grid).float()
        return F.conv2d(recent, recent.new_ones(1, 1, 2 * REACH + 1, 2 * REACH + 1), padding=REACH).flatten(1) > 0.5

    def dream(self, dictionary: Dictionary, scene: Scene, state: State, action: Tensor) -> State:
        """Draw the reward, and then the frame in passes. Each sees the earlier ones, so a ball lands in one place."""
        context, now = self.context(dictionary, scene, state, action), state["tiles"][:, -1]
        reward = scene.rewards[draw(context.rewards, cut=0)]
        active = self.near_change(state["ages"]) | (now != scene.usual) | (scene.spontaneous > SPONTANEOUS)
        frames, sign = self.framed(state, now), reward.sign()
        for turn in range(STRIDE**2):
            rows, cells = (active & (self.passes == turn)).nonzero(as_tuple=True)
            hidden = self.hidden(context, state, frames, sign, rows, cells)
            changes = draw(F.pad(self.change(hidden), (1, 0)), CUT).bool() & (dictionary.size > 1)
            rows, cells, hidden = rows[changes], cells[changes], hidden[changes]
            logits = self.choices(context, hidden, state["tiles"][rows, :, cells], scene.usual[cells], dictionary.size)
            frames[rows, -1, cells] = draw(logits, CUT)
        return advanced(state, action, frames[:, -1, :-1]) | {"reward": reward, "ending": context.ending.sigmoid()}

    def surprise(self, dictionary: Dictionary, scene: Scene, state: State, action: Tensor, after: State) -> Tensor:
        context, following = self.context(dictionary, scene, state, action), after["tiles"][:, -1]
        rows, cells = torch.ones_like(following).nonzero(as_tuple=True)
        sign = (after["reward"] / scene.reward_unit).round().sign()
        hidden = self.hidden(context, state, self.framed(state, following), sign, rows, cells)
        changes = (following != state["tiles"][:, -1]).flatten()
        nats = F.binary_cross_entropy_with_logits(self.change(hidden)[:, 0], changes.float(), reduction="none")
        own, usual = state["tiles"][rows, :, cells][changes], scene.usual[cells[changes]]
        logits = self.choices(context, hidden[changes], own, usual, dictionary.size)
        nats[changes] += F.cross_entropy(logits, following.flatten()[changes], reduction="none")
        return nats.view_as(following)

    def for_browser(self, dictionary: Dictionary, scene: Scene) -> dict[str, Any]:
        size, (embeddings, keys) = int(dictionary.size), self.tables(dictionary, scene)
        data: dict[str, Any] = {name: x for name, x in self.named_parameters() if not name.startswith(("embed", "key"))}
        data |= dict(embeddings=torch.cat([embeddings[:size], embeddings[-2:]]), keys=keys[:size])
        data |= dict(entries=dictionary.entries[:size].byte(), usual=scene.usual, rewards=scene.rewards)
        data |= dict(possible=scene.reward_counts > 0, spontaneous=scene.spontaneous > SPONTANEOUS)
        data |= dict(neighbours=self.neighbours, passes=self.passes, layers=len(self.blocks), shape=dictionary.shape)
        return data | dict(side=dictionary.side, grid=self.grid, PAST=PAST, OLDEST=OLDEST, NOTICED=NOTICED, CUT=CUT)


def draw(logits: Tensor, cut: float) -> Tensor:
    odds = (logits - logits.amax(-1, keepdim=True)).clamp(min=-50).exp()
    total = (odds * (odds > max(cut, 1e-20))).cumsum(-1)
    return torch.searchsorted(total, (1 - rng.uniform((len(logits), 1), logits.device)) * total[:, -1:])[:, 0]

"""A world model of images as tiles, with a model-free agent. It is not DreamerV3 (docs/tiles.md)."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.models.actions import Actions
from workbench.models.base import Losses, Model, Rate
from workbench.models.observations import Observations, Packed
from workbench.models.sequences import Batch, State, Terms
from workbench.models.tiles.agent import Player, agent_losses, notice
from workbench.models.tiles.dictionary import Dictionary
from workbench.models.tiles.losses import LOSSES, world_losses
from workbench.models.tiles.pasts import WINDOW
from workbench.models.tiles.replaying import Codec, prioritised
from workbench.models.tiles.scene import Scene
from workbench.models.tiles.settings import PRESET, SIZES, LapseSettings, TileSettings
from workbench.models.tiles.world import OLDEST, PAST, World, advanced

MOST_CELLS = 2**14
WEIGHT_DECAY = 0.02
AVERAGED_SHARE = 0.05  # of the updates so far, over which the dream's weights are a moving average


class Lapsing(Model):
    settings_class = LapseSettings


class Tiles(Lapsing):
    """Its features are the last two frames' tiles, the last action, the reward, and the chance of an ending."""

    settings_class = TileSettings
    settings: TileSettings
    presets, sizes = {"tiles": PRESET}, SIZES
    loss_scales = {"world": 1.0}  # at 0, only the agent is computed
    task_statistics = ("scene.reward_sums", "scene.reward_counts")
    action_weights = (
        *("world.act", "world.steer", "average.act", "average.steer"),
        *("player.act", "player.head", "slow.act", "slow.head"),
    )
    updates: Tensor

    def __init__(self, observations: Observations, actions: Actions, settings: TileSettings, **parts: Any) -> None:
        super().__init__(observations, actions, settings)
        _check(observations, settings, parts)
        self.encoder = Dictionary(observations.images[0], settings.tile, settings.classes)
        if self.encoder.width > MOST_CELLS:
            raise ValueError(
                f"That makes {self.encoder.width:,} tiles a frame, and the limit is {MOST_CELLS:,}. Raise tile."
            )
        self.scene, self.world = Scene(self.encoder), World(self.encoder, actions.width, settings)
        self.average = copy.deepcopy(self.world).requires_grad_(False)
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))
        self.codec = Codec(self.encoder, self.scene)
        if not all(discrete for discrete, _ in actions.components):
            why = "Its agent needs discrete actions. Give your own or policy='random', or train with preset='grid'."
            self.lacks |= dict.fromkeys(["policy", "predict_value"], why)
        if self.has("policy"):
            self.player = Player(self.encoder, actions.components, settings)
            self.slow = copy.deepcopy(self.player).requires_grad_(False)

    @classmethod
    def suits(cls, observations: Observations) -> bool:
        return len(observations.keys) == len(observations.images) == 1

    def describe(self) -> str:
        agent = "a model-free agent" if self.has("policy") else "no agent, which needs rewards and discrete actions"
        return "{}×{} tiles (not DreamerV3) and {}".format(*self.encoder.grid, agent)

    # Watching and dreaming.

    def initial(self, rows: int) -> State:
        cells, zeros = self.encoder.width, self._anchor.new_zeros
        past = {"tiles": zeros(rows, PAST, cells).long() - 1, "ages": zeros(rows, cells).long()}
        return past | {
            "actions": zeros(rows, PAST - 1, self.actions.width),
            "reward": zeros(rows),
            "ending": zeros(rows),
        }

    def observe(self, state: State, action: Tensor, tokens: Tensor) -> tuple[State, Terms]:
        """The reward and the ending are those that it expected before it saw the frame."""
        real, before = state["tiles"][:, 0, 0] >= 0, state | {"tiles": state["tiles"].clamp(min=0)}
        context = self.average.context(self.encoder, self.scene, before, action, keys=False)
        outcome = {"reward": context.rewards.softmax(-1) @ self.scene.rewards, "ending": context.ending.sigmoid()}
        return advanced(state, action, tokens.long()) | {name: x * real for name, x in outcome.items()}, {}

    def imagine(self, state: State, action: Tensor) -> State:
        known = state | {"tiles": self.scene.usual.where(state["tiles"] < 0, state["tiles"])}
        return self.average.dream(self.encoder, self.scene, known, action, self.settings)

    def features(self, state: State) -> Tensor:
        outcome = torch.stack([state["reward"], state["ending"]], 1)
        return torch.cat([state["tiles"][:, -1], state["tiles"][:, -2], state["actions"][:, -1], outcome], 1)

    def predict_observation(self, features: Tensor) -> Any:
        return self.observations.unpack({self.encoder.name: self.encoder.draw(features[..., : self.encoder.width])})

    def predict_reward(self, features: Tensor) -> Tensor:
        return features[..., -2]

    def predict_continue(self, features: Tensor) -> Tensor:
        return 1 - features[..., -1]

    # For `views.cells`, and for a page to play in.

    @property
    def cell_grid(self) -> tuple[int, int]:
        return self.encoder.grid

    def cell_surprise(self, before: State, action: Tensor, after: State) -> Tensor:
        """-log p of each real tile, in nats."""
        known, past = before["tiles"][:, :1, 0] >= 0, before | {"tiles": before["tiles"].clamp(min=0)}
        return known * self.average.surprise(self.encoder, self.scene, past, action, after)

    def edit_cells(self, states: State, step: int, moves: list[tuple[int | None, int]]) -> State:
        state = {name: x[step : step + 1].clone() for name, x in states.items()}
        for source, target in moves:
            if source is None:
                state["tiles"][0, :, target], state["ages"][0, target] = self.scene.usual[target], OLDEST
            elif (states["tiles"][step, :, source] != self.scene.usual[source]).any():
                for name in "tiles", "ages":
                    state[name][..., target] = states[name][step, ..., source]
        return state

    def for_browser(self, first: Tensor) -> tuple[str, dict[str, Any]]:
        """The script that dreams, and what it needs to begin from the `first` tokens of some episodes."""
        data = self.average.for_browser(self.encoder, self.scene) | {"first": first.long()}
        data |= {"cut": self.settings.cut, "sudden_cut": self.settings.sudden_cut}
        return (Path(__file__).parent / "dream.js").read_text("utf-8"), data

    # The agent.

    def policy(self, features: Tensor) -> list[torch.distributions.Categorical]:
        return [torch.distributions.Categorical(logits=x) for x in self._play(features)[1].split(self.slow.widths, -1)]

    def predict_value(self, features: Tensor) -> Tensor:
        return self._play(features)[0] * self.scene.reward_unit

    def act(
        self, state: State, action: Tensor, packed: Packed, is_first: Tensor, mask: Any = None
    ) -> tuple[State, Tensor]:
        """Training acts with the latest weights, whose changes explore. Everything else takes their slow average."""
        past = state["tiles"].where(~is_first.to(self.device)[:, None, None], -1)
        action = action.to(self.device) * ~is_first.to(self.device)[:, None]
        features = self.features(state := advanced(state | {"tiles": past}, action, self.encoder(packed).long()))
        if not self.has("policy"):
            return state, self.choices(features, mask).sample()
        return state, self.player.policy(self._play(features, self.player)[1], mask).sample()

    def _play(self, features: Tensor, player: Player | None = None) -> tuple[Tensor, Tensor]:
        now, before, action, _ = features.flatten(0, -2).split([self.encoder.width] * 2 + [self.actions.width, 2], 1)
        value, logits = (player or self.slow)(notice(self.encoder, self.scene, now.long(), before.long()), action)
        return value.view(features.shape[:-1]), logits.view(*features.shape[:-1], -1)

    # Replay holds, for each step, how badly it was last predicted.

    def to_replay(self, state: State) -> State:
        zeros = self._anchor.new_zeros(len(next(iter(state.values()))))
        return {"surprise": state.get("surprise", zeros), "worst_cell": state.get("worst_cell", zeros).short()}

    # Learning.

    def sample(self, replay: Any) -> Any:
        """Sequences for the agent, and as their extra "frames" half as many steps for the world, by priority."""
        sequences = super().sample(replay).batch
        drawn = prioritised(replay, (self.settings.batch_size + 1) // 2, WINDOW)
        return drawn._replace(batch=sequences._replace(extra={"frames": drawn.batch}))

    def calibrate(self, replay: Any, batch: Batch, updates: int) -> None:
        """Ever more seldom, since the networks read a frame by how it differs from the usual one."""
        if not updates or (count := int(self.updates)) & (count - 1) == 0:
            self.scene.fit(self.encoder, replay.spread(1000)[self.encoder.name].long(), first=not self.updates)

    def losses(self, batch: Batch) -> Losses:
        losses = Losses({}, {name: value[:, None] for name, value in batch.extra["frames"].start.items()})
        if self._learns_world or not self.has("policy"):
            losses = world_losses(self.world, self.encoder, self.scene, batch.extra["frames"])
        if not self.has("policy"):
            return losses
        terms, metrics = agent_losses((self.player, self.slow), self.encoder, self.scene, batch, self.settings)
        return losses._replace(terms=losses.terms | terms, metrics=losses.metrics | metrics)

    def held_out_losses(self, batch: Batch) -> Terms:
        tiles = self.encoder(Packed({name: x[:, -WINDOW:] for name, x in batch.observation.items()}))
        start, ones = self.to_replay(batch.start), torch.ones_like(batch.reward[:, :1])
        last = batch.at(slice(-WINDOW, None))._replace(
            observation=Packed({self.encoder.name: tiles}), start=start, weight=ones
        )
        return world_losses(self.average, self.encoder, self.scene, last, stress=False).terms

    def rates(self) -> dict[str, Rate]:
        return {
            name: Rate(self.settings.actor_lr_share if name.startswith("player") else 1, rate.muon_share, WEIGHT_DECAY)
            for name, rate in super().rates().items()
        }

    def after_update(self, applied: Tensor) -> None:
        self.updates += applied
        if self._learns_world:
            _follow(self.average, self.world, applied / (1 + AVERAGED_SHARE * self.updates))
        if self.has("policy") and self.loss_scale("agent"):
            _follow(self.slow, self.player, applied * self.settings.slow_rate)

    @property
    def _learns_world(self) -> bool:
        return any(self.loss_scale(f"world/{name}") for name in LOSSES)


def _follow(slow: nn.Module, fast: nn.Module, share: Tensor) -> None:
    for old, new in zip(slow.parameters(), fast.parameters(), strict=True):
        if new.requires_grad:
            old.lerp_(new, share)


def _check(observations: Observations, settings: TileSettings, parts: Mapping[str, Any]) -> None:
    if not Tiles.suits(observations):
        keys = ", ".join(f"{key.name!r} ({key.kind})" for key in observations.keys)
        fix = (
            "preset='grid', or leave keys out with key_kinds"
            if observations.images
            else "preset='quick', or pixels=True"
        )
        raise ValueError(f"The tile model takes one image, and this observation has {keys}. Use {fix}.")
    if parts:
        raise ValueError(f"The tile model has no place for {', '.join(parts)}. Use preset='grid' or 'quick' for that.")
    if (settings.tile or 0) > (side := max(observations.images[0].shape[:2])):
        raise ValueError(f"tile={settings.tile:,} is larger than the image, whose longer side is {side}. Lower it.")

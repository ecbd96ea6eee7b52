"""A world model for images, whose state is a grid of cells. It is not DreamerV3's RSSM (docs/grid.md)."""

from typing import Any

from torch import Tensor, nn

from workbench.models.dreamer import DreamerV3
from workbench.models.dreamer.settings import widths
from workbench.models.grid.blind import Blind, BlindSettings
from workbench.models.grid.lookahead import Lookahead, LookaheadSettings
from workbench.models.grid.networks import GridDecoder, GridDynamics, GridEncoder, OnSummary, grid_of
from workbench.models.grid.oversampling import Oversampling, OversamplingSettings
from workbench.models.nn.decoders import Decoder
from workbench.models.nn.encoders import Encoder
from workbench.models.nn.heads import favour_small_bins
from workbench.models.observations import Observations
from workbench.models.sequences import State, Terms
from workbench.models.standardising import Standardising, StandardisingSettings

PRESET = dict(
    model="grid",
    size="grid",
    bins=127,
    gain=60.0,
    rescale=True,
    envs=16,
    train_ratio=4.0,
    batch_size=8,
    batch_length=8,
    event_share=0.25,
    blind_share=0.5,
    blind_weight=0.25,
    discount=0.97,
    return_lambda=0.8,
    horizon=2,
    tries=3,
    entropy=0.03,
    lr=4e-3,
    muon_lr=0.02,
    warmup=20,
    lr_decay=1000,
    slow_rate=0.05,
)


class GridSettings(BlindSettings, OversamplingSettings, StandardisingSettings, LookaheadSettings):
    pass


class Grid(Lookahead, Blind, Oversampling, Standardising, DreamerV3):
    """DreamerV3's heads and losses around the grid's networks. With a dynamics of your own, only the encoder stays."""

    settings_class = GridSettings
    settings: GridSettings
    presets = {"grid": PRESET}
    sizes = {"grid": widths(deter=48, hidden=128, classes=8, depth=32, units=128, stoch=1, layers=1)}
    loss_scales = {"chance": 0.3}
    action_weights = ("actor.head.heads", "rssm.action")

    @classmethod
    def suits(cls, observations: Observations) -> bool:
        return bool(observations.images)

    def describe(self) -> str:
        return "a grid of cells (not DreamerV3's RSSM)" if self._has_cells else super().describe()

    def make_encoder(self, own: nn.Module | None) -> Encoder:
        return super().make_encoder(GridEncoder(self.observations, self.settings) if own is None else own)

    def make_dynamics(self, own: nn.Module | None, tokens: int) -> Any:
        if own is not None:
            return super().make_dynamics(own, tokens)
        return GridDynamics(tokens, self.actions.width, self.settings, grid_of(self.observations.images))

    def make_decoder(self, own: nn.Module | None, observations: Observations) -> Decoder:
        is_ours = self._has_cells and own is None
        return super().make_decoder(
            GridDecoder(observations, self.rssm, self.settings) if is_ours else own, observations
        )

    def observe_or_imagine(self, state: State, action: Tensor, tokens: Tensor, blind: Tensor) -> tuple[State, Terms]:
        if self._has_cells:
            return self.rssm.observe_or_imagine(state, action, tokens, blind)
        return super().observe_or_imagine(state, action, tokens, blind)

    @property
    def head_width(self) -> int:  # type: ignore[override]
        return self.settings.units if self._has_cells else self.width

    def make_head(self, kind: Any, *arguments: Any) -> nn.Module:
        head = super().make_head(kind, *arguments)
        if not self._has_cells:
            return head
        favour_small_bins(head)
        return OnSummary(self.head_width, head)

    @property
    def cell_grid(self) -> tuple[int, int] | None:
        return getattr(self.rssm, "grid", None)

    def cell_surprise(self, before: State, action: Tensor, after: State) -> Tensor:
        """The squared distance from each cell's predicted code to the seen one."""
        return (self.imagine(before, action)["cells"] - after["cells"])[..., self.settings.deter :].square().sum(-1)

    def edit_cells(self, states: State, step: int, moves: list[tuple[int | None, int]]) -> State:
        """A cell with no source gets its median over the `states`. Any other gains what is unusual in its source."""
        usual, unedited = states["cells"].median(0).values, states["cells"][step]
        edited = unedited.clone()
        for source, target in moves:
            edited[target] = usual[target] if source is None else edited[target] + (unedited - usual)[source]
        return {"cells": edited.clamp(-1, 1)[None] if moves else unedited[None]}

    @property
    def _has_cells(self) -> bool:
        return isinstance(self.rssm, GridDynamics)

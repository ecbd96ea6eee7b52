"""DreamerV3 with the departures that let it learn in minutes (docs/training.md). Each has a file and a setting."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.models.actions import Actions
from workbench.models.base import Rate
from workbench.models.dreamer import DreamerV3
from workbench.models.mixing import mixed
from workbench.models.nn.distributions import LatentProbs
from workbench.models.nn.layers import NormAct, keep_magnitude
from workbench.models.nn.scaling import Scale
from workbench.models.observations import ImageKey, Observations, VectorKey
from workbench.models.quick import images
from workbench.models.quick.action_values import ValuingActions
from workbench.models.quick.carrying import Carrying, carried_keys
from workbench.models.quick.memory import GatedCore, Remembering
from workbench.models.quick.prior import LinkedRSSM
from workbench.models.quick.settings import (
    FOR_CARRIED,
    FOR_IMAGES,
    FOR_LOGS,
    FOR_SLOPES,
    FOR_VALUES,
    FOR_VECTORS,
    FOR_WIDE,
    PRESET,
    SIZES,
    WIDE,
    QuickSettings,
)
from workbench.models.quick.units import InTaskUnits
from workbench.models.rssm import RSSM, Core
from workbench.models.standardising import Standardised, Standardising

DISCRETE_WEIGHT = 2.0  # of a cross-entropy, with `balance`


class Quick(Carrying, ValuingActions, Remembering, InTaskUnits, Standardising, DreamerV3):
    settings_class = QuickSettings
    settings: QuickSettings
    presets, sizes = {"quick": PRESET}, SIZES
    loss_scales = {"recall": 10.0}
    task_statistics = ("advantage_spread",)
    action_weights = ("rssm.core.action_gates", "memory.rewards")

    def __init__(self, *arguments: Any, **own: Any) -> None:
        super().__init__(*arguments, **own)
        for module in self.modules():
            if isinstance(module, NormAct):
                module.centred = self.settings.layer_norm

    @classmethod
    def adapt(
        cls, preset: str, observations: Observations, actions: Actions, given: Mapping[str, Any], recorded: bool
    ) -> dict[str, Any]:
        """One recipe, which follows the spaces and the user's parts. Its widths give way to a size that is given."""
        is_wide = sum(key.shape[0] for key in observations.vectors) > WIDE and "size" not in given
        values = PRESET | (FOR_IMAGES if observations.images else FOR_WIDE if is_wide else {})
        dynamics = given.get("dynamics") or RSSM
        is_rssm = isinstance(dynamics, type) and issubclass(dynamics, RSSM) and given.get("model") in (None, "rssm")
        if given.get("decoder") or not is_rssm:
            values |= {"carry": False}  # so that the user's parts are what predicts every key
        carried = carried_keys(observations) if given.get("carry", values["carry"]) else []
        if recorded:
            return values | (FOR_LOGS if carried or not observations.images else {})
        if observations.images or not is_rssm:
            return values
        is_exact = len(carried) == len(observations.keys)
        values |= FOR_VECTORS | (FOR_CARRIED if is_exact and "size" not in given else {})
        # Among a few choices, REINFORCE in long dreams learns sooner, if the state is carried and so they are exact.
        has_slopes = not all(discrete for discrete, _ in actions.components)
        is_ours = given.get("reward_gain", True) and not any(map(given.get, ("actor", "critic", "tries")))
        if is_ours and given.get("action_critic", has_slopes or not carried or bool(given.get("real_share"))):
            return values | FOR_VALUES | (FOR_SLOPES if has_slopes else {})
        return values

    def _make_scale(self, key: ImageKey | VectorKey) -> Scale:
        """With `balance`, a key of n values weighs √n, so that one gain suits a pole and a picture."""
        scale = super()._make_scale(key)
        if self.settings.balance and isinstance(scale, Standardised):
            scale.weight *= DISCRETE_WEIGHT if scale.classes else math.prod(key.shape) ** 0.5
        return scale

    def make_vector_encoder(self) -> nn.Module:
        layers: Any = super().make_vector_encoder()
        if not self.settings.gain:
            return layers
        keep_magnitude(layers[0], 2.0)
        return Balanced(layers, self.observations.vectors) if self.settings.balance else layers

    def make_image_encoder(self) -> nn.Module:
        if (network := images.ENCODERS.get(self.settings.image_net)) is None:
            return super().make_image_encoder()
        return network(self.observations.images, self.settings)

    def make_image_decoder(self) -> nn.Module:
        if (network := images.DECODERS.get(self.settings.image_net)) is None:
            return super().make_image_decoder()
        return network(self.observations.images, self.width, self.settings)

    def make_dynamics(self, own: nn.Module | None, tokens: int) -> Any:
        """A user's subclass of the paper's RSSM gets the same departures, so that the two can be compared."""
        dynamics = QuickRSSM(tokens, self.actions.width, self.settings) if own is None else own
        for module in list[Any](dynamics.modules()):
            if isinstance(module, Core) and own is not None:
                _prepare(module, self.settings)
            is_papers = isinstance(module, RSSM) and isinstance([None, *module.prior.children()][-1], LatentProbs)
            if is_papers and self.settings.linked_prior:
                module.__class__ = mixed(type(module), LinkedRSSM)
                module.link()
        return self.carrying(dynamics)

    def rates(self) -> dict[str, Rate]:
        rates, share = super().rates(), self.settings.actor_lr_share
        return rates | {name: rate._replace(share=share) for name, rate in rates.items() if name.startswith("actor.")}


class Balanced(nn.Sequential):
    """Its `layers` get each one-hot times the root of its classes. One of many is otherwise lost among the biases."""

    factors: Tensor

    def __init__(self, layers: nn.Sequential, keys: list[VectorKey]) -> None:
        super().__init__(*layers)
        factors = [torch.full(key.shape, float(np.mean(key.classes or 1)) ** 0.5) for key in keys]
        self.register_buffer("factors", torch.cat(factors), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input * self.factors)


class QuickRSSM(RSSM):
    def make_core(self, actions: int) -> Core:
        return _prepare(super().make_core(actions), self.sizes)


def _prepare(core: Any, settings: Any) -> Core:
    if settings.gain:
        keep_magnitude(core.from_action, 1.0)
    if settings.memory:
        core.__class__ = mixed(type(core), GatedCore)
        core.add_gates()
    return core

"""DreamerV3's networks one at a time, from spaces and a size."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from torch import nn

from workbench.checks import check_names
from workbench.models import parts
from workbench.models.actions import Actions
from workbench.models.base import Model
from workbench.models.dreamer import DreamerV3
from workbench.models.observations import Observations
from workbench.models.registry import model_class, resolve_settings
from workbench.settings import WIDTHS

OPTIONS = ("model_size", *WIDTHS, "bins", "image_net", "gain", "key_kinds", "free_nats")


class DreamerV3Catalog:
    """Builds DreamerV3's networks for a pair of spaces. Every builder returns a fresh module.

    `model_config_dict` holds `model_size` (by default "12m") and, optionally, single widths such as `deter`,
    and `key_kinds`. docs/models.md lists them all.
    """

    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, model_config_dict: Mapping[str, Any] | None = None
    ) -> None:
        config = {name: value for name, value in (model_config_dict or {}).items() if value is not None}
        check_names("model option", config, OPTIONS)
        size = str(config.pop("model_size", "12m"))
        settings: Any = resolve_settings("paper", {"size": size, **config})
        self.observation_space, self.action_space, self.model_size = observation_space, action_space, settings.size
        self._observations = Observations(observation_space, settings.key_kinds)
        self._observations.warn_of_unread()
        self._arguments, self._class = (self._observations, Actions(action_space), settings), model_class(settings, {})
        self._maker = self._class.__new__(self._class)  # an agent with no networks yet, whose methods make each
        Model.__init__(self._maker, *self._arguments)
        self._maker.width = settings.features

    @property
    def is_img_space(self) -> bool:
        """Whether the observation is an image, or holds one."""
        return bool(self._observations.images)

    @property
    def is_gray_scale(self) -> bool:
        """Whether there are images, all of rank 2 or with one channel."""
        return self.is_img_space and all(key.shape[-1] == 1 for key in self._observations.images)

    @property
    def feature_size(self) -> int:
        """The width of a state's features, which the decoder, actor and critic take."""
        return self._maker.width

    def build_encoder(self, framework: str = "torch") -> nn.Module:
        """Maps observations, as arrays or tensors, to tokens."""
        _require_torch(framework)
        return self._maker.make_encoder(None)

    def build_decoder(self, framework: str = "torch") -> nn.Module:
        """Maps features to tensors in the observation's structure, shapes and units."""
        _require_torch(framework)
        return self._maker.make_decoder(None, self._observations)

    def build_rssm(self, framework: str = "torch", *, tokens: int | None = None) -> nn.Module:
        """The dynamics. `tokens` is the width of the encoder's output, by default that of `build_encoder`."""
        _require_torch(framework)
        return self._maker.make_dynamics(None, tokens or self.build_encoder().width)

    def build_actor(self, framework: str = "torch") -> nn.Module:
        """Maps features to a distribution over actions."""
        _require_torch(framework)
        return self._maker.make_actor(None)

    def build_critic(self, framework: str = "torch") -> nn.Module:
        """Maps features to a distribution whose `mean()` is the value."""
        _require_torch(framework)
        return self._maker.make_critic(None)

    def build_agent(self, framework: str = "torch", **own: parts.Factory | None) -> DreamerV3:
        """All the networks together. The keywords make parts of your own, like those of `Experiment`."""
        _require_torch(framework)
        check_names("part", own, parts.PARTS)
        given = {name: part for name, part in own.items() if part is not None}
        return self._class(*self._arguments, **given)


def _require_torch(framework: str) -> None:
    if framework != "torch":
        raise NotImplementedError(f"The networks exist only for framework='torch', not {framework!r}.")

"""DreamerV3's networks one at a time, from spaces and a size."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from workbench.checks import check_names
from workbench.models import parts
from workbench.models.actions import Actions
from workbench.models.agent import Agent
from workbench.models.decoders import Decoder
from workbench.models.encoders import Encoder
from workbench.models.heads import Actor, TwoHotHead
from workbench.models.observations import Observations
from workbench.models.registry import with_widths
from workbench.models.rssm import RSSM
from workbench.settings import WIDTHS, Settings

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
        self._settings = with_widths(Settings(size=size).replace(config), Agent)
        self.observation_space, self.action_space, self.model_size = (
            observation_space,
            action_space,
            self._settings.size,
        )
        self._observations = Observations(observation_space, self._settings.key_kinds)
        self._observations.warn_of_unread()
        self._actions = Actions(action_space)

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
        return self._settings.features

    def build_encoder(self, framework: str = "torch") -> Encoder:
        """Maps observations, as arrays or tensors, to tokens."""
        _require_torch(framework)
        return Encoder(self._observations, self._settings)

    def build_decoder(self, framework: str = "torch") -> Decoder:
        """Maps features to tensors in the observation's structure, shapes and units."""
        _require_torch(framework)
        return Decoder(self._observations, self.feature_size, self._settings)

    def build_rssm(self, framework: str = "torch", *, tokens: int | None = None) -> RSSM:
        """The dynamics. `tokens` is the width of the encoder's output, by default that of `build_encoder`."""
        _require_torch(framework)
        return RSSM(tokens or self.build_encoder().width, self._actions.width, self._settings)

    def build_actor(self, framework: str = "torch") -> Actor:
        """Maps features to a distribution over actions."""
        _require_torch(framework)
        return Actor(self.feature_size, self._settings, self._actions)

    def build_critic(self, framework: str = "torch") -> TwoHotHead:
        """Maps features to a distribution whose `mean()` is the value."""
        _require_torch(framework)
        return TwoHotHead(self.feature_size, self._settings, self._settings.layers)

    def build_agent(self, framework: str = "torch", **own: parts.Factory | None) -> Agent:
        """All the networks together. The keywords make parts of your own, like those of `Experiment`."""
        _require_torch(framework)
        check_names("part", own, parts.PARTS)
        given = {name: part for name, part in own.items() if part is not None}
        return Agent(self._observations, self._actions, self._settings, **given)


def _require_torch(framework: str) -> None:
    if framework != "torch":
        raise NotImplementedError(f"The networks exist only for framework='torch', not {framework!r}.")

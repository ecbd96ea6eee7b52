"""DreamerV3's networks: the world model (equation 1), and the actor and the critic (equation 4)."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from workbench.checks import check_memory
from workbench.models import parts
from workbench.models.actions import Actions
from workbench.models.dreamer.settings import DreamerSettings
from workbench.models.masking import PredictsMasks
from workbench.models.nn.decoders import ConvDecoder, Decoder, VectorDecoder
from workbench.models.nn.distributions import Joint
from workbench.models.nn.encoders import ConvEncoder, Encoder
from workbench.models.nn.heads import Actor, ContinueHead, HuberHead, TwoHotHead
from workbench.models.nn.layers import BLOCKS, mlp
from workbench.models.nn.scaling import Scale
from workbench.models.observations import Observations
from workbench.models.rssm import RSSM
from workbench.models.sequences import State


class Agent(PredictsMasks):
    """`own` makes the parts that are the user's. Each `make_` method is given that part, or None."""

    settings_class = DreamerSettings
    settings: DreamerSettings
    task_statistics: ClassVar[tuple[str, ...]] = ("return_range", "advantage_moments")
    action_weights: ClassVar[tuple[str, ...]] = ("actor.heads", "rssm.core.from_action", "legal")
    return_range: Tensor
    advantage_moments: Tensor

    def __init__(
        self, observations: Observations, actions: Actions, settings: DreamerSettings, **own: parts.Factory
    ) -> None:
        super().__init__(observations, actions, settings)
        _check_size(settings)
        self.own, shapes = tuple(own), dict(observations.shapes)
        offered: dict[str, Any] = {"sizes": settings, "actions": actions.width}

        def users(name: str, *arguments: Any) -> Any:
            return parts.build(name, own[name], arguments, offered) if name in own else None

        # The order of making decides which of the seed's numbers each weight gets.
        self.encoder = self.make_encoder(users("encoder", shapes))
        offered["tokens"] = tokens = self.encoder.width
        self.rssm = self.make_dynamics(users("dynamics", tokens, actions.width), tokens)
        self.width = width = parts.check_dynamics("dynamics", self.rssm, tokens, actions.width, self.device)
        self.decoder = self.make_decoder(users("decoder", shapes, width), observations)
        actor, critic = users("actor", width, actions.width), users("critic", width)
        actor, critic = self.make_actor(actor), self.make_critic(critic)
        extra_loss, extra_reward = users("extra_loss", width), users("extra_reward", width, actions.width)

        # The order of assigning is that of the optimiser's state in runs of format 1.
        self.reward = self.make_scalar_head(layers=1)
        self.continues = self.make_head(ContinueHead)
        self.actor, self.critic = actor, critic
        self.slow_critic = copy.deepcopy(critic).requires_grad_(False)
        self.extra_loss, self.extra_reward = extra_loss, extra_reward
        self.register_buffer("return_range", torch.zeros(2))
        self.register_buffer("advantage_moments", torch.zeros(3))
        for method, head in ("policy", actor), ("predict_value", critic), ("predict_reward", self.reward):
            if not self.has(method):
                head.requires_grad_(False)

    # Making the networks.

    def make_encoder(self, own: nn.Module | None) -> Encoder:
        observations = self.observations
        vectors = self.make_vector_encoder() if observations.vectors and own is None else None
        images = self.make_image_encoder() if observations.images and own is None else None
        return Encoder(observations, self.make_scales(observations), vectors, images, own)

    def make_vector_encoder(self) -> nn.Module:
        return mlp(sum(key.shape[0] for key in self.observations.vectors), self.settings.units, self.settings.layers)

    def make_image_encoder(self) -> nn.Module:
        return ConvEncoder(self.observations.images, self.settings.depth)

    def make_dynamics(self, own: nn.Module | None, tokens: int) -> Any:
        return RSSM(tokens, self.actions.width, self.settings) if own is None else own

    def make_decoder(self, own: nn.Module | None, observations: Observations) -> Decoder:
        s, vectors = self.settings, None
        if observations.vectors and own is None:
            vectors = VectorDecoder(observations.vectors, self.width, s.deter, s.units, s.layers)
        images = self.make_image_decoder() if observations.images and own is None else None
        return Decoder(observations, self.make_scales(observations), self.width, vectors, images, own)

    def make_image_decoder(self) -> nn.Module:
        s = self.settings
        deter = s.deter if self.width == s.features else 0  # another dynamics' features need not have that part
        return ConvDecoder(self.observations.images, self.width, deter, s.units, s.depth)

    def make_scales(self, observations: Observations) -> list[Scale]:
        scales = [self._make_scale(key) for key in observations.keys]
        for scale in scales:
            scale.symlog &= self.settings.symlog
        return scales

    def make_actor(self, own: nn.Module | None) -> Any:
        if own is not None:
            return parts.OwnActor(own, self.actions)
        s = self.settings
        return self.make_head(Actor, s.layers, self.actions.components, (s.min_std, s.max_std))

    def make_critic(self, own: nn.Module | None) -> Any:
        return self.make_scalar_head(self.settings.layers) if own is None else parts.OwnCritic(own)

    def make_scalar_head(self, layers: int) -> Any:
        if self.settings.heads == "huber":
            return self.make_head(HuberHead, layers)
        return self.make_head(TwoHotHead, layers, self.settings.bins)

    def make_head(self, kind: Any, *arguments: Any) -> Any:
        return kind(self.head_width, self.settings.units, *arguments)

    @property
    def head_width(self) -> int:  # type: ignore[override]
        """How many of the features the heads read."""
        return self.width

    @property
    def own_parts(self) -> list[nn.Module]:
        return [self if name == "model" else getattr(self, "rssm" if name == "dynamics" else name) for name in self.own]

    def describe(self) -> str:
        return f"size {self.settings.size}"

    # The dynamics.

    def initial(self, rows: int) -> State:
        return self.rssm.initial(rows)

    def observe(self, state: State, action: Tensor, tokens: Tensor) -> tuple[State, Mapping[str, Tensor]]:
        return self.rssm.observe(state, action, tokens)

    def imagine(self, state: State, action: Tensor) -> State:
        return self.rssm.imagine(state, action)

    def features(self, state: State) -> Tensor:
        return self.rssm.features(state)

    def to_replay(self, state: State) -> State:
        return getattr(self.rssm, "to_replay", dict)(state)

    def from_replay(self, stored: State) -> State:
        return getattr(self.rssm, "from_replay", dict)(stored)

    # The heads.

    def predict_observation(self, features: Tensor) -> Any:
        return self.decoder(features)

    def predict_reward(self, features: Tensor) -> Tensor:
        return self.reward(features).mean()

    def predict_discount(self, features: Tensor) -> Tensor:
        """The chance of going on, times γ, which is what the continue head learns."""
        return self.continues(features).squeeze(-1).float().sigmoid()

    def predict_continue(self, features: Tensor) -> Tensor:
        return (self.predict_discount(features) / max(self.settings.discount, 1e-6)).clamp(max=1)

    def predict_value(self, features: Tensor) -> Tensor:
        return self.critic(features).mean()

    def policy(self, features: Tensor, mask: Tensor | None = None, taken: Tensor | None = None) -> Joint:
        return self.masked(self.actor(features), features, mask, taken)

    def choices(self, features: Tensor, mask: Tensor | None = None) -> Joint:
        return self.policy(features, mask) if self.has("policy") else super().choices(features, mask)


def _check_size(s: DreamerSettings) -> None:
    """Drawing too many weights would take minutes before it failed, so the largest layers are counted first."""
    weights = 4 * s.deter**2 // BLOCKS + s.features * (3 * s.hidden + 5 * s.units) + s.hidden**2
    weights += 4 * (s.layers - 1) * s.units**2 + 1000 * s.depth**2
    widths = ", ".join(
        f"{name}={getattr(s, name):,}" for name in ("deter", "hidden", "stoch", "classes", "units", "depth")
    )
    check_memory(f"A model with {widths}", 16 * weights)  # with a gradient and two moments for each

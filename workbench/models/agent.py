"""DreamerV3: its networks in one module, behind the interface of every model."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from workbench.models import lookahead, parts, presets
from workbench.models.actions import Actions
from workbench.models.base import Batch, Losses, Model, Rate, State, Terms
from workbench.models.decoders import Decoder
from workbench.models.distributions import Joint
from workbench.models.encoders import Encoder
from workbench.models.heads import LEGAL_FROM, Actor, ContinueHead, LegalHead, TwoHotHead
from workbench.models.losses import compute_losses
from workbench.models.memory import MemoryLosses
from workbench.models.observations import Observations
from workbench.models.rng import as_global
from workbench.models.rssm import RSSM
from workbench.models.units import InUnits, keep_in_units
from workbench.settings import Settings


class Agent(Model):
    """The world model (equation 1), and the actor and the critic (equation 4).

    `rssm` is the dynamics: the paper's, or your own. `legal` predicts the action mask, and is None until the
    environment has given one.
    """

    presets = presets.PRESETS
    loss_scales = {"rep": 0.1, "repval": 0.3, "recall": 10.0}  # the β of equation 2, and of two more losses
    task_statistics = ("return_range", "value_spreads", "advantage_spread")
    action_weights: ClassVar[tuple[str, ...]] = (
        "actor.heads",
        "rssm.core.from_action",
        "rssm.core.action_gates",
        "memory.rewards",
    )

    return_range: Tensor  # the running 5th and 95th percentiles of imagined returns
    value_spreads: Tensor  # with `tries`: the running deviations of tried values and of real advantages

    def __init__(self, observations: Observations, actions: Actions, settings: Settings, **own: parts.Factory) -> None:
        """`own` makes the parts that are the user's."""
        super().__init__(observations, actions, settings)
        self.own, shapes = tuple(own), dict(observations.shapes)
        offered: dict[str, Any] = {"sizes": settings, "actions": actions.width}

        def made(name: str, *arguments: Any) -> Any:
            return parts.build(name, own[name], arguments, offered)

        # The order of making decides which of the seed's numbers each weight gets.
        network = made("encoder", shapes) if "encoder" in own else self.make_encoder()
        self.encoder = Encoder(observations, settings, network)
        offered["tokens"] = tokens = self.encoder.width
        self.rssm: Any = made("dynamics", tokens, actions.width) if "dynamics" in own else self.make_dynamics(tokens)
        self.width = width = parts.check_dynamics("dynamics", self.rssm, tokens, actions.width, self.device)
        network = made("decoder", shapes, width) if "decoder" in own else self.make_decoder()
        self.decoder = Decoder(observations, width, settings, network)
        actor = parts.OwnActor(made("actor", width, actions.width), actions) if "actor" in own else None
        critic: Any = parts.OwnCritic(made("critic", width)) if "critic" in own else None
        actor, critic = actor or self.make_head(Actor, actions), critic or self.make_head(TwoHotHead, settings.layers)
        extra_loss = made("extra_loss", width) if "extra_loss" in own else None
        extra_reward = made("extra_reward", width, actions.width) if "extra_reward" in own else None

        # The order of these is that of the optimiser's state in runs of format 1.
        reward, continues = self.make_head(TwoHotHead), self.make_head(ContinueHead)
        if settings.reward_gain:
            reward, critic = InUnits(reward), InUnits(critic)
            self.register_buffer("reward_varies", torch.tensor(False))
            self.register_buffer("advantage_spread", torch.zeros(()))
        self.reward, self.continues = reward, continues
        self.actor, self.critic = actor, critic
        self.slow_critic = copy.deepcopy(critic).requires_grad_(False)
        self.extra_loss, self.extra_reward = extra_loss, extra_reward
        self.legal: LegalHead | None = None
        self.memory = MemoryLosses(self.head_width, tokens, actions.width) if settings.memory else None
        self.register_buffer("return_range", torch.zeros(2))
        if settings.tries:
            self.register_buffer("value_spreads", torch.zeros(2))
        for method, head in ("policy", actor), ("predict_value", critic), ("predict_reward", reward):
            if not self.has(method):
                head.requires_grad_(False)

    # The networks, which a relative of DreamerV3 replaces.

    def make_encoder(self) -> nn.Module | None:
        """A network like a user's `encoder`, or None for the paper's."""
        return None

    def make_dynamics(self, tokens: int) -> nn.Module:
        return RSSM(tokens, self.actions.width, self.settings)

    def make_decoder(self) -> nn.Module | None:
        return None

    def make_head(self, kind: Any, *arguments: Any) -> Any:
        return kind(self.head_width, self.settings, *arguments)

    @property
    def head_width(self) -> int:
        """How many of the features, counted from the end, the heads read."""
        return self.width

    def expect_masks(self) -> None:
        """No space declares a mask that comes in `info`, so its head is added when the first one is seen."""
        if self.legal is None:
            with as_global(torch.Generator().manual_seed(0)):
                self.legal = LegalHead(self.head_width, self.settings.units, self.actions.width).to(self.device)

    @property
    def has_masks(self) -> bool:
        return self.legal is not None

    def make_room_for(self, weights: Mapping[str, Tensor]) -> None:
        if "legal.out.weight" in weights:
            self.expect_masks()

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **keywords: Any) -> Any:
        """The saved agent may have met a mask, or have been trained with or without `tries`."""
        self.make_room_for(state_dict)
        state = {name: value for name, value in state_dict.items() if name != "value_spreads"}
        if self.settings.tries:
            state["value_spreads"] = state_dict.get("value_spreads", self.value_spreads)
        return super().load_state_dict(state, *arguments, **keywords)

    @classmethod
    def adapt(
        cls, preset: str, observations: Observations, actions: Actions, on_gpu: bool, given: Collection[str]
    ) -> dict[str, Any]:
        return presets.adapt_quick(observations, on_gpu, given) if preset == "quick" else cls.presets[preset]

    def describe(self) -> str:
        return f"size {self.settings.size}"

    @property
    def own_parts(self) -> list[nn.Module]:
        return [self if name == "model" else getattr(self, "rssm" if name == "dynamics" else name) for name in self.own]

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

    def observe_or_imagine(self, state: State, action: Tensor, tokens: Tensor, blind: Tensor) -> tuple[State, Terms]:
        return getattr(self.rssm, "observe_or_imagine", super().observe_or_imagine)(state, action, tokens, blind)

    # The heads.

    def predict_observation(self, features: Tensor) -> Any:
        return self.decoder(features)

    def predict_reward(self, features: Tensor) -> Tensor:
        return self.reward(features).mean()

    def predict_continue(self, features: Tensor) -> Tensor:
        learnt = self.continues(features).squeeze(-1).float().sigmoid()
        return (learnt / max(self.learnt_discount, 1e-6)).clamp(max=1)

    def predict_discount(self, features: Tensor) -> Tensor:
        """The chance of going on, times γ."""
        learnt = self.continues(features).squeeze(-1).float().sigmoid()
        return learnt * self.settings.discount if self.settings.reward_gain else learnt

    @property
    def learnt_discount(self) -> float:
        """The paper's continue head learns γ where an episode goes on. Its noise about γ hides a rare ending."""
        return 1.0 if self.settings.reward_gain else self.settings.discount

    def predict_value(self, features: Tensor) -> Tensor:
        return self.critic(features).mean()

    def predict_legal(self, features: Tensor) -> Tensor:
        """Never none: where all are unlikely, the likeliest."""
        assert self.legal is not None
        return (logits := self.legal(features)) >= logits.amax(-1, keepdim=True).clamp(max=0)

    def policy(self, features: Tensor, mask: Tensor | None = None, taken: Tensor | None = None) -> Joint:
        """The actor's distribution over the actions that `mask` allows, or else those that the model expects it to.

        Actions that were `taken` from these features count as legal, so that their log-probabilities stay of use.
        """
        if mask is None and self.legal is not None:
            with torch.no_grad():
                mask = self.legal(features) > LEGAL_FROM
        policy = self.actor(features)
        return policy if mask is None else policy.masked(mask.to(self.device), taken)

    def choices(self, features: Tensor, mask: Tensor | None = None) -> Joint:
        return self.policy(features, mask) if self.has("policy") else super().choices(features, mask)

    # Learning.

    def sample(self, replay: Any) -> Any:
        drawn = super().sample(replay)
        if self.settings.tries and self.has("policy"):
            drawn = drawn._replace(batch=drawn.batch._replace(extra=lookahead.sample_recent(replay, self.settings)))
        return drawn

    def calibrate(self, replay: Any, batch: Batch, first: bool) -> None:
        if self.settings.reward_gain:
            keep_in_units(self, replay, batch.reward[~batch.is_first], first)

    def loss_scale(self, name: str) -> float:
        """What follows a step of an explorer says nothing of the actor's returns, so the critic leaves replay out."""
        if name == "repval" and self.settings.explorers and not self.settings.tries:
            return self.settings.loss_scales.get(name, 0.0)
        return super().loss_scale(name)

    def losses(self, batch: Batch) -> Losses:
        return compute_losses(self, batch, self.has("policy"))

    def world_losses(self, batch: Batch) -> Terms:
        return compute_losses(self, batch, with_agent=False).terms

    def total(self, terms: Terms) -> Tensor:
        """A key whose scale is 0 was drawn from detached features, so its decoder goes on learning at no cost."""
        unscaled = [
            term.mean() for name, term in terms.items() if name.startswith("obs/") and not self.loss_scale(name)
        ]
        return super().total(terms) + sum(loss - loss.detach() for loss in unscaled)

    def rates(self) -> dict[str, Rate]:
        actor = {name for name, _ in self.actor.named_parameters("actor")}
        share = self.settings.actor_lr_share
        return {name: rate._replace(share=share) if name in actor else rate for name, rate in super().rates().items()}

    def after_update(self, applied: Tensor) -> None:
        """The slow critic moves a little towards the critic."""
        for fast, slow in zip(self.critic.parameters(), self.slow_critic.parameters(), strict=True):
            slow.lerp_(fast, applied * self.settings.slow_rate)
        for statistic, slow_statistic in zip(self.critic.buffers(), self.slow_critic.buffers(), strict=True):
            slow_statistic.copy_(statistic)

"""What every world model offers, and the loops that take one through time (docs/models.md)."""

import collections
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from workbench.models.actions import Actions
from workbench.models.distributions import Joint, uniform_policy
from workbench.models.observations import Observations, Packed
from workbench.models.presets import SIZES
from workbench.models.scaling import FlatEncoder
from workbench.settings import Settings

State = dict[str, Tensor]  # each (rows, ...)
Terms = dict[str, Tensor]  # losses or metrics, by name

OPTIONAL = {  # the methods that a model may lack, and what each stands for
    "predict_observation": "decoder",
    "predict_reward": "reward head",
    "predict_continue": "continue head",
    "predict_value": "critic",
    "policy": "actor",
}


class Batch(NamedTuple):
    """B sequences of T steps. A step holds the action that led to it and the reward that came with it."""

    observation: Packed
    action: Tensor
    reward: Tensor
    is_first: Tensor
    is_last: Tensor
    is_terminal: Tensor
    start: State  # (B, ...): the state before each sequence
    tokens: Tensor | None = None  # (B, T, width), with gradient: the encoder's output, for losses of your own
    blind: Tensor | None = None  # (B, T): the steps whose observation the model does not get
    mask: Tensor | None = None  # (B, T, actions): True for each legal choice of the next action
    extra: Any = None  # further tensors that the model's `sample` has added
    weight: Tensor | None = None  # (B, 1): for each loss that learns a chance, which oversampling would inflate

    def at(self, steps: slice) -> "Batch":
        """Only these steps of each sequence, and only the fields that returns are made from."""
        return Batch._make((Packed(), *(x[:, steps] for x in self[1:6]), {}, *[None] * 5))

    def with_tokens(self, tokens: Tensor) -> "Batch":
        """For a user's losses, which get every vector in float32."""
        narrow = Packed({name: x.float() if x.is_floating_point() else x for name, x in self.observation.items()})
        return self._replace(observation=narrow, tokens=tokens)


class Losses(NamedTuple):
    terms: Terms  # unscaled, one value per step
    states: State  # (B, T, ...), which replay stores for later batches to start from
    metrics: Terms = {}  # scalars that are only logged
    buffers: Terms = {}  # the next values of the model's running statistics, by name


class Rate(NamedTuple):
    """How the optimiser treats a weight."""

    share: float = 1.0  # of the learning rate
    muon_share: float = 0.0  # of `muon_lr`. At 0, the weight is left to LaProp
    decay: float = 0.0  # the share of itself, times Muon's rate, that a matrix loses in an update


class Deferred(collections.UserDict):
    """The losses `function(*arguments)`, computed only when they are read.

    Acting never reads them, and a sequence computes them for all its steps in one batch.
    """

    def __init__(self, function: Callable[..., Terms], *arguments: Tensor) -> None:
        self.function, self.arguments, self.was_read = function, arguments, False

    @functools.cached_property
    def data(self) -> Terms:  # type: ignore[override]
        self.was_read = True
        return self.function(*self.arguments)

    def __or__(self, other: Any) -> Any:
        return {**self, **other}

    def __ror__(self, other: Any) -> Any:
        return {**other, **self}


class Model(nn.Module):
    """The base class of world models. Pass a subclass as `Experiment(env, model=...)`; see docs/models.md.

    It needs `initial`, `observe`, `imagine`, `features` and `loss`. It may add `predict_observation`,
    `predict_reward`, `predict_continue`, `predict_value` and `policy`, each a function of the features.
    """

    defaults: ClassVar[dict[str, Any]] = {}  # settings, in place of the preset's
    presets: ClassVar[dict[str, dict[str, Any]]] = {}  # that a model of the package brings, by name
    sizes: ClassVar[dict[str, dict[str, int]]] = SIZES
    loss_scales: ClassVar[dict[str, float]] = {}  # any other loss counts once
    task_statistics: ClassVar[tuple[str, ...]] = ()  # the buffers that `init=` leaves behind
    action_weights: ClassVar[tuple[str, ...]] = ()  # and the modules that it does if the actions differ
    patience: ClassVar[int] = 300  # updates after the warm-up, by which the losses should fall and the score rise
    agent_advice: ClassVar[str] = ""  # for an agent that does not learn, and is not trained in dreams

    predict_observation: Callable[[Tensor], Any]
    predict_legal: Callable[[Tensor], Tensor]
    _anchor: Tensor

    def __init__(self, observations: Observations, actions: Actions, settings: Settings) -> None:
        super().__init__()
        self.observations, self.actions, self.settings = observations, actions, settings
        self.encoder: Any = FlatEncoder(observations, settings.gain)
        self.replay_fields: dict[str, Any] = {}  # the shape and dtype of each field that `compress` changes
        self.lacks: dict[str, str] = {}  # why it has none, for any `OPTIONAL` method that its class has
        if not (settings.learn_agent and settings.learn_rewards):
            why = "It learns none without actions and rewards, or with learn_agent=False. Give actions of your own."
            self.lacks |= dict.fromkeys(["policy", "predict_value"], why)
        if not settings.learn_rewards:
            self.lacks["predict_reward"] = "It was trained without rewards."
        self.own: tuple[str, ...] = ("model",)  # the parts that are the user's
        self.register_buffer("_anchor", torch.zeros(()), persistent=False)

    # What a model must offer.

    def initial(self, rows: int) -> State:
        """The state before an episode's first step."""
        raise NotImplementedError(f"{type(self).__name__} needs the method initial(rows).")

    def observe(self, state: State, action: Tensor, tokens: Tensor) -> tuple[State, Mapping[str, Tensor]]:
        """The state after one step with an observation, and a dict of (rows,) losses, which may be empty."""
        raise NotImplementedError(f"{type(self).__name__} needs the method observe(state, action, tokens).")

    def imagine(self, state: State, action: Tensor) -> State:
        """The state after one step without an observation."""
        raise NotImplementedError(f"{type(self).__name__} needs the method imagine(state, action).")

    def features(self, state: State) -> Tensor:
        """The state as (rows, any width) numbers."""
        raise NotImplementedError(f"{type(self).__name__} needs the method features(state).")

    def loss(self, features: Tensor, batch: Batch) -> Terms:
        """A dict of further losses, from the (B, T, width) features of a batch."""
        return {}

    # What it may change.

    @classmethod
    def adapt(
        cls, preset: str, observations: Observations, actions: Actions, on_gpu: bool, given: Collection[str]
    ) -> dict[str, Any]:
        """The values of one of its `presets`, for these spaces."""
        return cls.presets[preset]

    @classmethod
    def suits(cls, observations: Observations) -> bool:
        """Whether a menu should offer it."""
        return True

    def describe(self) -> str:
        return type(self).__name__

    def sample(self, replay: Any) -> Any:
        """What the next update learns from."""
        s = self.settings
        return replay.sample(s.batch_size, s.batch_length, s.ending_share, s.event_share, s.blind_share)

    def calibrate(self, replay: Any, batch: Batch, first: bool) -> None:
        """Fit any units of its own to the data. It is called before each update, and may read values on the host."""

    def losses(self, batch: Batch) -> Losses:
        """Everything that one update minimises."""
        tokens = self.encoder(batch.observation)
        states, terms = self.observe_sequence(batch.start, batch.action, tokens, batch.is_first, batch.blind)
        further = self.loss(self.sequence_features(states), batch.with_tokens(tokens))
        if not isinstance(further, Mapping) or not all(isinstance(x, Tensor) for x in further.values()):
            raise TypeError(f"{type(self).__name__}.loss must return a dict of tensors, as in {{'reward': error}}.")
        return Losses(joined(terms, dict(further)), states)

    def held_out_losses(self, batch: Batch) -> Terms:
        """The world model's, on the last `batch_length` steps of longer sequences."""
        length = self.settings.batch_length
        observed = Packed(each(batch.observation, lambda x: x[:, -length:]))
        tokens = self.encoder(Packed(each(batch.observation, lambda x: x[:, :-length])))
        states, _ = self.observe_sequence(batch.start, batch.action[:, :-length], tokens, batch.is_first[:, :-length])
        start = each(states, lambda x: x[:, -1])
        return self.world_losses(batch.at(slice(-length, None))._replace(observation=observed, start=start))

    def world_losses(self, batch: Batch) -> Terms:
        return self.losses(batch).terms

    def rates(self) -> dict[str, Rate]:
        """By weight. Muon takes each matrix of at least 16×16, by its module's `muon_share` if that has one."""
        rates = {}
        for path, module in self.named_modules():
            for name, weight in module.named_parameters(path, recurse=False):
                is_matrix = "weight" in name and weight.ndim > 1 and min(as_matrices(weight).shape[1:]) >= 16
                rates[name] = Rate(muon_share=getattr(module, "muon_share", 1.0) * is_matrix)
        return rates

    def after_update(self, applied: Tensor) -> None:
        """Move any target network. `applied` is a bool on the device, and False if the update held NaN."""

    def expect_masks(self) -> None:
        """Called when the environment first gives an action mask."""

    @property
    def has_masks(self) -> bool:
        """Whether it predicts the action mask, with a method `predict_legal`."""
        return False

    def make_room_for(self, weights: Mapping[str, Tensor]) -> None:
        """Add any module that these saved `weights` have, and that is made only when it is first needed."""

    def compress(self, step: Mapping[str, Any], before: Mapping[str, Any]) -> Mapping[str, Any]:
        """A step as replay keeps it, if the model has `replay_fields`. `before` has those of the stream's last step."""
        return step

    def decompress(self, packed: Packed) -> Packed:
        return packed

    def to_replay(self, state: State) -> State:
        """A smaller form of the state for replay to keep."""
        return state

    def from_replay(self, stored: State) -> State:
        return stored

    def observe_or_imagine(self, state: State, action: Tensor, tokens: Tensor, blind: Tensor) -> tuple[State, Terms]:
        """Like `observe`, but the rows that are `blind` imagine this step. The paper has no such rows."""
        seen, losses = self.observe(dict(state), action, tokens)
        return where(blind, self.imagine(state, action), seen), {name: x * ~blind for name, x in losses.items()}

    # What the rest of the package calls.

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def own_parts(self) -> list[nn.Module]:
        """The modules that are the user's code."""
        return [self] if self.own else []

    def has(self, method: str) -> bool:
        """Whether it offers one of the `OPTIONAL` methods."""
        return hasattr(self, method) and method not in self.lacks

    def require(self, *methods: str) -> None:
        """Refuse a call that needs some of the `OPTIONAL` methods, if this model lacks one."""
        for method in methods:
            if not self.has(method):
                why = self.lacks.get(method, f"Give it the method {method}; see docs/models.md.")
                raise ValueError(f"This needs a model's {OPTIONAL[method]}, and {type(self).__name__} has none. {why}")

    def loss_scale(self, name: str) -> float:
        """A scale for "obs" holds for "obs/camera" too, unless that has its own."""
        scales = self.loss_scales | self.settings.loss_scales
        while name and name not in scales:
            name = name.rpartition("/")[0]
        return scales.get(name, 1.0)

    def total(self, terms: Terms) -> Tensor:
        """The sum of the losses' means, each by its scale: the paper's equation 2."""
        return torch.stack([self.loss_scale(name) * term.mean() for name, term in terms.items()]).sum()

    def first_state(self, rows: int) -> State:
        return each(self.initial(rows), lambda value: value.to(self.device))

    def step(
        self, state: State, action: Tensor, tokens: Tensor, is_first: Tensor, blind: Tensor | None = None
    ) -> tuple[State, Mapping[str, Tensor]]:
        """Take in an observation's tokens, and the action that led to it. An episode's first step has no past."""
        state, action = where(is_first, self.first_state(len(is_first)), state), clipped(action) * ~is_first[:, None]
        if blind is None:
            return self.observe(state, action, tokens)
        return self.observe_or_imagine(state, action, tokens, blind)

    def act(
        self, state: State, action: Tensor, packed: Packed, is_first: Tensor, mask: Tensor | None = None
    ) -> tuple[State, Tensor]:
        """The state after one observation, and the next action. A model with no actor acts at random."""
        state, _ = self.step(state, action.to(self.device), self.encoder(packed), is_first.to(self.device))
        return state, self.choices(self.features(state), mask).sample()

    def choices(self, features: Tensor, mask: Tensor | None = None) -> Joint:
        """The distribution of the next action, over those that `mask` allows."""
        model: Any = self
        if self.has("policy"):
            choices = Joint.of(model.policy(features), self.actions.components, features.shape[:-1])
        else:
            choices = uniform_policy(self.actions.components, features)
        return choices if mask is None else choices.masked(mask.to(self.device))

    def observe_sequence(
        self, state: State, actions: Tensor, tokens: Tensor, is_first: Tensor, blind: Tensor | None = None
    ) -> tuple[State, Terms]:
        """Follow B sequences of T steps from `state`. Gives the states and their losses, all (B, T, ...)."""
        states, losses = [], []
        for step in zip(*(x.unbind(1) for x in (actions, tokens, is_first, blind) if x is not None), strict=True):
            state, loss = self.step(state, *step)
            states.append(state)
            losses.append(loss)
        if len(deferred := [x for x in losses if isinstance(x, Deferred) and not x.was_read]) < len(losses):
            return stacked(states), stacked(losses)
        arguments = (
            torch.stack(steps, 1).flatten(0, 1) for steps in zip(*(x.arguments for x in deferred), strict=True)
        )
        return stacked(states), each(deferred[0].function(*arguments), lambda x: x.unflatten(0, is_first.shape))

    def imagine_sequence(self, state: State, steps: int, actions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Go on from `state` with no observations, under `actions` or else the actor's own.

        Gives the features, (steps + 1, rows, width) with `state` first, and the (steps, rows, ...) actions between.
        """
        features, taken = [self.features(state)], []
        for step in range(steps):
            taken.append(self.choices(features[-1]).sample() if actions is None else actions[step])
            state = self.imagine(dict(state), clipped(taken[-1]))
            features.append(self.features(state))
        return torch.stack(features), torch.stack(taken)

    def sequence_features(self, states: State) -> Tensor:
        """Of (B, T, ...) states."""
        batch = next(iter(states.values())).shape[:2]
        return self.features(each(states, lambda value: value.flatten(0, 1))).unflatten(0, batch)


def clipped(action: Tensor) -> Tensor:
    """As the environment takes it: a normal sample can overshoot the bounds, which are ±1 here."""
    return action.clamp(-1, 1)


def each(state: Mapping[str, Tensor], function: Callable[[Tensor], Tensor]) -> State:
    return {name: function(value) for name, value in state.items()}


def where(rows: Tensor, chosen: State, other: State) -> State:
    return {name: x.where(rows.view(-1, *[1] * (x.ndim - 1)), other[name]) for name, x in chosen.items()}


def stacked(steps: list[Any]) -> State:
    return {name: torch.stack([step[name] for step in steps], 1) for name in steps[0]}


def joined(*groups: Terms) -> Terms:
    names = [name for group in groups for name in group]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Your dynamics has a loss {twice[0]!r}, and so has another part. Give it another name.")
    return {name: term for group in groups for name, term in group.items()}


def as_matrices(weight: Tensor) -> Tensor:
    """A block-linear map is a stack of matrices, and a convolution is one."""
    return weight if weight.ndim == 3 else weight.flatten(1)[None]

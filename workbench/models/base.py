"""What every world model offers (docs/models.md)."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from workbench.models.actions import Actions
from workbench.models.nn.distributions import Joint, uniform_policy
from workbench.models.nn.layers import as_matrices
from workbench.models.nn.scaling import FlatEncoder, Scale
from workbench.models.observations import ImageKey, Observations, Packed, VectorKey
from workbench.models.sequences import Batch, Recurrent, State, Terms, each, joined
from workbench.settings import Settings

OPTIONAL = {  # the methods that a model may lack, and what each stands for
    "predict_observation": "decoder",
    "predict_reward": "reward head",
    "predict_continue": "continue head",
    "predict_value": "critic",
    "predict_legal": "mask head",
    "policy": "actor",
}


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


class Model(Recurrent):
    """The base class of world models. Pass a subclass as `Experiment(env, model=...)`; see docs/models.md.

    It needs `initial`, `observe`, `imagine`, `features` and `loss`. It may add `predict_observation`,
    `predict_reward`, `predict_continue`, `predict_value` and `policy`, each a function of the features.
    """

    settings_class: ClassVar[type[Settings]] = Settings
    defaults: ClassVar[dict[str, Any]] = {}  # settings, in place of the preset's
    presets: ClassVar[dict[str, dict[str, Any]]] = {}  # that a model of the package brings, by name
    sizes: ClassVar[dict[str, dict[str, int]]] = {}  # the widths that each name stands for
    loss_scales: ClassVar[dict[str, float]] = {}  # any other loss counts once
    task_statistics: ClassVar[tuple[str, ...]] = ()  # the buffers that `init=` leaves behind
    action_weights: ClassVar[tuple[str, ...]] = ()  # and the modules that it does if the actions differ

    predict_observation: Callable[[Tensor], Any]
    predict_legal: Callable[[Tensor], Tensor]

    def __init__(self, observations: Observations, actions: Actions, settings: Settings) -> None:
        super().__init__()
        self.observations, self.actions, self.settings = observations, actions, settings
        self.encoder: Any = FlatEncoder([self._make_scale(key) for key in observations.keys])
        self.codec: Any = None  # if replay keeps observations in another form: its `fields`, `encode` and `decode`
        self.carried: list[str] = []  # the keys that its state holds as they were seen, and so reconstructs exactly
        self.own: tuple[str, ...] = ("model",)  # the parts that are the user's
        self.lacks: dict[str, str] = {}  # why it has none, for any `OPTIONAL` method that its class has
        if not (settings.learn_agent and settings.learn_rewards):
            why = "It learns none without actions and rewards, or with learn_agent=False. Give actions of your own."
            self.lacks |= dict.fromkeys(["policy", "predict_value"], why)
        if not settings.learn_rewards:
            self.lacks["predict_reward"] = "It was trained without rewards."

    def loss(self, features: Tensor, batch: Batch) -> Terms:
        """A dict of further losses, from the (B, T, width) features of a batch."""
        return {}

    # An update calls these in turn, and a model may change each.

    def sample(self, replay: Any) -> Any:
        """What the next update learns from."""
        return replay.sample(self.settings.batch_size, self.settings.batch_length)

    def calibrate(self, replay: Any, batch: Batch, updates: int) -> None:
        """Fit any units of its own to the data, after that many `updates`. It may read values on the host."""

    def losses(self, batch: Batch) -> Losses:
        """Everything that one update minimises."""
        tokens = self.encoder(batch.observation)
        states, terms = self._observe_batch(batch, tokens)
        further = self.loss(self.sequence_features(states), batch.with_tokens(tokens))
        if not isinstance(further, Mapping) or not all(isinstance(x, Tensor) for x in further.values()):
            raise TypeError(f"{type(self).__name__}.loss must return a dict of tensors, as in {{'reward': error}}.")
        return Losses(joined(terms, dict(further)), states)

    def total(self, terms: Terms) -> Tensor:
        """The sum of the losses' means, each by its scale: the paper's equation 2. One at 0 reaches no weight."""
        scaled = [scale * term.mean() for name, term in terms.items() if (scale := self.loss_scale(name))]
        return torch.stack(scaled or [torch.zeros_like(self._anchor)]).sum()

    def rates(self) -> dict[str, Rate]:
        """By weight. Muon takes each matrix of at least 16×16, by its module's `muon_share` if that has one."""
        rates, modules = {}, dict(self.named_modules(remove_duplicate=False))
        for name, weight in self.named_parameters():
            is_matrix = weight.ndim > 1 and "weight" in name and min(as_matrices(weight).shape[1:]) >= 16
            rates[name] = Rate(1.0, getattr(modules[name.rpartition(".")[0]], "muon_share", 1.0) if is_matrix else 0)
        return rates

    def after_update(self, applied: Tensor) -> None:
        """Move any target network. `applied` is a bool on the device, and False if the update held NaN."""

    # What else it may change.

    @classmethod
    def adapt(
        cls, preset: str, observations: Observations, actions: Actions, given: Mapping[str, Any], recorded: bool
    ) -> dict[str, Any]:
        """The values of one of its `presets` for these observations, beside the keywords that the user has `given`."""
        return cls.presets[preset]

    @classmethod
    def suits(cls, observations: Observations) -> bool:
        """Whether a menu should offer it."""
        return True

    def describe(self) -> str:
        return type(self).__name__

    def to_replay(self, state: State) -> State:
        """A smaller form of the state for replay to keep."""
        return state

    def from_replay(self, stored: State) -> State:
        return stored

    def state_from_steps(self, replay: Any, slots: Any) -> State:
        """Any part of the states at these `slots` that `to_replay` left out, since replay's steps give it."""
        return {}

    def expect_masks(self) -> None:
        """Called when the environment first gives an action mask."""

    def held_out_losses(self, batch: Batch) -> Terms:
        """The world model's, on the last `batch_length` steps of longer sequences."""
        length = self.settings.batch_length
        observed = Packed(each(batch.observation, lambda x: x[:, -length:]))
        tokens = self.encoder(Packed(each(batch.observation, lambda x: x[:, :-length])))
        states, _ = self.observe_sequence(batch.start, batch.action[:, :-length], tokens, batch.is_first[:, :-length])
        start = each(states, lambda x: x[:, -1])
        return self._world_losses(batch.at(slice(-length, None))._replace(observation=observed, start=start)).terms

    def _world_losses(self, batch: Batch) -> Losses:
        return self.losses(batch)

    def _make_scale(self, key: ImageKey | VectorKey) -> Scale:
        return Scale(key)

    def _observe_batch(self, batch: Batch, tokens: Tensor) -> tuple[State, Terms]:
        return self.observe_sequence(batch.start, batch.action, tokens, batch.is_first)

    # What the rest of the package calls.

    @property
    def own_parts(self) -> list[nn.Module]:
        """The modules that are the user's code."""
        return [self] if self.own else []

    @classmethod
    def declared(cls, name: str) -> list[Any]:
        """A class attribute, as each of the bases and then the class itself has it. So a subclass only adds."""
        return [vars(base)[name] for base in reversed(cls.__mro__) if name in vars(base)]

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
        scales = {name: x for given in self.declared("loss_scales") for name, x in given.items()}
        scales |= self.settings.loss_scales
        while name and name not in scales:
            name = name.rpartition("/")[0]
        return scales.get(name, 1.0)

    def act(
        self, state: State, action: Tensor, packed: Packed, is_first: Tensor, mask: Tensor | None = None
    ) -> tuple[State, Tensor]:
        """The state after one observation, and the next action."""
        state, _ = self.step(state, action.to(self.device), self.encoder(packed), is_first.to(self.device))
        return state, self.exploring(self.features(state), mask).sample()

    def exploring(self, features: Tensor, mask: Tensor | None) -> Joint:
        """The choices with which training plays."""
        return self.choices(features, mask)

    def choices(self, features: Tensor, mask: Tensor | None = None) -> Joint:
        """A model with no actor acts at random."""
        model: Any = self
        if self.has("policy"):
            choices = Joint.of(model.policy(features), self.actions.components, features.shape[:-1])
        else:
            choices = uniform_policy(self.actions.components, features)
        return choices if mask is None else choices.masked(mask.to(self.device))

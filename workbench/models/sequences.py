"""States and batches, and the loops that take a model through time."""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.models.actions import Actions
from workbench.models.nn.distributions import Joint
from workbench.models.observations import Packed

State = dict[str, Tensor]  # each (rows, ...)
Terms = dict[str, Tensor]  # losses or metrics, by name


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
    mask: Tensor | None = None  # (B, T, actions): True for each legal choice of the next action
    weight: Tensor | None = None  # (B, 1), where sequences are not drawn uniformly: what undoes that
    extra: dict[str, Any] = {}  # further tensors that the model's `sample` has added

    def at(self, steps: slice) -> "Batch":
        """Only these steps of each sequence, and only the fields that returns are made from."""
        action, reward, is_first, is_last, is_terminal = (x[:, steps] for x in self[1:6])
        return Batch(Packed(), action, reward, is_first, is_last, is_terminal, {})

    def with_tokens(self, tokens: Tensor) -> "Batch":
        """For a user's losses, which get every vector in float32."""
        narrow = Packed({name: x.float() if x.is_floating_point() else x for name, x in self.observation.items()})
        return self._replace(observation=narrow, tokens=tokens)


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


class Recurrent(nn.Module):
    """Four methods of one step, which a subclass gives, and the loops over them."""

    actions: Actions
    _anchor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_anchor", torch.zeros(()), persistent=False)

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

    def choices(self, features: Tensor, mask: Tensor | None = None) -> Joint:
        """The distribution of the next action, over those that `mask` allows."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    def first_state(self, rows: int) -> State:
        """A user's plain `torch.zeros` is made on the device. A compiler cannot follow that, and needs only a copy."""
        with contextlib.nullcontext() if torch.compiler.is_compiling() else self.device:
            return each(self.initial(rows), lambda value: value.to(self.device))

    def reset(self, state: State, action: Tensor, is_first: Tensor) -> tuple[State, Tensor]:
        """The state and the action before a step. An episode's first step has no past."""
        limit = self.actions.limit
        return where(is_first, self.first_state(len(is_first)), state), action.clamp(-limit, limit) * ~is_first[:, None]

    def step(
        self, state: State, action: Tensor, tokens: Tensor, is_first: Tensor
    ) -> tuple[State, Mapping[str, Tensor]]:
        """Take in an observation's tokens, and the action that led to it."""
        return self.observe(*self.reset(state, action, is_first), tokens)

    def observe_sequence(self, state: State, actions: Tensor, tokens: Tensor, is_first: Tensor) -> tuple[State, Terms]:
        """Follow B sequences of T steps from `state`. Gives the states and their losses, all (B, T, ...)."""
        states, losses = [], []
        for step in zip(actions.unbind(1), tokens.unbind(1), is_first.unbind(1), strict=True):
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
            state = self.imagine(dict(state), clipped(taken[-1]) if actions is None else taken[-1])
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

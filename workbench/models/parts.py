"""The parts that a user can supply, and the checks that hold each to its contract (docs/models.md)."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench.models.actions import Actions
from workbench.models.nn.distributions import Joint
from workbench.models.nn.shapes import described, row_vectors, shaped
from workbench.models.rng import as_global
from workbench.models.sequences import Batch, State, Terms, clipped, each

Factory = Callable[..., nn.Module]

PARTS = {  # the keyword of `Experiment`: what its class or function is called with, and what the module does
    "encoder": ("shapes", "Maps a dict of scaled observations, each (rows, *shape), to (rows, any width) tokens."),
    "dynamics": ("tokens, actions", "The recurrent model, with the methods initial, observe, imagine and features."),
    "decoder": ("shapes, width", "Maps (rows, width) features to a dict shaped like the encoder's input."),
    "actor": ("width, actions", "Maps (..., width) features to a torch distribution for each part of the action."),
    "critic": ("width", "Maps (..., width) features to (...,) values, and has a method loss(features, target)."),
    "extra_loss": ("width", "Maps (B, T, width) features and the batch to a further loss, or to a dict of them."),
    "extra_reward": ("width, actions", "Maps features and the actions taken from them to a (...,) further reward."),
}


def build(name: str, factory: Factory, arguments: tuple[Any, ...], offered: Mapping[str, Any]) -> nn.Module:
    """A factory that needs more than its `arguments` gets what it names of the `offered`."""
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(f"{name} must be a class or a function that makes the module, so that the seed decides it.")
    signature = inspect.signature(factory)
    wanted = list(signature.parameters.values())[len(arguments) :]
    more = {p.name: offered[p.name] for p in wanted if p.name in offered and p.default is p.empty}
    try:
        signature.bind(*arguments, **more)
    except TypeError as error:
        raise TypeError(f"Your {name} is made as {name}({PARTS[name][0]}), but takes {signature}: {error}.") from None
    if not isinstance(module := factory(*arguments, **more), nn.Module):
        raise TypeError(f"{name} must make a torch.nn.Module, not {module!r}.")
    return module.eval()


def require(part: str, module: nn.Module, *methods: str) -> None:
    if missing := [name for name in methods if not callable(getattr(module, name, None))]:
        raise TypeError(f"Your {part} needs the method {missing[0]}; see docs/models.md.")


def named_losses(part: str, prefix: str, result: Any) -> dict[str, Tensor]:
    """A loss, or a dict of them, under the names that the metrics give them."""
    losses = {f"{prefix}/{k}": loss for k, loss in result.items()} if isinstance(result, Mapping) else {prefix: result}
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or not loss.is_floating_point():
            raise ValueError(f"Your {part} must return a float tensor as its loss {name!r}, not {described(loss)}.")
    return losses


def extra_losses(agent: Any, features: Tensor, batch: Batch) -> Terms:
    terms = dict(agent.loss(features, batch))
    if agent.extra_loss is not None:
        terms |= named_losses("extra_loss", "extra", agent.extra_loss(features, batch))
    if (loss := getattr(agent.extra_reward, "loss", None)) is not None:
        as_imagined = batch._replace(action=clipped(batch.action))
        terms |= named_losses("extra_reward.loss", "extra_reward", loss(features, as_imagined))
    return terms


def extra_reward(agent: Any, features: Tensor, actions: Tensor) -> Tensor:
    """Zero, unless the user has given one."""
    if agent.extra_reward is None:
        return features.new_zeros(())
    return shaped("extra_reward", agent.extra_reward(features, clipped(actions)), (*features.shape[:-1],)).float()


class OwnActor(nn.Module):
    def __init__(self, own: nn.Module, actions: Actions) -> None:
        super().__init__()
        self.own, self.components = own, actions.components

    def forward(self, features: Tensor) -> Joint:
        return Joint.of(self.own(features), self.components, features.shape[:-1])


class OwnCritic(nn.Module):
    def __init__(self, own: nn.Module) -> None:
        super().__init__()
        require("critic", own, "loss")
        self.own = own

    def forward(self, features: Tensor) -> "OwnValue":
        return OwnValue(self.own, features)


class OwnValue:
    """Stands in for the `TwoHot` that the paper's critic gives."""

    def __init__(self, critic: Any, features: Tensor) -> None:
        self.critic, self.features, self.shape = critic, features, tuple(features.shape[:-1])

    def mean(self) -> Tensor:
        return shaped("critic", self.critic(self.features), self.shape).float()

    def loss(self, *targets: Tensor) -> Tensor:
        losses = [shaped("critic.loss", self.critic.loss(self.features, y.detach()), self.shape) for y in targets]
        return torch.stack(losses).sum(0)


@torch.no_grad()
def check_dynamics(part: str, dynamics: Any, tokens: int, actions: int, device: torch.device) -> int:
    """The width of the features, once `dynamics` has kept its contract on a few made-up steps."""
    require(part, dynamics, "initial", "observe", "imagine", "features")
    with as_global(torch.Generator(device).manual_seed(0)):
        for rows in 3, 1:  # with one row, a squeeze() goes wrong
            action, seen = (torch.randn(rows, width, device=device) for width in (actions, tokens))
            width = _try(part, dynamics, action.tanh(), seen)
    return width


def _try(part: str, dynamics: Any, action: Tensor, tokens: Tensor) -> int:
    rows = len(action)
    initial = dynamics.initial(rows)
    fits = isinstance(initial, dict) and all(isinstance(x, Tensor) and x.shape[:1] == (rows,) for x in initial.values())
    if not fits or not initial or not all(isinstance(name, str) for name in initial):
        raise ValueError(
            f"Your {part}.initial must return a dict of named tensors shaped ({rows}, ...), not {described(initial)}."
        )
    before = each(initial, torch.clone)
    result = dynamics.observe(dict(initial), action, tokens)
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
        found = [*map(described, result)] if isinstance(result, tuple | list) else described(result)
        raise ValueError(f"Your {part}.observe must return a state and a dict of ({rows},) losses, not {found}.")
    seen, losses = result
    _check_state(f"{part}.observe", seen, initial, before)
    shaped(f"{part}.observe, as its losses,", losses, dict.fromkeys(losses, (rows,)))
    before = each(seen, torch.clone)
    _check_state(f"{part}.imagine", dynamics.imagine(dict(seen), action), seen, before)

    if hasattr(dynamics, "to_replay"):
        require(part, dynamics, "from_replay")
        back = shaped(f"{part}.from_replay", dynamics.from_replay(dynamics.to_replay(dict(seen))), described(seen))
        if lost := [k for k in seen if not torch.allclose(back[k].float(), seen[k].float(), 0.02, 0.02)]:
            raise ValueError(
                f"Your {part}'s {lost[0]!r} does not survive to_replay and from_replay, so training would start from "
                "wrong states. Override both; returning the state as it is will do."
            )
    return row_vectors(f"{part}.features", dynamics.features(dict(seen)), rows).shape[-1]


def _check_state(method: str, state: Any, given: State, before: State) -> None:
    shaped(f"{method}, like initial,", state, described(given))
    for name, value in given.items():
        if state[name].dtype != value.dtype:
            raise ValueError(
                f"Your {method} must return {name!r} as {value.dtype}, like initial, not {state[name].dtype}."
            )
        if not torch.allclose(value, before[name], 0, 0, equal_nan=True):
            raise ValueError(f"Your {method} changes {name!r} in place. Return a new tensor instead.")

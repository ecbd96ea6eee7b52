"""A user's own encoder, decoder or extra loss, behind the interface of the built-in ones. See docs/models.md."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

Factory = Callable[..., nn.Module]
Shapes = dict[str, tuple[int, ...]]


def build(name: str, factory: Factory, *arguments: Any) -> nn.Module:
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(f"{name} must be a class or a function that makes the module, so that the seed decides it.")
    if not isinstance(module := factory(*arguments), nn.Module):
        raise TypeError(f"{name} must make a torch.nn.Module, not {module!r}.")
    return module.eval()  # the learner switches it to training mode only for an update


def encode(module: nn.Module, shapes: Shapes, scaled: list[Tensor]) -> Tensor:
    rows = {name: value.reshape(-1, *shape) for (name, shape), value in zip(shapes.items(), scaled, strict=True)}
    batch = scaled[0].shape[: -len(next(iter(shapes.values())))]
    tokens = module(rows)
    if not isinstance(tokens, Tensor) or tokens.shape[:-1] != (batch.numel(),):
        raise ValueError(f"Your encoder must return a tensor of ({batch.numel()}, width), not {_described(tokens)}.")
    return tokens.reshape(*batch, tokens.shape[-1])


def decode(module: nn.Module, shapes: Shapes, features: Tensor) -> list[Tensor]:
    rows = features.reshape(-1, features.shape[-1])
    outputs, expected = module(rows), {name: (len(rows), *shape) for name, shape in shapes.items()}
    if _described(outputs) != expected:
        raise ValueError(f"Your decoder must return a dict of tensors shaped {expected}, not {_described(outputs)}.")
    return [outputs[name].reshape(*features.shape[:-1], *shape) for name, shape in shapes.items()]


def extra_losses(module: nn.Module, features: Tensor, batch: Any) -> dict[str, Tensor]:
    result = module(features, batch)
    losses = {f"extra/{k}": loss for k, loss in result.items()} if isinstance(result, Mapping) else {"extra": result}
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise ValueError(f"Your loss {name!r} must be a tensor that has a gradient, not {_described(loss)}.")
    return losses


def _described(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _described(item) for name, item in value.items()}
    return tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__

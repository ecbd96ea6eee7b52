"""Calling a user's module, and saying so if what it returns has the wrong shape."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

Shapes = dict[str, tuple[int, ...]]


def described(value: Any) -> Any:
    """The shape of a tensor, or the shapes in a dict of them."""
    if isinstance(value, Mapping):
        return {name: described(item) for name, item in value.items()}
    return tuple(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def shaped(part: str, value: Any, expected: Any) -> Any:
    """`value`, if it has the `expected` shape or dict of shapes."""
    if described(value) != expected:
        kind = "a dict of tensors" if isinstance(expected, dict) else "a tensor"
        raise ValueError(f"Your {part} must return {kind} shaped {expected}, not {described(value)}.")
    return value


def row_vectors(part: str, value: Any, rows: int) -> Tensor:
    if not isinstance(value, Tensor) or value.shape[:-1] != (rows,):
        raise ValueError(f"Your {part} must return a tensor of ({rows}, width), not {described(value)}.")
    return value


def encode(module: nn.Module, shapes: Shapes, scaled: list[Tensor]) -> Tensor:
    rows = {name: value.reshape(-1, *shape) for (name, shape), value in zip(shapes.items(), scaled, strict=True)}
    batch = scaled[0].shape[: -len(next(iter(shapes.values())))]
    tokens = row_vectors("encoder", module(rows), batch.numel())
    return tokens.reshape(*batch, tokens.shape[-1])


def decode(module: nn.Module, shapes: Shapes, features: Tensor) -> list[Tensor]:
    rows = features.reshape(-1, features.shape[-1])
    outputs = shaped("decoder", module(rows), {name: (len(rows), *shape) for name, shape in shapes.items()})
    return [outputs[name].reshape(*features.shape[:-1], *shape) for name, shape in shapes.items()]

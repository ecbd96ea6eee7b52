"""One update: a batch in, tensors out, no I/O, and no value read by the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from workbench.models.base import Losses, Model
from workbench.models.sequences import Batch, State, Terms, each
from workbench.training.devices import autocast
from workbench.training.optimizer import Optimizer, norms


class Result(NamedTuple):
    names: tuple[str, ...]
    metrics: Tensor  # one per name. If any is NaN or inf, the update changed nothing
    states: State


class Learner:
    def __init__(self, model: Model) -> None:
        self.optimizer = Optimizer(model.settings, model.device)

    def update(self, model: Model, batch: Batch) -> Result:
        buffers = [(x, x.clone()) for part in model.own_parts for x in part.buffers()]
        total, losses, gradients = compute_gradients(model, batch, weights := trainable(model))
        metrics = {
            "loss": total,
            **{f"loss/{name}": term.mean() for name, term in losses.terms.items()},
            **losses.metrics,
            "grad_norm": norms(gradients.values()).norm(),
        }
        values = torch.stack(list(metrics.values())).detach()
        good = values.isfinite().all()

        with torch.no_grad():
            self.optimizer.step({name: weights[name] for name in gradients}, gradients, model.rates(), good)
            for buffer, before in buffers:  # such as a batch norm's, which the forward pass has changed
                buffer.copy_(buffer.where(good, before))
            for name, value in losses.buffers.items():
                (buffer := model.get_buffer(name)).copy_(value.where(good, buffer))
            model.after_update(good)
        return Result(tuple(metrics), values, each(losses.states, Tensor.detach))


@torch.enable_grad()
def compute_gradients(model: Model, batch: Batch, weights: Terms) -> tuple[Tensor, Losses, Terms]:
    """The total loss, its terms, and the gradient of each of the `weights` that it reaches. No weight changes.

    Any other has no gradient, not one of zeros, or its momentum and its decay would go on moving it.
    """
    settings = model.settings
    with autocast(settings.precision, model.device):  # torch keeps what it has compiled, so asking again costs little
        losses = (torch.compile(model.losses, dynamic=False) if settings.compile else model.losses)(batch)
    total = model.total(losses.terms)
    if not total.requires_grad:
        raise ValueError("No loss with a scale above 0 reaches a weight that can learn. Raise one in loss_scales.")
    found = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
    return total, losses, {name: x for name, x in zip(weights, found, strict=True) if x is not None}


def trainable(model: Model) -> dict[str, Tensor]:
    """Read anew for each update, since the user may freeze or replace a part at any time."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

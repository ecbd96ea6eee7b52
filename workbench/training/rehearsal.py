"""Computing the losses once on made-up steps, so that a mistake or a lack of memory shows before any training."""

import math
import traceback

import torch

from workbench.checks import check_memory, check_names
from workbench.data.replay import Replay
from workbench.models.base import Losses, Model
from workbench.models.parts import check_dynamics
from workbench.models.rng import Rng
from workbench.training.devices import autocast


@torch.enable_grad()
def rehearse(model: Model) -> None:
    """The model is left as it was, and no random stream moves."""
    settings = model.settings
    rows = settings.batch_size if model.own else min(settings.batch_size, 2)  # a user's loss may count on the size
    kept = [(buffer, buffer.clone()) for buffer in model.buffers() if not torch.nn.parameter.is_lazy(buffer)]
    sizes: dict[int, int] = {}  # of what the backward pass would keep, by address

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    model.settings = settings.replace({"batch_size": rows, "replay_size": 2 * settings.batch_length + 1})
    try:
        with Rng(settings.seed, model.device).active(model.own_parts):
            if "model" in model.own:
                check_dynamics("model", model, model.encoder.width, model.actions.width, model.device)
            batch = model.sample(_made_up(model)).batch
            with (
                torch.autograd.graph.saved_tensors_hooks(note, lambda x: x),
                autocast(settings.precision, model.device),
            ):
                losses = model.losses(batch)
    except Exception as error:
        if type(error) in (RuntimeError, IndexError) and (line := _own_line(model, error)):
            shapes = f"An action has {model.actions.width} values, and the observations are {model.observations.shapes}"
            raise type(error)(f"{error}\nOn a made-up batch, that came from {line}\n{shapes}.") from None
        error.add_note("This came from trying the model on a made-up batch, before training.")
        raise
    finally:
        model.settings = settings
    for buffer, before in kept:
        buffer.detach().copy_(before)
    _check_losses(model, losses)

    weights = {weight.untyped_storage().data_ptr(): weight.nbytes for weight in model.parameters()}
    activations = sum(size for address, size in sizes.items() if address not in weights) * settings.batch_size / rows
    what = ", ".join(
        f"{k}={x}" for k in ("size", "batch_size", "batch_length", "horizon") if (x := dict(settings).get(k))
    )
    need = activations + 4 * sum(weights.values())  # with a gradient and two moments for each weight
    check_memory(f"Training with {what}", need, model.device)


def _own_line(model: Model, error: Exception) -> str:
    """The innermost line of the traceback that is in a method of the user's modules. Torch's own tell them little."""
    own, found = [module for part in model.own_parts for module in part.modules()], ""
    frames = zip(traceback.walk_tb(error.__traceback__), traceback.extract_tb(error.__traceback__), strict=True)
    for (frame, _), place in frames:
        module, package = frame.f_locals.get("self"), frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "workbench") and any(module is one for one in own):
            found = f"line {place.lineno}, in your {type(module).__name__}.{place.name}: {place.line}"
    return found


def _check_losses(model: Model, losses: Losses) -> None:
    if not any(term.requires_grad for term in losses.terms.values()):
        raise ValueError("The model has no loss with a gradient. Return one from its method loss.")
    for name, term in losses.terms.items():
        if name.partition("/")[0] in ("extra", "extra_reward") and not term.requires_grad:
            raise ValueError(f"Your loss {name!r} must be a tensor that has a gradient, not a constant.")
    groups = [name[:at] for name in losses.terms for at, letter in enumerate(name) if letter == "/"]
    absent = [
        "mask",
        "repval",
        *(name for scales in model.declared("loss_scales") for name in scales if not model.loss_scale(name)),
    ]  # for now
    named = [name for name in model.settings.loss_scales if name not in absent]
    check_names("loss in loss_scales", named, dict.fromkeys([*losses.terms, *groups]))


def _made_up(model: Model) -> Replay:
    """Two episodes of `batch_length` steps."""
    replay, length = Replay(model, 1, 0), model.settings.batch_length
    time = torch.arange(2 * length)
    steps = {"action": _vectors(time, model.actions.components), "is_first": time % length == 0}
    steps |= dict.fromkeys(["reward", "is_last", "is_terminal"], time % length == length - 1)
    for image in model.observations.images:
        steps[f"obs/{image.name}"] = (127 + 127 * _vectors(time, [(False, math.prod(image.shape))])).view(
            -1, *image.shape
        )
    for key in model.observations.vectors:
        steps[f"obs/{key.name}"] = _vectors(time, [(True, count) for count in key.classes] or [(False, key.shape[0])])
    fields = {name: x.numpy() for name, x in steps.items()} | replay.state_fields(model.first_state(len(time)), axes=1)
    replay.insert([(0, fields, 0)])
    return replay


def _vectors(time: torch.Tensor, groups: list[tuple[bool, int]]) -> torch.Tensor:
    """One-hot groups and values between -1 and 1, side by side."""
    parts = []
    for discrete, width in groups:
        places = time[:, None] + torch.arange(width)
        parts.append((places % width == 0).float() if discrete else places.sin())
    return torch.cat(parts, -1)

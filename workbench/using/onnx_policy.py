"""One step of the agent as an ONNX graph, which takes and gives values as the environment has them."""

import contextlib
import copy
import logging
import math
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from workbench.checks import extra
from workbench.models import nested
from workbench.models.base import Model
from workbench.models.observations import ImageKey, Packed
from workbench.models.rng import most_likely, turn


class Step(nn.Module):
    """Its state is one vector: the model's, the last action, and a 1. All zeros begin an episode."""

    def __init__(self, model: Model, greedy: bool) -> None:
        super().__init__()
        self.model, self.greedy = model, greedy
        self.like = {name: x.detach() for name, x in model.first_state(1).items()}
        self.widths = [*(x.numel() for x in self.like.values()), model.actions.width, 1]

    def forward(self, state: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        model, keys = self.model, self.model.observations.keys
        *parts, action, begun = state[None].split(self.widths, 1)
        before = {
            name: x.view(like.shape).to(like.dtype) for (name, like), x in zip(self.like.items(), parts, strict=True)
        }
        packed = Packed({key.name: _packed(key, value)[None] for key, value in zip(keys, given, strict=False)})
        after, _ = model.step(before, action, model.encoder(packed), begun[:, 0] == 0)
        mask = None
        if given[len(keys) :]:
            places = torch.from_numpy(model.actions.choices)
            mask = torch.ones(model.actions.width).scatter(0, places, given[-1].float())[None] > 0
        choices = model.choices(model.features(after), mask)
        action = choices.mode() if self.greedy else choices.sample()
        state = torch.cat([*(after[name].flatten().float() for name in self.like), action[0], torch.ones(1)])
        return *(_action(space, action[0, place]) for space, place in model.actions.leaves.values()), state


def onnx_policy(model: Model, greedy: bool) -> bytes:
    model.require("policy")
    extra("onnxscript", "onnx")
    if model.codec:
        raise ValueError("The tile model's agent cannot be written as ONNX. Train one with preset='grid' or 'quick'.")
    with turn(model.own_parts):
        step = Step(copy.deepcopy(model).cpu().requires_grad_(False), greedy).eval()
    inputs = {"state": torch.zeros(sum(step.widths))}
    for key in model.observations.keys:
        name = "observation" + f"/{key.name}" * bool(key.path)
        inputs[name] = torch.from_numpy(np.array(copy.deepcopy(key.space).sample(), key.space.dtype))
    if model.has("predict_legal"):
        inputs["action_mask"] = torch.ones(len(model.actions.choices), dtype=torch.int8)
    leaves = nested.leaves(model.actions.space, "")
    outputs = [*(f"action/{name}".rstrip("/") for name in leaves), "next_state"]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists each operator of torchvision that it lacks
    latents = most_likely() if greedy else contextlib.nullcontext()
    with latents, warnings.catch_warnings(action="ignore", category=FutureWarning):
        names: Any = dict(input_names=list(inputs), output_names=outputs)
        program: Any = torch.onnx.export(step, tuple(inputs.values()), dynamo=True, verbose=False, **names)
    proto = program.model_proto
    if greedy and any(node.op_type.startswith(("Random", "Bernoulli", "Multinomial")) for node in proto.graph.node):
        raise ValueError(
            "A part of your own draws random numbers, so the same input would not give the same action. Leave out "
            "greedy=True, or have the part take its mode while torch.compiler.is_exporting()."
        )
    for item in (*proto.graph.node, proto.graph):  # which would tell the paths of this machine
        del item.metadata_props[:]
    return proto.SerializeToString()


def _packed(key: Any, value: Tensor) -> Tensor:
    """As `key.pack` gives it, without the checks."""
    if isinstance(key, ImageKey):
        (low, high), rank = key.range, len(key.space.shape)
        levels = ((value.float() - low) * (255 / (high - low))).round().clamp(0, 255)
        return levels.movedim(key.axes, (-rank, 1 - rank)).reshape(key.shape)
    if not key.classes:
        return value.flatten().to(torch.float64 if key.dtype == np.float64 else torch.float32)
    indices = value.flatten().long() - torch.from_numpy(np.ravel(key.space.start).astype(np.int64))
    return torch.cat([torch.arange(count) == index for count, index in zip(key.classes, indices, strict=True)]).float()


def _action(space: Any, vector: Tensor) -> Tensor:
    dtype = torch.from_numpy(np.zeros((), space.dtype)).dtype
    if isinstance(space, gym.spaces.Box):
        low, high = (torch.from_numpy(bound.ravel().astype(np.float64)) for bound in (space.low, space.high))
        values = (low + (vector + 1) / 2 * (high - low)).maximum(low).minimum(high)
        return (values if dtype.is_floating_point else values.round()).to(dtype).reshape(space.shape)
    counts = nested.class_counts(space) or [2] * math.prod(space.shape)
    indices = torch.stack([part.argmax() for part in vector.split(counts)])
    return (indices + torch.tensor(np.ravel(getattr(space, "start", 0)))).to(dtype).reshape(space.shape)

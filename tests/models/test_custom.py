import math

import pytest
import torch
from torch import nn

import workbench as wb
from tests.common import nested_pendulum, same_weights, tiny, trained


class Encoder(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(sum(map(math.prod, shapes.values())), 7), nn.BatchNorm1d(7))

    def forward(self, inputs):
        return self.net(torch.cat([value.flatten(1) for value in inputs.values()], 1))


class Decoder(nn.Module):
    def __init__(self, shapes, features):
        super().__init__()
        self.shapes = shapes
        self.heads = nn.ModuleList(nn.Linear(features, math.prod(shape)) for shape in shapes.values())

    def forward(self, features):
        pairs = zip(self.shapes.items(), self.heads, strict=True)
        return {name: head(features).view(-1, *shape) for (name, shape), head in pairs}


class GuessTheAction(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.head, self.unused = nn.Linear(features, 1), nn.Parameter(torch.ones(1))

    def forward(self, features, batch):
        return {"guess": (self.head(features)[..., 0] - batch.action[..., 0]).square()}


PARTS = dict(encoder=Encoder, decoder=Decoder, extra_loss=GuessTheAction)


def test_own_parts_train_look_save_and_load(tmp_path):
    fresh, exp = tiny(nested_pendulum, **PARTS), trained(nested_pendulum, folder=tmp_path, **PARTS)
    for before, after in zip(fresh.agent.own_parts, exp.agent.own_parts, strict=True):
        for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
            assert torch.equal(old, new) == (name == "unused")
    assert exp.metrics["loss/extra/guess"].dropna().gt(0).all()
    assert exp.reconstruct(exp.record(5))["picture"].shape == (6, 2, 18, 20)
    assert same_weights(exp, trained(nested_pendulum, **PARTS))  # looking left the batch norm alone

    with pytest.raises(ValueError, match=r"load\(folder, decoder=..., extra_loss=...\)"):
        wb.Experiment.load(tmp_path, nested_pendulum, encoder=Encoder)
    with pytest.raises(ValueError, match="do not fit"):
        wb.Experiment.load(tmp_path, nested_pendulum, **PARTS | dict(extra_loss=lambda width: nn.Linear(width, 2)))
    loaded = wb.Experiment.load(tmp_path, nested_pendulum, **PARTS)
    loaded.train(updates=3)
    assert same_weights(loaded, trained(nested_pendulum, 8, **PARTS))


class Returns(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, *_):
        return self.value


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (dict(encoder=nn.Linear(4, 4)), "a class or a function"),
        (dict(encoder=lambda shapes: Returns(torch.ones(3))), r"\(2, width\), not \(3,\)"),
        (dict(decoder=lambda shapes, width: nn.Linear(width, 4)), r"\{'observation': \(8, 4\)\}, not \(8, 4\)"),
        (dict(extra_loss=lambda width: Returns(torch.ones(1))), "has a gradient"),
        (dict(extra_loss=lambda width: None), "must make a torch.nn.Module"),
    ],
)
def test_a_wrong_part_is_told_what_is_expected(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trained(**parts)


def test_a_refused_update_leaves_a_batch_norm_alone():
    exp = trained(encoder=Encoder)
    exp.agent.encoder.own.net[0].register_forward_hook(lambda layer, _, out: out * torch.nan if layer.training else out)
    with pytest.raises(FloatingPointError):
        exp.train(updates=1)
    assert same_weights(exp, trained(encoder=Encoder))

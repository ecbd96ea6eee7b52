"""An edit, a hook or a patch always takes effect, and each rearrangement equals the plain form."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.common import nested_pendulum, same_weights, trained, without_far_bins
from workbench.models import rssm
from workbench.models.nn import layers
from workbench.models.rng import Rng

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        (layers.UpsampleConv, lambda x: F.interpolate(x, scale_factor=2), lambda x: x),
        (layers.PoolConv, lambda x: x, lambda x: F.max_pool2d(x, 2)),
    ],
)
def test_convolutions(kind, before, after):
    torch.manual_seed(0)
    conv, x = kind(3, 5), torch.randn(2, 4, 6, 3, requires_grad=True)
    nn.init.normal_(conv.bias)
    outputs = conv(x), after(F.conv2d(before(x.movedim(-1, 1)), conv.weight, conv.bias, padding=2)).movedim(1, -1)
    direction = torch.randn(outputs[1].shape)
    ours, plain = ([y, *torch.autograd.grad(y, [x, *conv.parameters()], direction)] for y in outputs)
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)


def terms_of(agent, batch):
    with Rng(0).active():
        return agent.losses(batch).terms


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda losses: losses | {"more": losses["dyn"] + 1}, lambda terms: {"more": terms["dyn"] + 1}),
        (lambda losses: {"more": losses["rep"]} | losses, lambda terms: {"more": terms["rep"]}),
        (lambda losses: losses.update(dyn=2 * losses["dyn"]) or losses, lambda terms: {"dyn": 2 * terms["dyn"]}),
    ],
)
def test_the_losses_of_a_whole_sequence_are_those_of_its_steps_which_a_subclass_can_change(change, expected):
    exp = trained(free_nats=0)
    batch, observe = exp.trainer.replay.sample(2, 4).batch, exp.agent.rssm.observe
    together = terms_of(exp.agent, batch)
    exp.agent.rssm.observe = lambda *step: ((result := observe(*step))[0], change(result[1]))
    torch.testing.assert_close(terms_of(exp.agent, batch), together | expected(together))


class HalvedCore(rssm.Core):
    def forward(self, *inputs):
        return super().forward(*inputs) / 2


def subclass(agent, _):
    core = HalvedCore(agent.actions.width, agent.rssm.sizes)
    core.load_state_dict(agent.rssm.core.state_dict(), strict=False)  # quick's has gates too
    agent.rssm.core = core


def halved(function):
    return lambda *arguments: function(*arguments) / 2


CHANGES = {
    "subclass": subclass,
    "class": lambda agent, _: setattr(agent.rssm.core, "__class__", HalvedCore),
    "hook": lambda agent, _: agent.rssm.core.register_forward_hook(lambda _, inputs, out: out / 2),
    "inner hook": lambda agent, _: agent.rssm.core.gates.register_forward_pre_hook(lambda _, x: (x[0] / 2,)),
    "encoder hook": lambda agent, _: agent.encoder.register_forward_hook(lambda _, inputs, out: -out),
    "method": lambda agent, _: setattr(agent.rssm.core, "forward", halved(agent.rssm.core.forward)),
    "agent's method": lambda agent, _: setattr(agent, "initial", lambda rows: ones(agent.rssm.initial(rows))),
    "class's method": lambda _, patch: patch.setattr(rssm.Core, "forward", halved(rssm.Core.forward)),
    "layer's method": lambda _, patch: patch.setattr(layers.NormAct, "forward", halved(layers.NormAct.forward)),
    "function": lambda _, patch: patch.setattr(rssm, "sample_latent", halved(rssm.sample_latent)),
    "constant": lambda _, patch: patch.setattr(layers, "NORM_EPSILON", 1.0),
    "stock layers": lambda agent, _: setattr(agent.rssm.core, "from_action", layers.mlp(agent.actions.width, 16, 2)),
}


def ones(state):
    return {name: value + 1 for name, value in state.items()}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_in_training_acting_and_imagining(change, monkeypatch):
    exp = trained("Pendulum-v1", 3, batch_size=4)
    episode, batch = exp.record(6), exp.trainer.replay.sample(4, 4).batch
    batch = batch._replace(is_first=batch.is_first | (torch.arange(4) == 1))
    without_far_bins(exp.agent)

    def results():
        loss = terms_of(exp.agent, batch)["obs/observation"].detach().numpy()
        return loss, exp.record(6).actions, exp.imagine(episode, 2).observations

    before = results()
    CHANGES[change](exp.agent, monkeypatch)
    assert not any(np.array_equal(old, new) for old, new in zip(before, results(), strict=True))


def test_a_hook_on_any_module_that_has_a_forward_runs_in_an_update():
    exp = trained(nested_pendulum, 2, image_net="conv")
    batch = exp.trainer.replay.sample(2, 4).batch
    for name, module in exp.agent.named_modules():
        one_hot = name.startswith("decoder.scales.") and module.classes
        if type(module).forward is not nn.Module.forward and not one_hot:
            with torch.no_grad(), module.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
                exp.agent.losses(batch)


def test_a_hook_that_only_watches_changes_no_bit():
    watched, seen = trained(), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        watched.train(updates=2, progress=False)
    assert watched.agent.rssm.core in seen and same_weights(watched, trained(updates=7))


def test_the_weights_of_a_replaced_module_are_trained():
    exp = trained()
    subclass(exp.agent, None)
    before = copy.deepcopy(exp.agent.rssm.core)
    exp.train(updates=2, progress=False)
    assert not any(map(torch.equal, before.parameters(), exp.agent.rssm.core.parameters()))

"""Each speed trick against the obvious version."""

import pytest
import torch
import torch.nn.functional as F

from tests.common import nested_pendulum, trained
from workbench.models import kernels
from workbench.models.distributions import Sampler
from workbench.models.layers import BlockLinear, DoubleConv, PoolConv


def assert_close(ours, plain):
    for a, b in zip(ours, plain, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=1e-4 * b.abs().max().item() + 1e-7)


def assert_same_function(module, plain, *shapes):
    torch.manual_seed(0)
    torch.nn.init.normal_(module.bias)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    outputs = module(*inputs), plain(*inputs)
    direction = torch.randn(outputs[1].shape)
    assert_close(*([y, *torch.autograd.grad(y, [*inputs, *module.parameters()], direction)] for y in outputs))


def test_double_conv():
    conv = DoubleConv(3, 5)

    def plain(x):
        doubled = F.interpolate(x.movedim(-1, 1), scale_factor=2)
        return F.conv2d(doubled, conv.weight, conv.bias, padding=2).movedim(1, -1)

    assert_same_function(conv, plain, (2, 3, 7, 3))


def test_pool_conv():
    conv = PoolConv(3, 5)

    def plain(x):
        return F.max_pool2d(F.conv2d(x.movedim(-1, 1), conv.weight, conv.bias, padding=2), 2).movedim(1, -1)

    assert_same_function(conv, plain, (2, 4, 6, 3))


def test_block_linear_with_a_shared_input():
    linear = BlockLinear(24, 16, shared=5)

    def plain(x, shared):
        blocks = [torch.cat([group, shared], -1) @ w for group, w in zip(x.chunk(8, -1), linear.weight, strict=True)]
        return torch.stack(blocks, -2) + linear.bias.view(8, 2)

    assert_same_function(linear, plain, (2, 3, 24), (2, 3, 5))


def test_tanh_of_many_values():
    x = torch.randn(2**15, generator=torch.Generator().manual_seed(0)) * 3
    assert_close([kernels.tanh(x)], [x.tanh()])


@pytest.mark.parametrize("image_net", ["conv", "dense"])
def test_a_whole_update_equals_the_plain_one(image_net, monkeypatch):
    """The plain one is what a GPU runs. The batch is large enough to be cut in pieces, and has episode starts."""
    settings = dict(batch_size=8, batch_length=20, horizon=15, imagine_last=None, prefill=200, free_nats=0)
    trainer = trained(nested_pendulum, 3, image_net=image_net, **settings)._trainer
    batch = trainer.replay.sample(8, 20).batch
    assert batch.is_first[:, 1:].any()
    trainer.agent.rssm.core.hidden_norm.scale.data[:2] = torch.tensor([0, -0.5])  # the rollout divides by these

    def results():
        trainer.learner.sampler = Sampler(0)
        update = trainer.learner.propose(batch)
        return [*update.losses.terms.values(), *update.gradients]

    ours = results()
    monkeypatch.setattr(kernels, "applies_to", lambda _: False)
    assert_close(ours, results())

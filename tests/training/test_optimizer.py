import pytest
import torch
from torch import nn

from tests.common import tiny, trained
from workbench.models.base import Rate
from workbench.settings import Settings
from workbench.training.optimizer import Optimizer


def test_under_a_constant_gradient_each_step_is_the_rate():
    weight, optimizer = torch.full((1,), 10.0), Optimizer(Settings(lr=0.1, warmup=0), torch.device("cpu"))
    for _ in range(20):
        optimizer.step({"w": weight}, {"w": torch.ones(1)}, {"w": Rate()}, torch.tensor(True))
    assert weight.item() == pytest.approx(8, rel=1e-4)


def test_the_rate_warms_up_and_decays_to_an_eighth():
    optimizer, rates = Optimizer(Settings(lr=0.1, warmup=2, lr_decay=2), torch.device("cpu")), []
    for count in range(20):
        optimizer.count.fill_(count)
        rates.append(optimizer.lr().item())
    assert rates == pytest.approx([0.1 * min(1, n / 2) / min(8, 1 + n / 2) for n in range(20)])


def test_the_actor_takes_its_share_of_the_rate():
    settings = dict(lr=0.01, warmup=0, actor_lr_share=0.25)
    before, after = tiny(**settings).agent, trained(updates=1, **settings).agent
    moves = [
        (a - b).abs().max().item()
        for a, b in [
            (after.actor.heads[0].logits.bias, before.actor.heads[0].logits.bias),
            (after.reward.head.out.bias, before.reward.head.out.bias),
        ]
    ]
    assert moves == pytest.approx([0.0025, 0.01], rel=1e-3)


class Named(nn.Module):
    def __init__(self, shapes, width):
        super().__init__()
        self.heads, self.out = nn.Linear(width, 32), nn.Linear(32, 16)

    def forward(self, features):
        return {"observation": self.out(self.heads(features))}


def test_the_names_of_a_users_layers_do_not_decide_their_rates():
    rates = tiny("FrozenLake-v1", decoder=Named).agent.rates()
    assert rates["decoder.own.out.weight"] == rates["decoder.own.heads.weight"] == Rate(1, 1)
    assert rates["decoder.own.out.bias"] == rates["reward.head.out.weight"] == Rate(1, 0)

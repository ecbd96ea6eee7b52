import pytest
import torch

from tests.common import tiny, trained
from workbench.training.optimizer import Optimizer, norms_of


def test_the_rate_decays_to_an_eighth():
    weight, gradients, steps = torch.full((1,), 10.0), [torch.ones(1)], []
    optimizer = Optimizer([weight], lr=0.1, warmup=0, decay=2)
    for _ in range(20):  # under a constant gradient, each step is exactly the rate
        before = weight.item()
        optimizer.step(gradients, norms_of(gradients), torch.tensor(True))
        steps.append(before - weight.item())
    assert steps == pytest.approx([0.1 / min(8, 1 + n / 2) for n in range(20)], rel=1e-3)


def test_the_actor_takes_its_share_of_the_rate():
    settings = dict(lr=0.01, warmup=0, actor_lr_share=0.25)
    before, after = tiny(**settings).agent, trained(updates=1, **settings).agent
    moves = [
        (a - b).abs().max().item()
        for a, b in [
            (after.actor.heads[0].logits.bias, before.actor.heads[0].logits.bias),
            (after.reward.out.bias, before.reward.out.bias),
        ]
    ]
    assert moves == pytest.approx([0.0025, 0.01], rel=1e-3)

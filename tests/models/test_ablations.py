"""Each of the paper's techniques can be turned off, and then does what the authors' code does."""

import pytest
import torch

import workbench as wb
from tests.common import same_weights, tiny, trained, without_far_bins
from workbench.models.dreamer.returns import by_advantages

ABLATIONS = [
    dict(unimix=0),
    dict(symlog=False),
    dict(heads="huber"),
    dict(return_norm="advantages"),
    dict(return_norm="none"),
    dict(min_std=0.01),
    dict(max_std=0.3),
    dict(reward_grad=False),
    dict(value_grad=False),
    dict(repval_loss=False),
]


def paper(updates=0, **settings):
    exp = tiny("Pendulum-v1", preset="paper", warmup=0, lr=1e-2, **settings)
    without_far_bins(exp.agent)
    exp.agent.return_range[1] = 50
    exp.train(updates=updates, progress=False)
    return exp


@pytest.mark.parametrize("settings", ABLATIONS, ids=str)
def test_it_changes_what_is_learnt_and_is_kept_with_the_run(settings, tmp_path):
    exp, usual = paper(3, folder=tmp_path, **settings), paper(3)
    assert not torch.equal(exp.agent.actor.mlp[0].map.weight, usual.agent.actor.mlp[0].map.weight)
    assert type(exp.agent) is type(usual.agent) and type(exp.agent).__name__ == "DreamerV3"
    loaded = wb.Experiment.load(tmp_path, device="cpu")
    assert loaded.settings == exp.settings and same_weights(loaded, exp)


@pytest.mark.parametrize("unimix", [0, 0.01, 0.5])
def test_the_least_chance_of_a_class_is_its_share_of_the_uniform_mix(unimix):
    rssm = paper(unimix=unimix).agent.rssm
    for probs in rssm.posterior.probs, rssm.prior[-1]:
        assert probs(torch.tensor([200.0, 0, 0, 0])).min() == pytest.approx(unimix / 4, abs=1e-9)


def test_without_symlog_vectors_are_read_and_predicted_as_they_are():
    agent, value = paper(symlog=False).agent, torch.tensor([100.0, -3, 0])
    for scale in agent.encoder.scales[0], agent.decoder.scales[0]:
        assert scale(value).equal(value) and scale.inverse(value).equal(value)


def test_the_huber_loss_is_the_soft_one():
    reward = paper(heads="huber").agent.reward(torch.zeros(2, 32))
    assert reward.loss(torch.tensor([0.75, -1000])).tolist() == pytest.approx([0.25, 999], rel=1e-5)


def test_advantages_get_their_own_mean_and_deviation_from_the_first_update():
    mean, deviation, moments = by_advantages(torch.tensor([1.0, 5]), torch.zeros(3))
    assert (mean, deviation) == pytest.approx((3, 2)) and moments.tolist() == pytest.approx([0.01, 0.03, 0.13])


def test_the_deviation_keeps_within_its_bounds():
    head = paper(min_std=0.2, max_std=0.5).agent.actor.heads[0]
    for bias, expected in (-100, 0.2), (100, 0.5):
        head.deviation.bias.data.fill_(bias)
        assert head(torch.zeros(16)).deviation.item() == pytest.approx(expected)


@pytest.mark.parametrize("setting, loss", [("reward_grad", "rew"), ("value_grad", "repval")])
@pytest.mark.parametrize("reaches", [True, False])
def test_a_gradient_reaches_the_world_model_only_if_asked(setting, loss, reaches):
    exp = paper(1, **{setting: reaches})
    term = exp.agent.losses(exp.agent.sample(exp.trainer.replay).batch).terms[loss]
    (found,) = torch.autograd.grad(term.sum(), exp.agent.rssm.core.gates.weight, allow_unused=True)
    assert (found is not None) == reaches


@pytest.mark.parametrize("settings", [x for x in ABLATIONS[:-2] if "return_norm" not in x], ids=str)
def test_quick_can_be_ablated_too(settings):
    assert not same_weights(trained("Pendulum-v1", 4, **settings), trained("Pendulum-v1", 4))

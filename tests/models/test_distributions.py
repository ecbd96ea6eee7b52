import pytest
import torch

from workbench.models.nn.distributions import LatentProbs, TwoHot, sample_latent, sample_normal, two_hot_bins
from workbench.models.rng import Rng

BINS = two_hot_bins(255)


def test_uniform_logits_predict_exactly_zero():
    assert torch.equal(BINS, -BINS.flip(0))
    assert not TwoHot(torch.full((100, 255), 0.3), BINS).mean().any()


@pytest.mark.parametrize("target", [0.0, 1.0, -3.7, 12345.6, 1e12, -1e12])
def test_the_two_hot_target_has_the_value_as_its_mean(target):
    logits = torch.zeros(255, requires_grad=True)
    TwoHot(logits, BINS).loss(torch.tensor(target)).backward()
    weights = (1 / 255 - logits.grad).where(logits.grad < 1 / 255 - 1e-6, 0)
    assert weights.count_nonzero() <= 2
    assert (weights @ BINS).item() == pytest.approx(min(max(target, BINS[0].item()), BINS[-1].item()), rel=1e-5)


def test_latent_samples_follow_the_mixed_probabilities():
    logits = torch.tensor([[-30.0, 0.0, 1.0, 2.0], [5.0, 0.0, 0.0, -30.0]])
    probs = LatentProbs(unimix=0.01, classes=4)(logits.flatten())
    with Rng(0).active():
        samples = sample_latent(probs.expand(200_000, 2, 4)).unflatten(-1, (2, 4))
    assert set(samples.unique().tolist()) == {0, 1} and (samples.sum(-1) == 1).all()
    expected = 0.99 * logits.softmax(-1) + 0.0025
    torch.testing.assert_close(probs, expected)
    assert ((samples.mean(0) - expected).abs() < 4 * (expected / 200_000).sqrt()).all()


def test_normal_samples():
    with Rng(0).active():
        samples = sample_normal(torch.full((100_000,), 0.5), torch.tensor(0.2))
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((0.5, 0.2), abs=0.003)

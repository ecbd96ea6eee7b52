import pytest
import torch
from torch import nn

import workbench as wb
from tests.common import nested_pendulum, same_weights, tiny, trained
from tests.models.test_whole_model import Latent
from workbench.models.dreamer.returns import lambda_return, percentiles
from workbench.runs.folder import RunFolder


@pytest.mark.parametrize(
    ("discount", "mix", "expected"),
    [
        ([0.5, 0.5, 0.5], [0, 0, 0], [1 + 5, 2 + 10, 3 + 20]),
        ([0.5, 0.5, 0.5], [1, 1, 1], [7.75, 13.5, 23]),
        ([0.5, 0.5, 0.5], [0.5, 0.5, 0.5], [6.6875, 12.75, 23]),
        ([0.5, 0.0, 0.5], [1, 1, 1], [2, 2, 23]),  # a terminal state
        ([0.5, 0.5, 0.5], [1, 0, 1], [7, 12, 23]),  # a time limit
    ],
)
def test_lambda_returns_worked_by_hand(discount, mix, expected):
    reward, value = torch.tensor([1.0, 2, 3]), torch.tensor([10.0, 20, 40])
    assert lambda_return(reward, torch.tensor(discount), value, torch.tensor(mix)).tolist() == expected


def test_percentiles_are_torchs():
    values = torch.randn(7, 31, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(percentiles(values, (0.05, 0.95)), values.quantile(torch.tensor([0.05, 0.95])))


def test_the_total_is_the_sum_under_the_scales():
    scales = {"loss/rep": 0.5, "obs": 2, "obs/side": 0, "value": 3}
    row = trained(nested_pendulum, 1, loss_scales=scales).metrics.dropna(subset="loss").iloc[0]
    used = {"loss/rep": 0.5, "loss/obs/side": 0, "loss/value": 3, "loss/repval": 0.3, "loss/recall": 10}
    terms = [used.get(name, 2 if "/obs/" in name else 1) * row[name] for name in row.filter(like="loss/").index]
    assert row["loss"] == pytest.approx(sum(terms), rel=1e-5) and row["loss/obs/side"] > 0


def moved(**options):
    before, after = (exp.agent.named_parameters() for exp in (tiny(**options), trained(**options)))
    return {name for (name, old), (_, new) in zip(before, after, strict=True) if not torch.equal(old, new)}


def test_a_scale_of_zero_shapes_nothing_but_the_decoder():
    scales = dict.fromkeys(["obs/observation", "rew", "con", "dyn", "rep", "repval", "recall", "policy", "value"], 0)
    assert {name.split(".")[0] for name in moved(loss_scales=scales, carry=False)} == {"decoder"}
    assert {tuple(name.split(".")[:2]) for name in moved(loss_scales=scales | {"change": 0})} == {("rssm", "miss")}


@pytest.mark.parametrize("loss, part", [("policy", "actor"), ("value", "critic"), ("con", "continues")])
def test_a_trained_weight_that_no_loss_reaches_stays_as_it_is(loss, part, tmp_path):
    before = getattr(trained(folder=tmp_path, size="quick").agent, part)
    exp = wb.Experiment.load(tmp_path, loss_scales={loss: 0}, device="cpu")
    exp.train(updates=3, progress=False)
    assert all(map(torch.equal, before.parameters(), getattr(exp.agent, part).parameters()))


def test_with_every_scale_at_zero_training_says_so():
    names = [name[5:] for name in trained(model=Latent).metrics.filter(like="loss/")]
    with pytest.raises(ValueError, match="No loss with a scale above 0"):
        trained(model=Latent, loss_scales=dict.fromkeys(names, 0))


@pytest.mark.parametrize("preset", ["quick", "paper"])
def test_the_objective_is_the_same_for_any_number_of_environments(preset):
    names = [set(trained(preset=preset, updates=1, envs=envs).metrics.filter(like="loss/")) for envs in (1, 4)]
    assert names[0] == names[1] and ("loss/repval" in names[0]) == (preset == "paper")


def test_one_key_can_be_left_out_of_the_model():
    exp = trained(nested_pendulum, 3, loss_scales={"obs/picture": 0})
    terms = exp.agent.losses(exp.trainer.replay.sample(2, 4).batch).terms
    weights = exp.agent.rssm.core.gates.weight, exp.agent.decoder.images.layer.map.weight
    for key, reached in ("picture", [False, True]), ("side", [True, False]):
        found = torch.autograd.grad(terms[f"obs/{key}"].sum(), weights, allow_unused=True, retain_graph=True)
        assert [gradient is not None for gradient in found] == reached


class OnTokens(nn.Module):
    def __init__(self, width, tokens):
        super().__init__()
        self.tokens = tokens

    def forward(self, features, batch):
        assert batch.tokens.shape == (*features.shape[:2], self.tokens)
        return batch.tokens.square()


def test_an_extra_loss_reaches_the_encoder_through_its_tokens():
    scales = dict.fromkeys(["obs", "rew", "con", "dyn", "rep", "repval", "recall", "policy", "value"], 0)
    assert {name.split(".")[0] for name in moved(loss_scales=scales, extra_loss=OnTokens, carry=False)} == {
        "encoder",
        "decoder",
    }


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"reps": 1}, "Did you mean 'rep'"),
        ({"extra": 1}, "Unknown loss in loss_scales 'extra'"),
        ({"obs/image": 0}, "obs/observation"),
        ({"rep": -1}, r"loss_scales\['rep'\] must be greater than or equal to 0"),
        ({"rep": "1"}, "must be a number"),
        ({"rep": 1, "loss/rep": 2}, "twice"),
        (0.5, "must be a valid dictionary"),
    ],
)
def test_bad_scales_are_refused_at_once(scales, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny(loss_scales=scales)


def test_scales_are_saved_and_can_change(tmp_path):
    trained(folder=tmp_path, loss_scales={"loss/rep": 0.5})
    resumed = tiny(folder=tmp_path, loss_scales={"rep": 0.5})
    resumed.train(updates=2, progress=False)
    assert same_weights(resumed, trained(updates=7, loss_scales={"rep": 0.5}))
    changed = wb.Experiment.load(tmp_path, loss_scales={}, free_nats=7)
    changed.train(updates=1, progress=False)
    assert changed.metrics["loss/dyn"].dropna().iloc[-1] == pytest.approx(7)
    assert RunFolder(tmp_path).index["changes"][0]["loss_scales"] == [{"rep": 0.5}, {}]


class Prefers(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, features, actions):
        return actions[..., self.action]


@pytest.mark.parametrize("action", [0, 1])
@pytest.mark.slow
def test_the_actor_follows_an_extra_reward_for_the_action_that_earned_it(action):
    exp = trained(updates=60, extra_reward=lambda *_: Prefers(action), reward_scale=0, batch_size=8, lr=0.02)
    assert (exp.record().actions == action).mean() > 0.9
    assert exp.metrics["extra_reward"].dropna().iloc[-1] > 0.9


def test_without_any_reward_the_critic_stays_at_zero_and_the_model_still_learns_the_tasks():
    exp = trained(updates=30, reward_scale=0, lr=0.02)
    assert (exp.metrics["imagined_return"].dropna().abs() < 0.02).all()  # each step of the task pays 1
    assert exp.metrics["loss/rew"].dropna().is_monotonic_decreasing

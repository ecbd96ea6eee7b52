"""What can be known of the GPU path without a GPU. tests/gpu has the rest."""

import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from tests.common import nested_pendulum, tiny, trained, without_far_bins
from workbench.envs.games import as_game
from workbench.models import rng
from workbench.models.nn import distributions
from workbench.models.observations import Packed
from workbench.models.rng import Rng
from workbench.models.sequences import Batch, each
from workbench.runs import identity
from workbench.training.devices import autocast
from workbench.training.graphs import HostWatch, in_live_graph, leaves, replaced_buffers, with_tensors
from workbench.training.learner import Learner, compute_gradients, trainable


def ready(env=nested_pendulum, **settings):
    trainer = trained(env, 3, **settings).trainer
    return trainer, trainer.replay.sample(trainer.settings.batch_size, trainer.settings.batch_length).batch


@pytest.mark.parametrize(
    "settings",
    [
        *({"image_net": net} for net in ("conv", "dense", "lines")),
        {"env": "Pendulum-v1"},
        {"preset": "grid", "size": "grid"},
    ],
)
def test_an_update_and_an_action_never_meet_the_host(settings):
    """On the `meta` device, reading a value or a shape that depends on one raises. The watch sees stray tensors."""
    trainer, _ = ready(**settings)
    agent, trainer.replay.device = trainer.model.to("meta"), torch.device("meta")
    learner, batch = Learner(agent), agent.sample(trainer.replay).batch
    step = batch.action[:, 0], Packed(each(batch.observation, lambda x: x[:, 0])), batch.is_first[:, 0]
    with HostWatch() as watch:
        results = learner.update(agent, batch)[1:], agent.act(batch.start, *step)
    assert watch.found == []
    assert all(tensor.is_meta for tensor in leaves(results))


@pytest.mark.parametrize("settings", [{}, {"preset": "grid", "size": "grid"}])
def test_torch_can_count_the_products_of_an_update(settings):
    """Its counter hooks every module, and fails on an input that was sliced under `no_grad` but needs a gradient."""
    trainer, _ = ready(**settings)
    with FlopCounterMode(display=False) as counter:
        compute_gradients(trainer.model, trainer.model.sample(trainer.replay).batch, trainable(trainer.model))
    assert counter.get_total_flops() > 0


def test_a_graph_copies_a_batch_whole():
    _, batch = ready()
    twin = with_tensors(batch, torch.clone)
    assert isinstance(twin, Batch) and isinstance(twin.observation, Packed) and twin.reward is not batch.reward
    torch.testing.assert_close(leaves(twin), leaves(batch))


@pytest.mark.parametrize(
    ("device", "work"),
    [
        ("cpu", lambda x: x.sum().item()),
        ("cpu", lambda x: 1 if x.sum() > 0 else 0),
        ("cpu", lambda x: x[x > 0]),
        ("cpu", lambda x: x.nonzero()),
        ("cpu", lambda x: torch.where(x > 0)),
        ("cpu", lambda x: torch.distributions.Normal(x, x)),  # which checks its arguments
        ("meta", lambda x: x + torch.tensor([1.0, 2, 3], device=x.device)),
        ("meta", lambda x: x + torch.ones(3).to(x.device)),
    ],
)
def test_the_watch_finds_what_a_graph_cannot_hold(device, work):
    x = torch.ones(3, device=device)
    with HostWatch() as watch:
        work(x)
    assert watch.found


@pytest.mark.slow
def test_the_losses_compile_as_one_graph(monkeypatch):
    trainer, batch = ready(image_net="conv", horizon=2, batch_length=2)
    compiled = torch.compile(trainer.model.losses, fullgraph=True, dynamic=False, backend="eager")

    def totals(function):
        with Rng(0).active(lend=True):
            return [trainer.model.total(function(batch).terms) for _ in range(2)]

    first, second = totals(compiled)
    assert first != second  # each call draws new numbers
    assert totals(compiled) == [first, second]
    monkeypatch.setattr(rng, "uniform", lambda shape, device: torch.full(shape, 0.3))
    torch.testing.assert_close(totals(compiled), totals(trainer.model.losses), rtol=1e-4, atol=0)


@pytest.mark.parametrize("image_net", ["conv", "dense", "lines"])
def test_bfloat16_is_close_to_float32(image_net, monkeypatch):
    """The second pass makes the choices of the first again, so that rounding cannot tip a latent into another class."""
    trainer, batch = ready(image_net=image_net, batch_size=8, lr=0.03, warmup=0, linked_prior=False)
    without_far_bins(agent := trainer.model)
    choices, sample = [], distributions.sample_one_hot
    monkeypatch.setattr(distributions, "sample_one_hot", lambda probs: choices.append(sample(probs)) or choices[-1])
    with Rng(0).active():
        exact_total, exact, exact_gradients = compute_gradients(agent, batch, trainable(agent))
    monkeypatch.setattr(distributions, "sample_one_hot", lambda probs: sample(probs) * 0 + choices.pop(0))
    agent.settings = agent.settings.replace({"precision": "bfloat16"})
    with Rng(0).active():
        total, rough, gradients = compute_gradients(agent, batch, trainable(agent))

    assert total != exact_total
    assert {x.dtype for x in leaves((rough.terms, rough.states, gradients))} == {torch.float32}
    means = ([each(losses.terms, torch.mean), losses.metrics] for losses in (rough, exact))
    torch.testing.assert_close(*means, rtol=0.03, atol=2e-3)
    for name, theirs in exact_gradients.items():
        assert (gradients[name] - theirs).norm() <= 0.2 * theirs.norm(), name


class Poison(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.factor = nn.BatchNorm1d(width), 1.0

    def forward(self, features, batch):
        return self.norm(features.flatten(0, 1)).sum() * self.factor


@pytest.mark.parametrize("updates", [0, 3])
@pytest.mark.parametrize("factor", [float("nan"), float("inf")])
def test_a_bad_update_is_refused_on_the_device(updates, factor):
    exp = tiny(extra_loss=Poison, warmup=0)
    exp.train(updates=updates, progress=False)
    exp.agent.extra_loss.factor, learner = factor, exp.trainer.learner
    learner.optimizer.means, learner.optimizer.squares = (
        {name: moments.get(name, torch.zeros_like(weight)) for name, weight in trainable(exp.agent).items()}
        for moments in (learner.optimizer.means, learner.optimizer.squares)
    )
    calibrated = ".scales.", "reward.centre", ".unit", "reward_varies"  # before the first update
    calibrated += "fitted_steps", *(f"changes.{name}" for name, _ in exp.agent.rssm.changes.named_buffers())
    names = [name for name in exp.agent.state_dict() if not any(part in name for part in calibrated)]
    before = copy.deepcopy([[exp.agent.state_dict()[name] for name in names], learner.optimizer.state_dict()])
    with pytest.raises(FloatingPointError, match="loss/extra"):
        exp.train(updates=1, progress=False)
    after = [[exp.agent.state_dict()[name] for name in names], learner.optimizer.state_dict()]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_weight_is_seen_to_be_in_a_live_autograd_graph_and_training_leaves_none():
    agent = trained().agent
    weights = [weight for weight in agent.parameters() if weight.requires_grad]
    assert not any(map(in_live_graph, weights))
    tokens = agent.encoder(np.zeros((1, 4), np.float32))
    assert {id(x) for x in weights if in_live_graph(x)} == set(map(id, agent.encoder.parameters()))
    del tokens
    assert not any(map(in_live_graph, weights))


def test_a_batch_drawn_ahead_writes_no_state_to_a_slot_that_has_a_new_step():
    trainer = tiny(replay_size=24, batch_size=8, batch_length=8, train_ratio=4).trainer
    trainer.draws_ahead, replay, replaced = True, trainer.replay, 0
    while trainer.updates < 6:
        if trainer.update_due and (drawn := trainer.drawn):
            trainer.collector.choose()  # which stores the newest step's state
            newer, before = replay.written > drawn.clock, replay.arrays["state/deter"].copy()
            trainer.advance()
            np.testing.assert_array_equal(replay.arrays["state/deter"][newer], before[newer])
            replaced += newer[drawn.slots].sum()
        else:
            trainer.advance()
    assert replaced


def test_the_device_changes_no_other_setting():
    cpu, gpu = (
        identity.settings_for(as_game(gym.make("CartPole-v1")), "quick", {"device": x}) for x in ("cpu", "cuda")
    )
    assert gpu.saved() == cpu.saved()


def test_how_a_machine_computes_is_not_part_of_the_run(tmp_path):
    trained(folder=tmp_path, precision="bfloat16", graphs=False)
    assert tiny(folder=tmp_path).updates == 5
    assert wb.Experiment.load(tmp_path).settings.precision == "auto"


@pytest.mark.parametrize(
    ("setting", "hint"), [({"precision": "bf16"}, "bfloat16"), ({"graphs": "maybe"}, "valid boolean")]
)
def test_bad_switches(setting, hint):
    with pytest.raises((TypeError, ValueError), match=hint):
        tiny(**setting)


def test_a_buffer_that_is_replaced_is_seen_and_one_changed_in_place_is_not():
    norm = nn.BatchNorm1d(2)
    before = dict(norm.named_buffers())
    norm.running_mean = 0.99 * norm.running_mean
    norm.running_var.mul_(0.99)
    assert replaced_buffers(norm, before) == ["running_mean"]


def test_an_nvidia_card_beside_a_cpu_build_is_reported(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    with pytest.warns(UserWarning, match="without CUDA.*pip install"):
        assert tiny(device="auto").agent.device.type == "cpu"


def test_the_grids_decoder_keeps_its_gradient_in_bfloat16():
    with wb.Experiment.load(Path(__file__).parents[2] / "notebooks" / "pong", replay=False, device="cpu") as exp:
        episode, decoder = exp.record(60, policy="random"), exp.agent.decoder
        features, real = torch.from_numpy(exp.encode(episode)), exp.agent.observations.pack(episode.observations)

    def gradients(precision):
        with autocast(precision, features.device):
            loss = decoder(features, real)["observation"].mean()
        return torch.autograd.grad(loss, list(decoder.parameters()))

    for rough, exact in zip(gradients("bfloat16"), gradients("float32"), strict=True):
        assert (rough - exact).norm() <= 0.05 * exact.norm()

"""The checks that need a GPU. `make gpu` runs them."""

import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.common import nested_pendulum, same_weights, tiny, trained
from tests.models.own import ALL_PARTS

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("error:Training cannot be captured"),
]
ENVS = ["CartPole-v1", nested_pendulum]


def captured(exp):
    return exp.trainer.learn.graph is not None and exp.trainer.act.graph is not None


def learn(trainer, batch):
    with trainer.rng.active():
        return trainer.learn(trainer.model, batch)


def losses(exp):
    return exp.metrics.dropna(subset="loss").filter(like="loss").to_numpy()


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_graph_and_eager_agree(env, precision):
    settings = dict(device="cuda", precision=precision, image_net="conv", lr=1e-4, log_every=1)
    graph, eager = (trained(env, 8, graphs=graphs, **settings) for graphs in (True, False))
    assert captured(graph)
    assert graph.trainer.learner.optimizer.count == 8
    np.testing.assert_allclose(losses(graph), losses(eager), rtol=2e-2, atol=1e-3)


def test_replays_draw_fresh_numbers():
    exp = trained(updates=6, device="cuda", lr=0)
    trainer, batch = exp.trainer, exp.agent.sample(exp.trainer.replay).batch
    assert captured(exp)
    assert not torch.equal(*(learn(trainer, batch).states["stoch"] for _ in range(2)))
    collector, packed = trainer.collector, trainer.replay.observations(trainer.replay.newest())
    step = collector.state, collector.actions, packed, torch.tensor([False])
    assert {collector.act(*step)[1].argmax().item() for _ in range(50)} == {0, 1}


def test_a_replay_does_not_wait_for_the_device():
    trainer = trained(nested_pendulum, 6, device="cuda").trainer
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = learn(trainer, trainer.model.sample(trainer.replay).batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.metrics.isfinite().all()


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_save_and_resume(tmp_path, device):
    exp = trained(updates=8, device="cuda", folder=tmp_path)
    resumed = wb.Experiment.load(tmp_path, device=device)
    states = ([run.agent.state_dict(), run.trainer.learner.optimizer.state_dict()] for run in (exp, resumed))
    torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)
    resumed.train(updates=8, progress=False)
    assert resumed.updates == resumed.trainer.learner.optimizer.count == 16


def test_a_part_frozen_after_the_capture_stays_as_it_is():
    exp = trained(updates=6, device="cuda")
    before = [weight.clone() for weight in exp.agent.actor.requires_grad_(False).parameters()]
    exp.train(updates=6, progress=False)
    assert captured(exp)
    assert all(map(torch.equal, before, exp.agent.actor.parameters()))


@pytest.mark.filterwarnings("ignore:A tensor that you computed")
def test_a_live_autograd_graph_does_not_break_the_capture():
    exp = tiny(device="cuda")
    tokens = exp.agent.encoder(np.zeros((1, 4), np.float32))
    exp.train(updates=6, progress=False)
    del tokens
    exp.train(updates=2, progress=False)
    assert captured(exp)


class ReadsOnTheHost(nn.Module):
    def __init__(self, width):
        super().__init__()

    def forward(self, features, batch):
        return features.square() / (1 + features.abs().max().item())


def test_a_module_that_cannot_be_captured_warns_once_and_trains():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exp = trained(updates=10, device="cuda", extra_loss=ReadsOnTheHost)
    assert sum("cannot be captured" in str(warning.message) for warning in caught) == 1
    assert exp.trainer.learner.optimizer.count == 10


def test_looking_beside_training_and_its_capture():
    exp, untouched = (tiny(device="cuda", precision="float32", lr=1e-4, log_every=1) for _ in range(2))
    episode = exp.record(10)
    thread = threading.Thread(target=exp.train, kwargs=dict(updates=12, progress=False))
    thread.start()
    while thread.is_alive():
        assert np.isfinite(exp.reconstruct(episode)).all()
        assert np.isfinite(exp.imagine(episode, start=2).observations).all()
    assert exp.updates == 12 and captured(exp) and not same_weights(exp, untouched)
    untouched.train(updates=12, progress=False)
    np.testing.assert_allclose(losses(exp), losses(untouched), rtol=2e-2, atol=1e-3)


def test_two_experiments_are_captured_side_by_side():
    exps = [tiny(device="cuda") for _ in range(2)]
    threads = [threading.Thread(target=exp.train, kwargs=dict(updates=8, progress=False)) for exp in exps]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(exp.updates == 8 and captured(exp) for exp in exps)


def test_the_grid_model_is_captured():
    settings = dict(device="cuda", precision="float32", envs=2, prefill=64, lr=1e-4, muon_lr=1e-4, log_every=1)
    graph, eager = (wb.Experiment("pong", "grid", graphs=graphs, **settings) for graphs in (True, False))
    for exp in graph, eager:
        exp.train(updates=8, progress=False)
    assert captured(graph)
    np.testing.assert_allclose(losses(graph), losses(eager), rtol=2e-2, atol=1e-3)


@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_the_tile_model_is_captured_and_dreams(precision):
    settings = dict(device="cuda", precision=precision, envs=8, prefill=256, lr=1e-5, log_every=1)
    graph, eager = (wb.Experiment("pong", "tiles", graphs=graphs, **settings) for graphs in (True, False))
    for exp in graph, eager:
        exp.train(updates=8, progress=False)
    assert captured(graph)
    np.testing.assert_allclose(losses(graph), losses(eager), rtol=5e-2, atol=1e-2)
    episode = graph.record(30)
    assert np.abs(graph.reconstruct(episode) - episode.observations.astype(float)).mean() < 1
    assert graph.imagine(episode, steps=3).observations.shape == (4, 64, 64, 3)


def test_compiled_and_captured():
    exp = trained(updates=8, device="cuda", compile=True)
    assert captured(exp) and np.isfinite(losses(exp)).all()


def test_own_parts_are_captured_and_draw_from_the_run_alone():
    before = torch.cuda.get_rng_state()
    graph, eager = (
        trained(updates=8, device="cuda", graphs=g, lr=1e-4, log_every=1, **ALL_PARTS) for g in (True, False)
    )
    assert captured(graph) and torch.equal(before, torch.cuda.get_rng_state())
    np.testing.assert_allclose(losses(graph), losses(eager), rtol=2e-2, atol=1e-3)

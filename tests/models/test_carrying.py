"""Carried keys: training begins at an ARX model, and the dream keeps to what the data allows."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.common import nested_pendulum, same_weights, tiny, trained
from tests.models.own import GaussianLstm
from tests.runs.pinned import HalvedRSSM
from workbench.using import inference


def learnt(episodes, updates=1, **settings):
    exp = wb.Experiment.from_data(episodes, validation=0, size="nano", device="cpu", **settings)
    exp.train(updates=updates, progress=False)
    return exp


def dream(exp, episode, start, steps, seed=0):
    return exp.imagine(episode, start, actions=episode.actions[start : start + steps], seed=seed).observations[1:]


def actions(seed, steps=600):
    return np.random.default_rng(seed).uniform(-1, 1, (steps, 1))


def test_a_dead_time_is_known_from_the_first_update():
    def log(seed):
        power = actions(seed)
        return wb.Episode(np.convolve(power[:, 0], np.r_[np.zeros(11), 0.8 ** np.arange(99)])[:601, None], power)

    test = log(9)
    found = dream(learnt([log(0), log(1)]), test, 100, 50)
    np.testing.assert_allclose(found, test.observations[101:151], atol=0.01)


def test_a_meter_counts_on_beyond_all_that_was_seen():
    flow = actions(0, 1000) + 1
    meter = wb.Episode(1e9 + np.r_[0, flow.cumsum()][:, None], flow)
    found = dream(learnt(meter.part(0, 500)), meter, 900, 100)
    np.testing.assert_allclose(found, meter.observations[901:], rtol=0, atol=0.2)


def test_an_angle_wraps_and_a_square_wave_does_not():
    random, turn = np.random.default_rng(0), actions(0) / 4 + 0.4
    angle = (np.r_[0, turn.cumsum()] + np.pi) % (2 * np.pi) - np.pi
    switch = np.arange(601) // 20 % 2 + random.normal(0, 0.01, 601)
    exp = learnt(log := wb.Episode(np.column_stack([angle, switch]), turn))
    assert exp.agent.rssm.changes.period.ne(0).tolist() == [True, False]
    found = dream(exp, log, 100, 40)[:, 0]
    assert np.abs(np.angle(np.exp(1j * (found - angle[101:141])))).max() < 0.5 and np.abs(found).max() < 3.3


def test_a_level_that_rests_at_zero_is_never_dreamt_below_it():
    flow, level = actions(0) - 0.3, [0.0]
    for change in flow[:, 0]:
        level.append(max(0, level[-1] + change))
    log = wb.Episode(np.array(level)[:, None], flow)
    found = learnt(log, 10).imagine(log, 100, actions=np.full((30, 1), -1.0)).observations
    assert found.min() == 0 and found[-1] < 0.1


def test_a_long_dream_of_an_unstable_log_stays_finite():
    logs = [wb.Episode((start * 1.3 ** np.arange(20.0))[:, None]) for start in range(1, 9)]
    assert np.isfinite(learnt(logs).imagine(logs[0], 10, 1000).observations).all()


def test_a_glitch_does_not_sway_the_map():
    flow = actions(0)
    clean = wb.Episode(np.r_[0, flow.cumsum()][:, None], flow)
    faulty = wb.Episode(np.where(np.arange(601)[:, None] == 300, 1e6, clean.observations), flow)
    np.testing.assert_allclose(dream(learnt(faulty), clean, 100, 20), clean.observations[101:121], atol=0.1)


@pytest.mark.slow
def test_the_spread_of_a_random_walk_grows_with_the_root_of_time():
    logs = [wb.Episode(np.random.default_rng(seed).normal(size=(200, 1)).cumsum(0)) for seed in range(20)]
    exp = wb.Experiment.from_data(logs, validation=0, open_loop=2, device="cpu")
    exp.train(updates=150, progress=False)
    futures = exp.agent.predict_observation(exp.rollout(logs[0], 50, np.zeros((300, 25), int)).features)
    assert futures[:, [0, 24], 0].std(0).tolist() == pytest.approx([1, 5], rel=0.35)


def test_training_starts_from_the_past_that_watching_gives():
    exp = tiny(nested_pendulum)
    exp.add_episodes(episodes := [exp.record(12, seed, "random") for seed in range(2)])
    exp.train(updates=1, collect=False, progress=False)
    assert exp.agent.carried == ["arm/0", "arm/1"]
    with inference.looking(exp.agent, 0) as model:
        seen = inference.observe(model, episodes[1], 12).states["past"]
        stored = exp.trainer.replay.stored_states((np.zeros(13, int), 13 + np.arange(13)))["past"]
    torch.testing.assert_close(stored, seen, rtol=1e-4, atol=1e-4)


def test_the_map_is_fitted_again_as_the_data_doubles_and_resumes_exactly(tmp_path):
    first = trained("Pendulum-v1", 5, folder=tmp_path)
    (resumed := tiny("Pendulum-v1", folder=tmp_path)).train(updates=10, progress=False)
    assert resumed.agent.fitted_steps >= 2 * first.agent.fitted_steps > 0
    assert same_weights(resumed, trained("Pendulum-v1", 15))


def test_a_subclass_of_the_rssm_carries_and_another_dynamics_does_not():
    assert trained(dynamics=HalvedRSSM).agent.carried and not trained(dynamics=GaussianLstm).agent.carried
    with pytest.raises(ValueError, match="carry=False"):
        tiny(dynamics=GaussianLstm, carry=True)


@pytest.mark.slow
def test_a_dream_from_an_episodes_first_step_stays_near_the_truth():
    exp = wb.Experiment("Pendulum-v1", seed=0, device="cpu")
    exp.train(updates=500, progress=False)
    episodes = [exp.record(10, seed, "random") for seed in range(20)]
    errors = [dream(exp, episode, 0, 10)[-1, 0] - episode.observations[-1, 0] for episode in episodes]
    assert np.sqrt(np.mean(np.square(errors))) < 0.35  # of a height that swings by 2

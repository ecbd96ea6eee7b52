"""Experiments that have recordings and no environment."""

import numpy as np
import pytest
from gymnasium import spaces

import workbench as wb
from tests.common import TINY, same_weights, tiny
from tests.models.test_grid import SMALL as GRID
from tests.models.test_tiles import SMALL as TILES
from workbench import views


def logs(count=5, steps=30, rewards=False):
    random = np.random.default_rng(0)
    pushes = random.uniform(-1.98, 1.99, (count, steps, 1))
    places = np.pad(pushes.cumsum(1), [(0, 0), (1, 0), (0, 0)])
    paid = [-np.abs(x[1:, 0]) if rewards else None for x in places]
    return [wb.Episode({"x": x[:, 0], "far": x > 1}, a, r, False) for x, a, r in zip(places, pushes, paid, strict=True)]


def clips():
    dot = (255 * np.eye(16, dtype=np.uint8))[:, None, :, None].repeat(16, 1)
    return [wb.Episode(np.roll(dot, shift, 0)) for shift in range(5)]


def offline(episodes, updates=3, **settings):
    exp = wb.Experiment.from_data(episodes, **TINY | settings)
    exp.train(updates=updates, progress=False)
    return exp


def test_spaces_are_inferred_and_whole_episodes_are_held_out():
    episodes = logs(10)
    exp = offline([*episodes, *episodes], validation=0.3)
    assert exp.agent.actions.space == spaces.Box(-2, 2, (1,)) and exp.agent.observations.space["x"].shape == ()
    held = {id(episode) for episode in exp.validation}
    assert len(held) == 3 and held == {id(x) for x in offline([*episodes], validation=0.3, seed=1).validation}
    stored = exp.trainer.replay.latest("obs/x")
    for episode in episodes:
        assert (episode.observations["x"][5] in stored) == (id(episode) not in held)
    assert exp.metrics["val/loss"].notna().sum() == 1 and "held-out loss" in exp.status()


def test_of_a_single_episode_the_end_is_held_out():
    (episode,) = logs(1, 100)
    exp = offline(episode)
    both = [exp.trainer.replay.latest("obs/x")[:, 0], exp.validation[0].observations["x"]]
    assert len(both[1]) == 20 and np.array_equal(np.concatenate(both), episode.observations["x"])


@pytest.mark.parametrize("rewards", [False, True])
def test_an_actor_and_a_reward_head_learn_only_from_rewards(rewards):
    exp = offline(logs(rewards=rewards), 25)
    fresh = wb.Experiment.from_data(logs(rewards=rewards), **TINY).agent.state_dict()
    moved = {name.split(".")[0] for name, x in exp.agent.named_parameters() if not x.equal(fresh[name])}
    assert "rssm" in moved and moved & {"actor", "critic", "reward"} == (
        {"actor", "critic", "reward"} if rewards else set()
    )
    assert ("loss/rew" in exp.metrics) == ("loss/policy" in exp.metrics) == rewards
    dream = exp.imagine(episode := exp.validation[0], 5, actions=episode.actions[5:9])
    assert np.isfinite(dream.rewards).all() == rewards
    if rewards:
        env = exp.as_env()
        assert env.reset(seed=0)[0]["x"] == 0 and np.isfinite(env.step(np.ones(1))[1])
    else:
        assert np.array_equal(exp.imagine(episode, 5, 4).observations["x"], dream.observations["x"])
        assert np.array_equal(exp.imagine(episode).actions, episode.actions[20:])
        with pytest.raises(ValueError, match="no actor, and only 10 recorded actions follow"):
            exp.imagine(episode, steps=11)


def test_it_loads_with_no_environment_and_resumes_exactly(tmp_path):
    offline(logs(), 4, folder=tmp_path)
    offline(logs(), 3, folder=tmp_path)
    loaded = wb.Experiment.load(tmp_path, device="cpu")
    loaded.train(updates=3, progress=False)
    whole = offline(logs(), 10)
    assert same_weights(loaded, whole) and loaded.metrics["val/loss"].iloc[-1] == whole.metrics["val/loss"].iloc[-1]
    (ours,), (theirs,) = wb.Experiment.load(tmp_path, replay=False).validation, whole.validation
    assert np.array_equal(ours.observations["far"], theirs.observations["far"])
    assert np.array_equal(ours.actions, theirs.actions)
    with pytest.raises(ValueError, match="different run"):
        offline(logs(6), folder=tmp_path)


@pytest.mark.parametrize("call", [wb.Experiment.record, wb.Experiment.evaluate, views.Play, views.watch])
def test_a_call_that_needs_a_simulator_says_so(call):
    with pytest.raises(RuntimeError, match="needs a simulator"):
        call(offline(logs(rewards=True)))


@pytest.mark.parametrize("preset, settings", [("quick", TINY), ("paper", TINY), ("grid", GRID), ("tiles", TILES)])
def test_every_model_learns_from_video_alone(preset, settings, tmp_path):
    settings = {name: value for name, value in settings.items() if name != "envs"}
    exp = wb.Experiment.from_data(clips(), preset=preset, folder=tmp_path, **settings)
    exp.train(updates=3, progress=False)
    exp = wb.Experiment.load(tmp_path)
    assert np.isfinite(exp.metrics["val/loss"].iloc[-1])
    assert exp.imagine(exp.validation[0], 5, 3).observations.shape == (4, 16, 16, 1)
    assert set(wb.report(exp, horizons=[2]).table.measure) >= {"error", "coverage", "parameters"}


def test_the_panels_take_it(tmp_path, monkeypatch):
    from workbench import panels

    monkeypatch.chdir(tmp_path)
    training = panels.TrainingPanel(offline(logs()), seconds=0.3)
    training.start()
    training.session._thread.join()
    kinds = panels.ReconstructionViewer, panels.DreamPanel, panels.LatentsPanel
    for panel in [*(kind(training) for kind in kinds), training]:
        assert panel.failure is None and not panel.error.value
        panel.close()
    assert wb.Experiment.load(next(tmp_path.glob("runs/*/copy-1"))).updates > 3


def test_bad_data_is_refused():
    cart = tiny().record()
    for episodes, message in ([], "Give one"), ("log.csv", "read_episodes"), ([cart, *logs()], "Episode 1 has"):
        with pytest.raises((TypeError, ValueError), match=message):
            wb.Experiment.from_data(episodes)
    with pytest.raises(ValueError, match="no steps are taken"):
        offline(logs()).train(steps=5)

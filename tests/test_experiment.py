import gc
import os
import re
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell

import workbench as wb
from tests.common import nested_pendulum, same_weights, tiny, trained
from workbench.models.parts import PARTS
from workbench.models.registry import FIELDS


def test_train_goes_on_by_the_amount_given(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exp = tiny()
    assert list(exp.metrics) == ["step", "update", "seconds", "score", "length"]
    exp.train(steps=60)
    assert exp.steps == 60 and "Training on cpu 100%" in capsys.readouterr().err
    updates = exp.updates
    exp.train(updates=3)
    assert exp.updates == updates + 3
    exp.train(seconds=0.2)
    assert exp.updates > updates + 3
    games = exp.metrics.dropna(subset="score")
    assert len(games) and (games.score == games.length).all()
    assert np.isfinite(exp.metrics.dropna(subset="loss").filter(like="loss")).all(axis=None)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_world_model_learns():
    exp = tiny("Pendulum-v1", size="micro", batch_size=16, prefill=600, train_ratio=32, carry=False)
    episode = exp.record(policy="random")

    def error():
        return np.square(exp.reconstruct(episode) - episode.observations).mean() / episode.observations.var(0).mean()

    assert error() > 0.8
    exp.train(updates=200, progress=False)
    assert error() < 0.25


@pytest.mark.slow
def test_the_actor_learns():
    exp = wb.Experiment("CartPole-v1")
    exp.train(updates=400, progress=False)
    assert exp.evaluate(5).mean() > 100  # random play scores about 22


@pytest.mark.parametrize("env", ["CartPole-v1", "ALE/Pong-v5", nested_pendulum])
@pytest.mark.slow
def test_training_follows_from_the_seed_alone(env):
    looked_at, untouched = trained(env, 4), trained(env, 9)
    episode = looked_at.record(10)
    looked_at.reconstruct(episode)
    looked_at.imagine(episode, start=3)
    with pytest.warns(UserWarning, match="cut off"):
        looked_at.evaluate(1, max_steps=3)
    torch.manual_seed(123)
    looked_at.train(updates=5, progress=False)
    assert same_weights(looked_at, untouched)
    assert not same_weights(trained(env, 9, seed=1), untouched)


@pytest.mark.parametrize("preset", ["quick", "paper", "atari100k", "dmc_proprio"])
@pytest.mark.parametrize("env", ["FrozenLake-v1", "Blackjack-v1", "Pendulum-v1", nested_pendulum])
def test_presets_and_spaces(env, preset):
    assert trained(env, 2, preset=preset).updates == 2


def test_an_interrupt_finishes_the_update_saves_and_is_raised(tmp_path):
    exp = tiny(folder=tmp_path)

    def interrupt(*_):
        if exp.updates == 3:
            os.kill(os.getpid(), signal.SIGINT)

    exp.agent.continues.register_forward_hook(lambda module, *_: interrupt() if torch.is_grad_enabled() else None)
    with pytest.raises(KeyboardInterrupt):
        exp.train(updates=50)
    assert exp.updates == wb.Experiment.load(tmp_path).updates == 4
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    exp.train(updates=2)
    assert same_weights(exp, trained(updates=6))


def test_a_dropped_experiment_frees_its_memory_without_the_cycle_collector():
    gc.disable()
    try:
        replay = weakref.ref(trained().trainer.replay)
        assert replay() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda env, bad: gym.wrappers.TransformReward(env, lambda r: r * bad()), "step 30.*reward is nan"),
        (lambda env, bad: gym.wrappers.TransformObservation(env, lambda x: x * bad(), None), "step 29.*'observation'"),
    ],
)
def test_nan_from_the_environment_stops_training_and_it_can_go_on(wrap, message):
    factors = iter([1] * 30 + [np.nan] + [1] * 100)
    exp = tiny(lambda: wrap(gym.make("Pendulum-v1"), lambda: next(factors)))
    with pytest.raises(ValueError, match=message):
        exp.train(steps=50)
    exp.train(steps=20)
    assert all(weight.isfinite().all() for weight in exp.agent.parameters())


def test_training_in_a_thread_is_exclusive_and_stops():
    exp, running = tiny(), threading.Event()
    thread = threading.Thread(target=lambda: exp.train(seconds=600, progress=False, callback=running.set))
    thread.start()
    running.wait()
    with pytest.raises(RuntimeError, match="training already"):
        exp.train(steps=1)
    exp.close()
    thread.join(60)
    assert not thread.is_alive()
    with pytest.raises(RuntimeError, match="closed"):
        exp.train(steps=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(trainratio=3), "Did you mean 'train_ratio'"),
        (dict(LR=3), "Did you mean 'lr'"),
        (dict(learning_rate=3), "Did you mean 'lr'"),
        (dict(preset="quik"), "Did you mean 'quick'"),
        (dict(size="2m"), "1m, 12m"),
        (dict(batch_size=2.5), "batch_size must be a valid integer"),
        (dict(lr="1e-3"), "lr must be a number"),
        (dict(lr=float("nan")), "lr must be a finite number"),
        (dict(discount=99), "less than or equal to 1"),
        (dict(train_ratio=0), "greater than 0"),
        (dict(replay_size=3), "Raise replay_size"),
        (dict(key_kinds={"obs": "image"}), "Did you mean 'observation'"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny(**settings)


def test_other_mistakes_name_the_fix():
    env = gym.make("CartPole-v1")
    with pytest.raises(TypeError, match="a name or a function"):
        tiny(env)
    with pytest.raises(ValueError, match="a new one each time"):
        tiny(lambda: env, envs=2)
    with pytest.raises(ValueError, match=r"train\(seconds=60\)"):
        tiny().train()
    with pytest.raises(ValueError, match="no folder"):
        tiny().save()


def test_a_second_interrupt_leaves_no_update_half_applied(tmp_path, monkeypatch):
    exp = trained(folder=tmp_path)
    step = exp.trainer.learner.optimizer.step

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        step(*arguments)
        signal.raise_signal(signal.SIGINT)  # the slow critic has yet to move

    monkeypatch.setattr(exp.trainer.learner.optimizer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        exp.train(updates=50)
    assert same_weights(wb.Experiment.load(tmp_path), trained(updates=6))


def test_a_frozen_part_stays_as_it_is():
    exp = trained()
    exp.agent.rssm.requires_grad_(False)
    before = {name: weight.clone() for name, weight in exp.agent.named_parameters()}
    exp.train(updates=2)
    moved = {name.split(".")[0] for name, weight in exp.agent.named_parameters() if not weight.equal(before[name])}
    assert "rssm" not in moved and {"encoder", "reward", "actor"} <= moved


def test_other_environments_info_does_not_change_scores():
    class Chatty(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"game_over": False, "raw_reward": 0.0}

    assert tiny(lambda: Chatty(gym.make("CartPole-v1"))).evaluate(2).tolist() == tiny().evaluate(2).tolist()


def test_experiments_made_in_threads_have_the_weights_of_their_seeds():
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda seed: tiny(seed=seed, size="quick"), range(4)))
    assert all(same_weights(exp, tiny(seed=seed, size="quick")) for seed, exp in enumerate(made))


def test_a_hint_needs_a_name_that_is_close():
    with pytest.raises(ValueError, match="Did you mean 'dynamics'"):
        tiny(dynamic=None)
    with pytest.raises(ValueError, match="Unknown setting 'planner'. The choices"):
        tiny(planner=None)


def test_shift_tab_explains_every_keyword_and_tab_completes_it():
    shell = InteractiveShell(user_ns={"wb": wb})
    shown = shell.object_inspect_text("wb.Experiment")
    for name in [*PARTS, *FIELDS]:
        assert re.search(rf"^    {name}: \S+ \S+", shown, re.MULTILINE), name
    line = 'wb.Experiment("pong", ba'
    with provisionalcompleter():
        assert {"batch_size=", "batch_length="} <= {c.text for c in shell.Completer.completions(line, len(line))}

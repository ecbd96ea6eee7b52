"""What a run says when it goes wrong in a known way."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import TransformObservation

import workbench as wb
from tests.common import tiny, trained
from workbench.panels import TrainingPanel
from workbench.training import advice


def test_games_that_never_end_are_reported_once_by_train_and_in_the_panel(monkeypatch):
    monkeypatch.setattr(advice, "LONG_GAME", 10)
    monkeypatch.setattr(advice, "EVERY", 2)
    with pytest.warns(UserWarning, match="No game has finished.*max_episode_steps") as caught:
        exp = trained("Pendulum-v1", updates=10)
    assert len(caught) == 1
    with contextlib.closing(TrainingPanel(exp)) as panel:
        assert "No game has finished" in panel._advice.value
    assert not advice.advice(trained("Pendulum-v1", updates=10, env_options={"max_episode_steps": 9}).trainer)


@pytest.mark.parametrize(
    ("env", "blind"), [("MountainCar-v0", True), ("FrozenLake8x8-v1", True), ("CartPole-v1", False)]
)
def test_a_decided_actor_is_reported_only_if_nothing_has_told_good_from_bad(env, blind):
    exp = trained(env, updates=2, log_every=1, prefill=60)
    assert not advice.advice(exp.trainer)
    exp.agent.actor.heads[0].logits.bias.data[0] = 20
    exp.train(updates=5, progress=False)
    assert ("entropy" in advice.advice(exp.trainer)) == blind


@pytest.mark.slow
def test_a_key_of_noise_is_named_and_one_that_is_learnt_is_not(monkeypatch):
    monkeypatch.setattr(wb.Model, "patience", 60)
    random, space = np.random.default_rng(0), Dict(sign=Box(-1, 1, (1,)), noise=Box(-9, 9, (200,)))

    def observe(x):
        return dict(sign=np.sign(x[3:]), noise=random.normal(size=200).astype(np.float32))

    exp = tiny(
        lambda: TransformObservation(gym.make("CartPole-v1"), observe, space), batch_size=16, prefill=300, lr=0.01
    )
    exp.train(updates=90, progress=False)
    assert exp.advice().keys() - {"score"} == {"loss/obs/noise"}


@pytest.mark.parametrize(
    "reward, cause",
    [(lambda random: 0, "No reward has told"), (lambda random: random.normal(), "reward is not predicted")],
)
def test_a_score_like_random_plays_is_reported_with_its_cause(reward, cause, monkeypatch):
    def env():
        game = gym.make("Pendulum-v1", max_episode_steps=5)
        return gym.wrappers.TransformReward(game, lambda _: reward(game.np_random))

    exp = trained(env, updates=20, prefill=200, warmup=0)
    assert "score" not in exp.advice()
    monkeypatch.setattr(wb.Model, "patience", 20)
    assert "is not learning" in exp.advice()["score"] and cause in exp.advice()["score"]
    games = [row for row in exp.trainer.rows if "score" in row and row["update"]]
    for row in games:
        row["length"] *= 100  # so the untrained agent began them
    assert "score" not in exp.advice()
    for row in games:
        row["length"] //= 100
    exp.trainer.rows += [exp.trainer.totals() | {"score": 10.0, "length": 5}] * 20
    assert "score" not in exp.advice()

"""What a run says when it goes wrong in a known way."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward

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


def test_only_a_score_that_is_shown_to_be_like_random_plays_is_reported(monkeypatch):
    exp = trained(lambda: TransformReward(gym.make("Pendulum-v1", max_episode_steps=2), lambda _: 0.1), 60, prefill=40)
    assert not exp.advice()
    monkeypatch.setattr(advice, "PATIENCE", 60)
    assert exp.advice() == {
        "score": "After 60 updates, the last 18 games score 0.2 on average. "
        "That is no better than the 0.2 of 14 games before the first update."
    }


NOISE = np.random.default_rng(0).normal(size=(2, 400))


@pytest.mark.parametrize(
    "random, agent, under_way, reported",
    [
        (NOISE[0], NOISE[1] - 0.1, 0, True),
        (NOISE[0], NOISE[1] - 0.1, 50, False),  # a drone that has stopped crashing
        (NOISE[0, :12], NOISE[1] + 0.3, 0, False),  # a team's small gain, beside a few noisy games
        (NOISE[0], NOISE[1] + 0.4, 0, False),
        ([0] + [1] * 99, [1] * 400, 0, False),  # solved, though random play seldom fails
        (NOISE[0], np.append(NOISE[1, :200] - 9, NOISE[1, 200:] + 1), 0, False),  # solved late
        ([0] * 20, [0] * 400, 0, True),
    ],
)
def test_advice_is_silent_where_the_agent_may_be_doing_well(random, agent, under_way, reported):
    trainer = tiny().trainer
    games = [(0, score) for score in random] + [(advice.PATIENCE, score) for score in agent]
    trainer.rows = [dict(step=10 * n, update=u, score=float(x), length=10) for n, (u, x) in enumerate(games, 1)]
    trainer.updates, trainer.collector.steps = advice.PATIENCE, 10 * len(games) + under_way
    trainer.log({"loss": 1.0, "entropy": 0.0})
    assert list(advice.advice(trainer)) == ["score"] * reported


@pytest.mark.parametrize("preset, said", [("paper", ["rewards"]), ("quick", [])])
def test_rewards_beyond_the_bins_are_reported(preset, said):
    exp = tiny(lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: 1e9), preset=preset)
    exp.train(steps=5, progress=False)
    assert list(exp.advice()) == said

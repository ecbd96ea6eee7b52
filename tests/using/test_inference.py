import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import workbench as wb
from tests.common import nested_pendulum, tiny, trained
from workbench.analysis.measures import relative_error


def layout(nest):
    if isinstance(nest, dict):
        return {key: layout(value) for key, value in nest.items()}
    return tuple(map(layout, nest)) if isinstance(nest, tuple) else (nest.shape, nest.dtype)


@pytest.mark.parametrize("policy", ["agent", "random"])
@pytest.mark.parametrize("env", ["Pendulum-v1", "ALE/Pong-v5", "Taxi", nested_pendulum])
def test_results_are_like_the_episode(env, policy):
    exp = trained(env, 2)
    episode, short = exp.record(12, policy=policy), exp.record(5)
    assert data_equivalence(episode.observations, exp.record(12, policy=policy).observations, exact=True)
    assert layout(exp.reconstruct(episode)) == layout(episode.observations)
    dream = exp.imagine(episode, start=12, steps=5)
    assert layout((dream.observations, dream.actions)) == layout((short.observations, short.actions))
    assert data_equivalence(exp.imagine(episode, start=0, actions=short.actions).actions, short.actions)


def test_a_recording_replays_in_the_environment():
    episode, env = tiny().record(500, seed=7), gym.make("CartPole-v1")
    assert len(episode) < 500
    observations = [env.reset(seed=7)[0], *(env.step(action)[0] for action in episode.actions)]
    np.testing.assert_array_equal(observations, episode.observations)


def test_evaluate_scores_the_policy():
    exp, env, scores = trained(), gym.make("CartPole-v1"), [0, 0, 0]
    policy = exp.policy(seed=4)
    for game in range(3):
        observation, done = env.reset(seed=None if game else 4)[0], False
        policy.reset()
        while not done:
            observation, reward, done, _, _ = env.step(policy(observation))
            scores[game] += reward
    assert exp.evaluate(3, seed=4).tolist() == scores


@pytest.mark.slow
def test_scores_are_unclipped_and_cover_all_lives():
    options = dict(clip_reward=True, terminal_on_life_loss=True)
    exp = tiny("SpaceInvaders", env_options=options, train_ratio=0.01)
    exp.train(steps=1000, progress=False)
    replay = exp.trainer.replay.arrays
    game = exp.metrics.dropna(subset="score").iloc[0]
    assert replay["reward"][0, :1000].max() == 1 and replay["is_terminal"][0, : int(game.length)].any()
    for score in game.score, exp.evaluate(1)[0]:
        assert score >= 30 and score % 5 == 0


def test_imagine_sees_nothing_after_start_and_follows_the_actions():
    exp = trained("Pendulum-v1")
    episode = exp.record(30)

    def dream(changed_from, actions=None):
        observations = episode.observations.copy()
        observations[changed_from:] *= -1
        changed = wb.Episode(observations, episode.actions, episode.rewards)
        return exp.imagine(changed, start=10, steps=8, actions=actions).observations

    np.testing.assert_array_equal(dream(11), dream(31))
    assert not np.array_equal(dream(10), dream(31))
    left, right = dream(31, [[-2.0]] * 8), dream(31, [[2.0]] * 8)
    assert np.array_equal(left[0], right[0]) and not np.array_equal(left[1], right[1])


def test_bad_episodes_and_actions_are_refused():
    exp = tiny()
    episode = exp.record(8)
    with pytest.raises(ValueError, match="needs 9 observations, not 8"):
        wb.Episode(episode.observations[1:], episode.actions, episode.rewards)
    with pytest.raises(ValueError, match="from 0 to 8"):
        exp.imagine(episode)
    with pytest.raises(ValueError, match="needs 5 actions, not 2"):
        exp.imagine(episode, start=1, steps=5, actions=[0, 1])
    with pytest.raises(ValueError):
        exp.imagine(episode, start=1, actions=[0, 2])
    with pytest.raises(ValueError, match="'observation'"):
        exp.reconstruct(tiny("Pendulum-v1").record(8))
    with pytest.raises(ValueError, match="leading axes"):
        exp.policy()(episode.observations)


def test_an_episode_from_lists_of_steps():
    episode = wb.Episode([{"a": (0, [1.0])}, {"a": (1, [2.0])}], [(3, 4)], [1])
    assert data_equivalence(episode.observations, {"a": (np.array([0, 1]), np.array([[1.0], [2.0]]))})
    assert data_equivalence(episode.actions, (np.array([3]), np.array([4])))


def test_relative_error_is_one_for_the_mean_frame():
    frames = np.random.default_rng(0).integers(256, size=(100, 4, 4), dtype=np.uint8)
    assert relative_error(frames, np.broadcast_to(frames[20:].mean(0), frames.shape)) == pytest.approx(1)
    assert relative_error(frames, np.concatenate([0 * frames[:20], frames[20:]])) == 0

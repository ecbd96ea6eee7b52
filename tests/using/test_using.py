"""Using a model: its states, rollouts, the model as an environment, transfer, evaluation and snapshots."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import workbench as wb
from tests.common import nested_pendulum, same_weights, tiny, trained, without_far_bins
from workbench import panels
from workbench.data.episode import stack, take


@pytest.fixture(scope="module")
def pendulum():
    exp = trained("Pendulum-v1")
    without_far_bins(exp.agent)
    return exp


class Reporting(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        info = {"success": terminated, "pole": {"angle": observation[2]}, "both": observation[:2], "word": "text"}
        return observation, reward, terminated, truncated, info


def test_numbers_in_info_reach_episodes_and_metrics():
    exp = trained(lambda: Reporting(gym.make("CartPole-v1")), 40)
    episode = exp.record()
    assert list(episode.infos) == ["success", "pole/angle", "both"] and np.isnan(episode.infos["success"][0])
    np.testing.assert_array_equal(episode.infos["both"][1:], episode.observations[1:, :2])
    games = exp.metrics.dropna(subset="score")
    assert len(games) and (games["info/success"] == 1).all() and (games["info/pole/angle"].abs() > 0.2).all()


def test_encode_gives_what_the_decoder_reads(pendulum):
    episode = pendulum.record(6)
    features = pendulum.encode(episode)
    assert features.shape == (7, 16 + 4 * 4 + 3)
    drawn = pendulum.agent.decoder(torch.from_numpy(features)).detach()
    np.testing.assert_allclose(drawn, pendulum.reconstruct(episode), atol=1e-5)


@pytest.mark.parametrize("env", ["CartPole-v1", nested_pendulum])
def test_a_rollout_is_the_dream_from_an_episode_or_a_policy(env):
    exp = trained(env)
    without_far_bins(exp.agent)
    episode, seen, acts = exp.record(7), exp.agent.observations.space, exp.agent.actions.space
    plan = take(acts, episode.actions, slice(3, 7))
    future = exp.rollout(episode, start=3, actions=stack(acts, [plan]))
    np.testing.assert_allclose(future.rewards[0], exp.imagine(episode, 3, actions=plan).rewards, atol=1e-4)
    policy = exp.policy()
    for step in range(4):
        policy.observe(take(seen, episode.observations, step), take(acts, episode.actions, step - 1) if step else None)
    np.testing.assert_allclose(exp.agent.rssm.features(policy.state)[0], exp.encode(episode)[3], atol=1e-4)
    many = exp.rollout(policy, actions=stack(acts, [plan] * 5))
    assert many.rewards.shape == many.continues.shape == many.values.shape == many.features.shape[:2] == (5, 4)


def test_rewards_and_values_carry_gradients_to_actions(pendulum):
    episode, actions = pendulum.record(3), torch.linspace(-2, 2, 12).view(3, 4, 1).requires_grad_()
    future, plain = (pendulum.rollout(episode, actions=x) for x in (actions, actions.detach()))
    torch.testing.assert_close(future.values, plain.values, atol=1e-4, rtol=1e-4)
    for output in future.rewards, future.values:
        (gradient,) = torch.autograd.grad(output[1, 1], actions, retain_graph=True)
        assert gradient[1, :2].all() and not gradient[1, 2:].any() and not gradient[0].any()


def test_bad_rollouts_and_dreams_say_why(pendulum):
    episode = pendulum.record(3)
    for words, call in {
        "N sequences of H": lambda: pendulum.rollout(episode, actions=np.zeros((4, 1))),
        "outside Box": lambda: pendulum.rollout(episode, actions=np.full((2, 4, 1), 3.0)),
        "Clip your": lambda: pendulum.imagine(episode, 1, actions=np.full((4, 1), 3.0)),
        "seen nothing": lambda: pendulum.rollout(pendulum.policy(), actions=np.zeros((2, 4, 1))),
        "no action": lambda: pendulum.policy().observe(episode.observations[0], episode.actions[0]),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1", nested_pendulum])
@pytest.mark.filterwarnings("ignore:.*WARN")
def test_the_model_is_an_environment(env):
    with trained(env).as_env() as dreamed:
        check_env(dreamed)
        dreamed.reset(seed=0)
        assert all(dreamed.step(dreamed.action_space.sample())[0] in dreamed.observation_space for _ in range(5))
        assert dreamed.render().shape[-1] == 3


@pytest.mark.parametrize("logit, length", [(9, 30), (-9, 1)])
def test_dreamed_episodes_end_at_the_time_limit_or_by_the_continue_head(logit, length):
    exp = trained(lambda: gym.make("CartPole-v1", max_episode_steps=30))
    exp.agent.continues[-1].bias.data[:] = logit
    assert exp.imagine(exp.record(3), 2, 4).terminated == (logit < 0)
    envs = exp.as_env(num_envs=3)
    first, _ = envs.reset(seed=0)
    assert first in envs.observation_space and abs(first).max() <= 0.05 and len(np.unique(first[:, 0])) == 3
    for step in range(1, length + 1):
        _, _, terminated, truncated, _ = envs.step(np.zeros(3, int))
        assert (terminated if logit < 0 else truncated).tolist() == [step == length] * 3
    again, rewards, terminated, truncated, _ = envs.step(np.zeros(3, int))
    assert abs(again).max() <= 0.05 and not (rewards.any() or terminated.any() or truncated.any())


def test_init_takes_what_fits_and_frozen_weights_stay(tmp_path):
    def three_actions():
        return gym.wrappers.TransformAction(gym.make("CartPole-v1"), lambda a: a % 2, gym.spaces.Discrete(3))

    first = trained(folder=tmp_path / "first")
    exp = tiny(three_actions, seed=1, init=tmp_path / "first", folder=tmp_path / "second")
    assert "encoder, rssm (" in repr(exp) and "from first" in repr(exp)
    exp.agent.encoder.requires_grad_(False)
    exp.train(updates=2, progress=False)
    again = tiny(three_actions, seed=1, init=tmp_path / "gone", folder=tmp_path / "second")
    again.train(updates=2, progress=False)
    torch.testing.assert_close(again.agent.encoder.state_dict(), first.agent.encoder.state_dict(), rtol=0, atol=0)
    assert again.updates == 4 and "from first" in repr(again)


def test_a_change_of_task_is_recorded(tmp_path):
    trained("Pendulum-v1", folder=tmp_path)
    wb.Experiment.load(tmp_path, "pendulum").train(updates=1, progress=False)
    wb.Experiment.load(tmp_path, env_options={"g": 2.0}).train(updates=1, progress=False)
    assert (exp := wb.Experiment.load(tmp_path)).make_env().unwrapped.g == 2 and len(exp._run.changes) == 1
    wb.Experiment.load(tmp_path, lambda: wb.make_env("Pendulum-v1", g=5.0)).train(updates=1, progress=False)
    with pytest.raises(ValueError, match="made by a function"):
        wb.Experiment.load(tmp_path)


def test_evaluations_and_snapshots_leave_training_alone(tmp_path):
    exp = trained(updates=7, eval_every=10, eval_episodes=1, keep_every=3, folder=tmp_path / "run")
    assert same_weights(exp, trained(updates=7)) and exp.metrics.dropna(subset="eval/score").step.tolist() == [10, 20]
    exp.save(tmp_path / "copy")
    then = wb.Experiment.load(tmp_path / "copy", update=3)
    torch.testing.assert_close(then.agent.state_dict(), trained(updates=3).agent.state_dict(), rtol=1e-3, atol=1e-5)
    assert then.updates == 3 and then.kept == [3, 6]
    with pytest.raises(RuntimeError, match="only to look at"):
        then.train(updates=1)
    with pytest.raises(ValueError, match=r"Choose from \[3, 6\]"):
        exp.at(4)
    panel = panels.DreamPanel(exp, steps=8)
    now, panel._when.value = panel.view, 3
    assert not panel.error.value and "after 3 updates" in panel._status.value and panel.view is not now
    panel.close()


def test_a_greedy_policy_takes_the_likeliest_action():
    exp = trained()
    exp.agent.actor.heads[0].logits.bias.data[:] = torch.tensor([0.0, 1.0])
    observation, greedy, usual = exp.record(1).observations[0], exp.policy(greedy=True), exp.policy()
    assert {greedy(observation) for _ in range(30)} == {1} and {usual(observation) for _ in range(30)} == {0, 1}
    assert exp.evaluate(3, greedy=True).max() <= 11  # always pushing one way


def going_on_with(chance, env="CartPole-v1"):
    exp = trained(env)
    exp.agent.continues[-1].weight.data.zero_()
    exp.agent.continues[-1].bias.data.fill_(torch.logit(torch.tensor(chance)))
    return exp


def test_dreamed_endings_are_drawn_by_their_chance_from_the_seed():
    envs = going_on_with(0.9).as_env(1000)

    def endings(seed):
        envs.reset(seed=seed)
        return envs.step(np.zeros(1000, int))[2]

    assert endings(0).mean() == pytest.approx(0.1, abs=0.03)
    assert np.array_equal(endings(0), endings(0)) and not np.array_equal(endings(0), endings(1))


def test_returns_count_a_reward_only_as_far_as_the_game_goes_on():
    exp = going_on_with(0.5)
    future = exp.rollout(exp.record(5), actions=[[0, 1], [1, 1]])
    (first, second), going_on = future.rewards.T, 0.5 * exp.settings.discount
    torch.testing.assert_close(future.returns, first + going_on * (second + going_on * future.values[:, -1]))


def test_a_dream_is_reset_like_gymnasiums_own_vector():
    ours, real = going_on_with(0.999999).as_env(3), gym.make_vec("CartPole-v1", 3, vectorization_mode="sync")
    for keywords in dict(seed=4), dict(seed=[7, 2, 9], options={"low": 0.1, "high": 0.2}):
        np.testing.assert_array_equal(ours.reset(**keywords)[0], real.reset(**keywords)[0])
    before = ours.step(np.zeros(3, int))[0]
    after, _ = ours.reset(options={"reset_mask": np.array([False, True, False])})
    assert (after == before).all(1).tolist() == [True, False, True]
    assert trained().as_env().reset(options={"low": 0.1, "high": 0.2})[0].min() >= 0.1


def test_a_dreams_mask_is_real_at_first_and_never_empty():
    exp = trained("taxi")
    exp.agent.legal.out.bias.data[:] = -50
    envs, real = exp.as_env(2), gym.make_vec("Taxi-v4", 2)
    np.testing.assert_equal(envs.reset(seed=3)[1]["action_mask"], real.reset(seed=3)[1]["action_mask"])
    info = envs.step(np.zeros(2, int))[-1]
    assert info["action_mask"].sum(1).min() >= 1 and info["_action_mask"].all()


class OnlyLeft(gym.Wrapper):
    def action_masks(self):
        return [True, False]

    def step(self, action):
        assert action == 0
        return self.env.step(action)


@pytest.mark.parametrize("vector", [False, True])
def test_a_mask_from_a_method_is_obeyed(vector):
    def one():
        return gym.wrappers.RecordEpisodeStatistics(OnlyLeft(gym.make("CartPole-v1")))

    exp = trained((lambda: gym.vector.SyncVectorEnv([one] * 4)) if vector else one, envs=4)
    assert exp.agent.has("predict_legal") and len(exp.evaluate(2)) == 2


@pytest.mark.parametrize("wrapper", [gym.wrappers.vector.NumpyToTorch, gym.wrappers.vector.DictInfoToList])
def test_a_vector_may_speak_in_tensors_or_lists(wrapper):
    def plain():
        return gym.make_vec("CartPole-v1", 2, vectorization_mode="sync")

    exp = trained(lambda: wrapper(plain()), 20, envs=2)
    assert same_weights(exp, trained(plain, 20, envs=2)) and isinstance(exp.record().observations, np.ndarray)

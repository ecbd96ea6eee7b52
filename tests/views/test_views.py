import functools
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence
from PIL import Image
from torch import nn

import workbench as wb
from tests.common import nested_pendulum, same_weights, tiny, trained
from tests.models.test_grid import Catch
from tests.models.test_tiles import SMALL as TILES
from workbench import views
from workbench.data.episode import take
from workbench.views.view import Chart, View

KINDS = ["CartPole-v1", "Pendulum-v1", "ALE/Pong-v5", "Blackjack-v1", nested_pendulum]


@functools.cache
def model(env):
    with trained(env) as exp:
        return exp


def same(one, other):
    return data_equivalence(one, other, exact=True)


def every_view(exp):
    episode = exp.record(12)
    inside = views.latents(exp, episode)
    with views.Play(exp) as play:
        play.step(play.agent_action("dream"))
    return [
        views.watch(exp, 12),
        views.reconstruction(exp, episode),
        views.dream(exp, episode, start=0, steps=14, actions="agent"),
        views.horizon_error(exp, episode, steps=1),
        inside,
        inside.edit(1, 0),
        play.view(),
    ]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("env", ["Blackjack-v1", pytest.param(nested_pendulum, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_every_view_of_a_loaded_run_exports(env, tmp_path):
    model(env).save(tmp_path / "run", replay=False)
    exp = wb.Experiment.load(tmp_path / "run", env, replay=False)
    for view in [*every_view(exp), views.curves(exp, ["score", "loss/obs"])]:
        with Image.open(view.export(tmp_path / "new" / "view.gif")) as gif:
            assert gif.format == "GIF" and gif.n_frames == len(view.steps)
        if view.start is not None or not view.captions:
            with Image.open(view.export(tmp_path / "view.png")) as png:
                assert png.format == "PNG" and np.asarray(png).std() > 0


@pytest.mark.slow
def test_a_gif_holds_the_figure_of_each_step(tmp_path):
    view = views.watch(model("ALE/Pong-v5"), 25)
    figures = [np.asarray(Image.open(view.export(tmp_path / "a.png", step)).convert("RGB"), float) for step in (0, 25)]
    with Image.open(view.export(tmp_path / "a.gif")) as gif:
        gif.seek(25)
        first, last = (np.abs(np.asarray(gif.convert("RGB")) - figure).max(-1) > 40 for figure in figures)
    assert last.sum() < first.sum() / 5


class Moody(nn.Module):
    """An encoder that a look in train mode would disturb."""

    def __init__(self, shapes):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8))

    def forward(self, inputs):
        return self.net(inputs["observation"])


@pytest.mark.parametrize("own", [False, True])
def test_looking_from_another_thread_in_mid_update_changes_nothing(own):
    quiet, watched = (tiny("Pendulum-v1", encoder=Moody if own else None) for _ in range(2))
    looks, threads = [], []

    def look(module, *_):
        if torch.is_grad_enabled() and threading.current_thread() is threading.main_thread():
            threads.append(threading.Thread(target=lambda: looks.append(every_view(watched))))
            threads[-1].start()
            threads[-1].join(0.2 if own else 60)  # beside a user's modules, a look waits for its turn

    watched.agent.encoder.register_forward_hook(look)
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    for exp in quiet, watched:
        exp.train(updates=3, progress=False)
    for thread in threads:
        thread.join(60)
    assert len(looks) == 3 and same_weights(quiet, watched)
    assert torch.equal(states[0], torch.get_rng_state()) and np.array_equal(states[1], np.random.get_state()[1])


@pytest.mark.parametrize("env", KINDS)
def test_watch_shows_the_episode_that_record_plays(env):
    view, episode = views.watch(model(env), 9, seed=3), model(env).record(9, seed=3)
    assert same((view.episode.observations, view.episode.actions), (episode.observations, episode.actions))
    assert view.values.shape == (len(episode) + 1,) and view.rewards.shape == episode.rewards.shape
    assert np.isfinite(view.rewards).all()


def test_watch_gives_the_policy_in_the_environments_units():
    exp = tiny(nested_pendulum)
    sign, torque = exp.agent.actor.heads
    with torch.no_grad():
        sign.logits.bias.copy_(torch.tensor([0.1, 0.2, 0.7]).log())
        torque.mean.bias.fill_(np.arctanh(0.5))
    view = views.watch(exp, 5)
    np.testing.assert_allclose(view.policy["sign"], [[0.1, 0.2, 0.7]] * 6, atol=0.02)
    np.testing.assert_allclose(view.policy["torque"][:, 0], 1.5, atol=0.03)
    assert view.bars[0].labels == ["-1", "0", "1"]


@pytest.mark.parametrize("actions", ["recorded", "agent"])
@pytest.mark.parametrize("env", ["Pendulum-v1", nested_pendulum])
def test_no_later_observation_leaks_into_a_dream(env, actions):
    exp = trained(env, stoch=32)
    with torch.no_grad():
        posterior = exp.agent.rssm.posterior  # so that any observation it sees shows in the sample
        posterior.logits.weight.mul_(100)
        posterior.layer.map.weight[:, : exp.settings.deter] = 0
    episode, space = exp.record(20), exp.agent.observations.space
    space.seed(0)

    def futures(changed_from):
        observations = [take(space, episode.observations, t) if t < changed_from else space.sample() for t in range(21)]
        changed = wb.Episode(observations, episode.actions, episode.rewards + (np.arange(1, 21) >= changed_from))
        view = views.dream(exp, changed, start=10, steps=8, actions=actions)
        return [(future.observations, future.actions, future.rewards) for future in view.futures]

    assert same(tuple(futures(11)), tuple(futures(21)))
    assert not same(tuple(futures(10)), tuple(futures(21)))
    assert not same(*futures(21)[:2])


def run_variance(exp):
    return exp.agent.encoder.scales[0].deviation.square().mean().item()


def test_a_dream_follows_its_actions_and_is_scored_against_the_right_steps():
    exp = model("Pendulum-v1")
    episode = exp.record(30)
    view, real = views.dream(exp, episode, start=7, steps=10), episode.observations
    assert all(same(future.actions, episode.actions[7:17]) for future in view.futures)
    dreamed, variance = np.stack([future.observations for future in view.futures]), run_variance(exp)
    np.testing.assert_allclose(view.error, np.square(dreamed - real[7:18]).mean((0, 2)) / variance, rtol=1e-4)
    np.testing.assert_allclose(view.baseline, np.square(real[7] - real[7:18]).mean(1) / variance, rtol=1e-4)
    assert np.array_equal(view.traces[0].lines["imagined"][view.index(7) :], dreamed[0, :, 0])
    assert np.array_equal(view.traces[0].lines["real"], real[view.steps, 0])

    one = views.dream(exp, episode, start=27, actions=[[2.0]] * 6, futures=1)
    expected = exp.imagine(episode, start=27, actions=[[2.0]] * 6)
    np.testing.assert_allclose(one.futures[0].observations, expected.observations, atol=1e-5)
    np.testing.assert_allclose(one.futures[0].rewards, expected.rewards, atol=1e-5)
    assert np.isnan(one.error).tolist() == [False] * 4 + [True] * 3
    assert one.charts[0].title == "Difference"


def test_the_horizon_error_is_that_of_dreams_from_each_branch_point():
    exp = model("Pendulum-v1")
    episode = exp.record(11)
    overall, real = views.horizon_error(exp, episode, steps=4), episode.observations
    held = [np.square(real[2 : 12 - ahead][:9] - real[2 + ahead :][:9]).mean() for ahead in range(5)]
    np.testing.assert_allclose(overall.baseline, np.array(held) / run_variance(exp), rtol=1e-4)
    only, single = views.horizon_error(exp, episode, 6, branches=1), views.dream(exp, episode, 2, 6, futures=1)
    np.testing.assert_allclose(only.error, single.error, rtol=1e-4)
    np.testing.assert_allclose(views.horizon_error(exp, episode, steps=9).error[:5], overall.error, rtol=1e-5)


def test_an_episode_that_holds_still_is_measured_on_the_scale_of_its_run():
    exp = trained("Pendulum-v1", prefill=600)
    still = wb.Episode(np.float32([1, 0, 0]) + 1e-4 * np.random.default_rng(0).random((31, 3)), [[0.0]] * 30, [0] * 30)
    assert views.dream(exp, still, 10).error.max() < 20 and views.reconstruction(exp, still).relative_error < 20


def test_latents_surprise_unused_and_edits():
    exp = trained("Pendulum-v1", carry=False)
    classes = exp.settings.classes
    with torch.no_grad():
        exp.agent.rssm.posterior.logits.weight.mul_(30)[:classes] = 0  # latent 0 now ignores everything
    episode = exp.record(40)
    view = views.latents(exp, episode)
    np.testing.assert_allclose(view.surprise, (view.posterior * np.log(view.posterior / view.prior)).sum((1, 2)), 1e-4)
    assert 0 in view.unused and len(view.unused) < len(view.information)
    steps = view.surprises(3)
    assert steps[0] == 5 + view.surprise[5:].argmax() and np.diff(sorted(steps)).min() >= 5

    edited = view.edit(9, 1).observations
    np.testing.assert_allclose(edited[view.classes[9, 1]], exp.reconstruct(episode)[9], atol=1e-5)
    assert len(np.unique(edited, axis=0)) == classes


def test_the_prior_has_not_seen_its_step():
    exp = model("Pendulum-v1")
    episode = exp.record(8)
    changed = wb.Episode(np.r_[episode.observations[:-1], -episode.observations[-1:]], episode.actions, episode.rewards)
    one, other = views.latents(exp, episode), views.latents(exp, changed)
    assert np.array_equal(one.prior, other.prior) and not np.array_equal(one.posterior[-1], other.posterior[-1])


@pytest.mark.parametrize("env", KINDS)
def test_play_keeps_what_really_happened(env):
    exp = model(env)
    with views.Play(exp, seed=4) as play:
        assert play.episodes == []
        for _ in range(40):
            play.reset() if play.over else play.step(play.agent_action())
    real, endings = exp.make_env(), []
    for number, episode in enumerate(play.episodes):
        observations = [real.reset(seed=None if number else 4)[0]]
        for step in range(len(episode)):
            observation, reward, terminated, _, _ = real.step(take(real.action_space, episode.actions, step))
            observations.append(observation)
            assert reward == episode.rewards[step]
        assert same(wb.Episode(observations, episode.actions, episode.rewards).observations, episode.observations)
        endings.append(terminated)
    assert [episode.terminated for episode in play.episodes] == endings
    assert any(endings) == (env in ("CartPole-v1", "Blackjack-v1"))


def test_the_played_dream_sees_the_game_only_when_synced():
    exp = model("Pendulum-v1")

    def dreams(gravity, torque=1.0, **options):
        with views.Play(exp, **options) as play:
            play._env.unwrapped.g = gravity
            for _ in range(12):
                play.step([torque])
            adrift = play.dreamed
            play.sync()
            assert play.ahead == 0 and len(play.view().steps) == 13
            return adrift, play.dreamed

    earth, upside_down = dreams(10), dreams(-50)
    assert same(earth[0], upside_down[0]) and not same(earth[1], upside_down[1])
    assert not same(earth[0], dreams(10, torque=-1.0)[0])
    assert same(*dreams(10, sync_every=4))


def test_every_metric_is_explained():
    exp = model("CartPole-v1")
    charts = views.curves(exp).charts
    assert all("Healthy: " in chart.note for chart in charts)
    losses = views.curves(exp, "loss/obs").charts[0].lines["Reconstruction loss"]
    assert losses.tolist() == exp.metrics["loss/obs/observation"].dropna().tolist()


def test_mistakes_name_the_fix(tmp_path):
    exp = model("Pendulum-v1")
    episode, play = exp.record(8), views.Play(exp)
    for message, call in {
        "from 0 to 8": lambda: views.dream(exp, episode),
        "Only 3 recorded actions": lambda: views.dream(exp, episode, 5, 4),
        "Only 0 recorded actions": lambda: views.dream(exp, episode, 8),
        "Did you mean 'agent'": lambda: views.dream(exp, episode, 5, actions="agents"),
        "futures must be greater than or equal to 1": lambda: views.dream(exp, episode, 5, futures=0),
        "only 8 steps": lambda: views.horizon_error(exp, episode),
        "instance of Episode": lambda: views.latents(exp, episode.observations),
        "instance of Experiment": lambda: views.watch("pong"),
        "step must be between 0 and 8": lambda: views.latents(exp, episode).edit(-1, 0),
        r"\.png, \.gif or \.mp4": lambda: play.view().export(tmp_path / "a.avi"),
        "Did you mean 'score'": lambda: views.curves(exp, ["scores"]),
        "is outside Box": lambda: play.step([3.0]),
        "closed": lambda: play.close() or play.step([0.0]),
    }.items():
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call()
    with views.Play(tiny(lambda: gym.make("CartPole-v1", max_episode_steps=1))) as short:
        short.step(0)
        with pytest.raises(RuntimeError, match=r"reset\(\)"):
            short.step(0)
    assert [episode.terminated for episode in short.episodes] == [False]


def test_a_game_begun_before_training_dreams_like_one_begun_after():
    exp = wb.Experiment(Catch, "tiles", **TILES)
    with views.Play(exp) as early:
        exp.train(updates=3, progress=False)
        with views.Play(exp) as late:
            for play in early, late:
                play.step(0)
            assert np.array_equal(early.view().videos["Dream"], late.view().videos["Dream"])


@pytest.mark.parametrize("level", [0, 1, -500])
def test_a_chart_shows_rounding_noise_as_flat_and_small_real_changes_in_full(level):
    def share_of_the_axis(real):
        lines = {"real": real, "predicted": level + wobble}
        low, high = View(title="", charts=[Chart("", np.arange(9), lines)]).figure().axes[0].get_ylim()
        return np.ptp(wobble) / (high - low)

    wobble = 1e-5 * (np.arange(9) % 2)
    assert share_of_the_axis(np.full(9, level)) < 0.01 and share_of_the_axis(level + wobble) > 0.8


def test_a_long_title_stays_inside_the_picture():
    figure = View(title="env = wb.make_env(" + "terminal_on_life_loss=True, " * 9).figure()
    assert all(text.get_window_extent().x1 < figure.bbox.x1 for text in figure.texts)

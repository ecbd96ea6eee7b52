import dataclasses
import json
import re

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch

from tests.common import nested_pendulum, same_weights, tiny, trained
from workbench import views

FIELDS = ("obs/observation", "action", "reward", "is_first", "is_last", "is_terminal")
LIMITED = dict(env_options={"max_episode_steps": 14})


@pytest.fixture(scope="module")
def episodes():
    exp = tiny(**LIMITED)
    return [exp.record(seed=seed, policy="random") for seed in range(12)]


def held(exp):
    """Each episode in replay, as rows of FIELDS."""
    replay, found = exp.trainer.replay, []
    for stream in np.flatnonzero(replay.added):
        positions = np.arange(replay.oldest[stream], replay.added[stream]) % replay.capacity
        rows = np.column_stack([replay.arrays[name][stream, positions] for name in FIELDS])
        found += [part.tolist() for part in np.split(rows, np.flatnonzero(rows[:, -3])) if len(part)]
    return found


def rows(episode):
    steps = np.zeros((len(episode) + 1, 10))
    steps[:, :4], steps[1:, 4:6], steps[1:, 6] = episode.observations, np.eye(2)[episode.actions], episode.rewards
    steps[0, 7], steps[-1, 8], steps[-1, 9] = True, True, episode.terminated
    return steps.tolist()


class Untouchable(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (4,)), gym.spaces.Discrete(2)

    def reset(self, **_):
        raise AssertionError("reset")


def test_record_says_how_an_episode_ended(episodes):
    fallen = [bool(abs(episode.observations[-1, 2]) > np.radians(12)) for episode in episodes]
    assert [episode.terminated for episode in episodes] == fallen and set(fallen) == {True, False}
    assert tiny().record(steps=2).terminated is False
    with pytest.raises(TypeError, match="one True or False"):
        dataclasses.replace(episodes[0], terminated=[False, True])


def test_training_on_episodes_alone(episodes):
    exp = tiny(Untouchable, envs=3, prefill=10_000, batch_size=8, log_every=1)
    with pytest.raises(ValueError, match="add_episodes"):
        exp.train(updates=1, collect=False)
    assert exp.add_episodes(iter(episodes)) == sum(map(len, episodes))
    assert sorted(held(exp)) == sorted(map(rows, episodes))
    with pytest.raises(ValueError, match="updates= or seconds="):
        exp.train(steps=5, collect=False)
    exp.train(updates=40, collect=False, progress=False)
    assert (exp.steps, exp.updates, exp.trainer.pending_replay_steps) == (0, 40, 0)
    mean = np.concatenate([episode.observations for episode in episodes]).mean(0)
    torch.testing.assert_close(exp.agent.encoder.scales[0].mean, torch.from_numpy(mean))
    assert exp.metrics["loss/rew"].iloc[-1] < exp.metrics["loss/rew"].iloc[0] / 2


def test_short_episodes_stay_together_so_that_all_are_trained_on():
    exp = tiny(envs=4, batch_length=8)
    for seed in range(5):
        exp.add_episodes(exp.record(steps=2, seed=seed))
    assert exp.trainer.replay.added.tolist() == [15, 0, 0, 0]


def test_a_game_under_way_is_cut_in_two_and_goes_on(episodes):
    exp, plain = (tiny(envs=2, prefill=40, **LIMITED) for _ in range(2))
    for each in exp, plain:
        each.train(steps=5, progress=False)  # one environment has yet to take the action chosen for it
    before = held(exp)
    exp.add_episodes(episodes)
    assert not exp.trainer.update_due
    exp.train(steps=2, progress=False)
    assert exp.updates == 1  # the episodes count towards prefill, and bring no burst of updates
    live = [part for part in held(exp) if part not in map(rows, episodes)]
    assert len(live) == 4 and len(held(exp)) == len(episodes) + 4
    for old, cut, rest in zip(before, live[::2], live[1::2], strict=True):
        assert cut == [*old[:-1], [*old[-1][:8], 1, 0]]
        assert len(rest) == 2 and rest[0] == [*old[-1][:4], 0, 0, 0, 1, 0, 0]
    plain.train(steps=1, progress=False)
    assert live[3][1] == held(plain)[1][-1]


@pytest.mark.filterwarnings("error")
def test_resuming_is_exact_and_doubles_nothing(episodes, tmp_path):
    stages = [
        lambda exp: exp.add_episodes(episodes[:6]) and exp.train(updates=3, collect=False, progress=False),
        lambda exp: exp.train(steps=7, progress=False),
        lambda exp: exp.add_episodes(episodes[6:]) and exp.save(),
        lambda exp: exp.train(updates=3, collect=False, progress=False),
        lambda exp: exp.train(steps=9, progress=False),
    ]
    whole = tiny(envs=2, folder=tmp_path / "whole")
    for stage in stages:
        stage(whole)
        stage(resumed := tiny(envs=2, folder=tmp_path / "resumed"))
    assert same_weights(resumed, whole) and held(resumed) == held(whole)
    with pytest.warns(UserWarning, match="12 episodes are in replay already"):
        assert resumed.add_episodes(episodes) == 0
    assert held(resumed) == held(whole)


def test_a_small_replay(episodes):
    exp = tiny(envs=2, replay_size=64)
    with pytest.raises(ValueError, match="12 episodes .* do not fit") as refusal:
        exp.add_episodes(episodes)
    assert held(exp) == []
    larger = tiny(envs=2, replay_size=int(re.search(r"replay_size=(\w+)", str(refusal.value))[1]))
    larger.add_episodes(episodes)
    assert len(held(larger)) == 12
    exp.add_episodes(episodes[:4])
    exp.train(steps=100, progress=False)
    with pytest.warns(UserWarning, match="replace .* oldest steps"):
        exp.add_episodes(episodes[:2])  # play has pushed them out, so they can be added again
    assert all(rows(episode) in held(exp) for episode in episodes[:2])


def changed(values, **keys):
    return {key: value for key, value in (values | keys).items() if value is not None}


@pytest.fixture(scope="module")
def nested():
    exp = trained(nested_pendulum, 1)
    return exp, exp.record(steps=3)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("observations", dict(side=None), "Observation key 'side' is missing"),
        ("observations", dict(colour=np.zeros(4)), "Observation key 'colour' is not in the space"),
        ("observations", dict(side=np.zeros(4, int)), "Observation key 'side'"),
        ("observations", dict(side=np.array(list("abcd"))), "Observation key 'side'"),
        ("observations", dict(arm=(np.zeros((4, 3)), np.zeros(4))), "Observation key 'arm/0'"),
        ("observations", dict(arm=(np.zeros((4, 2)), np.full(4, np.nan))), "Observation key 'arm/1'.*NaN"),
        ("observations", dict(picture=np.zeros((4, 18, 20, 2))), "Observation key 'picture'"),
        ("observations", dict(picture=np.full((4, 2, 18, 20), "a")), "Observation key 'picture'"),
        ("observations", dict(picture=np.full((4, 2, 18, 20), 200)), "Observation key 'picture'.*outside"),
        ("observations", np.zeros((4, 3)), "Observation key 'arm/0' is missing"),
        ("actions", dict(torque=np.array([[1], [2.5], [1]])), "Action key 'torque'.*step 1 is outside"),
        ("actions", dict(torque=np.full((3, 1), np.nan)), "Action key 'torque'"),
        ("actions", dict(sign=np.full(3, 2)), "Action key 'sign'"),
        ("actions", dict(sign=np.zeros((3, 1), int)), "Action key 'sign'"),
        ("rewards", [0, 0, np.inf], "The reward of step 2 is inf"),
        ("terminated", None, "Say how it ended"),
    ],
)
def test_data_that_does_not_match_is_refused_whole(nested, field, value, message):
    exp, good = nested
    bad = dataclasses.replace(good, **{field: changed(getattr(good, field), **value) if type(value) is dict else value})
    clock = exp.trainer.replay.clock
    with pytest.raises(ValueError, match=f"Episode 1: {message}.*Nothing was added"):
        exp.add_episodes([good, bad])
    assert exp.trainer.replay.clock == clock and not exp.trainer.replay.recorded


def test_a_trained_model_gives_added_steps_their_states():
    exp = trained(nested_pendulum, 1)
    replay, episode = exp.trainer.replay, exp.record(steps=5)
    added = slice(replay.added[0], replay.added[0] + 6)
    exp.add_episodes(episode)
    assert replay.arrays["state/deter"][0, added][1:].any(-1).all()
    np.testing.assert_array_equal(replay.arrays["obs/arm/0"][0, added], episode.observations["arm"][0])
    with pytest.raises(TypeError, match="Episode 1 is a dict"):
        exp.add_episodes([episode, {}])


def test_games_played_by_hand():
    exp = tiny()
    with views.Play(exp) as play:
        while not play.over:
            play.step(1)
        play.reset()
        play.step(0)
    games = play.episodes
    exp.add_episodes(games)
    assert held(exp) == list(map(rows, games)) and [part[-1][-1] for part in held(exp)] == [1, 0]


@pytest.fixture
def dataset(episodes, tmp_path, monkeypatch):
    """The folder of `episodes` as Minari's own collector writes them."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=14))
    for seed, episode in enumerate(episodes):
        env.reset(seed=seed)
        for action in episode.actions:
            env.step(action)
    env.create_dataset("poles/random-v0")
    env.close()
    return tmp_path / "poles" / "random-v0"


@pytest.mark.filterwarnings("ignore:.*is set to None")
def test_a_minari_dataset(dataset, episodes, tmp_path):
    for source in "poles/random-v0", dataset, str(dataset / "data"), minari.load_dataset("poles/random-v0"):
        (exp := tiny()).add_episodes(source)
        assert held(exp) == list(map(rows, episodes))
    with pytest.raises(FileNotFoundError, match="no Minari dataset.*minari download"):
        exp.add_episodes("poles/expert-v0")
    with pytest.raises(ValueError, match=r"Episode 0: Action key 'action' is Discrete\(2\).*Discrete\(3\)"):
        tiny("Acrobot-v1").add_episodes(dataset)
    with pytest.raises(ValueError, match="Episode 0: Observation key 'observation'"):
        tiny(type("Wide", (Untouchable,), {"observation_space": gym.spaces.Box(-1, 1, (5,))})).add_episodes(dataset)


@pytest.mark.filterwarnings("ignore:.*is set to None")
@pytest.mark.parametrize("jpeg", [True, False])
def test_minaris_jpeg_is_named_once(jpeg, tmp_path, monkeypatch, recwarn):
    def grid():
        ids = np.random.default_rng(0).integers(9, size=(32, 32, 3), dtype=np.uint8)
        env = gym.make("CartPole-v1", max_episode_steps=3)
        return gym.wrappers.TransformObservation(env, lambda _: ids, gym.spaces.Box(0, 255, ids.shape, np.uint8))

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(grid(), jpeg_encoding=jpeg)
    for action in range(2):
        env.reset()
        [env.step(action) for _ in range(3)]
    data = env.create_dataset("grid/random-v0")
    env.close()
    assert tiny(grid).add_episodes(data) == 6
    assert (data[0].observations[0] != grid().reset()[0]).any() == jpeg
    assert sum("as JPEG" in str(one.message) for one in recwarn) == jpeg


@pytest.mark.filterwarnings("ignore:.*is set to None")
def test_the_environment_that_a_dataset_names_is_never_run(dataset, tmp_path, monkeypatch):
    (tmp_path / "named.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    path = dataset / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | {"entry_point": "named:Env"})
    path.write_text(json.dumps(metadata))
    assert tiny().add_episodes(dataset)
    path.write_text(json.dumps(changed(metadata, action_space=None)))
    with pytest.raises(ValueError, match="does not record its spaces"):
        tiny().add_episodes(dataset)


def test_curves_of_learning_from_recordings_alone_go_by_update():
    exp = tiny(log_every=1)
    exp.add_episodes(exp.record(seed=0))
    exp.train(updates=3, collect=False, progress=False)
    assert views.curves(exp, "loss").charts[0].x.tolist() == [1, 2, 3]

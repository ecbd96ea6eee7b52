import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_adversary_v3, simple_spread_v4
from pettingzoo import ParallelEnv

import workbench as wb
from tests.common import same_weights, tiny, trained
from workbench import views

FIELDS = ("obs/ego", "obs/tasks", "obs/others", "action", "reward", "is_first", "is_last", "is_terminal")


class Relay(ParallelEnv):
    """`early` terminates and later returns, `steady` is cut off at step 9, and `late` arrives in some games.

    `log` notes each agent's steps as replay should hold them.
    """

    possible_agents = ["early", "steady", "late"]
    space = spaces.Dict(ego=spaces.Box(-9, 9, (2,)), tasks=spaces.Box(-9, 9, (2, 2)), others=spaces.Box(-9, 9, (2, 1)))

    def __init__(self):
        self.log, self.returns = {name: [] for name in self.possible_agents}, []

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.time, self.total, self.agents = 0, 0, ["early", "steady"]
        self.falls, self.arrives = self.random.integers(1, 4), self.random.choice([2, 4, 99])
        self.returns.append({})
        return {name: self.observe(name, [0, 0, 0, True, False, False]) for name in self.agents}, {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        actions = dict(sorted(actions.items()))
        self.time, self.total = self.time + 1, self.total + sum(actions.values())
        rewards = {name: float(action * len(name)) for name, action in actions.items()}
        ends = {name: name == "early" and self.time == self.falls for name in actions}
        cuts = {name: self.time == 9 or (name == "late" and self.time == 7) for name in actions}
        seen = {}
        for name, action in actions.items():
            flags = False, ends[name] or cuts[name], ends[name]
            seen[name] = self.observe(name, [*np.eye(2)[action - 1], rewards[name], *flags])
            self.returns[-1][name] = self.returns[-1].get(name, 0) + rewards[name]
        self.agents = [name for name in actions if not (ends[name] or cuts[name])]
        for name in ["late"] * int(self.time == self.arrives) + ["early"] * (self.time == 6):
            self.agents.append(name)
            seen[name], rewards[name] = self.observe(name, [0, 0, 0, True, False, False]), 0.0
            ends[name] = cuts[name] = False
        return seen, rewards, ends, cuts, {}

    def observe(self, name, rest):
        flat = np.array([self.time, self.total / 9, *self.random.uniform(-1, 1, 6)], np.float32)
        self.log[name].append([*flat, *rest])
        return {"ego": flat[:2], "tasks": flat[2:6].reshape(2, 2), "others": flat[6:].reshape(2, 1)}


def held(replay, stream):
    return np.column_stack([replay.arrays[name][stream, : replay.added[stream]] for name in FIELDS])


def test_each_agent_has_a_stream_of_what_it_was_given():
    exp, shapes = tiny(Relay, envs=2, train_ratio=0.25), set()
    collector, replay = exp.trainer.collector, exp.trainer.replay
    act = collector.act
    collector.act = lambda *arguments: shapes.add(arguments[1].shape) or act(*arguments)
    exp.train(steps=144, progress=False)
    envs = [game.env for game in exp._source.training]
    for stream, log in enumerate(log for env in envs for log in env.log.values()):
        np.testing.assert_array_equal(held(replay, stream), np.array(log))
    assert shapes == {(6, 2)} and exp.steps == 144 and exp.updates and len(set(replay.added)) > 2
    games = exp.metrics.dropna(subset="score")
    expected = [np.mean(list(env.returns[game].values())) for game in range(8) for env in envs]
    assert games.score.tolist() == pytest.approx(expected) and set(games.length) == {9}


def test_train_ratio_counts_every_agent_and_absent_ones_are_left_alone():
    exp = tiny(Relay, prefill=0, train_ratio=1, batch_size=500)
    exp.train(steps=9, progress=False)
    trainer, replay = exp.trainer, exp.trainer.replay
    owed, added = trainer.pending_replay_steps, replay.added.sum() - replay.arrays["is_first"][:, :99].sum()
    exp.train(steps=45, progress=False)
    assert (
        trainer.pending_replay_steps - owed == replay.added.sum() - replay.arrays["is_first"][:, :99].sum() - added > 45
    )
    for stream, count in enumerate(replay.added):  # a state is stored wherever an action was chosen, and only there
        stored = replay.arrays["state/stoch"][stream, :count].any(-1)
        np.testing.assert_array_equal(stored, ~replay.arrays["is_last"][stream, :count])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("env", "stops"), [(Relay, [1, 4, 8, 5, 7]), (simple_spread_v4.parallel_env, [53, 4])])
@pytest.mark.slow
def test_a_team_resumes_bit_for_bit(env, stops, tmp_path):
    for steps in stops:
        resumed = tiny(env, folder=tmp_path, envs=2, train_ratio=0.5)
        resumed.train(steps=steps, progress=False)
    whole = tiny(env, envs=2, train_ratio=0.5)
    whole.train(steps=sum(stops), progress=False)
    assert whole.updates and same_weights(wb.Experiment.load(tmp_path, env, device="cpu"), whole)
    assert resumed.metrics.score.dropna().tolist() == whole.metrics.score.dropna().tolist() != []


def test_another_team_is_another_run(tmp_path):
    trained(Relay, 1, folder=tmp_path)
    with pytest.raises(ValueError, match="agents .*saved 'early, steady, late', now 'early, steady'"):
        wb.Experiment.load(tmp_path, type("Pair", (Relay,), {"possible_agents": ["early", "steady"]}))


def test_looking_at_a_team():
    exp, env = trained(Relay), Relay()
    policy, (observations, _) = exp.policy(seed=3), env.reset(seed=3)
    while env.agents:
        observations = env.step(policy({name: observations[name] for name in env.agents}))[0]
    assert exp.evaluate(2, seed=3)[0] == np.mean(list(env.returns[0].values()))
    for name, log in env.log.items():  # every seat shows that same game
        episode, log = exp.record(seed=3, agent=name), np.array(log)
        log = log[: log[:, -2].argmax() + 1]
        np.testing.assert_array_equal(wb.flatten_obs_dict(episode.observations), log[:, :8])
        assert episode.rewards.tolist() == log[1:, -4].tolist() and episode.terminated is (name == "early")
    episode = exp.record(seed=3, policy="random", agent="steady")
    shapes = {key: (10, *box.shape) for key, box in Relay.space.items()}
    assert {key: value.shape for key, value in exp.reconstruct(episode).items()} == shapes
    assert exp.imagine(episode, start=2, steps=4).observations["tasks"].shape == (5, 2, 2)
    with pytest.warns(UserWarning, match="cut off"):
        exp.evaluate(1, max_steps=2)
    with pytest.raises(ValueError, match="no agent 'erly'.*'early'"):
        exp.record(agent="erly")
    with pytest.raises(ValueError, match="'late' took no part"):
        [exp.record(seed=seed, agent="late") for seed in range(20)]
    exp.train(updates=3, progress=False)
    assert same_weights(exp, trained(Relay, 8))


def test_views_take_the_first_seat():
    exp = tiny(simple_spread_v4.parallel_env)
    episode = exp.record(seed=2)
    np.testing.assert_array_equal(views.watch(exp, seed=2).episode.observations, episode.observations)
    assert views.reconstruction(exp, episode).observations.shape == (26, 18)
    with views.Play(exp, seed=2) as play:
        for action in episode.actions:
            play.step(action)
    assert play.over and play.episodes[0].rewards.tolist() == episode.rewards.tolist()


class Extra(Relay):
    space = spaces.Dict(
        ego=spaces.Box(-9, 9, (2,)),
        tasks=spaces.Box(0, 255, (2, 2), np.uint8),  # a picture, anywhere else
        others=spaces.Box(-9, 9, (0, 1)),
        gat=spaces.Box(-9, 9, (2,)),
        reconfiguration=spaces.Box(0, 1, (1,)),
    )

    def observe(self, name, rest):
        ego = super().observe(name, rest)["ego"]
        tasks = np.full((2, 2), 7, np.uint8)
        return {"ego": ego, "tasks": tasks, "others": np.zeros((0, 1)), "gat": -ego, "reconfiguration": np.ones(1)}


def test_the_model_reads_what_flatten_obs_dict_joins():
    with pytest.warns(UserWarning, match=r"leaves out the keys \['reconfiguration'\]"):
        exp = trained(Extra)
    assert exp.agent.observations.shapes == {"ego": (2,), "gat": (2,), "tasks": (4,)}
    row = np.concatenate([exp.trainer.replay.arrays[f"obs/{key}"][1, 1] for key in ("ego", "tasks", "gat")])
    assert row.tolist() == [1, row[1], 7, 7, 7, 7, -1, -row[1]] and len(row) == wb.flat_obs_dim(Extra.space)
    model = exp.reconstruct(exp.record())
    assert model.keys() == Extra.space.keys() and model["tasks"].dtype == np.uint8
    assert trained(Extra, key_kinds={"reconfiguration": "vector"}).trainer.replay.arrays["obs/reconfiguration"][0, 0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda seen: seen["steady"]["tasks"].fill(np.nan), "step 2: Agent 'steady': Observation key 'tasks'.*NaN"),
        (lambda seen: seen["steady"].update(ego=np.zeros(3)), "Agent 'steady': Observation key 'ego'"),
        (lambda seen: seen.pop("steady"), "gave 'steady' no observation"),
    ],
)
def test_a_fault_names_the_agent_and_training_can_go_on(damage, message):
    class Faulty(Relay):
        def step(self, actions):
            result = super().step(actions)
            if self.time == 3 and len(self.returns) == 1:
                damage(result[0])
            return result

    exp = tiny(Faulty)
    with pytest.raises(ValueError, match=message):
        exp.train(steps=9, progress=False)
    exp.train(updates=1, progress=False)
    assert held(exp.trainer.replay, 1)[2:4, -3:].tolist() == [[0, 1, 0], [1, 0, 0]]


def test_what_is_refused_names_the_fix():
    with pytest.raises(TypeError, match="AEC.*parallel_env"):
        tiny(simple_spread_v4.env)
    with pytest.raises(ValueError, match="same observation space.*'adversary_0'.*'agent_0'.*Pad"):
        tiny(simple_adversary_v3.parallel_env)
    with pytest.raises(TypeError, match="function that makes"):
        tiny(env := Relay())
    with pytest.raises(ValueError, match="same environment twice"):
        tiny(lambda: env, envs=2)


@pytest.mark.slow
def test_importing_needs_neither_extra():
    code = "import sys, workbench; assert not {'pettingzoo', 'minari'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

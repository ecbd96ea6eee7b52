"""Environments in workers, in a user's vector environment, and beside the device's update."""

import os
import signal
import subprocess
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from mpe2 import simple_spread_v4

import workbench as wb
from tests.common import same_weights, tiny, trained
from workbench.training import trainer


def normalised():
    return NormalizeReward(NormalizeObservation(gym.make("CartPole-v1", max_episode_steps=7)))


def team():
    return simple_spread_v4.parallel_env(max_cycles=5)


def workers():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.status() != "zombie" and "spawn_main" in "".join(child.cmdline())]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env", [normalised, team])
@pytest.mark.slow
def test_workers_change_nothing_even_when_a_run_moves_to_them_and_back(env, tmp_path):
    for count in 0, 2, 0:
        with tiny(env, folder=tmp_path, envs=3, env_workers=count) as moved:
            moved.train(steps=29, progress=False)
            assert len(workers()) == count
            scores = moved.evaluate(1)
        assert not workers()
    serial = tiny(env, envs=3)
    serial.train(steps=87, progress=False)
    assert serial.updates > 20 and same_weights(moved, serial) and scores == serial.evaluate(1)
    assert moved.metrics.score.dropna().tolist() == serial.metrics.score.dropna().tolist()


@pytest.mark.slow
def test_a_worker_that_fails_dies_or_hangs_is_reported_and_training_can_go_on(tmp_path):
    class Odd(Exception):
        def __init__(self, cannot_be, unpickled):
            super().__init__("an odd error")

    class Faulty(gym.Wrapper):
        def step(self, action):
            fault = (tmp_path / "fault").read_text()
            if fault == "raise":
                raise KeyError("the pole snapped")
            if fault == "odd":
                raise Odd(1, 2)
            if fault == "die":
                os._exit(7)
            if fault == "hang":
                (tmp_path / "helper").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
                time.sleep(600)
            *result, info = super().step(action)
            return *result, info | ({"lock": threading.Lock()})  # which stays in the worker

    faults = [
        ("raise", KeyError, r"(?s)the pole snapped.*In a worker.*in step"),
        ("odd", RuntimeError, "(?s)In a worker.*an odd error"),
        ("die", RuntimeError, "environment 0 died, with exit code 7"),
        ("hang", TimeoutError, "environment 0 gave no answer for 1 s.*env_timeout"),
    ]
    with tiny(lambda: Faulty(gym.make("CartPole-v1")), folder=tmp_path / "run", env_workers=1, env_timeout=1) as exp:
        for number, (fault, kind, message) in enumerate(faults, 1):
            (tmp_path / "fault").write_text("")
            with pytest.raises(kind, match=message):
                fail = lambda n=number, fault=fault: exp.steps == 9 * n and (tmp_path / "fault").write_text(fault)  # noqa: E731
                exp.train(steps=100, progress=False, callback=fail)
            assert wb.Experiment.load(tmp_path / "run", lambda: gym.make("CartPole-v1")).steps == 9 * number
            assert len(workers()) == (fault in ("raise", "odd"))
    helper = int((tmp_path / "helper").read_text())
    assert not psutil.pid_exists(helper) or psutil.Process(helper).status() == "zombie"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fault", ["an error", "Ctrl-C"])
def test_what_gymnasiums_own_workers_lack(fault):
    """The tests around this one ask the opposite of data/workers.py. If this fails, see what of that can go."""
    made_here = []
    vector = AsyncVectorEnv([lambda: made_here.append(1) or gym.make("CartPole-v1")] * 2, context="fork")
    try:
        vector.reset()
        assert len(vector.processes) == vector.num_envs and made_here  # no shared process, and one more environment
        if fault == "Ctrl-C":
            psutil.Process(vector.processes[0].pid).send_signal(signal.SIGINT)
        else:
            with pytest.raises(AssertionError):
                vector.step(np.array([9, 0]))
        vector.processes[0].join(60)
        assert not vector.processes[0].is_alive()
    finally:
        vector.close(terminate=True)


SCRIPT = """
import os, signal
import gymnasium as gym, workbench as wb

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return int(action), 1.0, True, False, {"process": os.getpid()}

print("started")
gym.register("Mine-v0", Mine)
exp = wb.Experiment("Mine-v0", envs=1, env_workers=1)
try:
    exp.train(steps=50, progress=False, callback=lambda: exp.steps == 3 and os.killpg(0, signal.SIGINT))
except KeyboardInterrupt:
    exp.train(steps=3, progress=False)
print(exp.steps, *{int(x) for x in exp.metrics["info/process"]} - {os.getpid()}, flush=True)
os._exit(0)
"""


@pytest.mark.slow
def test_a_script_s_own_class_runs_in_a_worker_that_survives_ctrl_c_and_ends_with_the_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, start_new_session=True, timeout=200
    )  # which also waits for the worker, as that holds the same pipes
    started, steps, _one_worker = done.stdout.split()
    assert (started, steps) == ("started", "6"), done.stderr


def test_what_cannot_go_to_workers_is_refused():
    with pytest.raises(ValueError, match="Pass envs=4"):
        tiny(env_workers=4)
    with pytest.raises(TypeError, match="inside the function"):
        tiny(lambda lock=threading.Lock(): gym.make("CartPole-v1"), env_workers=1)  # noqa: B008
    with pytest.raises(ValueError, match="Leave out env_workers"):
        tiny(lambda: gym.make_vec("CartPole-v1"), env_workers=1)
    with pytest.raises(ValueError, match="num_envs=2.*envs=3"):
        tiny(lambda: gym.make_vec("CartPole-v1", 2), envs=3)


class Counting(gym.Env):
    """Shows its step, pays for the action, and ends after `length` steps, by termination if that is odd."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, seed=None, options=None):
        self.now = 0
        return np.float32([0]), {}

    def step(self, action):
        self.now += 1
        over, odd = self.now == self.length, self.length % 2 == 1
        return np.float32([self.now]), 1.0 + action, over and odd, over and not odd, {"now": self.now}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment_gives_whole_episodes_in_any_autoreset_mode(mode, tmp_path):
    def make():
        return SyncVectorEnv([lambda n=n: Counting(n) for n in (3, 4, 1)], autoreset_mode=mode, copy=False)

    exp = tiny(make, envs=3, folder=tmp_path)
    exp.train(steps=61, progress=False)
    replay = exp.trainer.replay
    for lane, length in enumerate([3, 4, 1]):
        steps = {name: array[lane, : replay.added[lane]] for name, array in replay.arrays.items()}
        now = np.arange(replay.added[lane]) % (length + 1)
        assert len(now) > 15 and (steps["obs/observation"][:, 0] == now).all()
        assert (steps["is_first"] == (now == 0)).all() and (steps["is_last"] == (now == length)).all()
        assert (steps["is_terminal"] == steps["is_last"] * (length % 2)).all()
        assert (steps["reward"] == (now > 0) * (1 + steps["action"][:, 1])).all()
    assert (replay.arrays["reward"] > 0).sum() == exp.steps == 61 and exp.updates
    games = exp.metrics.dropna(subset="score")
    assert (games.length == games["info/now"]).all() and set(games.length) == {1, 3, 4}
    assert exp.record(9).observations[:, 0].tolist() == [0, 1, 2, 3] and len(exp.evaluate(3)) == 3
    with pytest.warns(UserWarning, match="is a vector environment"):
        wb.Experiment.load(tmp_path, make).train(steps=20, progress=False)


@pytest.mark.parametrize("name", ["CartPole-v1", "ALE/Breakout-v5"])
def test_a_native_vector_environment_sets_the_number_of_environments(name):
    with wb.Experiment(lambda: gym.make_vec(name, 3), size="nano", prefill=120, device="cpu") as exp:
        exp.train(updates=1, progress=False)
        assert exp.settings.envs == 3 and exp.evaluate(1).shape == (1,)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env", [normalised, team])
def test_steps_taken_beside_an_update_are_entered_later_and_survive_a_save(env, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "is_async_device", lambda device: True)
    exp = trained(env, envs=2, folder=tmp_path)
    collector = exp.trainer.collector
    assert collector.chosen and collector._results is not None
    resumed = wb.Experiment.load(tmp_path, env)
    exp.trainer.drawn = None
    for each in exp, resumed:
        for _ in range(20):
            each.trainer.collector.step()
    np.testing.assert_equal(
        resumed.trainer.replay.arrays["reward"][:, :60], exp.trainer.replay.arrays["reward"][:, :60]
    )
    assert [record.checksum for record in resumed.trainer.collector.records] == [r.checksum for r in collector.records]

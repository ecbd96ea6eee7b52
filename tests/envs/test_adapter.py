import functools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from workbench.envs import GymEnvironmentAdapter, make_env


class Watched(gym.Wrapper):
    """Counts its closings, and fails if it is used once closed or by two threads at once."""

    def __init__(self, env):
        super().__init__(env)
        self.closings = 0
        self.busy = threading.Lock()

    def alone(self, method, *args, **kwargs):
        assert self.busy.acquire(blocking=False) and not self.closings
        time.sleep(0.0002)  # Lets other threads in.
        try:
            return method(*args, **kwargs)
        finally:
            self.busy.release()

    def step(self, action):
        return self.alone(self.env.step, action)

    def reset(self, **kwargs):
        return self.alone(self.env.reset, **kwargs)

    def close(self):
        self.alone(self.env.close)
        self.closings += 1


@pytest.fixture
def made():
    return []


@pytest.fixture
def adapter(made):
    def make(name):
        made.append(Watched(make_env(name)))
        return made[-1]

    with GymEnvironmentAdapter(make=make) as adapter:
        yield adapter


def test_it_is_ready_on_construction_and_plays_like_the_environment():
    adapter, env = GymEnvironmentAdapter(agent_name="cart"), gym.make("CartPole-v1")
    assert adapter.step({"cart": 0})[1] == {"cart": 1.0}
    assert adapter.observation_space == {"cart": env.observation_space}
    assert adapter.action_space == {"cart": env.action_space}
    np.testing.assert_equal(adapter.reset(seed=np.int64(4)), ({"cart": env.reset(seed=4)[0]}, {}))
    terminated = False
    while not terminated:
        observation, reward, terminated, _, _ = env.step(1)
        info = {"terminated": terminated, "truncated": False}
        expected = ({"cart": observation}, {"cart": reward}, {"cart": terminated}, {"cart": 1}, info)
        np.testing.assert_equal(adapter.step({"cart": 1}), expected)


def test_done_covers_a_time_limit():
    adapter = GymEnvironmentAdapter(agent_name="", make=functools.partial(make_env, max_episode_steps=1))
    _, _, done, _, info = adapter.step({"agent0": 0})
    assert (done, info) == ({"agent0": True}, {"terminated": False, "truncated": True})


@pytest.mark.parametrize("actions", [{"agent1": 0}, {"agent0": 0, "agent1": 0}, {}, 0, {"agent0": -1}, {"agent0": 2}])
def test_bad_actions_are_refused(adapter, actions):
    with pytest.raises(ValueError, match="agent0|action must be"):
        adapter.step(actions)


@pytest.mark.parametrize("by_message", [False, True])
def test_a_swap_waits_for_the_next_reset(adapter, made, by_message):
    for name in ("Acrobot-v1", "mountaincar"):
        adapter.side_channel.send("env", name) if by_message else setattr(adapter, "env_name", name)
    assert adapter.env_name == "MountainCar-v0"
    assert adapter.step({"agent0": 0})[0]["agent0"].shape == adapter.observation_space["agent0"].shape == (4,)
    assert [env.closings for env in made] == [0, 1, 0]
    assert adapter.reset()[0]["agent0"].shape == adapter.observation_space["agent0"].shape == (2,)
    assert [env.closings for env in made] == [1, 1, 0]
    adapter.reset()
    assert adapter.env is made[2] and not made[2].closings


def test_an_unknown_name_changes_nothing(adapter):
    adapter.env_name = "Acrobot-v1"
    with pytest.raises(ValueError, match="Did you mean Pendulum-v1"):
        adapter.side_channel.send("env", "pendulm", store_local=True)
    adapter.side_channel.send("weather", "Pendulum-v1")
    adapter.reset()
    assert (adapter.env_name, adapter.env.spec.id, adapter.side_channel.get("env")) == ("Acrobot-v1",) * 2 + (None,)


def test_an_environment_registered_later_is_found(adapter, monkeypatch):
    monkeypatch.setitem(gym.registry, "Late-v0", EnvSpec("Late-v0", "gymnasium.envs.classic_control:AcrobotEnv"))
    adapter.side_channel.send("env", "late")
    assert adapter.reset()[0]["agent0"].shape == (6,)


def test_a_new_environment_that_cannot_start_leaves_the_old_one(adapter, made, monkeypatch):
    class Broken(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            raise OSError("no simulator")

    monkeypatch.setitem(gym.registry, "Broken-v0", EnvSpec("Broken-v0", Broken))
    adapter.env_name = "Broken-v0"
    with pytest.raises(OSError, match="no simulator"):
        adapter.reset()
    assert (adapter.env_name, [env.closings for env in made]) == ("CartPole-v1", [0, 1])
    assert adapter.reset()[0]["agent0"].shape == (4,)


def test_closing_closes_everything_once(adapter, made):
    adapter.env_name = "Acrobot-v1"
    adapter.close()
    adapter.close()
    assert [env.closings for env in made] == [1, 1]
    for use in (adapter.reset, lambda: adapter.step({"agent0": 0}), lambda: adapter.side_channel.send("env", "pong")):
        with pytest.raises(RuntimeError, match="closed"):
            use()


@pytest.mark.parametrize("name", ["cartpole", "acrobot", "frozenlake", "taxi", "Blackjack-v1", "pong"])
def test_rendering_needs_no_display_and_survives_a_swap(name, monkeypatch):
    for variable in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(variable, raising=False)
    with GymEnvironmentAdapter("mountaincar", render=True) as adapter:
        adapter.env_name = name
        adapter.reset(seed=0)
        first = adapter.frame
        adapter.step({"agent0": 1})
        assert adapter.frame is not first
        assert adapter.frame.shape == first.shape and first.shape[2] == 3 and adapter.frame.std() > 0
    assert "SDL_VIDEODRIVER" not in os.environ
    assert GymEnvironmentAdapter().frame is None


@pytest.mark.filterwarnings("ignore:.*already returned terminated")
def test_stepping_resetting_and_swapping_from_many_threads(adapter, made):
    def step():
        return adapter.step({"agent0": 0})[0]["agent0"].shape

    def reset():
        return adapter.reset()[0]["agent0"].shape

    def send():
        adapter.side_channel.send("env", "Acrobot-v1")

    def assign():
        adapter.env_name = "MountainCar-v0"

    with ThreadPoolExecutor(6) as pool:
        results = set(pool.map(lambda job: job(), [step, send, step, reset, assign, step, reset] * 80))
    assert {(2,), (6,)} <= results <= {(2,), (4,), (6,), None}
    adapter.close()
    assert [env.closings for env in made] == [1] * 161

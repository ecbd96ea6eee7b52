"""A Gymnasium environment behind the multi-agent interface of AWS's Unified Distributed Environment (UDE)."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym

from workbench.checks import checked_action, checked_seed
from workbench.envs.make import make_env
from workbench.envs.names import resolve_name
from workbench.envs.offscreen import render_offscreen

ByAgent = dict[str, Any]


class SideChannel:
    """Delivers key-value messages to observers, on the sender's thread, and stores values. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._observers: list[tuple[Any, str | None]] = []
        self._values: dict[str, Any] = {}

    def register(self, observer: Any, key: str | None = None) -> None:
        """Tell `observer` of messages under `key`, or of all messages. It hears each message once."""
        if not callable(getattr(observer, "on_received", None)):
            raise TypeError(f"An observer needs a method on_received(side_channel, key, value), got {observer!r}.")
        with self._lock:
            self._observers.append((observer, key))

    def unregister(self, observer: Any, key: str | None = None) -> None:
        """Undo the registration of `observer` for `key`, or all its registrations."""
        with self._lock:
            self._observers = [(o, k) for o, k in self._observers if o is not observer or key not in (None, k)]

    def send(self, key: str, value: Any, store_local: bool = False) -> None:
        """Tell the observers in the order they registered, then store the value if asked to.

        An observer's exception reaches the sender; the message then goes no further and is not stored.
        """
        with self._lock:
            observers = {id(observer): observer for observer, wanted in self._observers if wanted in (None, key)}
        for observer in observers.values():  # Outside the lock, so that an observer may send or unregister.
            observer.on_received(self, key, value)
        if store_local:
            self.store(key, value)

    def store(self, key: str, value: Any) -> None:
        """Keep `value` for `get`, telling nobody."""
        self._values[key] = value

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)


class GymEnvironmentAdapter(contextlib.AbstractContextManager):
    """One environment, seen as a world with one named agent. It is reset on construction, and is thread-safe.

    Setting `env_name`, or sending `("env", name)` on `side_channel`, swaps the environment at the next reset.

    Args:
        env_name: Any name that `make_env` takes.
        agent_name: The key of observations, rewards and actions; `agent0` if empty.
        render: Keep the latest RGB picture in `frame`.
        make: Makes each environment from its id, as in `functools.partial(make_env, screen_size=96)`.
    """

    def __init__(
        self,
        env_name: str = "CartPole-v1",
        agent_name: str = "agent0",
        render: bool = False,
        *,
        make: Callable[..., gym.Env] = make_env,
    ) -> None:
        self.agent_name = agent_name or "agent0"
        self.frame: Any = None
        self.side_channel = SideChannel()
        self._render = render
        self._make = make
        self._lock = threading.RLock()
        self._closed = False
        self._name, self._env = self._open(env_name)
        self._next: tuple[str, gym.Env] | None = None
        try:
            self.reset()
        except BaseException:
            self.close()
            raise
        self.side_channel.register(self, "env")

    @property
    def env(self) -> gym.Env:
        """The environment being played. Calls made on it directly bypass the adapter's lock."""
        return self._env

    @property
    def observation_space(self) -> dict[str, gym.Space]:
        return {self.agent_name: self._env.observation_space}

    @property
    def action_space(self) -> dict[str, gym.Space]:
        return {self.agent_name: self._env.action_space}

    @property
    def env_name(self) -> str:
        """The id last asked for. Until the next reset, `env` and the spaces are still those of the earlier one."""
        with self._lock:
            return self._next[0] if self._next else self._name

    @env_name.setter
    def env_name(self, name: str) -> None:
        with self._in_use():
            # Made now, so that a bad name or a missing package is reported to whoever asked, and changes nothing.
            superseded, self._next = self._next, self._open(name)
            if superseded:
                superseded[1].close()

    def on_received(self, side_channel: SideChannel, key: str, value: Any) -> None:
        if key == "env":
            self.env_name = value

    def reset(self, seed: int | None = None) -> tuple[ByAgent, dict[str, Any]]:
        """Start an episode, in the new environment if one is waiting. If that one cannot start, the old one stays."""
        seed = checked_seed(seed)
        with self._in_use():
            name, env = self._next or (self._name, self._env)
            self._next, unused = None, env
            try:
                observation, info = env.reset(seed=seed)
                self.frame = render_offscreen(env) if self._render else None
                unused, self._name, self._env = self._env, name, env
            finally:
                if unused is not self._env:
                    unused.close()
            return {self.agent_name: observation}, info

    def step(self, action_dict: Mapping[str, Any]) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, dict[str, Any]]:
        """Return `(observation, reward, done, last_action, info)`, the first four keyed by agent.

        `done` covers both endings; `info["terminated"]` and `info["truncated"]` tell them apart.
        """
        agent = self.agent_name
        if not isinstance(action_dict, Mapping) or list(action_dict) != [agent]:
            raise ValueError(f"step takes {{{agent!r}: action}} and no other agent, got {action_dict!r}.")
        action = action_dict[agent]
        with self._in_use():
            checked = checked_action(self._env.action_space, action)
            observation, reward, terminated, truncated, info = self._env.step(checked)
            self.frame = self._env.render() if self._render else None
            info = {**info, "terminated": bool(terminated), "truncated": bool(truncated)}
        done = bool(terminated or truncated)
        return {agent: observation}, {agent: float(reward)}, {agent: done}, {agent: action}, info

    def close(self) -> None:
        """Close the environment, and any that is waiting. Closing again does nothing."""
        with self._lock, contextlib.ExitStack() as closing:
            if self._next:
                closing.callback(self._next[1].close)
            if not self._closed:
                closing.callback(self._env.close)
            self._closed, self._next = True, None

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self, name: str) -> tuple[str, gym.Env]:
        env_id = resolve_name(name)
        return env_id, self._make(env_id, **({"render_mode": "rgb_array"} if self._render else {}))

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise RuntimeError("This adapter is closed. Make a new GymEnvironmentAdapter.")
            yield

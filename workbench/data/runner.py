"""One training environment, with a record from which its current game can be played again.

Environments are never pickled. A resumed run gets back to where it was by resetting a new environment from the same
random state and repeating the game's actions; a checksum of what comes back proves that it is the same game.
"""

import math
import warnings
import zlib
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from workbench.data.episode import numbers_in
from workbench.data.masks import legal_actions
from workbench.envs import AtariWrapper
from workbench.envs.interface import checked_reset, checked_step, layers
from workbench.envs.proxy import Proxy, statistics_of
from workbench.envs.statistics import Values
from workbench.models.agent import Agent

Step = dict[str, Any]  # the fields of one step of replay
LONGEST_GAME, LONGEST_ATARI_GAME = 10_000, 27_000  # that a resumed run plays again, in steps
LAST_BIN = math.expm1(20)  # of the two-hot heads


def warn_of_huge_rewards() -> None:
    warnings.warn(
        f"The rewards, or their discounted sum, pass ±{LAST_BIN:.2g}, where the model's predictions stop. "
        "Divide them in the environment, for instance with gymnasium.wrappers.TransformReward.",
        stacklevel=2,
    )


@dataclass
class Game:
    """The score as it is reported: unclipped, and over the whole game where a lost life ends an episode."""

    score: float = 0.0
    length: int = 0
    over: bool = False
    atari: bool | None = None  # whether the environment has an `AtariWrapper`; if None, the first step finds out
    info: Any = None  # of the latest step

    def metrics(self) -> dict[str, float]:
        """Of a game that is over: also the single numbers in its last step's `info`."""
        numbers = {f"info/{key}": float(x.item()) for key, x in numbers_in(self.info).items() if x.size == 1}
        return {"score": self.score, "length": self.length} | {k: x for k, x in numbers.items() if math.isfinite(x)}

    def begin(self, env: Any, seed: int | None) -> tuple[Any, Any]:
        """The first observation of an episode, and its info."""
        return env.reset(seed=seed)

    def play(self, env: Any, action: Any) -> tuple[Any, Any, bool]:
        """The next observation, its info, and whether the episode has ended."""
        observation, reward, terminated, truncated, info = env.step(action)
        self.add(env, reward, terminated, truncated, info)
        return observation, info, terminated or truncated

    def next_seed(self, env: Any) -> int | None:
        """Only a seeded reset is sure to abandon a game that has lives left."""
        return None if self.over else int(env.np_random.choice(2**31))

    def add(self, env: gym.Env, reward: Any, terminated: bool, truncated: bool, info: dict[str, Any]) -> None:
        if self.atari is None:
            self.atari = _is_atari(env)
        atari = info if self.atari else {}  # elsewhere, these keys may mean anything
        self.score += np.asarray(atari.get("raw_reward", reward)).item()
        self.length, self.info = self.length + 1, info
        self.over = bool(truncated or (terminated and atari.get("game_over", True)))


def _is_atari(env: gym.Env) -> bool:
    return any(isinstance(layer, AtariWrapper) for layer in layers(env))


class EnvRunner:
    """`reset` and `step` give what replay gains, by stream. With a `pool`, they can be asked for beforehand."""

    unrepeatable = "has randomness or memory besides its np_random"  # why `catch_up` fails

    def __init__(self, env: Any, agent: Agent, index: int) -> None:
        self.env, self.agent, self.index, self.atari = env, agent, index, _is_atari(env)
        self.rows: int | slice = index  # its part of a batch over all streams
        self.pool: Any = env.pool if isinstance(env, Proxy) else None
        self.statistics, self.longest = statistics_of(env), LONGEST_ATARI_GAME if self.atari else LONGEST_GAME
        self.recent_rewards = 0.0  # a discounted sum, or NaN once that has been too large
        self.forget()

    @property
    def acting(self) -> list[int]:
        """The streams whose actions the next step takes."""
        return [self.index]

    def forget(self) -> None:
        """Give up the current game. The next reset is seeded, like the first."""
        if isinstance(self.env, Proxy):
            self.pool.drop(self.index)
        self.game, self.in_episode = Game(atari=self.atari), False
        self.actions: list[np.ndarray] = []  # of this game, up to one more than the `longest`
        self.first_statistics: Values = {}  # the wrappers', before this game
        self.seed: int | None = None  # of the first reset
        self.random: dict[str, Any] | None = (
            None  # the environment's generator before this game, unless it is the first
        )
        self.checksum = 0
        self.recorded_only = False  # the record was loaded, and the environment has yet to catch up with it

    def ask_reset(self, first_seed: int) -> None:
        if isinstance(self.env, Proxy):
            self.env.ask("reset", seed=self._next_seed(first_seed))

    def ask_step(self, action: np.ndarray) -> None:
        self.env.ask("step", self._for_env(action))

    def _next_seed(self, first_seed: int) -> int | None:
        return first_seed if self.seed is None else None

    def _for_env(self, action: np.ndarray) -> Any:
        return self.agent.actions.to_env(action)

    def reset(self, first_seed: int) -> dict[int, Step]:
        if self.game.over:
            self.random = self.statistics.get_random()
            self.game, self.actions, self.checksum = Game(atari=self.atari), [], 0
        if not self.actions:
            self.first_statistics = self.statistics.get()
        seed = self._next_seed(first_seed)
        self.seed = first_seed if self.seed is None else self.seed
        return self._began(*checked_reset(self.env, seed))

    def _began(self, observation: Any, info: Any) -> dict[int, Step]:
        self.in_episode = True
        return {self.index: self.checked(observation, 0.0, info) | {"is_first": True}}

    def step(self, action: np.ndarray) -> dict[int, Step]:
        under_way = isinstance(self.env, Proxy) and self.index in self.pool.begun
        return self._stepped(action, *checked_step(self.env, None if under_way else self._for_env(action)))

    def _stepped(self, action: np.ndarray, *result: Any) -> dict[int, Step]:
        observation, reward, terminated, truncated, info = result
        step = self.checked(observation, reward, info)
        self.note(action)
        self.in_episode = not (terminated or truncated)
        self.game.add(self.env, reward, terminated, truncated, info)
        step |= {"action": action, "is_first": False, "is_last": not self.in_episode, "is_terminal": terminated}
        return {self.index: step}

    def note(self, action: np.ndarray) -> None:
        if len(self.actions) <= self.longest:
            self.actions.append(action)

    def record(self) -> dict[str, Any]:
        """All that `catch_up` needs besides `actions` and `first_statistics`, as JSON holds it."""
        return {name: getattr(self, name) for name in ("seed", "random", "checksum", "in_episode")}

    def load(self, record: dict[str, Any], actions: np.ndarray, first_statistics: Values) -> None:
        self.first_statistics = first_statistics
        self.seed, self.random, self.checksum = record["seed"], record["random"], record["checksum"]
        self.in_episode, self.actions, self.recorded_only = record["in_episode"], list(actions), self.seed is not None

    def catch_up(self) -> bool:
        """Play the recorded game again, and say whether it went the same way."""
        now = self.statistics.get()
        try:
            return self._repeat()
        finally:
            self.statistics.set(now)

    def _repeat(self) -> bool:
        record, actions, seed, statistics = self.record(), self.actions, self.seed, self.first_statistics
        assert seed is not None
        self.forget()
        self.statistics.set(statistics)
        self.reset(seed)
        if record["random"] is not None:
            self.game.over = True
            self.statistics.set_random(record["random"])
            self.statistics.set(statistics)
            self.reset(seed)
        for action in actions:
            if self.game.over:
                return False
            if not self.in_episode:
                self.reset(seed)
            self.step(action)
        if record["in_episode"] and not self.in_episode:
            self.reset(seed)
        return self.record() == record

    def packed(self, observation: Any) -> dict[str, np.ndarray]:
        packed = self.agent.observations.pack(observation, batch=())
        return {name: value.contiguous().numpy(force=True) for name, value in packed.items()}

    def checked(self, observation: Any, reward: Any, info: Any) -> Step:
        step = {f"obs/{name}": value for name, value in self.packed(observation).items()}
        if np.size(reward) != 1 or not np.isfinite(number := np.asarray(reward, np.float32).reshape(1)):
            raise ValueError(f"The reward is {reward}, not a finite number")
        self.recent_rewards = 0.99 * self.recent_rewards + number.item()
        if abs(self.recent_rewards) > LAST_BIN:
            self.recent_rewards = math.nan
            warn_of_huge_rewards()
        for array in (*step.values(), number):
            self.checksum = zlib.crc32(array.data, self.checksum)
        mask = legal_actions(self.agent.actions, observation, info)
        return step | {"reward": number[0]} | ({} if mask is None else {"mask": mask})

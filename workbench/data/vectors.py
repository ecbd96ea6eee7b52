"""Every source of training steps as one Gymnasium `VectorEnv`, whose observations are steps of replay.

A row of the vector is a game, and each field of its observation has an entry for each player. Its action is the
model's action vector for each player. It is reset by `reset_mask`, and its `info["report"]` holds a `Report`.

Environments are never pickled. With `options={"games": ...}`, a reset repeats a recorded game instead: from the same
random state and with the same actions. A checksum of what comes back proves that it is the same game.
"""

import functools
import math
import zlib
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, utils

from workbench.data.episode import numbers_in
from workbench.data.masks import legal_actions
from workbench.data.replay import step_fields
from workbench.data.workers import Workers
from workbench.envs.games import Game, Outcomes, VectorGame
from workbench.envs.source import EnvSource
from workbench.envs.wrappers import Values
from workbench.models.actions import Actions
from workbench.models.observations import Observations
from workbench.settings import Settings

LARGEST_REWARD = float(np.finfo(np.float32).max)


class Record(NamedTuple):
    """How a game began, and where it is now. With its actions, that is enough to play it again."""

    seed: int | None = None  # of the environment's first reset, or of a team's latest
    random: Any = None  # the environment's generator before this game, unless it is the first
    statistics: Values = {}  # the wrappers', before this game
    checksum: int = 0  # of the observations and rewards so far
    in_episode: bool = False


class Report(NamedTuple):
    record: Record
    length: int  # of the game so far
    statistics: Values  # the wrappers', now
    metrics: dict[str, float] | None  # of a game that is over


class PackedEnv(gym.Env):
    """Row `index` of the vector."""

    def __init__(self, game: Game, index: int, observations: Observations, actions: Actions) -> None:
        self.game, self.index, self.observations, self.actions = game, index, observations, actions
        fields = step_fields(observations, actions) | {"mask": ((actions.width,), bool), "present": ((), bool)}
        self._fields = {name: ((len(game.names), *shape), dtype) for name, (shape, dtype) in fields.items()}
        self.observation_space = gym.spaces.Dict({name: _any(*field) for name, field in self._fields.items()})
        self.action_space = _any(*self._fields["action"])
        self.record = Record()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Only a team's games each take the `seed`, as PettingZoo has no standard place for a random state."""
        if options and "games" in options:
            return self._repeat(*options["games"][self.index])
        if self.game.is_team:
            return self._start(Record(seed, None, self.game.statistics.get()), seed)
        if self.game.over:
            generator = self.game.env.np_random
            state = generator.bit_generator.state if isinstance(generator, np.random.Generator) else None
            savable = state is not None and state["bit_generator"] == "PCG64"  # which JSON can hold
            return self._start(Record(self.record.seed, state if savable else None, self.game.statistics.get()), None)
        return self.pack(self.game.reset())

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rows = zip(self.game.names, action, strict=True)
        given = {name: self.actions.to_env(row) for name, row in rows if name in self.game.present}
        steps, info = self.pack(self.game.step(given), action)
        return steps, steps["reward"].mean(), not self.game.present, False, info

    def pack(self, outcomes: Outcomes, action: Any = None) -> tuple[dict[str, np.ndarray], dict[str, Report]]:
        """Check what the game gave, and put it in the form of replay."""
        game, checksum = self.game, self.record.checksum
        steps = {name: np.zeros(*field) for name, field in self._fields.items()}
        for name, outcome in outcomes.items():
            try:
                step = {f"obs/{k}": x.numpy(force=True) for k, x in self.observations.pack(outcome[0], ()).items()}
                if not abs(outcome.reward) <= LARGEST_REWARD:
                    raise ValueError(f"The reward is {outcome.reward}, not a finite number")
            except ValueError as error:
                raise ValueError(f"Agent {name!r}: {error}" if game.is_team else str(error)) from None
            player, step["reward"] = game.names.index(name), np.array([outcome.reward], np.float32)
            for field, value in step.items():
                steps[field][player : player + 1] = value
                checksum = zlib.crc32((value.astype(np.float32) if value.itemsize > 4 else value).tobytes(), checksum)
            steps["is_first"][player], steps["is_last"][player] = outcome.first, outcome.last
            steps["is_terminal"][player], steps["present"][player] = outcome.terminated, True
            steps["action"][player] = 0 if outcome.first else action[player]
            if (mask := legal_actions(self.actions, outcome.observation, outcome.info)) is not None:
                steps["mask"][player] = mask
        self.record = self.record._replace(checksum=checksum, in_episode=bool(game.present))
        return steps, {"report": Report(self.record, game.length, game.statistics.get(), _metrics(game))}

    def _start(self, record: Record, seed: int | None) -> tuple[Any, dict[str, Any]]:
        self.record, self.game.over = record._replace(checksum=0), True
        self.game.statistics.set(record.statistics)
        return self.pack(self.game.reset(seed))

    def _repeat(self, record: Record, actions: list[np.ndarray]) -> tuple[Any, dict[str, Any]]:
        steps, info = self._start(record, record.seed)
        if record.random is not None:
            self.game.env.np_random.bit_generator.state = record.random
            steps, info = self._start(record, None)
        for number, action in enumerate(actions, 1):
            steps, _, ended, _, info = self.step(action)
            if self.game.over:
                break
            if ended and (number < len(actions) or record.in_episode):
                steps, info = self.reset()
        return steps, info


class PackedVector(VectorEnv):
    """A user's own vector. Its rows cannot repeat their games one by one, so a resumed run begins new ones."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}

    def __init__(self, game: VectorGame, observations: Observations, actions: Actions) -> None:
        self.game, self.num_envs, self.actions = game, game.env.num_envs, actions
        self.rows = [PackedEnv(Game(game.env), row, observations, actions) for row in range(self.num_envs)]
        self.single_observation_space = self.rows[0].observation_space

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options and "games" in options:
            record, _ = options["games"][0]
            self.game.statistics.set(record.statistics)
            self.game.reset(record.seed)
            for row in self.rows:
                row.record, row.game.over = record._replace(checksum=0), True
        firsts = [self.game.firsts.get(row.index) for row in self.rows]
        pairs = zip(self.rows, firsts, strict=True)
        return self._batch([row.pack(row.game.begin({None: first}) if first else {}) for row, first in pairs])

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        outcomes, results = self.game.step_rows([self.actions.to_env(action[0]) for action in actions]), []
        for row, outcome, action in zip(self.rows, outcomes, actions, strict=True):
            steps, info = row.pack((row.game.begin if outcome.first else row.game.count)({None: outcome}), action)
            record = row.record._replace(in_episode=row.index not in self.game.firsts)  # or it resets by itself
            results.append((steps, {"report": info["report"]._replace(record=record)}))
        steps, infos = self._batch(results)
        ended = np.array([not report.record.in_episode for report in infos["report"]])
        return steps, steps["reward"][:, 0], ended, np.zeros_like(ended), infos

    def _batch(self, results: list[tuple[Any, dict[str, Any]]]) -> tuple[Any, dict[str, Any]]:
        space, (steps, infos) = self.single_observation_space, zip(*results, strict=True)
        empty: Any = utils.create_empty_array(space, self.num_envs)
        return utils.concatenate(space, steps, empty), {"report": [info["report"] for info in infos]}


def open_vector(source: EnvSource, settings: Settings, observations: Observations, actions: Actions) -> VectorEnv:
    """The training environments, of which `source` has made the first."""
    first, count, workers = source.training[0], settings.envs, settings.env_workers
    if isinstance(first, VectorGame):
        if workers:
            raise ValueError("A vector environment does its own stepping. Leave out env_workers.")
        if count != first.env.num_envs:
            raise ValueError(
                f"This vector environment has num_envs={first.env.num_envs}, and the run has envs={count}. "
                "Make them the same; a new run can leave out envs."
            )
        return PackedVector(first, observations, actions)
    if not workers:
        return _open_rows(source, observations, actions, {}, range(count))
    if workers > count:
        raise ValueError(f"env_workers={workers} is more than envs={count}. Pass envs={workers} as well.")
    name = getattr(getattr(first.env.unwrapped, "spec", None), "id", None)  # which a notebook may have registered
    specs = {name: gym.registry[name]} if name in gym.registry else {}
    source.close()
    return Workers(functools.partial(_open_rows, source, observations, actions, specs), count, settings)


class _Rows(SyncVectorEnv):
    source: EnvSource

    def close_extras(self, **_: Any) -> None:
        self.source.close()


def _open_rows(source: EnvSource, observations: Observations, actions: Actions, specs: dict, rows: range) -> VectorEnv:
    gym.registry.update(specs)
    games = zip(source.open(len(rows)), rows, strict=True)
    makers: Any = [functools.partial(PackedEnv, game, row, observations, actions) for game, row in games]
    vector = _Rows(makers, autoreset_mode=AutoresetMode.DISABLED)
    vector.source = source
    return vector


def _any(shape: tuple[int, ...], dtype: Any) -> gym.spaces.Box:
    low, high = {"f": (-np.inf, np.inf), "u": (0, 255), "b": (0, 1)}[np.dtype(dtype).kind]
    return gym.spaces.Box(low, high, shape, dtype)


def _metrics(game: Game) -> dict[str, float] | None:
    """Of a game that is over: also the single numbers in its last step's `info`."""
    if not game.over:
        return None
    numbers = {f"info/{key}": float(x.item()) for key, x in numbers_in(game.last_info).items() if x.size == 1}
    return {"score": game.score, "length": game.length} | {key: x for key, x in numbers.items() if math.isfinite(x)}

"""The life of an experiment's environments: making them, lending one to look at, and closing them."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from workbench.envs import opengl
from workbench.envs.interface import checked_reset, checked_step, layers
from workbench.envs.lanes import Lane
from workbench.envs.proxy import proxies, statistics_of
from workbench.envs.statistics import Statistics, Values, has_data
from workbench.envs.team import Team, env_or_team
from workbench.envs.workers import Workers

ONLY_ONCE = "If it can be opened only once, as a robot can, pass envs=1."


class Owner:
    """Every environment of an experiment is made here. `training` are those that the collector steps."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._function = make
        self.training: list[gym.Env | Team] = []
        self.holder: Visit | None = None  # the visit whose episode the training environment is in
        self.only_once = self._threaded = False
        self._videos: dict[tuple[str, str], int] = {}
        self._workers: Workers | None = None

    def open(self, count: int, workers: int = 0, timeout: float = 0) -> None:
        """Make training environments until there are `count`. For `workers` or a vector, there must be one so far."""
        if self.training and isinstance(first := self.training[0], Lane):
            if workers:
                raise ValueError("A vector environment does its own stepping. Leave out env_workers.")
            if count != first.lanes.count:
                raise ValueError(
                    f"This vector environment has num_envs={first.lanes.count}, and the run has envs={count}. "
                    "Make them the same; a new run can leave out envs."
                )
            self.training += [Lane(first.lanes, number) for number in range(1, count)]
        elif workers:
            self._move_to_workers(count, workers, timeout)
        while len(self.training) < count:
            try:
                self.training.append(self._make())
            except Exception as error:
                if self.training:
                    error.add_note(f"This was environment {len(self.training) + 1} of envs={count}. {ONLY_ONCE}")
                raise
        self.statistics = statistics_of(self.training[0])  # which outlive `close`
        self._first = self.training[0]  # to which the statistics of a proxy hold no strong reference

    def _move_to_workers(self, count: int, workers: int, timeout: float) -> None:
        """The environment that was made here is closed, and stays only to say what the others are like."""
        if workers > count:
            raise ValueError(f"env_workers={workers} is more than envs={count}. Pass envs={workers} as well.")
        (like := self.training.pop()).close()
        name = getattr(getattr(like.unwrapped, "spec", None), "id", None)  # which a notebook may have registered
        specs = {name: gym.registry[name]} if name in gym.registry else {}
        self._workers = Workers(functools.partial(_made_in_worker, self._function), specs, count, workers, timeout)
        self.training = proxies(self._workers, [like] * count)

    def visit(self, interrupt_training: Callable[[], None]) -> gym.Env | Team:
        """An environment to look at: a new one, or the training one if that cannot exist twice.

        `interrupt_training` is called before a training environment is reset. It may refuse, by raising.
        """
        env = None
        if not (self.only_once and self.training):
            with contextlib.suppress(Exception) if self.can_lend else contextlib.nullcontext():
                env = self._make()
        visit = Visit(self, _bare(env or self.training[0]), env is None, interrupt_training)
        return Team(visit) if isinstance(env or self.training[0], Team) else visit

    @property
    def can_lend(self) -> bool:
        alone = len(self.training) == 1 or any(isinstance(env, Lane) for env in self.training)
        return alone and self._workers is None

    def lend(self, visit: "Visit") -> None:
        if not self.training:
            raise RuntimeError("This experiment has closed its environment. Ask it for a new one.")
        try:
            visit.interrupt_training()
        except RuntimeError as error:
            raise RuntimeError(f"The environment can be opened only once, and is in use. {error}") from error
        self.holder = visit

    def close(self) -> None:
        self.holder = None
        with contextlib.ExitStack() as closing:  # all of them, even if one fails
            if self._workers is not None:
                closing.callback(self._workers.close)
            while self.training:
                closing.callback(self.training.pop().close)

    def _make(self) -> gym.Env | Team:
        env = opengl.made_on_thread(self._function) if self._threaded else env_or_team(self._function())
        if any(env.unwrapped is ours.unwrapped for ours in self.training):
            raise ValueError("The env function returned the same environment twice. It must make a new one each time.")
        if opengl.needs_thread(env):
            env = self._moved(env)
        self._part_videos(env)
        return env

    def _moved(self, env: Any) -> gym.Env:
        """It may have drawn already, as `AddRenderObservation` does, so it is made again where it is going to live."""
        try:
            again = opengl.made_on_thread(self._function, unlike=env)
        except Exception:
            return opengl.OwnThread(env) if opengl.free_viewers(env) else env
        opengl.close(env)
        self._threaded = True
        return again

    def _part_videos(self, env: Any) -> None:
        for layer in layers(env):
            if isinstance(layer, gym.wrappers.RecordVideo):
                place = layer.video_folder, layer.name_prefix
                self._videos[place] = count = self._videos.get(place, 0) + 1
                layer.name_prefix += f"-{count}" if count > 1 else ""
                if count == 2:
                    warnings.warn(
                        f"RecordVideo would write the same files in {place[0]} from each of the `envs`, and from "
                        f"evaluate and record. So the further ones write {place[1]}-2, -3 and so on. For one set of "
                        "videos, leave it out of `env`, and play exp.policy() in an environment that has it.",
                        stacklevel=2,
                    )


def _made_in_worker(function: Callable[[], Any], number: int) -> gym.Env | Team:
    (owner := Owner(function)).open(1)
    for layer in layers(owner.training[0]):
        if isinstance(layer, gym.wrappers.RecordVideo):
            layer.name_prefix += f"-env{number}"
    return owner.training[0]


class Visit(gym.Wrapper):
    """An environment outside training. Its wrappers' statistics are those of training, and stay as they are."""

    def __init__(self, owner: Owner, env: Any, lent: bool, interrupt_training: Callable[[], None]) -> None:
        super().__init__(gym.Env())  # it refuses PettingZoo's environments, which `env` may be
        self.env, self._owner, self._lent, self._started = env, owner, lent, False
        self.interrupt_training = interrupt_training

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if self._lent:
            self._owner.lend(self)
        self._statistics, held = Statistics(self.env), self._owner.statistics.get()
        self._held: Values = held if self._lent or has_data(held) else {}
        self._statistics.set(self._held)
        try:
            result = checked_reset(self.env, seed, **({} if options is None else {"options": options}))
        except Exception:
            if self._lent or self._started or not self._owner.can_lend:
                raise
            with contextlib.suppress(Exception):  # many simulators connect only at their first reset
                self.env.close()
            self.env, self._lent = _bare(self._owner.training[0]), True
            return self.reset(seed=seed, options=options)
        self._started = True
        self._owner.only_once |= self._lent
        self._statistics.set(self._held)
        return result

    def step(self, action: Any) -> Any:
        if not self._started or (self._lent and self._owner.holder is not self):
            used = "The environment can be opened only once, and has been used elsewhere. " if self._started else ""
            raise RuntimeError(f"{used}Call reset() to begin an episode.")
        result = checked_step(self.env, action)
        self._statistics.set(self._held)
        return result

    def close(self) -> None:
        if not self._lent:
            self.env.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)


def _bare(env: gym.Env | Team) -> Any:
    return env.env if isinstance(env, Team) else env

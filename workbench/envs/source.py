"""The life of an experiment's environments: making them, lending one to look at, and closing them."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym

from workbench.envs import opengl
from workbench.envs.games import Game, Outcomes, as_game
from workbench.envs.make import make_env
from workbench.envs.names import resolve_name
from workbench.envs.recordings import RECORDINGS, Recordings
from workbench.envs.wrappers import Values, layers

Env = str | Callable[[], Any]  # the function makes a gymnasium.Env, a VectorEnv or a pettingzoo.ParallelEnv
ONLY_ONCE = (
    "If it can be opened only once, as a robot can, make it yourself and pass `lambda: robot` with envs=1. "
    "Looking then borrows it from training."
)


class EnvSource:
    """Makes every environment of an experiment. `training` holds those that are stepped in this process."""

    def __init__(self, env: Env, options: Mapping[str, Any]) -> None:
        if isinstance(env, gym.Env | gym.vector.VectorEnv) or not (isinstance(env, str) or callable(env)):
            raise TypeError(f"env must be a name or a function that makes a new environment, not {env!r}.")
        if options and not isinstance(env, str):
            raise ValueError("pixels and env_options are for an environment given by name. Set them in your function.")
        self.env, self.options = resolve_name(env) if isinstance(env, str) and env != RECORDINGS else env, dict(options)
        self.name = self.env if isinstance(self.env, str) else None
        self.training: list[Game] = []
        self.borrower: EvaluationGame | None = None  # the game whose episode the training environment is in
        self.firsts: list[Any] = []  # with recordings in place of an environment, some first observations
        self._needs_thread = False
        self._videos: set[tuple[str, str]] = set()

    def open(self, count: int) -> list[Game]:
        """Make training environments until there are `count`."""
        while len(self.training) < count:
            if (game := self._make()) in self.training:
                raise ValueError("The env function returned the same environment twice. Make a new one each time.")
            self.training.append(game)
        return self.training

    def visit(self, statistics: Callable[[], Values], interrupt_training: Callable[[], None]) -> "EvaluationGame":
        """An environment to look at. If the function returns the training one, that is borrowed."""
        game = self._make()
        return EvaluationGame(self, game, statistics, interrupt_training if game in self.training else None)

    def opens_only_once(self) -> bool:
        """Whether there is only the one environment, which may be a robot."""
        try:
            if len(self.training) == 1 and (game := self._make()) not in self.training:
                game.env.close()
                return False
        except Exception:  # a second one cannot be made
            return True
        return len(self.training) == 1

    def close(self) -> None:
        self.borrower = None
        with contextlib.ExitStack() as closing:  # all of them, even if one fails
            while self.training:
                closing.callback(self.training.pop().env.close)

    def rendering(self) -> "EnvSource":
        """One whose environments can be rendered, as far as a name can ask for that."""
        return EnvSource(self.env, self.options | {"render_mode": "rgb_array"}) if self.name else self

    def _call(self) -> Any:
        if self.env == RECORDINGS:
            return Recordings(self.firsts, **self.options)
        return make_env(self.env, **self.options) if isinstance(self.env, str) else self.env()

    def _make(self) -> Game:
        thread = opengl.Thread() if self._needs_thread else None
        with contextlib.ExitStack() as unless_used:
            if thread:
                unless_used.callback(thread.end)
            try:
                game = as_game(thread.call(self._call) if thread else self._call())
            except Exception as error:
                if self.training:
                    error.add_note(f"This came from making a further environment. {ONLY_ONCE}")
                raise
            for ours in self.training:
                if ours.env.unwrapped is game.env.unwrapped:
                    return ours
            unless_used.pop_all()
        if not thread and opengl.needs_thread(game.env):
            self._needs_thread = True
            return self._remake(game.env)
        self._claim_videos(game.env)
        return Game(opengl.OwnThread(game.env, thread)) if thread else game

    def _remake(self, env: gym.Env) -> Game:
        """`env` may have drawn already, as `AddRenderObservation` does, so it is made again where it will live."""
        opengl.free_viewers(env)
        game = self._make()
        if game.env.unwrapped is not env.unwrapped:
            env.close()
        return game

    def _claim_videos(self, env: Any) -> None:
        for layer in layers(env):
            if isinstance(layer, gym.wrappers.RecordVideo):
                if (place := (layer.video_folder, layer.name_prefix)) in self._videos:
                    raise ValueError(
                        f"RecordVideo would overwrite the videos of another environment in {place[0]}. Give each its "
                        "own name_prefix, or leave it out of env and play exp.policy() in an environment that has it."
                    )
                self._videos.add(place)


class EvaluationGame:
    """A game outside training. Its wrappers have the `statistics` of training, and do not move them.

    A borrowed game calls `interrupt_training` before each reset, which may refuse by raising.
    """

    def __init__(
        self,
        source: EnvSource,
        game: Game,
        statistics: Callable[[], Values],
        interrupt_training: Callable[[], None] | None,
    ) -> None:
        self.game, self._source, self._statistics, self._interrupt = game, source, statistics, interrupt_training
        self._held: Values | None = None

    def reset(self, seed: int | None = None, **options: Any) -> Outcomes:
        if self._interrupt:
            self._interrupt()
            self._source.borrower = self
        self._held = self._statistics()
        self.game.statistics.set(self._held)
        outcomes = self.game.reset(seed, **options)
        self.game.statistics.set(self._held)
        return outcomes

    def step(self, actions: Mapping[Any, Any]) -> Outcomes:
        if self._held is None:
            raise gym.error.ResetNeeded("Call reset() to begin an episode.")
        if self._interrupt and self._source.borrower is not self:
            raise RuntimeError("The environment can be opened only once, and has been used elsewhere. Call reset().")
        outcomes = self.game.step(actions)
        self.game.statistics.set(self._held)
        return outcomes

    def close(self) -> None:
        if not self._interrupt:
            self.game.env.close()

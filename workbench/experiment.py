"""The one object that a notebook holds."""

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
import pandas as pd

from workbench.envs import make_env, resolve_name
from workbench.models.agent import Agent
from workbench.models.custom import Factory
from workbench.models.observations import Observations
from workbench.naming import check_names
from workbench.training import checkpoints, looking, loop
from workbench.training.devices import choose_device
from workbench.training.episode import Episode
from workbench.training.folder import RunFolder
from workbench.training.replay import GIB
from workbench.training.settings import FIXED, Settings, checked_number, preset_settings
from workbench.training.trainer import Trainer

Env = str | Callable[[], gym.Env]
Folder = str | os.PathLike[str]

_training_in: weakref.WeakValueDictionary[Path, "Experiment"] = weakref.WeakValueDictionary()


class Experiment:
    """A DreamerV3 agent, its environment and its replay.

    Args:
        env: An environment's name, or a function that makes a new environment at each call.
        preset: "quick", "paper", "atari100k" or "dmc_proprio".
        seed: Decides the first weights, the sampling and the environments' episodes.
        folder: Where the run is saved. If it holds this run already, the experiment carries on with it.
            Without a folder, nothing is written.
        env_options: For `make_env`, where `env` is a name.
        pixels: Learn from the rendered picture: short for `env_options={"pixels": True}`.
        encoder, decoder, extra_loss: Classes or functions that make your own parts; see docs/models.md.
        **settings: Any setting of docs/training.md, in place of the preset's.
    """

    def __init__(
        self,
        env: Env,
        preset: str = "quick",
        seed: int = 0,
        folder: Folder | None = None,
        *,
        env_options: Mapping[str, Any] | None = None,
        pixels: bool = False,
        encoder: Factory | None = None,
        decoder: Factory | None = None,
        extra_loss: Factory | None = None,
        **settings: Any,
    ) -> None:
        changes = {"seed": seed, **settings}
        given = preset_settings(preset, has_images=False).replace(changes)  # refuses bad settings early
        on_gpu = choose_device(given.device).type == "cuda"

        def choose(space: gym.Space) -> Settings:
            return preset_settings(preset, bool(Observations(space, given.key_kinds).images), on_gpu).replace(changes)

        options = {**(env_options or {}), **({"pixels": True} if pixels else {})}
        parts = {"encoder": encoder, "decoder": decoder, "extra_loss": extra_loss}
        self._open(env, options, folder, choose, parts, take_over=True)

    @classmethod
    def load(cls, folder: Folder, env: Env | None = None, *, replay: bool = True, **changes: Any) -> Self:
        """Open a saved run, to look at or to train further. `env` is needed if the run's was a function.

        `changes` are new values for settings; those that shaped the weights or replay are refused. A run with
        your own `encoder`, `decoder` or `extra_loss` needs them again here. With `replay=False`, this is a copy
        that has an empty replay and no folder.
        """
        index = RunFolder(folder).index
        if not index:
            raise FileNotFoundError(f"There is no saved run in {Path(folder).expanduser().resolve()}.")
        if env is None and index["env"]["name"] is None:
            raise ValueError("This run's environment was made by a function. Pass it again: load(folder, env=...).")
        parts = {name: changes.pop(name, None) for name in ("encoder", "decoder", "extra_loss")}
        if missing := [f"{name}=..." for name in index["parts"] if parts.get(name) is None]:
            raise ValueError(f"This run has parts of your own. Pass them again: load(folder, {', '.join(missing)}).")
        saved = Settings().replace(index["settings"])
        settings = saved.replace(changes if replay else {"replay_size": None, **changes})
        fixed = [name for name in FIXED if name != "replay_size" or (replay and index["replay"])]
        if refused := [name for name in fixed if getattr(settings, name) != getattr(saved, name)]:
            raise ValueError(f"A saved run cannot change {', '.join(refused)}. Start a new experiment for that.")
        name, options = index["env"]["name"], index["env"]["options"]
        if name is not None and isinstance(env, str) and resolve_name(env) != name:
            raise ValueError(f"This run is of {name}, not {env}. Leave env out, or start a new experiment.")
        self = cls.__new__(cls)
        env = name if env is None else env
        self._open(env, options if isinstance(env, str) else {}, folder, lambda _: settings, parts, replay=replay)
        if name is not None:  # a function that stands in for it leaves the record as it is
            self._source = index["env"]
        if not replay:
            self._folder = None
        return self

    def _open(
        self,
        env: Env,
        options: Mapping[str, Any] | None,
        folder: Folder | None,
        choose_settings: Callable[[gym.Space], Settings],
        parts: Mapping[str, Factory | None],
        take_over: bool = False,
        replay: bool = True,
    ) -> None:
        if isinstance(env, gym.Env) or not (isinstance(env, str) or callable(env)):
            raise TypeError(f"env must be a name or a function that makes a new environment, not {env!r}.")
        if options and not isinstance(env, str):
            raise ValueError(
                "pixels and env_options are for an environment given by name. Set them inside your function."
            )
        self._env = resolve_name(env) if isinstance(env, str) else env
        self._options = dict(options or {})
        self._source = {"name": self._env if isinstance(self._env, str) else None, "options": self._options}
        self._copies: dict[Path, RunFolder] = {}
        self._stopping, self._busy = threading.Event(), threading.RLock()
        self._training: threading.Thread | None = None
        self._envs: list[gym.Env] = []
        try:
            self._envs.append(self._make_env())
            settings = choose_settings(self._envs[0].observation_space).with_widths()
            self._envs.extend(self._make_env() for _ in range(settings.envs - 1))
            self._folder = None if folder is None else RunFolder(folder)
            self._trainer = Trainer(list(self._envs), settings, **{k: v for k, v in parts.items() if v is not None})
            if self._folder is not None:
                self._resume(self._folder, take_over, replay)
        except BaseException:
            self.close()
            raise

    def _resume(self, folder: RunFolder, take_over: bool, replay: bool) -> None:
        """With `take_over`, this must be the very same run, and it stops an earlier experiment that trains there."""
        earlier = _training_in.get(folder.path) if take_over else None
        ours, theirs = self._described(), folder.index if earlier is None else earlier._described()
        if theirs:
            checkpoints.check_same(ours if take_over else {k: ours[k] for k in ("parts", "spaces")}, theirs, folder)
        if earlier is not None:  # the cell that made it is being run again
            earlier.stop()
            self._folder = folder = RunFolder(folder.path)
        folder.check_usable()
        if folder.index:
            folder.read_whole(lambda: checkpoints.restore(self._trainer, folder, replay))

    def _described(self) -> dict[str, Any]:
        return checkpoints.describe(self._trainer, self._source)

    # What there is so far.

    @property
    def steps(self) -> int:
        """Actions taken in the training environments."""
        return self._trainer.steps

    @property
    def updates(self) -> int:
        return self._trainer.updates

    @property
    def metrics(self) -> pd.DataFrame:
        """One row per finished game, and one per `log_every` updates. Columns of the other kind are NaN."""
        table = pd.DataFrame(list(self._trainer.rows))
        return table.reindex(columns=list(dict.fromkeys(["step", "update", "seconds", "score", "length", *table])))

    @property
    def agent(self) -> Agent:
        return self._trainer.agent

    @property
    def settings(self) -> Settings:
        return self._trainer.settings

    def __repr__(self) -> str:
        observations, replay = self.agent.observations, self._trainer.replay
        keys = [f"{key.name} ({key.kind}, {'×'.join(map(str, key.shape))})" for key in observations.keys]
        parameters = sum(weight.numel() for weight in self._trainer.learner.weights.values())
        facts = {
            "reads": ", ".join(keys + [f"{name} (left out)" for name in observations.ignored]),
            "model": f"size {self.settings.size}, {parameters:,} parameters, on {self.agent.device}",
            "replay": f"up to {replay.capacity * self.settings.envs:,} steps, {replay.nbytes / GIB:.1f} GiB when full",
            "folder": "none, so nothing is saved" if self._folder is None else self._folder.path.name,
            "so far": self._trainer.status(),
        }
        name = self._env if isinstance(self._env, str) else getattr(self._env, "__name__", "a function")
        return "\n".join([f"Experiment on {name}", *(f"  {label:7} {text}" for label, text in facts.items())])

    # Training.

    def train(
        self,
        seconds: float | None = None,
        steps: int | None = None,
        updates: int | None = None,
        *,
        progress: bool = True,
        callback: Callable[[], object] | None = None,
    ) -> None:
        """Train this much more, up to the first limit reached, then save if there is a folder.

        An interrupt lets the current update finish, saves, and is then raised. `callback()` is called after every
        step and update; it may look at the experiment, `save` it or `stop` it.
        """
        if not self._envs:
            raise RuntimeError("This experiment is closed. Make a new one, or load it from its folder.")
        budget = loop.Budget(self._trainer, seconds=seconds, steps=steps, updates=updates)
        with self._exclusively(), loop.deferred_interrupt(self._stopping, self._trainer), self._saving_at_the_end():
            saved = time.monotonic()
            for _ in loop.turns(budget, self._stopping, progress):
                self._trainer.advance()
                if self._folder is not None and time.monotonic() - saved > self.settings.save_every:
                    self.save()
                    saved = time.monotonic()
                if callback is not None:
                    callback()

    def stop(self) -> None:
        """End a `train` that runs in another thread, and wait until it has saved. Safe to call at any time."""
        self._stopping.set()
        with self._busy:
            pass

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        if self._training is not None:
            raise RuntimeError("This experiment is training already. Press Stop, or call stop(), first.")
        with self._busy:
            self._training = threading.current_thread()
            self._stopping.clear()
            try:
                yield
            finally:
                self._training = None

    @contextlib.contextmanager
    def _saving_at_the_end(self) -> Iterator[None]:
        """Also after an error: neither a failing environment nor a refused update has touched the weights."""
        with contextlib.ExitStack() as cleanup:
            if self._folder is not None:
                cleanup.enter_context(self._folder.writing())
                _training_in[self._folder.path] = self
                cleanup.callback(_training_in.pop, self._folder.path)
            try:
                yield
            finally:
                self._trainer.log_updates()
                if self._folder is not None and self.steps:  # a run that never began claims no folder
                    self.save()

    # Looking. None of this changes what training does next.

    def policy(self, seed: int = 0) -> looking.Policy:
        """The agent for your own loop: `policy.reset()`, then `policy(observation)` for each action."""
        return looking.Policy(self.agent, _whole("seed", seed, 0))

    def evaluate(self, episodes: int = 10, seed: int = 0, *, max_steps: int = 27_000) -> np.ndarray:
        """The unclipped return of each of `episodes` whole games, each cut off after `max_steps`."""
        counts = _whole("episodes", episodes, 1), _whole("seed", seed, 0), _whole("max_steps", max_steps, 1)
        with contextlib.closing(self._make_env()) as env:
            return looking.evaluate(self.agent, env, *counts)

    def record(self, steps: int = 200, seed: int = 0, policy: str = "agent") -> Episode:
        """One episode, up to `steps` long, played by the "agent" or at "random"."""
        check_names("policy", [policy], ("agent", "random"))
        with contextlib.closing(self._make_env()) as env:
            player = self.agent if policy == "agent" else None
            return looking.record(player, env, _whole("steps", steps, 1), _whole("seed", seed, 0))

    def reconstruct(self, episode: Episode, seed: int = 0) -> Any:
        """What the model makes of each observation, like `episode.observations` in structure, dtype and units."""
        return looking.reconstruct(self.agent, _episode(episode), _whole("seed", seed, 0))

    def imagine(
        self, episode: Episode, start: int = 20, steps: int | None = None, actions: Any = None, seed: int = 0
    ) -> Episode:
        """Watch `episode` up to step `start`, then dream `steps` more: by default 15, or one for each of `actions`.

        The result begins with the reconstruction of step `start`. Without `actions`, the agent chooses them.
        """
        steps = None if steps is None else _whole("steps", steps, 1)
        start, seed = _whole("start", start, 0), _whole("seed", seed, 0)
        return looking.imagine(self.agent, _episode(episode), start, steps, actions, seed)

    # Keeping.

    def save(self, folder: Folder | None = None, *, replay: bool = True) -> None:
        """Save to the experiment's folder, or write or update a copy in `folder`, if you like without `replay`."""
        target = self._folder if folder is None else RunFolder(folder)
        if target is None:
            raise ValueError("This experiment has no folder. Give one: save('runs/name').")
        if self._folder is not None and target.path == self._folder.path:
            target = self._folder
            if not replay:
                raise ValueError("That would delete this run's replay. Save a copy: save('runs/copy', replay=False).")
        elif target.index and target.path not in self._copies:
            raise FileExistsError(f"{target.path} holds another run. Choose a new folder.")
        else:
            target = self._copies.setdefault(target.path, target)
        if self._training not in (None, threading.current_thread()):
            raise RuntimeError("This experiment is training in another thread. Press Stop, or call stop(), first.")
        with self._busy, target.writing():
            checkpoints.save(self._trainer, target, self._source, replay)

    def close(self) -> None:
        """Stop training and close the environments. The model can still be looked at and saved."""
        self.stop()
        while self._envs:
            self._envs.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _make_env(self) -> gym.Env:
        env = make_env(self._env, **self._options) if isinstance(self._env, str) else self._env()
        if not isinstance(env, gym.Env):
            raise TypeError(f"The env function must return a gymnasium.Env, not {env!r}.")
        if any(env.unwrapped is ours.unwrapped for ours in self._envs):
            raise ValueError("The env function returned the same environment twice. It must make a new one each time.")
        return env


def _whole(name: str, value: Any, least: int) -> int:
    return checked_number(name, value, int, (least, math.inf))


def _episode(value: Any) -> Episode:
    if not isinstance(value, Episode):
        raise TypeError(f"Expected an Episode, from record() or Episode(...), not {type(value).__name__}.")
    return value

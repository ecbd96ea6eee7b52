"""The one object that a notebook holds."""

import contextlib
import copy
import functools
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
import pandas as pd

from workbench import dream_env, inference, policies, rollouts
from workbench.checks import check_names, whole
from workbench.data import minari_data, recorded, team_runner
from workbench.data.episode import Episode, checked_episode
from workbench.data.replay import GIB
from workbench.envs import make_env, resolve_name
from workbench.envs.lanes import Lane
from workbench.envs.owner import Owner
from workbench.envs.team import Team
from workbench.models.actions import Actions
from workbench.models.agent import Agent
from workbench.models.grid import GridDynamics
from workbench.models.observations import Observations
from workbench.models.parts import PARTS, Factory
from workbench.models.rssm import State
from workbench.runs import checkpoints, opening, transfer
from workbench.runs.folder import INDEX, RunFolder
from workbench.training import advice, loop
from workbench.training.devices import choose_device
from workbench.training.footprint import check_fits
from workbench.training.keywords import spelt_out
from workbench.training.learner import trainable
from workbench.training.settings import UNSAVED, Settings, resolve_settings
from workbench.training.trainer import Trainer

Env = str | Callable[[], Any]  # the function makes a gymnasium.Env, a VectorEnv or a pettingzoo.ParallelEnv
Folder = str | os.PathLike[str]


@spelt_out
class Experiment:
    """A DreamerV3 agent, its environment and its replay.

    Args:
        env: An environment's name, or a function that makes a new environment at each call: Gymnasium's, a
            `VectorEnv`, or a PettingZoo parallel one (docs/teams.md).
        preset: "quick", "paper", "atari100k" or "dmc_proprio", which are DreamerV3, or "grid" for images.
        seed: Decides the first weights, the sampling and the environments' episodes.
        folder: Where the run is saved. If it holds this run already, the experiment carries on with it.
            Without a folder, nothing is written.
        env_options: For `make_env`, where `env` is a name.
        pixels: Learn from the rendered picture: short for `env_options={"pixels": True}`.
        init: The folder of another run. A new run starts from those of its weights that fit.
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
        init: Folder | None = None,
        **settings: Any,
    ) -> None:
        parts = {name: settings.pop(name, None) for name in PARTS}
        changes = {"seed": seed, **settings}
        given = resolve_settings(preset, changes)  # refuses bad settings early
        on_gpu = choose_device(given.device).type == "cuda"

        def choose(made: gym.Env | Team) -> Settings:
            space = made.observation_space
            kinds = team_runner.key_kinds(space, given.key_kinds) if isinstance(made, Team) else given.key_kinds
            continuous = not all(discrete for discrete, _ in Actions(made.action_space).components)
            seen = Observations(space, kinds)
            if isinstance(made, Lane):
                changes.setdefault("envs", made.lanes.count)
            traits = bool(seen.images), continuous, on_gpu, seen.vectors
            fresh = resolve_settings(preset, {**changes, "key_kinds": kinds}, *traits)
            return fresh if saved is None else opening.own_settings(saved.index, preset, changes, fresh)

        options = {**(env_options or {}), **({"pixels": True} if pixels else {})}
        saved = None if folder is None else RunFolder(folder)
        self._open(env, options, saved, choose, parts, take_over=True, usual=resolve_settings(preset, {}))
        self.trainer.call = {"preset": preset, "given": sorted(changes.keys() - UNSAVED)}
        if init is not None and not (saved and saved.index):
            with contextlib.ExitStack() as on_error:
                on_error.callback(self.close)
                self.trainer.began_from = transfer.take_what_fits(self.trainer, init)
                on_error.pop_all()

    @classmethod
    def load(
        cls,
        folder: Folder,
        env: Env | None = None,
        *,
        env_options: Mapping[str, Any] | None = None,
        update: int | None = None,
        replay: bool = True,
        salvage: bool = False,
        **changes: Any,
    ) -> Self:
        """Open a saved run, to look at or to train further. `env` is needed if the run's was a function.

        `changes` are new values for settings; those that shaped the weights or replay are refused. A run with
        parts of your own needs them again here. With `replay=False`, this is a copy
        that has an empty replay and no folder. With `salvage`, metrics files that cannot be read are left out.

        Another `env`, or other `env_options`, with the same spaces is a change of task, which the run records.
        `update` opens a snapshot that `keep_every` has kept, as a copy to look at.
        """
        saved, replay = RunFolder(folder), replay and update is None
        settings = opening.settings_to_load(saved, env, replay, changes)
        before, parts, self = saved.index["env"], {name: changes.get(name) for name in PARTS}, cls.__new__(cls)
        env = before["name"] if env is None else env
        same_name = isinstance(env, str) and before["name"] in (env, resolve_name(env))
        options = (before["options"] if same_name else {}) | dict(env_options or {})
        changed = changes.keys() - {*PARTS, *UNSAVED}
        usual = Settings().replace(saved.index["settings"]).with_widths() if changed else None
        self._open(env, options, saved, lambda _: settings, parts, False, replay, salvage, usual)
        self.trainer.call = opening.call_to_load(saved.index, settings)
        if before["name"] and not isinstance(env, str) and opening.stands_in(self._envs.training[0], before):
            self._source = before
        if (now := checkpoints.saved_env(self._source)) != before:
            self.trainer.changes.append({"step": self.steps, "update": self.updates, "env": [before, now]})
            self.trainer.collector.start_afresh()
        return self if update is None else self.at(update)

    def _open(
        self,
        env: Env,
        options: Mapping[str, Any],
        folder: RunFolder | None,
        choose_settings: Callable[[gym.Env | Team], Settings],
        parts: Mapping[str, Factory | None],
        take_over: bool = False,
        replay: bool = True,
        salvage: bool = False,
        usual: Settings | None = None,
    ) -> None:
        """With `usual` settings to compare with, an experiment that cannot fit in memory is refused."""
        if isinstance(env, gym.Env | gym.vector.VectorEnv) or not (isinstance(env, str) or callable(env)):
            raise TypeError(f"env must be a name or a function that makes a new environment, not {env!r}.")
        if options and not isinstance(env, str):
            raise ValueError(
                "pixels and env_options are for an environment given by name. Set them inside your function."
            )
        self._env = resolve_name(env) if isinstance(env, str) else env
        self._options = opening.env_options(self._env, options, folder)
        self._source: dict[str, Any] = {
            "name": self._env if isinstance(self._env, str) else None,
            "options": self._options,
        }
        self._is_snapshot = False
        self._advised: set[str] | None = set()  # what has been warned of; None while a panel shows it instead
        self._copies: dict[Path, RunFolder] = {}
        self._stopping, self._busy = threading.Event(), threading.RLock()
        self._training: threading.Thread | None = None
        make = functools.partial(make_env, self._env, **self._options) if isinstance(self._env, str) else self._env
        self._envs = Owner(make)
        try:
            self._envs.open(1)
            settings = choose_settings(self._envs.training[0])
            if usual is not None:
                check_fits(settings, usual, Observations(self._envs.training[0].observation_space, settings.key_kinds))
            self._envs.open(settings.envs, settings.env_workers, settings.env_timeout)
            own = {name: part for name, part in parts.items() if part is not None}
            self.trainer = Trainer(list(self._envs.training), settings, **own)
            if folder is not None:
                folder = opening.resume(self.trainer, folder, self._source, take_over, replay, salvage)
            self._home, self._folder = folder, folder if replay else None
        except BaseException:
            self.close()
            raise

    # What there is so far.

    @property
    def steps(self) -> int:
        """Steps of the training environments. In a team, all agents act in one step."""
        return self.trainer.steps

    @property
    def updates(self) -> int:
        """Updates of the weights so far."""
        return self.trainer.updates

    @property
    def metrics(self) -> pd.DataFrame:
        """One row per finished game, and one per `log_every` updates. Columns of the other kind are NaN."""
        table = pd.DataFrame(list(self.trainer.rows))
        return table.reindex(columns=list(dict.fromkeys(["step", "update", "seconds", "score", "length", *table])))

    @property
    def agent(self) -> Agent:
        """The networks, as one `torch.nn.Module`. Its `rssm` is the dynamics, whether the paper's or your own."""
        return self.trainer.agent

    @property
    def settings(self) -> Settings:
        """The settings in force, as attributes."""
        return self.trainer.settings

    @property
    def folder(self) -> Path | None:
        """Where the run is saved, if anywhere."""
        return None if self._folder is None else self._folder.path

    @property
    def is_behind(self) -> bool:
        """Whether another experiment, perhaps in another kernel, has since saved in this one's folder."""
        return self._folder is not None and (self._folder.path / INDEX).exists() and self._folder.has_moved_on()

    def __repr__(self) -> str:
        return f"{self.description()}\n  so far  {self.trainer.status()}"

    @property
    def title(self) -> str:
        name = self._env if isinstance(self._env, str) else getattr(self._env, "__name__", "a function")
        return f"Experiment on {name}"

    def description(self) -> str:
        observations, replay = self.agent.observations, self.trainer.replay
        keys = [f"{key.name} ({key.kind}, {'×'.join(map(str, key.shape))})" for key in observations.keys]
        parameters = sum(weight.numel() for weight in trainable(self.agent).values())
        team = self.trainer.team
        is_grid = isinstance(self.agent.rssm, GridDynamics)
        kind = "a grid of cells (not DreamerV3's RSSM)" if is_grid else f"size {self.settings.size}"
        facts = {
            **({"agents": f"{', '.join(map(str, team.names))}, sharing one model"} if team else {}),
            "reads": ", ".join(keys + [f"{name} (left out)" for name in observations.ignored]),
            "model": f"{kind}, {parameters:,} parameters, on {self.agent.device}",
            **({"yours": ", ".join(self.agent.own)} if self.agent.own else {}),
            **({"took": self.trainer.began_from} if self.trainer.began_from else {}),
            "replay": f"up to {replay.capacity * replay.streams:,} steps, {replay.nbytes / GIB:.1f} GiB when full",
            "folder": "none, so nothing is saved" if self._folder is None else self._folder.path.name,
        }
        return "\n".join([self.title, *(f"  {label:7} {text}" for label, text in facts.items())])

    # Training.

    def add_episodes(self, data: Episode | Iterable[Episode] | Folder) -> int:
        """Add recorded episodes to replay, all or none, and give their number of steps; see docs/recorded.md.

        `data` is an `Episode`, several, or a local Minari dataset: its id, its folder or a `MinariDataset`.
        """
        episodes: Any = minari_data.episodes(data, self.agent) if minari_data.is_dataset(data) else data
        self._check_not_training_elsewhere()

        def states(episode: Episode, seed: int) -> State:
            with inference.looking(self.agent, seed) as agent:
                return inference.observe(agent, episode, len(episode)).states

        listed, length = episodes if isinstance(episodes, Iterable) else [episodes], self.settings.batch_length
        with self._busy:  # an untrained model's states are of no use, and updates write them anyway
            return recorded.add_episodes(self.trainer.replay, listed, length, states if self.updates else None)

    def train(
        self,
        seconds: float | None = None,
        steps: int | None = None,
        updates: int | None = None,
        *,
        collect: bool = True,
        progress: bool = True,
        advise: bool = True,
        callback: Callable[[], object] | None = None,
    ) -> None:
        """Train this much more, up to the first limit reached, then save if there is a folder.

        An interrupt lets the current update finish, saves, and is then raised. `callback()` is called after every
        step and update; it may look at the experiment, `save` it or `stop` it. With `collect=False`, it only
        learns from what replay holds, and no environment is stepped.
        """
        if self._is_snapshot:
            raise RuntimeError("A snapshot is only to look at. To train from it, save(folder) and pass that as init=.")
        if not self._envs.training:
            raise RuntimeError("This experiment is closed. Make a new one, or load it from its folder.")
        if not collect and steps is not None:
            raise ValueError("With collect=False no steps are taken. Give updates= or seconds= instead.")
        if not collect and not self.trainer.replay.can_sample(length := self.settings.batch_length):
            raise ValueError(f"Replay holds no sequence of batch_length={length} steps. Call add_episodes() for more.")
        budget = loop.Budget(self.trainer, seconds=seconds, steps=steps, updates=updates)
        with self._exclusively(), loop.deferred_interrupt(self._stopping, self.trainer), self._saving_at_the_end():
            saved = time.monotonic()
            for _ in loop.turns(budget, self._stopping, progress):
                self._envs.holder = None
                before = self.steps, self.updates
                self.trainer.advance(collect)
                self._keep_records(*before, advise)
                if self._folder is not None and time.monotonic() - saved > self.settings.save_every:
                    self.save()
                    saved = time.monotonic()
                if callback is not None:
                    callback()

    def _keep_records(self, steps: int, updates: int, advise: bool) -> None:
        """Given the totals before the latest turn."""
        s = self.settings
        if s.eval_every and self.steps > steps and self.steps % s.eval_every == 0:
            self.trainer.log({"eval/score": float(self.evaluate(s.eval_episodes, seed=s.seed).mean())})
        if s.keep_every and self.updates > updates and self.updates % s.keep_every == 0:
            self.trainer.kept[self.updates] = transfer.snapshot(self.agent)
        if self.updates > updates and self.updates % advice.EVERY == 0 and advise and self._advised is not None:
            for name, sentence in advice.advice(self.trainer).items():
                if name not in self._advised:
                    self._advised.add(name)
                    warnings.warn(sentence, stacklevel=3)

    def stop(self, wait: bool = True) -> None:
        """End a `train` that runs in another thread, and `wait` until it has saved. Safe to call at any time."""
        self._stopping.set()
        with self._busy if wait else contextlib.nullcontext():
            pass

    def status(self) -> str:
        """The totals, and the mean score of the last few games."""
        return self.trainer.status()

    def advice(self) -> dict[str, str]:
        """What is going wrong now, as sentences by a name that stays the same."""
        return advice.advice(self.trainer)

    def _check_not_training_elsewhere(self) -> None:
        if self._training not in (None, threading.current_thread()):
            raise RuntimeError("This experiment is training in another thread. Press Stop, or call stop(), first.")

    def _interrupt_training(self) -> None:
        self._check_not_training_elsewhere()
        self.trainer.collector.start_afresh()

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
                cleanup.enter_context(opening.training_in(self._folder, self.trainer, self._source, self.stop))
            try:
                yield
            finally:
                self.trainer.log_updates()
                began = self.steps or self.trainer.replay.recorded
                if self._folder is not None and began:  # a run that never began claims no folder
                    self.save()

    # Looking. None of this changes what training does next, unless the environment can be opened only once.

    def policy(self, seed: int = 0, *, greedy: bool = False) -> policies.Policy:
        """The agent for your own loop: `policy.reset()`, then `policy(observation)` for each action.

        Call `policy(observation, info)` if `info` holds an `action_mask`. A team's takes and gives dicts by agent.
        If `greedy`, it takes the actor's likeliest action. `policy.observe(observation, action)` takes in what
        happened without acting, for a planner of your own.
        """
        team, seed = self.trainer.team, whole("seed", seed, 0)
        if team is None:
            return policies.Policy(self.agent, seed, greedy)
        return policies.TeamPolicy(self.agent, team, seed, greedy)

    def evaluate(
        self, episodes: int = 10, seed: int = 0, *, max_steps: int = 27_000, greedy: bool = False
    ) -> np.ndarray:
        """The unclipped return of each of `episodes` whole games, each cut off after `max_steps`.

        A team's return is the mean over its agents.
        """
        counts = whole("episodes", episodes, 1), whole("seed", seed, 0), whole("max_steps", max_steps, 1)
        with contextlib.closing(self._envs.visit(self._interrupt_training)) as env:
            return inference.evaluate(self.policy(seed, greedy=greedy), env, *counts)

    def record(self, steps: int = 200, seed: int = 0, policy: str = "agent", *, agent: Any = None) -> Episode:
        """One episode, up to `steps` long, played by the "agent" or at "random".

        In a team, it is the episode of the `agent` of that name, by default the first, and all follow `policy`.
        """
        check_names("policy", [policy], ("agent", "random"))
        steps, seed, team = whole("steps", steps, 1), whole("seed", seed, 0), self.trainer.team
        if agent is not None and (team is None or agent not in team.names):
            raise ValueError(f"There is no agent {agent!r}. " + (f"Choose from {team.names}." if team else "Omit it."))
        player = self.agent if policy == "agent" else None
        with contextlib.closing(self.make_env(agent, random=player is None)) as env:
            if team is None or agent is None:
                return inference.record(policies.agent_or_chance(player, env.action_space, seed), env, steps, seed)
            return inference.record(policies.members(player, team, seed)[agent], env, steps, seed)

    def reconstruct(self, episode: Episode, seed: int = 0) -> Any:
        """What the model makes of each observation, like `episode.observations` in structure, dtype and units."""
        with inference.looking(self.agent, seed) as agent:
            return inference.reconstruct(agent, checked_episode(episode))

    def imagine(
        self, episode: Episode, start: int = 20, steps: int | None = None, actions: Any = None, seed: int = 0
    ) -> Episode:
        """Watch `episode` up to step `start`, then dream `steps` more: by default 15, or one for each of `actions`.

        The result begins with the reconstruction of step `start`. Without `actions`, the agent chooses them.
        It is `terminated` if the model expects the episode to end at any of these steps.
        """
        steps = None if steps is None else whole("steps", steps, 1)
        with inference.looking(self.agent, seed) as agent:
            episode, start = checked_episode(episode), whole("start", start, 0)
            return inference.imagine(agent, episode, start, steps, actions, self.settings.discount)

    def encode(self, episode: Episode, seed: int = 0) -> np.ndarray:
        """The features of the model's whole state at each of the n + 1 observations: (n + 1, width)."""
        with inference.looking(self.agent, seed) as agent:
            return inference.observe(agent, checked_episode(episode), len(episode)).features.numpy(force=True)

    def rollout(
        self, source: Episode | policies.Policy, start: int | None = None, actions: Any = None, seed: int = 0
    ) -> rollouts.Future:
        """Predict what follows each of N sequences of H `actions`, shaped (N, H, ...) in the environment's units.

        They start from step `start` of an episode, by default its last, or from what a policy now believes. The result
        has `rewards`, `continues`, `values` and `features`: tensors, with gradients to actions that require them.
        """
        if actions is None:
            raise TypeError("Give the actions to try, as in rollout(episode, start=20, actions=candidates).")
        return rollouts.rollout(self.agent, source, start, actions, seed, self.settings.discount)

    def as_env(
        self, num_envs: int | None = None, *, max_steps: int | None = None, render_mode: str | None = "rgb_array"
    ) -> Any:
        """The model as a `gymnasium.Env` with the real one's spaces, or with `num_envs` as a `VectorEnv`.

        An episode starts from a real first observation. It ends where the model expects it to, or after `max_steps`,
        by default the real time limit.
        """
        check_names("render_mode", [render_mode or "rgb_array"], ["rgb_array"])
        rows, real = 1 if num_envs is None else whole("num_envs", num_envs, 1), self.make_env()
        limit = dream_env.time_limit(real, self._lengths) if max_steps is None else whole("max_steps", max_steps, 1)
        dreams = dream_env.Dreams(self.agent, real, rows, self.settings.discount, limit)
        return (dream_env.DreamEnv if num_envs is None else dream_env.DreamVectorEnv)(dreams, render_mode)

    def _lengths(self) -> list[int]:
        """Of the games so far, if any was cut off."""
        replay = self.trainer.replay
        slots = replay.slots(replay.oldest, replay.added)
        cut_off = replay.arrays["is_last"][slots] & ~replay.arrays["is_terminal"][slots]
        return [row["length"] for row in self.trainer.rows if "length" in row] if cut_off.any() else []

    @property
    def kept(self) -> list[int]:
        """The updates of which `keep_every` has kept a snapshot."""
        return sorted(self.trainer.kept)

    def at(self, update: int) -> Self:
        """This experiment as it was at one of the `kept` updates, to look at. It cannot be trained."""
        weights = transfer.kept_weights(self.trainer, self._home, update)
        then, trainer = copy.copy(self), copy.copy(self.trainer)
        trainer.agent, trainer.updates = copy.deepcopy(self.agent), int(update)
        trainer.agent.load_state_dict(weights, strict=False)  # a mask's head may be younger
        trainer.rows = [row for row in trainer.rows if row["update"] <= update]
        trainer.collector = copy.copy(trainer.collector)
        trainer.collector.steps = trainer.rows[-1]["step"] if trainer.rows else 0
        then.trainer, then._folder, then._is_snapshot = trainer, None, True
        return then

    # Keeping.

    def save(self, folder: Folder | None = None, *, replay: bool = True, compact: bool = False) -> None:
        """Save to the experiment's folder, or write or update a copy in `folder`, if you like without `replay`.

        A `compact` copy also leaves out the optimiser's state, and rounds the weights to float16.
        """
        replay = replay and not compact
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
        self._check_not_training_elsewhere()
        with self._busy, target.writing():
            checkpoints.save(self.trainer, target, self._source, replay and not self._is_snapshot, compact, self._home)

    def close(self) -> None:
        """Stop training and close the environments. The model can still be looked at and saved."""
        if not self._is_snapshot:  # which shares them with its experiment
            self.stop()
            self._envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def make_env(self, name: Any = None, random: bool = False) -> gym.Env:
        """An environment to look at, and then close. Of a team, it is the seat of one agent, by default the first."""
        if not isinstance(env := self._envs.visit(self._interrupt_training), Team):
            return env
        return policies.Seat(env, env.names[0] if name is None else name, None if random else self.agent)

"""Everything that changes as a run goes on, and the rule for what happens next: collect, or update."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from workbench.data.collector import Collector
from workbench.data.replay import Drawn, Replay
from workbench.envs.lanes import Lane
from workbench.envs.proxy import Pool, proxies
from workbench.envs.team import Team
from workbench.models.agent import Agent
from workbench.models.catalog import DreamerV3Catalog
from workbench.models.parts import Factory, warn_of_idle_hooks
from workbench.models.rng import Rng, as_global
from workbench.models.rssm import State
from workbench.models.running import running
from workbench.training.calibration import keep_calibrated
from workbench.training.devices import choose_device
from workbench.training.graphs import CudaGraphed
from workbench.training.learner import Learner, Result
from workbench.training.lookahead import RECENT_STEPS, recent_shape
from workbench.training.memory import keep_freed_memory
from workbench.training.rehearsal import rehearse
from workbench.training.settings import Settings


class Trainer:
    def __init__(self, envs: Sequence[gym.Env | Team], settings: Settings, **parts: Factory) -> None:
        """`parts` are the user's own, for `DreamerV3Catalog.build_agent`."""
        self.settings = settings
        self.team = envs[0] if isinstance(envs[0], Team) else None  # for its names and spaces
        device = choose_device(settings.device)
        weight_seed, sample_seed, replay_seed = np.random.SeedSequence(settings.seed).generate_state(3).tolist()
        catalog = DreamerV3Catalog(envs[0].observation_space, envs[0].action_space, settings.model_config())
        with as_global(torch.Generator().manual_seed(weight_seed)):
            self.agent = catalog.build_agent("torch", **parts).to(device)
        self.rng, self.learner = Rng(sample_seed, device), Learner(settings, device)
        streams = settings.envs * (len(self.team.names) if self.team else 1)
        self.learn: Callable[..., Result] = self.learner.update
        act: Callable[..., tuple[State, torch.Tensor]] = _act
        self.graphed = device.type == "cuda" and settings.graphs
        if self.graphed:
            self.learn, act = (CudaGraphed(function, self.rng.generator) for function in (self.learn, act))
        self.act = act
        self.draws_ahead = works_beside_host(device)
        if self.draws_ahead and not settings.env_workers and not isinstance(envs[0], Lane):
            envs = proxies(Pool(envs), envs)
        # Not a method: that would be a reference cycle, and a dropped experiment would keep its memory for long.
        choose = functools.partial(_choose, act, self.agent, self.rng, self.graphed and bool(self.agent.own))
        with running(self.agent, Rng(settings.seed, device), "look"):  # an initial state may be random
            self.replay = Replay(self.agent, streams, settings.replay_size, settings.batch_length, replay_seed)
            self.collector = Collector(envs, self.agent, self.replay, choose, settings.seed)
        rehearse(self.agent, settings)
        self.drawn: Drawn | None = None
        self.updates = 0
        self.seconds = 0.0
        self.owed = 0.0  # replayed steps that `train_ratio` asks for and no update has covered yet
        self.rows: list[dict[str, Any]] = []  # the metrics
        self.call: dict[str, Any] | None = None  # the "preset", and the names of the settings "given" beside it
        self.changes: list[dict[str, Any]] = []  # to the settings, as the run was loaded again
        self.kept: dict[int, bytes | None] = {}  # snapshots by update; None once the run's folder holds one
        self.began_from: str | None = None  # what `init` took
        self._unlogged: list[dict[str, float]] = []

    @property
    def steps(self) -> int:
        return self.collector.steps

    @property
    def update_due(self) -> bool:
        return self.owed >= self.settings.batch_size * self.settings.batch_length and self._ready

    @property
    def _ready(self) -> bool:
        filled = self.replay.added.sum() >= self.settings.prefill
        return bool(filled) and self.replay.can_sample(self.settings.batch_length)

    def status(self) -> str:
        """The totals, and the mean score of the last few games."""
        games = (row["score"] for row in reversed(self.rows) if "score" in row)
        scores = list(itertools.islice(games, 5))
        return f"{self.steps:,} steps, {self.updates:,} updates" + (f", score {np.mean(scores):.1f}" if scores else "")

    def advance(self, collect: bool = True) -> None:
        """One update if one is due, else one step of one environment. Without `collect`, an update that none owes."""
        started = time.perf_counter()
        try:
            self.update(collect) if not collect or self.update_due else self._collect()
        finally:
            self.seconds += time.perf_counter() - started

    def _collect(self) -> None:
        game = self.collector.step()
        if self._ready:
            self.owed += self.settings.train_ratio * self.collector.acted
        if game is not None:
            self.log(game.metrics())

    def draw(self) -> Drawn:
        s = self.settings
        drawn = self.replay.sample(s.batch_size, s.batch_length, s.ending_share, s.event_share, s.blind_share)
        if s.tries:
            recent = self.replay.recent(*recent_shape(s), RECENT_STEPS)
            drawn = drawn._replace(batch=drawn.batch._replace(recent=recent))
        return drawn

    def update(self, owed: bool = True) -> None:
        if self.agent.device.type == "cpu":
            keep_freed_memory()
        warn_of_idle_hooks(self.agent)
        if self.draws_ahead and owed:
            self.collector.prepare()  # now, since acting would have to wait for the update
        if self.drawn and self.drawn.batch.mask is None and self.replay.has_masks:  # the first has come since
            self.drawn = None
        shape = self.settings.batch_size, self.settings.batch_length
        drawn, self.drawn = self.drawn or self.draw(), None
        if self.settings.gain:
            keep_calibrated(self.agent, self.replay, drawn.batch.observation, self.updates, self.settings.rescale)
        try:
            self.learner.applying = self.graphed  # a graph cannot be stopped half-way
            recorded = self.settings.compile or self.graphed and bool(self.agent.own)
            with running(self.agent, self.rng, "learn", recorded) as agent:
                result = self.learn(agent, drawn.batch)
            try:
                if self.draws_ahead:
                    self.drawn = self.draw()
                    self.learner.applying = False  # an environment may hang, and the update is counted even so
                    self.collector.step_ahead()
            finally:
                self.learner.applying = True
                self._count(result, drawn, math.prod(shape) * owed)
        finally:
            self.learner.applying = False

    def _count(self, result: Result, drawn: Drawn, paid: float) -> None:
        """This waits for the device."""
        metrics = dict(zip(result.names, result.metrics.tolist(), strict=True))
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise FloatingPointError(
                f"Update {self.updates + 1}, at step {self.steps}, gave NaN or inf in {', '.join(broken)}. "
                "It was not applied. A lower lr may help."
            )
        self.replay.refresh(drawn, result.states)
        self.updates += 1
        self.owed -= paid
        self._unlogged.append(metrics)
        if self.updates % self.settings.log_every == 0:
            self.log_updates()

    def log_updates(self) -> None:
        """Add a row with the means over the updates since the last such row."""
        if pending := self._unlogged:
            self.log({name: sum(row[name] for row in pending) / len(pending) for name in pending[0]})
            self._unlogged = []

    def log(self, values: dict[str, Any]) -> None:
        self.rows.append({"step": self.steps, "update": self.updates, "seconds": self.seconds, **values})


def works_beside_host(device: torch.device) -> bool:
    """Then the host gathers the next batch and steps the environments while the device updates."""
    return device.type == "cuda"


def _choose(act: Callable[..., Any], agent: Agent, rng: Rng, recorded: bool, *step: Any) -> tuple[State, torch.Tensor]:
    with running(agent, rng, "act", recorded) as ready:
        return act(ready, *step)


@torch.no_grad()
def _act(agent: Agent, *step: Any) -> tuple[State, torch.Tensor]:
    return agent.act(*step)

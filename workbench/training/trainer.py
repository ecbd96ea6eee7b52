"""Everything that changes as a run goes on, and the rule for what happens next: collect, or update."""

import itertools
import math
import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from workbench.models.catalog import DreamerV3Catalog
from workbench.models.custom import Factory
from workbench.models.distributions import Sampler
from workbench.naming import check_names
from workbench.training.collector import Collector
from workbench.training.learner import Learner
from workbench.training.memory import keep_freed_memory
from workbench.training.replay import Replay
from workbench.training.settings import Settings

CALIBRATION_STEPS = 1000


def choose_device(name: str) -> torch.device:
    check_names("device", [name.partition(":")[0]], ("auto", "cpu", "cuda"), {"gpu": "cuda"})
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={name!r} was asked for, but PyTorch finds no CUDA device here. Use device='cpu'.")
    return device


class Trainer:
    def __init__(self, envs: list[gym.Env], settings: Settings, **parts: Factory) -> None:
        """`parts` are the user's own, for `DreamerV3Catalog.build_agent`."""
        self.settings, self.parts = settings, list(parts)
        device = choose_device(settings.device)
        weight_seed, sample_seed, replay_seed = np.random.SeedSequence(settings.seed).generate_state(3).tolist()
        catalog = DreamerV3Catalog(envs[0].observation_space, envs[0].action_space, settings.model_config())
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(weight_seed)
            self.agent = catalog.build_agent("torch", **parts).to(device)
        self.sampler = Sampler(sample_seed, device)
        self.learner = Learner(self.agent, settings, self.sampler)
        self.replay = Replay(self.agent, settings, replay_seed)
        self.collector = Collector(envs, self.agent, self.replay, self.sampler, settings.seed)
        self.updates = 0
        self.applying = False  # whether the weights are between two updates right now
        self.seconds = 0.0
        self.owed = 0.0  # replayed steps that `train_ratio` asks for and no update has covered yet
        self.rows: list[dict[str, Any]] = []  # the metrics
        self.changes: list[dict[str, Any]] = []  # to the settings, as the run was loaded again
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

    def advance(self) -> None:
        """One update if one is due, else one step of one environment."""
        started = time.perf_counter()
        try:
            self._update() if self.update_due else self._collect()
        finally:
            self.seconds += time.perf_counter() - started

    def _collect(self) -> None:
        game = self.collector.step()
        if self._ready:
            self.owed += self.settings.train_ratio
        if game is not None:
            self._log({"score": game.score, "length": game.length})

    def _update(self) -> None:
        if self.agent.device.type == "cpu":
            keep_freed_memory()
        if not self.updates and self.settings.gain:
            streams, positions = self.replay.slots(self.replay.oldest, self.replay.added)
            spread = slice(None, None, max(1, len(streams) // CALIBRATION_STEPS))
            self.agent.calibrate(self.replay.observations((streams[spread], positions[spread])))
        batch, slots = self.replay.sample(self.settings.batch_size, self.settings.batch_length)
        buffers = [(buffer, buffer.clone()) for part in self.agent.own_parts for buffer in part.buffers()]
        update = self.learner.propose(batch)
        tensors = update.metrics()
        metrics = dict(zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True))
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            for buffer, before in buffers:  # such as a batch norm's, which the forward pass has changed
                buffer.copy_(before)
            raise FloatingPointError(
                f"Update {self.updates + 1}, at step {self.steps}, gave NaN or inf in {', '.join(broken)}. "
                "It was not applied. A lower lr may help."
            )
        self.applying = True
        self.learner.apply(update)
        self.replay.store_states(slots, update.losses.states)
        self.updates += 1
        self.owed -= self.settings.batch_size * self.settings.batch_length
        self.applying = False
        self._unlogged.append(metrics)
        if self.updates % self.settings.log_every == 0:
            self.log_updates()

    def log_updates(self) -> None:
        """Add a row with the means over the updates since the last such row."""
        if pending := self._unlogged:
            self._log({name: sum(row[name] for row in pending) / len(pending) for name in pending[0]})
            self._unlogged = []

    def _log(self, values: dict[str, Any]) -> None:
        self.rows.append({"step": self.steps, "update": self.updates, "seconds": self.seconds, **values})

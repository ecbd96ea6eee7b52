"""Everything that changes as a run goes on, and the rule for what happens next: collect, or update."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from workbench.data.collector import Collector, arrays
from workbench.data.replay import Drawn, Replay
from workbench.envs.wrappers import Values
from workbench.models.base import Model
from workbench.models.nested import prefixed, under
from workbench.models.rng import Rng
from workbench.models.sequences import State
from workbench.training.devices import is_async_device, keep_freed_memory
from workbench.training.explorers import explore
from workbench.training.graphs import CudaGraphed
from workbench.training.learner import Learner, Result

LAST_GAMES = 10  # that a score is the mean of
COUNTERS = ("updates", "seconds", "pending_replay_steps")


def seeds(seed: int) -> list[int]:
    """Of the first weights, of the model's sampling, and of replay's."""
    return np.random.SeedSequence(seed).generate_state(3).tolist()


class Trainer:
    def __init__(self, model: Model, vector: VectorEnv | None, players: int, statistics: Values) -> None:
        """Each row of the `vector` has that many `players`. Without one, only what replay holds can be learnt."""
        self.model, self.settings, device = model, model.settings, model.device
        _, sample_seed, replay_seed = seeds(self.settings.seed)
        self.rng, self.learner = Rng(sample_seed, device), Learner(model)
        self.learn: Callable[..., Result] = self.learner.update
        chances = torch.tensor([play[1:] for play in self.settings.random_play(players)], device=device)
        self.act: Callable[..., tuple[State, torch.Tensor]] = functools.partial(_act, chances)
        if device.type == "cuda" and self.settings.graphs:
            self.learn, self.act = (CudaGraphed(function, self.rng.generator) for function in (self.learn, self.act))
        self.draws_ahead = is_async_device(device)
        # Not a method: that would be a reference cycle, and a dropped experiment would keep its memory for long.
        choose = functools.partial(_choose, self.act, model, self.rng)
        with Rng(self.settings.seed, device).active(model.own_parts):  # an initial state may be random
            self.replay = Replay(model, self.settings.envs * players, replay_seed)
            self.collector = Collector(vector, self.replay, choose, statistics)
        self.drawn: Drawn | None = None  # the next batch, if it was drawn ahead
        self.updating = False  # for as long as an interrupt has to wait
        self.updates, self.seconds = 0, 0.0
        self.pending_replay_steps = 0.0  # that `train_ratio` asks for and no update has covered yet
        self.rows: list[dict[str, Any]] = []  # the metrics
        self._unlogged: list[dict[str, float]] = []

    @property
    def steps(self) -> int:
        return self.collector.steps

    @property
    def update_due(self) -> bool:
        return self.pending_replay_steps >= self.settings.batch_size * self.settings.batch_length and self._ready

    @property
    def _ready(self) -> bool:
        filled = self.replay.added.sum() >= self.settings.prefill
        return bool(filled) and self.replay.can_sample(self.settings.batch_length)

    def status(self) -> str:
        games = (row["score"] for row in reversed(self.rows) if "score" in row)
        scores = list(itertools.islice(games, LAST_GAMES))
        steps, updates = (
            f"{n:,} {word}{'s' * (n != 1)}" for n, word in [(self.steps, "step"), (self.updates, "update")]
        )
        if not self.steps and (loss := next((row["val/loss"] for row in reversed(self.rows) if "val/loss" in row), 0)):
            return f"{updates}, held-out loss {loss:.3g}"
        return f"{steps}, {updates}" + (f", score {np.mean(scores):.1f}" if scores else "")

    def advance(self, collect: bool = True) -> None:
        """One update if one is due, else one step of one environment. Without `collect`, an update in any case."""
        started = time.perf_counter()
        try:
            self.update(collect) if not collect or self.update_due else self._collect()
        finally:
            self.seconds += time.perf_counter() - started

    def _collect(self) -> None:
        acted, game = self.collector.step()
        if self._ready:
            self.pending_replay_steps += self.settings.train_ratio * acted
        if game is not None:
            self.log(game)

    def update(self, collecting: bool = True) -> None:
        """Draw a batch, learn from it, and count that. While a GPU learns, the host draws and collects for the next."""
        model, settings = self.model, self.settings
        if model.device.type == "cpu":
            keep_freed_memory()
        if self.draws_ahead and collecting:
            self.collector.choose()  # now, since acting would have to wait for the update
        if self.drawn and self.drawn.batch.mask is None and self.replay.has_masks:  # the first has come since
            self.drawn = None
        with self._uninterrupted():
            drawn, self.drawn = self.drawn or model.sample(self.replay), None
            model.calibrate(self.replay, drawn.batch, self.updates)
            with self.rng.active(model.own_parts, training=True, lend=settings.compile):
                result = self.learn(model, drawn.batch)
            try:
                self.drawn = model.sample(self.replay) if self.draws_ahead else None
                if self.draws_ahead and collecting:
                    with self._uninterrupted(False):  # an environment may hang
                        self.collector.play()
            finally:
                self._count(result, drawn, settings.batch_size * settings.batch_length * collecting)

    @contextlib.contextmanager
    def _uninterrupted(self, updating: bool = True) -> Iterator[None]:
        before, self.updating = self.updating, updating
        try:
            yield
        finally:
            self.updating = before

    def _count(self, result: Result, drawn: Drawn, replayed: float) -> None:
        """This waits for the device."""
        metrics = dict(zip(result.names, result.metrics.tolist(), strict=True))
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise FloatingPointError(
                f"Update {self.updates + 1}, at step {self.steps}, gave NaN or inf in {', '.join(broken)}. "
                "It was not applied. A lower lr may help."
            )
        self.replay.refresh(drawn, result.states)
        self.updates += 1
        self.pending_replay_steps -= replayed
        self._unlogged.append(metrics)
        if self.updates % self.settings.log_every == 0:
            self.log_updates()

    def log_updates(self) -> None:
        """Add a row with the means over the updates since the last such row."""
        if pending := self._unlogged:
            self.log({name: sum(row[name] for row in pending) / len(pending) for name in pending[0]})
            self._unlogged = []

    def log(self, values: dict[str, Any]) -> None:
        self.rows.append(self.totals() | {"seconds": self.seconds} | values)

    def has_logged(self, *names: str) -> bool:
        """Whether any of these has a row since the latest update."""
        latest = itertools.takewhile(lambda row: row["update"] == self.updates, reversed(self.rows))
        return any(name in row for row in latest for name in names)

    def totals(self) -> dict[str, Any]:
        return {"step": self.steps, "update": self.updates}

    def state_dict(self, replay: bool = True, compact: bool = False) -> dict[str, Any]:
        """Arrays, and values that JSON can hold. Replay's arrays and the `rows` are left to be saved in increments."""
        state = prefixed("counters", {name: getattr(self, name) for name in ("steps", *COUNTERS)})
        state |= prefixed("agent", self.weights(half=compact)) | prefixed("sampler", self.rng.state_dict())
        for row, statistics in enumerate(self.collector.statistics):
            if not any(np.isnan(value).any() for value in statistics.values()):  # one NaN would spoil the run for good
                state |= prefixed(f"statistics/{row}", statistics)
        if not compact:
            state |= prefixed("optimizer", self.learner.optimizer.state_dict())
        if replay:
            state |= prefixed("collector", self.collector.state_dict()) | prefixed("replay", self.replay.state_dict())
        return state

    def load_state_dict(self, state: Mapping[str, Any], replay: bool = True) -> None:
        try:
            self.model.load_state_dict(under("agent", state))
        except RuntimeError as error:
            raise ValueError(f"The saved weights do not fit. Pass parts like the saved ones. {error}") from None
        self.rng.load_state_dict(under("sampler", state))
        self.learner.optimizer.load_state_dict(under("optimizer", state))
        self.collector.steps = state["counters/steps"]
        self.updates, self.seconds, self.pending_replay_steps = (state[f"counters/{name}"] for name in COUNTERS)
        for row, fresh in enumerate(self.collector.statistics):
            self.collector.statistics[row] = fresh | arrays(under(f"statistics/{row}", state))
        if replay:
            self.collector.load_state_dict(under("collector", state))
            self.replay.load_state_dict(under("replay", state))

    def weights(self, half: bool = False) -> dict[str, torch.Tensor]:
        """The model's state, with its parameters in float16 if `half`."""
        halved = {name: weight.detach().half() for name, weight in self.model.named_parameters() if half}
        return self.model.state_dict() | halved


def _choose(act: Callable[..., Any], model: Model, rng: Rng, *step: Any) -> tuple[State, torch.Tensor]:
    with rng.active(model.own_parts):
        return act(model, *step)


@torch.no_grad()
def _act(
    chances: torch.Tensor, model: Model, state: State, last: Any, packed: Any, is_first: Any, mask: Any
) -> tuple[State, torch.Tensor]:
    state, chosen = model.act(state, last, packed, is_first, mask)
    return state, explore(model, chances, chosen, last, is_first, mask)

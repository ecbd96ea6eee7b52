"""Stepping the environments with the model, into replay."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from workbench.data.replay import Replay
from workbench.data.vectors import PackedVector, Record, Report
from workbench.envs.wrappers import Values
from workbench.models.base import each
from workbench.models.nested import prefixed, under

LONGEST_GAME = 27_000  # steps that a resumed run plays again, which is a whole game of Atari
OPENING_STEPS, OPENING_TRIES = 200, 3  # of each environment's first game, by which a changed task is told


class Collector:
    """In a round, the model chooses all actions in one batch, and the `vector` of data/vectors.py takes one step.

    Its rows then enter replay one at a time, so that updates and limits can fall between any two.
    """

    def __init__(self, vector: VectorEnv | None, replay: Replay, act: Callable[..., Any], statistics: Values) -> None:
        """`act` is the model's, under the random stream of training. `statistics` are those of a new environment."""
        self.vector, self.replay, self.act, model = vector, replay, act, replay.model
        self.count, self.seed = model.settings.envs, model.settings.seed
        self.players = replay.streams // self.count
        self.steps = 0  # of the environments
        self.state = each(model.first_state(replay.streams), torch.Tensor.detach)
        self.actions = torch.zeros(replay.streams, model.actions.width)
        self.statistics = [statistics] * self.count  # of each environment's wrappers
        self.openings: list[tuple[Record, list[np.ndarray]]] = [(Record(), [])] * self.count
        self._acting = np.zeros((self.count, self.players), bool)
        self.start_afresh()

    def start_afresh(self) -> None:
        """The episodes under way count as truncated, and the next step begins new ones."""
        self.records = [Record()] * self.count
        self.histories: list[list[np.ndarray]] = [[] for _ in range(self.count)]  # the actions of each game
        self.turn, self.chosen = 0, False  # the row that enters next; whether `actions` are this round's
        self._results: Any = None  # of this round's step
        self._started = False  # whether the environments are where the records say

    def step(self) -> tuple[int, dict[str, float] | None]:
        """One step of one environment. Gives how many players acted, and the metrics of a game that it finished."""
        self.play()
        (steps, reports), row = self._results, self.turn
        if len(self.histories[row]) <= LONGEST_GAME:
            self.histories[row].append(self._actions()[row].copy())
        self._enter(row, steps, reports[row])
        self._extend_opening(row)
        acted = int((steps["present"][row] & ~steps["is_first"][row]).sum())
        self.steps, self.turn = self.steps + bool(acted), (row + 1) % self.count
        if not self.turn:
            self.chosen, self._results = False, None
        game, settings = reports[row].metrics, self.replay.model.settings
        if game and row >= self.count - settings.explorers - settings.lapsing:
            kind = "explorer" if row >= self.count - settings.explorers else "lapsing"
            game = {f"{kind}/{name}": game[name] for name in ("score", "length")}
        return acted, game

    def choose(self) -> None:
        """Choose the actions of this round, unless that is done."""
        with self._afresh_on_error():
            if not self._started and self.records[0].seed is not None:
                self._catch_up()
            if not self.chosen:
                self._begin_episodes()
                self._choose_actions()

    def play(self) -> None:
        """Take the step of this round, unless that is done."""
        if self._results is None:
            self.choose()
            with self._afresh_on_error():
                self._results = self._results or self._step()

    def task_has_changed(self, opens_only_once: Callable[[], bool]) -> bool:
        """Catch up with a loaded run now. If that fails, do its first games go another way, and the same each time?

        Those began from a seed, so even an environment with randomness of its own may repeat them. One that never
        repeats a game, or is a robot or a user's vector, counts as unchanged.
        """
        if isinstance(self.vector, PackedVector) or not all(actions for _, actions in self.openings):
            return False
        if opens_only_once() or self.records[0].seed is None:
            return False
        self._started = self._repeat_games()
        if self._started:
            return False
        self._results, tries = None, set()
        for _ in range(OPENING_TRIES):
            tries.add(tuple(report.record.checksum for report in self._reset(options={"games": self.openings})[1]))
            if len(tries) > 1 or tries == {tuple(record.checksum for record, _ in self.openings)}:
                return False
        return True

    def state_dict(self) -> dict[str, Any]:
        state = {"turn": self.turn, "chosen": self.chosen, "actions": self.actions} | prefixed("state", self.state)
        state |= _games_state(list(zip(self.records, self.histories, strict=True)))
        return state | prefixed("openings", _games_state(self.openings))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The environments catch up when they are first stepped."""
        saved = under("state", state)
        if each(saved, torch.Tensor.size) != each(self.state, torch.Tensor.size):  # type: ignore[arg-type]
            raise ValueError(f"The saved states {list(saved)} do not fit the model's. Pass parts like the saved ones.")
        self.state = {name: saved[name].to(self.replay.device) for name in self.state}
        self.turn, self.chosen, self.actions = state["turn"], state["chosen"], state["actions"]
        self.records, self.histories = map(list, zip(*self._games_of(state), strict=True))
        self.openings = self._games_of(under("openings", state)) or self.openings

    def _games_of(self, state: Mapping[str, Any]) -> list[tuple[Record, list[np.ndarray]]]:
        return [
            (
                Record(statistics=arrays(under(f"statistics/{row}", state)), **game),
                list(state[f"game/{row}"].numpy().reshape(-1, *self._actions().shape[1:])),
            )
            for row, game in enumerate(state.get("games", ()))
        ]

    def _extend_opening(self, row: int) -> None:
        (opening, actions), record, history = self.openings[row], self.records[row], self.histories[row]
        goes_on = opening.in_episode and opening.seed == record.seed
        if (goes_on or self.steps < self.count) and len(actions) + 1 == len(history) <= OPENING_STEPS:
            self.openings[row] = record, list(history)

    @contextlib.contextmanager
    def _afresh_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.start_afresh()
            if type(error) is ValueError:
                raise ValueError(f"At step {self.steps}: {error}") from error
            error.add_note(f"Training stopped at step {self.steps}. The weights are good, and it can go on.")
            raise

    def _actions(self) -> np.ndarray:
        return self.actions.numpy().reshape(self.count, self.players, -1)

    def _reset(self, **keywords: Any) -> tuple[Any, Any]:
        assert self.vector is not None
        steps, infos = self.vector.reset(**keywords)
        return steps, infos["report"]

    def _step(self) -> tuple[Any, Any]:
        assert self.vector is not None
        steps, *_, infos = self.vector.step(self._actions())
        return steps, infos["report"]

    def _begin_episodes(self) -> None:
        if not (ended := np.array([not record.in_episode for record in self.records])).any():
            return
        # The step count keeps a run that had to start afresh from repeating its first episodes.
        sequences = (np.random.SeedSequence([self.seed, row, self.steps]) for row in range(self.count))
        seeds = [int(one.generate_state(1)[0] >> 1) for one in sequences]
        if self._started:
            steps, reports = self._reset(seed=seeds, options={"reset_mask": ended})
        else:
            games: Any = [(Record(seed, None, x), []) for seed, x in zip(seeds, self.statistics, strict=True)]
            steps, reports = self._reset(options={"games": games})
        self._started = True
        for row in np.flatnonzero(ended).tolist():
            self._enter(row, steps, reports[row])

    def _choose_actions(self) -> None:
        replay, newest = self.replay, self.replay.newest()
        is_first, packed = torch.from_numpy(replay.arrays["is_first"][newest]), replay.observations(newest)
        self.state, actions = self.act(self.state, self.actions, packed, is_first, replay.masks(newest))
        self.actions, self.chosen = actions.cpu(), True
        replay.store_states(newest, self.state, self._acting.ravel())  # the rows of absent players mean nothing

    def _enter(self, row: int, steps: dict[str, np.ndarray], report: Report) -> None:
        for player in np.flatnonzero(steps["present"][row]).tolist():
            self.replay.add(row * self.players + player, {name: field[row, player] for name, field in steps.items()})
        self._acting[row] = steps["present"][row] & ~steps["is_last"][row]
        self.records[row], self.statistics[row] = report.record, report.statistics
        if not report.length:
            self.histories[row] = []

    def _catch_up(self) -> None:
        self._started = self._repeat_games()
        if not self._started:
            self.start_afresh()
            warnings.warn(
                "The environment did not repeat the episode that was under way when this run was saved. It has "
                "randomness or memory besides its np_random, or is a vector environment, or the game is over "
                f"{LONGEST_GAME:,} steps long. That episode ends as truncated, and a new one starts.",
                stacklevel=2,
            )

    def _repeat_games(self) -> bool:
        """Says whether they went the same way. A round under way is played again from its start."""
        if max(map(len, self.histories)) > LONGEST_GAME:
            return False
        games = [
            (record._replace(in_episode=True), history[:-1]) if row < self.turn else (record, history)
            for row, (record, history) in enumerate(zip(self.records, self.histories, strict=True))
        ]
        steps, reports = self._reset(options={"games": games})
        self._acting = steps["present"] & ~steps["is_last"]
        if self.turn and all(report.record.in_episode for report in reports):
            self._results = self._step()
            reports = [*self._results[1][: self.turn], *reports[self.turn :]]
        pairs = zip(self.records, (report.record for report in reports), strict=True)
        return all((old.checksum, old.in_episode) == (new.checksum, new.in_episode) for old, new in pairs)


def _games_state(games: list[tuple[Record, list[np.ndarray]]]) -> dict[str, Any]:
    state: dict[str, Any] = {"games": []}
    for row, (record, actions) in enumerate(games):
        state["games"].append({name: x for name, x in record._asdict().items() if name != "statistics"})
        state |= prefixed(f"statistics/{row}", record.statistics) | {f"game/{row}": np.array(actions, np.float32)}
    return state


def arrays(tensors: Mapping[str, torch.Tensor]) -> Values:
    return {name: value.numpy() for name, value in tensors.items()}

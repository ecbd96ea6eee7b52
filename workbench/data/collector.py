"""Stepping the environments with the model, into replay."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from workbench.data.replay import Replay
from workbench.data.vectors import PackedVector, Record, Report
from workbench.envs.wrappers import Values
from workbench.models.nested import prefixed, under
from workbench.models.sequences import each

LONGEST_GAME = 27_000  # steps that a resumed run plays again, which is a whole game of Atari
CHECKED_GAMES = 4  # of each kind, which are played again to tell a changed task
TRIES = 3  # in which a saved game must go another way, and the same each time, for the task to count as changed

Game = tuple[Record, list[np.ndarray]]  # how it began and where it got to, and its actions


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
        kinds = [play.name for play in model.settings.random_play(self.players)]
        self._kinds = [""] * (replay.streams - len(kinds)) + kinds  # under which each player's games are logged
        self._acting = np.zeros((self.count, self.players), bool)
        self.start_afresh()

    def start_afresh(self) -> None:
        """The episodes under way count as truncated, and the next step begins new ones."""
        self.records = [Record()] * self.count
        self.histories: list[list[np.ndarray]] = [[] for _ in range(self.count)]  # the actions of each game
        self.openings: list[Game] = [(Record(), []) for _ in range(self.count)]  # each environment's first game
        self.best: list[Game] = [(Record(), [])] * self.count  # and its best, which meets what random play does not
        self.best_scores: list[float | None] = [None] * self.count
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
        self._remember_game(row, game := reports[row].metrics)
        acted = int((steps["present"][row] & ~steps["is_first"][row]).sum())
        self.steps, self.turn = self.steps + bool(acted), (row + 1) % self.count
        if not self.turn:
            self.chosen, self._results = False, None
        if game and (kind := self._kinds[row * self.players]):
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
        """Whether the saved games of a loaded run now go another way, and the same each time.

        The first ones began from a seed, so even an environment with randomness of its own may repeat them. The best
        ones count only if a later game under way does repeat. An environment that never repeats a game, or is a robot
        or a user's vector, counts as unchanged.
        """
        if isinstance(self.vector, PackedVector) or not all(actions for _, actions in self.openings):
            return False
        if opens_only_once() or self.records[0].seed is None:
            return False
        if self._goes_another_way(self.openings, range(self.count)):
            return True
        under_way = list(zip(self.records, self.histories, strict=True))
        later = [row for row, (record, actions) in enumerate(under_way) if record.random and actions]
        scores = {row: score for row, score in enumerate(self.best_scores) if score is not None}
        repeats = any(old == new for old, new in self._play_again(under_way, later))
        return repeats and self._goes_another_way(self.best, sorted(scores, key=lambda row: -scores[row]))

    def _goes_another_way(self, games: list[Game], rows: Sequence[int]) -> bool:
        ends = self._play_again(games, rows)
        differs = any(old != new for old, new in ends)
        return differs and all(self._play_again(games, rows) == ends for _ in range(TRIES - 1))

    def _play_again(self, games: list[Game], rows: Sequence[int]) -> list[list[tuple[int, bool]]]:
        """How the games of the first few `rows` ended then, and how they do now."""
        rows = rows[:CHECKED_GAMES]
        chosen = [game if row in rows else (self.openings[row][0], []) for row, game in enumerate(games)]
        reports = self._reset(options={"games": chosen})[1]
        return [[(x.checksum, x.in_episode) for x in (games[row][0], reports[row].record)] for row in rows]

    def state_dict(self) -> dict[str, Any]:
        state = {"turn": self.turn, "chosen": self.chosen, "actions": self.actions} | prefixed("state", self.state)
        state |= _games_state(list(zip(self.records, self.histories, strict=True)))
        state |= prefixed("openings", _games_state(self.openings)) | prefixed("best", _games_state(self.best))
        return state | {"best_scores": self.best_scores}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The environments catch up when they are first stepped."""
        saved = under("state", state)
        if each(saved, torch.Tensor.size) != each(self.state, torch.Tensor.size):  # type: ignore[arg-type]
            raise ValueError(f"The saved states {list(saved)} do not fit the model's. Pass parts like the saved ones.")
        self.state = {name: saved[name].to(self.replay.device) for name in self.state}
        self.turn, self.chosen, self.actions = state["turn"], state["chosen"], state["actions"]
        self.records, self.histories = map(list, zip(*self._games_of(state), strict=True))
        self.openings = self._games_of(under("openings", state)) or self.openings
        self.best = self._games_of(under("best", state)) or self.best
        self.best_scores = list(state.get("best_scores", self.best_scores))

    def _games_of(self, state: Mapping[str, Any]) -> list[Game]:
        return [
            (
                Record(statistics=arrays(under(f"statistics/{row}", state)), **game),
                list(state[f"game/{row}"].numpy().reshape(-1, *self._actions().shape[1:])),
            )
            for row, game in enumerate(state.get("games", ()))
        ]

    def _remember_game(self, row: int, metrics: dict[str, float] | None) -> None:
        (opening, actions), record, history = self.openings[row], self.records[row], self.histories[row]
        if len(history) > LONGEST_GAME:
            return
        goes_on = opening.in_episode and opening.seed == record.seed
        if (goes_on or not actions) and len(actions) + 1 == len(history):
            actions.append(history[-1])
            self.openings[row] = record, actions
        if metrics and ((best := self.best_scores[row]) is None or metrics["score"] > best):
            self.best[row], self.best_scores[row] = (record, history), metrics["score"]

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


def _games_state(games: list[Game]) -> dict[str, Any]:
    state: dict[str, Any] = {"games": []}
    for row, (record, actions) in enumerate(games):
        state["games"].append({name: x for name, x in record._asdict().items() if name != "statistics"})
        state |= prefixed(f"statistics/{row}", record.statistics) | {f"game/{row}": np.array(actions, np.float32)}
    return state


def arrays(tensors: Mapping[str, torch.Tensor]) -> Values:
    return {name: value.numpy() for name, value in tensors.items()}

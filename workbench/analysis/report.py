"""The table of a report: each model's measures on episodes that it has not seen, beside baselines (docs/report.md)."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from workbench.analysis import arx, baselines, measures
from workbench.analysis.tally import Tally
from workbench.data.episode import Episode
from workbench.data.offline import HeldOut
from workbench.experiment import Experiment
from workbench.models.base import Model
from workbench.training.learner import trainable
from workbench.using import inference, open_loop, policies
from workbench.using.open_loop import Keys

PIECE = 200  # the steps of an episode that are measured at a time
PIECES, MOST_VALUES = (12, 200), 2e7  # the fewest and the most that are measured, and the observations' values in them
BRANCHES, FUTURES = 8, 9  # dreams start at so many steps of a piece; a tenth future lies within nine 80% of the time


class Piece(NamedTuple):
    """Steps `first` to `first + length` of the episode of this `number`."""

    number: int
    first: int
    length: int
    episode: Episode  # those steps, and the ones after them that a dream may reach
    real: Keys  # its observations
    starts: list[int]


class Measurement:
    """Of some `models` on the same `episodes`. `teacher` names the one whose replay the baselines learn from."""

    def __init__(
        self, models: Mapping[str, Experiment], episodes: HeldOut, horizons: list[int], seed: int, games: int
    ) -> None:
        self.episodes, self.horizons, self.seed, self.tally = episodes.watched, horizons, seed, Tally()
        self.updates: dict[str, int] = {}  # of the weights that were measured
        first = next(iter(models.values())).agent
        self.pieces = list(self._pieces(first, episodes.past))
        self.variances = {
            name: open_loop.variance([piece.real[name][: piece.length + 1] for piece in self.pieces])
            for name in first.observations.shapes
        }
        for name, exp in models.items():
            model, self.updates[name] = exp._best_model()
            self._measure_model(name, model)
            self._measure_run(name, exp, games)
        self.teacher, self.order = self._measure_baselines(models)

    def table(self) -> pd.DataFrame:
        return self.tally.table(self.seed)

    def _pieces(self, model: Model, past: int) -> Iterator[Piece]:
        lengths = [len(episode) - past for episode in self.episodes]
        size = PIECE if lengths[1:] else min(PIECE, max(lengths[0] // 4, 50))
        places = [(number, past + at) for number, length in enumerate(lengths) for at in range(0, length, size)]
        most = np.clip(MOST_VALUES // (open_loop.width(model) * min(size, np.mean(lengths))), *PIECES)
        for chosen in sorted(np.random.default_rng(self.seed).permutation(len(places))[: int(most)]):
            number, at = places[chosen]
            episode = self.episodes[number].part(at, at + size + self.horizons[-1] - 1)
            starts = open_loop.branch_points(length := min(size, len(episode)), BRANCHES)
            yield Piece(number, at, length, episode, open_loop.flat(model, episode.observations), starts)

    def _observed(self, model: Model) -> Iterator[tuple[Piece, inference.Observed]]:
        """Each piece as the model takes it in, after its history."""
        with inference.looking(model, self.seed):
            states = open_loop.states_at(model, [(self.episodes[piece.number], piece.first) for piece in self.pieces])
        for row, piece in enumerate(self.pieces):
            with inference.looking(model, self.seed + 1 + row):
                state = {name: values[row : row + 1] for name, values in states.items()}
                seen = inference.observe(model, piece.episode, piece.length, state)
            yield piece, seen

    def _measure_model(self, name: str, model: Model) -> None:
        vectors = [inference.recorded_vectors(model, piece.episode).numpy(force=True) for piece in self.pieces]
        pool, random = np.concatenate(vectors), np.random.default_rng(self.seed)
        actions_vary, seeds = np.ptp(pool, 0).any(), random.integers(2**31, size=len(vectors)).tolist()
        for (piece, seen), actions, seed in zip(self._observed(model), vectors, seeds, strict=True):
            if model.has("predict_reward"):
                self._measure_next_step(name, model, piece, seen, seed)
            if not model.has("predict_observation"):
                continue
            plans = open_loop.plans_from(actions, piece.starts, self.horizons[-1])
            futures, videos = _futures(model, piece, seen, plans, seed)
            error = self._errors(name, piece, list(map(open_loop.means, futures)))
            found = {"coverage": measures.coverage(piece.real, piece.starts, futures)}
            real = open_loop.frames(model, piece.episode.observations)
            found["small_things"] = measures.small_things(real, videos, len(error))
            objects = measures.objects(real, videos, self.horizons)
            for horizon, (lost, invented, true) in zip(self.horizons, objects, strict=True):
                for fate, count in ("kept", true - lost), ("invented", invented):
                    self.tally.add(name, f"objects_{fate}", horizon, piece.number, count, true)
            if actions_vary:
                others, _ = _futures(model, piece, seen, pool[random.integers(len(pool), size=plans.shape[:2])], seed)
                shuffled = self._errors(None, piece, list(map(open_loop.means, others)))
                found["action_gain"] = np.array([shuffled - error, shuffled])
            for measure, counts in found.items():
                for horizon in self.horizons:
                    self.tally.add(name, measure, horizon, piece.number, *counts[:, horizon])

    def _measure_next_step(self, name: str, model: Model, piece: Piece, seen: inference.Observed, seed: int) -> None:
        """Each step's reward and ending, foreseen from the step before it, as the mean over the futures."""
        steps, before = piece.episode.part(0, piece.length), seen.at(list(range(piece.length)))
        with inference.looking(model, seed):
            after = [model.imagine_sequence(before, 1, seen.actions[None, 1:])[0][1] for _ in range(FUTURES)]
            rewards = np.mean([inference.rewards(model, features) for features in after], 0)
            self.tally.add(name, "reward_rmse", 1, piece.number, np.square(rewards - steps.rewards).sum(), len(steps))
            if model.has("predict_continue") and steps.terminated is not None:
                ending = 1 - np.mean([inference.predict(model, "continue", x).numpy(force=True) for x in after], 0)
                real = (np.arange(len(steps)) == len(steps) - 1) * steps.terminated
                self.tally.add(name, "ending_ratio", 1, piece.number, ending.sum(), real.sum())
                self.tally.add(name, "ending_brier", 1, piece.number, np.square(ending - real).sum(), len(steps))

    def _measure_run(self, name: str, exp: Experiment, games: int) -> None:
        if games and exp.has_simulator and exp.agent.has("policy"):
            scores = {"score": exp.evaluate(games, self.seed)}
            scores["score/greedy"] = exp.evaluate(games, self.seed, greedy=True)
            with contextlib.closing(exp._visit()) as visit:
                players = policies.Players(exp._game.names, exp._player(random=True), self.seed)
                scores["score/random"] = policies.evaluate(players, visit, games, self.seed, 27_000)
            for measure, returns in scores.items():
                for game, score in enumerate(returns):
                    self.tally.add(name, measure, None, game, score)
        self.tally.add(name, "parameters", None, 0, sum(weight.numel() for weight in trainable(exp.agent).values()))
        self.tally.add(name, "training_seconds", None, 0, exp.trainer.seconds)

    def _measure_baselines(self, models: Mapping[str, Experiment]) -> tuple[str | None, int]:
        """If no model has a replay, each half of the pieces is predicted by a fit to the other half."""
        replays = ((name, baselines.training_steps(exp, self.seed)) for name, exp in models.items())
        teacher, training = next(((name, steps) for name, steps in replays if steps), (None, []))
        model = models[next(iter(models)) if teacher is None else teacher].agent
        if training:
            fits = [baselines.Baselines(training)]
        else:
            own = [baselines.steps_of(model, piece.episode.part(0, piece.length)) for piece in self.pieces]
            fits = [baselines.Baselines(own[1 - half :: 2] or own) for half in (0, 1)]
        for place, piece in enumerate(self.pieces):
            fit, past = fits[place % len(fits)], min(piece.first, arx.ORDER)
            episode = self.episodes[piece.number].part(piece.first - past, piece.first + len(piece.episode))
            starts = [past + start for start in piece.starts]
            for name, guesses in fit.forecasts(baselines.steps_of(model, episode), starts, self.horizons[-1]).items():
                self._errors(name, piece, guesses)
            rewards = piece.episode.rewards[: piece.length]
            for name, misses in ("last", np.diff(rewards)), ("mean", rewards - fit.mean_reward):
                self.tally.add(name, "reward_rmse", 1, piece.number, np.square(misses).sum(), len(misses))
        return teacher, fits[0].arx.order

    def _errors(self, name: str | None, piece: Piece, guesses: list[Keys]) -> np.ndarray:
        """The sum of the errors by steps ahead. With the `name` of a model, they go into the table."""
        sums, counts = open_loop.squared_errors(piece.real, piece.starts, guesses, self.horizons[-1])
        totals = {"error": open_loop.relative(sums, self.variances)} | {f"rmse/{key}": x for key, x in sums.items()}
        if name is not None:
            for measure, total in totals.items():
                for horizon in self.horizons:
                    self.tally.add(name, measure, horizon, piece.number, total[horizon], counts[horizon])
        return totals["error"]


def _futures(
    model: Model, piece: Piece, seen: inference.Observed, plans: np.ndarray, seed: int
) -> tuple[list[Keys], dict[int, list[np.ndarray]]]:
    """For each start, (FUTURES, time, values) of each key; and by start, the first future's videos."""
    states, sent = seen.at(np.repeat(piece.starts, FUTURES).tolist()), torch.as_tensor(plans, device=model.device)
    with inference.looking(model, seed):
        dreams = list(open_loop.futures(model, states, FUTURES, len(plans), sent, piece.episode))
    videos = {
        at: [x[0] for x in open_loop.frames(model, dream)] for at, dream in zip(piece.starts, dreams, strict=True)
    }
    return [open_loop.flat(model, dream) for dream in dreams], videos

"""Is a model any good? Its measures on episodes that it has not seen, with intervals (docs/report.md)."""

import collections
import contextlib
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field, SkipValidation

from workbench.checks import Count, Index, checked
from workbench.data.episode import Episode
from workbench.experiment import Experiment
from workbench.training.learner import trainable
from workbench.using import inference, policies
from workbench.views import open_loop
from workbench.views.card import COLUMNS, Card
from workbench.views.comparing import frames
from workbench.views.measures import small_things
from workbench.views.open_loop import Keys

FRESH, PIECE = 12, 200  # episodes that are recorded if none are given, and the steps in which any is measured
MOST_PIECES, MOST_VALUES = 200, 2e7  # that are measured, and values of the observations in them
BRANCHES, FUTURES = 8, 9  # dreams start at so many steps of a piece; a tenth future lies within nine 80% of the time
RESAMPLES = 1000


class Tally:
    """Each measure is a ratio of two sums over the episodes, which the bootstrap draws again."""

    def __init__(self) -> None:
        self.sums: Any = collections.defaultdict(lambda: collections.defaultdict(lambda: np.zeros(2)))

    def add(self, model: str, measure: str, horizon: int | None, episode: int, top: float, bottom: float = 1) -> None:
        self.sums[model, measure, horizon][episode] += top, bottom

    def table(self, seed: int) -> pd.DataFrame:
        rows = []
        for (model, measure, horizon), episodes in self.sums.items():
            sums, power = np.array(list(episodes.values())), 0.5 if "rmse" in measure else 1
            if np.isnan(sums).any() or not sums[:, 1].any():
                continue
            drawn = sums[np.random.default_rng(seed).integers(len(sums), size=(RESAMPLES, len(sums)))].sum(1)
            ratios = np.divide(*drawn[drawn[:, 1] > 0].T)
            interval = np.quantile(ratios, [0.025, 0.975]) if len(sums) > 1 else [np.nan] * 2
            rows.append((model, measure, horizon, *np.array([np.divide(*sums.sum(0)), *interval]) ** power))
        return pd.DataFrame(rows, columns=COLUMNS).astype({"horizon": "Int64"})


@checked
def report(
    models: SkipValidation[Experiment | Mapping[str, Experiment]],
    episodes: SkipValidation[Any] = None,
    horizons: Annotated[list[Annotated[Count, Field(le=PIECE // 2)]], Field(min_length=1)] = (1, 5, 15),  # type: ignore[assignment]
    seed: Index = 0,
    games: Index = 10,
) -> Card:
    """Measure one experiment, or several by name, beside two baselines. All meet the same `episodes`.

    By default those are the held-out ones, or else fresh ones. An agent also plays that many `games` for each score.
    """
    named = {str(name): exp for name, exp in models.items()} if isinstance(models, Mapping) else {"model": models}
    if not named or not all(isinstance(exp, Experiment) for exp in named.values()):
        raise TypeError("Give an Experiment, or a dict of them by name. Open a saved run with Experiment.load.")
    if named.keys() & {"last", "linear"}:
        raise ValueError("The names 'last' and 'linear' are those of the baselines. Choose others.")
    first, horizons, tally = next(iter(named.values())), sorted(set(horizons)), Tally()
    if len({str(exp.agent.observations.shapes) for exp in named.values()}) > 1:
        raise ValueError("These models read different observations. Make a report for each kind.")
    whole, source = _episodes(list(named.values()), episodes, seed)
    pieces = _pieces(first, whole, seed)
    if (longest := max(len(piece) for _, piece in pieces)) < horizons[0]:
        raise ValueError(f"The longest episode has {longest} steps. Lower horizons={horizons}.")
    horizons = [horizon for horizon in horizons if horizon <= longest]
    data = [(open_loop.flat(first.agent, x.observations), first.agent.actions.from_env(x.actions)) for _, x in pieces]
    variances = {name: _variance([keys[name] for keys, _ in data]) for name in data[0][0]}

    def count(model: str, number: int, starts: list[int], guesses: list[Keys]) -> np.ndarray:
        sums, counts = open_loop.squared_errors(data[number][0], starts, guesses, horizons[-1])
        totals = {"error": open_loop.relative(sums, variances)} | {f"rmse/{name}": x for name, x in sums.items()}
        for measure, horizon in ((measure, horizon) for measure in totals for horizon in horizons if model):
            tally.add(model, measure, horizon, pieces[number][0], totals[measure][horizon], counts[horizon])
        return totals["error"]

    for name, exp in named.items():
        random = np.random.default_rng(seed)
        vectors = [exp.agent.actions.from_env(piece.actions) for _, piece in pieces]
        pool = np.concatenate(vectors)
        actions_vary = np.ptp(pool, 0).any()
        for number, (group, piece) in enumerate(pieces):
            if exp.agent.has("predict_reward"):
                _one_step(tally, name, exp, group, piece, seed + number)
            if not exp.agent.has("predict_observation"):
                continue
            starts = open_loop.branch_points(piece, BRANCHES)
            plans = open_loop.plans_from(vectors[number], starts, horizons[-1])
            futures, videos = _futures(exp, piece, starts, plans, seed + number)
            error = count(name, number, starts, _means(futures))
            found = {"coverage": _covered(data[number][0], starts, futures)}
            found["small_things"] = small_things(frames(exp, piece.observations), videos, len(error))
            if actions_vary:
                others, _ = _futures(
                    exp, piece, starts, pool[random.integers(len(pool), size=plans.shape[:2])], seed + number
                )
                shuffled = count("", number, starts, _means(others))
                found["action_gain"] = np.array([shuffled - error, shuffled])
            for measure, horizon in ((measure, horizon) for measure in found for horizon in horizons):
                tally.add(name, measure, horizon, group, *found[measure][:, horizon])
        _facts(tally, name, exp, games, seed)

    halves = [open_loop.Linear(data[1 - half :: 2] or data, variances) for half in (0, 1)]  # each fitted to the other
    for number, ((group, piece), (real, actions)) in enumerate(zip(pieces, data, strict=True)):
        starts = open_loop.branch_points(piece, BRANCHES)
        count("last", number, starts, open_loop.held(real, starts))
        plans = open_loop.plans_from(actions, starts, horizons[-1])
        count("linear", number, starts, halves[number % 2].dream(real, starts, plans))
        tally.add("last", "reward_rmse", 1, group, np.square(np.diff(piece.rewards)).sum(), len(piece) - 1)
    steps = sum(len(piece) for _, piece in pieces)
    return Card(tally.table(seed), f"On {steps:,} steps of {len(whole):,} {source} episode{'s' * (len(whole) > 1)}")


def _episodes(models: list[Experiment], given: Any, seed: int) -> tuple[list[Episode], str]:
    if given is not None:
        listed = [given] if isinstance(given, Episode) else list(given)
        if not listed or not all(isinstance(episode, Episode) and len(episode) for episode in listed):
            raise TypeError("episodes must be one Episode or several, with at least one step each.")
        return listed, "given"
    if not (offline := [exp for exp in models if not exp.has_simulator]):
        players = ["random", "agent" if models[0].agent.has("policy") else "random"]
        seeds = np.random.default_rng(seed).integers(2**31, size=FRESH).tolist()
        return [models[0].record(PIECE, one, players[number // 2 % 2]) for number, one in enumerate(seeds)], "fresh"
    if not offline[0].validation or len({str(exp._run.env) for exp in offline}) > 1:
        raise ValueError(
            "These models do not all hold out the same episodes, or they hold out none. Pass episodes= that none of "
            "them has trained on."
        )
    return offline[0].validation, "held-out"


def _pieces(exp: Experiment, episodes: list[Episode], seed: int) -> list[tuple[int, Episode]]:
    """Each with the number of its episode. A single episode's pieces count as episodes."""
    size = min(PIECE, max(len(episodes[0]) // 4, 50)) if len(episodes) == 1 else PIECE
    places = [(number, at) for number, episode in enumerate(episodes) for at in range(0, len(episode), size)]
    values = sum(np.prod(shape) for shape in exp.agent.observations.shapes.values())
    most = np.clip(MOST_VALUES // (values * min(size, np.mean(list(map(len, episodes))))), FRESH, MOST_PIECES)
    chosen = [places[at] for at in sorted(np.random.default_rng(seed).permutation(len(places))[: int(most)])]
    return [(number if episodes[1:] else at, episodes[number].part(at, at + size)) for number, at in chosen]


def _variance(parts: list[np.ndarray]) -> float:
    total = sum(map(len, parts))
    mean = sum(part.sum(0, dtype=float) for part in parts) / total
    moves = any((part != parts[0][0]).any() for part in parts)
    return float(moves * sum(np.square(part - mean).mean(1).sum() for part in parts) / total)


def _futures(
    exp: Experiment, piece: Episode, starts: list[int], plans: np.ndarray, seed: int
) -> tuple[list[Keys], Any]:
    """For each start, (FUTURES, time, values) of each key; and by start, the first future's videos."""
    repeated = [start for start in starts for _ in range(FUTURES)]
    dreams = open_loop.dream_from(exp.agent, piece, repeated, plans.repeat(FUTURES, 1), seed)
    flats = [open_loop.flat(exp.agent, dream) for dream in dreams]
    groups = (flats[at : at + FUTURES] for at in range(0, len(flats), FUTURES))
    videos = {start: frames(exp, dream) for start, dream in zip(starts, dreams[::FUTURES], strict=True)}
    return [{name: np.stack([x[name] for x in group]) for name in group[0]} for group in groups], videos


def _means(futures: list[Keys]) -> list[Keys]:
    return [{name: values.mean(0) for name, values in future.items()} for future in futures]


def _covered(real: Keys, starts: list[int], futures: list[Keys]) -> np.ndarray:
    """By steps ahead: the values that lie within the futures' range, and all. Only those count that ever change."""
    counts = np.zeros((2, next(iter(futures[0].values())).shape[1]))
    for name, values in real.items():
        moves = (values != values[0]).any(0)
        for start, future in zip(starts, futures, strict=True):
            truth = values[start : start + counts.shape[1], moves]
            drawn = future[name][:, : len(truth)][..., moves]
            counts[0, : len(truth)] += ((drawn.min(0) <= truth) & (truth <= drawn.max(0))).sum(1)
            counts[1, : len(truth)] += moves.sum()
    return counts


def _one_step(tally: Tally, name: str, exp: Experiment, group: int, piece: Episode, seed: int) -> None:
    """Each step's reward and ending, foreseen from the step before it, as the mean over the futures."""
    with inference.looking(exp.agent, seed) as model:
        seen = inference.observe(model, piece, len(piece))
        before, actions = seen.at(list(range(len(piece)))), seen.actions[None, 1:]
        after = [model.imagine_sequence(dict(before), 1, actions)[0][1] for _ in range(FUTURES)]
        rewards = np.mean([inference.rewards(model, features) for features in after], 0)
        tally.add(name, "reward_rmse", 1, group, np.square(rewards - piece.rewards).sum(), len(piece))
        if model.has("predict_continue") and piece.terminated is not None:
            ending = 1 - np.mean([inference.predict(model, "continue", x).numpy(force=True) for x in after], 0)
            real = (np.arange(len(piece)) == len(piece) - 1) * piece.terminated
            tally.add(name, "ending_ratio", 1, group, ending.sum(), real.sum())
            tally.add(name, "ending_brier", 1, group, np.square(ending - real).sum(), len(piece))


def _facts(tally: Tally, name: str, exp: Experiment, games: int, seed: int) -> None:
    if games and exp.has_simulator and exp.agent.has("policy"):
        scores = {"score": exp.evaluate(games, seed), "score/greedy": exp.evaluate(games, seed, greedy=True)}
        with contextlib.closing(exp._visit()) as visit:
            players = policies.Players(exp._game.names, exp._player(random=True), seed)
            scores["score/random"] = policies.evaluate(players, visit, games, seed, 27_000)
        for measure, game in ((measure, game) for measure in scores for game in range(games)):
            tally.add(name, measure, None, game, scores[measure][game])
    tally.add(name, "parameters", None, 0, sum(weight.numel() for weight in trainable(exp.agent).values()))
    tally.add(name, "training_seconds", None, 0, exp.trainer.seconds)

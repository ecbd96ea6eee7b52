"""Is a model any good? The call that chooses the episodes, has them measured, and gives a card (docs/report.md)."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, SkipValidation

from workbench.analysis import baselines
from workbench.analysis.report import PIECE, Measurement
from workbench.checks import Count, Index, checked
from workbench.data.episode import Episode
from workbench.experiment import Experiment
from workbench.views.card import Card
from workbench.views.view import counted

FRESH = 12  # episodes that are recorded if none are given


@checked
def report(
    models: SkipValidation[Experiment | Mapping[str, Experiment]],
    episodes: SkipValidation[Any] = None,
    horizons: Annotated[list[Annotated[Count, Field(le=PIECE // 2)]], Field(min_length=1)] = (1, 5, 15),  # type: ignore[assignment]
    seed: Index = 0,
    games: Index = 10,
) -> Card:
    """Measure one experiment, or several by name, beside three baselines. All meet the same `episodes`.

    By default those are the held-out ones, or else fresh ones. An agent also plays that many `games` for each score.
    """
    named = {str(name): exp for name, exp in models.items()} if isinstance(models, Mapping) else {"model": models}
    if not named or not all(isinstance(exp, Experiment) for exp in named.values()):
        raise TypeError("Give an Experiment, or a dict of them by name. Open a saved run with Experiment.load.")
    if named.keys() & baselines.NAMES:
        raise ValueError(f"The names {', '.join(baselines.NAMES)} are those of the baselines. Choose others.")
    if len({str(exp.agent.observations.shapes) for exp in named.values()}) > 1:
        raise ValueError("These models read different observations. Make a report for each kind.")
    whole, source = _episodes(list(named.values()), episodes, seed)
    if not (reached := sorted({horizon for horizon in horizons if horizon <= max(map(len, whole))})):
        raise ValueError(f"The longest episode has {max(map(len, whole))} steps. Lower horizons={sorted(horizons)}.")
    found = Measurement(named, next(iter(named.values()))._run.held_out.with_past(whole), reached, seed, games)
    steps = counted(sum(piece.length for piece in found.pieces), "step")
    whose = "the model" if len(named) == 1 else f'"{found.teacher}"'
    data = "these episodes, as no model has a replay" if found.teacher is None else f"the replay of {whose}"
    note = (
        f'"last" repeats the last observation, "mean" is the mean one, and "linear" is an ARX model of order '
        f"{found.order}. They were fitted to {data}."
    )
    for name, exp in named.items():
        if exp._run.best:
            subject = "The model" if len(named) == 1 else f'"{name}"'
            note += f" {subject} has {exp._which_weights(found.updates[name])}."
    if any(exp._run.best and exp._run.held_out.shares_any(whole) for exp in named.values()):
        note += (
            " These episodes also chose those weights, and set the band of a forecast, so the errors may be a little"
            " low. Pass other episodes= for a clean test."
        )
    return Card(found.table(), f"Report on {steps} of {counted(len(whole), f'{source} episode')}", note)


def _episodes(models: list[Experiment], given: Any, seed: int) -> tuple[list[Episode], str]:
    if given is not None:
        listed = [given] if isinstance(given, Episode) else list(given)
        if not listed or not all(isinstance(episode, Episode) and len(episode) for episode in listed):
            raise TypeError("episodes must be one Episode or several, with at least one step each.")
        return listed, "given"
    if not (offline := [exp for exp in models if not exp.has_simulator]):
        return models[0]._fresh_episodes(FRESH, PIECE, seed), "fresh"
    if not offline[0].validation or len({str(exp._run.env) for exp in offline}) > 1:
        raise ValueError(
            "These models do not all hold out the same episodes, or they hold out none. Pass episodes= that none of "
            "them has trained on."
        )
    return offline[0].validation, "held-out"

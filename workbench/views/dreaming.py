"""The model left alone after a branch point, and how far that takes it from what happened."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.analysis.measures import share, small_things
from workbench.checks import Count, Index, check_names, checked
from workbench.data.episode import Episode, take
from workbench.experiment import Experiment
from workbench.using import inference, open_loop
from workbench.views.comparing import frames, side_by_side, usual_variance
from workbench.views.view import Chart, View, counted

_ACTION_SOURCES = {"recorded": "the recorded actions", "agent": "the agent's actions"}


@dataclass(kw_only=True, eq=False, repr=False)
class Dream(View):
    futures: list[Episode]  # each begins with the reconstruction of step `start`
    error: (
        np.ndarray
    )  # by steps ahead, from 0: the squared error over each key's usual variance, averaged over the keys
    baseline: np.ndarray  # the same for holding the last observation


@dataclass(kw_only=True, eq=False, repr=False)
class HorizonErrors(View):
    error: np.ndarray
    baseline: np.ndarray
    small_things: np.ndarray  # by steps ahead: the share of the images' small, moving things that are in their place
    counts: np.ndarray  # (2, steps + 1): the numbers of those that are in place, and of all, to add up over episodes


@checked
def dream(
    exp: Experiment,
    episode: Episode,
    start: Index = 20,
    steps: Count | None = None,
    actions: Any = "recorded",
    futures: Count = 3,
    seed: Index = 0,
) -> Dream:
    """Observe `episode` up to step `start`, then sample `futures` of `steps` each, with no later observation.

    `actions` are the "recorded" ones, the "agent"'s own, or a sequence. By default `steps` is 15, or as many as there
    are actions. The errors end where the episode does, and measure the model only under the recorded actions.
    """
    agent, space, left = exp.agent, exp.agent.observations.space, len(episode) - start
    inference.check_step("start", start, episode)
    source = actions if isinstance(actions, str) else None
    check_names("source of actions", [] if source is None else [source], _ACTION_SOURCES)
    if source == "recorded":
        if (steps := steps or max(1, min(15, left))) > left:
            raise ValueError(f"Only {left} recorded actions follow step {start}. Lower start or steps.")
        actions = inference.recorded_actions(agent, episode.part(start, start + steps))
    if source == "agent":
        plans, steps = None, steps or 15
    else:
        actions, vectors = inference.planned(agent, actions, steps)
        plans, steps = vectors[:, None].expand(-1, futures, -1), len(vectors)

    context = min(start, open_loop.CONTEXT)
    with inference.looking(agent, seed) as model:
        dreams = inference.dreams(model, episode, [start] * futures, steps, plans, context)
    drawn, taken, rewards, _ = zip(*dreams, strict=True)
    episodes = [
        Episode(take(space, shown, slice(context, None)), chosen if plans is None else actions, paid[context + 1 :])
        for shown, paid, chosen in zip(drawn, rewards, taken, strict=True)
    ]
    error, baseline = _errors(exp, episode, [(start, future.observations) for future in episodes], steps)
    real, wrong, note = "Real", "Error", "From this branch point. The run's mean frame scores about 1."
    if source != "recorded":
        real, wrong, note = "Recorded", "Difference", "Not an error: the recording took other actions."
    time = np.arange(start - context, start + steps + 1)
    rows = {real: take(space, episode.observations, slice(time[0], time[-1] + 1)), "Imagined": drawn[0]}
    rows |= {f"Future {i + 1}": drawn[i] for i in range(1, futures)}
    lines = {real.lower(): np.pad(episode.rewards, (1, steps), constant_values=np.nan)[time], "imagined": rewards[0]}
    reading = "Observation ends at the dashes. Thin lines are the other futures."
    reward = Chart("Reward", time, lines, note=reading, faint=rewards[1:], start=start)
    whose = _ACTION_SOURCES[source] if source else "your actions"
    return Dream(
        title=f"Observed up to step {start}, then dreamed for {counted(steps, 'step')} under {whose}",
        captions=[f"Step {t}: " + ("observed" if t <= start else f"dreamed, {t - start} ahead") for t in time],
        charts=[_error_chart(wrong, error, baseline, note), reward][: 1 + agent.has("predict_reward")],
        futures=episodes,
        error=error,
        baseline=baseline,
        **side_by_side(exp, time, rows, wrong, start),
    )


@checked
def horizon_error(
    exp: Experiment, episode: Episode, steps: Count = 15, branches: Count = 32, seed: Index = 0
) -> HorizonErrors:
    """The error under the recorded actions, averaged over one dream from each of `branches` evenly spread steps.

    A dream counts for as long as the episode lasts, so the error at one horizon does not depend on `steps`.
    """
    if steps > len(episode):
        raise ValueError(f"This episode has only {len(episode)} steps. Lower steps={steps}, or record a longer one.")
    starts = open_loop.branch_points(len(episode), branches)
    with inference.looking(exp.agent, seed) as model:
        futures = open_loop.futures_at(model, [(episode, start) for start in starts], steps, 1)
        dreams = [(start, take(model.observations.space, x, 0)) for start, x in zip(starts, futures, strict=True)]
    error, baseline = _errors(exp, episode, dreams, steps)
    videos = {start: frames(exp, drawn) for start, drawn in dreams}
    counts = small_things(frames(exp, episode.observations), videos, steps + 1)
    note = f"Over {counted(len(starts), 'branch point')}, with the recorded actions."
    return HorizonErrors(
        title="Error against horizon",
        charts=[_error_chart("Mean error", error, baseline, note)],
        error=error,
        baseline=baseline,
        small_things=share(counts),
        counts=counts,
    )


def _errors(exp: Experiment, episode: Episode, dreams: Sequence[tuple[int, Any]], steps: int) -> np.ndarray:
    """The mean errors of (start, observations) `dreams`, and of holding each start: (2, steps + 1)."""
    real, starts = open_loop.flat(exp.agent, episode.observations), [start for start, _ in dreams]
    variances, errors = {name: usual_variance(exp, name, values) for name, values in real.items()}, []
    for guesses in [open_loop.flat(exp.agent, x) for _, x in dreams], open_loop.held(real, starts):
        sums, counts = open_loop.squared_errors(real, starts, guesses, steps)
        errors.append(open_loop.relative(sums, variances) / np.where(counts, counts, np.nan))
    return np.array(errors)


def _error_chart(title: str, error: np.ndarray, baseline: np.ndarray, note: str) -> Chart:
    return Chart(title, np.arange(len(error)), {"last frame held": baseline, "dream": error}, "steps ahead", note)

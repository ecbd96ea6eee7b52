"""The model left alone after a branch point, and how far that takes it from what happened."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench.checks import check_names, whole
from workbench.data.episode import Episode, take
from workbench.experiment import Experiment
from workbench.models.agent import Agent
from workbench.using import inference
from workbench.views.comparing import frames, side_by_side
from workbench.views.contents import Chart
from workbench.views.measures import SmallThings, share_drawn
from workbench.views.view import View, agent_of

CONTEXT = 5  # observed steps shown before the branch point
READING = "Observation ends at the dashes. Thin lines are the other futures."


@dataclass(kw_only=True, eq=False, repr=False)
class Errors(View):
    """By horizon, from 0: squared errors over each key's variance in the episode, averaged over the keys."""

    error: np.ndarray
    baseline: np.ndarray  # of holding the last observation


@dataclass(kw_only=True, eq=False, repr=False)
class HorizonErrors(Errors):
    small_things: np.ndarray  # by horizon: the share of the images' small, moving things that are in their place


@dataclass(kw_only=True, eq=False, repr=False)
class Dream(Errors):
    futures: list[Episode]  # each begins with the reconstruction of step `start`


def dream(
    exp: Experiment,
    episode: Episode,
    start: int = 20,
    steps: int | None = None,
    actions: Any = "recorded",
    futures: int = 3,
    seed: int = 0,
) -> Dream:
    """Observe `episode` up to step `start`, then sample `futures` of `steps` each, with no later observation.

    `actions` are the "recorded" ones, the "agent"'s own, or a sequence. By default `steps` is 15, or as many as there
    are actions. The errors end where the episode does, and measure the model only under the recorded actions.
    """
    agent, space = agent_of(exp, episode), exp.agent.observations.space
    inference.check_step("start", start := whole("start", start, 0), episode)
    steps, count = None if steps is None else whole("steps", steps, 1), whole("futures", futures, 1)
    mode = actions if isinstance(actions, str) else None
    check_names("source of actions", [] if mode is None else [mode], ("recorded", "agent"))
    if mode == "recorded":
        left = len(episode) - start
        if (steps := steps or max(1, min(15, left))) > left:
            raise ValueError(
                f"Only {left} recorded actions follow step {start}. Lower start or steps, or give actions."
            )
        actions = take(agent.actions.space, episode.actions, slice(start, None))
    given = None
    if mode != "agent":
        actions, given = inference.planned(agent, actions, steps)
        steps, given = len(given), given[:, None].expand(-1, count, -1)
    steps, before = steps or 15, min(start, CONTEXT)
    time = np.arange(start - before, start + steps + 1)
    with inference.looking(agent, seed) as model:
        seen = inference.observe(model, episode, start)
        features, taken = model.imagine_sequence(seen.at([start] * count), steps, given)
        shown = [torch.cat([seen.features[time[0] : start], future]) for future in features.unbind(1)]
        decoded = [inference.decode(model, future, episode.observations, time.clip(max=start)) for future in shown]
        rewards = np.stack([model.reward(future).mean().numpy(force=True) for future in shown])
    episodes = [
        Episode(
            take(space, decoded[i], slice(before, None)),
            agent.actions.to_env(taken[:, i].numpy(force=True)) if given is None else actions,
            rewards[i, before + 1 :],
        )
        for i in range(count)
    ]

    error, baseline = _errors(agent, episode, [(start, future.observations) for future in episodes], steps)
    real, wrong = ("Real", "Error") if mode == "recorded" else ("Recorded", "Difference")
    rows = {real: take(space, episode.observations, slice(time[0], time[-1] + 1)), "Imagined": decoded[0]}
    rows |= {f"Future {i + 1}": decoded[i] for i in range(1, count)}
    paid = {real.lower(): np.pad(episode.rewards, (1, steps), constant_values=np.nan)[time], "imagined": rewards[0]}
    note = (
        "From this branch point. The episode's mean frame scores about 1."
        if mode == "recorded"
        else "Not an error: the recording took other actions."
    )
    source = {"recorded": "the recorded actions", "agent": "the agent's actions", None: "your actions"}[mode]
    return Dream(
        title=f"Observed up to step {start}, then dreamed for {steps} steps under {source}",
        captions=[f"Step {t}: " + ("observed" if t <= start else f"dreamed, {t - start} ahead") for t in time],
        charts=[
            _chart(wrong, error, baseline, note),
            Chart("Reward", time, paid, note=READING, faint=list(rewards[1:]), start=start),
        ],
        futures=episodes,
        error=error,
        baseline=baseline,
        **side_by_side(agent, time, rows, wrong, start),
    )


def horizon_error(
    exp: Experiment, episode: Episode, steps: int = 15, branches: int = 32, seed: int = 0
) -> HorizonErrors:
    """The error under the recorded actions, averaged over one dream from each of `branches` evenly spread steps."""
    agent, steps = agent_of(exp, episode), whole("steps", steps, 1)
    if (last := len(episode) - steps) < 0:
        raise ValueError(f"This episode has only {len(episode)} steps. Lower steps={steps}, or record a longer one.")
    starts = np.unique(np.linspace(min(CONTEXT, last), last, whole("branches", branches, 1)).astype(int))
    vectors = inference.action_vectors(agent, episode.actions, len(episode))
    given = torch.stack([vectors[start : start + steps] for start in starts], 1)
    with inference.looking(agent, seed) as model:
        features, _ = model.imagine_sequence(inference.observe(model, episode, last).at(starts.tolist()), steps, given)
        dreams = [
            (start, inference.decode(model, future, episode.observations, np.full(steps + 1, start)))
            for start, future in zip(starts, features.unbind(1), strict=True)
        ]
    error, baseline = _errors(agent, episode, dreams, steps)
    chart = _chart("Mean error", error, baseline, f"Over {len(starts)} branch points, with the recorded actions.")
    shares: list[list[float]] = [[] for _ in range(steps + 1)]
    for real, *drawn in zip(*(frames(agent, x) for x in (episode.observations, *(d for _, d in dreams))), strict=True):
        things = SmallThings(real)
        for start, video in zip(starts, drawn, strict=True):
            for ahead, frame in enumerate(video):
                shares[ahead] += things.drawn(frame, start + ahead)
    small = np.array([share_drawn(found) for found in shares])
    return HorizonErrors(
        title="Error against horizon", charts=[chart], error=error, baseline=baseline, small_things=small
    )


def _errors(agent: Agent, episode: Episode, dreams: list[tuple[int, Any]], steps: int) -> np.ndarray:
    """The mean errors of (start, observations) `dreams`, and of holding each start: (2, steps + 1)."""

    def flat(observations: Any) -> dict[str, torch.Tensor]:
        return {name: x.flatten(1).float() for name, x in agent.observations.pack(observations).items()}

    real, errors = flat(episode.observations), []
    scales = {name: variance for name, x in real.items() if (variance := (x - x.mean(0)).square().mean()) > 1e-12}
    for start, observations in dreams:
        model = flat(observations)
        for name, scale in scales.items():
            truth = real[name][start : start + steps + 1]
            guesses = model[name][: len(truth)], truth[:1]
            errors.append(torch.stack([(guess - truth).square().mean(1) / scale for guess in guesses]))
    means = torch.stack(errors).mean(0).numpy(force=True) if errors else np.empty((2, 0))
    return np.pad(means, [(0, 0), (0, steps + 1 - means.shape[1])], constant_values=np.nan)


def _chart(title: str, error: np.ndarray, baseline: np.ndarray, note: str) -> Chart:
    return Chart(title, np.arange(len(error)), {"last frame held": baseline, "dream": error}, "steps ahead", note)

"""Real observations beside the model's: images as videos, and every other number as a chart."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from workbench.analysis.measures import relative_error, share, small_things
from workbench.checks import Index, checked
from workbench.data.episode import Episode
from workbench.envs.recordings import Classes
from workbench.experiment import Experiment
from workbench.models.base import Model
from workbench.models.nested import Path, pick
from workbench.models.sequences import State, each
from workbench.models.standardising import SAMPLE_STEPS, Standardised
from workbench.using import inference, open_loop
from workbench.views.view import Chart, View, counted

FUTURES = 16  # whose mean is the prediction of a carried key


@dataclass(kw_only=True, eq=False, repr=False)
class Decoded(View):
    observations: Any  # as the model draws them


@dataclass(kw_only=True, eq=False, repr=False)
class Reconstruction(Decoded):
    relative_error: float  # the mean over the keys that change; NaN if none does
    small_things: float  # the share of the images' small, moving things that are drawn; NaN if there are none


@checked
def reconstruction(exp: Experiment, episode: Episode, seed: Index = 0) -> Reconstruction:
    """What the model makes of each observation of `episode`. A key that it carries is predicted a step ahead."""
    real, steps, errors = episode.observations, np.arange(len(episode) + 1), []
    with inference.looking(exp.agent, seed) as model:
        seen = inference.observe(model, episode, len(episode))
        drawn = redrawn(model, episode, seen.features, seen.states)
    for key in model.observations.keys:
        values, first = _numbers(key, real), int(key.name in model.carried)  # nothing predicts step 0
        usual = usual_variance(exp, key.name, values) if key.kind == "vector" else None
        errors.append(relative_error(values[first:], _numbers(key, drawn)[first:], usual))
    error = float("nan") if np.isnan(errors).all() else float(np.nanmean(errors))
    small = float(share(small_things(frames(exp, real), {0: frames(exp, drawn)}, len(steps)).sum(1)))
    things = "" if np.isnan(small) else f", {small:.0%} of small things drawn"
    kinds = {"prediction a step ahead" if x in model.carried else "reconstruction" for x in model.observations.shapes}
    what = " and ".join(sorted(kinds, reverse=True)).capitalize()
    return Reconstruction(
        title=f"{what} after {counted(exp.updates, 'update')}: relative error {error:.2f}{things}",
        captions=[f"Step {step}" for step in steps],
        observations=drawn,
        relative_error=error,
        small_things=small,
        **side_by_side(exp, steps, {"Real": real, "Reconstructed": drawn}, "Error", predicted=True),
    )


def redrawn(model: Model, episode: Episode, features: Tensor, states: State) -> Any:
    """Each step's `features` decoded. A carried key would be exact, so it is predicted from the state before."""
    drawn = inference.decode(model, features, episode.observations, np.arange(len(features)))
    if model.carried and len(episode):
        before, actions = each(states, lambda x: x[:-1]), inference.recorded_vectors(model, episode)
        for path, values in carried_ahead(model, episode, before, actions).items():
            pick(drawn, path)[1:] = values
    return drawn


def carried_ahead(model: Model, like: Episode, states: State, actions: Tensor) -> dict[Path, np.ndarray]:
    """By its path, the mean of each carried key one step after the `states`."""
    count = 1 if model.observations.images else FUTURES  # which would all be decoded
    copies = each(states, lambda x: x.repeat_interleave(count, 0))
    paths = [key.path for key in model.observations.keys if key.name in model.carried]
    futures = open_loop.futures(model, copies, count, 1, actions[None], like)
    means = [[pick(future, path)[:, 1].mean(0) for path in paths] for future in futures]
    return dict(zip(paths, map(np.array, zip(*means, strict=True)), strict=True))


def usual_variance(exp: Experiment, name: str, values: np.ndarray) -> float:
    """A key's variance in the run: as it was measured to scale the key, or else in the oldest steps of replay.

    That of one episode's packed `values` is the last resort, since it vanishes where an agent holds still.
    """
    for scale in exp.agent.encoder.modules():
        if isinstance(scale, Standardised) and scale.name == name and scale.calibrated:
            return float((scale.deviation.double().square() * (scale.deviation != 1)).mean())
    if (replay := exp.trainer.replay).added.sum() > len(replay.added):
        # Far into each stream, since a game may open with a still picture.
        values = replay.decoded(replay.spread(SAMPLE_STEPS, oldest=SAMPLE_STEPS))[name].numpy(force=True)
    return float(values.var(0, dtype=float).mean())


def frames(exp: Experiment, observations: Any) -> list[np.ndarray]:
    """Each image key as uint8 (time, height, width, channels)."""
    return open_loop.frames(exp.agent, observations)


def side_by_side(
    exp: Experiment,
    steps: np.ndarray,
    rows: Mapping[str, Any],
    difference: str = "",
    start: int | None = None,
    predicted: bool = False,
) -> dict[str, Any]:
    """The fields of a `View` that compare labelled `rows` of observations.

    `difference` labels a video of that between the first two rows. A row that ends early goes on in grey.
    The last row holds the carried keys as they were `predicted`, if it is `redrawn`.
    """
    keys, traces = exp.agent.observations, []
    videos: dict[str, np.ndarray] = {}
    for key, *of_rows in zip(keys.images, *(frames(exp, row) for row in rows.values()), strict=True):
        prefix = f"{key.name}: " if len(keys.images) > 1 else ""
        shown = list(zip(rows, map(viewable, of_rows), strict=True))
        if difference:
            one, other = shown[0][1], shown[1][1][: len(shown[0][1])]
            shown.insert(2, (difference, (np.maximum(one, other) - np.minimum(one, other)).max(-1)))
        videos |= {prefix + label: _padded(video, len(steps), 128) for label, video in shown}
    for vector in keys.vectors:
        values = [_padded(_numbers(vector, row).astype(float), len(steps), np.nan) for row in rows.values()]
        for index in np.ndindex(values[0].shape[1:]):
            lines = [value[:, *index] for value in values]
            named = {label.lower(): line for label, line in zip(rows, lines[:2], strict=False)}
            title = vector.name + (str(list(index)) if index else "")
            names = enumerate(vector.space.names) if isinstance(vector.space, Classes) else ()
            note = ", ".join(f"{at} is {name}" for at, name in names)
            if predicted and vector.name in exp.agent.carried:
                named, lines, note = {"real": lines[0], "predicted": lines[-1]}, [], "Predicted from the step before."
            traces.append(Chart(title, steps, named, note=note, faint=lines[2:], start=start))
    return {"steps": steps, "videos": videos, "traces": traces, "start": start}


def viewable(video: np.ndarray) -> np.ndarray:
    """RGB, the newest of a stack of RGB frames, or else up to four channels side by side in grey."""
    if video.shape[-1] % 3 == 0:
        return video[..., -3:]
    return np.concatenate(np.moveaxis(video[..., -4:], -1, 0), -1)[..., None].repeat(3, -1)


def _numbers(key: Any, observations: Any) -> np.ndarray:
    """A key's values, with classes by number."""
    values = pick(observations, key.path)
    return key.space.numbers(values) if isinstance(key.space, Classes) else values


def _padded(values: np.ndarray, length: int, fill: float) -> np.ndarray:
    missing = length - len(values)
    return np.concatenate([values, np.full((missing, *values.shape[1:]), fill, values.dtype)]) if missing else values

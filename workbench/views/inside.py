"""The model's state through an episode, as latents or as cells: where it was surprised, and what an edit does."""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from workbench.checks import Count, Index, checked
from workbench.data.episode import Episode, take
from workbench.experiment import Experiment
from workbench.models.nested import pick
from workbench.models.nn.distributions import kl
from workbench.models.rng import most_likely
from workbench.models.sequences import State, each
from workbench.using import inference
from workbench.views.comparing import Decoded, carried_ahead, frames, redrawn, side_by_side, viewable
from workbench.views.view import Bars, Chart, View, between, counted

CHUNK = 32  # steps whose cells are all predicted at a time
UNUSED_NATS = 0.05
MIN_GAP = 5  # steps between two surprises, and before the first: the start of an episode always surprises
HEAT_COLOUR = np.array([255, 0, 255])
Cell = tuple[int, int]  # row and column, from the top left
_WithLatents = Callable[[list[int], Tensor], State]  # the states at these steps, given other latents


@dataclass(kw_only=True, eq=False, repr=False)
class StateView(View):
    surprise: np.ndarray  # (n + 1,)
    _exp: Experiment
    _episode: Episode

    @checked
    def surprises(self, count: Count = 5) -> list[int]:
        """The steps that the model expected least, the most surprising first."""
        found: list[int] = []
        for step in np.argsort(-self.surprise).tolist():
            if all(abs(step - other) >= MIN_GAP for other in [0, *found]):
                found.append(step)
        return found[:count]


@dataclass(kw_only=True, eq=False, repr=False)
class Latents(StateView):
    """`surprise` is KL(posterior ‖ prior), in nats."""

    posterior: np.ndarray  # (n + 1, latents, classes) probabilities, once the step's observation is seen
    prior: np.ndarray  # the same, before it is seen
    classes: np.ndarray  # (n + 1, latents), as sampled from the posterior
    information: np.ndarray  # (latents,): the mean KL from a latent's posterior to its average over the episode
    unused: list[int]
    _with_latents: _WithLatents

    def edit(self, step: int, latent: int) -> Decoded:
        """Decode the state of `step` with one `latent` set to each of its classes in turn.

        No latent changes a key that the state carries, so such a key is shown as it is predicted for the next step.
        """
        agent, (_, count, classes) = self._exp.agent, self.posterior.shape
        step, latent = self.index(step), between("latent", latent, 0, count - 1)
        choices, sampled = torch.tensor(self.classes[[step] * classes], device=agent.device), self.classes[step, latent]
        choices[:, latent] = torch.arange(classes)
        with inference.looking(agent, 0) as model:
            states = self._with_latents([step] * classes, F.one_hot(choices, classes).flatten(1).float())
            edited = inference.decode(model, model.features(states), self._episode.observations, np.full(classes, step))
            if model.carried:
                actions = inference.recorded_vectors(model, self._episode)[
                    [min(step, len(self._episode) - 1)] * classes
                ]
                with most_likely():  # so that only the edit tells them apart
                    for path, values in carried_ahead(model, self._episode, states, actions).items():
                        pick(edited, path)[:] = values
        rows = {"Unedited": take(agent.observations.space, edited, np.full(classes, sampled)), "Edited": edited}
        fields = side_by_side(self._exp, np.arange(classes), rows, "Change, brightened")
        for video in (video for label, video in fields["videos"].items() if label.endswith("Change, brightened")):
            video *= 255 // max(video.max(), 1)  # one latent of many changes little
        fields["traces"] = [trace._replace(x_label="class") for trace in fields["traces"]]
        captions = [f"Latent {latent} in class {choice}; the model had {sampled}" for choice in range(classes)]
        return Decoded(
            title=f"Latent {latent} at step {step}" + ", with carried keys predicted a step on" * bool(agent.carried),
            captions=captions,
            observations=edited,
            **fields,
        )


@checked
def latents(exp: Experiment, episode: Episode, seed: Index = 0) -> Latents:
    """The posterior and the prior at each step of `episode`. For the grid model, they are those of chance."""
    time = np.arange(len(episode) + 1)
    with inference.looking(exp.agent, seed) as model:
        seen = inference.observe(model, episode, len(episode))
        posterior, prior, sampled, with_latents = _categoricals(model, seen)
        likeliest = F.one_hot(prior.argmax(-1), prior.shape[-1]).flatten(-2).to(prior)
        expected = inference.decode(
            model, model.features(with_latents(time.tolist(), likeliest)), episode.observations, time
        )
        believed = redrawn(model, episode, seen.features, seen.states)
    surprise = kl(posterior, prior).numpy(force=True)
    information = kl(posterior.unsqueeze(-2), posterior.mean(0).unsqueeze(-2)).mean(0).numpy(force=True)
    unused = np.flatnonzero(information < UNUSED_NATS).tolist()

    fields = side_by_side(
        exp, time, {"Real": episode.observations, "Expected": expected, "Reconstructed": believed}, predicted=True
    )
    grids = {"Prior": prior.numpy(force=True), "Posterior": posterior.numpy(force=True)}
    fields["videos"] |= {name: matplotlib.colormaps["magma"](x, bytes=True)[..., :3] for name, x in grids.items()}
    names = [f"{latent}{' unused' * (latent in unused)}" for latent in range(len(information))]
    usage = np.broadcast_to(information, (len(time), len(names)))
    return Latents(
        title=f"{counted(len(names), 'latent')} of {prior.shape[-1]} classes; {len(unused)} unused in this episode",
        captions=[f"Step {step}: surprise {surprise[step]:.3g} nats" for step in time],
        charts=[Chart("Surprise", time, {"KL": surprise}, note="The KL from the posterior to the prior, in nats.")],
        bars=[Bars("What each latent carries, in nats", names, usage, float(np.log(prior.shape[-1])) or 1.0)],
        posterior=grids["Posterior"],
        prior=grids["Prior"],
        classes=sampled.reshape(prior.shape).argmax(-1).numpy(force=True),
        surprise=surprise,
        information=information,
        unused=unused,
        _exp=exp,
        _episode=episode,
        _with_latents=with_latents,
        **fields,
    )


def _categoricals(model: Any, seen: Any) -> tuple[Tensor, Tensor, Tensor, _WithLatents]:
    """The posterior, the prior, and values whose largest marks the class that each latent had."""
    dynamics = _dynamics(model)
    if hasattr(dynamics, "grid"):  # its latent acts during a step, so that step is taken again
        states, actions = _leading_to(model, seen)
        before = states["cells"]
        _, prior, fits = dynamics.score_classes(before, actions, seen.tokens.unflatten(1, (before.shape[1], -1)))
        posterior = fits.softmax(-1).clamp(min=1e-12)

        def with_chance(steps: list[int], chance: Tensor) -> State:
            return dynamics.imagine({"cells": before[steps]}, actions[steps], chance)

        return posterior, prior, posterior, with_chance
    if not hasattr(dynamics, "latents") or "stoch" not in seen.states:
        raise ValueError(
            f"This view shows categorical latents, which {type(dynamics).__name__} does not offer. "
            f"{'Use views.cells. ' * hasattr(model, 'cell_grid')}"
            "It needs a method latents(state, tokens) and a state with 'stoch'; see docs/models.md."
        )

    def with_stoch(steps: list[int], stoch: Tensor) -> State:
        return seen.at(steps) | {"stoch": stoch}

    posterior, prior = dynamics.latents(seen.states, seen.tokens)
    return posterior, prior, seen.states["stoch"], with_stoch


@dataclass(kw_only=True, eq=False, repr=False)
class Cells(StateView):
    """`surprise` is the sum of `heat` over the cells."""

    heat: np.ndarray  # (n + 1, rows, columns): -log p of each tile, or in the grid model each code's squared error
    _states: State

    @checked
    def edit(
        self,
        step: int,
        erase: Iterable[Any] = (),
        copy: Iterable[Any] = (),
        steps: Annotated[Count, Field(le=1000)] = 30,
        reach: Index = 1,
        seed: Index = 0,
    ) -> Decoded:
        """Change the state of `step` and dream on, under the agent's actions, beside the dream without the change.

        A cell is (row, column). An erased one gets its usual state. Each pair in `copy` adds what
        is unusual in the first cell to the second, in order; (None, cell) erases at that point. Neighbours remember
        a thing too, so an edit takes in the cells within `reach`.
        """
        step, moves = self.index(step), list[tuple[int | None, int]]()
        for source, target in [*((None, cell) for cell in erase), *copy]:
            sources = {} if source is None else self._around(source, reach)
            places = self._around(target, reach).items()
            moves += [(sources.get(offset), place) for offset, place in places if source is None or offset in sources]
        rows, agent = {}, self._exp.agent
        idle = None if agent.has("policy") else torch.zeros(steps, 1, agent.actions.width, device=agent.device)
        for label, edits in ("Unedited", []), ("Edited", moves):
            with inference.looking(agent, seed) as model:
                features = model.imagine_sequence(agent.edit_cells(self._states, step, edits), steps, idle)[0][:, 0]
                rows[label] = inference.decode(model, features, self._episode.observations, np.full(steps + 1, step))
        return Decoded(
            title=f"The dream from step {step}, with its cells edited",
            captions=[f"{counted(ahead, 'step')} after the edit" for ahead in range(steps + 1)],
            observations=rows["Edited"],
            **side_by_side(self._exp, np.arange(step, step + steps + 1), rows),
        )

    def _around(self, cell: Cell, reach: int) -> dict[Cell, int]:
        """The numbers of the cells near one, by their offset from it."""
        if np.shape(cell) != (2,):
            raise ValueError(f"A cell is (row, column), not {cell!r}. Give a list of them, as in erase=[(2, 3)].")
        rows, columns = self.heat.shape[1:]
        y, x = between("row", cell[0], 0, rows - 1), between("column", cell[1], 0, columns - 1)
        places = enumerate(np.ndindex(rows, columns))
        return {(i - y, j - x): number for number, (i, j) in places if max(abs(i - y), abs(j - x)) <= reach}


@checked
def cells(exp: Experiment, episode: Episode, seed: Index = 0) -> Cells:
    """Where in each frame of `episode` the grid model or the tile model saw what it had not predicted."""
    if (grid := getattr(exp.agent, "cell_grid", None)) is None:
        raise ValueError(
            "This model's state is not a grid of cells. Use the grid or tiles preset, or the latents view."
        )
    time, heats, features = np.arange(len(episode) + 1), [], []
    with inference.looking(exp.agent, seed) as model:
        seen = inference.observe(model, episode, len(episode))
        before, actions = _leading_to(model, seen)
        for at in range(0, len(time), CHUNK):
            part = operator.itemgetter(slice(at, at + CHUNK))
            features.append(model.features(model.imagine(each(before, part), part(actions))))
            heats.append(exp.agent.cell_surprise(each(before, part), part(actions), each(seen.states, part)))
        expected = inference.decode(model, torch.cat(features), episode.observations, time)
    heat = torch.cat(heats).unflatten(1, grid).numpy(force=True)
    surprise, tint = heat.sum((1, 2)), 0.7 * (heat / max(np.quantile(heat.max((1, 2)), 0.9), 1e-9)).clip(max=1)

    fields = side_by_side(exp, time, {"Real": episode.observations, "Expected": expected})
    labels = [label.removesuffix("Real") + "Surprise" for label in fields["videos"] if label.endswith("Real")]
    for label, video in zip(labels, frames(exp, episode.observations), strict=True):
        (height, width), shown = video.shape[1:3], viewable(video)
        pixels = tint.repeat(math.ceil(height / grid[0]), 1).repeat(math.ceil(width / grid[1]), 2)[:, :height, :width]
        weight = np.tile(pixels, shown.shape[2] // width)[..., None]
        fields["videos"][label] = (shown + weight * (HEAT_COLOUR - shown)).astype(np.uint8)
    return Cells(
        title="{}×{} cells, and where they were surprised".format(*grid),
        captions=[f"Step {step}: surprise {surprise[step]:.3g}" for step in time],
        charts=[Chart("Surprise", time[1:], {"all cells": surprise[1:]}, note="From what was predicted to the seen.")],
        heat=heat,
        surprise=surprise,
        _exp=exp,
        _episode=episode,
        _states=seen.states,
        **fields,
    )


def _dynamics(model: Any) -> Any:
    """A whole model of the user's is its own."""
    return getattr(model, "rssm", model)


def _leading_to(model: Any, seen: Any) -> tuple[State, Tensor]:
    """For each step, the state before it and the action that led to it."""
    before = {name: torch.cat([first, seen.states[name][:-1]]) for name, first in model.first_state(1).items()}
    return before, seen.actions.clamp(-1, 1)

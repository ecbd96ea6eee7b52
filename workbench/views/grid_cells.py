"""The grid model's cells through an episode: where it was surprised, and what it dreams once they are edited."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.checks import whole
from workbench.data.episode import Episode
from workbench.experiment import Experiment
from workbench.models.agent import Agent
from workbench.models.base import State, clipped
from workbench.models.grid.networks import GridDynamics, patch_of
from workbench.using import inference
from workbench.views.comparing import side_by_side
from workbench.views.contents import Chart
from workbench.views.view import View, agent_of

APART = 5  # steps between two surprises, and before the first: the start of an episode always surprises
HOT = np.array([255, 0, 255])
Cell = tuple[int, int]  # row and column, from the top left


@dataclass(kw_only=True, eq=False, repr=False)
class EditedDream(View):
    observations: Any  # the edited step, and those that follow


@dataclass(kw_only=True, eq=False, repr=False)
class Cells(View):
    heat: np.ndarray  # (n + 1, rows, columns): the squared distance from each cell's predicted code to the seen one
    surprise: np.ndarray  # (n + 1,): its sum over the cells
    patch: tuple[int, int]  # a cell's height and width in the first image, in pixels
    _source: tuple[Agent, Episode, inference.Observed]

    def surprises(self, count: int = 5) -> list[int]:
        """The steps that the model expected least, the most surprising first."""
        return peaks(self.surprise, count)

    def edit(
        self,
        step: int,
        erase: Iterable[Cell] = (),
        copy: Iterable[tuple[Cell, Cell]] = (),
        steps: int = 30,
        reach: int = 1,
        seed: int = 0,
    ) -> EditedDream:
        """Change the state of `step` and dream on, under the agent's actions, beside the dream without the change.

        A cell is (row, column). An erased one gets its usual state, the median over the episode. Each pair in `copy`
        adds what is unusual in the first cell to the second. Neighbours remember a thing too, so both take in the
        cells within `reach`.
        """
        (agent, episode, seen), step = self._source, self.index(step)
        steps, reach = whole("steps", steps, 1, 1000), whole("reach", reach, 0, 8)
        states = seen.states["cells"].unflatten(1, agent.rssm.grid)
        usual = states.median(0).values
        unusual, edited = states[step] - usual, states[step].clone()
        for cell in erase:
            for place in self._around(cell, reach).values():
                edited[place] = usual[place]
        for source, target in copy:
            sources, targets = self._around(source, reach), self._around(target, reach)
            for offset in sources.keys() & targets.keys():
                edited[targets[offset]] += unusual[sources[offset]]
        rows = {}
        for label, start in ("Unedited", states[step]), ("Edited", edited.clamp(-1, 1)):
            with inference.looking(agent, seed) as model:
                features = model.imagine_sequence({"cells": start.flatten(0, 1)[None]}, steps)[0][:, 0]
                rows[label] = inference.decode(model, features, episode.observations, np.full(steps + 1, step))
        time = np.arange(step, step + steps + 1)
        return EditedDream(
            title=f"The dream from step {step}, with its cells edited",
            captions=[f"{ahead} steps after the edit" for ahead in range(steps + 1)],
            observations=rows["Edited"],
            **side_by_side(agent, time, rows, None),
        )

    def _around(self, cell: Cell, reach: int) -> dict[Cell, Cell]:
        """The cells near one, by their offset from it."""
        if np.shape(cell) != (2,):
            raise ValueError(f"A cell is (row, column), not {cell!r}. Give a list of them, as in erase=[(2, 3)].")
        rows, columns = self.heat.shape[1:]
        y, x = whole("row", cell[0], 0, rows - 1), whole("column", cell[1], 0, columns - 1)
        return {(i - y, j - x): (i, j) for i, j in np.ndindex(rows, columns) if max(abs(i - y), abs(j - x)) <= reach}


def cells(exp: Experiment, episode: Episode, seed: int = 0) -> Cells:
    """Where in each frame of `episode` the grid model saw what it had not predicted."""
    agent, time = agent_of(exp, episode), np.arange(len(episode) + 1)
    if not isinstance(agent.rssm, GridDynamics):
        raise ValueError('This view shows the cells of the grid model. Use preset="grid", or the latents view.')
    with inference.looking(agent, seed) as model:
        seen = inference.observe(model, episode, len(episode))
        predicted = model.rssm.imagine(*leading_to(model, episode, seen))
        expected = inference.decode(model, model.rssm.features(predicted), episode.observations, time)
    codes = (predicted["cells"] - seen.states["cells"])[..., agent.rssm.sizes.deter :]
    heat = codes.square().sum(-1).unflatten(1, agent.rssm.grid).numpy(force=True)
    surprise, top = heat.sum((1, 2)), np.quantile(heat.max((1, 2)), 0.9)

    fields = side_by_side(agent, time, {"Real": episode.observations, "Expected": expected}, None)
    for label, video in [(label, video) for label, video in fields["videos"].items() if label.endswith("Real")]:
        panes = 1 if (key := _key_of(agent, label)).shape[-1] % 3 == 0 else min(4, key.shape[-1])
        height, width, _ = patch_of(key.shape, agent.rssm.grid)
        share = (0.7 * heat / max(top, 1e-9)).clip(max=0.7).repeat(height, 1).repeat(width, 2)
        share = np.tile(share[:, : key.shape[0], : key.shape[1]], panes)[..., None]
        fields["videos"][label.removesuffix("Real") + "Surprise"] = (video + share * (HOT - video)).astype(np.uint8)
    return Cells(
        title="{}×{} cells, and where they were surprised".format(*agent.rssm.grid),
        captions=[f"Step {step}: surprise {surprise[step]:.3g}" for step in time],
        charts=[Chart("Surprise", time[1:], {"all cells": surprise[1:]}, note="From the predicted codes to the seen.")],
        heat=heat,
        surprise=surprise,
        patch=patch_of(agent.observations.images[0].shape, agent.rssm.grid)[:2],
        _source=(agent, episode, seen),
        **fields,
    )


def _key_of(agent: Agent, label: str) -> Any:
    images = agent.observations.images
    return next((key for key in images if label == f"{key.name}: Real"), images[0])


def leading_to(agent: Agent, episode: Episode, seen: inference.Observed) -> tuple[State, Tensor]:
    """For each step, the state before it and the action that led to it."""
    before = {name: torch.cat([first, seen.states[name][:-1]]) for name, first in agent.initial(1).items()}
    actions = seen.tokens.new_zeros(len(episode) + 1, agent.actions.width)
    if len(episode):
        actions[1:] = inference.action_vectors(agent, episode.actions, len(episode))
    return before, clipped(actions)


def peaks(surprise: np.ndarray, count: int) -> list[int]:
    found: list[int] = []
    for step in np.argsort(-surprise).tolist():
        if all(abs(step - other) >= APART for other in [0, *found]):
            found.append(step)
    return found[: whole("count", count, 1)]

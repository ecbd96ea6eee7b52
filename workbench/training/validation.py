"""How a model does on episodes that it does not train on, and the weights that have done best."""

from typing import NamedTuple

import numpy as np
import torch

from workbench.data.offline import HeldOut
from workbench.data.recorded import checked_steps
from workbench.models.base import Model
from workbench.models.observations import Packed
from workbench.models.rng import Rng
from workbench.models.sequences import Batch
from workbench.using import inference, open_loop

EVERY = 100  # updates between two measurements of the loss
BATCHES, CONTEXT = 4, 32  # the context is the steps that are only watched, before each sequence or dream
HORIZONS = (1, 2, 5, 10, 20, 50)
FOR_VECTORS, FOR_IMAGES = (32, 4, 50), (8, 1, 20)  # the starts, the futures from each, and their steps


class Best(NamedTuple):
    update: int
    error: float
    weights: dict[str, torch.Tensor]


def error_is_due(updates: int) -> bool:
    """Often at first, since a small log is soon learnt by heart."""
    return updates % (25 if updates <= 100 else 50 if updates <= 400 else EVERY) == 0


class Validation:
    """Its steps and its random numbers are the same each time, so the curves move only with the model."""

    def __init__(self, model: Model, held_out: HeldOut) -> None:
        self.model, self.batches, settings = model, [], model.settings
        starts, self.futures, self.steps = FOR_IMAGES if model.observations.images else FOR_VECTORS
        self.places = open_loop.spread_over(held_out, starts)
        self.truths = [open_loop.flat(model, x.part(at, at + self.steps).observations) for x, at in self.places]
        self.variances = {x: open_loop.variance([truth[x] for truth in self.truths]) for x in self.truths[0]}
        random, lengths = np.random.default_rng(0), np.array(list(map(len, held_out.episodes)))
        for _ in range(BATCHES):
            rows = []
            for number in random.choice(len(lengths), settings.batch_size, p=lengths / lengths.sum()):
                least = min(settings.batch_length, lengths[number]) if held_out.past else 1
                last = held_out.past + random.integers(least, lengths[number] + 1)
                times = np.maximum(last + np.arange(1 - CONTEXT - settings.batch_length, 1), 0)
                steps = checked_steps(model, held_out.watched[number].part(times[0], last))
                rows.append({name: values[times - times[0]] for name, values in steps.items()})
            self.batches.append({name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in rows[0]})

    def error(self) -> float:
        """The report's `error`, as a geometric mean over `HORIZONS`, so that the near ones count as much as the far."""
        with inference.looking(self.model, 0) as model:
            dreams = list(open_loop.futures_at(model, self.places, self.steps, self.futures, CONTEXT))
        totals, counts = np.zeros((2, self.steps + 1))
        for truth, futures in zip(self.truths, dreams, strict=True):
            try:
                guess = open_loop.means(open_loop.flat(model, futures))
            except ValueError:  # a dream has overflowed, which later updates may mend
                return float("nan")
            sums, count = open_loop.squared_errors(truth, [0], [guess], self.steps)
            totals, counts = totals + open_loop.relative(sums, self.variances), counts + count
        reached = [horizon for horizon in HORIZONS if horizon <= self.steps and counts[horizon]]
        return float(np.exp(np.log(totals[reached] / counts[reached] + 1e-12).mean()))

    @torch.no_grad()
    def loss(self) -> float:
        model, totals = self.model, []
        with Rng(0, model.device).active(model.own_parts):
            for fields in self.batches:
                sent = {name: values.to(model.device) for name, values in fields.items()}
                seen = Packed({name: sent.pop(f"obs/{name}") for name in model.observations.shapes})
                batch = Batch(seen, **sent, start=model.first_state(len(sent["reward"])))  # type: ignore[arg-type]
                totals.append(float(model.total(model.held_out_losses(batch))))
        return float(np.mean(totals))

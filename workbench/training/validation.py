"""The world model's loss on episodes that it does not train on."""

from collections.abc import Sequence

import numpy as np
import torch

from workbench.data.episode import Episode
from workbench.data.recorded import checked_steps
from workbench.models.base import Model
from workbench.models.observations import Packed
from workbench.models.rng import Rng
from workbench.models.sequences import Batch

EVERY = 100  # updates between two measurements
BATCHES, CONTEXT = 4, 32  # the context is the steps that are only watched, before each sequence


class Validation:
    """Its sequences and its random numbers are the same each time, so the curve moves only with the model."""

    def __init__(self, model: Model, episodes: Sequence[Episode]) -> None:
        self.model, self.batches, settings = model, [], model.settings
        random, lengths = np.random.default_rng(0), np.array(list(map(len, episodes)))
        for _ in range(BATCHES):
            rows = []
            for number in random.choice(len(episodes), settings.batch_size, p=lengths / lengths.sum()):
                last = random.integers(1, lengths[number] + 1)
                times = np.maximum(last + np.arange(1 - CONTEXT - settings.batch_length, 1), 0)
                steps = checked_steps(model, episodes[number].part(times[0], last))
                rows.append({name: values[times - times[0]] for name, values in steps.items()})
            self.batches.append({name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in rows[0]})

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

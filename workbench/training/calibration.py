"""Fitting each observation key's scale to the data, at the first update and whenever the data has outgrown it."""

import torch

from workbench.data.replay import Replay
from workbench.models.base import Model
from workbench.models.observations import Packed
from workbench.models.scaling import Scale

SAMPLE_STEPS = 1000
GROWTH = 1.5  # of an element's spread, below which it keeps its scale
# A new scale upsets the networks, so it takes a batch this far out in their units, which for a vector is 20 deviations.
LIMIT = 3.0
SHARED_LIMIT, SHARED_EVERY = 1.5, 20  # where keys compete, a closer look every so many updates


@torch.no_grad()
def keep_calibrated(model: Model, replay: Replay, batch: Packed, updates: int) -> None:
    """Call it before each update. It keeps no state but the scales, so a resumed run does the same."""
    scales = [module for module in model.encoder.modules() if isinstance(module, Scale)]
    if not updates:
        sample = replay.spread(SAMPLE_STEPS)
        for scale in model.modules():
            if isinstance(scale, Scale):
                scale.calibrate(sample[scale.name])
    learning = [weight.requires_grad for weight in model.encoder.parameters()]
    if not model.settings.rescale or (learning and not any(learning)):
        return  # a frozen encoder could not follow
    limit = SHARED_LIMIT if len(scales) > 1 and updates % SHARED_EVERY == 0 else LIMIT
    steps = {name: values.flatten(0, 1) for name, values in batch.items()}
    if names := [s.name for s in scales if not s.classes and s.outgrown(steps[s.name], limit)]:
        sample = replay.spread(SAMPLE_STEPS)
        for scale in model.modules():
            if isinstance(scale, Scale) and scale.name in names:
                scale.calibrate(torch.cat([sample[scale.name], steps[scale.name]]), GROWTH)

"""DreamerV3's named sizes and presets."""

from collections.abc import Collection
from typing import Any

from workbench.models.observations import Observations


def widths(deter: int, hidden: int, classes: int, depth: int, units: int, stoch: int = 32, layers: int = 3) -> dict:
    return dict(deter=deter, hidden=hidden, classes=classes, depth=depth, units=units, stoch=stoch, layers=layers)


SIZES = {
    "quick": widths(deter=128, hidden=64, classes=8, depth=4, units=64, stoch=16, layers=2),
    "quick_pixels": widths(deter=128, hidden=128, classes=16, depth=4, units=128, stoch=32, layers=1),
    # The paper's names.   deter, hidden, classes, depth, units
    "1m": widths(512, 64, 4, 4, 64),
    "12m": widths(2048, 256, 16, 16, 256),
    "25m": widths(3072, 384, 24, 24, 384),
    "50m": widths(4096, 512, 32, 32, 512),
    "100m": widths(6144, 768, 48, 48, 768),
    "200m": widths(8192, 1024, 64, 64, 1024),
    "400m": widths(12288, 1536, 96, 96, 1536),
    # RLlib's names: its widths on this architecture, so its weights do not fit.
    "nano": widths(16, 16, 4, 2, 16, stoch=4, layers=1),
    "micro": widths(32, 32, 8, 4, 32, stoch=8, layers=1),
    "mini": widths(64, 64, 16, 8, 64, stoch=16, layers=1),
    "XXS": widths(128, 128, 32, 16, 128, layers=1),
    "XS": widths(256, 256, 32, 24, 256, layers=1),
    "S": widths(512, 512, 32, 32, 512, layers=2),
    "M": widths(1024, 640, 32, 48, 640, layers=3),
    "L": widths(2048, 768, 32, 64, 768, layers=4),
    "XL": widths(4096, 1024, 32, 96, 1024, layers=5),
}

PRESETS: dict[str, dict[str, Any]] = {
    "quick": dict(
        size="quick",
        bins=101,
        linked_prior=True,
        memory=True,
        gain=50.0,
        balance=True,
        reward_gain=10.0,
        rescale=True,
        envs=16,
        explorer_share=0.25,
        prefill=2048,
        train_ratio=12.0,
        batch_size=32,
        batch_length=6,
        discount=0.99,
        return_lambda=0.85,
        horizon=8,
        imagine_last=4,
        entropy=0.03,
        free_nats=0.0,
        lr=5e-3,
        muon_lr=0.02,
        warmup=20,
        lr_decay=500,
        actor_lr_share=0.7,
        slow_rate=0.3,
    ),
    "paper": {},
    "atari100k": dict(train_ratio=256.0, replay_size=110_000),
    "dmc_proprio": dict(size="1m", train_ratio=1024.0, envs=16),
}
# `gain` is what a latent's nats may buy. An agent needs a coarse state soon, but a log is there to be predicted.
# The last digits of that come only once the learning rate has fallen.
PRECISE = dict(gain=5000.0, lr_decay=100)
WIDE = 100  # numbers in all the vector keys, past which `quick` takes wider layers
# A GPU takes about as long for a far larger batch. The updates per step stay as they are.
GPU_BATCH_FACTOR = 4


def adapt_quick(observations: Observations, on_gpu: bool, given: Collection[str]) -> dict[str, Any]:
    """One recipe, whose networks follow the observations. Its widths give way if the user has `given` a size."""
    values = dict(PRESETS["quick"])
    if observations.images:
        values |= dict(size="quick_pixels", image_net="lines")
    elif sum(key.shape[0] for key in observations.vectors) > WIDE and "size" not in given:
        values |= dict(hidden=128, units=128, layers=1)
    if on_gpu:
        values |= {name: GPU_BATCH_FACTOR * values[name] for name in ("batch_size", "train_ratio")}
        values["imagine_last"] = None
    return values

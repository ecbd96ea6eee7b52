"""DreamerV3's settings, named sizes and presets. The defaults are those of the authors' configs.yaml."""

from typing import Any, Literal, Self

import pydantic

from workbench.checks import Count, NonNegative, Positive, Share
from workbench.models.nn.layers import BLOCKS
from workbench.settings import Settings, Width, setting

ReturnNorm = Literal["percentiles", "advantages", "none"]


class DreamerSettings(Settings):
    # The networks.
    deter: Width = setting(None, "The width of the recurrent state, a multiple of 8.", fixed=True)
    hidden: Width = setting(None, "The width of the layers inside the RSSM.", fixed=True)
    stoch: Width = setting(None, "The number of categorical latents.", fixed=True)
    classes: Width = setting(None, "The number of classes of each latent.", fixed=True)
    depth: Width = setting(None, "Scales the channels of the image networks.", fixed=True)
    units: Width = setting(None, "The width of the layers outside the RSSM.", fixed=True)
    layers: Width = setting(None, "Layers in the vector encoder and decoder, actor and critic.", fixed=True, limit=100)

    # The world model.
    unimix: Share = setting(0.01, "The share of the uniform distribution in each latent's.")
    free_nats: NonNegative = setting(1.0, "A KL between posterior and prior below this costs nothing.")
    symlog: bool = setting(True, "Vector observations are read and predicted through symlog.", fixed=True)
    heads: Literal["twohot", "huber"] = setting("twohot", 'Rewards and values: "twohot" or "huber".', fixed=True)
    bins: Count = setting(255, "The odd number of bins of the two-hot heads.", fixed=True, limit=100_001)
    reward_grad: bool = setting(True, "The reward's loss shapes the world model.")
    value_grad: bool = setting(True, "The critic's loss on real steps shapes the world model.")

    # The actor and the critic.
    horizon: Count = setting(15, "Steps in each imagined rollout.", limit=1000)
    imagine_last: Count | None = setting(None, "Imagine from only this many last steps of each sequence.")
    return_lambda: Share = setting(0.95, "λ. Higher values trust imagined rewards more, and the critic less.")
    return_norm: ReturnNorm = setting("percentiles", 'What scales advantages: "percentiles", "advantages" or "none".')
    entropy: NonNegative = setting(3e-4, "The weight of the actor's entropy bonus.")
    min_std: Positive = setting(0.1, "The least deviation of a continuous action.")
    max_std: Positive = setting(1.0, "Its greatest.")
    repval_loss: bool = setting(True, "The critic also learns from real steps.")
    slow_rate: Share = setting(0.02, "How far the slow critic moves towards the critic in each update.")

    @pydantic.model_validator(mode="after")
    def _values_fit(self) -> Self:
        if (self.deter or 0) % BLOCKS:
            raise ValueError(f"deter must be a multiple of the core's {BLOCKS} blocks, not {self.deter}.")
        if self.bins < 3 or self.bins % 2 == 0:
            raise ValueError(f"bins must be odd and at least 3, so that the middle bin is zero, not {self.bins}.")
        if self.replays_values and self.imagine_last == 1:
            raise ValueError("repval_loss compares each step with the next. Raise imagine_last to 2 or more.")
        if self.min_std > self.max_std:
            raise ValueError(f"min_std={self.min_std} is above max_std={self.max_std}. Lower it, or raise that.")
        return self

    @property
    def features(self) -> int:
        """The width of the RSSM's features."""
        return self.deter + self.stoch * self.classes

    @property
    def replays_values(self) -> bool:
        return self.repval_loss or bool(self.loss_scales.get("repval"))

    def unused(self) -> dict[str, str]:
        unused = super().unused() | ({} if self.heads == "twohot" else {"bins": "heads='twohot'"})
        return unused | ({} if self.replays_values else {"value_grad": "repval_loss=True"})


def widths(deter: int, hidden: int, classes: int, depth: int, units: int, stoch: int = 32, layers: int = 3) -> dict:
    return dict(deter=deter, hidden=hidden, classes=classes, depth=depth, units=units, stoch=stoch, layers=layers)


SIZES = {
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
    "paper": {},
    "atari100k": dict(train_ratio=256.0, replay_size=110_000),
    "dmc_proprio": dict(size="1m", train_ratio=1024.0, envs=16),
    "dmc_vision": dict(train_ratio=256.0, envs=16),
    "crafter": dict(train_ratio=512.0),
}

"""The tile model's settings and its preset."""

from typing import Annotated, Any

from pydantic import Field

from workbench.checks import Count, NonNegative, Positive, Share, Whole
from workbench.settings import RandomPlay, Settings, Width, setting

MOST_LAPSES = 0.6  # the chance of a lapse at a step rises from one environment to the next, up to this
RANDOM_LAPSES = 0.25  # the share of the lapses that are a random action. The others repeat the last

BelowOne = Annotated[Share, Field(lt=1)]


class LapseSettings(Settings):
    lapse_share: BelowOne = setting(0.0, "The share of envs in which the agent has lapses.")

    def random_play(self, players: int) -> list[RandomPlay]:
        """Lapses show the model what follows a miss. The first environment never has any."""
        explorers = super().random_play(players)
        rows = min(int(self.lapse_share * self.envs) * players, (self.envs - 1) * players - len(explorers))
        chances = [MOST_LAPSES * (row + 1) / rows for row in range(rows)]
        return [RandomPlay("lapsing", (1 - RANDOM_LAPSES) * x, RANDOM_LAPSES * x) for x in chances] + explorers


class TileSettings(LapseSettings):
    tile: Count | None = setting(None, "The side of a tile in pixels. None makes about 16 each way.", fixed=True)
    classes: Width = setting(None, "The entries that the dictionary of tiles has room for.", fixed=True, limit=2**14)
    depth: Width = setting(None, "The width of a tile's embedding.", fixed=True, limit=512)
    units: Width = setting(None, "The width of the world's network.", fixed=True, limit=4096)
    hidden: Width = setting(None, "The width of the agent's network.", fixed=True, limit=4096)
    layers: Width = setting(None, "The blocks in each of the two.", fixed=True, limit=100)
    cut: BelowOne = setting(
        0.25, "Near a change, a dream leaves out what is under this times as likely as the likeliest."
    )
    sudden_cut: BelowOne = setting(0.25, "Likewise, far from any change. At 0, rare events have their true chances.")
    batch_length: Annotated[Whole, Field(ge=3)] = setting(6, "Steps in each of the agent's sequences.", limit=10_000)
    entropy: Positive = setting(0.03, "The agent's temperature.")
    return_lambda: Share = setting(0.9, "λ, of the agent's traces.")
    actor_lr_share: NonNegative = setting(0.7, "The agent's share of the learning rate.")
    slow_rate: Share = setting(0.02, "How far the agent's target network moves in each update.")


SIZES = {"tiles": dict(classes=2048, depth=16, units=128, hidden=96, layers=2)}
PRESET: dict[str, Any] = dict(
    model="tiles",
    size="tiles",
    cut=0.1,
    sudden_cut=0.0,
    envs=32,
    explorer_share=0.125,
    lapse_share=0.375,
    prefill=4096,
    replay_size=400_000,
    train_ratio=24.0,
    batch_size=128,
    discount=0.98,
    lr=3e-3,
    muon_lr=0.02,
    warmup=20,
    lr_decay=4000,
    log_every=50,
)

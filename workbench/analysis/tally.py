"""Sums over episodes, as a table of measures with intervals."""

import collections
from typing import Any

import numpy as np
import pandas as pd

COLUMNS = ["model", "measure", "horizon", "value", "low", "high"]
RESAMPLES = 1000
FEWEST_EPISODES = 5  # below which a bootstrap's interval is far too narrow


class Tally:
    """Each measure is a ratio of two sums over the episodes, which the bootstrap draws again."""

    def __init__(self) -> None:
        self.sums: Any = collections.defaultdict(lambda: collections.defaultdict(lambda: np.zeros(2)))

    def add(self, model: str, measure: str, horizon: int | None, episode: int, top: float, bottom: float = 1) -> None:
        self.sums[model, measure, horizon][episode] += top, bottom

    def table(self, seed: int) -> pd.DataFrame:
        rows = []
        for (model, measure, horizon), episodes in self.sums.items():
            sums, power = np.array(list(episodes.values())), 0.5 if "rmse" in measure else 1
            if np.isnan(sums).any() or not sums[:, 1].any():
                continue
            interval = np.full(2, np.nan)
            if np.count_nonzero(sums[:, 1]) >= FEWEST_EPISODES:
                drawn = sums[np.random.default_rng(seed).integers(len(sums), size=(RESAMPLES, len(sums)))].sum(1)
                interval = np.quantile(np.divide(*drawn[drawn[:, 1] > 0].T), [0.025, 0.975])
            rows.append((model, measure, horizon, *np.array([np.divide(*sums.sum(0)), *interval]) ** power))
        return pd.DataFrame(rows, columns=COLUMNS).astype({"horizon": "Int64"})

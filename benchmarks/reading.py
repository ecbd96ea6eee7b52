"""How long `read_episodes` takes over a CSV of a million rows, beside pandas.

python benchmarks/reading.py
"""

import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb

ROWS = 1_000_000

if __name__ == "__main__":
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(ROWS, 3)), columns=["angle", "speed", "action"])
    with tempfile.TemporaryDirectory() as folder:
        for style in {}, {"sep": ";", "decimal": ","}:
            table.assign(episode=np.arange(ROWS) // 200).to_csv(path := Path(folder, "log.csv"), index=False, **style)
            readers = partial(wb.read_episodes, path), partial(pd.read_csv, path, **style)
            ours, theirs = (timeit.timeit(reader, number=1) for reader in readers)
            print(f"{ROWS:,} rows {style}: {ours:.1f} s, {ours / theirs:.1f} times pandas' own", flush=True)

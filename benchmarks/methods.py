"""The methods in the notebooks, run from the notebooks' own cells with several seeds.

    python benchmarks/methods.py                     # five seeds of each: about an hour
    python benchmarks/methods.py 09_plan --seeds 0

A notebook sets `SEED` in its first code cell, and keeps its figures in `results`.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat

from workbench.cli.lab import copy_notebooks

NOTEBOOKS = ["06_inside", "09_plan", "10_explore", "11_compare", "12_whole_model"]


def results(name, seed):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        copy_notebooks(Path(folder))
        first, *rest = (cell.source for cell in nbformat.read(f"{name}.ipynb", 4).cells if cell.cell_type == "code")
        names = {"__name__": "__main__"}
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            for source in first, f"SEED = {seed}", *rest:
                exec(source, names)
        plt.close("all")
    return names["results"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("notebooks", nargs="*", default=NOTEBOOKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    options = parser.parse_args()
    plt.switch_backend("agg")
    for name in options.notebooks:
        for seed in options.seeds:
            started = time.monotonic()
            found = "; ".join(f"{key} {value:.3g}" for key, value in results(name, seed).items())
            print(f"{name}, seed {seed}, {time.monotonic() - started:.0f} s: {found}", flush=True)


if __name__ == "__main__":
    main()

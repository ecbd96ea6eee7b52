"""Tiny tasks whose best return and true chances are known, in the spirit of bsuite (Osband et al., 2020).

    python benchmarks/battery.py                                 # every task, with three seeds
    python benchmarks/battery.py --tasks "memory 10" --seeds 0 --settings '{"batch_length": 8}'

A score is 0 for random play and 1 for the best. `chance` is the model's predicted chance over the true one.
The tasks are the cells of notebooks/13_battery.ipynb that are tagged `battery`.
"""

# ruff: noqa: F821

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "13_battery.ipynb"
for cell in json.loads(NOTEBOOK.read_bytes())["cells"]:
    if "battery" in cell["metadata"].get("tags", ()):
        exec("".join(cell["source"]))  # into this module, where other processes can find the tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    parser.add_argument("--updates", type=int, default=1500)
    parser.add_argument("--every", type=int, help="measure after each so many updates, and stop a run that is good")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--settings", type=json.loads, default={}, help="keywords of Experiment, as JSON")
    options = vars(parser.parse_args())
    processes, settings = options.pop("processes"), options.pop("settings")
    with ProcessPoolExecutor(processes or 1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        print(run(map=pool.map if processes else map, **settings, **options).to_string(na_rep=""))


if __name__ == "__main__":
    main()

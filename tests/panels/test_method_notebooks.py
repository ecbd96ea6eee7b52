"""The methods run, on a short budget. benchmarks/methods.py shows what they reach."""

import re

import nbclient
import nbformat
import pytest

from workbench.cli.lab import copy_notebooks

BUDGETS_AND_CHECKS = {
    "09_plan": (
        "UPDATES, GAMES, PPO_STEPS = 30, 1, 1",
        """
assert set(results) == {"planner", "actor", "height for 0.5", "height for -0.5", "PPO"} and ppo.num_timesteps > 0
assert results["height for 0.5"] != results["height for -0.5"] and len(planned[0]) == 200
""",
    ),
    "10_explore": (
        "STEPS = 2300",
        """
plain, curious = maps.values()
assert len(plain) >= 2300 and (plain[:2000] == curious[:2000]).all() and (plain[2200:2300] != curious[2200:2300]).any()
""",
    ),
    "12_whole_model": ("UPDATES, GAMES = 60, 1", "assert same and exp.updates == 60 and len(games[0][0]) == 200"),
    "13_battery": ("UPDATES = 2", "assert scores.shape == (1, 2) and default['chance'].count().item() == 1"),
    "14_logs": ("SECONDS, CLIPS = 1, 3", "assert exp.updates and video.updates and len(card.table) > 20"),
    "11_compare": (
        "STEPS = 2100",
        """
assert (runs.table.status == "finished").all() and runs.table.updates.min() > 0 and len(results) == 4
""",
    ),
}
SHORTER = {
    r'"memory 10", "rewards × 1e-4", ': "",
    r"run in range\(100\)": "run in range(10)",
    r"n_steps=2048": "n_steps=64",
    r"learn\(4096": "learn(64",
    r"size=\(96,": "size=(12,",
}


@pytest.mark.parametrize("name", BUDGETS_AND_CHECKS)
@pytest.mark.slow
def test_run_all_on_a_short_budget(name, tmp_path):
    copy_notebooks(tmp_path)
    notebook, (budget, check) = nbformat.read(tmp_path / f"{name}.ipynb", 4), BUDGETS_AND_CHECKS[name]
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in code:
        assert not re.search(r"\._[a-z]|\.trainer\b", cell.source), "A method needs only public names."
        assert cell.source.count("\n") < 50
        for long, short in SHORTER.items():
            cell.source = re.sub(long, short, cell.source)
    code[0].source += f"\n{budget}"
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)

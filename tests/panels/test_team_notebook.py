from pathlib import Path

import nbclient
import nbformat
import pytest

SHORTER = {"UPDATES, GAMES = 1500, 50": "UPDATES, GAMES = 5, 2"}
CHECK = """
assert exp.updates == 5 and len(seen) == wb.flat_obs_dim(env.policy_space) == 14
assert state.shape == wb.flat_state_space(env.state_space).shape
agents, tasks = state[:12].reshape(3, 4), state[12:18].reshape(3, 2)  # the keys hold what they are said to
np.testing.assert_allclose(seen, [*agents[0], *(np.r_[tasks, agents[1:, 2:]] - agents[0, 2:]).flat], atol=1e-6)
np.testing.assert_allclose(scores.trained[0], exp.evaluate(1, seed=1000)[0])
"""


@pytest.mark.slow
def test_run_all_with_a_short_budget(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks" / "08_team.ipynb", 4)
    for long, short in SHORTER.items():
        (cell,) = [cell for cell in notebook.cells if long in cell.source]
        cell.source = cell.source.replace(long, short)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECK))
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    assert sum("image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])) == 2

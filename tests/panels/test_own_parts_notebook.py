from pathlib import Path

import nbclient
import nbformat

CHECK = """
assert exp.evaluate(5).mean() > 15  # random play scores about 0, and perfect play about 25
losses = exp.metrics["loss/extra"].dropna()
assert losses.iloc[-1] < losses.iloc[0] / 2
"""


def test_the_notebook_learns_with_its_own_parts(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks" / "04_your_own.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECK))
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)

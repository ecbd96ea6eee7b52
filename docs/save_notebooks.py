"""Run notebooks from top to bottom, and save their outputs as a reader without a kernel should see them.

    python docs/save_notebooks.py             # all, which takes about 45 minutes
    python docs/save_notebooks.py 05 14       # those that begin so

They run in a scratch copy. A panel is saved as its picture, under a line which says that it is an example.
"""

import base64
import io
import re
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
from PIL import Image

from workbench.cli.lab import copy_notebooks

FOLDER = Path(__file__).parents[1] / "notebooks"
PRESSES = {  # what a reader does by hand, after the cell that holds this text
    "picker = panels.EnvironmentPicker()": "picker.value = 'pong'",
    "panels.TrainingPanel(picker, seconds=180)": "; ".join(
        f"training.session.open(picker.value, {preset!r}); train()" for preset in ("quick", "grid")
    ),
    "panels.TrainingPanel(pendulum, seconds=120)": "train()",
    'panels.TrainingPanel(picker, preset="tiles")': "train()",
}
HELPER = """
def train():
    import time
    training.start()
    end = time.monotonic() + 180
    while training.session.running and time.monotonic() < end:
        time.sleep(1)
    training.stop()
    training.update_snapshot()  # nbclient does not hear the panel's thread, which speaks for an earlier cell.
"""
PANEL = re.compile(r"<\w*(Panel|Picker|Viewer|Browser|Explorer)>")
EXAMPLE = "> **An example, not your own panel. Run this cell to get the panel, also after reloading the page.{}**"
STOPS = " That stops and saves any training that is still under way."


def run(name: str) -> None:
    notebook = nbformat.read(FOLDER / name, 4)
    own, notebook.cells = notebook.cells, []
    for cell in own:
        presses = [HELPER + code for text, code in PRESSES.items() if text in cell.source]
        notebook.cells += [cell, *map(nbformat.v4.new_code_cell, presses)]
    with tempfile.TemporaryDirectory() as scratch:
        copy_notebooks(Path(scratch))
        options = {"resources": {"metadata": {"path": scratch}}, "timeout": None, "record_timing": False}
        nbclient.NotebookClient(notebook, store_widget_state=False, coalesce_streams=True, **options).execute()
    notebook.cells = own
    for count, cell in enumerate((cell for cell in own if cell.cell_type == "code"), 1):
        cell.execution_count, cell.outputs = count, [x for output in cell.outputs for x in saved(output, count)]
    nbformat.write(notebook, FOLDER / name)


def saved(output: nbformat.NotebookNode, count: int) -> list[nbformat.NotebookNode]:
    data = output.get("data", {})
    if data.get("text/plain") == "":  # a widget, or its style
        return []
    if "execution_count" in output:
        output.execution_count = count
    if "image/png" in data:
        picture, smaller = Image.open(io.BytesIO(base64.b64decode(data["image/png"]))), io.BytesIO()
        picture.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(smaller, "PNG", optimize=True)
        data["image/png"] = base64.b64encode(smaller.getvalue()).decode()
    if panel := PANEL.fullmatch(data.get("text/plain", "")):
        label = EXAMPLE.format(STOPS * (panel[0] == "<TrainingPanel>"))
        return [nbformat.v4.new_output("display_data", {"text/markdown": label}), output]
    return [output]


if __name__ == "__main__":
    for path in sorted(FOLDER.glob("*.ipynb")):
        if path.name.startswith(tuple(sys.argv[1:]) or ""):
            run(path.name)
            print("Saved", path.name, flush=True)

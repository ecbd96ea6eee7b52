"""The notebooks that come with the package, and JupyterLab on a copy of them."""

import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tyro.conf import Positional, Suppress

from workbench.cli.flags import Folder
from workbench.files import write_file

MODELS = ("pong", "models/pong", "models/breakout")  # the saved runs that the notebooks open


def copy_notebooks(folder: Path) -> list[Path]:
    """Write the notebooks and the trained models that `folder` lacks, and give the paths of all the notebooks."""
    package = Path(__file__).parents[1]
    home = package if (package / "notebooks").is_dir() else package.parent  # a wheel, or an editable install
    originals = sorted(home.glob("notebooks/*.ipynb"))
    if not originals:
        raise FileNotFoundError(f"There are no notebooks in {package}. Install dreamer-workbench again.")
    for original in originals:
        if not os.path.lexists(folder / original.name):
            write_file(folder / original.name, original.read_bytes())
    for name in MODELS:
        if (model := home / "notebooks" / name).is_dir() and not (folder / name).exists():  # never mix two runs' files
            (folder / name).parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as draft:  # half a copy would pass for the user's own
                shutil.copytree(model, Path(draft, name), copy_function=shutil.copyfile).rename(folder / name)
    return [folder / original.name for original in originals]


def lab(folder: Positional[Folder] = Path("notebooks"), jupyter_flags: Suppress[tuple[str, ...]] = ()) -> None:
    """Open the notebooks in JupyterLab, on localhost. Flags after -- go to JupyterLab.

    Args:
        folder: Where the notebooks are copied to. One that is there already is left as it is.
    """
    if not all(importlib.util.find_spec(module) for module in ("jupyterlab", "ipywidgets", "anywidget")):
        raise ImportError('The notebooks need JupyterLab and its widgets. Run: pip install "dreamer-workbench[lab]"')
    first = copy_notebooks(folder.expanduser().resolve())[0]
    os.chdir(first.parent)
    # This process becomes JupyterLab, so that signals and the exit code are its own.
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", first.name, "--ip=localhost", *jupyter_flags])

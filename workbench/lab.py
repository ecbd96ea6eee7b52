"""The notebooks that come with the package, and JupyterLab on a copy of them."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn


def copy_notebooks(folder: Path) -> list[Path]:
    """Write the notebooks that `folder` lacks, and give the paths of all."""
    package = Path(__file__).parent
    home = package if (package / "notebooks").is_dir() else package.parent  # a wheel, or an editable install
    originals = sorted(home.glob("notebooks/*.ipynb"))
    if not originals:
        raise FileNotFoundError(f"There are no notebooks in {package}. Install dreamer-workbench again.")
    folder.mkdir(parents=True, exist_ok=True)
    for original in originals:
        with contextlib.suppress(FileExistsError), open(folder / original.name, "xb") as copy:
            copy.write(original.read_bytes())
    return [folder / original.name for original in originals]


def open_lab(folder: Path, jupyter_flags: Sequence[str]) -> NoReturn:
    """Become JupyterLab, so that signals and the exit code are its own."""
    if not all(importlib.util.find_spec(module) for module in ("jupyterlab", "ipywidgets")):
        raise ImportError('The notebooks need jupyterlab and ipywidgets. Run: pip install "dreamer-workbench[lab]"')
    first = copy_notebooks(folder.expanduser().resolve())[0]
    os.chdir(first.parent)
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", first.name, "--ip=localhost", *jupyter_flags])

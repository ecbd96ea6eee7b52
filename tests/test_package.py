"""The package as a user installs it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TRAIN = """
import sys
sys.modules.update(dict.fromkeys(["IPython", "ipywidgets", "ipykernel", "jupyterlab", "ray"]))  # importing these fails
import workbench as wb
exp = wb.Experiment("CartPole-v1", size="nano")
exp.train(updates=2)
print(wb.__file__, exp.updates)
"""


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_installs_and_trains_outside_the_checkout_without_jupyter_or_ray(source, tmp_path):
    if source == "wheel":
        python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)  # by way of the source archive
        package = next(tmp_path.glob("*.whl"))
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is not a git checkout")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, package)
    installed = os.environ | {"PYTHONPATH": str(site)}
    output = python("-c", TRAIN, cwd=tmp_path, env=installed)
    assert output.strip() == f"{site / 'workbench' / '__init__.py'} 2"
    if source == "wheel":
        assert "evaluate" in python(site / "bin" / "workbench", "--help", cwd=tmp_path, env=installed)
        python("-m", "workbench", "lab", "--", "--version", cwd=tmp_path, env=installed)
        notebooks = [*sorted(path.name for path in ROOT.glob("notebooks/*.ipynb")), "models", "pong"]
        for folder in site / "workbench", tmp_path:
            assert sorted(path.name for path in folder.glob("notebooks/*")) == notebooks

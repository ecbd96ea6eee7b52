"""Each model owns its settings, and the paper's algorithm needs no variant."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import workbench as wb
from tests.common import tiny, trained
from workbench.models.registry import FIELDS, resolve_settings

PACKAGE = Path(wb.__file__).parent
NOT_OF_TILES = dict(horizon=3, memory=True, deter=16, stoch=2, bins=5, gain=5, tries=2, free_nats=0, event_share=0.5)


@pytest.mark.parametrize("name", NOT_OF_TILES)
def test_the_tile_model_refuses_what_it_would_not_read(name):
    with pytest.raises(ValueError, match=f"'tiles' has no setting {name}"):
        wb.Experiment("pong", "tiles", **{name: NOT_OF_TILES[name]})


@pytest.mark.parametrize(
    "preset, settings, message",
    [
        ("quick", dict(tile=4), "'rssm' has no setting tile"),
        ("quick", dict(return_norm="none"), "no effect.*reward_gain=None"),
        ("paper", dict(heads="huber", bins=5), "no effect.*twohot"),
        ("paper", dict(rescale=True), "no effect.*a gain"),
        ("grid", dict(imagine_last=2), "no effect.*tries=None"),
        ("dmc_vision", dict(key_kinds={"observation": "vector"}), "pixels=True"),
        ("tiles", dict(tile=10_000), "larger than the image"),
        ("tiles", dict(units=10**7), "past the limit"),
    ],
)
def test_a_setting_that_would_do_nothing_or_cannot_work_is_refused(preset, settings, message):
    with pytest.raises(ValueError, match=message):
        wb.Experiment("pong", preset, **settings)


@pytest.mark.parametrize("model", ["grid", "tiles"])
def test_a_named_model_brings_its_preset(model):
    assert resolve_settings("quick", {"model": model}) == resolve_settings(model, {})


def test_a_departure_can_join_a_saved_run(tmp_path):
    trained(preset="paper", folder=tmp_path)
    exp = wb.Experiment.load(tmp_path, tries=2, blind_share=0.5, device="cpu")
    exp.train(updates=2, progress=False)
    assert exp.agent.value_spreads.all() and wb.Experiment.load(tmp_path).settings.tries == 2
    with pytest.raises(ValueError, match="cannot change gain"):
        wb.Experiment.load(tmp_path, gain=50)


def test_the_papers_folder_names_no_setting_of_a_variant():
    others = FIELDS.keys() - type(tiny(preset="paper").settings).model_fields.keys()
    for path in [*PACKAGE.glob("models/dreamer/*.py"), PACKAGE / "models" / "rssm.py"]:
        assert not {*others, "quick", "grid", "tiles"} & set(re.findall(r"\w+", path.read_text("utf-8").lower())), path


@pytest.mark.parametrize("folder", ["quick", "grid", "tiles"])
@pytest.mark.slow
def test_paper_trains_with_a_variant_deleted(folder, tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "workbench", ignore=shutil.ignore_patterns(folder))
    registry = tmp_path / "workbench" / "models" / "registry.py"
    registry.write_text(re.sub(rf".*workbench.models.{folder}:.*\n", "", registry.read_text("utf-8")), "utf-8")
    code = """import os, workbench as wb, workbench.cli, workbench.panels
assert wb.__file__.startswith(os.getcwd())
exp = wb.Experiment("CartPole-v1", "paper", size="nano", batch_length=4, prefill=16, folder="run")
exp.train(updates=2)
assert wb.Experiment.load("run").updates == 2"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, check=True)

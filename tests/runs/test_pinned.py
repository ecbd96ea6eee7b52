"""Runs saved by a released version do next what they did then. Never rewrite these fixtures."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests.runs.pinned import RUNS, SMALL, Walk, start, what_comes_next

PINNED = Path(__file__).parents[1] / "fixtures" / "pinned"


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.filterwarnings("error")
def test_the_next_update_reconstruction_and_dream_stay_the_same(name, tmp_path):
    expected = json.loads((PINNED / f"{name}.json").read_text())
    found = what_comes_next(start(name, shutil.copytree(PINNED / name, tmp_path / name)))
    if "move/value_spreads" in found.keys() - expected.keys():  # format 2 kept them in the return range
        assert found.pop("move/return_range") == [0, 0, 0]
        found["move/return_range"] = found.pop("move/value_spreads")
    if "move/advantage_moments" in found.keys() - expected.keys():  # it is newer than the run, and unused in it
        assert found.pop("move/advantage_moments") == [0, 0, 0]
    if name == "tiles":  # it dreams as it did, and so its agent learns, but its world learns by today's loss
        of_world = re.compile(r"move/(world|average|scene.(sim|spon|moves))|metrics/(loss$|loss/world|grad_norm)")
        found, expected = ({k: x for k, x in one.items() if not of_world.match(k)} for one in (found, expected))
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        whole_pixels = key.endswith("/image")
        tolerance = 1 if whole_pixels else 1e-6 + (3e-3 if key.startswith("move/") else 1e-4) * np.abs(values).max()
        np.testing.assert_allclose(found[key], values, rtol=0, atol=tolerance, err_msg=key)


def test_a_run_of_tiles_that_starts_from_an_old_one_has_its_world(tmp_path):
    options, preset, settings, _ = RUNS["tiles"]
    given = {name: value for name, value in (SMALL | settings).items() if value is not None}
    old = start("tiles", shutil.copytree(PINNED / "tiles", tmp_path / "old"))
    new = wb.Experiment(lambda: Walk(**options), preset, init=PINNED / "tiles", **given)
    for name, value in old.agent.average.state_dict().items():
        assert torch.equal(new.agent.average.state_dict()[name], value), name
    assert new.agent.scene.moves.all() and not any(x.any() for x in new.agent.average.steer.parameters())

    other = wb.Experiment(lambda: Walk(**options, continuous=True), preset, init=PINNED / "tiles", **given)
    assert other.agent.world.steer.weight.any()

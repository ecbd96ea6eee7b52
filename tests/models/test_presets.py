"""How `quick` follows the spaces. benchmarks/learning.py shows what it then learns."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import workbench as wb
from tests.common import tiny
from workbench.models.quick.settings import PRESET
from workbench.studies.grid import plan


def seeing(space):
    return lambda: gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda _: space.sample(), space)


@pytest.mark.parametrize(
    "space, given, widths",
    [
        (spaces.Discrete(16), {}, (64, 16)),
        (spaces.Discrete(500), {}, (128, 16)),
        (spaces.Discrete(500), dict(size="nano"), (16, 4)),
        (spaces.Discrete(500), dict(stoch=4), (128, 4)),
        (spaces.Box(0, 1, (100,)), {}, (64, 8)),
        (spaces.Box(0, 1, (10, 10, 4), np.bool_), {}, (128, 16)),
        (spaces.Dict(a=spaces.Discrete(16), b=spaces.Box(0, 255, (16, 16, 3), np.uint8)), {}, (128, 32)),
    ],
)
def test_the_widths_of_quick_follow_the_spaces(space, given, widths):
    with wb.Experiment(seeing(space), device="cpu", **given) as exp:
        assert (exp.settings.units, exp.settings.stoch) == widths


def test_the_same_call_and_a_sweep_find_a_run_whose_settings_came_from_its_spaces(tmp_path):
    (run,) = plan("FrozenLake-v1", {}, [0], tmp_path, {"device": "cpu"})
    (first := wb.Experiment("FrozenLake-v1", folder=run.folder, device="cpu")).save()
    assert wb.Experiment("FrozenLake-v1", folder=run.folder, device="cpu").settings == first.settings
    assert [again.folder for again in plan("FrozenLake-v1", {}, [0], tmp_path, {"device": "cpu"})] == [run.folder]


def test_muon_follows_the_learning_rate_unless_it_is_given(tmp_path):
    lr, muon_lr = PRESET["lr"], PRESET["muon_lr"]
    assert tiny(lr=lr / 10).settings.muon_lr == pytest.approx(muon_lr / 10)
    assert tiny(lr=lr / 10, muon_lr=0.5).settings.muon_lr == 0.5
    assert tiny(lr=0).settings.muon_lr is None and tiny(lr=lr / 10, muon_lr=None).settings.muon_lr is None
    tiny(folder=tmp_path).save()
    (loaded := wb.Experiment.load(tmp_path, lr=lr / 3, device="cpu")).save()
    assert loaded.settings.muon_lr == pytest.approx(muon_lr / 3, rel=1e-5)
    assert tiny(folder=tmp_path, lr=lr / 3).settings == loaded.settings

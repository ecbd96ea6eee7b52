"""What cannot fit is refused before it is made."""

import functools

import gymnasium as gym
import pytest

import workbench as wb
from tests.common import tiny, trained


@pytest.mark.parametrize("name", ["batch_size", "envs", "layers", "horizon", "batch_length", "tries"])
def test_a_setting_past_its_limit_is_named(name):
    with pytest.raises(ValueError, match=f"{name}=100,000,000 is past the limit"):
        wb.Experiment("CartPole-v1", device="cpu", **{name: 10**8})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (dict(deter=8_000_000), "deter=8,000,000.*"),
        (dict(stoch=10**7), "stoch=10,000,000.*"),
        (dict(units=10**6, layers=2), "units=1,000,000.*"),
        (dict(batch_size=10**5, horizon=500, imagine_last=None), "batch_size=100000, batch_length=4, horizon=500"),
    ],
)
@pytest.mark.slow
def test_what_cannot_fit_is_named_with_its_memory(settings, named):
    with pytest.raises(MemoryError, match=rf"{named} needs about [\d,]+ GiB"):
        wb.Experiment("CartPole-v1", device="cpu", **settings)


def test_a_huge_dream_or_change_is_refused(tmp_path):
    exp = trained(folder=tmp_path)
    with pytest.raises(MemoryError, match="steps=1,000,000,000"):
        exp.imagine(exp.record(3), 1, steps=10**9)
    with pytest.raises(MemoryError, match="num_envs=1,000,000,000"):
        exp.as_env(10**9)
    with pytest.raises(MemoryError, match="horizon=1000"):
        wb.Experiment.load(tmp_path, batch_size=10**5, horizon=1000)


def test_a_space_nested_too_deeply_is_refused():
    class Deep(gym.Env):
        action_space = gym.spaces.Discrete(2)
        observation_space = functools.reduce(lambda space, _: gym.spaces.Dict(a=space), range(2000), action_space)

    with pytest.raises(ValueError, match="limit of 64"):
        tiny(Deep)

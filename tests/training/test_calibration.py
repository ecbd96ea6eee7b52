"""No key's units, offset or behaviour in the prefill drowns or hides it or another."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import workbench as wb
from tests.common import same_weights, tiny, trained
from workbench.analysis.measures import relative_error
from workbench.models.nn.scaling import Scale

ANY = spaces.Box(-np.inf, np.inf, (1,), np.float64)
PICTURE = spaces.Box(0, 255, (16, 16, 3), np.uint8)


class Sensors(gym.Env):
    """A lamp of random brightness, and a second key that is `read(steps so far, random)`."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, read):
        self.observation_space = spaces.Dict(lamp=spaces.Box(0, 1, (1,)), other=space)
        self.read, self.steps = read, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        self.steps += 1
        other = self.observation_space["other"]
        value = np.broadcast_to(self.read(self.steps, self.np_random), other.shape).astype(other.dtype)
        return {"lamp": self.np_random.random(1, np.float32), "other": value}, 0.0, False, self.steps % 50 == 0, {}


def spread_as_read(exp):
    """The deviation of the latest values of the second key, in the networks' units, ignoring the rarest."""
    replay = exp.trainer.replay
    values = replay.observations(replay.slots(replay.added - 100, replay.added))["other"]
    scaled = [s(values) for s in exp.agent.modules() if isinstance(s, Scale) and s.name == "other"]
    assert len(scaled) == 2 - ("other" in exp.agent.carried) and torch.equal(scaled[0], scaled[-1])
    return float(scaled[0].flatten().abs().quantile(0.9)), float(scaled[0].std(0).mean())


CASES = {
    "tiny": (ANY, lambda t, r: 1e-12 * r.integers(2)),
    "huge": (ANY, lambda t, r: 1e15 * r.normal()),
    "offset": (ANY, lambda t, r: 1e4 + 0.1 * r.normal()),
    "wakes tiny": (ANY, lambda t, r: 1e-6 * r.normal() * (t > 230)),
    "wakes huge": (ANY, lambda t, r: 1e6 * r.normal() * (t > 230)),
    "hums, then moves": (ANY, lambda t, r: r.normal() * (1 if t > 230 else 1e-7)),
    "one glitch": (ANY, lambda t, r: 1e9 if t == 9 else r.normal()),
    "black, then moves": (PICTURE, lambda t, r: r.integers(256) * (t > 230)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_a_key_is_read_at_about_unit_size(name):
    exp = trained(lambda: Sensors(*CASES[name]), 45, prefill=200, batch_size=8, train_ratio=4)
    size, spread = spread_as_read(exp)
    assert size < 4 and spread > 0.3


@pytest.mark.slow
def test_a_picture_that_is_black_in_the_prefill_leaves_the_lamp_to_be_learnt():
    """The error is 0.1 to 0.2 if the picture moves from the start, and near 1 without `rescale`."""

    def read(t, r):
        return np.roll(np.eye(16)[..., None] * 255, r.integers(16), 0) * (t > 150)

    exp = wb.Experiment(lambda: Sensors(PICTURE, read), size="quick", envs=1, prefill=128, horizon=2, device="cpu")
    exp.train(updates=150, progress=False)
    episode = exp.record(49)
    episode.observations["other"][:] = [read(np.inf, np.random.default_rng(i)) for i in range(len(episode) + 1)]
    assert relative_error(episode.observations["lamp"], exp.reconstruct(episode)["lamp"]) < 0.4


def test_without_rescale_the_first_scales_stay():
    exp = trained(lambda: Sensors(*CASES["wakes huge"]), 45, prefill=200, batch_size=8, rescale=False)
    assert spread_as_read(exp)[0] > 10


@pytest.mark.slow
def test_a_run_that_rescales_resumes_exactly(tmp_path):
    def drifting():
        env = gym.make("Pendulum-v1")
        return gym.wrappers.TimeAwareObservation(env, flatten=False)

    whole, first = trained(drifting, 80, prefill=4), trained(drifting, 5, prefill=4, folder=tmp_path)
    before = first.agent.encoder.scales[1].deviation.clone()
    resumed = wb.Experiment.load(tmp_path, drifting, device="cpu")
    resumed.train(updates=75, progress=False)
    assert resumed.agent.encoder.scales[1].deviation > 2 * before and same_weights(whole, resumed)


def test_loaded_weights_keep_their_scales():
    first, second = trained(), tiny(seed=1)
    second.agent.load_state_dict(first.agent.state_dict())
    second.train(updates=1, progress=False)
    assert torch.equal(first.agent.encoder.scales[0].deviation, second.agent.encoder.scales[0].deviation)


@pytest.mark.parametrize("dtype, change", [(np.float64, 30), (np.float64, 0.01), (np.int64, 1)])
def test_small_changes_beside_a_large_offset_are_read_and_drawn(dtype, change):
    exp = trained(lambda: Sensors(spaces.Box(0, 2e9, (1,), dtype), lambda t, r: 1.7e9 + change * (t % 2)), 1)
    scale = next(scale for scale in exp.agent.encoder.scales if scale.name == "other")
    stored = torch.from_numpy(np.unique(exp.trainer.replay.latest("obs/other")))[:, None]
    assert scale(stored).ravel().tolist() == pytest.approx([-0.69, 0.69], abs=0.06)
    np.testing.assert_allclose(scale.inverse(scale(stored)), stored, rtol=0, atol=change / 100)


def test_frames_between_0_and_1_in_a_space_up_to_255_are_refused_unless_they_are_only_dark():
    space = spaces.Box(0, 255, (16, 16, 3), np.float32)
    with pytest.raises(ValueError, match=r"'other'.*between 0 and 1.*Box\(0, 1"):
        trained(lambda: Sensors(space, lambda t, r: r.random()), 1)
    assert trained(lambda: Sensors(space, lambda t, r: r.random() if t > 2 else 200), 1).updates == 1


@pytest.mark.parametrize("factor, kept", [(1000, False), (2, True)])
def test_scales_from_another_run_stay_only_if_they_fit(factor, kept, tmp_path):
    def scaled(by):
        return lambda: gym.wrappers.TransformReward(Sensors(ANY, lambda t, r: by * r.normal()), lambda r: by * (r + 1))

    def sizes(exp):
        return [x.deviation.item() for x in exp.agent.decoder.scales if x.name == "other"]

    first = trained(scaled(factor), 1, folder=tmp_path)
    expected = first if kept else trained(scaled(1), 1)
    assert sizes(trained(scaled(1), 1, init=tmp_path)) == sizes(expected)

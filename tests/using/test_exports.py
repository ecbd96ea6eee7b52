"""What leaves Python: a policy as ONNX, and a view as MP4."""

import av
import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import workbench as wb
from tests.common import nested_pendulum, tiny, trained
from tests.models.test_grid import Catch
from workbench import views
from workbench.models import nested, rng


def player(path):
    session = onnxruntime.InferenceSession(path)
    return session, np.zeros(session.get_inputs()[0].shape, np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("env", [nested_pendulum, "FrozenLake-v1", "Taxi-v4", Catch])
def test_a_step_in_onnx_is_the_policys(tmp_path, env):
    exp = trained(env, 30, **(dict(preset="grid", size="grid") if env is Catch else {}))
    session, state = player(path := exp.export(tmp_path / "policy.onnx", greedy=True))
    assert b"workbench" not in path.read_bytes()
    policy, (observation, info) = exp.policy(greedy=True), (game := exp.make_env()).reset(seed=0)
    for _ in range(3):
        with rng.most_likely():
            action, given = policy(observation, info), {"state": state}
        for key in exp.agent.observations.keys:
            value = np.asarray(nested.pick(observation, key.path), key.space.dtype)
            given["observation" + f"/{key.name}" * bool(key.path)] = value
        *actions, state = session.run(None, given | {k: x for k, x in info.items() if k == "action_mask"})
        for ours, path in zip(actions, exp.agent.actions.leaves, strict=True):
            np.testing.assert_allclose(ours, nested.pick(action, path), atol=1e-4)
        believed = torch.cat([x.flatten() for x in policy.state.values()])
        np.testing.assert_allclose(state[: len(believed)], believed, atol=1e-4)
        observation, *_, info = game.step(action)


@pytest.mark.slow
def test_a_greedy_policy_with_a_random_part_of_ones_own_is_refused(tmp_path):
    class Noisy(torch.nn.Module):
        def __init__(self, shapes):
            super().__init__()

        def forward(self, inputs):
            return inputs["observation"] + torch.randn_like(inputs["observation"])

    with pytest.raises(ValueError, match="draws random numbers"):
        tiny(encoder=Noisy).export(tmp_path / "policy.onnx", greedy=True)


@pytest.mark.slow
def test_a_sampling_policy_in_onnx_has_the_policys_spread(tmp_path):
    exp = trained("Pendulum-v1")
    (session, state), observation = player(exp.export(tmp_path / "policy.onnx")), np.float32([0, 1, 2])
    theirs = [session.run(None, {"state": state, "observation": observation})[0] for _ in range(600)]
    ours = [exp.policy(seed)(observation) for seed in range(600)]
    assert np.mean(theirs) == pytest.approx(np.mean(ours), abs=0.35)
    assert np.std(theirs) == pytest.approx(np.std(ours), rel=0.2)


def test_watch_shows_the_environments_own_picture_and_exports_as_mp4(tmp_path):
    exp = tiny()
    view = views.watch(exp, 6, seed=3, render=True)
    assert np.array_equal(view.episode.observations, exp.record(6, seed=3).observations)
    pictures = view.videos["Environment"]
    assert pictures.shape == (7, 267, 400, 3) and (pictures[0] != pictures[-1]).any()
    with av.open(view.export(tmp_path / "agent.mp4", fps=5)) as container:
        frames = list(container.decode(video=0))
    assert len(frames) == 7 and frames[-1].time == pytest.approx(1.2)
    drawn = np.asarray(view.figure(6).canvas.figure.dpi * view.figure(6).get_size_inches())
    assert abs(frames[0].width - drawn[0]) <= 1 and frames[0].to_ndarray(format="rgb24").std() > 10
    with pytest.raises(ValueError, match="render_mode='rgb_array'"):
        views.watch(wb.Experiment(lambda: gym.make("CartPole-v1"), size="nano"), render=True)

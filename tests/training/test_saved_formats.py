"""Runs saved by released versions. Never rewrite a fixture: add one for each new format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests.common import nested_pendulum

FIXTURES = Path(__file__).parents[1] / "fixtures"


def readings(exp):
    """Numbers that depend on the networks' weights and on replay, but on no random stream."""
    agent, replay = exp.agent, exp._trainer.replay
    features = torch.linspace(-1, 1, 32)
    packed = replay.observations(replay.slots(replay.oldest, replay.added))
    values = {
        "tokens": agent.encoder.tokens(packed).mean(0),
        "prior": agent.rssm.prior(agent.rssm.core.step(agent.rssm.initial(), features[:16]).deter).flatten(),
        "picture": agent.decoder(features)["picture"][:, 3, :4].flatten(),
        "entropy": agent.actor(features).entropy(),
        "value": agent.critic(features).logits[:4],
        "latents": replay.arrays["deter"][0, :20].sum(0),
        "optimizer": exp._trainer.learner.optimizer.mean.norm(),
        "totals": np.array([exp.steps, exp.updates, len(exp.metrics)]),
    }
    return {name: value.tolist() for name, value in values.items()}


@pytest.mark.parametrize("name", ["format-1"])
@pytest.mark.filterwarnings("ignore:The environment did not repeat")  # its arithmetic may differ between machines
def test_an_earlier_run_opens_whole_and_goes_on(name, tmp_path):
    exp = wb.Experiment.load(shutil.copytree(FIXTURES / name, tmp_path / name), nested_pendulum, device="cpu")
    found = readings(exp)
    for key, expected in json.loads((FIXTURES / f"{name}.json").read_text()).items():
        np.testing.assert_allclose(found[key], expected, rtol=1e-4, atol=1e-5, err_msg=key)
    exp.train(updates=2)
    assert wb.Experiment.load(tmp_path / name, nested_pendulum).updates == found["totals"][1] + 2

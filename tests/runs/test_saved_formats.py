"""Runs saved by released versions. Never rewrite a fixture: add one for each new format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests.common import nested_pendulum, trained
from workbench.training.optimizer import norms

FIXTURES = Path(__file__).parents[1] / "fixtures"


def readings(exp):
    """Numbers that depend on the networks' weights and on replay, but on no random stream."""
    agent, replay = exp.agent, exp.trainer.replay
    features = torch.linspace(-1, 1, 32)
    embedded = agent.rssm.core.from_action.register_forward_hook(lambda *_: features[None, :16])
    packed = replay.observations(replay.slots(replay.oldest, replay.added))
    values = {
        "tokens": agent.encoder(packed).mean(0),
        "prior": agent.rssm.prior[:-1](agent.rssm.core(*agent.initial(1).values(), torch.zeros(1, 4))).flatten(),
        "picture": agent.decoder(features)["picture"][:, 3, :4].flatten(),
        "entropy": agent.actor(features).entropy(),
        "value": agent.critic(features).logits[:4],
        "latents": replay.arrays["state/deter"][0, :20].sum(0),
        "optimizer": norms(exp.trainer.learner.optimizer.means.values()).norm(),
        "totals": np.array([exp.steps, exp.updates, len(exp.metrics)]),
    }
    embedded.remove()
    return {name: value.tolist() for name, value in values.items()}


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
@pytest.mark.filterwarnings("ignore:The environment did not repeat")  # its arithmetic may differ between machines
def test_an_earlier_run_opens_whole_and_goes_on(name, tmp_path):
    exp = wb.Experiment.load(shutil.copytree(FIXTURES / name, tmp_path / name), nested_pendulum, device="cpu")
    found = readings(exp)
    for key, expected in json.loads((FIXTURES / f"{name}.json").read_text()).items():
        np.testing.assert_allclose(found[key], expected, rtol=1e-4, atol=1e-5, err_msg=key)
    exp.train(updates=2)
    assert wb.Experiment.load(tmp_path / name, nested_pendulum).updates == found["totals"][1] + 2


def test_the_same_call_carries_on_with_a_run_that_is_older_than_a_setting(tmp_path):
    settings = json.loads((FIXTURES / "format-1" / "run.json").read_text())["settings"]
    assert "ending_share" not in settings
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    assert wb.Experiment(nested_pendulum, "paper", folder=folder, **settings).updates > 0


def test_a_compact_copy_is_small_close_and_can_be_trained(tmp_path):
    exp = trained(size="quick")
    exp.save(tmp_path / "plain", replay=False)
    exp.save(tmp_path / "compact", compact=True)
    plain, compact = (next((tmp_path / name).glob("state-*")).stat().st_size for name in ("plain", "compact"))
    assert compact < plain / 4
    copy = wb.Experiment.load(tmp_path / "compact")
    torch.testing.assert_close(copy.agent.state_dict(), exp.agent.state_dict(), rtol=1e-3, atol=1e-6)
    copy.train(updates=1, progress=False)
    assert copy.updates == exp.updates + 1
    with pytest.raises(ValueError, match="Save a copy"):
        copy.save(compact=True)

"""Every loss and gradient of the authors' implementation, through the learner that training uses."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from workbench.models.actions import Actions
from workbench.models.base import Rate
from workbench.models.dreamer import DreamerV3
from workbench.models.dreamer.settings import DreamerSettings
from workbench.models.nn import distributions
from workbench.models.observations import Observations
from workbench.models.sequences import Batch
from workbench.settings import Settings
from workbench.training.learner import Learner, compute_gradients, trainable
from workbench.training.optimizer import Optimizer

FOLDER = Path(os.environ.get("DREAMER_REFERENCE", Path(__file__).parents[3] / "shared" / "reference"))
pytestmark = pytest.mark.skipif(
    not FOLDER.is_dir() and not os.environ.get("CI"),
    reason="the reference data is not part of this repository; set DREAMER_REFERENCE to its folder",
)

SETTINGS = DreamerSettings(deter=32, hidden=12, stoch=6, classes=5, depth=2, units=10, layers=3, horizon=4)
IMAGE, VECTOR = spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Box(-np.inf, np.inf, (5,))
CASES = {
    "vector_discrete": (dict(vector=VECTOR), spaces.Discrete(4)),
    "pixels_discrete": (dict(image=IMAGE), spaces.Discrete(4)),
    "mixed_continuous": (dict(vector=VECTOR, image=IMAGE, mode=spaces.Discrete(3)), spaces.Box(-1, 1, (2,))),
}

# Our modules under the authors' names. A layer's norm is their "<name>norm", or "norm<i>" beside "linear<i>".
NAMES = {
    r"encoder.vectors.(\d)": r"enc/mlp\1",
    r"encoder.images.stages.(\d)": r"enc/cnn\1",
    r"rssm.core.from_deter": "dyn/dynin0",
    r"rssm.core.from_stoch": "dyn/dynin1",
    r"rssm.core.from_action": "dyn/dynin2",
    r"rssm.core.hidden_norm": "dyn/dynhid0norm",
    r"rssm.core.hidden": "dyn/dynhid0",
    r"rssm.core.gates": "dyn/dyngru",
    r"rssm.posterior.layer": "dyn/obs0",
    r"rssm.posterior.logits": "dyn/obslogit",
    r"rssm.prior.([01])": r"dyn/prior\1",
    r"rssm.prior.2": "dyn/priorlogit",
    r"decoder.vectors.mlp.(\d)": r"dec/mlp/linear\1",
    r"decoder.images.from_deter": "dec/sp0",
    r"decoder.images.from_stoch.0": "dec/sp1",
    r"decoder.images.from_stoch.1": "dec/sp2",
    r"decoder.images.norm": "dec/spnorm",
    r"decoder.images.stages.(\d)": lambda match: f"dec/conv{2 - int(match[1])}",
    r"decoder.images.out": "dec/imgout",
    r"continues.0": "con/mlp/linear0",
    r"continues.1": "con/head/logit",
    r"^reward": "rew",
    r"^critic": "val",
    r"^slow_critic": "slowval",
    r"^actor": "pol",
    r"\.mlp\.(\d)": r"/mlp/linear\1",
    r"\.out": "/head/logits",
    r"\.heads\.0\.(logits|mean)": r"/head/action/\1",
    r"\.heads\.0\.deviation": "/head/action/stddev",
    r"linear(\d)\.norm": r"norm\1",
    r"\.norm": "norm",
    r"\.map": "",
    r"\.weight": ".kernel",
    r"\.": "/",
}


@pytest.fixture(autouse=True)
def fixed_sampling(monkeypatch):
    """The rule by which the reference data was sampled."""

    def likeliest(probs):
        return torch.nn.functional.one_hot(probs.argmax(-1), probs.shape[-1]).float()

    monkeypatch.setattr(distributions, "sample_one_hot", likeliest)
    monkeypatch.setattr(distributions, "sample_normal", lambda mean, deviation: mean + 0.5 * deviation)


def their_name(name, agent):
    for index, key in enumerate(agent.observations.vectors):
        head = f"dec/vec/{key.name}/{'logits' if key.classes else 'pred'}"
        name = name.replace(f"decoder.vectors.heads.{index}", head)
    for pattern, replacement in NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def our_layout(array):
    tensor = torch.tensor(array)
    return tensor.T if tensor.ndim == 2 else tensor.permute(3, 2, 0, 1) if tensor.ndim == 4 else tensor


def assert_close(ours, theirs, name):
    ours, theirs = ours.detach().numpy(), np.asarray(theirs)
    assert ours.shape == theirs.shape, name
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max(), err_msg=name)


def names_under(data, prefix):
    return {name.removeprefix(prefix) for name in data if name.startswith(prefix)}


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients(case):
    data = dict(np.load(FOLDER / f"{case}.npz"))
    keys, action_space = CASES[case]
    agent = DreamerV3(Observations(spaces.Dict(**keys)), Actions(action_space), SETTINGS)
    weights = {their_name(name, agent): weight for name, weight in agent.named_parameters()}
    assert set(weights) == names_under(data, "weights/")
    with torch.no_grad():
        for name, weight in weights.items():
            weight.copy_(our_layout(data[f"weights/{name}"]))
        agent.return_range.copy_(torch.tensor([data["start/return_low"].item(), data["start/return_high"].item()]))
    observation = {key: data[f"batch/{key}"] for key in keys}
    batch = Batch(
        observation=agent.observations.pack(observation),
        action=torch.from_numpy(agent.actions.from_env(data["batch/prev_action"])),
        **{name: torch.tensor(data[f"batch/{name}"]) for name in ("reward", "is_first", "is_last", "is_terminal")},
        start={"deter": torch.tensor(data["start/deter"]), "stoch": torch.tensor(data["start/stoch"]).flatten(-2)},
    )

    total, losses, found = compute_gradients(agent, batch, trainable(agent))

    tokens, posterior = agent.encoder(observation), agent.rssm.posterior
    logits = posterior.logits(posterior.layer(torch.cat([losses.states["deter"], tokens], -1))).unflatten(-1, (6, 5))
    gradients = {their_name(name, agent): gradient for name, gradient in found.items()}
    assert set(gradients) == names_under(data, "grads/")
    for name, gradient in gradients.items():
        assert_close(gradient, our_layout(data[f"grads/{name}"]), f"gradient of {name}")
    Learner(agent).update(agent, batch)
    results = {
        "tokens": tokens,
        "posterior_logits": logits,
        "deter": losses.states["deter"],
        "stoch": losses.states["stoch"].unflatten(-1, (6, 5)),
        **{f"loss/{name.removeprefix('obs/')}": term for name, term in losses.terms.items()},
        "total": total,
        "return_low": agent.return_range[0],
        "return_high": agent.return_range[1],
    }
    assert set(results) == names_under(data, "expect/")
    for name, result in results.items():
        assert_close(result, data[f"expect/{name}"], name)


def test_optimizer_trace():
    data = np.load(FOLDER / "optimizer.npz")
    weights = {name: torch.tensor(data[f"start/{name}"]) for name in "ab"}
    optimizer = Optimizer(Settings(lr=1e-2, warmup=3), torch.device("cpu"))
    for step in range(6):
        gradients = {name: torch.tensor(data[f"grads/{name}"][step]) for name in weights}
        optimizer.step(weights, gradients, dict.fromkeys(weights, Rate()), torch.tensor(True))
        for name, weight in weights.items():
            assert_close(weight, data[f"expect/{name}"][step], f"{name} after step {step}")

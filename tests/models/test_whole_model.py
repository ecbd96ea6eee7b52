"""A model is one place: a user's own needs no decoder and no actor, and one of the package's can be deleted."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.common import nested_pendulum, same_weights, tiny, trained

ROOT = Path(__file__).parents[2]


def from_the_notebook():
    cells = json.loads((ROOT / "notebooks" / "12_whole_model.ipynb").read_text(encoding="utf-8"))["cells"]
    (source,) = ["".join(cell["source"]) for cell in cells if "class Latent(" in "".join(cell["source"])]
    assert len(source.splitlines()) < 80
    exec(source, names := {"wb": wb, "torch": torch, "nn": nn})
    return names["Latent"]


Latent = from_the_notebook()


class Complete(Latent):
    """With everything that a model may add, and with dropout."""

    def __init__(self, observations, actions, settings):
        super().__init__(observations, actions, settings)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(self.width, 4 + 2 + 2))

    def predict_observation(self, features):
        return self.head(features)[..., :4]

    def predict_continue(self, features):
        return self.head(features)[..., 4].sigmoid()

    def predict_value(self, features):
        return self.head(features)[..., 5]

    def policy(self, features):
        return torch.distributions.Categorical(logits=self.head(features)[..., 6:])

    def loss(self, features, batch):
        error = self.predict_observation(features) - batch.observation["observation"]
        return super().loss(features, batch) | {"drawn": error.square()}


@pytest.mark.parametrize(("env", "model"), [(nested_pendulum, Latent), ("Taxi", Latent), ("CartPole-v1", Complete)])
@pytest.mark.filterwarnings("error")
def test_it_trains_and_resumes_exactly(env, model, tmp_path):
    first = trained(env, folder=tmp_path, model=model, envs=2, keep_every=5)
    assert model.__name__ in repr(first) and not same_weights(first, tiny(env, model=model))
    with pytest.raises(ValueError, match=r"load\(folder, model=\.\.\.\)"):
        wb.Experiment.load(tmp_path, env)
    for resumed in tiny(env, folder=tmp_path, model=model, envs=2, keep_every=5), None:
        resumed = resumed or wb.Experiment.load(tmp_path, env, model=model, device="cpu")
        resumed.encode(resumed.record(3, policy="random"))
        resumed.train(updates=2, progress=False)
    assert same_weights(resumed, trained(env, 9, model=model, envs=2)) and resumed.at(5).updates == 5


def test_its_defaults_come_between_the_preset_and_the_users_settings():
    class Slow(Latent):
        defaults = {"lr": 1e-4, "log_every": 3}

    settings = tiny(model=Slow, log_every=7).settings
    assert (settings.lr, settings.log_every, settings.gain) == (1e-4, 7, tiny().settings.gain)


def test_with_no_actor_it_collects_at_random_and_serves_rollouts():
    exp = trained("Pendulum-v1", model=Latent, prefill=400)
    taken = exp.trainer.replay.arrays["action"][0, 1:200]
    assert taken.min() < -0.9 and taken.max() > 0.9 and abs(taken.mean()) < 0.15
    episode, policy, actions = exp.record(5, policy="random"), exp.policy(), torch.ones(3, 4, 1, requires_grad=True)
    policy.observe(episode.observations[0])
    future = exp.rollout(policy, actions=actions)
    torch.testing.assert_close(future.rewards, exp.rollout(episode, 0, actions).rewards)
    assert future.rewards.shape == (3, 4) and future.values is None and future.continues is None
    exp.train(updates=1, progress=False)  # which changes the weights in place
    assert torch.autograd.grad(future.rewards.sum(), actions)[0].all()


def test_a_call_that_needs_what_it_lacks_says_so():
    exp = tiny(model=Latent)
    episode = exp.record(5, policy="random")
    for part, calls in {
        "decoder": [lambda: exp.reconstruct(episode), lambda: exp.imagine(episode, 1, actions=[0]), exp.as_env],
        "actor": [exp.evaluate, exp.record, lambda: exp.policy()(episode.observations[0])],
    }.items():
        for call in calls:
            with pytest.raises(ValueError, match=f"needs a model's {part}, and Latent has none"):
                call()


def test_with_every_head_it_serves_every_call_also_beside_training():
    exp = tiny(model=Complete)
    thread = threading.Thread(target=exp.train, kwargs=dict(updates=10, progress=False))
    thread.start()
    episode = exp.record(5)
    assert exp.reconstruct(episode).shape == (6, 4) and len(exp.imagine(episode, 2, 3)) == 3 and exp.evaluate(1) > 5
    with exp.as_env() as env:
        env.reset(seed=0)
        assert np.isfinite(env.step(0)[1])
    thread.join()
    assert same_weights(exp, trained(updates=10, model=Complete))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (dict(model=nn.Linear), "subclass of workbench.Model"),
        (dict(model="tiny"), "Unknown model 'tiny'"),
        (dict(model=wb.Model), "needs the method initial"),
        (dict(model=Latent, critic=nn.Linear), "no place for critic"),
        (dict(model=type("M", (Latent,), {"loss": lambda *_: {}})), "no loss with a gradient"),
        (dict(model=type("M", (Latent,), {"loss": lambda _, x, batch: x.sum()})), "must return a dict"),
        (dict(model=type("M", (Latent,), {"imagine": lambda *_: {}})), "model.imagine"),
    ],
)
def test_a_model_that_breaks_its_contract_is_refused_when_it_is_made(keywords, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        tiny(**keywords)

"""The seams: each part trains, looks, saves and resumes, and one that breaks its contract is refused at once."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.common import nested_pendulum, same_weights, tiny, trained
from tests.models.own import ALL_PARTS, Bonus, Encoder, GaussianLstm, NestedActor, ScalarCritic, Window
from workbench import panels, views
from workbench.models.parts import PARTS
from workbench.models.rssm import RSSM, Core


class NoisyCore(Core):
    def forward(self, deter, stoch, action):
        return super().forward(deter, stoch, action) + 0.01 * torch.randn_like(deter)


class NoisyRssm(RSSM):
    def __init__(self, tokens, actions, sizes):
        super().__init__(tokens, actions, sizes)
        self.core = NoisyCore(actions, sizes)


NESTED = ALL_PARTS | dict(actor=NestedActor)
CASES = {
    **{name: ("CartPole-v1", {name: part}) for name, part in ALL_PARTS.items()},
    "window": (nested_pendulum, dict(dynamics=Window, image_net="conv", envs=2)),
    "subclass": (nested_pendulum, dict(dynamics=NoisyRssm)),
    "all": (nested_pendulum, NESTED),
}


def look_at(exp):
    episode = exp.record(8)
    with views.Play(exp) as play:
        play.step(play.agent_action("dream"))
    dream = views.dream(exp, episode, 2, 3, "agent")
    shown = [views.reconstruction(exp, episode), views.watch(exp, 5), dream, views.horizon_error(exp, episode, 3)]
    return [*shown, play.view(), views.curves(exp)]


def test_every_part_is_tried():
    assert list(ALL_PARTS) == list(PARTS)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_a_part_learns_and_resumes_exactly_whatever_else_draws_or_looks(case, tmp_path):
    env, parts = CASES[case]
    before, global_stream = tiny(env, **parts), torch.get_rng_state()
    exp = trained(env, folder=tmp_path, **parts)
    look_at(exp)
    assert torch.equal(global_stream, torch.get_rng_state())
    for old, new in zip(before.agent.own_parts, exp.agent.own_parts, strict=True):
        for (name, weight), now in zip(old.named_parameters(), new.parameters(), strict=True):
            assert torch.equal(weight, now) == (name in ("unused", "guess.weight", "guess.bias")), name

    torch.manual_seed(1)
    loaded, whole = tiny(env, folder=tmp_path, **parts), trained(env, 9, **parts)
    loaded.train(updates=4, progress=False, callback=lambda: loaded.record(2))
    assert same_weights(loaded, whole)
    assert not same_weights(trained(env, 9, seed=1, **parts), whole)


@pytest.mark.slow
def test_every_view_draws_and_repeats_with_all_parts():
    exp = trained(nested_pendulum, **NESTED)
    shown = look_at(exp)
    assert all(view.png() for view in shown)
    np.testing.assert_array_equal(shown[2].error, look_at(exp)[2].error)
    assert "Extra reward" in [chart.title for chart in shown[1].charts]
    titles = [chart.title for chart in shown[-1].charts]
    assert {"loss/kl", "loss/extra/guess", "loss/extra_reward"} <= set(titles) and "Dynamics loss" not in titles
    one, other = (exp.imagine(exp.record(4), 2, seed=seed).rewards for seed in (0, 1))
    assert not np.array_equal(one, other)
    panel = panels.TrainingPanel(exp)
    assert panel.snapshot() and not panel.error.value
    panel.close()


def test_the_latents_view_says_what_it_lacks():
    exp = tiny(dynamics=GaussianLstm)
    with pytest.raises(ValueError, match="GaussianLstm does not offer.*latents\\(state, tokens\\)"):
        views.latents(exp, exp.record(5))
    exp = tiny(dynamics=NoisyRssm)
    assert views.latents(exp, exp.record(5)).edit(2, 0).observations.shape == (4, 4)


def test_looking_from_another_thread_leaves_training_alone():
    exp = tiny(**ALL_PARTS)
    episode, thread = exp.record(5), threading.Thread(target=exp.train, kwargs=dict(updates=30, progress=False))
    thread.start()
    while thread.is_alive():
        exp.imagine(episode, start=3)
    assert same_weights(exp, trained(updates=30, **ALL_PARTS))


def test_a_look_waits_for_the_update_under_way_and_runs_in_eval_mode():
    exp = trained(**ALL_PARTS, keep_every=5)
    episode, modes, threads = exp.record(5), [], []

    def look():
        exp.imagine(episode, start=3)
        modes.append(exp.at(5).agent.rssm.training)

    def in_the_middle(module, *_):
        if threading.current_thread() in threads:
            modes.append(module.training)
        elif module.training and not threads:
            threads.append(threading.Thread(target=look))
            threads[0].start()
            threads[0].join(0.2)
            assert not modes

    exp.agent.rssm.dropout.register_forward_hook(in_the_middle)
    exp.train(updates=1, progress=False)
    threads[0].join()
    assert same_weights(exp, trained(updates=6, **ALL_PARTS)) and modes == [False] * 5


def test_the_package_resets_the_state_and_keeps_it_in_replay():
    exp = trained(updates=30, dynamics=Window)
    added, arrays = exp.trainer.replay.added[0] - 1, exp.trainer.replay.arrays
    first, last, time = (arrays[name][0, :added] for name in ("is_first", "is_last", "state/time"))
    assert first.sum() > 1 and (time[first] == 1).all()
    assert ((np.diff(time) == 1) | first[1:] | last[1:]).all()  # no action is chosen from a last step


def test_a_dynamics_gets_actions_within_their_bounds():
    class Watched(GaussianLstm):
        largest = 0

        def advance(self, state, action):
            Watched.largest = max(Watched.largest, action.abs().max().item())
            return super().advance(state, action)

    assert trained("Pendulum-v1", dynamics=Watched).trainer.replay.arrays["action"].max() > 1 == Watched.largest


def test_loading_needs_the_parts_that_fit(tmp_path):
    trained(folder=tmp_path, **ALL_PARTS)
    with pytest.raises(ValueError, match=r"load\(folder, dynamics=..., decoder=..., actor="):
        wb.Experiment.load(tmp_path, encoder=Encoder)
    with pytest.raises(ValueError, match="(?s)do not fit.*rssm.start"):
        wb.Experiment.load(tmp_path, **ALL_PARTS | dict(dynamics=broken(start=nn.Parameter(torch.ones(1, 12)))))
    assert wb.Experiment.load(tmp_path, **ALL_PARTS).updates == 5


class Returns(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, *_):
        return self.value


def broken(base=GaussianLstm, **members):
    """A factory for `base` in which each of `members` is replaced, or wraps what the method of that name returns."""

    def make(*arguments):
        part = base(*arguments)
        for name, new in members.items():
            old = getattr(part, name, None)
            setattr(part, name, (lambda *x, old=old, new=new: new(old(*x))) if callable(new) else new)
        return part

    return make


class InPlace(Window):
    def imagine(self, state, action):
        state["time"] += 1
        return state


class Soft(RSSM):
    def observe(self, state, action, tokens):
        state, losses = super().observe(state, action, tokens)
        return state | {"stoch": state["stoch"] / 2}, losses


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (dict(encoder=nn.Linear(4, 4)), "a class or a function"),
        (dict(encoder=lambda shapes: Returns(torch.ones(3))), r"encoder.*\(2, width\), not \(3,\)"),
        (dict(decoder=lambda shapes, width: nn.Linear(width, 4)), r"decoder.*'observation': \(8, 4\)\}, not \(8, 4\)"),
        (dict(extra_loss=lambda width: Returns(torch.ones(1))), "has a gradient"),
        (dict(extra_loss=lambda width: Returns(0.5)), "extra_loss must return a float tensor.*not a float"),
        (dict(extra_loss=lambda width: None), "must make a torch.nn.Module"),
        (dict(dynamics=lambda tokens: None), r"made as dynamics\(tokens, actions\)"),
        (dict(dynamics=nn.Linear), "dynamics needs the method initial"),
        (dict(dynamics=broken(initial=lambda state: state["h"])), r"initial.*\(3, ...\), not \(3, 12\)"),
        (dict(dynamics=broken(observe=lambda result: result[0])), "observe must return a state and a dict"),
        (dict(dynamics=broken(observe=lambda r: (r[0], {"kl": r[1]["kl"].mean()}))), r"'kl': \(3,\)}, not {'kl': \(\)"),
        (dict(dynamics=broken(observe=lambda r: (r[0], {"rew": r[1]["kl"]}))), "dynamics has a loss 'rew'"),
        (dict(dynamics=broken(imagine=lambda s: s | {"h": s["h"][:, :4]})), r"imagine.*'h': \(3, 12\).*'h': \(3, 4\)"),
        (dict(dynamics=broken(imagine=lambda s: s | {"h": s["h"].long()})), "'h' as torch.float32.*not torch.int64"),
        (dict(dynamics=broken(features=torch.squeeze)), r"features.*\(1, width\), not \(17,\)"),
        (dict(dynamics=InPlace), "imagine changes 'time' in place"),
        (dict(dynamics=Soft), "'stoch' does not survive to_replay"),
        (dict(actor=nn.Linear), r"actor must return a torch.distributions.*\(6, 2\).*not .*Tensor"),
        (dict(actor=lambda width, _: ALL_PARTS["actor"](width, 3)), r"actor.*2\)\)\], not .*3\)\)\]"),
        (dict(critic=lambda width: nn.Linear(width, 1)), "critic needs the method loss"),
        (dict(critic=broken(ScalarCritic, forward=lambda x: x[..., None])), r"critic.*\(3, 2, 3\), not \(3, 2, 3, 1\)"),
        (dict(critic=broken(ScalarCritic, loss=torch.mean)), r"critic.loss.*\(3, 2, 3\), not \(\)"),
        (dict(extra_reward=broken(Bonus, forward=torch.sum)), r"extra_reward.*\(3, 2, 3\), not \(\)"),
    ],
)
def test_a_part_that_breaks_its_contract_is_refused_when_it_is_made(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tiny(**parts)


def test_a_refused_update_leaves_a_batch_norm_alone():
    exp = trained(encoder=Encoder)
    exp.agent.encoder.own.net[0].register_forward_hook(lambda layer, _, out: out * torch.nan if layer.training else out)
    with pytest.raises(FloatingPointError):
        exp.train(updates=1)
    assert same_weights(exp, trained(encoder=Encoder))


def test_a_team_takes_own_parts():
    from mpe2 import simple_spread_v4

    exp = trained(simple_spread_v4.parallel_env, **ALL_PARTS)
    assert np.isfinite(exp.evaluate(1)).all() and len(look_at(exp)) == 6


def test_a_part_that_does_not_fit_the_spaces_is_named_with_its_line_and_without_torchs_traceback():
    class FourActions(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.head = nn.Linear(width, 4)

        def forward(self, features, batch):
            return (self.head(features) * batch.action).sum(-1)

    with pytest.raises(
        RuntimeError, match=r"(?s)FourActions.forward: return \(self.head.*action has 2 values"
    ) as caught:
        tiny(extra_loss=FourActions)
    assert caught.value.__suppress_context__ and not any("torch/nn" in str(entry.path) for entry in caught.traceback)

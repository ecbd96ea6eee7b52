import numpy as np
import pytest
import torch
from gymnasium import spaces

import workbench as wb
from tests.common import tiny
from workbench.data.replay import Replay


def filled(counts, replay_size):
    """Step n of stream s has the reward, the observation and the state 1000·s + n."""
    agent = wb.DreamerV3Catalog(spaces.Box(0, 1e4, (1,)), spaces.Discrete(2), {"model_size": "nano"}).build_agent()
    agent.settings = agent.settings.replace({"replay_size": replay_size, "batch_length": 4})
    replay = Replay(agent, len(counts), seed=0)
    for stream, count in enumerate(counts):
        for step in range(count):
            number = 1000.0 * stream + step
            replay.add(stream, {"obs/observation": number, "reward": number, "is_first": step % 7 == 0})
            state = {"deter": torch.full((1, 16), number), "stoch": torch.eye(4)[step % 4].repeat(1, 4)}
            replay.store_states(([stream], np.array([step % replay.capacity])), state)
    return replay


def test_fresh_sequences_come_first_and_once():
    replay = filled([13, 5], 100)
    starts = [*replay.sample(3, 4)[0].reward[:, 0].tolist(), replay.sample(3, 4)[0].reward[0, 0].item()]
    assert sorted(starts) == [0, 4, 8, 1000]
    assert replay.fresh.tolist() == [12, 4]


def test_the_rest_are_uniform_and_whole_after_the_ring_wraps():
    replay = filled([50, 11], 40)
    batch = replay.sample(24_000, 4).batch
    assert (batch.reward.diff() == 1).all()
    assert torch.equal(batch.observation["observation"][..., 0], batch.reward)
    starts, counts = batch.reward[:, 0].unique(return_counts=True)
    assert starts.tolist() == [*range(31, 47), *range(1000, 1008)]
    assert (counts - 1000).abs().max() < 130
    later = batch.reward[:, 0] != 1000
    assert torch.equal(batch.start["deter"][later, 0], batch.reward[later, 0] - 1)
    assert torch.equal(batch.start["stoch"][later, :4].argmax(-1), (batch.reward[later, 0].long() - 1) % 4)


def test_an_episode_that_was_cut_short_is_truncated():
    batch = filled([8], 100).sample(2, 4).batch
    assert batch.is_last.flatten().nonzero().tolist() == [[6]]
    assert not batch.is_terminal.any()


def test_a_replay_that_cannot_fit_is_refused_with_the_figure():
    with pytest.raises(MemoryError, match=r"fit in each GiB, needs about [\d,]+ GiB"):
        wb.Experiment("pong", replay_size=1e9)


def oversampled(replay, size, ending_share, event_share=0):
    settings = dict(batch_size=size, ending_share=ending_share, event_share=event_share)
    model = tiny(ending_share=0.5).agent
    model.settings = model.settings.replace(settings)
    return model.sample(replay).batch


def test_a_share_of_each_batch_holds_an_ending_at_any_place():
    replay = filled([130, 40], 200)  # the first stream has wrapped round
    assert not oversampled(replay, 8, 0.25).is_terminal.any()
    replay.arrays["is_terminal"][[0, 0, 0, 1], [31, 101 % 100, 129 % 100, 20]] = True
    batch = oversampled(replay, 4000, 0.25)
    assert (batch.reward.diff() == 1).all()  # no sequence runs off either end of a ring
    assert batch.is_terminal[-1000:].any(1).all()
    assert batch.is_terminal[:-1000].any(1).float().mean() < 0.2
    assert set(batch.reward[-1000:][batch.is_terminal[-1000:]].tolist()) == {101, 129, 1020}
    assert set(batch.is_terminal[-1000:].nonzero()[:, 1].tolist()) == {0, 1, 2, 3}


@pytest.mark.parametrize("shares", [(0.5, 0), (0, 0.5), (0.25, 0.25)])
def test_weights_give_oversampled_steps_their_true_share(shares):
    replay, random = tiny(envs=2).trainer.replay, np.random.default_rng(0)
    for step in range(4000):
        replay.add(
            step % 2, {"is_first": False, "is_terminal": random.random() < 0.01, "reward": random.random() < 0.02}
        )
    replay.fresh[:] = replay.added
    batch = oversampled(replay, 20_000, *shares)
    assert batch.is_terminal.float().mean() > 3 * replay.latest("is_terminal").mean()
    for name in "is_terminal", "reward":
        assert (batch.weight * getattr(batch, name)).mean() == pytest.approx(replay.latest(name).mean(), rel=0.1)

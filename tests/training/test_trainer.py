import copy

import gymnasium as gym
import numpy as np
import pytest
import torch

import workbench as wb

TINY = dict(size="nano", replay_size=2000, batch_size=2, batch_length=4, prefill=8, train_ratio=2, horizon=3, lr=1e-2)


def advanced(envs, steps, **changes):
    exp = wb.Experiment(iter(envs).__next__, "paper", **TINY | dict(envs=len(envs), warmup=0, device="cpu") | changes)
    exp.train(steps=steps, progress=False)
    return exp.trainer


class Logged(gym.Wrapper):
    """Notes each step as replay should hold it, and hands out the same array every time."""

    def __init__(self, env):
        super().__init__(env)
        self.log, self.array = [], np.zeros(4, np.float32)

    def reset(self, **kwargs):
        self.array[:], info = self.env.reset(**kwargs)
        self.log.append([*self.array, 0, 0, 0, True, False, False])
        return self.array, info

    def step(self, action):
        self.array[:], reward, terminated, truncated, info = self.env.step(action)
        self.log.append([*self.array, *np.eye(2)[action], reward, False, terminated or truncated, terminated])
        return self.array, reward, terminated, truncated, info


@pytest.mark.parametrize("count", [1, 3])
def test_replay_holds_what_each_environment_gave(count):
    envs = [Logged(gym.make("CartPole-v1", max_episode_steps=14)) for _ in range(count)]
    replay = advanced(envs, 150 * count, train_ratio=0.1).replay
    for stream, env in enumerate(envs):
        names = ["obs/observation", "action", "reward", "is_first", "is_last", "is_terminal"]
        held = np.column_stack([replay.arrays[name][stream, : replay.added[stream]] for name in names])
        np.testing.assert_array_equal(held, np.array(env.log))
        assert set(map(tuple, held[:, -2:])) == {(0, 0), (1, 0), (1, 1)}  # both kinds of ending were seen
    assert len({tuple(env.log[0]) for env in envs}) == count


def test_train_ratio_is_replayed_steps_per_collected_step():
    early, late = (advanced([gym.make("Pendulum-v1")], steps) for steps in (20, 60))
    assert (late.updates - early.updates) * 2 * 4 == 40 * 2


def test_an_update_moves_the_slow_critic_and_writes_states_back():
    trainer = advanced([gym.make("CartPole-v1")], 20)
    while not trainer.update_due:
        trainer.advance()
    slow, twin = copy.deepcopy(trainer.model.slow_critic), advanced([gym.make("CartPole-v1")], 20)
    while not twin.update_due:
        twin.advance()
    batch, slots, *_ = twin.replay.sample(2, 4)
    with twin.rng.active():
        fresh = twin.model.losses(batch).states
    trainer.advance()
    for old, new, fast in zip(
        *(net.parameters() for net in (slow, trainer.model.slow_critic, trainer.model.critic)), strict=True
    ):
        torch.testing.assert_close(new, 0.98 * old + 0.02 * fast)
    assert not torch.equal(slow.out.weight, trainer.model.slow_critic.out.weight)
    np.testing.assert_array_equal(trainer.replay.arrays["state/deter"][slots][-1], fresh["deter"][-1].detach())
    assert not np.array_equal(trainer.replay.arrays["state/deter"][slots], twin.replay.arrays["state/deter"][slots])


def test_an_update_with_nan_is_not_applied():
    trainer = advanced([gym.make("CartPole-v1")], 20)
    trainer.replay.arrays["obs/observation"][0, :30] = np.nan
    trainer.pending_replay_steps = 100
    before = copy.deepcopy([trainer.model.state_dict(), trainer.learner.optimizer.state_dict()])
    with pytest.raises(FloatingPointError, match="at step 20.*loss/obs/observation"):
        trainer.advance()
    after = [trainer.model.state_dict(), trainer.learner.optimizer.state_dict()]
    torch.testing.assert_close(after, before, rtol=0, atol=0)

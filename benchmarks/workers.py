"""Collecting from eight environments that each wait 10 ms: in turn, in `env_workers`, and as a user's vector."""

import contextlib
import time

import gymnasium as gym

import workbench as wb

ENVS, STEPS = 8, 1200


class Slow(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.01)
        return super().step(action)


def vector():
    return gym.vector.AsyncVectorEnv([Slow] * ENVS, autoreset_mode="SameStep")


def with_no_agent():
    """Gymnasium's vector by itself, which is as fast as this machine's processes go."""
    with contextlib.closing(vector()) as envs:
        envs.reset(seed=0)
        started = time.perf_counter()
        for _ in range(STEPS // ENVS):
            envs.step(envs.action_space.sample())
        return STEPS / (time.perf_counter() - started)


def collecting(env, workers=0):
    with wb.Experiment(env, envs=ENVS, env_workers=workers, prefill=10**6, device="cpu") as exp:
        exp.train(steps=ENVS, progress=False)
        started = time.perf_counter()
        exp.train(steps=STEPS, progress=False)
        return STEPS / (time.perf_counter() - started)


if __name__ == "__main__":
    rates = {"in turn": collecting(Slow), f"env_workers={ENVS}": collecting(Slow, ENVS)}
    rates |= {"AsyncVectorEnv": collecting(vector), "AsyncVectorEnv with no agent": with_no_agent()}
    for name, rate in rates.items():
        print(f"{name}: {rate:.0f} steps/s, {rate / rates['in turn']:.1f}×")

"""Collecting from eight environments that each wait 10 ms: in turn, in `env_workers`, and as a user's vector."""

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


if __name__ == "__main__":
    ways = {"in turn": (Slow, 0), "AsyncVectorEnv": (vector, 0), f"env_workers={ENVS}": (Slow, ENVS)}
    rates = {}
    for name, (env, workers) in ways.items():
        started = time.perf_counter()
        with wb.Experiment(env, envs=ENVS, env_workers=workers, prefill=10**6, device="cpu") as exp:
            exp.train(steps=ENVS, progress=False)
            ready, started = time.perf_counter() - started, time.perf_counter()
            exp.train(steps=STEPS, progress=False)
            rates[name] = rate = STEPS / (time.perf_counter() - started)
        print(f"{name}: {rate:.0f} steps/s, {rate / rates['in turn']:.1f}×, ready after {ready:.0f} s")

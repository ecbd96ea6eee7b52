"""Whether an exported policy plays in onnxruntime, in a process without this package, as well as `policy()` does.

python benchmarks/onnx_policy.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

UPDATES, GAMES, FRESH_SEED = 600, 20, 1000


def play(name, path):
    import onnxruntime

    session, env, total = onnxruntime.InferenceSession(path), gym.make(name), 0.0
    for game in range(GAMES):
        observation, over = env.reset(seed=None if game else FRESH_SEED)[0], False
        state = np.zeros(session.get_inputs()[0].shape, np.float32)
        while not over:
            action, state = session.run(None, {"observation": observation, "state": state})
            observation, reward, terminated, truncated, _ = env.step(action)
            total, over = total + reward, terminated or truncated
    assert not {"torch", "workbench"} & sys.modules.keys()
    print(f"{total / GAMES:.0f} in onnxruntime")


def main():
    import workbench as wb

    for name in "CartPole-v1", "Pendulum-v1":
        with wb.Experiment(name, seed=100, device="cpu") as exp, tempfile.TemporaryDirectory() as folder:
            exp.train(updates=UPDATES, progress=False)
            print(f"{name}: {exp.evaluate(GAMES, FRESH_SEED).mean():.0f} here, ", end="", flush=True)
            subprocess.run([sys.executable, __file__, name, exp.export(Path(folder, "policy.onnx"))], check=True)


if __name__ == "__main__":
    play(*sys.argv[1:]) if sys.argv[1:] else main()

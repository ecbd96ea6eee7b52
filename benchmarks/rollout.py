"""`exp.rollout` beside the trainer's own imagination of as many steps, each with its rewards, endings and values.

python benchmarks/rollout.py
"""

import timeit

import numpy as np
import torch

import workbench as wb
from workbench.using import inference

ROWS, STEPS = 256, 15


def seconds(exp):
    policy, episode = exp.policy(), exp.record(1)
    policy.observe(episode.observations[0], None)
    actions = np.broadcast_to(episode.actions, (ROWS, STEPS, *episode.actions.shape[1:])).copy()

    def imagination():
        with inference.looking(exp.agent, 0) as agent:
            features = agent.imagine_sequence(agent.initial(ROWS), STEPS)[0][1:]
            return agent.reward(features).mean(), agent.continues(features), agent.critic(features).mean()

    jobs = lambda: exp.rollout(policy, actions=actions), imagination
    return np.median([[timeit.timeit(job, number=1) for job in jobs] for _ in range(15)], 0)


if __name__ == "__main__":
    print(f"{ROWS} sequences of {STEPS} steps, on {torch.get_num_threads()} threads")
    for env, preset in ("Pendulum-v1", "quick"), ("ALE/Pong-v5", "quick"), ("ALE/Pong-v5", "grid"):
        with wb.Experiment(env, preset, device="cpu") as exp:
            ours, theirs = seconds(exp)
        print(f"{env}, {preset}: {ours * 1000:.0f} ms, which is {ours / theirs:.2f} of imagination's time")

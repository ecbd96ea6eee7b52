"""Seconds and steps until an agent solves CartPole or Pendulum: `quick`, SheepRL, and Stable-Baselines3's PPO and SAC.

    pip install -e ".[bench,sb3]"
    python benchmarks/race.py

A task is solved when five training games in a row reach its goal on average. Each clock starts with the first game's
end, so imports are left out. SheepRL has `quick`'s settings, but nothing like `gain`, `imagine_last`, `muon_lr`,
`lr_decay` or `actor_lr_share`. Stable-Baselines3 has those of the RL Baselines3 Zoo (MIT licence).
"""

import argparse
import functools
import re
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import workbench as wb

GOALS, GAMES = {"CartPole-v1": 475, "Pendulum-v1": -200}, 5
ZOO = {  # the number of environments, and the settings
    ("CartPole-v1", "PPO"): (
        8,
        dict(n_steps=32, batch_size=256, gae_lambda=0.8, gamma=0.98, n_epochs=20)
        | dict(learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left),
    ),
    ("Pendulum-v1", "PPO"): (4, dict(n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4)),
    ("Pendulum-v1", "SAC"): (1, dict(learning_rate=1e-3)),
}
ZOO_STEPS = 100_000  # over which PPO's rates fall


class Games(list):
    """(seconds, step, score) of each game, up to the one that solves the task or ends after the `limit`."""

    def __init__(self, task, limit):
        self.task, self.limit = task, limit

    def add(self, step, score, seconds=None):
        if not self.over:
            self.append((time.perf_counter() if seconds is None else seconds, step, score))

    @property
    def score(self):
        return statistics.mean(score for _, _, score in self[-GAMES:])

    @property
    def solved(self):
        return len(self) >= GAMES and self.score >= GOALS[self.task]

    @property
    def over(self):
        return bool(self) and (self.solved or self[-1][0] - self[0][0] > self.limit)


def workbench(games, seed):
    with wb.Experiment(games.task, seed=seed, device="cpu") as exp:
        while not games.over:
            exp.train(seconds=0.5, progress=False)
            for row in exp.metrics.dropna(subset="score").iloc[len(games) :].itertuples():
                games.add(row.step, row.score, row.seconds)


def baselines(name, games, seed):
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env

    def note(variables, _):
        for info in variables["infos"]:
            if "episode" in info:
                games.add(model.num_timesteps, info["episode"]["r"])
        return not games.over

    envs, settings = ZOO[games.task, name]
    model = getattr(sb3, name)("MlpPolicy", make_vec_env(games.task, envs, seed), seed=seed, device="cpu", **settings)
    model.learn(ZOO_STEPS, note)


def sheeprl(games, seed):
    with wb.Experiment(games.task, device="cpu") as exp:
        s = exp.settings
    model = dict(discrete_size=s.classes, stochastic_size=s.stoch, kl_free_nats=s.free_nats)
    model |= {"recurrent_model.recurrent_state_size": s.deter, "recurrent_model.hidden_size": s.hidden}
    model |= {"encoder.mlp_layers": s.layers, "observation_model.mlp_layers": s.layers, "reward_model.bins": s.bins}
    arguments = f"""exp=dreamer_v3_5 env=gym env.id={games.task} algo.cnn_keys.encoder=[] algo.mlp_keys.encoder=[state]
        seed={seed} env.num_envs={s.envs} env.sync_env=True env.capture_video=False buffer.size=200000
        buffer.memmap=False fabric.accelerator=cpu num_threads={torch.get_num_threads()}
        algo.per_rank_batch_size={s.batch_size} algo.per_rank_sequence_length={s.batch_length}
        algo.replay_ratio={s.train_ratio / s.batch_size / s.batch_length} algo.dense_units={s.units}
        algo.learning_starts={s.prefill}
        algo.gamma={s.discount} algo.lmbda={s.return_lambda} algo.horizon={s.horizon} algo.actor.ent_coef={s.entropy}
        algo.actor.mlp_layers={s.layers} algo.critic.mlp_layers={s.layers} algo.critic.bins={s.bins}
        algo.critic.tau={s.slow_rate} algo.optimizer.lr={s.lr} algo.optimizer.warmup={s.warmup}""".split()
    arguments += [f"algo.world_model.{name}={value}" for name, value in model.items()]
    command = [sys.executable, "-u", "-c", "from sheeprl.cli import run; run()", *arguments]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process,
    ):
        for line in process.stdout:
            if game := re.search(r"policy_step=(\d+), reward_env_\d+=\[?(-?[\d.]+)", line):
                games.add(int(game[1]), float(game[2]))
                if games.over:
                    break
        process.kill()


PLAYERS = {"quick": workbench, "SheepRL": sheeprl} | {n: functools.partial(baselines, n) for n in ("PPO", "SAC")}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--players", nargs="+", choices=PLAYERS, default=list(PLAYERS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--limit", type=float, default=600, help="seconds")
    options = parser.parse_args()
    for task in options.tasks:
        for seed in options.seeds:
            for name in (name for name in options.players if name != "SAC" or (task, name) in ZOO):
                PLAYERS[name](games := Games(task, options.limit), seed)
                when = f"{games[-1][0] - games[0][0]:.0f} s and {games[-1][1]:,} steps, at {games.score:.0f}"
                print(f"{task}, seed {seed}, {name}: {'' if games.solved else 'not '}solved after {when}", flush=True)


if __name__ == "__main__":
    main()

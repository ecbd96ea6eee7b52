"""Whether long dreams keep their objects, and give random events their true chances.

    python benchmarks/dreams.py flyer    # or drops. Each trains for 1,200 updates
    python benchmarks/dreams.py serve    # in the shipped Breakout
    python benchmarks/dreams.py boxers --folder runs/pixels/Boxing-0

All are judged from the frames alone. docs/tiles.md has the results.
"""

import argparse
from pathlib import Path

import cv2
import gymnasium as gym
import numpy as np

import workbench as wb

BREAKOUT = Path(__file__).parents[1] / "notebooks" / "models" / "breakout"
FRESH_SEED = 1000


class Flyer(gym.Env):
    """A square that moves up and down, drawn over two walls that scroll past. Each has a gap at a random height."""

    observation_space, action_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8), gym.spaces.Discrete(3)
    COLUMN, SIDE, WALL, GAP, COLOUR = 14, 4, 6, 20, (255, 220, 0)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.time = 30, 0
        self.walls = [[column, self.new_gap()] for column in (30, 64)]
        return self.frame(), {}

    def step(self, action):
        self.row, self.time = int(np.clip(self.row + 2 * (action - 1), 0, 64 - self.SIDE)), self.time + 1
        self.walls = [[x - 2, gap] if x - 2 > -self.WALL else [64, self.new_gap()] for x, gap in self.walls]
        level = [gap for x, gap in self.walls if -self.WALL < x - self.COLUMN < self.SIDE]
        reward = sum(1.0 if gap <= self.row <= gap + self.GAP - self.SIDE else -1.0 for gap in level)
        return self.frame(), float(reward), False, self.time == 200, {}

    def new_gap(self):
        return self.np_random.integers(4, 60 - self.GAP)

    def frame(self):
        frame = np.full((64, 64, 3), (20, 20, 60), np.uint8)
        for x, gap in self.walls:
            frame[:gap, max(x, 0) : x + self.WALL] = frame[gap + self.GAP :, max(x, 0) : x + self.WALL] = (0, 160, 60)
        frame[self.row : self.row + self.SIDE, self.COLUMN : self.COLUMN + self.SIDE] = self.COLOUR
        return frame


class Drops(Flyer):
    """The same square, with no walls. While no drop falls, one may start at each step, in any of four columns."""

    CHANCE = 0.1

    def reset(self, seed=None, options=None):
        self.drop = None
        return super().reset(seed=seed)

    def step(self, action):
        if self.drop:
            self.drop = (self.drop[0] + 4, self.drop[1]) if self.drop[0] < 56 else None
        elif self.np_random.random() < self.CHANCE:
            self.drop = 8, self.np_random.choice([24, 36, 48, 60])
        return super().step(action)

    def frame(self):
        self.walls = []
        frame = super().frame()
        if self.drop:
            frame[self.drop[0] : self.drop[0] + 2, self.drop[1] : self.drop[1] + 2] = 255
        return frame


def blobs(mask):
    """The (left, top, width, height, pixels) of each connected part."""
    return cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:]


def flyer(exp, dreams=16):
    """Under the actions of random play: its overlap with the real one, and whether it is still one whole square."""
    overlaps, whole = [], 0
    for seed in range(FRESH_SEED, FRESH_SEED + dreams):
        real = exp.record(150, seed, "random")
        dream = exp.imagine(real, 10, actions=real.actions[10:], seed=seed).observations
        ours, true, last = (x[..., 0] > 128 for x in (dream[10], real.observations[20], dream[140]))
        overlaps.append((ours & true).sum() / (ours | true).sum())
        whole += blobs(last)[:, 2:].tolist() == [[Flyer.SIDE, Flyer.SIDE, Flyer.SIDE**2]]
    return f"overlap at 10 steps {np.mean(overlaps):.2f}; whole at 140 in {whole} of {dreams}"


def drops(exp, dreams=32):
    """How often a drop starts in a dreamt frame after one without any, over its true chance."""
    starts, several = [], []
    for seed in range(FRESH_SEED, FRESH_SEED + dreams):
        real = exp.record(200, seed, "random")
        frames = exp.imagine(real, 0, actions=real.actions, seed=seed).observations
        counts = np.array([len(blobs(frame[..., 2] > 128)) for frame in frames])
        starts.extend(counts[1:][counts[:-1] == 0] > 0)
        several.extend(counts > 1)
    ratio = np.mean(starts) / Drops.CHANCE
    return f"a drop starts {ratio:.2f} times as often as it should; {np.mean(several):.0%} of frames have several"


def serve(exp, dreams=40):
    """The balls four steps after the first FIRE of a game."""
    counts, actions = [], [0] * 6 + [1, 0, 0, 0]
    with exp.make_env() as env:
        for seed in range(FRESH_SEED, FRESH_SEED + dreams):
            frames = [env.reset(seed=seed)[0], *(env.step(action)[0] for action in actions)]
            episode = wb.Episode(frames, actions, np.zeros(len(actions)))
            last = exp.imagine(episode, 6, actions=actions[6:], seed=seed).observations[-1]
            counts.append(len(blobs(last[30:55, 4:60].max(-1) > 15)))
    return f"one ball in {counts.count(1)} of {dreams}, and none in {counts.count(0)}"


def boxers(exp, dreams=8):
    """Under the agent's actions: whether each boxer has half to twice his real pixels at step 300."""

    def pixels(frame):
        ring = frame[11:53, 13:51].astype(int)
        return np.array([(ring.min(-1) > 150).sum(), (ring.max(-1) < 80).sum()])

    both = 0
    for seed in range(FRESH_SEED, FRESH_SEED + dreams):
        opening = exp.record(5, seed)
        shares = pixels(exp.imagine(opening, 5, 300, seed=seed).observations[-1]) / pixels(opening.observations[-1])
        both += ((shares > 0.5) & (shares < 2)).all()
    return f"both boxers are there at step 300 in {both} of {dreams}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["flyer", "drops", "serve", "boxers"])
    parser.add_argument("--folder", default=BREAKOUT, help="the saved run, for serve and boxers")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for flyer and drops")
    options = parser.parse_args()
    check = {"flyer": flyer, "drops": drops, "serve": serve, "boxers": boxers}[options.check]
    if check in (serve, boxers):
        with wb.Experiment.load(options.folder, replay=False) as exp:
            return print(check(exp))
    for seed in options.seeds:
        with wb.Experiment(Flyer if check is flyer else Drops, "tiles", seed) as exp:
            exp.train(updates=1200, progress=False)
            print(f"seed {seed}: {check(exp)}", flush=True)


if __name__ == "__main__":
    main()

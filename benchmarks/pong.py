"""Whether a dream of Pong can be played: a bot plays in it, and in the real game.

    python benchmarks/pong.py
    python benchmarks/pong.py --folder notebooks/pong    # the grid model
    python benchmarks/pong.py --gif docs/dream.gif    # records the first of those dreams instead

The bot sees only frames. In the dream it never gets a real one after the first.
"""

import argparse
import collections
from pathlib import Path

import numpy as np
from PIL import Image

import workbench as wb
from workbench import views

SHIPPED = Path(__file__).parents[1] / "notebooks" / "models" / "pong"
FPS = 15
STAY, UP, DOWN = 0, 2, 3
FIELD, BALL, PADDLE = np.array([[144, 72, 17], [236, 236, 236], [92, 186, 92]])
SMEAR = np.maximum(FIELD, PADDLE)  # of a moving paddle, since a frame is the maximum of two screens
UNMIX = np.linalg.inv(np.stack([BALL, PADDLE, SMEAR]) - FIELD) @ [[1, 0], [0, 1], [0, 1]]
TOP, BOTTOM, LEFT, FACE = 11, 59, 9, 55.0  # the field's rows, its first column past the opponent, and the paddle's face


def read(frame):
    """The ball's (row, column), or None, and the row of the player's paddle."""
    ball, paddle = np.moveaxis((frame[TOP:BOTTOM, LEFT:] - FIELD) @ UNMIX, -1, 0)
    rows, columns = np.mgrid[TOP:BOTTOM, LEFT:64]
    paddle = np.where((paddle > 0.15) & (abs(columns - 56.5) < 2), paddle, 0) + 1e-9
    y, x = np.unravel_index(ball.argmax(), ball.shape)
    ball = ball.clip(min=0) * (abs(rows - TOP - y) < 3) * (abs(columns - LEFT - x) < 3)
    place = np.array([np.average(axis, weights=ball) for axis in (rows, columns)]) if ball.max() > 0.15 else None
    return place, np.average(rows, weights=paddle)


class Bot:
    """Follows the ball. With a chance of `lapse` at each step, it holds any key for a moment instead."""

    def __init__(self, seed, lapse=0.0):
        self.random, self.lapse, self.held, self.before = np.random.default_rng(seed), lapse, [], (None, None)

    def __call__(self, frame):
        (earlier, was), (ball, paddle) = self.before, read(frame)
        self.before = ball, paddle
        if not self.held and self.random.random() < self.lapse:
            key = self.random.choice(6, p=[0.4, 0.02, 0.27, 0.27, 0.02, 0.02])
            self.held = [key] * self.random.integers(1, 9 if key else 17)
        if self.held:
            return self.held.pop()
        aim = 35 if ball is None else ball[0]
        if ball is not None and earlier is not None and (speed := ball - earlier)[1] > 0.5:
            aim = np.clip(aim + speed[0] * np.clip((FACE - ball[1]) / speed[1], 0, 5), TOP, BOTTOM)
        gap = aim - (paddle + 0.5 * (paddle - (was or paddle))) + self.random.normal(0, 0.5)
        return DOWN if gap > 3 else UP if gap < -3 else STAY


def judge(frames):
    """Count what became of each ball that flew at the player's paddle, and whether a rally lasted ten seconds."""
    seen = [read(frame) for frame in frames]
    counts, step = collections.Counter(long=int(longest_rally(seen) >= 10 * FPS)), 1
    while step < len(frames) - 12:
        earlier, ball, step = seen[step - 1][0], seen[step][0], step + 1
        if earlier is None or ball is None or not 0.5 < (speed := ball - earlier)[1] < 8:
            continue
        if (share := (FACE - ball[1]) / speed[1]) > 1 or share < -0.3:
            gone = all(later is None for later, _ in seen[step : step + 3])
            counts["vanished"] += gone and share > 1
            continue
        gaps = [ball[0] + share * speed[0] - row for _, row in seen[step - 1 : step + 3]]
        back = any(later is not None and later[1] < FACE - 5 for later, _ in seen[step + 2 : step + 8])
        scored = bool(abs(frames[step + 11][:7, :32] - frames[step - 1][:7, :32].astype(int)).max() > 40)
        if max(map(abs, gaps[:2])) < 2.5:  # between these two cases, the frames are too coarse to tell
            counts.update({"met": 1, "came back": back and not scored})
        elif min(gaps) > 4 or max(gaps) < -4:
            counts.update({"missed": 1, "scored": scored and not back})
        step += 8
    return counts


def longest_rally(seen):
    """In steps. A ball that is out of sight for more than six has gone."""
    steps = np.flatnonzero([ball is not None for ball, _ in seen])
    rallies = np.split(steps, np.flatnonzero(np.diff(steps) > 7) + 1)
    return max((rally[-1] - rally[0] for rally in rallies if len(rally)), default=0)


def played(exp, seed, steps, world):
    """The frames of one game. In every second one the bot has lapses, so that it misses some balls."""
    with views.Play(exp, seed=1000 + seed) as play:
        bot, frames = Bot(seed, lapse=0.05 * (seed % 2)), [getattr(play, world)]
        while len(frames) <= steps and not play.over:
            play.step(bot(frames[-1]))
            frames.append(getattr(play, world))
    return frames


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", default=SHIPPED, help="the model to play in")
    parser.add_argument("--games", type=int, default=40)
    parser.add_argument("--steps", type=int, default=300, help=f"{FPS} are a second of play")
    parser.add_argument("--gif")
    options = parser.parse_args()
    exp = wb.Experiment.load(options.folder, replay=False)
    if options.gif:
        frames = played(exp, 0, options.steps, "dreamed")
        first, *rest = (Image.fromarray(frame).resize((256, 256), Image.Resampling.NEAREST) for frame in frames)
        return first.save(options.gif, save_all=True, append_images=rest, duration=1000 / FPS, loop=0)
    for world in "real", "dreamed":
        n = collections.Counter()
        for seed in range(options.games):
            n.update(judge(played(exp, seed, options.steps, world)))
        print(
            f"{world}: of {n['met']} balls that met the paddle, {n['came back']} came back; of {n['missed']} missed, "
            f"{n['scored']} scored; {n['vanished']} vanished on the way. {n['long']} games had a rally of ten seconds."
        )


if __name__ == "__main__":
    main()

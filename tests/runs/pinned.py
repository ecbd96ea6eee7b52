"""Small saved runs, one for each preset and image net, and what each does next.

`python -m tests.runs.pinned FOLDER [NAME ...]` writes them with whichever version of the package it imports. It uses
public names alone, so that it also runs on a released version.
"""

import json
import math
import shutil
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import workbench as wb
from workbench.models.rssm import RSSM, Core

SMALL = dict(size="nano", units=8, bins=31, batch_size=4, batch_length=4, prefill=24, train_ratio=8, horizon=4, envs=2)
SMALL |= dict(replay_size=200, log_every=1, device="cpu")


class Walk(gym.Env):
    """A dot on a grid. It computes in whole numbers, so that it repeats on any machine."""

    def __init__(self, image=False, continuous=False, vectors=True):
        keys = dict(place=spaces.Box(0, 7, (2,)), side=spaces.Discrete(2)) if vectors else {}
        self.observation_space = spaces.Dict(
            keys | ({"image": spaces.Box(0, 255, (8, 8, 1), np.uint8)} if image else {})
        )
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.integers(1, 7, size=2), 0
        return self.observe(), {}

    def step(self, action):
        move = np.sign(action).astype(int) if np.ndim(action) else [(0, 1), (0, -1), (1, 0), (-1, 0)][action]
        self.place, self.time = (self.place + move).clip(0, 7), self.time + 1
        return self.observe(), float(self.place[0] - 3), bool(self.place[1] == 0), self.time == 9, {}

    def observe(self):
        image = np.zeros((8, 8, 1), np.uint8)
        image[*self.place] = 255
        values = dict(place=self.place.astype(np.float32), side=int(self.place[0] > 3), image=image)
        return {key: values[key] for key in self.observation_space}


class Encoder(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(sum(map(math.prod, shapes.values())), 7, bias=False), nn.BatchNorm1d(7))

    def forward(self, inputs):
        return self.net(torch.cat([value.flatten(1) for value in inputs.values()], 1))


class Decoder(nn.Module):
    def __init__(self, shapes, width):
        super().__init__()
        self.shapes = shapes
        self.heads = nn.ModuleList(nn.Linear(width, math.prod(shape)) for shape in shapes.values())

    def forward(self, features):
        pairs = zip(self.shapes.items(), self.heads, strict=True)
        return {name: head(features).view(-1, *shape) for (name, shape), head in pairs}


class GuessTheAction(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.head, self.unused = nn.Linear(width, 1), nn.Parameter(torch.ones(1))

    def forward(self, features, batch):
        return {"guess": (self.head(features)[..., 0] - batch.action[..., 0]).square()}


class HalvedCore(Core):
    def forward(self, deter, stoch, action):
        return super().forward(deter, stoch, action) / 2


class HalvedRSSM(RSSM):
    def __init__(self, tokens, actions, sizes):
        super().__init__(tokens, actions, sizes)
        self.core = HalvedCore(actions, sizes)


OWN = dict(encoder=Encoder, decoder=Decoder, extra_loss=GuessTheAction)
PAPER = dict(warmup=4, lr=1e-3)  # at the paper's own rate, an update moves a weight by about its rounding
GRID = dict(size="grid", deter=8, hidden=16, depth=8, units=16, horizon=2)
TILES = dict(size="tiles", hidden=8, depth=2, layers=1, classes=32, tile=2, envs=8, bins=None, horizon=None)
ALL = dict(tries=2, blind_share=0.5, ending_share=0.25, event_share=0.25, lapse_share=0.25, envs=4)
RUNS = {  # name: the environment's arguments, the preset, further settings, and own parts
    "quick": ({}, "quick", {}, {}),
    "quick-continuous": (dict(continuous=True), "quick", {}, {}),
    "quick-lines": (dict(image=True), "quick", {}, {}),
    "quick-dense": (dict(image=True), "quick", dict(image_net="dense"), {}),
    "quick-conv": (dict(image=True), "quick", dict(image_net="conv"), {}),
    "quick-own-parts": ({}, "quick", {}, OWN),
    "grid": (dict(image=True), "grid", GRID, {}),
    "paper": (dict(image=True, continuous=True), "paper", PAPER, {}),
    "atari100k": (dict(image=True), "atari100k", PAPER, {}),
    "dmc_proprio": (dict(continuous=True), "dmc_proprio", PAPER, {}),
    # These were saved in format 3, and those above in format 2.
    "quick-explorers": ({}, "quick", dict(envs=4), {}),
    "quick-own-rssm": (dict(continuous=True), "quick", {}, dict(dynamics=HalvedRSSM)),
    "quick-with-all": ({}, "quick", ALL, {}),
    "paper-with-gain": ({}, "paper", PAPER | dict(gain=50), {}),
    "grid-with-memory": (dict(image=True), "grid", GRID | dict(memory=True, reward_gain=10), {}),
    "tiles": (dict(image=True, vectors=False), "tiles", TILES, {}),
    # Format 4.
    "quick-carried": (dict(continuous=True), "quick", dict(envs=4), {}),
}


def start(name, folder):
    """The line of code that made the run, and that carries on with it."""
    options, preset, settings, parts = RUNS[name]
    given = {name: value for name, value in (SMALL | settings).items() if value is not None}
    return wb.Experiment(lambda: Walk(**options), preset, folder=folder, **given, **parts)


def what_comes_next(exp):
    """A reconstruction, two dreams, and the next update. Each weight's move is summed up in three numbers."""
    episode = max((exp.record(6, seed, "random") for seed in range(5)), key=len)
    dreams = [exp.imagine(episode, start=1, steps=3, actions=given) for given in (None, episode.actions[:3])]
    results = {"evaluate": exp.evaluate(2)}
    for label, observations in ("reconstruct", exp.reconstruct(episode)), *enumerate(d.observations for d in dreams):
        results |= {f"{label}/{key}": values.reshape(len(values), -1)[:, :4] for key, values in observations.items()}
    results |= {"dream/actions": dreams[0].actions, "dream/rewards": np.stack([dream.rewards for dream in dreams])}

    before = {name: value.clone() for name, value in exp.agent.state_dict().items()}
    exp.train(updates=1, progress=False)
    row = exp.metrics.dropna(subset="loss").iloc[-1].drop("seconds").dropna()
    results |= {f"metrics/{name}": value for name, value in row.items()}
    for name, value in exp.agent.state_dict().items():
        move = (value.double() - before[name].double()).flatten()
        places = torch.arange(len(move))
        results[f"move/{name}"] = torch.stack([move.norm(), *(move @ (k * places).cos().double() for k in (1, 2))])
    return {name: [float(f"{x:.6g}") for x in np.ravel(value).tolist()] for name, value in results.items()}


def write(root, name):
    with start(name, root / name) as exp:
        # Until the two-hot heads have a peak, bins of ±5e8 have their share, and a logit's last bit moves a value.
        for head in (module for module in exp.agent.modules() if hasattr(module, "bins")):
            head.out.bias.data = -head.bins.abs().log1p().square()
        exp.train(updates=8, progress=False)
    (root / name / "run.lock").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch, start(name, shutil.copytree(root / name, f"{scratch}/run")) as exp:
        (root / f"{name}.json").write_text(json.dumps(what_comes_next(exp), separators=(",", ":")))


if __name__ == "__main__":
    for chosen in sys.argv[2:] or RUNS:
        write(Path(sys.argv[1]), chosen)

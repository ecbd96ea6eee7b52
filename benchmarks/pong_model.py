"""Makes the Pong model that the notebooks open.

    python benchmarks/pong_model.py    # writes notebooks/pong

1. The grid preset learns to play, and then trains on ever longer sequences, of a bot's games too.
2. Its world model practises long dreams of the bot's games, with a loss that keeps the ball sharp. Its latent of
   chance is taught to stand for strokes and points, so that a dream decides on one angle for the ball.
3. The agent and the other heads catch up with that world model, which is frozen.
"""

import argparse
import collections
import shutil
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from pong import BALL, BOTTOM, FIELD, LEFT, SHIPPED, TOP, Bot
from tqdm import tqdm

import workbench as wb
from workbench.models.distributions import sample_one_hot
from workbench.models.observations import Packed
from workbench.settings import Settings
from workbench.training.optimizer import Optimizer

DREAMING = dict(train_ratio=24, tries=2, horizon=1, blind_share=0.75, loss_scales={"obs": 8, "dyn": 2})
STAGES = [  # up to which update, and with which settings
    (6000, DREAMING | dict(batch_size=8, batch_length=12, lr_decay=2500)),
    (7600, DREAMING | dict(batch_size=4, batch_length=24, lr_decay=2000)),
    (8400, DREAMING | dict(batch_size=4, batch_length=24, lr=1e-3, muon_lr=0.005)),
]
ROWS, STEPS = 8, 16  # of a batch of practice
GROUND, CONTRAST = (torch.tensor(x, dtype=torch.float32) for x in (FIELD, BALL - FIELD))
WEIGHTS = torch.tensor([0.25, 0.75, 2.0])  # of red, green and blue. In blue, the ball far outshines the paddles
QUICKER = {"rssm.chance.weight": 10, "rssm.neighbours.place": 10}  # Muon's matrices have outgrown these biases
LOST = 7.0  # a dream whose error is above this has parted from its game


def play(bot, seed, steps):
    with wb.make_env("pong") as env:
        frames, actions, rewards, terminated = [env.reset(seed=seed)[0]], [], [], False
        memory = [env.unwrapped.ale.getRAM()]
        while len(actions) < steps and not terminated:
            actions.append(bot(frames[-1]))
            frame, reward, terminated, *_ = env.step(actions[-1])
            frames.append(frame)
            rewards.append(reward)
            memory.append(env.unwrapped.ale.getRAM())
    return wb.Episode(frames, actions, rewards, terminated), np.array(memory)


def strokes_in(memory):
    """From the console's memory at each step: 1 to 5 for a hit, by its angle; 6 for a point; 2 or 7 for a serve."""
    in_play, across, down = memory[:, 54] > 0, np.sign(memory[:, 58].astype(np.int8)), memory[:, 56].astype(np.int8)
    hits = (across[1:] != across[:-1]) * (3 + down[1:].clip(-2, 2))
    strokes = in_play[1:] * np.where(in_play[:-1], hits, np.where(down[1:] > 0, 7, 2))
    return np.r_[0, np.where(np.diff(memory[:, 13:15], axis=0).any(1), 6, strokes)]


def game(seed):
    """A game by a keen or idle player, in pieces: frames, the actions before them, strokes, and whether it begins."""
    random = np.random.default_rng(seed)
    bot, pieces = Bot(random, lapse=random.choice([0, 0.02, 0.05, 0.1, 1])), random.choice([6, 12, 24, 64])
    episode, memory = play(bot, 10**6 + seed, STEPS * pieces - 1)
    arrays = episode.observations, np.r_[0, episode.actions], strokes_in(memory)
    parts = [torch.from_numpy(x).split(STEPS) for x in arrays]
    return [(*(part[n] for part in parts), torch.tensor(n == 0)) for n in range((len(episode) + 1) // STEPS)]


def errors_of(agent, cells, frames):
    """By the squared error alone, a ball whose place is in doubt had best fade.

    So the brightest spots are compared too, in ever larger windows, and faint speckle costs more than its square.
    """
    drawn, real = agent.decoder(F.pad(cells.flatten(1), (0, agent.rssm.sizes.units))), frames.float()
    pair = [(x[:, TOP:BOTTOM] - GROUND) / CONTRAST for x in (drawn, real)]
    blue = [x[..., 2].contiguous() for x in pair]
    speckle = F.smooth_l1_loss(*blue, reduction="none", beta=0.05).sum((1, 2))
    guess, truth = (x[..., LEFT:56].flatten(1) for x in blue)  # between the paddles
    ball = (guess.amax(1) - truth.amax(1)).square() + 2 * ((guess - truth).square() * (truth > 0.1)).sum(1)
    pair, spots = [x.movedim(0, 2).flatten(2)[None].movedim(-1, 1) for x in pair], 0  # quick to pool, as channels
    for _ in range(4):
        pair = [F.max_pool2d(x, 3, 2, 1) for x in pair]
        spots = spots + F.mse_loss(*pair, reduction="none").sum((2, 3)).view(-1, 3) @ WEIGHTS
    return 0.5 * (F.mse_loss(drawn, real, reduction="none").mean((1, 2, 3)) + spots + speckle) + 5 * ball


def dream(agent, cells, frames, actions, strokes, first, sees):
    """Each row observes its first `sees` steps and dreams the rest. Gives the loss, the errors and the last cells."""
    model, seen, states, loss = agent.rssm, int(sees.max()), [], 0
    tokens = agent.encoder(Packed(observation=frames[:, :seen])).unflatten(-1, (model.shape[0], -1)).unbind(1)
    cells, actions = cells * ~first[:, None, None], F.one_hot(actions, 6).float()
    actions[first, 0] = 0
    stray = (strokes == 0) & (torch.rand(strokes.shape) < 0.03)  # a dream draws such strokes, and must ignore them
    told = F.one_hot(torch.randint_like(strokes, 8).where(stray, strokes), 8).float()
    for step, (action, stroke, chance) in enumerate(zip(*(x.unbind(1) for x in (actions, strokes, told)), strict=True)):
        if step < seen:
            x, prior, fits = model.score_classes(cells, action, tokens[step])
            guessing = (step < sees) & (torch.rand(ROWS) < 0.3)  # as it always is when it observes outside practice
            chance = sample_one_hot(fits.detach().softmax(-1))[:, 0].where(guessing[:, None], chance)
            loss += F.cross_entropy(fits[:, 0], stroke)
        else:
            prior = model.chance_prior(x := model.mix_cells(cells, action))
        memory = model.update_memory(cells, x, chance)
        codes = predicted = model.predict(memory)
        if step < seen:
            corrected = model.correct(torch.cat([memory, tokens[step]], -1))
            loss += 60 * ((codes - corrected.detach()).square().mean((1, 2)) * (step < sees)).mean()
            codes = corrected.where(step < sees[:, None, None], codes)
        if (struck := strokes[:, max(0, step - 2) : step + 1].any(1)).any():  # what it would see shows it the way
            with torch.no_grad():
                shown = agent.encoder(Packed(observation=frames[struck, step])).view_as(codes[struck])
                shown = model.correct(torch.cat([memory[struck], shown], -1))
            loss += 400 * (predicted[struck] - shown).square().mean((1, 2)).sum() / ROWS
        loss += 10 * F.nll_loss(prior[:, 0].log(), stroke)
        states.append(cells := torch.cat([memory, codes], -1))
    errors = errors_of(agent, torch.stack(states, 1).flatten(0, 1), frames.flatten(0, 1)).view(ROWS, STEPS)
    return loss / STEPS + errors.mean(), errors.detach(), cells.detach()


def practise(exp, games, updates):
    """Each row follows one game after another, and looks at its game only once its dream has parted from it."""
    agent, random, weights = exp.agent, np.random.default_rng(0), world_of(exp)
    optimizer = Optimizer(Settings(), agent.device)
    rates = {name: rate._replace(share=QUICKER.get(name, 1)) for name, rate in agent.rates().items()}
    cells, lost = agent.initial(ROWS)["cells"], torch.ones(ROWS, dtype=bool)
    streams = [(piece for n in random.integers(len(games), size=updates) for piece in games[n]) for _ in range(ROWS)]
    weights["rssm.chance.weight"].data[:, 1:].normal_(std=3)  # or the strokes are drowned by the rest of the layer
    recent = collections.deque(maxlen=200)
    for update in (bar := tqdm(range(1, updates + 1), "Practice", mininterval=30)):
        *pieces, first = map(torch.stack, zip(*map(next, streams), strict=True))
        sees = torch.where(first, 1, lost * int(random.integers(3, 6)))
        if random.random() < 0.1:  # it has to be able to follow a game too
            sees[:] = STEPS - 2
        loss, errors, cells = dream(agent, cells, *pieces, first, sees.clamp(min=int(not sees.any())))
        lost = errors[:, -2:].mean(1) > LOST
        gradients = dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))
        lr = 2e-3 * min(1, update / 50) * (1.01 - update / updates)
        optimizer.settings = Settings(lr=lr, muon_lr=4 * lr, warmup=0)
        optimizer.step(weights, gradients, rates, loss.isfinite())
        recent.append([errors.mean().item(), lost.float().mean().item()])
        bar.set_postfix_str("error {:.2f}, parted {:.0%}".format(*np.mean(recent, 0)), refresh=False)
        if update % 500 == 0:
            exp.save()


def world_of(exp):
    """The weights that make and draw the cells."""
    named = exp.agent.named_parameters()
    return {name: x for name, x in named if name.startswith(("encoder", "rssm", "decoder")) and "summary" not in name}


def begin(folder, copy):
    weights = dict(gain=20, blind_weight=1)  # on which those of the later stages rest
    with wb.Experiment("ALE/Pong-v5", "grid", folder=folder, log_every=100, **weights) as exp:
        exp.train(updates=2500)
        exp.add_episodes(play(Bot(n, (0.01, 0.04, 0.12)[n % 3]), n, 900 if n < 18 else 120)[0] for n in range(120))
        exp.save()
    for until, settings in STAGES:
        with wb.Experiment.load(folder, **settings) as exp:
            exp.train(updates=until - exp.updates)
    exp.save(copy, compact=True)


def finish(folder):
    settings = dict(train_ratio=4, batch_size=8, batch_length=8, horizon=2, tries=3, blind_share=0, lr_decay=None)
    with wb.Experiment.load(folder, replay=False, **settings) as exp:
        for weight in world_of(exp).values():
            weight.requires_grad_(False)
        exp.train(updates=1500)
        for weight in world_of(exp).values():
            weight.requires_grad_(True)
        shutil.rmtree(SHIPPED, ignore_errors=True)
        exp.save(SHIPPED, compact=True)
    (SHIPPED / "run.lock").unlink(missing_ok=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("runs/pong-model"), help="a new one, for the stages' runs")
    folder = parser.parse_args().folder
    begin(folder / "begun", folder / "practised")
    with wb.Experiment.load(folder / "practised", device="cpu") as exp:
        practise(exp, [game(seed) for seed in tqdm(range(360), "Games")], 10_000)
    finish(folder / "practised")


if __name__ == "__main__":
    main()

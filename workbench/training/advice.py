"""Known ways in which a run goes wrong, each as a sentence that says what to try."""

import itertools
import statistics
from typing import Any

import numpy as np
import torch

from workbench.models.base import clipped
from workbench.models.distributions import LARGEST_BIN
from workbench.models.rng import Rng
from workbench.models.scaling import Scale
from workbench.training.trainer import Trainer

EVERY = 100  # updates between two checks by `train`
LONG_GAME = 1000  # steps of each environment, and twice as many in all
GAMES, STEPS = 200, 1000  # the most games whose scores are compared, and steps whose rewards are predicted
SYMLOG_VARIANCE = 0.39  # of a standard normal: the share of `gain` that predicting a vector's mean costs


def advice(trainer: Trainer) -> dict[str, str]:
    """What is wrong now, by a name that stays the same as the run goes on."""
    found, settings, rows = {}, trainer.settings, trainer.rows
    each = trainer.steps // settings.envs
    if each >= LONG_GAME and trainer.steps >= 2 * LONG_GAME and not any("score" in row for row in rows):
        found["games"] = (
            f"No game has finished in {each:,} steps, so there is no score yet; long games end sooner with fewer "
            "envs, and endless ones need a time limit, as in env_options={'max_episode_steps': 500}."
        )
    rewards = np.abs(trainer.replay.latest("reward"), dtype=float)
    largest = max(rewards.max(), rewards.mean() / max(1 - settings.discount, 1e-3)) if rewards.size else 0
    if largest > LARGEST_BIN and not settings.reward_gain:
        found["rewards"] = (
            f"The rewards, or their discounted sum, pass ±{LARGEST_BIN:.2g}, where the model's predictions stop; "
            "divide them in the environment, for instance with gymnasium.wrappers.TransformReward."
        )
    latest = list(itertools.islice((row for row in reversed(rows) if "loss" in row), 5))
    if not latest:
        return found
    first = next(row for row in rows if "loss" in row)
    now = {name: statistics.fmean(row.get(name, 0) for row in latest) for name in first}
    decided = "entropy" in first and now["entropy"] < 0.1 * first["entropy"] > 0
    if decided and "extra_reward" not in first and not _has_reward(trainer):
        found["entropy"] = (
            f"The actor has stopped exploring (entropy {now['entropy']:.2f}, from {first['entropy']:.2f}) before any "
            f"reward was found; try entropy={10 * settings.entropy or 0.01:g}, a larger prefill, or an extra_reward."
        )
    patient, seeks_reward = trainer.updates >= settings.warmup + trainer.model.patience, settings.reward_scale > 0
    if patient and seeks_reward and trainer.model.has("policy") and (scores := _no_better_than_random(trainer)):
        found["score"] = (
            f"The agent is not learning: after {trainer.updates:,} updates it scores {scores[1]:.3g}, no better than "
            f"random play's {scores[0]:.3g}. {_likeliest_cause(trainer, first, now)}"
        )
    scales = [module for module in trainer.model.encoder.modules() if isinstance(module, Scale)]
    for scale in scales if patient else ():
        if (name := f"loss/obs/{scale.name}") in first and trainer.model.loss_scale(name[5:]):
            untrained = first[name]
            if settings.gain and not scale.classes:
                gain = settings.gain * scale.mean.numel() ** (settings.balance / 2)
                untrained = min(untrained, gain * (1 if scale.is_image else SYMLOG_VARIANCE))
            if now[name] > 0.7 * untrained > 1e-3:
                found[name] = (
                    f"The model has learnt little of the observation key {scale.name!r} in {trainer.updates:,} "
                    f"updates; try loss_scales={{{name[5:]!r}: 10}} or a larger size, or leave it out with key_kinds "
                    "if it is noise."
                )
    return found


def _no_better_than_random(trainer: Trainer) -> tuple[float, float] | None:
    """The mean scores of the prefill and of the latest games, unless the second is two standard errors higher.

    Where no game ended within the prefill, those of the explorers stand in. A long game that has just ended may
    have been begun by an agent that knew nothing, so only those count that lie wholly in the run's second half.
    """
    rows, envs = trainer.rows, trainer.settings.envs
    random = [row["score"] for row in rows if "score" in row and not row["update"]]
    random = random or [row["explorer/score"] for row in rows if "explorer/score" in row]
    games = (row for row in reversed(rows) if "score" in row and 2 * row["update"] > trainer.updates)
    later = (row["score"] for row in games if 2 * (row["step"] - envs * row["length"]) > trainer.steps)
    if len(random) < 2 or len(latest := list(itertools.islice(later, GAMES))) < 2:
        return None
    error = sum(statistics.variance(scores) / len(scores) for scores in (random, latest)) ** 0.5
    means = statistics.fmean(random), statistics.fmean(latest)
    return means if means[1] <= means[0] + 2 * error else None


def _likeliest_cause(trainer: Trainer, first: dict[str, Any], now: dict[str, float]) -> str:
    if not _has_reward(trainer):
        return "No reward has told good from bad yet; try a larger explorer_share, add_episodes, or an extra_reward."
    if trainer.model.agent_advice:
        return trainer.model.agent_advice
    if (share := _predicted_share(trainer)) < 0.2:
        return (
            f"The reward is not predicted: the model foresees {max(share, 0):.0%} of its variance. It may be mostly "
            "luck, hang on something that the observation lacks, or need a longer memory: try a larger batch_length."
        )
    if "entropy" in first and now["entropy"] > first["entropy"] - 0.1 * abs(first["entropy"]):
        return (
            "The reward is predicted, but the actor still plays at random, so no action looks better in its dreams; "
            "if actions pay late, try a larger horizon and discount, and else a lower entropy."
        )
    return (
        "The reward is predicted and the actor has made up its mind, so it may be exploiting errors of the model; "
        "check with views.horizon_error, and try a larger size or entropy."
    )


def _predicted_share(trainer: Trainer) -> float:
    """Of the variance of recent rewards, from the state before each and its action. 1 if there is none to predict."""
    replay = trainer.replay
    streams, positions = replay.slots(
        np.maximum(replay.oldest, replay.added - STEPS // replay.streams - 2), replay.added
    )
    real = ~replay.arrays["is_first"][streams, positions][1:] & (streams[1:] == streams[:-1])
    before, after = ((streams[at][real], positions[at][real]) for at in (slice(-1), slice(1, None)))
    rewards = replay.arrays["reward"][after].astype(float)
    if not trainer.model.has("predict_reward") or not rewards.size or not rewards.var():
        return 1.0
    with torch.no_grad(), Rng(0, replay.device).active(trainer.model.own_parts):
        model: Any = trainer.model
        actions = clipped(torch.from_numpy(replay.arrays["action"][after]).to(replay.device))
        predicted = model.predict_reward(model.features(model.imagine(replay.stored_states(before), actions)))
    return float(1 - np.square(predicted.numpy(force=True) - rewards).mean() / rewards.var())


def _has_reward(trainer: Trainer) -> bool:
    """Whether any recent step tells good from bad. A constant reward does so only if episodes can end."""
    rewards = trainer.replay.latest("reward")[~trainer.replay.latest("is_first")]
    return bool((rewards != rewards[:1]).any() or rewards.any() and trainer.replay.latest("is_terminal").any())

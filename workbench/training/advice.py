"""Known ways in which a run goes wrong, each as a sentence that says what to try."""

import itertools
import statistics

import numpy as np

from workbench.models.distributions import LARGEST_BIN
from workbench.models.scaling import Scale
from workbench.training.trainer import Trainer

EVERY = 100  # updates between two checks by `train`
LONG_GAME = 1000  # steps of each environment, and twice as many in all
PATIENCE = 300  # updates after the warm-up, by which a key should be partly learnt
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
    if rewards.size and max(rewards.max(), rewards.mean() / max(1 - settings.discount, 1e-3)) > LARGEST_BIN:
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
    scales = [module for module in trainer.model.encoder.modules() if isinstance(module, Scale)]
    for scale in scales if trainer.updates >= settings.warmup + PATIENCE else ():
        if (name := f"loss/obs/{scale.name}") in first and trainer.model.loss_scale(name[5:]):
            untrained = first[name]
            if settings.gain and not scale.classes:
                untrained = min(untrained, settings.gain * (1 if scale.is_image else SYMLOG_VARIANCE))
            if now[name] > 0.7 * untrained > 1e-3:
                found[name] = (
                    f"The model has learnt little of the observation key {scale.name!r} in {trainer.updates:,} "
                    f"updates; try loss_scales={{{name[5:]!r}: 10}} or a larger size, or leave it out with key_kinds "
                    "if it is noise."
                )
    return found


def _has_reward(trainer: Trainer) -> bool:
    """Whether any recent step tells good from bad. A constant reward does so only if episodes can end."""
    rewards = trainer.replay.latest("reward")[~trainer.replay.latest("is_first")]
    return bool((rewards != rewards[:1]).any() or rewards.any() and trainer.replay.latest("is_terminal").any())

"""Known ways in which a run goes wrong, each as a sentence that says what to try."""

import itertools
import statistics
from typing import Any

from workbench.training.losses import loss_scale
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
    latest = list(itertools.islice((row for row in reversed(rows) if "loss" in row), 5))
    if not latest:
        return found
    first = next(row for row in rows if "loss" in row)
    now = {name: statistics.fmean(row.get(name, 0) for row in latest) for name in first}
    if now["entropy"] < 0.1 * first["entropy"] > 0 and not _has_reward(trainer):
        found["entropy"] = (
            f"The actor has stopped exploring (entropy {now['entropy']:.2f}, from {first['entropy']:.2f}) before any "
            f"reward was found; try entropy={10 * settings.entropy or 0.01:g}, a larger prefill, or an extra_reward."
        )
    scales: Any = trainer.agent.decoder.scales
    for scale in scales if trainer.updates >= settings.warmup + PATIENCE else ():
        if (name := f"loss/obs/{scale.name}") in first and loss_scale(name[5:], settings):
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
    """Whether anything in replay tells good from bad. A constant reward does so only if episodes can end."""
    replay = trainer.replay
    slots = replay.slots(replay.oldest, replay.added)
    rewards = replay.arrays["reward"][slots][~replay.arrays["is_first"][slots]]
    ends = replay.arrays["is_terminal"][slots].any()
    return trainer.agent.extra_reward is not None or bool((rewards != rewards[:1]).any() or rewards.any() and ends)

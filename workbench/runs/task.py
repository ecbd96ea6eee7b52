"""Telling whether the environment that a function makes is still the one that a run was trained on."""

import contextlib
import math
import time
from typing import Any

from workbench.envs.source import EnvSource
from workbench.models.base import Model
from workbench.using.policies import Players, RandomPolicy

STEPS, SECONDS = 200, 1.0  # of the random play that is compared, whichever ends first


def fingerprint(source: EnvSource, model: Model, steps: int | None = None) -> dict[str, Any] | None:
    """Sums over seeded random play, if two new environments give the same ones. A name needs none."""
    if source.name is not None:
        return None
    first = _play(source, model, steps)
    return first if first and _same(first, _play(source, model, first["steps"])) else None


def has_changed(source: EnvSource, model: Model, saved: dict[str, Any] | None) -> bool:
    """False too where it cannot be told, as for an environment that never repeats a game."""
    if not saved or source.name is not None or _same(saved, _play(source, model, saved["steps"])):
        return False
    now = fingerprint(source, model, saved["steps"])
    return now is not None and not _same(saved, now)


def _same(one: dict[str, Any], other: dict[str, Any] | None) -> bool:
    return other is not None and all(math.isclose(one[name], other[name], rel_tol=1e-6) for name in one)


def _play(source: EnvSource, model: Model, steps: int | None) -> dict[str, Any] | None:
    def in_use() -> None:
        raise RuntimeError("It can be opened only once, and may be a robot.")

    found, deadline = {"steps": 0, "observations": 0.0, "rewards": 0.0, "endings": 0.0}, time.monotonic() + SECONDS
    # Training reports whatever is wrong with an environment, with the step at which it happened.
    with contextlib.suppress(Exception), contextlib.closing(source.visit(dict, in_use)) as visit:
        players = Players(visit.game.names, lambda seed: RandomPolicy(model.actions.space, seed), 0)
        for step in range(1, (steps or STEPS) + 1):
            present = visit.game.present
            for outcome in (visit.step(players.act(present)) if present else visit.reset(step)).values():
                packed = model.observations.pack(outcome.observation).values()
                found["observations"] += step * sum(float(x.double().abs().sum()) for x in packed)
                found["rewards"] += step * outcome.reward
                found["endings"] += step * (2 * outcome.terminated + outcome.truncated)
            found["steps"] = step
            if not steps and time.monotonic() > deadline:
                break
        return found
    return None

"""Published learning curves: a JSON list of {task, seed, xs, ys}, gzipped or not, whose xs count frames."""

import gzip
import json
import re
import zlib
from pathlib import Path
from typing import Annotated

import gymnasium as gym
import numpy as np
import pandas as pd
import pydantic

from workbench.checks import plain_errors
from workbench.envs.names import is_atari, plain
from workbench.studies.groups import Run

MOST_BYTES = 64 * 2**20
_FORMAT = 'A scores file is a JSON list of {"task": "atari_pong", "seed": 0, "xs": [frames], "ys": [scores]}.'


class Curve(pydantic.BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    task: str
    seed: str
    xs: list[Annotated[pydantic.StrictFloat, pydantic.Field(ge=0, allow_inf_nan=False)]]
    ys: list[pydantic.StrictFloat | None]
    method: str | None = None


def read_published(path: Path) -> dict[str, dict[str, dict[str, pd.Series]]]:
    """The scores, indexed by frames, of each task, label and seed."""
    tasks: dict[str, dict[str, dict[str, pd.Series]]] = {}
    where = str(path)
    with path.expanduser().open("rb") as file:
        try:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(MOST_BYTES + 1)
            if len(data) > MOST_BYTES:
                raise ValueError(f"it holds over {MOST_BYTES // 2**20} MiB, so keep only the tasks that you need")
            if not isinstance(entries := json.loads(data), list) or not entries:
                raise ValueError("it is not a list of curves")
            for number, entry in enumerate(entries, 1):
                where = f"Curve {number} of {path}"
                with plain_errors(title="Curve"):
                    curve = Curve(**entry)
                label = f"{curve.method or ''} (published)".strip()
                seeds = tasks.setdefault(plain(curve.task), {}).setdefault(label, {})
                if curve.seed in seeds:
                    raise ValueError(f"seed {curve.seed} of {curve.task} comes twice")
                seeds[curve.seed] = _scores(curve)
        except (ValueError, TypeError, EOFError, RecursionError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{where} cannot be read: {str(error).rstrip('.')}. {_FORMAT}") from None
    return tasks


def _scores(curve: Curve) -> pd.Series:
    if len(curve.xs) != len(curve.ys):
        raise ValueError("xs and ys must be lists of one length")
    scores = pd.Series(curve.ys, curve.xs, float).dropna().sort_index(kind="stable")
    if scores.empty or np.isinf(scores).any():
        raise ValueError("it needs at least one score, and none that is infinite")
    return scores


def seeds_in_steps(
    tasks: dict[str, dict[str, dict[str, pd.Series]]], runs: list[Run], frames_per_step: int | None, notes: list[str]
) -> dict[str, list[pd.Series]]:
    """The published seeds for the one environment of `runs`, by label, and indexed by the steps of those runs."""
    env, task = runs[0].env, _task(runs[0])[0]
    if task not in tasks:
        notes.append(f"The published file has no scores for {env}.")
        return {}
    frames, *others = {_task(run)[1] or frames_per_step for run in runs}
    if frames is None:
        raise ValueError(f"Published scores count frames. Say how many make one step of {env}: frames_per_step=...")
    if others:
        raise ValueError(f"These runs of {env} differ in frame_skip, so no one curve fits them. Compare them apart.")
    if options := sorted({name for run in runs for name in run.index["env"]["options"]}):
        notes.append(f"Your runs of {env} set {', '.join(options)}. Check that the published ones did the same.")
    return {label: [s.set_axis(s.index / frames) for s in seeds.values()] for label, seeds in tasks[task].items()}


def _task(run: Run) -> tuple[str, int | None]:
    """The run's task as a file spells it, and its frames per step where they are known."""
    name, options = run.index["env"]["name"] or "", run.index["env"]["options"]
    title = re.sub(r"(NoFrameskip|Deterministic)?-v\d+$", "", name.rpartition("/")[2])
    if name in gym.registry and is_atari(name):
        return plain(f"atari {title}"), options.get("frame_skip", 4)
    if name.startswith("dm_control/"):
        return plain(f"dmc {title}"), options.get("action_repeat", 1)
    return plain(run.env), None

"""A model's dream as one web page, which needs no server and no Python."""

import base64
import contextlib
import html
import json
import string
from pathlib import Path
from typing import Any

import torch

from workbench.data.episode import stack
from workbench.using.controls import Controls
from workbench.using.inference import looking
from workbench.using.readonly import ReadOnlyModel

OPENINGS = 8  # real first frames, from which the games begin in turn
SYMBOLS = {"ArrowLeft": "←", "ArrowUp": "↑", "ArrowDown": "↓", "ArrowRight": "→", " ": "Fire"}


def page(exp: ReadOnlyModel, title: str) -> str:
    if not hasattr(exp.agent, "for_browser"):
        raise ValueError("Only the tile model can dream in a web page. Train one with preset='tiles'.")
    with contextlib.closing(exp.make_env()) as env:
        firsts = [stack(env.observation_space, [env.reset(seed=seed)[0]]) for seed in range(OPENINGS)]
        name = getattr(env.unwrapped.spec, "id", "")
    with looking(exp.agent, 0):
        tokens = torch.cat([exp.agent.encoder(exp.agent.observations.pack(first)) for first in firsts])
        script, model = exp.agent.for_browser(tokens)
        keyboard = _keyboard(Controls(exp), is_upright="Pong" in name)
        data = json.dumps({"model": model, **keyboard}, default=_encoded, allow_nan=False)
    template = string.Template((Path(__file__).parent / "page.html").read_text("utf-8"))
    return template.substitute(title=html.escape(str(title)), data=data.replace("<", "\\u003c"), model=script)


def _keyboard(controls: Controls, is_upright: bool) -> dict[str, Any]:
    """The keys that do something, the action of each set of those by its bits, and one button for each move.

    Where two pairs of arrows make the same moves, the buttons are ↑ and ↓ if the player `is_upright`, else ← and →.
    """
    resting = [control.resting for control in controls]

    def action(settings: list[float]) -> dict[str, Any]:
        return {"label": controls.label(settings), "vector": controls.vectors(settings).tolist()}

    def pressed(keys: list[str], bits: int) -> list[float]:
        return controls.pressed([key for bit, key in enumerate(keys) if bits >> bit & 1], resting)

    keys = [key for key in SYMBOLS if controls.pressed([key], resting) != resting]
    reached = [pressed(keys, bits) for bits in range(2 ** len(keys))]
    choices = [[index, *resting[1:]] for index in range(len(controls[0].choices))]
    choices = [] if all(choice in reached for choice in choices) else choices
    preferred_last = sorted(keys, key=lambda key: (key in ("ArrowUp", "ArrowDown")) == is_upright)
    moves = {tuple(controls.pressed([key], resting)): key for key in preferred_last}
    shown = [key for move, key in moves.items() if list(move) not in choices]
    return {
        "keys": [{"key": key, "label": SYMBOLS[key] if key in shown else None} for key in keys],
        "actions": list(map(action, reached)),
        "choices": list(map(action, choices)),
        "help": controls.key_help(),
    }


def _encoded(tensor: torch.Tensor) -> dict[str, str]:
    kind = "float32" if tensor.is_floating_point() else "uint8" if tensor.element_size() == 1 else "int32"
    return {"type": kind, "base64": base64.b64encode(tensor.numpy(force=True).astype(kind).tobytes()).decode()}

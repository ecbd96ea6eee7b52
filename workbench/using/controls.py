"""Any action space as a row of controls, each a choice or a number, that a person sets by name or by key."""

import contextlib
import itertools
import re
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from workbench.checks import check_names
from workbench.envs.recordings import Classes, SeenRange
from workbench.models import nested
from workbench.using import inference
from workbench.using.readonly import ReadOnlyModel

_JOYSTICK = {"ArrowUp": "UP", "ArrowDown": "DOWN", "ArrowLeft": "LEFT", "ArrowRight": "RIGHT", " ": "FIRE"}
_AXES = [("ArrowLeft", "ArrowRight"), ("ArrowDown", "ArrowUp")]
_names: weakref.WeakKeyDictionary[ReadOnlyModel, list[str]] = weakref.WeakKeyDictionary()


class Control(NamedTuple):
    """Its setting is an index into `choices` or, without any, a number from `low` to `high`."""

    name: str
    choices: list[str]
    low: float
    high: float

    @property
    def resting(self) -> float:
        """The setting that does least."""
        if not self.choices:
            return (self.low + self.high) / 2
        return self.choices.index("NOOP") if "NOOP" in self.choices else int(len(self.choices) == 3)

    def to_unit(self, settings: np.ndarray) -> np.ndarray:
        """Numbers as the networks take them, with -1 for `low` and 1 for `high`."""
        return 2 * (settings - self.low) / (self.high - self.low or 1) - 1

    def from_unit(self, values: np.ndarray) -> np.ndarray:
        return np.interp(values, (-1, 1), (self.low, self.high))

    def label(self, setting: float) -> str:
        return self.choices[int(setting)] if self.choices else f"{setting:.3g}"

    def write(self, settings: Sequence[float]) -> str:
        """A sequence as text, such as `LEFT*3 NOOP`."""
        runs = [(label, len(list(run))) for label, run in itertools.groupby(map(self.label, settings))]
        return " ".join(label + f"*{count}" * (count > 1) for label, count in runs)

    def read(self, text: str, steps: int) -> list[float]:
        """`steps` settings from such text. The last one is held."""
        settings: list[float] = []
        for word in text.replace(",", " ").split() or [""]:
            label, star, count = word.partition("*")
            if star and not (count.isdecimal() and int(count)):
                raise ValueError(f"Cannot read {word!r}. To repeat an action, write {self.label(self.high)}*3.")
            settings += [self._setting(label)] * min(int(count or 1), steps)
        return (settings + settings[-1:] * steps)[:steps]

    def _setting(self, label: str) -> float:
        if self.choices:
            label = label.upper() if label not in self.choices and label.upper() in self.choices else label
            check_names("action", [label], self.choices)
            return self.choices.index(label)
        with contextlib.suppress(ValueError):  # a bound may be given as `label` rounds it
            nearest = min(max(float(label), self.low), self.high)
            if self.low <= nearest and float(label) in (nearest, float(self.label(nearest))):
                return nearest
        raise ValueError(f"{self.name} takes numbers from {self.low:g} to {self.high:g}, not {label!r}.")


class OpenControl(Control):
    """Its number may lie beyond `low` and `high`, which are only the range of some recordings."""

    def from_unit(self, values: np.ndarray) -> np.ndarray:
        return self.low + (values.astype(float) + 1) / 2 * (self.high - self.low)

    def _setting(self, label: str) -> float:
        with contextlib.suppress(ValueError):
            return float(label)
        raise ValueError(f"{self.name} takes numbers, not {label!r}.")


class Controls(list[Control]):
    """The controls of an experiment, in the order of the agent's action vector."""

    def __init__(self, exp: ReadOnlyModel) -> None:
        self._model, self._actions = exp.agent, exp.agent.actions
        for name, (_, leaf) in nested.leaves(self._actions.space, "action").items():
            for at in np.ndindex(leaf.shape or ()):
                title = name + (str(list(at)) if np.prod(leaf.shape or ()) > 1 else "")
                if isinstance(leaf, gym.spaces.Box):
                    title = columns[at[0]] if (columns := getattr(leaf, "columns", ())) else title
                    kind = OpenControl if isinstance(leaf, SeenRange) else Control
                    self.append(kind(title, [], float(leaf.low[at]), float(leaf.high[at])))
                    continue
                counts = np.reshape(nested.class_counts(leaf) or np.full(leaf.shape or (), 2), leaf.shape or ())
                first = np.broadcast_to(getattr(leaf, "start", 0), counts.shape)[at]
                words = _words(leaf.names) if isinstance(leaf, Classes) else []
                self.append(
                    Control(title, words or [str(first + i) for i in range(counts[at])], 0, int(counts[at]) - 1)
                )
        if len(self) == 1 and self[0].choices and len(names := _action_names(exp)) == len(self[0].choices):
            self[0] = self[0]._replace(choices=names)
        self.joystick = "NOOP" in self[0].choices

    def split(self, vectors: np.ndarray) -> list[np.ndarray]:
        """Each control's part of the agent's (..., width) vectors."""
        return np.split(vectors, np.cumsum([len(control.choices) or 1 for control in self])[:-1], -1)

    def settings(self, actions: Any) -> np.ndarray:
        """The environment's actions as (..., controls) settings."""
        parts = zip(self, self.split(self._actions.from_env(actions)), strict=True)
        return np.stack([x.argmax(-1) if c.choices else c.from_unit(x[..., 0]) for c, x in parts], -1)

    def actions(self, settings: Any) -> Any:
        """The inverse of `settings`."""
        return inference.to_env(self._model, self.vectors(settings))

    def vectors(self, settings: Any) -> np.ndarray:
        parts = [
            x[..., None] == np.arange(len(c.choices)) if c.choices else c.to_unit(x[..., None])
            for c, x in zip(self, np.moveaxis(np.asarray(settings, float), -1, 0), strict=True)
        ]
        return np.concatenate(parts, -1, dtype=float)

    def label(self, settings: Sequence[float]) -> str:
        return ", ".join(control.label(setting) for control, setting in zip(self[:6], settings, strict=False))

    def pressed(self, keys: Collection[str], resting: Sequence[float]) -> list[float]:
        """The settings while `keys` are held, by a browser's names for them. `key_help` says how."""
        settings, choices = list(resting), self[0].choices
        if self.joystick:
            held = {_JOYSTICK[key] for key in keys if key in _JOYSTICK}
            if "UP" not in choices and "DOWN" not in choices:  # a paddle, as in Pong, where RIGHT goes up
                held = {{"UP": "RIGHT", "DOWN": "LEFT"}.get(word, word) for word in held}
            words = [set(re.findall("|".join(_JOYSTICK.values()), choice)) for choice in choices]
            if fitting := [index for index, needed in enumerate(words) if needed and needed <= held]:
                settings[0] = max(fitting, key=lambda index: len(words[index]))
        else:
            for index, (control, (less, more)) in enumerate(zip(self, _AXES, strict=False)):
                if (less in keys) != (more in keys):
                    settings[index] = control.low if less in keys else control.high
        for digit in range(min(len(choices), 10)):
            if str(digit) in keys:
                settings[0] = digit
        return settings

    def key_help(self) -> str:
        if self.joystick:
            return "Arrow keys move, and Space fires."
        axes = zip(self, ("← and →", "↓ and ↑"), strict=False)
        arrows = " ".join(f"{keys} set {c.name} to {c.label(c.low)} and {c.label(c.high)}." for c, keys in axes)
        return arrows + " Digits pick a choice, counting from 0." * (len(self[0].choices) > 2)


def _action_names(exp: ReadOnlyModel) -> list[str]:
    """Such as Atari's NOOP and FIRE. They are remembered, since making an environment is slow."""
    if exp not in _names:
        with contextlib.closing(exp.make_env()) as env:
            _names[exp] = _words(getattr(env.unwrapped, "get_action_meanings", list)())
    return _names[exp]


def _words(names: Any) -> list[str]:
    """Names as a person types them in a sequence, or none if they would not differ then."""
    words = [re.sub(r"[\s,*]+", "_", str(name)) for name in names]
    return words if len(set(words)) == len(words) else []

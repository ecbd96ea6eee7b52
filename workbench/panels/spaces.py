"""Two explorers: how any space flattens, and how a multi-agent observation dict does."""

import ast
import copy
import functools
from html import escape
from typing import Annotated, Any

import ipywidgets as widgets
import numpy as np
from gymnasium.spaces import Box, Dict, Space
from pydantic import Field

from workbench.checks import Count, Index, checked
from workbench.envs import make_env, resolve_name
from workbench.models.nested import build, pick
from workbench.panels.base import Panel, code, note, refill, slider, warnings
from workbench.panels.picker import Choice, name_box
from workbench.spaces import flat_leaves, flatten, unflatten
from workbench.spaces.dict_layout import CENTRAL_STATE, POLICY_OBS, DictLayout
from workbench.spaces.nested import is_vector, walk
from workbench.spaces.paths import Path, at, brackets
from workbench.views.view import View

MAX_ROWS, MAX_CELLS = 60, 20  # the leaves shown, and the flat values of each
OUTSIDE = "This is outside the space. Flattening does not check bounds."
COLOURS = ["#a9d0f5", "#fbc98e", "#a8e0b0", "#f5b3c4", "#cfbdf2", "#f0e487", "#9fe0dd", "#d9c3ae"]  # under dark text
_HEADINGS = "Key", "Space", "Slice", "Value (edit, then Enter)", "Back from unflatten"


class PointEditor(Panel):
    """One point of a `space`: an editable row for each leaf of its `value`, its `flat` vector, and the way back."""

    def __init__(self) -> None:
        super().__init__()
        self._tree, self._vector = widgets.GridBox().add_class("wb-tree"), widgets.HTML()
        self.controls.children = [self.button("Sample", "random", self.sample)]
        self.body.children = [self._tree, self._vector]

    def show(self, space: Space, call: str = "wb.flatten(space, value)", layout: DictLayout | None = None) -> None:
        """Lay out `space`, which the panel seeds, and draw a first sample. `call` flattens it, with any `layout`."""
        leaves = (layout.flat_leaves if layout else flat_leaves)(space) if is_vector(space) else None
        space.seed(0)
        flatten(space, value := space.sample())  # fails, if it is going to, before anything has changed
        self.space, self._call, self._layout, self._leaves = space, call, layout, dict(walk(space))
        self._slices: dict[Path, Any] = (
            dict.fromkeys(self._leaves) if leaves is None else {x.path: x.slice for x in leaves}
        )
        self._colours = {path: COLOURS[number % len(COLOURS)] for number, path in enumerate(self._slices)}
        self._rows: dict[Path, tuple[widgets.Text, widgets.HTML]] = {}
        cells = [note(heading) for heading in _HEADINGS]
        for path, leaf in list(self._leaves.items())[:MAX_ROWS]:
            box, _ = self._rows[path] = widgets.Text(continuous_update=False), widgets.HTML()
            self.on_edit(functools.partial(self._edit, path), box)
            style = f"background: {self._colours[path]}" if path in self._colours else "color: inherit"
            key = f'<span class="wb-key" style="{style}">{escape(_name(path))}</span>'
            place = f"{span.start}:{span.stop}" if (span := self._slices.get(path)) else ""
            cells += [*map(widgets.HTML, (key, code(_short(repr(leaf), 60)), code(place))), *self._rows[path]]
        hidden = len(self._leaves) - MAX_ROWS
        refill(self._tree, cells + ([note(f"… {hidden:,} more")] if hidden > 0 else []))
        self._set(value)

    def sample(self) -> None:
        """Show a new random point."""
        self._set(self.space.sample())

    def _edit(self, path: Path) -> None:
        value = self.value
        try:
            typed = at(path, _parse, self._leaves[path], self._rows[path][0].value)
            value = build(self.space, lambda other, _: typed if other == path else pick(self.value, other))
        finally:
            self._set(value)  # after a bad edit the box goes back, so that it always agrees with the vector

    def _set(self, value: Any) -> None:
        self.flat, self.value = self._layout.flatten(value) if self._layout else flatten(self.space, value), value
        returned = (self._layout.unflatten if self._layout else unflatten)(self.space, self.flat)
        lines, cells = {}, []
        for path, (box, back) in self._rows.items():
            leaf, part = self._leaves[path], pick(value, path)
            outside = [] if leaf.contains(unflatten(leaf, flatten(leaf, part))) else [OUTSIDE]
            with self.drawing():
                box.value, box.disabled = _literal(part), not _is_literal(_literal(part))
            shown = code(_short(_literal(pick(returned, path)))) if path in self._slices else "<i>left out</i>"
            back.value = shown + warnings(outside)
            lines[path] = " ".join(
                [f"{_name(path)} = {_short(box.value, 50)}, for {_short(repr(leaf), 60)}.", *outside]
            )
        for path, span in [(path, span) for path, span in self._slices.items() if path in self._rows]:
            flat, dtype = pick(self.flat, path) if span is None else self.flat[span], self._leaves[path].dtype
            is_float = dtype is not None and dtype.kind == "f"  # in a wider type, its 0.1 would be 0.10000000149
            numbers = _cells(flat.astype(dtype) if is_float else flat)
            look = f'class="wb-cell" style="background: {self._colours[path]}" title="{escape(brackets(path))}"'
            cells += [f"<span {look}>{escape(number)}</span>" for number in numbers]
            lines[path] += f"  Flat: [{_short(', '.join(numbers))}]"
        result = "no single vector, as a Sequence or Graph has no fixed length"
        title = f"{self._call}  →  " + (
            f"shape {self.flat.shape}, {self.flat.dtype}" if is_vector(self.space) else result
        )
        self._vector.value = f'<p>{code(title)}</p><div class="wb-vector">{"".join(cells)}</div>'
        self.stage.show(View(title=title, text=list(lines.values())))


class SpaceExplorer(PointEditor):
    """See the leaves of a space, sample it or edit a value, and see the flat vector and the round trip.

    `source` is a space, or the name of an environment. `space`, `value` and `flat` hold what is shown.
    """

    def __init__(self, source: Space | str = "Blackjack-v1") -> None:
        super().__init__()
        if isinstance(source, Space):
            self.show(copy.deepcopy(source))  # sampling must not move the generator of the user's space
            return
        choice = Choice(value=resolve_name(source))
        self._which = widgets.ToggleButtons(options=["Observations", "Actions"], style={"button_width": "auto"})
        self.controls.children = [name_box(self, choice, self._pick), self._which, *self.controls.children]
        self.on_edit(lambda: self._pick(choice.value), self._which)
        self._pick(choice.value)

    def _pick(self, name: str) -> None:
        with make_env(name) as env:
            self.show(copy.deepcopy(env.action_space if self._which.value == "Actions" else env.observation_space))


class ObservationDictExplorer(PointEditor):
    """See how a policy's observation and the central state are joined, for any numbers of tasks and agents.

    `space`, `value` and `flat` hold what is shown.
    """

    @checked
    def __init__(self, tasks: Annotated[Index, Field(le=100)] = 2, agents: Annotated[Count, Field(le=100)] = 3) -> None:
        super().__init__()
        controls = [
            widgets.ToggleButtons(options=["Policy observation", "Central state"], style={"button_width": "auto"}),
            slider("Tasks", 220, value=tasks, min=0, max=max(tasks, 6), continuous_update=False),
            slider("Agents", 220, value=agents, min=1, max=max(agents, 6), continuous_update=False),
            widgets.Checkbox(True, description="gat", indent=False, layout={"width": "auto"}),
        ]
        self.controls.children = [*controls, *self.controls.children]
        self.on_edit(resize := lambda: self._resize(*(control.value for control in controls)), *controls)
        resize()

    def _resize(self, which: str, tasks: int, agents: int, gat: bool) -> None:
        if which == "Central state":
            call, layout = "wb.flatten_state_dict(value)", CENTRAL_STATE
            shapes = {"agents": (agents, 2), "tasks": (tasks, 3), "global": (2,), "focal": (1, 2)}
        else:
            call, layout, optional = "wb.flatten_obs_dict(value)", POLICY_OBS, {"gat": (3,)} if gat else {}
            shapes = {"ego": (4,), "tasks": (tasks, 3), "others": (agents - 1, 2), **optional, "reconfiguration": (2,)}
        self.show(Dict([(key, Box(0, 1, shape)) for key, shape in shapes.items()]), call, layout)


def _name(path: Path) -> str:
    return _short("/".join(map(str, path)) or "value", 40)


def _short(text: str, width: int = 120) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def _literal(value: Any) -> str:
    """A value as Python, with every digit that its floats need. A large array is cut short."""
    if isinstance(value, np.ndarray) and value.size > 64:
        return f"{_literal(value.flat[:4])[:-1]}, …] {'×'.join(map(str, value.shape))}"
    if isinstance(value, np.ndarray):
        value = list(value) if value.ndim else value[()]
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_literal(part)}" for key, part in value.items()) + "}"
    return repr(str(value)) if isinstance(value, str) else str(value).removesuffix(".0")


def _cells(flat: Any) -> list[str]:
    """In a long vector, runs of equal values fold into one cell, so that the 1 of a one-hot stays in view."""
    if not isinstance(flat, np.ndarray) or flat.ndim != 1:
        return [_short(_literal(flat), 90)]
    if len(flat) <= MAX_CELLS:
        return [_literal(value) for value in flat]
    starts = [0, *(np.flatnonzero(flat[1:] != flat[:-1])[:MAX_CELLS] + 1), len(flat)][: MAX_CELLS + 1]
    runs = zip(flat[starts[:-1]], np.diff(starts).tolist(), strict=True)
    cells = [_literal(value) + f" ×{count:,}" * (count > 1) for value, count in runs]
    return cells + [f"… {len(flat) - starts[-1]:,} more"] * bool(starts[-1] < len(flat))


def _is_literal(text: str) -> bool:
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return False
    return True


def _parse(leaf: Space, text: str) -> Any:
    if not _is_literal(text):
        raise ValueError(f"expected a Python value such as 2, [0.5, 1] or 'text', got {_short(text, 40)!r}")
    value = ast.literal_eval(text)
    if leaf.shape and 0 in leaf.shape and value == []:  # a list has no way to write a shape such as (0, 2)
        return np.zeros(leaf.shape, leaf.dtype)
    with np.errstate(over="ignore"):
        flat = flatten(leaf, value)
    if not _is_literal(_literal(value)) or (is_vector(leaf) and not np.isfinite(flat).all()):
        raise ValueError(f"expected finite numbers that this space's dtype can hold, got {_short(text, 40)}")
    if is_vector(leaf) and flat.ndim > 1:
        raise ValueError(f"expected one value, got a batch of shape {flat.shape[:-1]}; this panel shows one point")
    return value

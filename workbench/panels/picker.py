"""Choose an environment, and see what the agent will see."""

import contextlib
import copy
import textwrap
from collections.abc import Callable
from pathlib import Path

import ipywidgets as widgets
import numpy as np
import traitlets

from workbench.envs import AtariWrapper, make_env, resolve_name
from workbench.envs.names import current_specs, is_atari
from workbench.envs.offscreen import render_offscreen
from workbench.experiment import Folder
from workbench.panels.base import Panel, cell_state, note
from workbench.panels.session import COPY, RUNS, folder_name, saved_at
from workbench.panels.stage import Stage
from workbench.runs.folder import RunFolder
from workbench.views.comparing import viewable
from workbench.views.view import View

PREVIEWS = 4  # observations


class Choice(traitlets.HasTraits):
    value = traitlets.Unicode()


def name_box(panel: Panel, choice: Choice, show: Callable[[str], object], atari: bool = False) -> widgets.Combobox:
    """A search box over the registered environments. Another id becomes the `choice` once `show(id)` has worked."""

    def choose() -> None:
        try:
            if box.value.strip() and (env_id := resolve_name(box.value)) != choice.value:
                show(env_id)
                choice.value = env_id
        finally:
            box.value, box.options = choice.value, ids()

    def ids() -> list[str]:
        return [spec.id for spec in current_specs() if is_atari(spec.id) or not atari]

    label, example = ("Game", "breakout") if atari else ("Environment", "cartpole")
    box = widgets.Combobox(choice.value, options=ids(), description=label, placeholder=f"pong, {example}, …")
    box.continuous_update = False
    box.on_msg(lambda *_: panel.show_error(panel.failure))  # Enter, which comes before any new value
    panel.on_edit(choose, box)
    return box


class EnvironmentPicker(Panel):
    """Search the registered environments, and preview the spaces and a few steps of random play.

    `value` is the chosen id. A bad name, typed or assigned, is reported and changes nothing. Without a `name`, it
    starts where it was when its cell last ran, or else on what a `TrainingPanel` last saved in `folder`, or on Pong.
    """

    def __init__(self, name: str | None = None, *, folder: Folder = RUNS) -> None:
        self.choice = cell_state(Choice)
        preview = _preview(resolve_name((self.choice.value or _last_trained(folder)) if name is None else name))
        super().__init__(Stage(height=150))
        self.stage.show(preview)
        self.choice.value = preview.title
        self._box = name_box(self, self.choice, lambda env_id: self.stage.show(_preview(env_id)))
        self.controls.children = [self._box, note("Type a name and press Enter. Empty the box to list them all.")]
        self.body.children = [self.stage]

    @property
    def value(self) -> str:
        """The chosen id. Assign any name that `make_env` takes."""
        return self.choice.value

    @value.setter
    def value(self, name: str) -> None:
        env_id = resolve_name(name)
        if not self.closed:
            self._box.value = env_id
        if self.value != env_id:
            raise RuntimeError(f"The picker could not open {env_id}. Its panel says why, unless it is closed.")

    def on_change(self, callback: Callable[[str], object]) -> None:
        """Call `callback(id)` whenever another environment is chosen."""
        self.choice.observe(lambda change: self.attempt(callback, change.new, snapshot=False), "value")


def _last_trained(folder: Folder) -> str:
    """The environment of the run that a training panel with a picker saved last, or Pong."""
    root = Path(folder).expanduser()
    for path in sorted(filter(saved_at, [root, *root.glob("*/*-[0-9]*")]), key=saved_at, reverse=True):
        with contextlib.suppress(OSError, ValueError, ImportError):  # this kernel may not know that environment
            name = RunFolder(path).index["env"]["name"]
            if name and (path == root or (path.parent.name == folder_name(name) and not path.name.startswith(COPY))):
                return resolve_name(name)
    return "pong"


def _preview(env_id: str) -> View:
    """The spaces, the first observations of random play, and the screen."""
    with make_env(env_id) as env:
        stride, space = 20 if is_atari(env_id) else 1, env.observation_space
        seen = [copy.deepcopy(env.reset(seed=0)[0])]
        env.action_space.seed(0)
        for _ in range(stride * (PREVIEWS - 1)):
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            seen.append(copy.deepcopy(observation))
            if terminated or truncated:
                break
        meanings = ", ".join(getattr(env.unwrapped, "get_action_meanings", list)())
        facts = {"Observations": space, "Actions": f"{env.action_space} {meanings}"}
        videos = {"Screen": env.ale.getScreenRGB()[None]} if isinstance(env, AtariWrapper) else {}
        can_render = not videos and "rgb_array" in env.metadata.get("render_modes", ())
    if can_render:  # which often needs a package or a GPU that training does not
        with contextlib.suppress(Exception), make_env(env_id, render_mode="rgb_array") as env:
            env.reset(seed=0)
            if env.render_mode == "rgb_array":
                videos["Screen"] = np.array(render_offscreen(env), np.uint8)[None]
    shape = space.shape or ()
    for step in range(0, len(seen), stride):
        if space.dtype == np.uint8 and len(shape) in (2, 3) and (*shape, 1)[2] <= 4:
            videos[f"The agent sees: step {step}"] = viewable(np.atleast_3d(seen[step])[None])
        else:
            facts[f"Step {step}"] = seen[step]
    with np.printoptions(precision=3, suppress=True, threshold=24):
        text = [textwrap.shorten(f"{label}: {value!s}", 300, placeholder=" …") for label, value in facts.items()]
    return View(title=env_id, text=text, videos=videos)

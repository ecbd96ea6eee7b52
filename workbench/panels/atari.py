"""Watch an Atari game go through each stage of preprocessing."""

import inspect
import time
from html import escape
from typing import Any

import ipywidgets as widgets
import numpy as np

from workbench.envs import AtariWrapper, GymEnvironmentAdapter, make_env, resolve_name
from workbench.envs.make import ATARI_DEFAULTS
from workbench.envs.names import is_atari
from workbench.panels.base import Panel, note
from workbench.panels.picker import Choice, name_box
from workbench.panels.session import Worker, paced
from workbench.panels.stage import Stage
from workbench.views.view import View

STEPS_PER_SECOND = 15  # the console's own speed at 4 frames a step
_DEFAULTS = {name: p.default for name, p in inspect.signature(AtariWrapper).parameters.items()}
_SLIDERS = {"noop_max": (0, 100), "frame_skip": (1, 12), "screen_size": (16, 160)}
_HELP = {
    "noop_max": "A game starts with up to this many idle frames",
    "frame_skip": "Frames played for each action",
    "screen_size": "The side of the observation, in pixels",
    "grayscale_obs": "One grey channel instead of RGB",
    "scale_obs": "Floats from 0 to 1 instead of bytes",
    "clip_reward": "The agent gets only the sign of each reward",
    "terminal_on_life_loss": "Each life is an episode of its own",
    "fire_on_reset": "Press FIRE at the start of each episode",
    "max_episode_steps": "Cut a game off after this many steps; 0 for no limit",
}
_STAGES = {
    "screen": "Raw screen",
    "grey": "In grey",
    "previous": "The frame before",
    "pooled": "Maximum of the two",
    "observation": "What the agent sees",
}


class AtariExplorer(Panel):
    """A random player, with every option of `AtariWrapper` as a control. `code` is the line that makes its game."""

    def __init__(self, name: str = "ALE/MsPacman-v5") -> None:
        self._options, self._game = {option: _control(option) for option in _HELP}, Choice(value=resolve_name(name))
        self._adapter: Any = GymEnvironmentAdapter(name, make=self._make)
        super().__init__(Stage(height=210))
        self.on_close.callback(self._adapter.close)
        self._code, self._player = widgets.HTML(), Worker(self._play)
        buttons = [self.button("Step", "step-forward", self._step), self.button("Restart", "", self._restart)]
        playing = self.start_and_stop(self._player, "Play", "Pause")
        explained = [widgets.VBox([control, note(_HELP[option])]) for option, control in self._options.items()]
        options = widgets.GridBox(explained, layout={"width": "100%"}).add_class("wb-options")
        self.controls.children = [name_box(self, self._game, self._begin, atari=True), playing, *buttons, options]
        self.body.children = [self._code, self.stage]
        self.on_edit(self._restart, *self._options.values())
        self._begin(self._game.value)

    @property
    def code(self) -> str:
        defaults = _DEFAULTS | ATARI_DEFAULTS
        changes = [f"{option}={value}" for option, value in self._values().items() if value != defaults[option]]
        return "env = wb.make_env({})".format(", ".join([f'"{self._adapter.env_name}"', *changes]))

    def _values(self) -> dict[str, Any]:
        values = {option: control.value for option, control in self._options.items()}
        return values | {"max_episode_steps": values["max_episode_steps"] or None}

    def _make(self, env_id: str) -> Any:
        if not is_atari(env_id):
            raise ValueError(f"{env_id} is not an Atari game. Try pong or breakout.")
        return make_env(env_id, **self._values())

    def _restart(self) -> None:
        with self.replacing(self.body):
            self._begin(self._game.value)

    def _begin(self, env_id: str) -> None:
        """Always from the same seed, so that options can be compared."""
        self._adapter.side_channel.send("env", env_id)
        info = self._adapter.reset(seed=0)[1]
        self._adapter.env.action_space.seed(0)
        self._episode, self._done, self._rewards = 1, False, list[tuple[float, float]]()  # raw, and the agent's
        self._code.value = f'<code class="wb-code">{escape(self.code)}</code>'
        self._draw(info)

    def _play(self) -> None:
        due, update_snapshot = 0.0, paced(self.update_snapshot, every=3, share=0.05)
        while not self._player.stopping.wait(max(0.01, due - time.monotonic())):
            due = time.monotonic() + 1 / STEPS_PER_SECOND
            with self.lock:
                self._step()
            update_snapshot()

    def _step(self) -> None:
        agent, env = self._adapter.agent_name, self._adapter.env
        if self._done:
            self._rewards = [] if env.game_over else self._rewards
            self._episode, self._done = self._episode + 1, False
            return self._draw(self._adapter.reset()[1])
        waits = len(self._rewards) < STEPS_PER_SECOND  # or, in Asteroids, the ship would jump out of sight at once
        _, reward, done, _, info = self._adapter.step({agent: 0 if waits else env.action_space.sample()})
        self._rewards.append((info["raw_reward"], reward[agent]))
        self._done = done[agent]
        self._draw(info)

    def _draw(self, info: dict[str, Any]) -> None:
        position = f"step {len(self._rewards)} · frame {info['episode_frame_number']} · lives {info['lives']}"
        text = [f"Episode {self._episode}{' (ended)' * self._done} · {position}"]
        for label, rewards in zip(("Raw", "The agent's"), np.reshape(self._rewards, (-1, 2)).T, strict=True):
            latest = " ".join(f"{reward:+g}" for reward in rewards[rewards != 0][-12:]) or "none"
            text.append(f"{label} reward: {rewards.sum():g} in this game. Latest: {latest}")
        videos = {}
        for stage, frame in self._adapter.env.stages().items():
            label = f"{_STAGES[stage]}\n{'×'.join(map(str, frame.shape))} {frame.dtype}"
            label += f", {frame.min():.3g} to {frame.max():.3g}" if stage == "observation" else ""
            videos[label] = np.rint(frame * (255 if frame.dtype.kind == "f" else 1)).astype(np.uint8).squeeze()[None]
        self.stage.show(View(title=self.code, text=text, videos=videos))


def _control(option: str) -> widgets.Widget:
    look = {"description": option, "tooltip": _HELP[option], "layout": {"width": "auto"}}
    if isinstance(_DEFAULTS[option], bool):
        return widgets.Checkbox(_DEFAULTS[option], indent=False, **look)
    if option in _SLIDERS:
        return widgets.IntSlider(_DEFAULTS[option], *_SLIDERS[option], continuous_update=False, **look)
    return widgets.IntText(0, **look)

"""Rendering with no display."""

import os
import sys
import threading
from typing import Any

import gymnasium as gym

_lock = threading.Lock()


def render_offscreen(env: gym.Env) -> Any:
    """`env.render()`, for the first picture of an episode, when environments set up their drawing.

    Those that draw with pygame start its window system even for `rgb_array`, which complains where there is no
    display. So it starts with dummy drivers, and is shut again to leave later windows working.
    """
    with _lock:
        if sys.modules.get("pygame") and sys.modules["pygame"].display.get_init():
            return env.render()
        unset = [name for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER") if name not in os.environ]
        os.environ.update(dict.fromkeys(unset, "dummy"))
        try:
            return env.render()
        finally:
            for name in unset:
                del os.environ[name]
            if sys.modules.get("pygame"):
                sys.modules["pygame"].display.quit()

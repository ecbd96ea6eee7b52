"""One way to make any environment."""

import difflib
import inspect
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np

from workbench.checks import integer
from workbench.envs.atari import AtariWrapper
from workbench.envs.names import is_atari, resolve_name
from workbench.envs.opengl import OwnThread, needs_thread
from workbench.envs.pixels import SIDE, Pixels

# The Atari 100k protocol, where it differs from the defaults of the wrapper and of the emulator.
ATARI_DEFAULTS: dict[str, Any] = {
    "screen_size": 64,
    "grayscale_obs": False,
    "clip_reward": False,
    "repeat_action_probability": 0.0,
    "full_action_space": False,
}
_WRAPPER_OPTIONS = list(inspect.signature(AtariWrapper).parameters)[1:]
_EMULATOR_OPTIONS = [*inspect.signature(ale_py.AtariEnv).parameters, "disable_env_checker"]
_SCREEN_OPTIONS = ("screen_size", "grayscale_obs", "scale_obs")


def make_env(name: str, *, pixels: bool = False, action_repeat: int = 1, **options: Any) -> gym.Env:
    """Make a Gymnasium environment from its id or a loose name, such as `pong` or `cartpole`.

    With `pixels`, the observation is the rendered picture, as 64×64 RGB uint8. With `action_repeat`, each action is
    taken that many times, and the rewards are summed.

    Atari games come through `AtariWrapper` under the Atari 100k protocol: 64×64 RGB, 4 frames a step, up to 30
    no-ops, minimal actions, no sticky actions, unclipped rewards. Options that `AtariWrapper` knows go to it, and
    the rest to `gymnasium.make`. `max_episode_steps` always counts agent steps, not frames. With `obs_type="ram"`,
    the same game is seen through the console's 128 bytes.
    """
    env_id = resolve_name(name)
    if not isinstance(pixels, bool):
        raise TypeError(f"pixels must be True or False, not {pixels!r}.")
    repeat = integer("action_repeat", action_repeat, 1)
    if is_atari(env_id):
        if repeat > 1:
            raise ValueError("Atari games repeat actions through frame_skip, which is 4 by default. Use that.")
        _check_atari_options(options, pixels)
        return _make_atari(env_id, options)
    if pixels and options.setdefault("render_mode", "rgb_array") != "rgb_array":
        raise ValueError(f"pixels=True draws with render_mode='rgb_array', not {options['render_mode']!r}.")
    if repeat > 1 and (limit := options.get("max_episode_steps")) not in (None, -1):
        options["max_episode_steps"] = integer("max_episode_steps", limit, 1) * repeat
    if pixels and env_id.startswith("dm_control/"):  # the paper's cameras, which follow the body
        camera = {"camera_id": 2 if env_id.startswith("dm_control/quadruped") else 0, "height": SIDE, "width": SIDE}
        options["render_kwargs"] = camera | (options.get("render_kwargs") or {})
    env = _make(env_id, options)
    if needs_thread(env):
        env = OwnThread(env)
    if repeat > 1:
        env = _wrapped(env, gym.wrappers.RepeatAction, num_repeats=repeat)
    return _wrapped(env, Pixels) if pixels else env


def _make_atari(env_id: str, options: dict[str, Any]) -> gym.Env:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # No banner on stderr, which a notebook shows in red.
    options = {**ATARI_DEFAULTS, "max_episode_steps": gym.registry[env_id].max_episode_steps, **options}
    ram = options.pop("obs_type", None) == "ram"
    wrapper_options = {key: options.pop(key) for key in _WRAPPER_OPTIONS if key in options}
    env = _wrapped(_make(env_id, {**options, "frameskip": 1, "max_episode_steps": -1}), AtariWrapper, **wrapper_options)
    if not ram:
        return env
    return gym.wrappers.TransformObservation(env, lambda _: env.ale.getRAM(), gym.spaces.Box(0, 255, (128,), np.uint8))


def _check_atari_options(options: dict[str, Any], pixels: bool) -> None:
    known = [option for option in _WRAPPER_OPTIONS + _EMULATOR_OPTIONS if option != "frameskip"]
    for option in options:
        if option == "frameskip":
            raise ValueError("make_env sets frameskip itself, for AtariWrapper. Use frame_skip.")
        if option not in known:
            near = difflib.get_close_matches(option, known, 1) or known
            raise TypeError(f"Atari games have no option {option!r}. Try {', '.join(near)}.")
    obs_type = options.get("obs_type", "rgb")
    if obs_type not in ("rgb", "ram"):
        raise ValueError(f"obs_type must be 'rgb' or 'ram', not {obs_type!r}. For grey frames, use grayscale_obs=True.")
    of_screen = [option for option in _SCREEN_OPTIONS if option in options] + (["pixels"] if pixels else [])
    if obs_type == "ram" and of_screen:
        raise ValueError(f"obs_type='ram' gives no picture, so leave out {' and '.join(of_screen)}.")


def _make(env_id: str, options: dict[str, Any]) -> gym.Env:
    try:
        return gym.make(env_id, **options)
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        missing = f"{env_id} needs a package that is missing: {str(error).rstrip('.')}."
        raise ImportError(f"{missing} Install it, or choose another environment.") from error
    except (KeyError, AssertionError) as error:  # how many environments refuse an option's value
        raise ValueError(f"{env_id} could not be made with the options {options}: {error!r}") from error


def _wrapped(env: gym.Env, wrapper: Any, **options: Any) -> Any:
    try:
        return wrapper(env, **options)
    except Exception:
        env.close()
        raise

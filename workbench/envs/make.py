"""One way to make any environment."""

import difflib
import inspect
from typing import Any

import ale_py
import gymnasium as gym

from workbench.envs.atari import AtariWrapper
from workbench.envs.names import is_atari, resolve_name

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
_REPLACED_OPTIONS = {"frameskip": "frame_skip", "obs_type": "grayscale_obs"}


def make_env(name: str, **options: Any) -> gym.Env:
    """Make a Gymnasium environment from its id or a loose name, such as `pong` or `cartpole`.

    Atari games come through `AtariWrapper` under the Atari 100k protocol: 64×64 RGB, 4 frames a step, up to 30
    no-ops, minimal actions, no sticky actions, unclipped rewards. Options that `AtariWrapper` knows go to it, and
    the rest to `gymnasium.make`. `max_episode_steps` always counts agent steps, not frames.
    """
    env_id = resolve_name(name)
    if not is_atari(env_id):
        return _make(env_id, options)

    _check_atari_options(options)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # No banner on stderr, which a notebook shows in red.
    options = {**ATARI_DEFAULTS, "max_episode_steps": gym.registry[env_id].max_episode_steps, **options}
    wrapper_options = {key: options.pop(key) for key in _WRAPPER_OPTIONS if key in options}
    env = _make(env_id, {**options, "frameskip": 1, "max_episode_steps": -1})
    try:
        return AtariWrapper(env, **wrapper_options)
    except Exception:
        env.close()
        raise


def _check_atari_options(options: dict[str, Any]) -> None:
    known = [option for option in _WRAPPER_OPTIONS + _EMULATOR_OPTIONS if option not in _REPLACED_OPTIONS]
    for option in options:
        if option in _REPLACED_OPTIONS:
            raise ValueError(f"make_env sets {option} itself, for AtariWrapper. Use {_REPLACED_OPTIONS[option]}.")
        if option not in known:
            near = difflib.get_close_matches(option, known, 1) or known
            raise TypeError(f"Atari games have no option {option!r}. Try {', '.join(near)}.")


def _make(env_id: str, options: dict[str, Any]) -> gym.Env:
    try:
        return gym.make(env_id, **options)
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise ImportError(f"{env_id} needs a package that is missing: {error}") from error

"""An environment seen through its own pictures."""

from typing import Any

import cv2
import gymnasium as gym
import numpy as np

from workbench.envs.offscreen import render_offscreen

SIDE = 64


class Pixels(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """The observation is the rendered picture, resized to 64×64 RGB uint8."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise ValueError(f"pixels=True needs the render mode 'rgb_array', which {env.unwrapped} does not have.")
        self.observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        picture = np.asarray(self._draw())
        if picture.dtype.kind == "f" and picture.min() >= 0 and picture.max() <= 1:  # as MinAtar draws
            picture = (picture * 255).round().astype(np.uint8)
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,):
            raise ValueError(
                "pixels=True needs render() to give (height, width, 3), as uint8 or as floats from 0 to 1, "
                f"but it gave {picture.shape} {picture.dtype}."
            )
        return cv2.resize(picture, (SIDE, SIDE), interpolation=cv2.INTER_AREA)

    def _draw(self) -> Any:
        try:
            return render_offscreen(self.env)
        except gym.error.DependencyNotInstalled as error:
            raise ImportError(f"pixels=True needs a package that is missing: {error}") from error
        except Exception as error:
            if not type(error).__module__.startswith("mujoco"):
                raise
            raise RuntimeError(
                f"MuJoCo could not draw ({error}). With no display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa "
                "before Python starts."
            ) from error

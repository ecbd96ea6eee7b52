"""Atari preprocessing."""

import warnings
from typing import Any, SupportsFloat

import cv2
import gymnasium as gym
import numpy as np
from ale_py import Action
from ale_py.env import AtariEnv

from workbench.checks import checked_action, checked_seed, integer
from workbench.envs.wrappers import layers


class AtariWrapper(gym.wrappers.AtariPreprocessing):
    """Gymnasium's `AtariPreprocessing`, with exact endings, games that outlast a life, and reward clipping.

    Args:
        env: An Atari environment made with `frameskip=1`.
        noop_max: A new game starts with 1 to this many idle frames; 0 for none.
        frame_skip: Frames per step. Above 1, the observation is the maximum of the last two.
        screen_size: The side of the observation, or its (width, height).
        terminal_on_life_loss: End the episode at each lost life. The next reset without a seed goes on with the same
            game, and `info["game_over"]` is False if only a life was lost.
        grayscale_obs: One grey channel instead of RGB.
        scale_obs: float32 in [0, 1] instead of uint8.
        clip_reward: Return the sign of the reward. `info["raw_reward"]` is never clipped, nor is `info["score"]`,
            the total of the game so far.
        fire_on_reset: Hold FIRE for one step at each reset, for games that wait for it.
        max_episode_steps: Truncate a game after this many agent steps (not frames), over all its lives.
    """

    def __init__(
        self,
        env: gym.Env,
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int | tuple[int, int] = 84,
        terminal_on_life_loss: bool = False,
        grayscale_obs: bool = True,
        scale_obs: bool = False,
        clip_reward: bool = True,
        *,
        fire_on_reset: bool = False,
        max_episode_steps: int | None = None,
    ) -> None:
        options = {name: value for name, value in dict(locals()).items() if name not in ("self", "env", "__class__")}
        gym.utils.RecordConstructorArgs.__init__(self, **options)  # so that `gymnasium.make(env.spec)` makes it again
        _check_emulator(env)
        sides = screen_size if isinstance(screen_size, tuple | list) else (screen_size, screen_size)
        if len(sides) != 2:
            raise ValueError(f"screen_size must be one integer or (width, height), got {screen_size!r}.")
        super().__init__(
            env,
            noop_max=0,  # The base class would refuse the games whose action set lacks NOOP.
            frame_skip=integer("frame_skip", frame_skip, 1),
            screen_size=(integer("screen_size", sides[0], 1), integer("screen_size", sides[1], 1)),
            terminal_on_life_loss=terminal_on_life_loss,
            grayscale_obs=grayscale_obs,
            grayscale_newaxis=True,
            scale_obs=scale_obs,
        )
        self.noop_max = integer("noop_max", noop_max, 0)
        self.clip_reward = clip_reward
        self.fire_on_reset = fire_on_reset
        unlimited = max_episode_steps in (None, -1)  # -1 is how `gymnasium.make` spells it.
        self.max_episode_steps = None if unlimited else integer("max_episode_steps", max_episode_steps, 1)

        shape = (*self.ale.getScreenDims(), *(() if grayscale_obs else (3,)))
        self.obs_buffer = [np.zeros(shape, np.uint8), np.zeros(shape, np.uint8)]  # The newest screen is first.
        self._direct_actions = _direct_actions(env)
        self._started = False
        self._steps = 0
        self._score = 0.0
        self._reset_reward = 0.0  # Earned by firing during a reset, and added to the next step's.
        self._between_lives = False

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._started:
            raise gym.error.ResetNeeded("Call reset() before step().")
        action = checked_action(self.action_space, action)
        reward, self._reset_reward = self._reset_reward, 0.0
        for _ in range(self.frame_skip):
            frame_reward, terminated, truncated, info = self._play_frame(action)
            reward += float(frame_reward)
            self._read_screen()  # Any frame may turn out to be one of the last two.
            lives = self.ale.lives()
            life_lost = self.terminal_on_life_loss and lives < self.lives
            self.lives = lives
            if terminated or truncated or life_lost:
                break

        self._steps += 1
        self._score += reward
        truncated = truncated or (self.max_episode_steps is not None and self._steps >= self.max_episode_steps)
        self.game_over = terminated or truncated
        self._between_lives = life_lost and not self.game_over
        info = {**info, **self._game_info(), "raw_reward": reward}
        if self.terminal_on_life_loss:
            info["game_over"] = self.game_over
        if self.clip_reward:
            reward = float((reward > 0) - (reward < 0))
        return self._get_obs(), reward, terminated or life_lost, truncated, info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start a new game, or the next life of this one. Seed only the first reset: a seed replays the same game."""
        seed = checked_seed(seed)
        same_game = self._between_lives and seed is None and not options
        info = {} if same_game else self._new_game(seed, options)
        self._between_lives = self.game_over = False
        if self.fire_on_reset:
            for _ in range(self.frame_skip):
                self._reset_reward += self.ale.act(Action.FIRE)
                self._read_screen()
        return self._get_obs(), {**info, **self._game_info()}

    def stages(self) -> dict[str, np.ndarray]:
        """How the latest observation was made, in order. Stages that the options turn off are left out.

        `screen` is the emulator's picture and `grey` its grey version. `pooled` is the maximum of that and
        `previous`, the frame before. `observation` is resized, and scaled if asked for.
        """
        stages = {"screen": self.ale.getScreenRGB()}
        if self.grayscale_obs:
            stages["grey"] = self.obs_buffer[0].copy()
        if self.frame_skip > 1:
            stages |= {"previous": self.obs_buffer[1].copy(), "pooled": self._pooled_screen()}
        return {**stages, "observation": self._get_obs()}

    def _play_frame(self, action: Any) -> tuple[SupportsFloat, bool, bool, dict[str, Any]]:
        if self._direct_actions is None:
            return self.env.step(action)[1:]
        ale = self.ale
        return ale.act(self._direct_actions[action]), ale.game_over(with_truncation=False), ale.game_truncated(), {}

    def _game_info(self) -> dict[str, Any]:
        frames = {"episode_frame_number": self.ale.getEpisodeFrameNumber(), "frame_number": self.ale.getFrameNumber()}
        return {"lives": self.ale.lives(), **frames, "score": self._score}

    def _new_game(self, seed: int | None, options: dict[str, Any] | None) -> dict[str, Any]:
        _, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, self.noop_max + 1) if self.noop_max else 0):
            self.ale.act(Action.NOOP)  # The emulator can idle even where the agent cannot.
            if self.ale.game_over():
                self.env.reset(options=options)
        self._started, self._steps, self._score, self._reset_reward = True, 0, 0.0, 0.0
        self.lives = self.ale.lives()
        self._read_screen()
        self.obs_buffer[1][:] = self.obs_buffer[0]
        return info

    def _read_screen(self) -> None:
        self.obs_buffer.reverse()
        (self.ale.getScreenGrayscale if self.grayscale_obs else self.ale.getScreenRGB)(self.obs_buffer[0])

    def _pooled_screen(self) -> np.ndarray:
        # Not in place: if the game ends on the first frame of the next step, it is pooled with the newest one here.
        return np.maximum(*self.obs_buffer) if self.frame_skip > 1 else self.obs_buffer[0]

    def _get_obs(self) -> np.ndarray:
        frame = cv2.resize(self._pooled_screen(), self.screen_size, interpolation=cv2.INTER_AREA)
        if self.grayscale_obs:
            frame = frame[..., None]
        return frame.astype(np.float32) / 255 if self.scale_obs else frame


def _check_emulator(env: gym.Env) -> None:
    """Refuse an environment in which one step is not one frame of an Atari game."""
    game = getattr(env, "unwrapped", None)
    if not isinstance(game, AtariEnv):
        raise TypeError(f"AtariWrapper needs an Atari environment, got {env!r}. For others, use make_env(name).")
    name = game.spec.id if game.spec else "ALE/Pong-v5"
    if game._frameskip != 1:
        raise ValueError(
            f"This environment skips frames itself (frameskip={game._frameskip}). "
            f"Make it with gymnasium.make({name!r}, frameskip=1), or use make_env({name!r})."
        )
    if any(isinstance(wrapper, gym.wrappers.AtariPreprocessing) for wrapper in layers(env)):
        raise ValueError(f"This environment is already preprocessed. Pass the options to make_env({name!r}, ...).")
    if any(isinstance(wrapper, gym.wrappers.TimeLimit) for wrapper in layers(env)):
        message = "A time limit inside AtariWrapper counts frames. Its own max_episode_steps counts agent steps."
        warnings.warn(message, stacklevel=3)


def _direct_actions(env: gym.Env) -> list[Action] | None:
    """The emulator's own code for each action, or None if something in `env` needs to see every frame.

    Sending these straight to the emulator saves the picture that `env.step` makes of each frame, which nobody reads.
    """
    game: Any = env.unwrapped
    unchanging = AtariEnv, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker
    if all(type(layer) in unchanging for layer in layers(env)) and not game.continuous:
        return [Action.__members__[meaning] for meaning in game.get_action_meanings()]
    return None

"""The learnt model behind Gymnasium's interfaces."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import batch_space

from workbench.data.episode import stack, take
from workbench.envs.wrappers import layers
from workbench.models import nested
from workbench.models.base import Model, each
from workbench.models.rng import Rng
from workbench.using import inference

METADATA: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 15}
BAR_HEIGHT, BAR_WIDTH = 12, 256  # of the picture of a number


class DreamVectorEnv(gym.vector.VectorEnv):
    """Several dreams in one batch. As in Gymnasium's own vectors, the step after an episode's last begins the next.

    The `real` environment is only ever reset, to give each dream its first observation.
    """

    metadata = METADATA | {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def __init__(self, model: Model, real: gym.Env, rows: int, max_steps: int | None, render_mode: str | None) -> None:
        self.model, self.real, self.num_envs, self.max_steps, self.render_mode = (
            model,
            real,
            rows,
            max_steps,
            render_mode,
        )
        self.single_observation_space, self.single_action_space = real.observation_space, real.action_space
        self.observation_space = batch_space(real.observation_space, rows)
        self.action_space = batch_space(real.action_space, rows)
        self._rng: Rng | None = None
        self._ages, self._ended, self._firsts = np.zeros(rows, int), np.zeros(rows, bool), [None] * rows

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._rng, self._ended[:] = Rng(int(self.np_random.integers(2**31)), self.model.device), False
        with inference.looking(self.model, self._rng) as model:
            self._state = each(model.first_state(self.num_envs), torch.clone)
            self._begin(np.arange(self.num_envs))
            return self._draw(model.features(self._state))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._rng is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        vectors = inference.inside(self.model, inference.action_vectors(self.model, actions, self.num_envs))
        with inference.looking(self.model, self._rng) as model:
            self._state, self._ages = model.imagine(dict(self._state), vectors.clamp(-1, 1)), self._ages + 1
            if self._ended.any():
                self._begin(np.flatnonzero(self._ended))
            observations, info = self._draw(features := model.features(self._state))
            rewards = inference.rewards(model, features) * ~self._ended
            terminated = inference.ends(model, features) & ~self._ended
        truncated = self._ages >= (self.max_steps or np.inf)
        self._ended = terminated | truncated
        return observations, rewards, terminated, truncated, info

    def render(self) -> Any:
        return tuple(map(self._picture, range(self.num_envs))) if self.render_mode else None

    def close_extras(self, **_: Any) -> None:
        self.real.close()

    def _begin(self, rows: np.ndarray) -> None:
        model, space = self.model, self.single_observation_space
        for row in rows:
            observation, _ = self.real.reset(seed=int(self.np_random.integers(2**31)))
            self._firsts[row] = take(space, stack(space, [observation]), 0)
        self._ages[rows], self._first = 0, stack(space, self._firsts)
        tokens = model.encoder(model.observations.pack(take(space, self._first, rows), batch=(len(rows),)))
        actions, is_first = tokens.new_zeros(len(rows), model.actions.width), tokens.new_ones(len(rows)).bool()
        begun, _ = model.step(model.first_state(len(rows)), actions, tokens, is_first)
        index = torch.as_tensor(rows, device=model.device)
        self._state = {name: x.index_copy(0, index, begun[name].to(x.dtype)) for name, x in self._state.items()}

    def _draw(self, features: torch.Tensor) -> tuple[Any, dict[str, Any]]:
        def leaf(path: nested.Path, space: gym.Space) -> np.ndarray:
            values = nested.pick(dreamed, path)
            values[self._ages == 0] = nested.pick(self._first, path)[self._ages == 0]
            values = values.clip(space.low, space.high) if isinstance(space, gym.spaces.Box) else values
            return values.astype(space.dtype) if values.dtype.kind in "biuf" else values

        dreamed = inference.decode(self.model, features, self._first, np.arange(self.num_envs))
        self._observations = nested.build(self.single_observation_space, leaf)
        if not (self.model.has_masks and isinstance(self.single_action_space, gym.spaces.Discrete)):
            return self._observations, {}
        return self._observations, {"action_mask": self.model.predict_legal(features).numpy(force=True).astype(np.int8)}

    def _picture(self, row: int) -> np.ndarray:
        """The first image, or else a bar for each number, in the units that the networks see."""
        keys = self.model.observations
        packed = keys.pack(take(keys.space, self._observations, row))
        if keys.images:
            image = packed[keys.images[0].name].numpy(force=True)
            return image[..., -3:] if image.shape[-1] % 3 == 0 else image[..., -1:].repeat(3, -1)
        values = torch.cat([scale(packed[scale.name]) for scale in self.model.encoder.scales]).numpy(force=True)[
            :, None
        ]
        places = np.linspace(-2, 2, BAR_WIDTH)
        filled = (places >= values.clip(max=0) - 0.01) & (places <= values.clip(min=0) + 0.01)
        return np.where(filled[..., None], [47, 134, 214], 255).astype(np.uint8).repeat(BAR_HEIGHT, 0)


class DreamEnv(gym.Env):
    """A `vector` of one dream, as a plain environment."""

    metadata = METADATA

    def __init__(self, vector: DreamVectorEnv) -> None:
        self.vector, self.render_mode = vector, vector.render_mode
        self.observation_space, self.action_space = vector.single_observation_space, vector.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.vector.np_random = self.np_random
        return self._first_row(*self.vector.reset())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.vector._ended[:] = False  # a plain environment never resets by itself
        observations, reward, terminated, truncated, infos = self.vector.step(stack(self.action_space, [action]))
        observation, info = self._first_row(observations, infos)
        return observation, reward.item(), terminated.item(), truncated.item(), info

    def render(self) -> Any:
        return self.vector.render()[0] if self.render_mode else None

    def close(self) -> None:
        self.vector.close()

    def _first_row(self, observations: Any, infos: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        def leaf(path: nested.Path, space: gym.Space) -> Any:
            values = nested.pick(observations, path)
            return values[0, ...] if isinstance(space, gym.spaces.Box) else values[0]

        return nested.build(self.observation_space, leaf), {name: x[0] for name, x in infos.items()}


def time_limit(real: gym.Env) -> int | None:
    return min((x._max_episode_steps for x in layers(real) if isinstance(x, gym.wrappers.TimeLimit)), default=None)

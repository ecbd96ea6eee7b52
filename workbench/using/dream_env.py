"""The learnt model behind Gymnasium's interfaces."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import batch_space

from workbench.data.episode import stack, take
from workbench.data.masks import KEY, legal_actions
from workbench.envs.wrappers import layers
from workbench.models import nested
from workbench.models.base import Model
from workbench.models.rng import Rng
from workbench.models.sequences import each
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
        self._first_masks = np.zeros((rows, model.actions.width), bool)  # the real ones, or zeros where none came
        self._ages, self._ended, self._firsts = np.zeros(rows, int), np.zeros(rows, bool), [None] * rows

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """As in Gymnasium's own vectors: a seed or one for each row, and `options["reset_mask"]` for only some rows."""
        seeds = [seed + row for row in range(self.num_envs)] if isinstance(seed, int) else seed
        if len(seeds := [None] * self.num_envs if seeds is None else list(seeds)) != self.num_envs:
            raise ValueError(f"Give one seed, or one for each of the {self.num_envs} environments, not {len(seeds)}.")
        chosen = np.asarray((options := dict(options or {})).pop("reset_mask", np.ones(self.num_envs, bool)))
        if chosen.shape != (self.num_envs,) or chosen.dtype != bool or not chosen.any():
            raise ValueError(f"reset_mask must be {self.num_envs} bools, at least one of them True.")
        if self._rng is None and not chosen.all():
            raise gym.error.ResetNeeded("Reset all the environments before you reset some.")
        if given := [int(one) for one in seeds if one is not None]:
            self.np_random = np.random.default_rng(given)
        self._rng, self._ended[chosen] = Rng(int(self.np_random.integers(2**31)), self.model.device), False
        with inference.looking(self.model, self._rng) as model:
            if chosen.all():
                self._state = each(model.first_state(self.num_envs), torch.clone)
            self._begin(np.flatnonzero(chosen), seeds, options or None)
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
            terminated = inference.ends(model, features, self.np_random.random(self.num_envs)) & ~self._ended
        truncated = self._ages >= (self.max_steps or np.inf)
        self._ended = terminated | truncated
        return observations, rewards, terminated, truncated, info

    def render(self) -> Any:
        return tuple(map(self._picture, range(self.num_envs))) if self.render_mode else None

    def close_extras(self, **_: Any) -> None:
        self.real.close()

    def _begin(self, rows: np.ndarray, seeds: Any = None, options: dict[str, Any] | None = None) -> None:
        model, space = self.model, self.single_observation_space
        for row in rows:
            seed = self.np_random.integers(2**31) if seeds is None or seeds[row] is None else seeds[row]
            observation, info = self.real.reset(seed=int(seed), options=options)
            if (legal := legal_actions(model.actions, observation, info)) is not None:
                self._first_masks[row] = legal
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
        if not (self.model.has("predict_legal") or self._first_masks.any()):
            return self._observations, {}
        legal = np.ones_like(self._first_masks)
        if self.model.has("predict_legal"):
            legal = self.model.predict_legal(features).numpy(force=True)
        legal = np.where((self._ages == 0)[:, None] & self._first_masks.any(1, keepdims=True), self._first_masks, legal)
        masks = legal[:, self.model.actions.choices].astype(np.int8)
        if isinstance(self._observations, dict) and np.shape(self._observations.get(KEY, ())) == masks.shape:
            self._observations[KEY][:] = masks
        return self._observations, {KEY: masks, f"_{KEY}": np.ones(self.num_envs, bool)}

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
        return self._first_row(*self.vector.reset(seed=seed, options=options))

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

        return nested.build(self.observation_space, leaf), {name: x[0] for name, x in infos.items() if name[0] != "_"}


def time_limit(real: gym.Env) -> int | None:
    return min((x._max_episode_steps for x in layers(real) if isinstance(x, gym.wrappers.TimeLimit)), default=None)

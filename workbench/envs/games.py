"""Any kind of environment as a game, whose players each have episodes of their own."""

import copy
import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, utils

from workbench.envs.atari import AtariWrapper
from workbench.envs.wrappers import Statistics, layers

OLD_GYM = (
    "In Gymnasium, reset(seed=..., options=...) returns (observation, info), and step returns (observation, reward, "
    "terminated, truncated, info). For the old `gym` interface, use Shimmy: shimmy.GymV21CompatibilityV0(env=...)."
)


class Outcome(NamedTuple):
    """What a step brought one player. A player that has just arrived has only its first observation."""

    observation: Any
    info: Any
    reward: Any = 0.0
    terminated: bool = False
    truncated: bool = False
    first: bool = False

    @property
    def last(self) -> bool:
        return self.terminated or self.truncated


Outcomes = dict[Any, Outcome]  # by the player's name


class Game:
    """A Gymnasium environment, as a game of one player. `present` holds the outcomes of those who act next.

    The score is the sum of the environment's rewards. That of `AtariWrapper` is unclipped, and over all lives.
    """

    names: list[Any] = [None]
    is_team = False

    def __init__(self, env: Any) -> None:
        self.env, self.statistics = env, Statistics(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.is_atari = any(isinstance(layer, AtariWrapper) for layer in layers(env))
        methods = (getattr(layer, "action_masks", None) for layer in layers(env))
        self._action_masks: Any = next(filter(callable, methods), None)  # sb3-contrib's way to give a mask
        self.present: Outcomes = {}
        self.returns: dict[Any, float] = {}
        self.last_info: Any = {}
        self.length, self.over = 0, True

    @property
    def score(self) -> float:
        """The mean return of the players that have acted."""
        return sum(self.returns.values()) / max(len(self.returns), 1)

    def reset(self, seed: int | None = None, **options: Any) -> Outcomes:
        """Begin an episode. With a seed, that is also a new game."""
        self.over |= seed is not None
        observation, info = _results(self.env.reset(seed=seed, **options), 2)
        return self.begin({None: Outcome(observation, self._with_mask(info), first=True)})

    def step(self, actions: Mapping[Any, Any]) -> Outcomes:
        observation, reward, terminated, truncated, info = _results(self.env.step(actions[None]), 5)
        info = self._with_mask(info)
        return self.count({None: Outcome(observation, info, _number(reward), bool(terminated), bool(truncated))})

    def _with_mask(self, info: Any) -> Any:
        return {"action_mask": self._action_masks(), **info} if self._action_masks else info

    def begin(self, outcomes: Outcomes) -> Outcomes:
        if self.over:
            self.returns, self.length, self.over = {}, 0, False
        self.present = outcomes
        return outcomes

    def count(self, outcomes: Outcomes) -> Outcomes:
        """Add a step to the score."""
        self.present = {name: outcome for name, outcome in outcomes.items() if not outcome.last}
        self.length, self.over = self.length + 1, not self.present
        for name, outcome in outcomes.items():
            atari = outcome.info if self.is_atari else {}  # elsewhere, these keys may mean anything
            self.over &= outcome.truncated or bool(atari.get("game_over", True))
            self.last_info = {} if self.is_team else outcome.info
            if not outcome.first:
                self.returns[name] = self.returns.get(name, 0.0) + atari.get("raw_reward", outcome.reward)
        return outcomes


class TeamGame(Game):
    """A PettingZoo parallel environment. The game is over once nobody is present."""

    is_team = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.names = list(getattr(env, "possible_agents", ()))
        if not self.names:
            raise ValueError("This environment has no possible_agents. List there every agent that can take part.")
        self.observation_space = self._shared("observation", env.observation_space)
        self.action_space = self._shared("action", env.action_space)

    def reset(self, seed: int | None = None, **options: Any) -> Outcomes:
        self.present, self.over = {}, True
        observations, infos = _results(self.env.reset(seed=seed, **options), 2)
        if not (outcomes := self._outcomes(observations, {}, {}, {}, infos)):
            raise ValueError("No agent is present after a reset. The environment must list one in its `agents`.")
        return self.begin(outcomes)

    def step(self, actions: Mapping[Any, Any]) -> Outcomes:
        return self.count(self._outcomes(*_results(self.env.step(dict(actions)), 5)))

    def _outcomes(self, seen: Mapping, rewards: Mapping, ends: Mapping, cuts: Mapping, infos: Mapping) -> Outcomes:
        if unknown := [name for name in self.env.agents if name not in self.names]:
            raise ValueError(f"The agent {unknown[0]!r} is not in possible_agents. List every agent there.")
        outcomes = {}
        for name in self.names:
            acted, terminated, info = name in self.present, bool(ends.get(name)), infos.get(name) or {}
            stays = name in self.env.agents and not terminated and not cuts.get(name)
            if (acted or stays) and (name not in seen or (acted and name not in rewards)):
                raise ValueError(
                    f"The environment gave {name!r} no {'reward' if name in seen else 'observation'}. "
                    "Return both for every agent, also in the step that ends its episode."
                )
            if acted:
                outcomes[name] = Outcome(
                    seen[name], info, _number(rewards[name]), terminated, not (stays or terminated)
                )
            elif stays:
                outcomes[name] = Outcome(seen[name], info, first=True)
        return outcomes

    def _shared(self, kind: str, space_of: Any) -> gym.Space:
        first = self.names[0]
        for name in self.names[1:]:
            if space_of(name) != space_of(first):
                raise ValueError(
                    f"The agents share one model, so they need the same {kind} space, but {first!r} has "
                    f"{space_of(first)} and {name!r} has {space_of(name)}. Pad them to one space in a wrapper."
                )
        return space_of(first)


class VectorGame(Game):
    """A user's `VectorEnv`, in any autoreset mode. As a game it is its first row, and every row takes that action."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        call = getattr(env.unwrapped, "call", None)
        if not self._action_masks and call and all(call("has_wrapper_attr", "action_masks")):
            self._action_masks = functools.partial(call, "action_masks")
        self.firsts: dict[int, Outcome] = {}  # by row, of the episodes that the latest call began
        self._resetting = np.zeros(env.num_envs, bool)  # the rows whose next step is spent on a reset

    def reset(self, seed: int | None = None, **options: Any) -> Outcomes:
        self.over, self._resetting[:] = True, False
        self.firsts = dict(enumerate(self._rows(*self.env.reset(seed=seed, **options))))
        return self.begin({None: self.firsts[0]})

    def step(self, actions: Mapping[Any, Any]) -> Outcomes:
        return self.count({None: self.step_rows([actions[None]] * self.env.num_envs)[0]})

    def step_rows(self, actions: list[Any]) -> list[Outcome]:
        """A row that ends has its next episode in `firsts`, or else as the outcome of its next step."""
        empty: Any = utils.create_empty_array(self.action_space, len(actions))
        observations, rewards, ends, cuts, infos = self.env.step(utils.concatenate(self.action_space, actions, empty))
        outcomes, self.firsts = self._rows(observations, infos), {}
        for row in np.flatnonzero(~self._resetting).tolist():
            observation, info = outcomes[row][:2]
            if (ends[row] or cuts[row]) and "final_obs" in info:
                self.firsts[row], observation, info = outcomes[row], info["final_obs"], info.get("final_info", {})
            outcomes[row] = Outcome(observation, info, _number(rewards[row]), bool(ends[row]), bool(cuts[row]))
        waiting = np.array([outcome.last and row not in self.firsts for row, outcome in enumerate(outcomes)])
        if self.mode is AutoresetMode.NEXT_STEP:
            self._resetting = waiting
        elif waiting.any() and self.mode is AutoresetMode.SAME_STEP:
            raise ValueError("With same-step autoreset, a vector environment must give info['final_obs'].")
        elif waiting.any():
            firsts = self._rows(*self.env.reset(options={"reset_mask": waiting}))
            self.firsts |= {row: first for row, first in enumerate(firsts) if waiting[row]}
        return outcomes

    def _rows(self, observations: Any, infos: Any) -> list[Outcome]:
        """Copied, since a vector environment may write its next results into the same arrays."""
        rows = enumerate(utils.iterate(self.env.observation_space, copy.deepcopy(observations)))
        masks = [{"action_mask": mask} for mask in self._action_masks()] if self._action_masks else None
        return [Outcome(x, (masks[row] if masks else {}) | self._info(infos, row), first=True) for row, x in rows]

    def _info(self, infos: Any, row: int) -> dict[str, Any]:
        """Gymnasium's DictInfoToList refuses an info that is not an array, such as one number for all rows."""
        if isinstance(infos, list):
            return infos[row]
        info = {}
        for key, value in infos.items():
            if not str(key).startswith("_") and (f"_{key}" not in infos or infos[f"_{key}"][row]):
                if isinstance(value, dict):
                    info[key] = self._info(value, row)
                elif getattr(value, "ndim", isinstance(value, list | tuple)) and len(value) == self.env.num_envs:
                    info[key] = copy.copy(value[row])
        return info


def as_game(made: Any) -> Game:
    """Check what a user's function made. PettingZoo is imported already if that is one of its environments."""
    if isinstance(made, gym.Env):
        return Game(made)
    if isinstance(made, VectorEnv):
        return VectorGame(made)
    if (pettingzoo := sys.modules.get("pettingzoo")) and isinstance(made, pettingzoo.ParallelEnv):
        return TeamGame(made)
    if pettingzoo and isinstance(made, pettingzoo.AECEnv):
        raise TypeError(
            "This is an AEC environment, whose agents take turns. Return its parallel_env(), or convert it with "
            "pettingzoo.utils.aec_to_parallel."
        )
    raise TypeError(
        f"The env function must return a gymnasium.Env, VectorEnv or pettingzoo.ParallelEnv, not {made!r}. {OLD_GYM}"
    )


def _results(result: Any, count: int) -> tuple[Any, ...]:
    """Those of a reset or a step. The last is the info."""
    if not isinstance(result, tuple | list) or len(result) != count:
        raise TypeError(f"The environment's {'reset' if count == 2 else 'step'} must return {count} values. {OLD_GYM}")
    return *result[:-1], result[-1] if isinstance(result[-1], Mapping) else {}


def _number(reward: Any) -> float:
    """An array or a tensor of one element is a number too."""
    values = np.ravel(reward.tolist() if hasattr(reward, "tolist") else reward)
    if values.size != 1 or values.dtype.kind not in "biuf":
        raise ValueError(f"The reward is {reward!r}, not a number")
    return float(values[0])

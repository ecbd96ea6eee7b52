"""A PettingZoo parallel environment, as agents that each have episodes of their own."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym

from workbench.envs.interface import OLD_GYM, checked_reset, checked_step
from workbench.envs.lanes import Lane, Lanes


class Outcome(NamedTuple):
    """What a step brought one agent. An agent that has just arrived has only its first observation."""

    observation: Any
    reward: Any = 0.0
    terminated: bool = False
    truncated: bool = False
    first: bool = False


class Team:
    """`names` are all the agents that can take part. `present` holds the observations of those that act next.

    `infos` holds every agent's latest info.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.unwrapped, self.names = env, env.unwrapped, list(getattr(env, "possible_agents", ()))
        if not self.names:
            raise ValueError("This environment has no possible_agents. List there every agent that can take part.")
        self.observation_space = self._shared("observation", env.observation_space)
        self.action_space = self._shared("action", env.action_space)
        self.present: dict[Any, Any] = {}
        self.infos: dict[Any, Any] = {}

    def reset(self, seed: int | None = None) -> dict[Any, Outcome]:
        self.present = {}
        observations, infos = checked_reset(self.env, seed)
        outcomes = self._outcomes(observations, {}, {}, {}, infos)
        if not outcomes:
            raise ValueError("No agent is present after a reset. The environment must list one in its `agents`.")
        return outcomes

    def step(self, actions: Mapping[Any, Any]) -> dict[Any, Outcome]:
        """The game is over once nobody is `present`."""
        return self._outcomes(*checked_step(self.env, dict(actions)))

    def close(self) -> None:
        self.env.close()

    def _outcomes(
        self, observations: Mapping, rewards: Mapping, ends: Mapping, cuts: Mapping, infos: Mapping
    ) -> dict[Any, Outcome]:
        if unknown := [name for name in self.env.agents if name not in self.names]:
            raise ValueError(f"The agent {unknown[0]!r} is not in possible_agents. List every agent there.")
        outcomes, present = {}, {}
        for name in self.names:
            acted, terminated = name in self.present, bool(ends.get(name))
            stays = name in self.env.agents and not terminated and not cuts.get(name)
            if (acted or stays) and (name not in observations or (acted and name not in rewards)):
                raise ValueError(
                    f"The environment gave {name!r} no {'reward' if name in observations else 'observation'}. "
                    "Return both for every agent, also in the step that ends its episode."
                )
            if acted:
                outcomes[name] = Outcome(observations[name], rewards[name], terminated, not (stays or terminated))
            elif stays:
                outcomes[name] = Outcome(observations[name], first=True)
            if stays:
                present[name] = observations[name]
        self.present, self.infos = present, {name: infos.get(name) or {} for name in self.names}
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


def env_or_team(made: Any) -> gym.Env | Team:
    """Check what a user's function made. PettingZoo is imported already if that is one of its environments."""
    if isinstance(made, gym.Env):
        return made
    if isinstance(made, gym.vector.VectorEnv):
        return Lane(Lanes(made))
    if (pettingzoo := sys.modules.get("pettingzoo")) is not None:
        if isinstance(made, pettingzoo.ParallelEnv):
            return Team(made)
        if isinstance(made, pettingzoo.AECEnv):
            raise TypeError(
                "This is an AEC environment, whose agents take turns. Return its parallel_env(), or convert it with "
                "pettingzoo.utils.aec_to_parallel."
            )
    if any(kind.__module__.partition(".")[0] == "gym" for kind in type(made).__mro__):
        raise TypeError(f"The env function returned a gym.Env, not a gymnasium.Env. {OLD_GYM}")
    raise TypeError(
        f"The env function must return a gymnasium.Env, a VectorEnv or a pettingzoo.ParallelEnv, not {made!r}."
    )

"""One stream of actions that drives both the real environment and the model's dream of it."""

import collections
import copy
from typing import Any, Self

import numpy as np
import torch

from workbench.checks import check_names, whole
from workbench.data.episode import Episode, stack, take
from workbench.data.masks import legal_actions
from workbench.experiment import Experiment
from workbench.models.base import State, clipped
from workbench.models.observations import Packed
from workbench.models.rng import Rng
from workbench.using import inference
from workbench.views.comparing import side_by_side
from workbench.views.controls import Controls
from workbench.views.view import View, agent_of

KEPT = 200  # steps that `view` can show


class Play:
    """`step(action)` moves the game and the dream, which sees the game only at a `reset` or a `sync`.

    `real` and `dreamed` are their observations now. With `sync_every`, the dream lasts at most that many steps.
    """

    ahead: int  # steps since the dream last saw the game
    _seen: State
    _dreamt: State

    def __init__(self, exp: Experiment, seed: int = 0, sync_every: int | None = None) -> None:
        self._agent, self._seed = agent_of(exp), whole("seed", seed, 0)
        self.sync_every = None if sync_every is None else whole("sync_every", sync_every, 1)
        self.controls, self._rng = Controls(exp), Rng(self._seed, self._agent.device)
        self._finished: list[Episode] = []
        self._steps: list[tuple[Any, Any, float]] = []  # an observation, and the action and reward that led to it
        self._shown: collections.deque[tuple[Any, Any, str]] = collections.deque(maxlen=KEPT)
        self.closed, self._env = False, exp.make_env()
        try:
            self.reset()
        except BaseException:
            self.close()
            raise

    @property
    def episodes(self) -> list[Episode]:
        """What really happened, one `Episode` each, the one under way last."""
        return self._finished + self._current()

    def reset(self) -> None:
        """Begin a new episode."""
        self._check_open()
        observation, self._info = self._env.reset(seed=None if self._steps else self._seed)
        self._finished += self._current()
        self._steps, self._terminated, self.over = [], False, False
        self._scores = np.zeros(2)
        self._shown.clear()
        self._observe(observation, None, torch.zeros(1, self._agent.actions.width, device=self._agent.device), 0.0)
        self.sync()

    def step(self, action: Any) -> None:
        """Take an action of the environment in both worlds. Once the episode is `over`, `reset` comes first."""
        self._check_open()
        if self.over:
            raise RuntimeError("This episode is over. Call reset() to begin another.")
        agent = self._agent
        vector = inference.inside(agent, inference.action_vectors(agent, stack(agent.actions.space, [action]), 1))
        action = agent.actions.to_env(vector[0].numpy(force=True))
        observation, reward, terminated, truncated, self._info = self._env.step(copy.deepcopy(action))
        self._terminated, self.over = bool(terminated), bool(terminated or truncated)
        self._observe(observation, action, vector, np.asarray(reward).item())
        with inference.looking(agent, self._rng) as model:
            self._dreamt, self.ahead = model.rssm.imagine(dict(self._dreamt), clipped(vector)), self.ahead + 1
            self._scores += self._steps[-1][2], model.reward(model.rssm.features(self._dreamt)).mean().item()
        if self.sync_every is not None and self.ahead >= self.sync_every:
            self._dreamt, self.ahead = self._seen, 0
        self._show()

    def agent_action(self, sees: str = "game") -> Any:
        """The action that the agent samples now, from the real "game" or from the "dream" alone."""
        check_names("thing to see", [sees], ("game", "dream"))
        state = self._seen if sees == "game" else self._dreamt
        legal = legal_actions(self._agent.actions, self.real, self._info)  # the action goes to the real game too
        with inference.looking(self._agent, self._rng) as model:
            policy = model.policy(model.rssm.features(state), None if legal is None else torch.from_numpy(legal)[None])
            return model.actions.to_env(policy.sample()[0].numpy(force=True))

    def sync(self) -> None:
        """Bring the dream back to what the model makes of the real game."""
        self._dreamt, self.ahead = self._seen, 0
        if self._shown:
            self._shown.pop()
        self._show()

    def view(self, steps: int = KEPT) -> View:
        """The last `steps` of this episode, real beside dreamed."""
        real, dreamed, captions = zip(*list(self._shown)[-whole("steps", steps, 1) :], strict=True)
        space, end = self._agent.observations.space, len(self._steps)
        rows = {"Real": stack(space, list(real)), "Dream": stack(space, list(dreamed))}
        fields = side_by_side(self._agent, np.arange(end - len(real), end), rows, "Error")
        return View(title="The game and the dream, under the same actions", captions=captions, **fields)

    def close(self) -> None:
        """Close the environment. The episodes stay."""
        if not self.closed:
            self.closed = True
            self._env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self.closed:
            raise RuntimeError("This game is closed. Make a new Play.")

    def _observe(self, observation: Any, action: Any, vector: torch.Tensor, reward: float) -> None:
        agent, self.real = self._agent, copy.deepcopy(observation)
        is_first = torch.tensor([not self._steps], device=agent.device)
        self._steps.append((self.real, action, reward))
        packed = Packed({name: x[None] for name, x in agent.observations.pack(observation, batch=()).items()})
        with inference.looking(agent, self._rng) as model:
            before = model.initial(1) if action is None else self._seen
            self._seen, _ = model.step(before, vector, model.encoder(packed), is_first)

    def _show(self) -> None:
        space, action = self._agent.observations.space, self._steps[-1][1]
        with inference.looking(self._agent, self._seed) as model:
            features = model.rssm.features(self._dreamt)
            decoded = inference.decode(model, features, stack(space, [self.real]), np.arange(1))
        self.dreamed = take(space, decoded, 0)
        facts = [
            f"Step {len(self._steps) - 1}" + (", the last" if self.over else ""),
            f"dreaming for {self.ahead}" if self.ahead else "in sync",
            "return {:.4g}, dreamed {:.1f}".format(*self._scores),
            *([] if action is None else [f"action {self.controls.label(self.controls.settings(action).tolist())}"]),
        ]
        self._shown.append((self.real, self.dreamed, " · ".join(facts)))

    def _current(self) -> list[Episode]:
        if len(self._steps) < 2:
            return []
        observations, actions, rewards = map(list, zip(*self._steps, strict=True))
        arrays = (
            stack(self._env.observation_space, observations),
            stack(self._env.action_space, actions[1:]),
        )
        return [Episode(*arrays, np.array(rewards[1:]), self._terminated)]

"""The agent's own game with what it thinks, and a game that runs beside the model's dream of it."""

import collections
import contextlib
import copy
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image

from workbench.checks import Count, Index, checked
from workbench.data.episode import Episode, stack, take
from workbench.data.masks import legal_actions
from workbench.envs.offscreen import render_offscreen
from workbench.envs.recordings import NO_SIMULATOR
from workbench.experiment import Experiment
from workbench.models.nn.distributions import Categorical
from workbench.using import inference, policies
from workbench.using.controls import Controls
from workbench.views.comparing import redrawn, side_by_side
from workbench.views.view import Bars, Chart, View, counted

RENDERED = 400  # pixels, to which the longer side of an environment's picture is reduced
SEEN_AGAIN = 32  # of a game's last steps, by a model that has trained since
MAX_SHOWN = 200  # steps that `Play.view` can show


@dataclass(kw_only=True, eq=False, repr=False)
class Watch(View):
    episode: Episode
    policy: dict[str, np.ndarray]  # by control: (n + 1, choices) probabilities, or (n + 1, 2) means and deviations
    values: np.ndarray  # (n + 1,)
    rewards: np.ndarray  # (n,): as predicted, beside `episode.rewards`


@checked
def watch(exp: Experiment, steps: Count = 300, seed: Index = 0, *, render: bool = False) -> Watch:
    """Play the episode of `exp.record(steps, seed)`, and keep what the agent thought at each step.

    With `render`, the environment's own picture is the first video.
    """
    exp.agent.require("predict_observation", "policy", "predict_value")
    agent, player, controls, states, masks = exp.agent, exp.policy(seed), Controls(exp), [], []

    def act(observation: Any, info: Any) -> Any:
        action, legal = player(observation, info), legal_actions(agent.actions, observation, info)
        masks.append(np.ones(agent.actions.width, bool) if legal is None else legal)
        states.append(player.state)
        pictures.extend([_picture(env)] if render else [])
        return action

    pictures: list[np.ndarray] = []
    with contextlib.closing(exp.rendering_env() if render else exp.make_env()) as env:
        episode = policies.record(act, env, steps, seed)
        act(take(agent.observations.space, episode.observations, -1), {})
    time = np.arange(len(states))
    with inference.looking(agent, seed) as model:
        features = torch.cat([model.features(state) for state in states])
        values, rewards = (
            inference.predict(model, "value", features).numpy(force=True),
            inference.rewards(model, features[1:]),
        )
        heads = model.choices(features, torch.from_numpy(np.array(masks))).parts
        drawn = redrawn(model, episode, features, {name: torch.cat([x[name] for x in states]) for name in states[0]})
        paid = {"real": np.append(np.nan, episode.rewards), "predicted": np.append(np.nan, rewards)}
        charts = [
            Chart("Value", time, {"value": values}, note="The discounted reward that the agent expects from here on."),
            Chart("Reward", time, paid, note="As the model reads it from each step's state."),
        ]
        if (extra_reward := getattr(model, "extra_reward", None)) is not None:
            bonus = extra_reward(features[:-1], inference.action_vectors(model, episode.actions, len(episode)))
            note = "What your extra_reward adds, in imagination, for each action taken."
            charts.append(Chart("Extra reward", time, {"extra": np.append(bonus.numpy(force=True), np.nan)}, note=note))

    pairs = [
        [h.log_probs.exp()] * 2 if isinstance(h, Categorical) else [h.distribution.mean, h.distribution.stddev]
        for h in heads
    ]
    centres, spreads = (controls.split(torch.cat(side, -1).numpy(force=True)) for side in zip(*pairs, strict=True))
    policy, bars, taken = {}, [], controls.settings(episode.actions)
    for control, centre, spread, chosen in zip(controls, centres, spreads, taken.T, strict=True):
        if control.choices:
            policy[control.name] = centre
            bars.append(Bars(f"Probability of each {control.name}", control.choices, centre))
        else:
            half = (control.high - control.low) / 2
            mean, deviation = control.low + (centre[:, 0] + 1) * half, spread[:, 0] * half
            policy[control.name] = np.stack([mean, deviation], -1)
            lines, note = {"taken": np.append(chosen, np.nan), "mean": mean}, "Thin lines: one deviation each way."
            charts.append(Chart(control.name, time, lines, note=note, faint=[mean - deviation, mean + deviation]))

    doing = [f"takes {controls.label(settings)}" for settings in taken] + ["the end"]
    outcome = f"return {episode.rewards.sum():.4g} in {counted(len(episode), 'step')}"
    fields = side_by_side(exp, time, {"Real": episode.observations, "Reconstructed": drawn}, predicted=True)
    fields["videos"] = ({"Environment": np.stack(pictures)} if render else {}) | fields["videos"]
    return Watch(
        title=f"The agent after {counted(exp.updates, 'update')}: {outcome}",
        captions=[f"Step {step}: value {values[step]:.3g}, {doing[step]}" for step in time],
        charts=charts,
        bars=bars,
        episode=episode,
        policy=policy,
        values=values,
        rewards=rewards,
        **fields,
    )


def _picture(seat: Any) -> np.ndarray:
    if (env := seat.game.env).render_mode != "rgb_array":
        raise ValueError("render=True needs an environment that your function makes with render_mode='rgb_array'.")
    picture = np.asarray(render_offscreen(env))
    shown = Image.fromarray((255 * picture).astype(np.uint8) if picture.dtype.kind == "f" else picture)
    shown.thumbnail((RENDERED, RENDERED))
    return np.asarray(shown)


class Play:
    """`step(action)` moves the game and the dream, which sees the game only at a `reset` or a `sync`.

    `real` and `dreamed` are their observations now. With `sync_every`, the dream lasts at most that many steps.
    """

    ahead: int  # steps since the dream last saw the game
    _dream: Any  # its state

    @checked
    def __init__(self, exp: Experiment, seed: Index = 0, sync_every: Count | None = None) -> None:
        exp.agent.require("predict_observation")
        if not exp.has_simulator:
            raise RuntimeError(NO_SIMULATOR)
        self.experiment, self.sync_every, self.controls, self.closed = exp, sync_every, Controls(exp), False
        self._seed, self._random = seed, np.random.default_rng(seed)
        self._observer = exp.policy(seed)  # its state is what the model makes of the real game
        self._finished: list[Episode] = []
        self._steps: list[tuple[Any, Any, float]] = []  # an observation, and the action and reward that led to it
        self._shown: collections.deque[tuple[Any, Any, str]] = collections.deque(maxlen=MAX_SHOWN)
        with contextlib.ExitStack() as on_error:
            self._env = on_error.enter_context(contextlib.closing(exp.make_env()))
            self.reset()
            on_error.pop_all()

    @property
    def episodes(self) -> list[Episode]:
        """What really happened, one `Episode` each, the one under way last."""
        if len(self._steps) < 2:
            return list(self._finished)
        observations, actions, rewards = map(list, zip(*self._steps, strict=True))
        arrays = stack(self._env.observation_space, observations), stack(self._env.action_space, actions[1:])
        return [*self._finished, Episode(*arrays, np.array(rewards[1:]), self._terminated)]

    def reset(self) -> None:
        """Begin a new episode."""
        self._check_open()
        observation, self._info = self._env.reset(seed=None if self._steps else self._seed)
        self._finished, self._steps, self._returns = self.episodes, [], np.zeros(2)
        self._terminated = self.over = False
        self._shown.clear()
        self._see(observation, None, 0.0)
        self._seen_at = self.experiment.steps, self.experiment.updates
        self.sync()

    def step(self, action: Any) -> None:
        """Take an action of the environment in both worlds. Once the episode is `over`, `reset` comes first."""
        self._check_open()
        if self.over:
            raise RuntimeError("This episode is over. Call reset() to begin another.")
        if len(self._steps) == 1:
            self.catch_up()
        agent = self.experiment.agent
        vector = inference.planned(agent, stack(agent.actions.space, [action]), 1)[1]
        action = agent.actions.to_env(vector[0].numpy(force=True))
        observation, reward, terminated, truncated, self._info = self._env.step(copy.deepcopy(action))
        self._terminated, self.over = bool(terminated), bool(terminated or truncated)
        self._see(observation, action, reward := np.asarray(reward).item())
        with self._looking() as model:
            self._dream, self.ahead = model.imagine(dict(self._dream), vector.clamp(-1, 1)), self.ahead + 1
            self._returns += reward, inference.rewards(model, model.features(self._dream)).item()
        if self.sync_every is not None and self.ahead >= self.sync_every:
            self._dream, self.ahead = self._observer.state, 0
        self._draw()

    @checked
    def agent_action(self, sees: Literal["game", "dream"] = "game") -> Any:
        """The action that the agent samples now, from the real "game" or from the "dream" alone."""
        self.experiment.agent.require("policy")
        with self._looking() as model:
            legal = legal_actions(model.actions, self.real, self._info)  # the action goes to the real game too
            features = model.features(self._observer.state if sees == "game" else self._dream)
            policy = model.choices(features, None if legal is None else torch.from_numpy(legal)[None])
            return model.actions.to_env(policy.sample()[0].numpy(force=True))

    def sync(self) -> None:
        """Bring the dream back to what the model, as it is now, makes of the real game."""
        if self._is_stale:
            self._seen_at = self.experiment.steps, self.experiment.updates
            for index, (observation, action, _) in enumerate(self._steps[-SEEN_AGAIN:]):
                self._observer.observe(observation, action if index else None)
        self._dream, self.ahead = self._observer.state, 0
        if self._shown:
            self._shown.pop()
        self._draw()

    def catch_up(self) -> None:
        """`sync` if the model has trained since it saw this game, as its state of then may mean nothing to it now."""
        if self._is_stale:
            self.sync()

    @property
    def _is_stale(self) -> bool:
        return self._seen_at != (self.experiment.steps, self.experiment.updates)

    @checked
    def view(self, steps: Count = MAX_SHOWN) -> View:
        """The last `steps` of this episode, real beside dreamed."""
        real, dreamed, captions = zip(*list(self._shown)[-steps:], strict=True)
        space, end = self._env.observation_space, len(self._steps)
        rows = {"Real": stack(space, list(real)), "Dream": stack(space, list(dreamed))}
        fields = side_by_side(self.experiment, np.arange(end - len(real), end), rows, "Error")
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

    def _looking(self) -> contextlib.AbstractContextManager[Any]:
        return inference.looking(self.experiment.agent, int(self._random.integers(2**31)))

    def _see(self, observation: Any, action: Any, reward: float) -> None:
        self.real = copy.deepcopy(observation)
        self._steps.append((self.real, action, reward))
        self._observer.observe(observation, action)

    def _draw(self) -> None:
        space, action = self._env.observation_space, self._steps[-1][1]
        with inference.looking(self.experiment.agent, self._seed) as model:
            decoded = inference.decode(model, model.features(self._dream), stack(space, [self.real]), np.arange(1))
        self.dreamed = take(space, decoded, 0)
        facts = [
            f"Step {len(self._steps) - 1}" + (" · game over" if self.over else ""),
            f"dreaming for {self.ahead}" if self.ahead else "in sync",
            "return {:.4g}, dreamed {:.1f}".format(*self._returns),
            *([] if action is None else [f"action {self.controls.label(self.controls.settings(action).tolist())}"]),
        ]
        self._shown.append((self.real, self.dreamed, " · ".join(facts)))

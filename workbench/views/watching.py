"""The agent plays, and shows what it thinks."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench.checks import whole
from workbench.data.episode import Episode, take
from workbench.data.masks import legal_actions
from workbench.experiment import Experiment
from workbench.models.distributions import Categorical
from workbench.using import inference, policies
from workbench.views.comparing import side_by_side
from workbench.views.contents import Bars, Chart
from workbench.views.controls import Controls
from workbench.views.view import View, agent_of


@dataclass(kw_only=True, eq=False, repr=False)
class Watch(View):
    episode: Episode
    policy: dict[str, np.ndarray]  # by control: (n + 1, choices) probabilities, or (n + 1, 2) means and deviations
    values: np.ndarray  # (n + 1,)
    rewards: np.ndarray  # (n,): as predicted, beside `episode.rewards`


def watch(exp: Experiment, steps: int = 300, seed: int = 0) -> Watch:
    """Play the episode of `exp.record(steps, seed)`, and keep what the agent thought at each step."""
    agent, player, states, masks = agent_of(exp), exp.policy(seed), [], []

    def act(observation: Any, info: Any) -> Any:
        action, legal = player(observation, info), legal_actions(agent.actions, observation, info)
        masks.append(np.ones(agent.actions.width, bool) if legal is None else legal)
        states.append(player.state)
        return action

    with contextlib.closing(exp.make_env()) as env:
        episode = policies.record(act, env, whole("steps", steps, 1), seed)
    act(take(agent.observations.space, episode.observations, -1), {})
    time, controls = np.arange(len(states)), Controls(exp)
    with inference.looking(agent, seed) as model:
        features = torch.cat([model.rssm.features(state) for state in states])
        values, rewards = (head(features).mean().numpy(force=True) for head in (model.critic, model.reward))
        heads = model.policy(features, torch.from_numpy(np.array(masks))).parts
        drawn = inference.decode(model, features, episode.observations, time)
        vectors = inference.action_vectors(model, episode.actions, len(episode))
        bonus = None if model.extra_reward is None else model.extra_reward(features[:-1], vectors).numpy(force=True)
    rewards[0] = np.nan  # none leads to the first step
    real = np.append(np.nan, episode.rewards)
    charts = [
        Chart("Value", time, {"value": values}, note="The discounted reward that the agent expects from here on."),
        Chart(
            "Reward", time, {"real": real, "predicted": rewards}, note="As the model reads it from each step's state."
        ),
    ]
    if bonus is not None:
        note = "What your extra_reward adds, in imagination, for each action taken."
        charts.append(Chart("Extra reward", time, {"extra": np.append(bonus, np.nan)}, note=note))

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
    return Watch(
        title=f"The agent after {exp.updates:,} updates: return {episode.rewards.sum():.4g} in {len(episode)} steps",
        captions=[f"Step {step}: value {values[step]:.3g}, {doing[step]}" for step in time],
        charts=charts,
        bars=bars,
        episode=episode,
        policy=policy,
        values=values,
        rewards=rewards[1:],
        **side_by_side(agent, time, {"Real": episode.observations, "Reconstructed": drawn}, None),
    )

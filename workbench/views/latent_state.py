"""The categorical latents through an episode: what the model expected, what it then believed, and what each draws."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.checks import whole
from workbench.data.episode import Episode, take
from workbench.experiment import Experiment
from workbench.models.agent import Agent
from workbench.models.base import each
from workbench.models.distributions import kl
from workbench.models.grid.networks import GridDynamics
from workbench.using import inference
from workbench.views.comparing import side_by_side
from workbench.views.contents import Bars, Chart
from workbench.views.grid_cells import leading_to, peaks
from workbench.views.view import View, agent_of

UNUSED_NATS = 0.05
_WithLatents = Callable[[Agent, list[int], Tensor], Tensor]  # the features of these steps, given other latents


@dataclass(kw_only=True, eq=False, repr=False)
class Edit(View):
    observations: Any  # one for each class


@dataclass(kw_only=True, eq=False, repr=False)
class Latents(View):
    posterior: np.ndarray  # (n + 1, latents, classes) probabilities, once the step's observation is seen
    prior: np.ndarray  # the same, before it is seen
    classes: np.ndarray  # (n + 1, latents), as sampled from the posterior
    surprise: np.ndarray  # (n + 1,): KL(posterior ‖ prior), in nats
    information: np.ndarray  # (latents,): the mean KL from a latent's posterior to its average over the episode
    unused: list[int]
    _source: tuple[Agent, Episode, _WithLatents]

    def surprises(self, count: int = 5) -> list[int]:
        """The steps that the model expected least, the most surprising first."""
        return peaks(self.surprise, count)

    def edit(self, step: int, latent: int) -> Edit:
        """Decode the state of `step` with one `latent` set to each of its classes in turn."""
        (agent, episode, with_latents), (_, count, classes) = self._source, self.posterior.shape
        step, latent = self.index(step), whole("latent", latent, 0, count - 1)
        choices = torch.tensor(self.classes[[step] * classes], device=agent.device)
        choices[:, latent] = torch.arange(classes)
        with inference.looking(agent, 0) as model:
            features = with_latents(model, [step] * classes, F.one_hot(choices, classes).flatten(1).float())
            edited = inference.decode(model, features, episode.observations, np.full(classes, step))
        sampled = self.classes[step, latent]
        rows = {
            "Unedited": take(agent.observations.space, edited, np.full(classes, sampled)),
            "Edited": edited,
        }
        fields = side_by_side(agent, np.arange(classes), rows, "Change, brightened")
        for video in (video for label, video in fields["videos"].items() if label.endswith("Change, brightened")):
            video *= 255 // max(video.max(), 1)  # one latent of many changes little
        fields["traces"] = [trace._replace(x_label="class") for trace in fields["traces"]]
        return Edit(
            title=f"Latent {latent} at step {step}",
            captions=[f"Latent {latent} in class {choice}; the model had {sampled}" for choice in range(classes)],
            observations=edited,
            **fields,
        )


def latents(exp: Experiment, episode: Episode, seed: int = 0) -> Latents:
    """The posterior and the prior at each step of `episode`. For the grid model, they are those of chance."""
    agent, time = agent_of(exp, episode), np.arange(len(episode) + 1)
    with inference.looking(agent, seed) as model:
        seen = inference.observe(model, episode, len(episode))
        posterior, prior, sampled, with_latents = _categoricals(model, episode, seen)
        likeliest = F.one_hot(prior.argmax(-1), prior.shape[-1]).flatten(-2).to(prior)
        both = with_latents(model, time.tolist(), likeliest), seen.features
        expected, believed = (inference.decode(model, features, episode.observations, time) for features in both)
    surprise = kl(posterior, prior).numpy(force=True)
    information = kl(posterior.unsqueeze(-2), posterior.mean(0).unsqueeze(-2)).mean(0).numpy(force=True)
    unused = np.flatnonzero(information < UNUSED_NATS).tolist()

    fields = side_by_side(
        agent, time, {"Real": episode.observations, "Expected": expected, "Reconstructed": believed}, None
    )
    grids = {"Prior": prior.numpy(force=True), "Posterior": posterior.numpy(force=True)}
    fields["videos"] |= {name: matplotlib.colormaps["magma"](x, bytes=True)[..., :3] for name, x in grids.items()}
    names = [f"{latent}{' unused' * (latent in unused)}" for latent in range(len(information))]
    usage = np.broadcast_to(information, (len(time), len(names)))
    return Latents(
        title=f"{len(names)} latents of {prior.shape[-1]} classes; {len(unused)} unused in this episode",
        captions=[f"Step {step}: surprise {surprise[step]:.3g} nats" for step in time],
        charts=[Chart("Surprise", time, {"KL": surprise}, note="The KL from the posterior to the prior, in nats.")],
        bars=[Bars("What each latent carries, in nats", names, usage, float(np.log(prior.shape[-1])) or 1.0)],
        posterior=grids["Posterior"],
        prior=grids["Prior"],
        classes=sampled.reshape(prior.shape).argmax(-1).numpy(force=True),
        surprise=surprise,
        information=information,
        unused=unused,
        _source=(agent, episode, with_latents),
        **fields,
    )


def _categoricals(
    model: Agent, episode: Episode, seen: inference.Observed
) -> tuple[Tensor, Tensor, Tensor, _WithLatents]:
    """The posterior, the prior, and values whose largest marks the class that each latent had."""
    if isinstance(model.rssm, GridDynamics):  # chance acts during a step, so that is taken again
        before, actions = leading_to(model, episode, seen)
        codes = seen.tokens.unflatten(1, (before["cells"].shape[1], -1))
        _, prior, fits = model.rssm.score_classes(before["cells"], actions, codes)
        posterior = fits.softmax(-1).clamp(min=1e-12)

        def with_chance(model: Agent, steps: list[int], chance: Tensor) -> Tensor:
            return model.rssm.features(model.rssm.imagine(each(before, lambda x: x[steps]), actions[steps], chance))

        return posterior, prior, posterior, with_chance
    if not hasattr(model.rssm, "latents") or "stoch" not in seen.states:
        raise ValueError(
            f"This view shows categorical latents, which your dynamics {type(model.rssm).__name__} does not offer. "
            "It needs a method latents(state, tokens) and a state with 'stoch'; see docs/models.md."
        )

    def with_stoch(model: Agent, steps: list[int], stoch: Tensor) -> Tensor:
        return model.rssm.features(seen.at(steps) | {"stoch": stoch})

    posterior, prior = model.rssm.latents(seen.states, seen.tokens)
    return posterior, prior, seen.states["stoch"], with_stoch

"""One update: a batch in, tensors out, no I/O."""

from typing import NamedTuple

import torch
from torch import Tensor

from workbench.models.agent import Agent
from workbench.models.distributions import Sampler
from workbench.training.losses import Losses, compute_losses
from workbench.training.optimizer import Optimizer, norms_of
from workbench.training.replay import Batch
from workbench.training.settings import Settings


class Update(NamedTuple):
    losses: Losses
    gradients: tuple[Tensor, ...]  # in the order of `Learner.weights`
    norms: Tensor  # one per gradient

    def metrics(self) -> dict[str, Tensor]:
        terms = {f"loss/{name}": term.detach().mean() for name, term in self.losses.terms.items()}
        return {"loss": self.losses.total.detach(), **terms, **self.losses.readings, "grad_norm": self.norms.norm()}


class Learner:
    """`propose` changes no weight and `apply` does, so that a bad update can be refused in between."""

    def __init__(self, agent: Agent, settings: Settings, sampler: Sampler) -> None:
        self.agent, self.settings, self.sampler = agent, settings, sampler
        self.weights = {name: weight for name, weight in agent.named_parameters() if weight.requires_grad}
        self.optimizer = Optimizer(list(self.weights.values()), settings.lr, settings.warmup, settings.lr_decay)

    @torch.enable_grad()
    def propose(self, batch: Batch) -> Update:
        try:
            for part in self.agent.own_parts:
                part.train()
            losses = compute_losses(self.agent, batch, self.settings, self.sampler)
        finally:
            for part in self.agent.own_parts:
                part.eval()
        weights = self.weights.values()  # of which the user may have frozen some
        found = iter(torch.autograd.grad(losses.total, [w for w in weights if w.requires_grad], materialize_grads=True))
        gradients = tuple(next(found) if weight.requires_grad else torch.zeros_like(weight) for weight in weights)
        return Update(losses, gradients, norms_of(gradients))

    @torch.no_grad()
    def apply(self, update: Update) -> None:
        shares = [
            weight.requires_grad * (self.settings.actor_lr_share if name.startswith("actor.") else 1.0)
            for name, weight in self.weights.items()
        ]
        self.optimizer.step(update.gradients, update.norms, shares)
        self.agent.return_range.copy_(update.losses.return_range)
        for slow, fast in zip(self.agent.slow_critic.parameters(), self.agent.critic.parameters(), strict=True):
            slow.lerp_(fast, self.settings.slow_rate)

"""The recurrent state-space model: the first three lines of the paper's equation 1.

    sequence model       h[t] = f(h[t-1], z[t-1], a[t-1])    `Core`
    posterior            z[t] ~ q(z | h[t], x[t])            `Posterior`, on the encoder's tokens of x[t]
    prior                ẑ[t] ~ p(z | h[t])                  `RSSM.prior`

A state is a dict: "deter" is h, and "stoch" is z as flattened one-hot samples. It is passed in and out, never kept.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.nn.distributions import LatentProbs, kl, sample_latent
from workbench.models.nn.layers import BlockLinear, Layer, Linear, NormAct, mlp, tanh
from workbench.models.sequences import Deferred, State

if TYPE_CHECKING:
    from workbench.models.dreamer.settings import DreamerSettings


class Core(nn.Module):
    """The block-diagonal GRU: the previous state and an action to the next `deter`."""

    def __init__(self, actions: int, sizes: DreamerSettings) -> None:
        super().__init__()
        self.from_deter = Layer(sizes.deter, sizes.hidden)
        self.from_stoch = Layer(sizes.stoch * sizes.classes, sizes.hidden)
        self.from_action = Layer(actions, sizes.hidden)
        self.hidden = BlockLinear(sizes.deter, sizes.deter, shared=3 * sizes.hidden)
        self.hidden_norm = NormAct(sizes.deter)
        self.gates = BlockLinear(sizes.deter, 3 * sizes.deter)

    def embed(self, deter: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        """What every block reads, beside its own part of `deter`."""
        return torch.cat([self.from_deter(deter), self.from_stoch(stoch), self.from_action(action)], -1)

    def forward(self, deter: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        hidden = self.hidden_norm(self.hidden(deter, self.embed(deter, stoch, action)).flatten(-2))
        gates = self.gates(hidden).float().unflatten(-1, (3, -1))  # (..., block, gate, deter in block)
        reset, candidate, update = gates.movedim(-2, 0).flatten(-2)
        return deter.lerp(tanh(reset.sigmoid() * candidate), torch.sigmoid(update - 1))


class Posterior(nn.Module):
    def __init__(self, tokens: int, sizes: DreamerSettings) -> None:
        super().__init__()
        self.layer = Layer(sizes.deter + tokens, sizes.hidden)
        self.logits = Linear(sizes.hidden, sizes.stoch * sizes.classes)
        self.probs = LatentProbs(sizes.classes, sizes.unimix)

    def forward(self, deter: Tensor, tokens: Tensor) -> Tensor:
        return self.probs(self.logits(self.layer(torch.cat([deter, tokens], -1))))  # (..., stoch, classes)


class RSSM(nn.Module):
    """A `dynamics=` of your own needs only `initial`, `observe`, `imagine` and `features`."""

    def __init__(self, tokens: int, actions: int, sizes: DreamerSettings) -> None:
        super().__init__()
        self.sizes = sizes
        self.core = self.make_core(actions)
        self.posterior = Posterior(tokens, sizes)
        logits = *mlp(sizes.deter, sizes.hidden, 2), Linear(sizes.hidden, sizes.stoch * sizes.classes)
        self.prior: nn.Module = nn.Sequential(*logits, LatentProbs(sizes.classes, sizes.unimix))

    def make_core(self, actions: int) -> Core:
        return Core(actions, self.sizes)

    def initial(self, rows: int = 1) -> State:
        zeros = next(self.parameters()).new_zeros
        return {"deter": zeros(rows, self.sizes.deter), "stoch": zeros(rows, self.sizes.stoch * self.sizes.classes)}

    def observe(self, state: State, action: Tensor, tokens: Tensor) -> tuple[State, Mapping[str, Tensor]]:
        """One step that sees an observation: the sample comes from the posterior."""
        deter = self.core(state["deter"], state["stoch"], action)
        posterior = self.posterior(deter, tokens)
        stoch = sample_latent(posterior)
        return {"deter": deter, "stoch": stoch}, Deferred(self.losses, deter, posterior, stoch)

    def imagine(self, state: State, action: Tensor) -> State:
        """One step with no observation: the sample comes from the prior."""
        deter = self.core(state["deter"], state["stoch"], action)
        return {"deter": deter, "stoch": sample_latent(self.prior(deter))}

    def features(self, state: State) -> Tensor:
        return torch.cat([state["deter"], state["stoch"]], -1)

    def losses(self, deter: Tensor, posterior: Tensor, stoch: Tensor) -> dict[str, Tensor]:
        """Equation 3: one KL, which trains the prior as "dyn" and the posterior as "rep"."""
        prior = self.prior_given(deter, stoch)
        dyn = kl(posterior.detach(), prior).clamp(min=self.sizes.free_nats)
        rep = kl(posterior, prior.detach()).clamp(min=self.sizes.free_nats)
        return {"dyn": dyn, "rep": rep}

    def prior_given(self, deter: Tensor, stoch: Tensor) -> Tensor:
        """The prior's probabilities for a step whose sample was `stoch`. Each latent is independent of the others."""
        return self.prior(deter)

    def latents(self, state: State, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """For the latents view: the posterior and the prior of a state that has observed `tokens`."""
        return self.posterior(state["deter"], tokens), self.prior(state["deter"])

    def to_replay(self, state: State) -> State:
        """Replay keeps each latent's class, which is far smaller than its one-hot vector."""
        return state | {"stoch": state["stoch"].unflatten(-1, (-1, self.sizes.classes)).argmax(-1).short()}

    def from_replay(self, stored: State) -> State:
        return stored | {"stoch": F.one_hot(stored["stoch"].long(), self.sizes.classes).flatten(-2).float()}

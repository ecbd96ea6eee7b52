"""The recurrent state-space model: the first three lines of the paper's equation 1.

    sequence model       h[t] = f(h[t-1], z[t-1], a[t-1])    `Core`
    posterior            z[t] ~ q(z | h[t], x[t])            `Posterior`, on the encoder's tokens of x[t]
    prior                ẑ[t] ~ p(z | h[t])                  `RSSM.prior`

A state is a dict: "deter" is h, and "stoch" is z as flattened one-hot samples. It is passed in and out, never kept.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.base import Deferred, State
from workbench.models.distributions import LatentProbs, kl, sample_latent
from workbench.models.layers import BlockLinear, Layer, Linear, NormAct, keep_magnitude, mlp, tanh
from workbench.settings import Settings


class Core(nn.Module):
    """The block-diagonal GRU: the previous state and an action to the next `deter`."""

    def __init__(self, actions: int, sizes: Settings) -> None:
        super().__init__()
        self.from_deter = Layer(sizes.deter, sizes.hidden)
        self.from_stoch = Layer(sizes.stoch * sizes.classes, sizes.hidden)
        self.from_action = Layer(actions, sizes.hidden)
        self.hidden = BlockLinear(sizes.deter, sizes.deter, shared=3 * sizes.hidden)
        self.hidden_norm = NormAct(sizes.deter)
        self.gates = BlockLinear(sizes.deter, 3 * sizes.deter)
        if sizes.gain:
            keep_magnitude(self.from_action, 1.0)

    def forward(self, deter: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        shared = torch.cat([self.from_deter(deter), self.from_stoch(stoch), self.from_action(action)], -1)
        hidden = self.hidden_norm(self.hidden(deter, shared).flatten(-2))
        gates = self.gates(hidden).float().unflatten(-1, (3, -1))  # (..., block, gate, deter in block)
        reset, candidate, update = gates.movedim(-2, 0).flatten(-2)
        return deter.lerp(tanh(reset.sigmoid() * candidate), torch.sigmoid(update - 1))


class Posterior(nn.Module):
    def __init__(self, tokens: int, sizes: Settings) -> None:
        super().__init__()
        self.layer = Layer(sizes.deter + tokens, sizes.hidden)
        self.logits = Linear(sizes.hidden, sizes.stoch * sizes.classes)
        self.probs = LatentProbs(sizes.classes)

    def forward(self, deter: Tensor, tokens: Tensor) -> Tensor:
        return self.probs(self.logits(self.layer(torch.cat([deter, tokens], -1))))  # (..., stoch, classes)


class RSSM(nn.Module):
    """DreamerV3's dynamics. Its first four methods are all that a `dynamics=` of your own needs."""

    def __init__(self, tokens: int, actions: int, sizes: Settings) -> None:
        super().__init__()
        self.sizes = sizes
        self.core = Core(actions, sizes)
        self.posterior = Posterior(tokens, sizes)
        self.prior = nn.Sequential(
            *mlp(sizes.deter, sizes.hidden, 2),
            Linear(sizes.hidden, sizes.stoch * sizes.classes),
            LatentProbs(sizes.classes),
        )

    def initial(self, rows: int = 1) -> State:
        zeros = next(self.parameters()).new_zeros
        return {"deter": zeros(rows, self.sizes.deter), "stoch": zeros(rows, self.sizes.stoch * self.sizes.classes)}

    def observe(self, state: State, action: Tensor, tokens: Tensor) -> tuple[State, Mapping[str, Tensor]]:
        """One step that sees an observation: the sample comes from the posterior."""
        deter = self.core(state["deter"], state["stoch"], action)
        posterior = self.posterior(deter, tokens)
        return {"deter": deter, "stoch": sample_latent(posterior)}, Deferred(self.losses, deter, posterior)

    def imagine(self, state: State, action: Tensor) -> State:
        """One step with no observation: the sample comes from the prior."""
        deter = self.core(state["deter"], state["stoch"], action)
        return {"deter": deter, "stoch": sample_latent(self.prior(deter))}

    def features(self, state: State) -> Tensor:
        return torch.cat([state["deter"], state["stoch"]], -1)

    def losses(self, deter: Tensor, posterior: Tensor) -> dict[str, Tensor]:
        """Equation 3: one KL, which trains the prior as "dyn" and the posterior as "rep"."""
        prior = self.prior(deter)
        return {
            "dyn": kl(posterior.detach(), prior).clamp(min=self.sizes.free_nats),
            "rep": kl(posterior, prior.detach()).clamp(min=self.sizes.free_nats),
        }

    def latents(self, state: State, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """For the latents view: the posterior and the prior of a state that has observed `tokens`."""
        return self.posterior(state["deter"], tokens), self.prior(state["deter"])

    def to_replay(self, state: State) -> State:
        """Replay keeps each latent's class, which is far smaller than its one-hot vector."""
        return state | {"stoch": state["stoch"].unflatten(-1, (-1, self.sizes.classes)).argmax(-1).short()}

    def from_replay(self, stored: State) -> State:
        return stored | {"stoch": F.one_hot(stored["stoch"].long(), self.sizes.classes).flatten(-2).float()}

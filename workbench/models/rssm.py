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

from workbench.models import rng
from workbench.models.base import Deferred, State
from workbench.models.distributions import LatentProbs, kl, sample_latent
from workbench.models.layers import BlockLinear, Layer, Linear, NormAct, Output, keep_magnitude, mlp, tanh
from workbench.settings import BLOCKS, Settings

LINK_RATE = 8.0  # multiplies the links, which must grow to several nats within a few hundred updates
SHARPENING = 0.5  # the weight of the posterior's entropy in `rep`, with a linked prior
PRIOR_DRAWS = 32  # over which a linked prior is averaged, to show each latent by itself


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
        # With `memory`, the action multiplies the inputs, and some units start out keeping their value for many steps.
        self.action_gates = Output(actions, 3 * sizes.hidden, scale=actions**0.5) if sizes.memory else None
        if self.action_gates is not None:
            nn.init.ones_(self.action_gates.bias)
            self.gates.bias.data.view(BLOCKS, 3, -1)[:, 2] = torch.linspace(1, -3, sizes.deter // BLOCKS)

    def forward(self, deter: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        shared = torch.cat([self.from_deter(deter), self.from_stoch(stoch), self.from_action(action)], -1)
        if self.action_gates is not None:
            shared = shared * self.action_gates(action)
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


class LinkedPrior(nn.Module):
    """Not in the paper, whose prior draws each latent by itself.

    An event that changes several latents at once, such as a win, then never happens whole in a dream. Here they are
    drawn in turn, and the class of each adds to the logits of those after it.
    """

    later: Tensor

    def __init__(self, logits: nn.Module, sizes: Settings) -> None:
        super().__init__()
        self.logits, self.classes, width = logits, sizes.classes, sizes.stoch * sizes.classes
        self.links = nn.Parameter(torch.zeros(width, width))
        latent = torch.arange(width) // sizes.classes
        self.register_buffer("later", LINK_RATE * (latent[:, None] < latent), persistent=False)

    def forward(self, deter: Tensor, stoch: Tensor | None = None) -> Tensor:
        """The (..., stoch, classes) probabilities of each latent, given those before it in `stoch`.

        Without `stoch` it draws them, by the Gumbel-max trick, and gives the one-hot classes.
        """
        logits, links = self.logits(deter).float(), self.links * self.later
        if stoch is not None:
            return self._probs(logits + stoch @ links)
        with torch.no_grad():
            noisy = logits - (0 if rng.takes_mode() else rng.uniform(logits.shape, logits.device).log().neg().log())
            latents = noisy.unflatten(-1, (-1, self.classes))  # a view, which the loop changes
            for latent, its_links in zip(latents.unbind(-2)[:-1], links.split(self.classes), strict=False):
                noisy += F.embedding(latent.argmax(-1), its_links)
            drawn = torch.zeros_like(latents).scatter_(-1, latents.argmax(-1, keepdim=True), 1.0)
        if not logits.requires_grad:
            return drawn
        probs = self._probs(logits + drawn.flatten(-2) @ links)
        return drawn + (probs - probs.detach())

    def _probs(self, logits: Tensor) -> Tensor:
        return logits.unflatten(-1, (-1, self.classes)).mT.softmax(-2).mT + 1e-8


class RSSM(nn.Module):
    """DreamerV3's dynamics. Its first four methods are all that a `dynamics=` of your own needs."""

    def __init__(self, tokens: int, actions: int, sizes: Settings) -> None:
        super().__init__()
        self.sizes = sizes
        self.core = Core(actions, sizes)
        self.posterior = Posterior(tokens, sizes)
        logits = *mlp(sizes.deter, sizes.hidden, 2), Linear(sizes.hidden, sizes.stoch * sizes.classes)
        if sizes.linked_prior:
            self.prior: nn.Module = LinkedPrior(nn.Sequential(*logits), sizes)
        else:
            self.prior = nn.Sequential(*logits, LatentProbs(sizes.classes))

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
        prior = self.prior(deter)
        return {"deter": deter, "stoch": prior.flatten(-2) if self.sizes.linked_prior else sample_latent(prior)}

    def features(self, state: State) -> Tensor:
        return torch.cat([state["deter"], state["stoch"]], -1)

    def losses(self, deter: Tensor, posterior: Tensor, stoch: Tensor) -> dict[str, Tensor]:
        """Equation 3: one KL, which trains the prior as "dyn" and the posterior as "rep"."""
        prior = self.prior(deter, stoch.detach()) if self.sizes.linked_prior else self.prior(deter)
        dyn = kl(posterior.detach(), prior).clamp(min=self.sizes.free_nats)
        rep = kl(posterior, prior.detach()).clamp(min=self.sizes.free_nats)
        if self.sizes.linked_prior:  # among latents that are mostly noise, the links could not pick out a rare event
            rep = rep - SHARPENING * (posterior * posterior.log()).sum((-2, -1))
        return {"dyn": dyn, "rep": rep}

    def latents(self, state: State, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """For the latents view: the posterior and the prior of a state that has observed `tokens`."""
        deter = state["deter"]
        if not self.sizes.linked_prior:
            return self.posterior(deter, tokens), self.prior(deter)
        priors = [self.prior(deter, self.prior(deter).flatten(-2)) for _ in range(PRIOR_DRAWS)]
        return self.posterior(deter, tokens), torch.stack(priors).mean(0)

    def to_replay(self, state: State) -> State:
        """Replay keeps each latent's class, which is far smaller than its one-hot vector."""
        return state | {"stoch": state["stoch"].unflatten(-1, (-1, self.sizes.classes)).argmax(-1).short()}

    def from_replay(self, stored: State) -> State:
        return stored | {"stoch": F.one_hot(stored["stoch"].long(), self.sizes.classes).flatten(-2).float()}

"""With `linked_prior`, the prior draws each latent given those before it.

The paper's draws each by itself, so an event that changes several at once, like a win, is never dreamt whole.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models import rng
from workbench.models.rssm import RSSM
from workbench.models.sequences import State

LINK_RATE = 8.0  # multiplies the links, which must grow to several nats within a few hundred updates
SHARPENING = 0.5  # the weight of the posterior's entropy in `rep`
PRIOR_DRAWS = 32  # over which the prior is averaged, to show each latent by itself


class LinkedPrior(nn.Module):
    """The class of each latent adds to the logits of those after it."""

    later: Tensor

    def __init__(self, logits: nn.Module, stoch: int, classes: int) -> None:
        super().__init__()
        self.logits, self.classes, width = logits, classes, stoch * classes
        self.links = nn.Parameter(torch.zeros(width, width))
        latent = torch.arange(width) // classes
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


class LinkedRSSM(RSSM):
    def link(self) -> None:
        """Keep the prior's layers, and put the links in place of its softmax."""
        layers = nn.Sequential(*list(self.prior.children())[:-1])
        self.prior = LinkedPrior(layers, self.sizes.stoch, self.sizes.classes)

    def imagine(self, state: State, action: Tensor) -> State:
        deter = self.core(state["deter"], state["stoch"], action)
        return {"deter": deter, "stoch": self.prior(deter).flatten(-2)}

    def prior_given(self, deter: Tensor, stoch: Tensor) -> Tensor:
        return self.prior(deter, stoch.detach())

    def losses(self, deter: Tensor, posterior: Tensor, stoch: Tensor) -> dict[str, Tensor]:
        """`rep` also charges for entropy: among latents that are mostly noise, links cannot pick out a rare event."""
        losses = super().losses(deter, posterior, stoch)
        return losses | {"rep": losses["rep"] - SHARPENING * (posterior * posterior.log()).sum((-2, -1))}

    def latents(self, state: State, tokens: Tensor) -> tuple[Tensor, Tensor]:
        deter = state["deter"]
        priors = [self.prior(deter, self.prior(deter).flatten(-2)) for _ in range(PRIOR_DRAWS)]
        return self.posterior(deter, tokens), torch.stack(priors).mean(0)

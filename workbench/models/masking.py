"""Action masks, which the paper does not have. A dream has no environment to ask, so a head predicts them."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.base import Model
from workbench.models.nn.distributions import Joint
from workbench.models.nn.layers import Layer, Output
from workbench.models.rng import as_global
from workbench.models.sequences import Batch, Terms

LEGAL_FROM = -2.0  # a logit, about 12%: an action that is legal only now and then must still be learnt about


class LegalHead(nn.Module):
    """The logit of each choice being legal, from the last `width` features. At first, all count as legal."""

    def __init__(self, width: int, units: int, actions: int) -> None:
        super().__init__()
        self.width, self.layer, self.out = width, Layer(width, units), Output(units, actions, scale=0)

    def forward(self, features: Tensor) -> Tensor:
        return self.out(self.layer(features[..., -self.width :])).float()


class PredictsMasks(Model):
    """No space declares a mask that comes in `info`, so the head `legal` is made when the first one is seen."""

    settings: Any
    head_width: int
    legal: LegalHead

    def has(self, method: str) -> bool:
        return hasattr(self, "legal") if method == "predict_legal" else super().has(method)

    def expect_masks(self) -> None:
        if not self.has("predict_legal"):
            with as_global(torch.Generator().manual_seed(0)):
                self.legal = LegalHead(self.head_width, self.settings.units, self.actions.width).to(self.device)

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **keywords: Any) -> Any:
        if "legal.out.weight" in state_dict:
            self.expect_masks()
        return super().load_state_dict(state_dict, *arguments, **keywords)

    def predict_legal(self, features: Tensor) -> Tensor:
        """Never none: where all are unlikely, the likeliest."""
        return (logits := self.legal(features)) >= logits.amax(-1, keepdim=True).clamp(max=0)

    def masked(self, policy: Joint, features: Tensor, mask: Tensor | None, taken: Tensor | None) -> Joint:
        """`policy` over the actions that `mask` allows, or else those that the model expects it to.

        Actions that were `taken` from these features count as legal, so that their log-probabilities stay of use.
        """
        if mask is None and self.has("predict_legal"):
            with torch.no_grad():
                mask = self.legal(features) > LEGAL_FROM
        return policy if mask is None else policy.masked(mask.to(self.device), taken)

    def mask_losses(self, features: Tensor, batch: Batch) -> Terms:
        """A step without a mask has only zeros."""
        if batch.mask is None or not self.has("predict_legal"):
            return {}
        errors = F.binary_cross_entropy_with_logits(self.legal(features), batch.mask.float(), reduction="none")
        return {"mask": errors.sum(-1) * batch.mask.any(-1)}

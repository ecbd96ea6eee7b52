"""With `memory`: two losses that teach a state to remember, and to use what it remembers. The paper has neither."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.base import Batch, Terms, clipped
from workbench.models.distributions import symlog
from workbench.models.layers import Output

FADE = 0.95  # of the sum that is recalled, at each step


class MemoryLosses(nn.Module):
    """Two linear maps of the last `width` features. Nothing but these losses uses them."""

    def __init__(self, width: int, tokens: int, actions: int) -> None:
        super().__init__()
        self.width, self.past, self.rewards = width, Output(width, tokens, scale=0), Output(width, actions + 1, scale=0)

    def forward(self, features: Tensor, tokens: Tensor, batch: Batch, reward: Tensor) -> Terms:
        """`reward` is the batch's, in the units that the reward head learns."""
        features = features[..., -self.width :]
        return {
            "recall": self.recall(features, tokens.detach().float(), batch.is_first[..., None]),
            "rew/ahead": self.reward_ahead(features, batch, reward),
        }

    def recall(self, features: Tensor, tokens: Tensor, is_first: Tensor) -> Tensor:
        """The state must hold a fading sum of its episode's tokens.

        A sequence takes that sum over from its first state, so the memory reaches further back than any gradient.
        """
        recalled, news = self.past(features).float(), tokens - tokens.mean((0, 1))
        sums = [news[:, 0].where(is_first[:, 0], recalled[:, 0].detach())]
        for step in range(1, news.shape[1]):
            sums.append(news[:, step] + FADE * sums[-1] * ~is_first[:, step])
        target = torch.stack(sums, 1)
        return (recalled - target).square().mean(-1) / (target.var((0, 1)).mean() + 1e-3)

    def reward_ahead(self, features: Tensor, batch: Batch, reward: Tensor) -> Tensor:
        """Each action's reward, from the state before it.

        Where the right action depends on a cue, neither the cue nor the action alone says anything of the reward, and
        the reward head has no gradient to follow. This product of the two has one.
        """
        actions = F.pad(clipped(batch.action[:, 1:]), (0, 1), value=1)
        predicted = (self.rewards(features[:, :-1]).float() * actions).sum(-1)
        return (predicted - symlog(reward[:, 1:])).square() * ~batch.is_first[:, 1:]

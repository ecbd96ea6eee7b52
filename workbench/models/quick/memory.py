"""With `memory`: two losses that teach a state to remember, and gates that help it to use what it remembers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.dreamer import DreamerV3
from workbench.models.nn.distributions import symlog
from workbench.models.nn.layers import BLOCKS, Output
from workbench.models.quick.settings import QuickSettings
from workbench.models.rssm import Core
from workbench.models.sequences import Batch, State, Terms, clipped

FADE = 0.95  # of the sum that is recalled, at each step


class Remembering(DreamerV3):
    settings: QuickSettings

    def __init__(self, *arguments: Any, **own: Any) -> None:
        super().__init__(*arguments, **own)
        self.memory = (
            MemoryLosses(self.head_width, self.encoder.width, self.actions.width) if self.settings.memory else None
        )

    def prediction_losses(self, batch: Batch, states: State, features: Tensor) -> Terms:
        terms, gain = super().prediction_losses(batch, states, features), self.settings.reward_gain
        if self.memory is None:
            return terms
        assert batch.tokens is not None
        terms["recall"] = self.memory.recall(features, batch.tokens.detach().float(), batch.is_first[..., None])
        if self.has("predict_reward"):
            reward = self.reward.standardised(batch.reward) if gain else batch.reward
            read = features if self.settings.reward_grad else features.detach()
            terms["rew/ahead"] = (gain or 1) * self.memory.reward_ahead(read, batch, reward)
        return terms


class GatedCore(Core):
    """The action multiplies the core's inputs, and some units start out keeping their value for many steps."""

    def add_gates(self) -> None:
        hidden, actions = self.from_action.map.weight.shape
        self.action_gates = Output(actions, 3 * hidden, scale=actions**0.5)
        nn.init.ones_(self.action_gates.bias)
        updates = self.gates.bias.data.view(BLOCKS, 3, -1)[:, 2]
        updates[:] = torch.linspace(1, -3, updates.shape[1])

    def embed(self, deter: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        return super().embed(deter, stoch, action) * self.action_gates(action)


class MemoryLosses(nn.Module):
    """Two linear maps of the last `width` features. Nothing but these losses uses them."""

    def __init__(self, width: int, tokens: int, actions: int) -> None:
        super().__init__()
        self.width, self.past, self.rewards = width, Output(width, tokens, scale=0), Output(width, actions + 1, scale=0)

    def recall(self, features: Tensor, tokens: Tensor, is_first: Tensor) -> Tensor:
        """The state must hold a fading sum of its episode's tokens.

        A sequence takes that sum over from its first state, so the memory reaches further back than any gradient.
        """
        recalled, news = self.past(features[..., -self.width :]).float(), tokens - tokens.mean((0, 1))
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
        predicted = (self.rewards(features[:, :-1, -self.width :]).float() * actions).sum(-1)
        return (predicted - symlog(reward[:, 1:])).square() * ~batch.is_first[:, 1:]

"""All of DreamerV3's networks in one module."""

import copy

import torch
from torch import Tensor, nn

from workbench.models.actions import Actions
from workbench.models.decoders import Decoder
from workbench.models.distributions import Sampler
from workbench.models.encoders import Encoder
from workbench.models.heads import Actor, TwoHotHead
from workbench.models.layers import Layer, Linear
from workbench.models.observations import Packed
from workbench.models.rssm import RSSM, State
from workbench.models.scaling import Scale


class Agent(nn.Module):
    """The world model, the actor and the critic. `DreamerV3Catalog.build_agent` makes one."""

    return_range: Tensor  # the running 5th and 95th percentiles of imagined returns

    def __init__(
        self,
        encoder: Encoder,
        rssm: RSSM,
        decoder: Decoder,
        actor: Actor,
        critic: TwoHotHead,
        actions: Actions,
        extra_loss: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.observations, self.actions, sizes = encoder.observations, actions, rssm.sizes
        self.encoder, self.rssm, self.decoder = encoder, rssm, decoder
        self.reward = TwoHotHead(sizes, layers=1)
        self.continues = nn.Sequential(Layer(sizes.features, sizes.units), Linear(sizes.units, 1))
        self.actor, self.critic = actor, critic
        self.slow_critic = copy.deepcopy(critic).requires_grad_(False)
        self.extra_loss = extra_loss
        self.register_buffer("return_range", torch.zeros(2))

    @property
    def device(self) -> torch.device:
        return self.return_range.device

    @property
    def own_parts(self) -> list[nn.Module]:
        """The modules that the user supplied."""
        return [part for part in (self.encoder.own, self.decoder.own, self.extra_loss) if part is not None]

    def calibrate(self, packed: Packed) -> None:
        """Fix the units of each observation key from a sample of steps, where the architecture has a `gain`."""
        for module in self.modules():
            if isinstance(module, Scale):
                module.calibrate(packed[module.name])

    @torch.inference_mode()
    def act(
        self, state: State, packed: Packed, action: Tensor, is_first: Tensor, sampler: Sampler
    ) -> tuple[State, Tensor]:
        """Take in one observation, and the `action` that led to it; give the new state and the next action."""
        tokens = self.encoder.tokens(packed)
        step = tokens.unsqueeze(-2), action.to(self.device).unsqueeze(-2), is_first.to(self.device).unsqueeze(-1)
        states, _ = self.rssm.observe(state, *step, sampler)
        state = states.at(0)
        return state, self.actor(state.features).sample(sampler)

    @torch.no_grad()
    def imagine(
        self, state: State, steps: int, sampler: Sampler, actions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Roll the prior out under `actions`, or the actor's own.

        Gives features (steps + 1, ..., width), `state` first, and the actions taken from them, (steps, ..., width).
        """
        first, width = state.features, state.deter.shape[-1]
        features, taken = first.new_empty(steps + 1, *first.shape), []
        features[0], state = first, State(state.deter.contiguous(), state.stoch.contiguous())
        with torch.inference_mode():
            for step in range(steps):
                taken.append(self.actor(features[step]).sample(sampler) if actions is None else actions[step])
                state = self.rssm.imagine(state, taken[-1], sampler)
                features[step + 1, ..., :width], features[step + 1, ..., width:] = state
        return features, torch.stack(taken)

"""The recurrent state-space model. State is passed in and out, never kept."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from workbench.models.distributions import Sampler, sample_latent
from workbench.models.layers import BlockLinear, Layer, Linear, mlp
from workbench.models.sizes import BLOCKS, Architecture


class State(NamedTuple):
    deter: Tensor  # (..., deter)
    stoch: Tensor  # (..., stoch × classes): the one-hot samples, flattened

    @property
    def features(self) -> Tensor:
        return torch.cat([self.deter, self.stoch], -1)

    def at(self, step: int | slice) -> "State":
        """Index the last batch axis, which is time."""
        return State(self.deter[..., step, :], self.stoch[..., step, :])

    @staticmethod
    def stack(states: list["State"]) -> "State":
        return State(*(torch.stack(parts, -2) for parts in zip(*states, strict=True)))


class Core(nn.Module):
    """The block-diagonal GRU: the previous state and an action to the next `deter`."""

    def __init__(self, actions: int, sizes: Architecture) -> None:
        super().__init__()
        self.from_deter = Layer(sizes.deter, sizes.hidden)
        self.from_stoch = Layer(sizes.stoch * sizes.classes, sizes.hidden)
        self.from_action = Layer(actions, sizes.hidden)
        self.hidden = Layer(sizes.deter + BLOCKS * 3 * sizes.hidden, sizes.deter, BlockLinear)
        self.gates = BlockLinear(sizes.deter, 3 * sizes.deter)

    def embed(self, action: Tensor) -> Tensor:
        """Needs no state, so a whole sequence of actions can go through at once."""
        return self.from_action(action.clamp(-1, 1))  # equal to action / max(1, |action|)

    def forward(self, state: State, embedded_action: Tensor) -> Tensor:
        shared = torch.cat([self.from_deter(state.deter), self.from_stoch(state.stoch), embedded_action], -1)
        own = state.deter.unflatten(-1, (BLOCKS, -1))
        hidden = self.hidden(torch.cat([own, shared.unsqueeze(-2).expand(*own.shape[:-1], -1)], -1).flatten(-2))
        reset, candidate, update = self.gates(hidden).unflatten(-1, (BLOCKS, 3, -1)).unbind(-2)
        return own.lerp(torch.tanh(reset.sigmoid() * candidate), torch.sigmoid(update - 1)).flatten(-2)


class RSSM(nn.Module):
    def __init__(self, tokens: int, actions: int, sizes: Architecture) -> None:
        super().__init__()
        self.sizes = sizes
        latent, shape = sizes.stoch * sizes.classes, (sizes.stoch, sizes.classes)
        self.core = Core(actions, sizes)
        # Both give logits of shape (..., stoch, classes).
        self.posterior = nn.Sequential(
            Layer(sizes.deter + tokens, sizes.hidden), Linear(sizes.hidden, latent), nn.Unflatten(-1, shape)
        )
        self.prior = nn.Sequential(
            *mlp(sizes.deter, sizes.hidden, 2), Linear(sizes.hidden, latent), nn.Unflatten(-1, shape)
        )

    def initial(self, *batch: int) -> State:
        zeros = next(self.parameters()).new_zeros
        return State(zeros(*batch, self.sizes.deter), zeros(*batch, self.sizes.stoch * self.sizes.classes))

    def observe(
        self, state: State, tokens: Tensor, actions: Tensor, is_first: Tensor, sampler: Sampler
    ) -> tuple[State, Tensor]:
        """The posterior states and logits of a sequence, going on from `state`.

        `tokens` and `actions` are (..., time, width) and `is_first` is (..., time). A step's action led to it.
        """
        keep = (~is_first).unsqueeze(-1).to(tokens.dtype)
        embedded = self.core.embed(actions * keep)
        states, logits = [], []
        for token, action, kept in zip(tokens.unbind(-2), embedded.unbind(-2), keep.unbind(-2), strict=True):
            deter = self.core(State(state.deter * kept, state.stoch * kept), action)
            logits.append(self.posterior(torch.cat([deter, token], -1)))
            state = State(deter, sample_latent(logits[-1], sampler))
            states.append(state)
        return State.stack(states), torch.stack(logits, -3)

    def imagine(self, state: State, action: Tensor, sampler: Sampler) -> State:
        """One step with no observation: the sample comes from the prior."""
        deter = self.core(state, self.core.embed(action))
        return State(deter, sample_latent(self.prior(deter), sampler))

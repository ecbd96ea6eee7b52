"""The next values of the carried keys: a map that is fitted by least squares, and a network for what that leaves.

So training begins at an ARX model. A `past` is (rows, lags, values + actions + 1), oldest first. Each step holds the
standardised values, the action that led to them, and a 1 if the step is known.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.nn.layers import Output, full_precision, keep_magnitude, mlp
from workbench.models.standardising import robust_moments

ORDERS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)  # the numbers of past steps among which the fit chooses
NETWORK_CHANGES = 4  # the most past changes that the network reads. More would only let it overfit
RIDGE, ROWS_PER_WEIGHT = 1e-8, 5
ORDER_COST, BASIS_COST = 0.02, 0.3  # the fall in log error that twice the order must bring, and that the basis must
LEAST_MISS = 0.005  # as a share of the usual change
OUTLIER = 100  # usual changes, from which a step is left out of the fit
ROUNDING = 1e-5  # of a standardised value
HEADROOM = 4  # a predicted change is at most so many times the largest that was seen


class Prediction(NamedTuple):
    """The change that leads best through many steps is not the best guess of one.

    A dream takes the first. A miss counts from the second, or the latents would learn the difference and undo it.
    """

    change: Tensor
    one_step: Tensor
    unit: Tensor  # of a miss


class ChangeModel(nn.Module):
    weights: Tensor  # (inputs, 2 × values): of the map from the last step alone, and of that from `order` steps
    miss_units: Tensor  # (2, values): what each leaves, in units of the usual change
    order: Tensor
    usual: Tensor  # the size of a change
    largest: Tensor
    bounds: Tensor  # (2, values): the least and the greatest value, if one rests there, and else far out
    period: Tensor  # of a value that wraps around, and else 0
    middle: Tensor  # of the range within which it does
    basis: Tensor  # random directions, along which the map may also read the present through tanh

    def __init__(self, values: int, actions: int, lags: int, basis: int, units: int) -> None:
        super().__init__()
        self.values, self.actions, self.lags = values, actions, lags
        self.changes_read = min(lags - 1, NETWORK_CHANGES)
        inputs = (1 + self.changes_read) * values + lags * actions + 1
        self.network = nn.Sequential(*mlp(inputs, units, 2), Output(units, 2 * values, scale=0))
        keep_magnitude(self.network[0], 0.5)  # type: ignore[arg-type]
        directions = torch.randn(values + actions + 1, basis)
        directions[:-1] /= (values + actions) ** 0.5
        self.register_buffer("basis", directions)
        self.register_buffer("weights", torch.zeros(1 + basis + lags * (values + actions), 2 * values))
        self.register_buffer("miss_units", torch.ones(2, values))
        self.register_buffer("order", torch.ones((), dtype=torch.int64))
        self.register_buffer("bounds", torch.tensor([[-1e30], [1e30]]).repeat(1, values))
        for name, first in ("usual", 1.0), ("largest", 1.0), ("period", 0.0), ("middle", 0.0):
            self.register_buffer(name, torch.full((values,), first))

    def forward(self, past: Tensor, action: Tensor) -> Prediction:
        with full_precision(past):
            for_map, for_network, is_whole = self._inputs(past, action, self.order)
            short, whole = (for_map @ self.weights).chunk(2, -1)
            fitted, unit = (
                self.usual * short.lerp(whole, is_whole),
                self.usual * self.miss_units[0].lerp(self.miss_units[1], is_whole),
            )
            change, one_step = (fitted + unit * x for x in self.network(for_network).chunk(2, -1))
        return Prediction(change, one_step, unit)

    def moved(self, past: Tensor, change: Tensor) -> Tensor:
        """The values after a `change`, within what is possible. So an unstable map cannot overflow."""
        limit = HEADROOM * self.largest
        values = past[:, -1, : self.values] + change.clamp(-limit, limit)
        return (self.middle + self.wrapped(values - self.middle)).clamp(*self.bounds)

    def wrapped(self, difference: Tensor) -> Tensor:
        """The shorter way round, for a value that wraps."""
        turns = difference.detach() / self.period.where(self.period > 0, torch.inf)
        return difference - self.period * turns.round()

    def _inputs(self, past: Tensor, action: Tensor, order: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Those of the map and of the network, and whether `order` steps are known. Each lag is newest first."""
        values, actions, known = past.flip(1).split([self.values, self.actions, 1], -1)
        wanted = torch.arange(self.lags, device=past.device)[:, None] < order
        is_whole, read = (known.detach() >= wanted).all(1).float(), (known * wanted)[:, 1:]
        changes, actions = self.wrapped(values[:, :-1] - values[:, 1:]) / self.usual * read, actions[:, :-1] * read
        present = torch.cat([values[:, 0], action, torch.ones_like(is_whole)], -1)
        for_map = [(present @ self.basis).tanh(), present, torch.cat([changes, actions], -1).flatten(1)]
        recent = torch.cat([values[:, :1], changes[:, : self.changes_read]], 1).flatten(1).asinh()
        return torch.cat(for_map, -1), torch.cat([recent, action, actions.flatten(1), is_whole], -1), is_whole

    @torch.no_grad()
    def fit(self, past: Tensor, action: Tensor, following: Tensor) -> None:
        """To steps in the order of their recording. The network keeps what it has learnt, and the map fits the rest."""
        before = self.usual * self.miss_units[1]
        learnt = before * self.network(self._inputs(past, action, self.order)[1])[:, : self.values]
        self._measure(past, following)
        change = self.wrapped(following - past[:, -1, : self.values]) / self.usual
        inputs = self._inputs(past, action, torch.tensor(self.lags))[0]
        usable = torch.cat([inputs, change], 1).abs().amax(1) < OUTLIER
        if usable.sum() > len(usable) / 2:
            inputs, change, learnt, past = inputs[usable], change[usable], learnt[usable], past[usable]
        inputs, target, history = inputs.double(), (change - learnt / self.usual).double(), past[..., -1].sum(1)

        first, order = self._choose(inputs, target, history)
        self.order.fill_(order)
        self.weights.zero_()
        for weights, unit, lags in zip(self.weights.chunk(2, -1), self.miss_units, (1, order), strict=True):
            rows, columns = history >= lags, slice(first, self._columns(lags))
            weights[columns] = _least_squares(inputs[rows, columns], target[rows])
            left = change[rows] - inputs[rows].float() @ weights
            unit.copy_(_root_mean_square(left).clamp(min=LEAST_MISS))
        unit = self.miss_units.where(self.largest > 0, 1)  # a value that has not moved yet may do anything
        self.miss_units.copy_(unit)
        for weight in self.network[-1].parameters():
            weight.mul_((before / (self.usual * unit[1])).repeat(2).view(-1, *[1] * (weight.ndim - 1)))

    def _columns(self, order: int) -> int:
        return self.basis.shape[1] + 1 + order * (self.values + self.actions)

    def _choose(self, inputs: Tensor, target: Tensor, history: Tensor) -> tuple[int, int]:
        """The first input and the order with which a fit to the first three quarters predicts the last best."""
        basis, rows = self.basis.shape[1], len(history)
        enough = [
            x for x in ORDERS if (history >= x).sum() > max(ROWS_PER_WEIGHT * (self._columns(x) - basis), rows / 2)
        ]
        if not enough:
            return basis, 1
        inputs, target = inputs[history >= enough[-1]], target[history >= enough[-1]]
        cut, costs = 3 * len(inputs) // 4, {}
        for order in enough:
            for first in {basis, 0 if cut > ROWS_PER_WEIGHT * self._columns(order) else basis}:
                read = inputs[:, first : self._columns(order)]
                errors = read[cut:] @ _least_squares(read[:cut], target[:cut]) - target[cut:]
                log_error = (errors.square().mean(0) + 1e-8).log().mean() / 2
                costs[first, order] = log_error + ORDER_COST * order.bit_length() + BASIS_COST * (first < basis)
        return min(costs, key=lambda choice: costs[choice])

    def _measure(self, past: Tensor, following: Tensor) -> None:
        """Which values wrap, which rest at an end of their range, and how much each changes."""
        now, low, high = past[:, -1, : self.values], following.amin(0), following.amax(0)
        change, earlier = following - now, (now - past[:, -2, : self.values]) * past[:, -2, -1:]
        # A value wraps if it passes through its range, and leaps back across it only after moving on towards the end.
        leaps = change.abs() > 0.75 * (high - low)
        onwards = leaps & (change * earlier < 0) & (earlier.abs() < 0.25 * (high - low))
        inside = ((following - (low + high) / 2).abs() < (high - low) / 6).float().mean(0)
        smooth = ((change.abs() > 0.25 * (high - low)) & ~leaps).float().mean(0) < 0.01
        wraps = (onwards.sum(0) >= (0.8 * leaps.sum(0)).clamp(min=3)) & (inside > 0.05) & smooth
        period = (change - earlier).abs().where(onwards, torch.nan).nanmedian(0).values
        self.period.copy_(period.maximum(high - low).where(wraps, 0))
        self.middle.copy_(((low + high) / 2).where(wraps, 0))

        for bound, end, far in zip(self.bounds, (low, high), (-1e30, 1e30), strict=True):
            rests = ((following == end) & (now == end)).sum(0) > max(len(now) / 100, 5)
            bound.copy_(end.where(rests & (low < high) & ~wraps, far))
        change = self.wrapped(change)
        self.largest.copy_(change.abs().amax(0))
        self.usual.copy_(_root_mean_square(change).where(self.largest > 0, 1))

    def widened(self, values: Tensor, changes: Tensor) -> dict[str, Tensor]:
        """The next limits, given further (rows, values) and their changes. A bound that was passed is none."""
        passed = torch.stack([values.amin(0) < self.bounds[0] - ROUNDING, values.amax(0) > self.bounds[1] + ROUNDING])
        far = torch.stack([torch.full_like(self.usual, -1e30), torch.full_like(self.usual, 1e30)])
        return {"bounds": far.where(passed, self.bounds), "largest": self.largest.maximum(changes.abs().amax(0))}


def advanced(past: Tensor, values: Tensor, action: Tensor) -> Tensor:
    return torch.cat([past[:, 1:], F.pad(torch.cat([values, action], -1), (0, 1), value=1)[:, None]], 1)


def _least_squares(inputs: Tensor, target: Tensor) -> Tensor:
    ridge = RIDGE * len(inputs) * torch.eye(inputs.shape[1], dtype=inputs.dtype)
    return torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ target)


def _root_mean_square(values: Tensor) -> Tensor:
    variance, mean = robust_moments(values.double())
    return (variance + mean.square()).sqrt().float()

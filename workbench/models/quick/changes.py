"""The next values of the carried keys: a map that is fitted by least squares, and a network for what that leaves.

So training begins at an ARX model. A `past` is (rows, lags, values + actions + 1), oldest first. Each step holds the
standardised values, the action that led to them, and a 1 if the step is known.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.nn.distributions import symlog
from workbench.models.nn.layers import Output, full_precision, keep_magnitude, mlp
from workbench.models.standardising import robust_moments

ORDERS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)  # the numbers of past steps among which the fit chooses
NETWORK_CHANGES = 4  # the most past changes that the network reads. More would only let it overfit
RIDGE, ROWS_PER_WEIGHT = 1e-8, 5
ORDER_COST, BASIS_COST = 0.02, 0.3  # the fall in log error that twice the order must bring, and that the basis must
FIRST_SHARE = 0.25  # of that error, for the first step ahead
LEAST_MISS = 0.003  # as a share of the usual change
TRIED_STEPS = 400  # from which each order is tried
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
        self.network: Any = nn.Sequential(*mlp(inputs, units, 2), Output(units, 2 * values, scale=0))
        keep_magnitude(self.network[0], 0.5)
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

    def latest(self, past: Tensor) -> Tensor:
        """The values of its newest step."""
        return past[:, -1, : self.values]

    def moved(self, past: Tensor, change: Tensor) -> Tensor:
        """The values after a `change`, within what is possible. So an unstable map cannot overflow."""
        limit = HEADROOM * self.largest
        values = self.latest(past) + change.clamp(-limit, limit)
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
        recent = symlog(torch.cat([values[:, :1], changes[:, : self.changes_read]], 1).flatten(1))
        return torch.cat(for_map, -1), torch.cat([recent, action, actions.flatten(1), is_whole], -1), is_whole

    def open_loop(self, past: Tensor, ahead: Tensor) -> tuple[Tensor, list[Prediction]]:
        """The errors of the steps `ahead`, given only their actions, and their predictions. Unknown ones have none."""
        (real, actions, known), guesses, predictions = ahead.split([self.values, self.actions, 1], -1), [], []
        for action in actions.unbind(1):
            predictions.append(self(past, action))
            guesses.append(self.moved(past, predictions[-1].change))
            past = advanced(past, guesses[-1], action)
        return self.wrapped(torch.stack(guesses, 1) - real) * known, predictions

    @torch.no_grad()
    def fit(self, past: Tensor, ahead: Tensor) -> None:
        """To steps in the order of their recording. The network keeps what it has learnt, and the map fits the rest.

        Each value takes the order with which a fit to the first three quarters forecasts it best in the last.
        """
        following, action, _ = ahead[:, 0].split([self.values, self.actions, 1], -1)
        before = self.usual * self.miss_units[1]
        learnt = before * self.network(self._inputs(past, action, self.order)[1])[:, : self.values]
        self._measure(past, following)
        self._rescale_network(before)
        change = self.wrapped(following - self.latest(past)) / self.usual
        inputs = self._inputs(past, action, torch.tensor(self.lags))[0]
        usable = torch.cat([inputs, change], 1).abs().amax(1) < OUTLIER
        history = past[..., -1].sum(1) * (usable | (usable.sum() < len(usable) / 2))
        steps = inputs.double(), change.double(), (learnt / self.usual).double(), history

        orders = [x for x in ORDERS if (history >= x).sum() > max(self._rows_needed(x, False), len(past) / 2)]
        rows = (history >= max(orders, default=1)).nonzero()[:, 0]
        fitted, tried = rows.tensor_split([3 * len(rows) // 4])
        tried, every = tried[:: len(tried) // TRIED_STEPS + 1], torch.ones(self.values, dtype=torch.bool)
        choices = [(x, False) for x in orders]
        choices += [(x, True) for x in orders if self.basis.numel() and len(fitted) > self._rows_needed(x, True)]
        choices, costs = sorted(choices), []
        for order, with_basis in choices:
            self._solve(order, with_basis, every, *(x[fitted] for x in steps))
            errors = (self.open_loop(past[tried], ahead[tried])[0] / self.usual).clamp(-OUTLIER, OUTLIER)
            log_errors = (errors.square().mean(0) + 1e-8).log() / 2
            log_error = log_errors.mean(0).lerp(log_errors[0], FIRST_SHARE)
            costs.append(log_error + ORDER_COST * order.bit_length() + BASIS_COST * with_basis)
        best = torch.stack(costs or [torch.zeros(self.values)]).argmin(0)
        for number in best.unique().tolist():  # the highest order comes last, and stays
            self._solve(*(choices or [(1, False)])[number], best == number, *steps)

    def _rows_needed(self, order: int, with_basis: bool) -> int:
        return ROWS_PER_WEIGHT * (with_basis * self.basis.shape[1] + order * (self.values + self.actions))

    def _solve(self, order: int, with_basis: bool, chosen: Tensor, *steps: Tensor) -> None:
        """Fit the `chosen` values."""
        inputs, change, learnt, history = steps
        before, basis = self.usual * self.miss_units[1], self.basis.shape[1]
        self.order.fill_(order)
        for weights, unit, lags in zip(self.weights.chunk(2, -1), self.miss_units, (1, order), strict=True):
            rows, read = (
                history >= lags,
                slice(basis * (not with_basis), basis + 1 + lags * (self.values + self.actions)),
            )
            weights[:, chosen] = 0
            weights[read, chosen] = _least_squares(inputs[rows, read], (change - learnt)[rows][:, chosen]).float()
            left = _root_mean_square(change[rows] - inputs[rows] @ weights.double()).clamp(min=LEAST_MISS)
            unit[chosen] = left.where(self.largest > 0, 1)[chosen]  # one that has not moved may do anything
        self._rescale_network(before)

    def _rescale_network(self, before: Tensor) -> None:
        """Keep its outputs' meaning, which had the unit `before`."""
        factors = (before / (self.usual * self.miss_units[1])).repeat(2)
        self.network[-1].weight.mul_(factors[:, None])
        self.network[-1].bias.mul_(factors)

    def _measure(self, past: Tensor, following: Tensor) -> None:
        """Which values wrap, which rest at an end of their range, and how much each changes."""
        now, low, high = self.latest(past), following.amin(0), following.amax(0)
        change, earlier = following - now, (now - past[:, -2, : self.values]) * past[:, -2, -1:]
        # A value wraps if it passes through its range, and leaps back across it only after moving on towards the end.
        leaps = change.abs() > 0.75 * (high - low)
        onwards = leaps & (change * earlier < 0) & (earlier.abs() < 0.25 * (high - low))
        inside = ((following - (low + high) / 2).abs() < (high - low) / 6).float().mean(0)
        smooth = ((change.abs() > 0.25 * (high - low)) & ~leaps).float().mean(0) < 0.01
        wraps = (onwards.sum(0) >= (0.8 * leaps.sum(0)).clamp(min=3)) & (inside > 0.05) & smooth
        # A counter's leaps all tell the period exactly. That of an angle is a little more than its range.
        leapt = (change - earlier).abs().where(onwards, torch.nan).nanquantile(torch.tensor([0.25, 0.75]), 0)
        period = leapt[1].where(leapt[1] - leapt[0] < ROUNDING, (high - low) * (1 + 2 / len(now)))
        self.period.copy_(period.where(wraps, 0))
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
    """Each column's ridge is its own residual variance, as for weights of about 1. Noise then buys no large ones."""
    energies, directions = torch.linalg.eigh(inputs.T @ inputs)
    moments, energies = directions.T @ (inputs.T @ target), energies[:, None] + RIDGE * len(inputs)
    residuals = inputs @ (directions @ (moments / energies)) - target
    return directions @ (moments / (energies + residuals.square().mean(0)))


def _root_mean_square(values: Tensor) -> Tensor:
    variance, mean = robust_moments(values.double())
    return (variance + mean.square()).sqrt().float()

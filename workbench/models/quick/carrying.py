"""With `carry`, the state holds the continuous keys as they were seen, and the latents explain only how they surprise.

The paper passes every observation through sampled, discrete latents, so its model never knows the present exactly.
Images and discrete keys stay there.
"""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.base import Losses, Rate
from workbench.models.dreamer import DreamerV3
from workbench.models.mixing import mixed
from workbench.models.nn.decoders import Decoder
from workbench.models.nn.distributions import symexp, symlog
from workbench.models.nn.encoders import Encoder
from workbench.models.nn.layers import Layer, Linear, Output, full_precision
from workbench.models.observations import Observations, Packed, VectorKey
from workbench.models.quick.changes import ROUNDING, ChangeModel, advanced
from workbench.models.quick.settings import QuickSettings
from workbench.models.rssm import RSSM
from workbench.models.sequences import Batch, State, Terms

MOST_INPUTS = 1024  # of the fitted map, so wide observations get a shorter history
FIT_STEPS, FIT_HORIZON = 12_000, 12  # the most that it is fitted to, and the steps ahead by which it is chosen
PROMINENCE = 32  # few values are scaled up to the norm of so many, or they would be lost among the latents
YOUNG_SHARE = 0.125  # of the pasts, which are cut short like an episode's first. Those are rare, but dreams begin there
HUBER = 0.3
MUON_SHARE = 0.25  # of the change network, which at the full rate overfits a small log


def carried_keys(observations: Observations) -> list[VectorKey]:
    return [key for key in observations.vectors if np.dtype(key.space.dtype).kind == "f"]


class CarryingEncoder(Encoder):
    """Its tokens end with the carried values, squashed."""

    carried: list[Any]  # their scales

    def forward(self, observation: Any) -> Tensor:
        packed = observation if isinstance(observation, Packed) else self.observations.pack(observation)
        return torch.cat([super().forward(packed), squashed(self.standardised(packed))], -1)

    def standardised(self, packed: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([scale.standardised(packed[scale.name]) for scale in self.carried], -1).clamp(-1e15, 1e15)


class CarryingDecoder(Decoder):
    """The carried values are read off the end of the features."""

    carried: list[Any]  # the encoder's scales

    def packed(self, features: Tensor) -> dict[str, Tensor]:
        packed, widths = super().packed(features), [len(scale.mean) for scale in self.carried]
        for scale, values in zip(
            self.carried, unsquashed(features[..., -sum(widths) :]).split(widths, -1), strict=True
        ):
            value = scale.mean + scale.deviation * values
            packed[scale.name] = value * (value.abs() > ROUNDING * scale.deviation)  # one at rest stays at exactly 0
        return packed


class CarryingRSSM(RSSM):
    """It goes before any other subclass, whose methods get the values within "stoch", and their miss in the tokens.

    Its state also has the `past` of changes.py, and the "miss" of the last observed step.
    """

    def carry(self, values: int, actions: int, sizes: QuickSettings) -> None:
        lags, latents = max(2, min(sizes.history, MOST_INPUTS // (values + actions))), sizes.stoch * sizes.classes
        self.changes = ChangeModel(values, actions, lags, sizes.basis, sizes.units)
        self.read_values = Linear(values, latents, scale=(values / latents) ** 0.5)
        self.miss = nn.Sequential(Layer(sizes.features, sizes.hidden), Output(sizes.hidden, values, scale=0))

    def initial(self, rows: int = 1) -> State:
        changes, zeros = self.changes, self.changes.usual.new_zeros
        past = zeros(rows, changes.lags, changes.values + changes.actions + 1)
        return super().initial(rows) | {"past": past, "miss": zeros(rows, changes.values)}

    def observe(self, state: State, action: Tensor, tokens: Tensor) -> tuple[State, Mapping[str, Tensor]]:
        past, values = state["past"], unsquashed(tokens[:, -self.changes.values :].detach())
        with torch.no_grad():
            _, change, unit = self.changes(past, action)
            miss = symlog(self.changes.wrapped(values - self.changes.latest(past) - change) / unit)
            miss = miss * past[:, -1, -1:]  # an episode's first step has none
        state, losses = super().observe(self._latent(state), action, self._with_miss(tokens, miss))
        return state | {"past": advanced(past, values, action), "miss": miss}, losses

    def imagine(self, state: State, action: Tensor) -> State:
        """The latents are drawn, and say how the prediction misses. So chance stays in the dream."""
        past, latent = state["past"], super().imagine(self._latent(state), action)
        (change, _, unit), miss = self.changes(past, action), self.expected_miss(latent)
        values = self.changes.moved(past, change + unit * symexp(miss))
        return latent | {"past": advanced(past, values, action), "miss": miss}

    def expected_miss(self, state: State) -> Tensor:
        with full_precision(state["deter"]):
            return self.miss(torch.cat([state["deter"], state["stoch"]], -1)).clamp(-20, 20)

    def features(self, state: State) -> Tensor:
        return torch.cat([super().features(state), squashed(self.changes.latest(state["past"]))], -1)

    def latents(self, state: State, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return super().latents(state, self._with_miss(tokens, state["miss"]))

    def _latent(self, state: State) -> State:
        read = self.read_values(squashed(self.changes.latest(state["past"])))
        return {name: x for name, x in state.items() if name not in ("past", "miss")} | {"stoch": state["stoch"] + read}

    def _with_miss(self, tokens: Tensor, miss: Tensor) -> Tensor:
        return torch.cat([tokens[:, : -miss.shape[-1]], _prominence(miss) * miss], -1)


class Carrying(DreamerV3):
    """A carried key's "obs" loss is that of its miss. The "change" losses train the network of changes.py."""

    settings: QuickSettings
    task_statistics: ClassVar[tuple[str, ...]] = ("fitted_steps",)
    action_weights: ClassVar[tuple[str, ...]] = ("rssm.changes",)
    fitted_steps: Tensor  # that replay had been given at the last fit

    def make_encoder(self, own: nn.Module | None) -> Encoder:
        encoder: Any = super().make_encoder(own)
        if self.settings.carry and (keys := carried_keys(self.observations)):
            self.carried, self._widths = [key.name for key in keys], [key.shape[0] for key in keys]
            self.register_buffer("fitted_steps", torch.zeros((), dtype=torch.int64))
            encoder.__class__, encoder.width = CarryingEncoder, encoder.width + sum(self._widths)
            encoder.carried = [scale for scale in encoder.scales if scale.name in self.carried]
        return encoder

    def carrying(self, dynamics: Any) -> Any:
        if self.carried:
            if not isinstance(dynamics, RSSM) or "decoder" in self.own:
                raise ValueError("carry needs an RSSM or a subclass, and the package's decoder. Pass carry=False.")
            dynamics.__class__ = mixed(CarryingRSSM, type(dynamics))
            cast(Any, dynamics).carry(sum(self._widths), self.actions.width, self.settings)
        return dynamics

    def make_decoder(self, own: nn.Module | None, observations: Observations) -> Decoder:
        decoder: Any = super().make_decoder(own, observations.without(self.carried))
        if self.carried:
            decoder.__class__, decoder.observations = CarryingDecoder, observations
            decoder.carried = self.encoder.carried
        return decoder

    # Replay keeps no past with a state, since its steps hold that already.

    def to_replay(self, state: State) -> State:
        return {
            name: x for name, x in super().to_replay(state).items() if not self.carried or name not in ("past", "miss")
        }

    def state_from_steps(self, replay: Any, slots: Any) -> State:
        if not self.carried:
            return {}
        past = self._windows(replay, slots[0], replay.numbers(slots), self.rssm.changes.lags, 0)[0]
        return {"past": past, "miss": torch.zeros_like(past[:, 0, : sum(self._widths)])}

    def _windows(
        self, replay: Any, streams: np.ndarray, last: np.ndarray, lags: int, ahead: int
    ) -> tuple[Tensor, Tensor]:
        """The pasts that end at these steps, and the steps `ahead` of them. Those of other episodes are not known."""
        streams, steps = streams[:, None], last[:, None] + np.arange(1 - lags, ahead + 1)
        slots = streams, steps % replay.capacity
        held = (steps >= replay.oldest[streams]) & (steps < replay.added[streams])
        episodes = (replay.arrays["is_first"][slots] & held).cumsum(1)
        known = replay.send(held & (episodes == episodes[:, lags - 1, None]))[..., None]
        values = self.encoder.standardised(
            {name: replay.send(replay.arrays[f"obs/{name}"][slots]) for name in self.carried}
        )
        actions = replay.send(replay.arrays["action"][slots]).clamp(-self.actions.limit, self.actions.limit)
        return torch.cat([values, actions, known], -1).where(known, 0).split([lags, ahead], 1)

    # Learning.

    def sample(self, replay: Any) -> Any:
        drawn, s = super().sample(replay), self.settings
        if not self.carried:
            return drawn
        streams, starts = replay.uniform(s.batch_size * max(2, 8 // s.open_loop), 2)
        past, ahead = self._windows(replay, streams, starts, self.rssm.changes.lags, s.open_loop)
        for known, rows in enumerate(past[: int(YOUNG_SHARE * len(past))].chunk(3), 1):
            rows[:, :-known] = 0
        return drawn._replace(batch=drawn.batch._replace(extra=drawn.batch.extra | {"windows": (past, ahead)}))

    def calibrate(self, replay: Any, batch: Batch, updates: int) -> None:
        """Fit the map at the first update, and again when the scales have changed or the data has doubled."""
        if not self.carried:
            return super().calibrate(replay, batch, updates)
        before = self._scales()
        super().calibrate(replay, batch, updates)
        (mean, deviation), steps, fitted = self._scales(), int(replay.added.sum()), int(self.fitted_steps)
        if rescaled := not (mean.equal(before[0]) and deviation.equal(before[1])):
            for past in batch.start["past"], *batch.extra["windows"]:
                values = past[..., : len(mean)]
                values.copy_((before[0] - mean + before[1] * values) / deviation * past[..., -1:])
        learns = self.loss_scale("change/open_loop") and self.rssm.changes.network[-1].weight.requires_grad
        if rescaled or not fitted or (learns and steps >= 2 * fitted):
            self._fit(replay)
            self.fitted_steps.fill_(steps)

    def _scales(self) -> tuple[Tensor, Tensor]:
        scales = self.encoder.carried
        return torch.cat([scale.mean.double() for scale in scales]), torch.cat([scale.deviation for scale in scales])

    def _fit(self, replay: Any) -> None:
        """On the host, to steps from all over replay."""
        streams, positions = replay.slots(replay.oldest, replay.added)
        chosen = np.sort(np.random.default_rng(0).permutation(len(streams))[:FIT_STEPS])
        slots, changes = (streams[chosen], positions[chosen]), copy.deepcopy(self.rssm.changes).cpu()
        windows = self._windows(replay, slots[0], replay.numbers(slots), changes.lags, FIT_HORIZON)
        past, ahead = (x.cpu() for x in windows)
        if (goes_on := ahead[:, 0, -1] > 0).any():
            changes.fit(past[goes_on], ahead[goes_on])
            self.rssm.changes.load_state_dict(changes.state_dict())

    def prediction_losses(self, batch: Batch, states: State, features: Tensor) -> Terms:
        terms = super().prediction_losses(batch, states, features)
        if not self.carried:
            return terms
        scales = [self.loss_scale(f"obs/{name}") for name in self.carried]
        errors = {}
        for shapes in set(map(bool, scales)):  # like the decoder, a key whose scale is 0 shapes nothing
            expected = self.rssm.expected_miss(states if shapes else {k: x.detach() for k, x in states.items()})
            error = self._huber(expected - states["miss"]) * ~batch.is_first[..., None]
            errors[shapes] = error.split(self._widths, -1)
        return {f"obs/{name}": errors[bool(scales[at])][at].sum(-1) for at, name in enumerate(self.carried)} | terms

    def losses(self, batch: Batch) -> Losses:
        losses = super().losses(batch)
        if "windows" not in batch.extra:
            return losses
        changes, (past, ahead) = self.rssm.changes, batch.extra["windows"]
        errors, predictions = changes.open_loop(past, ahead)
        units = torch.stack([prediction.unit for prediction in predictions], 1)
        growth = torch.arange(1, errors.shape[1] + 1, device=errors.device)[:, None].sqrt()
        real, _, known = ahead[:, 0].split([changes.values, changes.actions, 1], -1)
        now = changes.latest(past)
        change = changes.wrapped(real - now) * known
        terms = {
            "change/next": (self._huber((predictions[0].one_step - change) / units[:, 0]) * known).sum(-1),
            "change/open_loop": self._huber(errors / (units * growth)).mean(1).sum(-1),
        }
        limits = changes.widened(now, change)
        buffers = losses.buffers | {f"rssm.changes.{name}": x for name, x in limits.items()}
        return losses._replace(terms=losses.terms | terms, buffers=buffers)

    def _huber(self, error: Tensor) -> Tensor:
        weight = (self.settings.gain or 1) / error.shape[-1] ** 0.5
        return 2 * weight * F.huber_loss(error, torch.zeros_like(error), reduction="none", delta=HUBER)

    def rates(self) -> dict[str, Rate]:
        rates = super().rates()
        network = {name: rate for name, rate in rates.items() if name.startswith("rssm.changes.")}
        return rates | {name: rate._replace(muon_share=MUON_SHARE * rate.muon_share) for name, rate in network.items()}


def squashed(values: Tensor) -> Tensor:
    return _prominence(values) * symlog(values)


def unsquashed(values: Tensor) -> Tensor:
    return symexp(values.float() / _prominence(values))


def _prominence(values: Tensor) -> float:
    return max(1, PROMINENCE / values.shape[-1]) ** 0.5

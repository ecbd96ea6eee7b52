"""Replay: one ring of steps per player of each environment, with the latent state last computed for each step."""

import math
import mmap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.checks import check_memory
from workbench.models.actions import Actions
from workbench.models.base import Model
from workbench.models.observations import Observations, Packed
from workbench.models.sequences import Batch, State, each

GIB = 2**30
DEFAULT_BYTES, DEFAULT_STEPS = 4 * GIB, 5_000_000  # without `replay_size`, whichever is reached first
RECENT_STEPS = 2**15  # in all streams together

Slots = tuple[Any, Any]  # an index into the arrays: (streams, positions)


class Drawn(NamedTuple):
    batch: Batch
    slots: Slots
    clock: int  # the replay's, at the time
    worth_storing: Any = True  # for each slot, whether the state that an update finds for it may be kept


def step_fields(observations: Observations, actions: Actions) -> dict[str, tuple[tuple[int, ...], Any]]:
    """The shape and dtype of each thing that an environment gives in a step."""
    return {
        **{f"obs/{key.name}": (key.shape, key.dtype) for key in observations.keys},
        "action": ((actions.width,), np.float32),
        "reward": ((), np.float32),
        **dict.fromkeys(["is_first", "is_last", "is_terminal"], ((), np.bool_)),
    }


class Replay:
    """`arrays` are (streams, capacity, ...). Step n of a stream, counted from its very first, is at n % capacity."""

    def __init__(self, model: Model, streams: int, seed: int) -> None:
        self.model, self.streams, self.device = model, streams, model.device
        size, length = model.settings.replay_size, model.settings.batch_length
        states = self.state_fields(model.first_state(1), axes=1)
        self.states = list(states)
        self.rewritten = [*states, "is_last"]  # the fields that can change after a step is added
        fields = step_fields(model.observations, model.actions) | (model.codec.fields if model.codec else {})
        fields |= {k: (x.shape[1:], x.dtype) for k, x in states.items()}
        step_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in fields.values())
        doubled = sum(4 * key.shape[0] for key in model.observations.vectors if key.dtype == np.float64)
        steps = size or min(DEFAULT_STEPS, DEFAULT_BYTES // (step_bytes - doubled))  # as in runs of every format
        self.capacity = steps // self.streams
        self._step_bytes = step_bytes
        if size:
            check_memory(f"replay_size={steps:,}, of which {GIB // step_bytes:,} fit in each GiB,", self.nbytes)
        if self.capacity <= length:
            raise ValueError(
                f"A replay of {steps:,} steps cannot hold a sequence of {length} for each of "
                f"{self.streams} environments or agents. Raise replay_size."
            )
        self.arrays = {name: _zeros((streams, self.capacity, *shape), dtype) for name, (shape, dtype) in fields.items()}
        self.added = np.zeros(self.streams, np.int64)  # steps ever added, per stream
        self.fresh = np.zeros(self.streams, np.int64)  # the first step that no batch has held yet
        self.clock = 0  # counts writes
        self.written = _zeros((streams, self.capacity), np.int64)  # the clock at each step's latest write
        self.random = np.random.default_rng(seed)
        self.recorded: dict[int, tuple[int, int]] = {}  # the stream and first step of each inserted episode, by digest

    @property
    def oldest(self) -> np.ndarray:
        return np.maximum(self.added - self.capacity, 0)

    @property
    def lowest(self) -> np.ndarray:
        """The first step at which a sequence can start, since it needs the state of the step before it."""
        return self.oldest + (self.oldest > 0)

    @property
    def recent(self) -> np.ndarray:
        """The first of each stream's recent steps."""
        return np.maximum(self.oldest, self.added - RECENT_STEPS // self.streams)

    @property
    def nbytes(self) -> int:
        return self.capacity * self.streams * self._step_bytes

    def grow(self, capacity: int) -> None:
        """Move the steps into longer rings."""
        check_memory(f"A replay of {capacity * self.streams:,} steps", capacity * self.streams * self._step_bytes)
        held = self.oldest, self.added
        old, self.capacity = self.slots(*held), capacity
        arrays, new = self.arrays, self.slots(*held)
        self.arrays = {name: _zeros((self.streams, capacity, *x.shape[2:]), x.dtype) for name, x in arrays.items()}
        self.written = _zeros((self.streams, capacity), np.int64)
        for name, array in arrays.items():
            self._write(new, {name: array[old]})

    @property
    def has_masks(self) -> bool:
        return "mask" in self.arrays

    def expect_masks(self) -> None:
        """Here and in the model. The steps so far get a mask of zeros, which stands for none."""
        if not self.has_masks:
            self.arrays = self.arrays | {"mask": _zeros(self.arrays["action"].shape, np.bool_)}
            self.model.expect_masks()

    def slots(self, first: np.ndarray, end: np.ndarray) -> Slots:
        """Steps first[s] up to end[s] of every stream s, one stream after the other."""
        steps = np.concatenate([np.arange(a, b) for a, b in zip(first, end, strict=True)])
        return np.repeat(np.arange(len(end)), end - first), steps % self.capacity

    def numbers(self, slots: Slots) -> np.ndarray:
        """Which step of its stream each slot holds. One that is still empty is below 0."""
        newest = self.added[slots[0]] - 1
        return newest - (newest - slots[1]) % self.capacity

    def latest(self, name: str) -> np.ndarray:
        """One field of the recent steps."""
        return self.arrays[name][self.slots(self.recent, self.added)]

    def holds(self, digest: int) -> bool:
        """Whether the whole of such an inserted episode is still here."""
        stream, first = self.recorded.get(digest, (0, -1))
        return bool(first >= self.oldest[stream])

    def newest(self) -> Slots:
        return np.arange(len(self.added)), (self.added - 1) % self.capacity

    def add(self, stream: int, step: Mapping[str, Any]) -> None:
        """Copy one step in. A field that it lacks is zero; its latent state follows through `store_states`."""
        if np.any(step.get("mask")):
            self.expect_masks()
        before = stream, (self.added[stream] - 1) % self.capacity
        if step["is_first"] and self.added[stream]:  # an episode that was cut short counts as truncated
            self._write(before, {"is_last": True})
        if codec := self.model.codec:
            step = codec.encode(step, {name: self.arrays[name][before] for name in codec.fields})
        self._write((stream, self.added[stream] % self.capacity), {name: step.get(name, 0) for name in self.arrays})
        self.added[stream] += 1

    def insert(self, episodes: Sequence[tuple[int, Mapping[str, np.ndarray], int]]) -> None:
        """Copy whole episodes in, each given as its stream, its fields with time first, and its digest.

        An episode under way in such a stream is cut in two: it ends as truncated, and begins again after them from
        the same observation. They do not count as fresh, or batches would run through them in order.
        """
        if any("mask" in steps for _, steps, _ in episodes):
            self.expect_masks()
        used, waiting = sorted({stream for stream, _, _ in episodes}), {}
        for stream in used:
            newest = stream, (self.added[stream] - 1) % self.capacity
            if self.added[stream] and not self.arrays["is_last"][newest]:
                waiting[stream] = {name: array[newest].copy() for name, array in self.arrays.items()}
                self._write(newest, {"is_last": True})
        for stream, steps, digest in episodes:
            self.recorded[digest] = stream, int(self.added[stream])
            if self.model.codec:  # which takes a step at a time
                for at in range(len(steps["reward"])):
                    self.add(stream, {name: values[at] for name, values in steps.items()})
                continue
            positions = (self.added[stream] + np.arange(len(steps["reward"]))) % self.capacity
            self._write((stream, positions), {name: steps.get(name, 0) for name in self.arrays})
            self.added[stream] += len(positions)
        self.fresh[used] = self.added[used]
        for stream, step in waiting.items():
            self.add(stream, step | {"action": 0, "reward": 0, "is_first": True})

    @torch.no_grad()
    def state_fields(self, states: State, axes: int) -> dict[str, np.ndarray]:
        """States with that many leading `axes`, in the form that the model wants them kept in."""
        batch = next(iter(states.values())).shape[:axes]
        rows = self.model.to_replay(each(states, lambda x: x.flatten(0, axes - 1)))
        rows = each(rows, lambda x: x.float() if x.dtype == torch.bfloat16 else x)  # which NumPy lacks
        return {f"state/{name}": x.unflatten(0, batch).numpy(force=True) for name, x in rows.items()}

    def store_states(self, slots: Slots, states: State, only: np.ndarray | None = None) -> None:
        """`only` marks the slots to write, by default all."""
        values = self.state_fields(states, axes=slots[1].ndim)
        if only is not None and not only.all():
            slots = np.broadcast_to(slots[0], only.shape)[only], slots[1][only]
            values = {name: value[only] for name, value in values.items()}
        self._write(slots, values)

    def refresh(self, drawn: Drawn, states: State) -> None:
        """Store the states that an update found. A slot that was written since may hold another step by now."""
        self.store_states(drawn.slots, states, (self.written[drawn.slots] <= drawn.clock) & drawn.worth_storing)

    def observations(self, slots: Slots) -> Packed:
        return Packed({name: self._read(f"obs/{name}", slots) for name in self.model.observations.shapes})

    def spread(self, count: int, oldest: int | None = None) -> Packed:
        """About that many observations, from all over, or from that many `oldest` steps of each stream."""
        streams, positions = self.slots(self.oldest, np.minimum(self.added, self.oldest + (oldest or self.capacity)))
        spread = slice(None, None, max(1, len(streams) // count))
        return self.observations((streams[spread], positions[spread]))

    def decoded(self, packed: Packed) -> Packed:
        """Observations of replay, as an environment's are packed."""
        return self.model.codec.decode(packed) if self.model.codec else packed

    def masks(self, slots: Slots) -> Tensor | None:
        return self._read("mask", slots) if self.has_masks else None

    def can_sample(self, length: int) -> bool:
        return bool(self.added.max() >= length)

    def sample(self, size: int, length: int) -> Drawn:
        """Sequences not yet trained on come first, and the rest are uniform. They run across episode ends."""
        return self.sequences(*self.uniform(size, length), length)

    def uniform(self, size: int, length: int, lowest: np.ndarray | None = None, end: np.ndarray | None = None) -> Slots:
        """The streams and first steps of sequences, by default from all that there are."""
        lowest = self.lowest if lowest is None else lowest
        counts = np.maximum((self.added if end is None else end) - length + 1 - lowest, 0)
        draws = self.random.integers(counts.sum(), size=size)
        streams = np.searchsorted(counts.cumsum(), draws, side="right")
        return streams, lowest[streams] + draws - (counts.cumsum() - counts)[streams]

    def sequences(self, streams: np.ndarray, starts: np.ndarray, length: int) -> Drawn:
        """Those that begin at `starts`, after any not yet trained on have been written over the first of them."""
        self.fresh = np.maximum(self.fresh, self.lowest)
        for row in range(len(streams)):
            stream = (self.added - self.fresh).argmax()
            if self.added[stream] - self.fresh[stream] < length:
                break
            streams[row], starts[row] = stream, self.fresh[stream]
            self.fresh[stream] += length
        slots = streams[:, None], (starts[:, None] + np.arange(length)) % self.capacity
        return self.draw(slots, start=(streams, (starts - 1) % self.capacity))

    def draw(self, slots: Slots, start: Slots) -> Drawn:
        """The batch of these `slots`, which starts from the states that are stored at `start`."""
        batch = self.steps(slots)._replace(observation=self.observations(slots), start=self.stored_states(start))
        return Drawn(batch, slots, self.clock)

    def steps(self, slots: Slots) -> Batch:
        """Without observations or states."""
        fields: Any = {x: self._read(x, slots) for x in ("action", "reward", "is_first", "is_last", "is_terminal")}
        return Batch(Packed(), **fields, start={}, mask=self.masks(slots))

    def state_dict(self) -> dict[str, Any]:
        """All but the `arrays`, which are saved in increments."""
        state = {"capacity": self.capacity, "added": self.added.tolist(), "fresh": self.fresh.tolist()}
        state |= {"clock": self.clock, "random": self.random.bit_generator.state}
        recorded = [(digest, *place) for digest, place in self.recorded.items()]
        return state | ({"recorded": np.array(recorded)} if recorded else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["capacity"] > self.capacity:
            self.grow(state["capacity"])
        if state["capacity"] != self.capacity:
            raise ValueError(f"The saved replay holds {state['capacity']} steps a stream, not {self.capacity}.")
        self.added, self.fresh, self.clock = np.array(state["added"]), np.array(state["fresh"]), state["clock"]
        self.random.bit_generator.state = state["random"]
        recorded = state["recorded"].tolist() if "recorded" in state else []
        self.recorded = {digest: (stream, first) for digest, stream, first in recorded}

    def stored_states(self, slots: Slots) -> State:
        stored = {name.removeprefix("state/"): self._read(name, slots) for name in self.states}
        return self.model.from_replay(stored) | self.model.state_from_steps(self, slots)

    def _write(self, slots: Slots, values: Mapping[str, Any]) -> None:
        self.clock += 1
        self.written[slots] = self.clock
        for name, value in values.items():
            self.arrays[name][slots] = value

    def _read(self, name: str, slots: Slots) -> Tensor:
        return self.send(self.arrays[name][slots])

    def send(self, array: np.ndarray) -> Tensor:
        values = torch.from_numpy(array)
        if self.device.type == "cuda":  # only a copy from pinned memory lets the host go on meanwhile
            values = values.pin_memory()
        return values.to(self.device, non_blocking=True)


def _zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Pages that take memory only once they are written. Those of `np.zeros` may come from the heap, and all count."""
    pages = mmap.mmap(-1, max(1, math.prod(shape) * np.dtype(dtype).itemsize), access=mmap.ACCESS_COPY)
    return np.ndarray(shape, dtype, pages)

"""Random nested spaces: the same answers as Gymnasium, exact round trips, and batches that equal their rows."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, OneOf, Sequence, Text, Tuple, utils
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.spaces import flat_leaves, flatdim, flatten, flatten_space, unflatten

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")  # from Gymnasium's flatten_space of a OneOf
seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
integer_dtypes = st.sampled_from([np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint32])


@st.composite
def choices(draw):
    dtype, shape = draw(integer_dtypes), draw(shapes)
    first = draw(st.integers(0 if np.dtype(dtype).kind == "u" else -5, 5))
    if not shape:
        return Discrete(draw(st.integers(1, 6)), start=first, dtype=dtype)
    steps = np.arange(np.prod(shape)).reshape(shape)
    return MultiDiscrete(steps % 4 + 1, dtype=dtype, start=first + steps % 3)


array_leaves = st.one_of(
    choices(),
    st.builds(Box, st.just(-2), st.just(3), shapes, st.sampled_from([np.float16, np.float32, np.float64])),
    st.builds(Box, st.just(1), st.just(100), shapes, integer_dtypes),
    st.builds(Box, st.just(0), st.just(1), shapes, st.just(bool)),
    st.builds(MultiBinary, shapes.filter(len)),
)
leaves = array_leaves | st.builds(Text, st.integers(1, 5), min_length=st.integers(0, 1))


def containers(inner):
    items = st.dictionaries(st.sampled_from("zyxab"), inner, min_size=1, max_size=3)
    return st.builds(Tuple, st.lists(inner, min_size=1, max_size=3)) | st.builds(Dict, items, sort_keys=st.booleans())


array_spaces = st.recursive(array_leaves, containers, max_leaves=6)
vector_spaces = st.recursive(
    leaves, lambda inner: containers(inner) | st.builds(OneOf, st.lists(inner, min_size=1, max_size=3)), max_leaves=6
)
ragged_spaces = st.recursive(
    st.builds(Sequence, vector_spaces, stack=st.booleans())
    | st.builds(Graph, array_spaces, st.none() | array_spaces)
    | leaves,
    lambda inner: containers(inner) | st.builds(Sequence, inner),
    max_leaves=3,
)
seeds = st.integers(0, 1000)


def sample(space, seed):
    space.seed(seed)
    return space.sample()


def stack(space, points):
    return concatenate(space, points, create_empty_array(space, len(points)))


def convert(x, function):
    if isinstance(x, dict):
        return {key: convert(part, function) for key, part in x.items()}
    return tuple(convert(part, function) for part in x) if isinstance(x, tuple) else function(x)


def assert_same(ours, theirs):
    def unbox(leaf):  # Gymnasium samples a Box of shape () as a scalar, but unflattens it to an array
        return leaf[()] if isinstance(leaf, np.ndarray) else leaf

    assert data_equivalence(convert(ours, unbox), convert(theirs, unbox), exact=True), (ours, theirs)


@seeded
@given(vector_spaces | ragged_spaces, seeds)
def test_points_match_gymnasium_and_come_back(space, seed):
    x = sample(space, seed)
    flat = flatten(space, x)
    assert data_equivalence(flat, utils.flatten(space, x), exact=True)
    assert_same(unflatten(space, flat), x)
    assert_same(unflatten(space, flat, nearest=True), x)
    assert flatten_space(space) == utils.flatten_space(space)
    assert flat in flatten_space(space)


@seeded
@given(vector_spaces, seeds)
def test_leaves_tile_the_vector(space, seed):
    x = sample(space, seed)
    flat, stop = flatten(space, x), 0
    for leaf in flat_leaves(space):
        part = x
        for key in leaf.path:
            part = part[key]
        assert leaf.slice.start == stop
        np.testing.assert_array_equal(flat[leaf.slice], utils.flatten(leaf.space, part))
        stop = leaf.slice.stop
    assert stop == flatdim(space) == utils.flatdim(space)


@seeded
@given(vector_spaces, st.integers(1, 4), seeds)
def test_a_batch_is_its_rows(space, count, seed):
    points = [sample(space, seed + index) for index in range(count)]
    batch = stack(space, points)
    flat = flatten(space, batch)
    assert_same(flat, np.stack([utils.flatten(space, point) for point in points]))
    assert_same(unflatten(space, flat), batch)


@seeded
@given(array_spaces, st.sampled_from([(0,), (1,), (2, 3), (2, 0, 3)]), seeds)
def test_tensors_match_arrays_with_any_batch_axes(space, axes, seed):
    batch = convert(sample(space, seed), lambda leaf: np.broadcast_to(leaf, axes + leaf.shape))
    flat = flatten(space, batch)
    assert flat.shape == (*axes, flatdim(space))
    flat_tensor = flatten(space, convert(batch, torch.tensor))
    assert_same(flat_tensor.numpy(), flat)
    assert_same(convert(unflatten(space, flat_tensor), torch.Tensor.numpy), batch)


@seeded
@given(vector_spaces, seeds)
def test_nearest_turns_any_network_output_into_a_point(space, seed):
    noise = np.random.default_rng(seed).normal(0, 300, flatdim(space)).astype(np.float32)
    point = unflatten(space, noise, nearest=True)
    assert point in space
    assert_same(flatten(space, point), np.asarray(flatten(space, unflatten(space, torch.tensor(noise), nearest=True))))

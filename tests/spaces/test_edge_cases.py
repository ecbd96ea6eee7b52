"""Input that is easy to get silently wrong."""

import re
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
import torch
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    GraphInstance,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Text,
    Tuple,
)
from numpy.testing import assert_array_equal

from workbench.spaces import flat_leaves, flatdim, flatten, flatten_space, unflatten

PAIR = Box(0, 1, (2,))
BYTES = Box(0, 255, (2,), np.uint8)
LONG = Box(0, 2**62, (1,), np.int64)
TWO = Dict(a=PAIR, b=PAIR)
EITHER = OneOf([Discrete(2), PAIR])
GRAPH = Graph(PAIR, Discrete(2))
NODES = np.zeros((2, 2), np.float32)


@pytest.mark.parametrize(
    ("space", "x", "message"),
    [
        (Discrete(4), -1, "from 0 to 3, got -1"),
        (Discrete(4), 4, "from 0 to 3, got 4"),
        (Discrete(4), 1.5, "whole numbers"),
        (Discrete(4), 2**70, "real numbers"),
        (Discrete(4), torch.tensor([0, 4]), "got 4 at index [1]"),
        (Discrete(4, start=1), 0, "from 1 to 4, got 0"),
        (Discrete(4, dtype=np.uint8), 257, "uint8"),
        (MultiDiscrete([3, 3]), [3, 1], "from 0 to 2, got 3 at index [0]"),
        (MultiDiscrete([3, 2]), np.array([2, 2]), "from 0 to 1, got 2 at index [1]"),
        (MultiDiscrete([3, 3]), 1, "expected shape (2,)"),
        (MultiDiscrete([100], np.int8, start=[-100]), [127], "from -100 to -1"),
        (MultiBinary(2), [0, 2], "0 or 1, got 2"),
        (MultiBinary(2), [-1, 0], "0 or 1, got -1"),
        (BYTES, np.array([300, -1]), "got 300"),
        (BYTES, np.array([0.4, 0.9]), "got 0.4"),
        (BYTES, [0.0, np.nan], "got nan"),
        (BYTES, torch.tensor([1.0, 256.0]), "got 256"),
        (LONG, np.array([2.0**63]), "int64"),
        (LONG, np.array([2**63], np.uint64), "int64"),
        (PAIR, None, "got None"),
        (PAIR, [1.0, None], "real numbers"),
        (PAIR, ["1", "2"], "real numbers"),
        (PAIR, [1j, 0], "real numbers"),
        (PAIR, np.ma.array([1, 2], mask=[0, 1]), "masked"),
        (PAIR, [[1, 2], [3]], "rectangular"),
        (PAIR, [1e300, 0], "float32 can hold"),
        (PAIR, torch.tensor([1e300, 0], dtype=torch.float64), "float32 can hold"),
        (Box(0, 1, (2, 3)), np.zeros((3, 2)), "got shape (3, 2)"),
        (TWO, {"a": [1, 2, 3], "b": [4]}, "['a']: expected shape (2,)"),
        (TWO, {"a": np.zeros((3, 2)), "b": np.zeros((1, 2))}, "(3,) for ['a'] and (1,) for ['b']"),
        (TWO, {"a": [1, 2]}, "missing: ['b']"),
        (TWO, defaultdict(lambda: [0, 0]), "missing: ['a', 'b']"),
        (TWO, {"a": [1, 2], "b": [1, 2], "c": 0}, "extra: ['c']"),
        (TWO, None, "expected a mapping"),
        (TWO, {"a": torch.zeros(2), "b": torch.zeros(2, device="meta")}, "one device"),
        (Tuple([PAIR, PAIR]), ([1, 2],), "length 2"),
        (Dict(arm=Tuple([PAIR, Discrete(2)])), {"arm": ([0, 0], 2)}, "['arm'][1]: expected a value from 0 to 1"),
        (Tuple([Tuple([LONG]), PAIR]), (([2**53 + 1],), [0, 0]), "[0][0]: expected integers that the flat dtype"),
        (Tuple([LONG, PAIR]), (torch.tensor([2**53 + 1]), [0, 0]), "flat dtype"),
        (OneOf([LONG, PAIR]), (0, [2**53 + 1]), "flat dtype"),
        (Text(3), "abcd", "1 to 3 characters"),
        (Text(3), "", "1 to 3 characters"),
        (Text(3), "a!", "['!']"),
        (Text(3), None, "got None"),
        (EITHER, (-1, [0, 0]), "index from 0 to 1"),
        (EITHER, (0, 2), "[0]: expected a value from 0 to 1"),
        (EITHER, (0, [0, 1]), "got a batch"),
        (EITHER, 0, "pair"),
        (Dict(s=Sequence(Discrete(2))), {"s": (0, 5)}, "['s'][1]"),
        (Sequence(Text(1)), "ab", "tuple of items"),
        (Sequence(Text(2), stack=True), "ab", "stack of items"),
        (Sequence(Sequence(PAIR), stack=True), (([0, 0],),), "fixed length"),
        (Sequence(PAIR, stack=True), [0, 0], "one axis"),
        (GRAPH, NODES, "GraphInstance"),
        (GRAPH, GraphInstance(NODES, [0], None), "['edge_links']"),
        (GRAPH, GraphInstance(NODES, [0], [[0, 2]]), "node numbers below 2"),
        (GRAPH, GraphInstance(NODES, [0, 1], [[0, 1]]), "one row for each edge"),
        (Graph(PAIR, None), GraphInstance(NODES, [0], [[0, 1]]), "no edge_space"),
    ],
)
def test_flatten_refuses(space, x, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        flatten(space, x)


@pytest.mark.parametrize("as_values", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("space", "flat", "nearest"),
    [
        (Discrete(3), [0.1, 0.2, 0.7], 2),
        (Discrete(3), [0, 1, 1], 1),
        (Discrete(3), [0, 0, 0], 0),
        (Discrete(3, start=-1), [-np.inf, -5.0, -2.0], 1),
        (MultiDiscrete([3, 3]), [1, 1, 0, 0, 0, 0], [0, 0]),
        (Box(0, 9, (1,), np.int32), [2.9999], [3]),
        (BYTES, [-3.0, 300.0], [0, 255]),
        (Box(-np.inf, np.inf, (2,), np.int64), [-1e30, np.inf], [-(2**63), 2**63 - 1]),
        (MultiBinary(2), [0.9, 0.1], [1, 0]),
        (Box(0, 1, (2,), bool), [0.1, 7.0], [False, True]),
        (Text(3, charset="ab"), [0, 2, 1], "ab"),
        (Text(3, charset="ab"), [2, 2, 2], "b"),
        (Text(3, charset="ab"), [-1, 0.9, 9], "ab"),
        (OneOf([Discrete(2), Discrete(2)]), [-1, 0, 1], (0, 1)),
    ],
)
def test_only_nearest_decodes_what_flatten_could_not_have_made(space, flat, nearest, as_values):
    with pytest.raises(ValueError):
        unflatten(space, as_values(flat))
    assert_array_equal(unflatten(space, as_values(flat), nearest=True), nearest)


@pytest.mark.parametrize("nearest", [False, True])
@pytest.mark.parametrize("space", [Discrete(3), MultiDiscrete([3, 3]), PAIR, BYTES, TWO, Text(2), EITHER, Dict()])
def test_unflatten_refuses_a_wrong_length(space, nearest):
    with pytest.raises(ValueError, match="expected shape"):
        unflatten(space, np.eye(5)[4], nearest=nearest)


@pytest.mark.parametrize("space", [Discrete(2), PAIR, BYTES, MultiBinary(2), Text(2)])
def test_nan_has_no_nearest_point(space):
    with pytest.raises(ValueError, match="(?i)nan"):
        unflatten(space, [1, np.nan], nearest=True)


def test_a_box_may_be_overstepped_until_nearest_clips_it():
    assert flatten(PAIR, [7.0, -np.inf]).tolist() == unflatten(PAIR, [7.0, -np.inf]).tolist() == [7, -np.inf]
    assert unflatten(PAIR, [7.0, -np.inf], nearest=True).tolist() == [1, 0]


def test_lists_are_points_or_batches():
    assert flatten(Discrete(4), [0, 2]).tolist() == [[1, 0, 0, 0], [0, 0, 1, 0]]
    assert flatten(MultiDiscrete([3, 3], start=[1, 1]), [1, 1]).tolist() == [1, 0, 0, 1, 0, 0]
    assert flatten(PAIR, np.zeros((4, 2))).shape == (4, 2)


@pytest.mark.parametrize(
    ("space", "x", "ones"),
    [
        (MultiDiscrete([90] * 3, np.int8), [3, 4, 5], [3, 94, 185]),
        (MultiDiscrete([90] * 3, np.int8), np.array([3, 4, 5], np.int8), [3, 94, 185]),
        (Discrete(np.int64(200), start=-100, dtype=np.int8), 99, [199]),
        (MultiDiscrete([2, 3], np.uint64), [1, 2], [1, 4]),
        (MultiDiscrete([2, 3], np.uint64, start=[2**63, 0]), [2**63 + 1, 2], [1, 4]),
        (Discrete(3, start=2**63 - 3), 2**63 - 1, [2]),
    ],
)
def test_one_hots_do_not_overflow_their_dtype(space, x, ones):
    flat = flatten(space, x)
    assert np.flatnonzero(flat).tolist() == ones
    assert flat in flatten_space(space)
    assert unflatten(space, flat).tolist() == np.array(x, object).tolist()


def test_large_integers_pass_when_they_are_exact():
    assert flatten(Tuple([LONG, PAIR]), ([2**60], [0, 0]))[0] == 2**60
    assert flatten(Tuple([LONG, Discrete(1)]), ([2**53 + 1], 0)).tolist() == [2**53 + 1, 1]


@pytest.mark.parametrize(("space", "x"), [(Dict(), {}), (Tuple([]), ()), (Dict(a=Tuple([Dict()])), {"a": ({},)})])
def test_empty_containers_have_length_zero(space, x):
    assert flatten(space, x).shape == flatten_space(space).shape == (flatdim(space),) == (0,)
    assert unflatten(space, np.zeros(0)) == x
    beside = Tuple([space, BYTES])
    flat = flatten(beside, (x, np.ones((3, 2))))
    assert (flat.shape, flat.dtype, flatten_space(beside).dtype) == ((3, 2), np.uint8, np.uint8)
    either = OneOf([space, Box(5, 6, (2,), np.uint8)])
    assert flatten(either, (0, x)) in flatten_space(either)
    assert unflatten(either, flatten(either, (0, x))) == (0, x)


@pytest.mark.parametrize("space", [Text(3), EITHER])
def test_text_and_one_of_batch_as_nested_tuples(space):
    space.seed(0)
    batch = tuple(tuple(space.sample() for _ in range(3)) for _ in range(2))
    flat = flatten(space, batch)
    assert_array_equal(flat, [[flatten(space, point) for point in points] for points in batch])
    assert_array_equal(flatten(space, unflatten(space, flat)), flat)
    assert flatten(space, ()).shape == (0, flatdim(space))
    assert unflatten(space, flat[:, :0]) == ((), ())


def test_empty_sequences_and_graphs():
    assert flatten(Sequence(PAIR), ()) == ()
    for item in (PAIR, Text(2)):
        space = Sequence(item, stack=True)
        assert flatten(space, ()).shape == (0, 2)
        assert len(unflatten(space, np.zeros((0, 2)))) == 0
    flat = flatten(GRAPH, GraphInstance(NODES[:0], np.zeros(0, int), np.zeros((0, 2), int)))
    assert flat.nodes.shape == flat.edges.shape == (0, 2)
    assert unflatten(GRAPH, flat).edges.shape == (0,)


def test_text_beside_floats_comes_back():
    space = Dict(name=Text(4), position=PAIR)
    assert unflatten(space, flatten(space, {"name": "ab", "position": [0.5, 0]}))["name"] == "ab"


def test_equal_dicts_each_follow_their_own_order():
    ordered, typed = Dict({"z": PAIR, "a": Discrete(3)}), Dict(z=PAIR, a=Discrete(3))
    x = {"a": 0, "z": [7, 8]}
    assert flatten(ordered, x).tolist() == [1, 0, 0, 7, 8]
    assert flatten(typed, x).tolist() == [7, 8, 1, 0, 0]
    assert [(leaf.label, leaf.slice) for leaf in flat_leaves(typed)] == [("z", slice(0, 2)), ("a", slice(2, 5))]


def test_labels_tell_dotted_keys_from_nesting():
    space = Dict({"a.b": PAIR, "a": Dict(b=Tuple([PAIR]))})
    assert [leaf.label for leaf in flat_leaves(space)] == ["a.b.0", "'a.b'"]
    assert flat_leaves(PAIR)[0].label == "value"


@pytest.mark.parametrize("call", [flatdim, flat_leaves])
@pytest.mark.parametrize("ragged", [Sequence(PAIR), GRAPH])
def test_a_ragged_part_is_named_where_one_vector_is_needed(call, ragged):
    with pytest.raises(ValueError, match=re.escape("['arm'][1]: expected a space of fixed length")):
        call(Dict(arm=Tuple([PAIR, ragged])))


@pytest.mark.parametrize("wrap", [lambda s: Dict(a=s), lambda s: Tuple([s]), lambda s: OneOf([s]), Sequence])
def test_absurd_nesting_is_refused(wrap):
    space = PAIR
    for _ in range(5000):
        space = wrap(space)
    for call in (flatten_space, flat_leaves, lambda s: flatten(s, ()), lambda s: unflatten(s, ())):
        with pytest.raises(ValueError, match="at most 64 deep"):
            call(space)


@pytest.mark.parametrize("as_values", [np.array, torch.tensor])
@pytest.mark.parametrize("space", [PAIR, BYTES, MultiBinary(2), Tuple([PAIR])])
def test_results_never_share_memory_with_the_input(space, as_values):
    values = as_values(np.ones(2, flatten_space(space).dtype))
    if isinstance(space, Tuple):
        results = [flatten(space, (values,)), *unflatten(space, values)]
    else:
        results = [flatten(space, values), unflatten(space, values), unflatten(space, values, nearest=True)]
    for result in results:
        result[:] = 0
    assert values.tolist() == [1, 1]


def test_a_nested_image_batch_is_copied_once():
    space = Dict(a=Dict(b=Tuple([Box(0, 255, (64, 64, 3), np.uint8)])), c=PAIR)
    x = {"a": {"b": (np.zeros((64, 64, 64, 3), np.uint8),)}, "c": np.zeros((64, 2), np.float32)}
    tracemalloc.start()
    flat = flatten(space, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.05 * flat.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("nearest", [False, True])
def test_gradients_pass_through_boxes(dtype, nearest):
    space = Dict(choice=Discrete(2), position=PAIR)
    position = torch.full((3, 2), 0.5, dtype=dtype, requires_grad=True)
    flat = flatten(space, {"choice": np.array([0, 1, 1]), "position": position})
    point = unflatten(space, flat.to(dtype), nearest=nearest)
    (point["position"] * torch.tensor([2, 3])).sum().backward()
    assert position.grad.tolist() == [[2, 3]] * 3
    assert point["choice"].tolist() == [0, 1, 1]


def test_arrays_join_a_tensor_on_its_device():
    flat = flatten(TWO, {"a": torch.zeros(2, device="meta"), "b": np.zeros(2, np.float32)[::-1]})
    assert flat.device.type == unflatten(TWO, flat)["b"].device.type == "meta"

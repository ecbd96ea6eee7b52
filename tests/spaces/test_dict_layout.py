import re
from collections import OrderedDict, defaultdict
from types import MappingProxyType

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence
from numpy.testing import assert_array_equal

from workbench.spaces import (
    CENTRAL_STATE_FEATURE_RANKS,
    CENTRAL_STATE_KEYS,
    POLICY_OBS_FEATURE_RANKS,
    POLICY_OBS_KEYS,
    DictLayout,
    flat_obs_dim,
    flat_obs_space,
    flat_state_space,
    flatten_obs_dict,
    flatten_state_dict,
)

OBS = {"gat": [8], "others": [[6, 7]], "reconfiguration": [9], "tasks": [[2, 3], [4, 5]], "ego": [0, 1]}
POLICY = DictLayout(POLICY_OBS_KEYS, POLICY_OBS_FEATURE_RANKS, optional=("gat",))


def boxes(batch=(), **shapes):
    return Dict({key: Box(-1, 1, batch + shape) for key, shape in shapes.items()}, seed=0)


@pytest.mark.parametrize("mapping", [dict, OrderedDict, MappingProxyType])
def test_keys_are_joined_in_the_layouts_order(mapping):
    assert_array_equal(flatten_obs_dict(mapping(OBS)), np.arange(9, dtype=np.float32), strict=True)
    state = {"focal": [[5]], "global": [4], "tasks": [[2], [3]], "agents": [[0, 1]], "note": "left out"}
    assert_array_equal(flatten_state_dict(mapping(state)), np.arange(6, dtype=np.float32), strict=True)


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
@pytest.mark.parametrize("others", [0, 2])
@pytest.mark.parametrize("extra", [{}, {"gat": (6,)}, {"reconfiguration": (7,)}, {"gat": (6,), "mask": (2,)}])
def test_lengths_agree_and_values_come_back(batch, others, extra):
    space = boxes(batch, ego=(5,), tasks=(3, 2), others=(others, 4), **extra)
    obs = space.sample()
    flat, length = flatten_obs_dict(obs), 11 + 4 * others + 6 * ("gat" in extra)
    assert flat.shape == (*batch, length)
    assert flat_obs_dim(space) == length
    assert flat_obs_space(space) == Box(-np.inf, np.inf, flat.shape, np.float32)
    back = POLICY.unflatten(space, flat)
    assert set(back) == set(obs) - {"reconfiguration", "mask"}
    for key, value in back.items():
        assert_array_equal(value, obs[key], strict=True)
        assert not np.shares_memory(value, flat)


def test_the_state_space_holds_the_flat_state():
    space = boxes(**{key: (3,) * CENTRAL_STATE_FEATURE_RANKS[key] for key in CENTRAL_STATE_KEYS})
    assert flat_state_space(space).shape == (30,)
    assert flatten_state_dict(space.sample()) in flat_state_space(space)


def test_a_dict_subclass_is_a_dict():
    class Observation(Dict):
        pass

    assert flat_obs_dim(Observation(boxes(ego=(1,), tasks=(2, 2), others=(1, 3)).spaces)) == 8


def test_other_input_passes_through():
    array, box = np.zeros((2, 3)), Box(0, 1, (2, 3))
    assert flatten_obs_dict(array) is flatten_state_dict(array) is array
    assert flat_obs_space(box) is flat_state_space(box) is box
    assert flat_obs_dim(box) == 6


def test_a_missing_key_is_named():
    with pytest.raises(KeyError, match=re.escape("missing ['tasks']")):
        flatten_obs_dict(defaultdict(list, ego=[0], others=[[0]]))
    with pytest.raises(KeyError, match=re.escape("missing ['tasks']")):
        flat_obs_dim(boxes(ego=(1,), others=(1, 1)))


@pytest.mark.parametrize("odd", [Discrete(3), MultiDiscrete([2, 2]), Sequence(Discrete(2)), Dict()])
@pytest.mark.parametrize("call", [flat_obs_dim, flat_obs_space])
def test_a_space_that_is_not_features_points_to_flatten(call, odd):
    with pytest.raises(TypeError, match=r"\['ego'\].*use flatten"):
        call(Dict(ego=odd, **boxes(tasks=(1, 1), others=(1, 1))))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ego": 2}, TypeError, "use flatten"),
        ({"ego": None}, ValueError, "['ego']: expected real numbers"),
        ({"ego": [1e300]}, ValueError, "float32"),
        ({"tasks": [1, 2]}, ValueError, "['tasks']: expected at least 2 feature axes"),
        ({"ego": [[0], [1]]}, ValueError, "(2,) for ['ego'] and () for ['tasks']"),
    ],
)
def test_bad_values_are_refused(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        flatten_obs_dict(OBS | change)


def test_one_tensor_makes_a_tensor_with_gradients():
    ego = torch.tensor([0.0, 1.0], dtype=torch.float64, requires_grad=True)
    flat = flatten_obs_dict(OBS | {"ego": ego})
    assert (flat.dtype, flat.tolist()) == (torch.float32, list(range(9)))
    (flat**2).sum().backward()
    assert ego.grad.tolist() == [0, 2]
    assert flatten_obs_dict(OBS | {"ego": torch.zeros(2, device="meta")}).device.type == "meta"


def test_users_declare_their_own_layout():
    layout = DictLayout(["map", "time"], {"map": 3, "time": 0})
    space = Dict(time=Box(0, 9, ()), map=MultiBinary((2, 1, 2)))
    flat = layout.flatten({"time": [7, 8], "map": np.ones((2, 2, 1, 2))})
    assert flat.tolist() == [[1, 1, 1, 1, 7], [1, 1, 1, 1, 8]]
    assert [(leaf.label, leaf.slice) for leaf in layout.flat_leaves(space)] == [
        ("map", slice(0, 4)),
        ("time", slice(4, 5)),
    ]
    assert_array_equal(layout.unflatten(space, flat)["map"], np.ones((2, 2, 1, 2), np.int8), strict=True)
    with pytest.raises(ValueError, match=re.escape("expected shape (5,)")):
        layout.unflatten(space, np.zeros(6))


@pytest.mark.parametrize(("keys", "ranks"), [("a", {"a": 1}), (["a", "a"], {"a": 1}), (["a"], {}), (["a"], {"a": -1})])
def test_a_bad_layout_is_refused(keys, ranks):
    with pytest.raises(ValueError, match="expected"):
        DictLayout(keys, ranks)

"""Users' own spaces."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Space, Tuple, utils

import workbench.spaces as ours


def register_complex(module, base=Space):
    """Register a new space of complex numbers with the four dispatchers of `module`."""

    class Complex(base):
        pass

    module.flatdim.register(Complex, lambda space: 2)
    module.flatten_space.register(Complex, lambda space: Box(-9, 9, (2,)))
    module.flatten.register(Complex, lambda space, x: np.array([np.real(x), np.imag(x)], np.float32).ravel())

    @module.unflatten.register
    def _(space: Complex, flat):
        return complex(*flat)

    return Complex(0, 1) if base is Box else Complex()


@pytest.mark.parametrize("nearest", [False, True])
@pytest.mark.parametrize("base", [Space, Box, Dict])
@pytest.mark.parametrize("module", [ours, utils])
def test_a_registered_space_works_alone_and_nested(module, base, nearest):
    leaf = register_complex(module, base)
    assert ours.unflatten(leaf, ours.flatten(leaf, 1 + 2j), nearest=nearest) == 1 + 2j
    space = Dict(pair=Tuple([Discrete(2), leaf]))
    flat = ours.flatten(space, {"pair": (1, 3 + 4j)})
    assert flat.tolist() == [0, 1, 3, 4]
    assert flat in ours.flatten_space(space)
    assert ours.unflatten(space, flat, nearest) == {"pair": (1, 3 + 4j)}
    assert ours.flat_leaves(space)[1].slice == slice(2, 4)


def test_nearest_reaches_a_function_that_takes_it():
    leaf = register_complex(ours)
    ours.unflatten.register(type(leaf), lambda space, flat, nearest: nearest)
    assert ours.unflatten(Tuple([leaf]), [0, 0], nearest=True) == (True,)
    assert ours.unflatten(Tuple([leaf]), [0, 0]) == (False,)


def test_a_gymnasium_registration_is_not_trusted_with_batches():
    leaf = register_complex(utils)
    with pytest.raises(ValueError, match="to take batches"):
        ours.flatten(leaf, np.array([1j, 2j]))
    assert ours.unflatten(leaf, np.eye(2)) == (1, 1j)


def test_a_plain_subclass_inherits():
    class Buttons(Discrete):
        pass

    class Pad(Dict):
        pass

    assert ours.flatten(Pad(a=Buttons(2)), {"a": [1, 0]}).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    "call",
    [ours.flatdim, ours.flatten_space, lambda s: ours.flatten(s, {"odd": 0}), lambda s: ours.unflatten(s, [0])],
)
def test_an_unknown_space_says_how_to_register_it(call):
    with pytest.raises(NotImplementedError, match=r"register\(Space\)"):
        call(Space())
    with pytest.raises(NotImplementedError, match=r"\['odd'\]"):
        call(Dict(odd=Space()))

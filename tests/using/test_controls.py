import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from tests.common import tiny
from workbench.using.controls import Controls


def test_any_action_goes_to_settings_and_back():
    space = spaces.Dict(
        z=spaces.Box(np.float32([0, -4]), np.float32([1, 4])),
        a=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3], start=[5, -1])]),
    )
    controls = Controls(tiny(lambda: gym.wrappers.TransformAction(gym.make("CartPole-v1"), lambda _: 0, space)))
    assert [control.name for control in controls] == ["a/0[0]", "a/0[1]", "a/1[0]", "a/1[1]", "z[0]", "z[1]"]
    action = dict(z=np.float32([0.25, -2]), a=(np.int8([1, 0]), np.array([6, -1])))
    settings = controls.settings(action)
    assert controls.label(settings) == "1, 0, 6, -1, 0.25, -2"
    assert data_equivalence(controls.actions(settings), action)


@pytest.mark.parametrize(
    ("env", "presses"),
    [
        ("pong", {(): "NOOP", ("ArrowUp",): "RIGHT", ("ArrowDown", " "): "LEFTFIRE", ("1",): "FIRE", ("9",): "NOOP"}),
        ("ms_pacman", {("ArrowUp",): "UP", ("ArrowDown", "ArrowLeft", " "): "DOWNLEFT"}),
        ("MountainCar-v0", {("ArrowRight",): "2", ("ArrowLeft", "ArrowRight"): "0", ("1",): "1"}),
        ("Pendulum-v1", {(): "0", ("ArrowLeft",): "-2", ("ArrowRight", "ArrowUp"): "2"}),
    ],
)
def test_keys(env, presses):
    controls = Controls(tiny(env))
    assert {keys: controls.label(controls.pressed(keys, [0])) for keys in presses} == presses


def test_sequences_as_text():
    (stick,), (torque,) = Controls(tiny("pong")), Controls(tiny("Pendulum-v1"))
    assert stick.read("left*2, NOOP RIGHT", 5) == [3, 3, 0, 2, 2]
    assert stick.write([3, 3, 0]) == "LEFT*2 NOOP"
    assert torque.read("-2 0.5*99999999999", 3) == [-2, 0.5, 0.5]
    for control, text, message in [
        (stick, "LFET", "Did you mean 'LEFT'"),
        (stick, "", "The choices are: NOOP"),
        (stick, "LEFT*0", "To repeat"),
        (torque, "3", "from -2 to 2, not '3'"),
        (torque, "nan", "from -2 to 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            control.read(text, 3)

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest

from tests.common import tiny
from workbench.envs import make_env, resolve_name

WITHOUT_PACKAGES = """
import json, sys
sys.modules.update(dict.fromkeys(["minigrid", "minatar", "crafter", "mujoco", "Box2D", "dm_control", "pygame"]))
from workbench.envs import make_env
messages = {}
for name in sys.argv[1:]:
    try:
        make_env(name, pixels=True).reset()
    except ImportError as error:
        messages[name] = str(error)
print(json.dumps(messages))
"""


@pytest.mark.slow
def test_a_missing_package_is_named_as_pip_knows_it():
    packages = {
        "MiniGrid-Empty-5x5-v0": "minigrid",
        "BabyAI-GoToObj-v0": "minigrid",
        "MinAtar/Breakout-v1": "minatar",
        "CrafterReward-v1": "crafter",
        "dm_control/walker-walk-v0": '"shimmy[dm-control]"',
        "Hopper-v5": '"gymnasium[mujoco]"',
        "LunarLander-v3": '"gymnasium[box2d]"',
        "CartPole-v1": '"gymnasium[classic-control]"',
    }
    messages = json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_PACKAGES, *packages]))
    for name, package in packages.items():
        assert f"pip install {package}" in messages[name]


@pytest.mark.filterwarnings("error:.*Overriding")
def test_loose_names_in_families():
    assert resolve_name("minigrid empty 5x5") == "MiniGrid-Empty-5x5-v0"
    assert resolve_name("babyai-gotoobj") == "BabyAI-GoToObj-v0"
    assert resolve_name("minatar/breakout") == "MinAtar/Breakout-v1"
    assert resolve_name("breakout") == "ALE/Breakout-v5"
    with pytest.raises(ValueError, match="Did you mean.*MinAtar/Freeway-v1"):
        resolve_name("MinAtar/Freway-v1")
    with pytest.raises(ValueError, match="Did you mean CrafterReward-v1"):
        resolve_name("crafter")


def test_crafter_is_seeded_and_tells_death_from_its_step_limit():
    env = make_env("CrafterReward-v1", area=(16, 16), length=3)
    first = env.reset(seed=0)[0]
    assert [env.step(0)[2:4] for _ in range(3)] == [(False, False), (False, False), (False, True)]
    assert (env.reset()[0] != first).any()
    np.testing.assert_array_equal(env.reset(seed=0)[0], first)

    env = make_env("CrafterReward-v1", area=(16, 16))
    env.reset(seed=0)
    while not any(ending := env.step(0)[2:4]):  # an idle player starves, if nothing else
        pass
    assert ending == (True, False)


def test_deepmind_control_trains_across_episodes_and_is_evaluated():
    """Its `np_random` is a RandomState, not a Generator."""
    if not importlib.util.find_spec("dm_control"):
        pytest.skip("The dev extra has no dm_control from Python 3.13 on.")
    options = dict(action_repeat=2, max_episode_steps=7)
    exp = tiny("dm_control/reacher-easy-v0", env_options=options)
    exp.train(steps=21, progress=False)
    assert exp.metrics["length"].dropna().tolist() == [7, 7, 7]
    with pytest.warns(UserWarning, match="cut off"):
        assert len(exp.evaluate(2, max_steps=3)) == 2

"""MuJoCo's pictures as threads come and go. A process can use only one OpenGL backend, so this is run as a script."""

import functools
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np

import workbench as wb
from tests.common import tiny
from workbench.runs.folder import RunFolder

SMALL, WALKER = dict(width=32, height=32, default_camera_config={"lookat": np.zeros(3)}), "dm_control/walker-walk-v0"


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def drawn_as_it_is_made():
    env = gym.make("InvertedPendulum-v5", render_mode="rgb_array", **SMALL)
    return gym.wrappers.AddRenderObservation(env)


def frames(exp):
    return exp.trainer.replay.arrays["obs/observation"][0, :4]


def looking_changes_no_frame():
    makers = [
        lambda: tiny("InvertedPendulum-v5", pixels=True, env_options=SMALL),
        lambda: tiny(drawn_as_it_is_made),
        lambda: tiny(functools.cache(drawn_as_it_is_made)),  # it cannot be made again
        lambda: tiny("dm_control/cartpole-balance-v0", pixels=True),
    ]
    expected = []
    for make in makers:
        with make() as exp:
            exp.train(steps=1, progress=False)
            if len(expected) == 2:  # a look at that one ends its episode
                exp.record(1)
            exp.train(steps=2, progress=False)
            expected.append(frames(exp))
    together = [make() for make in makers]
    for exp in together:
        exp.train(steps=1, progress=False)
    for exp in together:
        assert np.ptp(exp.record(1).observations[-1]) > 50
        gc.collect()
        elsewhere(lambda exp=exp: exp.train(steps=1, progress=False))
    for exp, alone in zip(together, expected, strict=True):
        exp.train(steps=1, progress=False)
        assert np.ptp(alone[-1]) > 50
        np.testing.assert_array_equal(frames(exp), alone)
    elsewhere(together[0].close)
    del together, exp  # the others are only dropped
    gc.collect()
    assert not [thread for thread in threading.enumerate() if thread.name == "workbench-opengl"]


def cameras(folder):
    def first(**options):
        with wb.make_env(WALKER, pixels=True, **options) as env:
            return env.reset(seed=0)[0]

    with wb.make_env(WALKER, render_mode="rgb_array", render_kwargs=dict(camera_id=0, width=64, height=64)) as env:
        env.reset(seed=0)
        np.testing.assert_array_equal(first(), papers := env.render())
    tiny(WALKER, folder=folder, pixels=True).save()
    saved = RunFolder(folder)
    saved.commit(saved.index | {"format": 1, "counters": saved.index["counters"] | {"owed": 0}})
    free = first(render_kwargs=dict(camera_id=-1, width=320, height=240))
    assert (free != papers).any()
    for _ in "before a save in today's format", "and after":
        with tiny(WALKER, folder=folder, pixels=True) as exp:
            np.testing.assert_array_equal(exp.record(1).observations[0], free)
            exp.save()
    np.testing.assert_array_equal(wb.Experiment.load(folder).record(1).observations[0], free)


if __name__ == "__main__":
    looking_changes_no_frame()
    if sys.argv[1:]:
        cameras(sys.argv[1])
    left_open = tiny(WALKER, pixels=True) if sys.argv[1:] else tiny(drawn_as_it_is_made)
    left_open.train(steps=1, progress=False)

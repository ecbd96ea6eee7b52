"""Time `flatten` and `unflatten` beside Gymnasium's, in one run: python benchmarks/flatten.py"""

import timeit
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, utils
from gymnasium.vector.utils import batch_space, iterate

from workbench.spaces import flatten, unflatten

BATCH = 4096
ROBOT = Dict(
    arm=Tuple([Box(-1, 1, (7,)), Box(-1, 1, (3, 3)), Discrete(4)]),
    gears=MultiDiscrete([3, 4, 5]),
    sensors=Dict(contact=MultiBinary(6), range=Box(0, 10, (16,))),
    mode=Discrete(5, start=1),
)
CAMERA = Dict(head=Dict(image=Box(0, 255, (64, 64, 3), np.uint8)), lives=Box(0, 5, (1,), np.uint8))


def compare(name: str, ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int, calls: int = 1) -> None:
    """Print the best time of each. They take turns, so that a busy machine slows both alike."""
    times = [[timeit.timeit(call, number=calls) / calls for call in (ours, theirs)] for _ in range(rounds)]
    our_time, their_time = np.min(times, axis=0) * 1e6
    print(f"| {name} | {our_time:,.1f} µs | {their_time:,.1f} µs | {their_time / our_time:.2f}× |")


def memory_over_result(call: Callable[[], np.ndarray]) -> float:
    tracemalloc.start()
    size = call().nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / size


def main() -> None:
    batched = batch_space(ROBOT, BATCH)
    batched.seed(0)
    batch = batched.sample()
    points = list(iterate(batched, batch))
    flat = flatten(ROBOT, batch)
    np.testing.assert_array_equal(flat, [utils.flatten(ROBOT, point) for point in points])

    print("| call | workbench | Gymnasium | speed-up |\n|---|---|---|---|")
    compare("flatten, one point", lambda: flatten(ROBOT, points[0]), lambda: utils.flatten(ROBOT, points[0]), 400, 25)
    compare(f"flatten, {BATCH:,}", lambda: flatten(ROBOT, batch), lambda: [utils.flatten(ROBOT, x) for x in points], 10)
    compare("unflatten, one point", lambda: unflatten(ROBOT, flat[0]), lambda: utils.unflatten(ROBOT, flat[0]), 400, 25)
    compare(
        f"unflatten, {BATCH:,}", lambda: unflatten(ROBOT, flat), lambda: [utils.unflatten(ROBOT, x) for x in flat], 10
    )

    frames = {"head": {"image": np.ones((1024, 64, 64, 3), np.uint8)}, "lives": np.ones((1024, 1), np.uint8)}
    ratio = memory_over_result(lambda: flatten(CAMERA, frames))
    print(f"\nPeak memory for 1,024 images in a nested Dict: {ratio:.2f}× the result")


if __name__ == "__main__":
    main()

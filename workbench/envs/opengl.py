"""Environments that draw with OpenGL, whose context belongs to one thread and is lost if another takes its place."""

import atexit
import contextlib
import contextvars
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import gymnasium as gym

from workbench.envs.wrappers import layers

PACKAGES = {"mujoco", "dm_control", "OpenGL", "glfw", "pyglet", "moderngl"}


def needs_thread(env: Any) -> bool:
    """Whether it makes pictures off screen, holds an object of those packages, and has no thread yet."""
    if not isinstance(env, gym.Env) or any(isinstance(layer, OwnThread) for layer in layers(env)):
        return False
    if env.render_mode == "human" or (env.render_mode is None and not _has_picture(env.observation_space)):
        return False
    held = (type(value).__module__ for layer in layers(env) for value in vars(layer).values())
    return any(module.partition(".")[0] in PACKAGES for module in held)


class Thread:
    """Runs calls one at a time. Unlike an executor's thread, it still works in `atexit`, and never delays the exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="workbench-opengl", daemon=True)
        if sys.platform != "darwin":  # where only the main thread may make a context
            self._thread.start()

    def call(self, function: Callable[[], Any]) -> Any:
        if not self._thread.is_alive():
            return function()
        self._jobs.put((result := Future[Any](), contextvars.copy_context(), function))
        return result.result()

    def end(self, last: Callable[[], Any] = lambda: None) -> None:
        if self._thread is threading.current_thread():  # the garbage collector may run in any thread
            self._jobs.put((Future(), contextvars.copy_context(), last))
            self._jobs.put(None)
            return
        try:
            self.call(last)
        finally:
            self._jobs.put(None)
            if self._thread.is_alive():
                self._thread.join()

    def _serve(self) -> None:
        for result, context, function in iter(self._jobs.get, None):
            try:
                result.set_result(context.run(function))
            except BaseException as error:
                result.set_exception(error)
            del result, context, function  # which would keep the wrapper from being collected


class OwnThread(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Resets, steps, draws and closes `env` on a thread that does nothing else, whichever thread asks."""

    def __init__(self, env: gym.Env, thread: Thread | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self._thread = thread or Thread()
        self._close = weakref.finalize(self, self._thread.end, lambda: close(env))
        self._used: set[str] = set()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._call("reset", seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self._call("step", action)

    def render(self) -> Any:
        return self._call("render")

    def close(self) -> None:
        self._close()

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnThread, (self.env,)

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        on_main = threading.current_thread() is threading.main_thread()
        if sys.platform == "darwin" and not on_main and os.environ.get("MUJOCO_GL", "glfw") == "glfw":
            raise RuntimeError(
                "On macOS this environment can draw only on the main thread, and a panel trains on another. "
                "Call exp.train() in a cell instead."
            )

        def in_context() -> Any:
            for viewer in _viewers(self.env).values():
                viewer.make_context_current()
            return getattr(self.env, method)(*arguments, **keywords)

        result = self._thread.call(in_context)
        if method not in self._used:  # a new context of dm_control would free itself at exit, on the wrong thread
            self._used.add(method)
            atexit.register(_at_exit, self._close)
        return result


def _at_exit(closing: Callable[[], Any]) -> None:
    with contextlib.suppress(RuntimeError):  # under OSMesa, dm_control's own thread has ended by now
        closing()


def close(env: gym.Env) -> None:
    free_viewers(env)
    env.close()


def free_viewers(env: gym.Env) -> None:
    """Left to Gymnasium, MuJoCo's buffers are freed later in another context, and GLFW is shut down for all."""
    viewers = _viewers(env)
    while viewers:
        _, viewer = viewers.popitem()
        viewer.make_context_current()
        viewer.con.free()
        viewer.free()


def _viewers(env: gym.Env) -> dict[str, Any]:
    return getattr(vars(env.unwrapped).get("mujoco_renderer"), "_viewers", {})


def _has_picture(space: gym.Space) -> bool:
    spaces = [space]
    for one in spaces:  # which grows as it goes, as a space may be nested too deeply to recurse
        if isinstance(one, gym.spaces.Dict | gym.spaces.Tuple):
            spaces += one.values() if isinstance(one, gym.spaces.Dict) else one
    return any(sum(side >= 8 for side in one.shape or ()) > 1 for one in spaces)

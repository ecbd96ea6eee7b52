"""Random streams. Training has one and each look has another, so neither disturbs the other."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

_thread = threading.local()
_lock = threading.RLock()  # held by whichever thread runs a user's modules, or has borrowed the global generator


class Rng:
    """The package draws from `generator`. Random torch calls in a user's modules draw from `lent`."""

    def __init__(self, seed: int, device: torch.device | str = "cpu") -> None:
        self.generator = torch.Generator(device).manual_seed(seed)
        self.lent = torch.Generator(device).manual_seed(seed ^ 0x5BD1E995)
        self._names = {self.generator.device.type: self.generator, f"lent/{self.lent.device.type}": self.lent}

    @contextlib.contextmanager
    def active(self, own: Sequence[nn.Module] = (), training: bool = False, lend: bool = False) -> Iterator[None]:
        """Make this the stream of the calling thread.

        The one rule for threads is that a user's `own` modules run in one thread at a time. For that long they are in
        training or eval mode, and torch's global generator is `lent`. The package's modules need neither, unless a
        compiler has them draw from the global generator too, for which there is `lend`.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, _thread, "generator", getattr(_thread, "generator", None))
            _thread.generator = self.generator
            if own or lend:
                stack.enter_context(as_global(self.lent))
            for module in own:
                if module.training != training:
                    stack.callback(module.train(training).train, not training)
            yield

    def state_dict(self) -> dict[str, Tensor]:
        return {name: generator.get_state() for name, generator in self._names.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """The streams of another kind of device do not fit, and these then start from the seed."""
        for name in self._names.keys() & state.keys():
            self._names[name].set_state(state[name])


def turn(own: Sequence[nn.Module]) -> contextlib.AbstractContextManager[object]:
    """Keep a user's `own` modules for a whole game, which would otherwise wait for an update at every step."""
    return _lock if own else contextlib.nullcontext()


@contextlib.contextmanager
def as_global(generator: torch.Generator) -> Iterator[None]:
    """Let torch's own random functions advance `generator`, and leave the global one as it was."""
    if generator.device.type == "cuda":
        index = generator.device.index
        default = torch.cuda.default_generators[torch.cuda.current_device() if index is None else index]
    else:
        default = torch.default_generator
    with _lock:
        before = default.get_state()
        try:
            default.set_state(generator.get_state())
            yield
        finally:
            generator.set_state(default.get_state())
            default.set_state(before)


@contextlib.contextmanager
def most_likely() -> Iterator[None]:
    """In this thread, the package's distributions give their mode in place of a sample."""
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _thread, "takes_mode", takes_mode())
        _thread.takes_mode = True
        yield


def takes_mode() -> bool:
    return getattr(_thread, "takes_mode", False)


def uniform(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """From this thread's active stream. Compiled code cannot be handed a generator, so it uses the global one."""
    if torch.compiler.is_compiling():
        return torch.rand(shape, device=device)
    return torch.rand(shape, generator=getattr(_thread, "generator", None), device=device)

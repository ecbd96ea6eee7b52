"""Replaying a function as one CUDA graph, which spares the GPU from waiting on Python between its small kernels."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, cast

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workbench.models.observations import Packed

EAGER_CALLS = 3  # before the capture: libraries choose their kernels, and a compiler does its work
_READS = {"item", "tolist", "numpy", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__", "__array__"}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}


def _unpack(packed: Any) -> Any:
    return packed.values(), tuple(packed)


def _pack(keys: Any, values: Any) -> Any:
    return Packed(zip(keys, values, strict=True))


optree.register_pytree_node(Packed, _unpack, _pack, namespace=__name__)  # so that a batch is a tree of tensors
leaves: Callable[[Any], list[Any]] = functools.partial(optree.tree_leaves, namespace=__name__)


def with_tensors(nest: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """`nest`, with `function` of each tensor in its place."""
    return optree.tree_map(lambda x: function(x) if isinstance(x, Tensor) else x, nest, namespace=__name__)


class HostWatch(TorchFunctionMode):
    """Notes the calls of this thread that make the host and the device meet."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        given, made = ([x for x in leaves(nest) if isinstance(x, Tensor)] for nest in ((args, kwargs), result))
        if name in ("__getitem__", "__setitem__"):
            meets = any(isinstance(index, Tensor) and index.dtype == torch.bool for index in leaves(args[1]))
        elif name in ("tensor", "as_tensor", "new_tensor"):
            meets = not result.is_cpu and not isinstance(args[-1], Tensor)
        else:
            meets = name in _READS | _SHAPED_BY_VALUES or (name == "where" and len(args) == 1 and not kwargs)
        copies = name in ("to", "cpu", "cuda", "copy_")
        if meets or len({x.is_cpu for x in given + made if copies or x.ndim}) > 1:
            self.found.append(name)
        return result


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing a dead experiment's graph would spoil a capture (pytorch#161037)."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def in_live_graph(weight: Tensor) -> bool:
    """Whether some tensor's autograd graph still holds `weight`. Its node lives exactly as long as such a graph."""
    edge: Any = torch.autograd.graph.get_gradient_edge
    edge(weight).node.metadata["workbench"] = True
    return edge(weight).node.metadata.pop("workbench", False)


def replaced_buffers(model: torch.nn.Module, before: dict[str, Tensor]) -> list[str]:
    """Such as by `self.mean = 0.99 * self.mean + x`. A graph would read the old one for ever."""
    return [name for name, x in model.named_buffers() if name in before and x.data_ptr() != before[name].data_ptr()]


class CudaGraphed:
    """`function(model, *arguments)`, whose arguments and results are nests of tensors that keep their shapes.

    Every call has the effect of exactly one call of `function`. Its Python code stops running once it is captured,
    so the capture is made anew for another model, a new hook, a frozen or replaced weight, or arguments of another
    structure, as when the first mask comes. `generator` is the random
    stream that it draws from.
    """

    _preparing = threading.Lock()  # a process has one capture at a time, and one stance of the compiler
    _failures = 0  # of any capture. Each replaces the generators' states, to which older graphs still point

    def __init__(self, function: Callable[..., Any], generator: torch.Generator) -> None:
        self.function, self.generator = function, generator
        self.device, self.stream = generator.device, torch.cuda.Stream(generator.device)
        self.assumed: object = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.calls, self.failed = 0, False

    def __call__(self, model: torch.nn.Module, *arguments: Any) -> Any:
        structure = optree.tree_structure(cast(Any, arguments), namespace=__name__)
        weights = [(weight.data_ptr(), weight.requires_grad) for weight in model.parameters()]
        hooks = [(*module._forward_pre_hooks, *module._forward_hooks) for module in model.modules()]
        assumed = model, weights, hooks, structure, CudaGraphed._failures
        if assumed != self.assumed:
            self.assumed, self.graph, self.calls = assumed, None, 0
            self.inputs = model, *with_tensors(arguments, lambda x: torch.empty_like(x, device=self.device))
        for kept, given in zip(leaves(self.inputs[1:]), leaves(arguments), strict=True):
            kept.copy_(given, non_blocking=True)
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.graph is None and not self.failed:
                with self._preparing:
                    if self.calls <= EAGER_CALLS:
                        return self._rehearse()
                    self._capture(model)
            if self.graph is None:
                return self.function(*self.inputs)
            self.graph.replay()
        return with_tensors(self.outputs, torch.clone)

    def _rehearse(self) -> Any:
        """A failed capture can leave PyTorch's allocator broken, so the first call looks for what would fail it."""
        watch, buffers = HostWatch(), dict(self.inputs[0].named_buffers())
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            if self.calls == 1:
                with torch.compiler.set_stance("force_eager"), watch:
                    outputs = self.function(*self.inputs)
            else:
                outputs = self.function(*self.inputs)
        self.stream.synchronize()
        if watch.found:
            self._give_up(f"{watch.found[0]}() has to wait for the device")
        elif moved := replaced_buffers(self.inputs[0], buffers):
            self._give_up(f"the buffer {moved[0]} is replaced, where a graph needs it changed in place, as by copy_")
        return outputs

    def _capture(self, model: torch.nn.Module) -> None:
        """Records the kernels without running them. Other threads may go on using the device meanwhile."""
        if any(in_live_graph(weight) for weight in model.parameters() if weight.requires_grad):  # pytorch#180090
            return warnings.warn(
                "A tensor that you computed with exp.agent still has its gradient graph, so training runs eagerly, "
                "which is slower. Delete or detach that tensor, or compute it under torch.no_grad().",
                stacklevel=1,
            )
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < "2.14":  # which finds the generator by itself
            graph.register_generator_state(self.generator)
        recording = torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local")
        try:
            # The second restores the stream if the third cannot end.
            with _no_garbage_collection(), torch.cuda.stream(self.stream), recording:
                self.outputs = self.function(*self.inputs)
            self.graph = graph
        except RuntimeError as error:
            self._abandoned = graph  # to which the allocator may still point
            CudaGraphed._failures += 1
            for generator in self.generator, torch.cuda.default_generators[torch.cuda.current_device()]:
                generator.graphsafe_set_state(generator.clone_state())  # or it would count itself as still recording
            self._give_up(str(error).partition("\n")[0])

    def _give_up(self, reason: str) -> None:
        self.failed = True
        warnings.warn(
            f"Training cannot be captured as a CUDA graph ({reason}), so it runs eagerly, which is slower. In your own "
            "modules, avoid .item(), .cpu(), masks as indices and branches on a tensor. graphs=False silences this.",
            stacklevel=1,
        )

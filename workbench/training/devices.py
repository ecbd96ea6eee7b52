"""Where a run computes, in which precision, and how it gets its memory."""

import ctypes
import functools
import os
import platform
import shutil
import warnings
from contextlib import AbstractContextManager, nullcontext

import torch

from workbench.checks import check_names

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h
CPU_BUILD = (
    "This machine has an NVIDIA driver, but this PyTorch was built without CUDA. To use the GPU, run: pip install "
    "--force-reinstall torch --index-url https://download.pytorch.org/whl/cu130. Or pass device='cpu'."
)


def choose_device(name: str) -> torch.device:
    check_names("device", [name.partition(":")[0]], ("auto", "cpu", "cuda"), {"gpu": "cuda"})
    if name != "cpu" and torch.version.cuda is None and shutil.which("nvidia-smi"):
        if name != "auto":
            raise ValueError(CPU_BUILD)
        warnings.warn(f"Training runs on the CPU. {CPU_BUILD}", stacklevel=1)
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={name!r} was asked for, but PyTorch finds no CUDA device here. Use device='cpu'.")
    return device


def autocast(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """By default, products are in bfloat16 on the GPUs that have it in hardware: Ampere and later."""
    has_it = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    wanted = has_it if precision == "auto" else precision == "bfloat16"
    return torch.autocast(device.type, torch.bfloat16) if wanted else nullcontext()


def is_async_device(device: torch.device) -> bool:
    """Then the host gathers the next batch and steps the environments while the device updates."""
    return device.type == "cuda"


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from returning an update's temporaries to the system, only to fault them in again for the next.

    This holds for the whole process; WORKBENCH_KEEP_MEMORY=0 turns it off. Blocks of 256 MiB or more, such as a large
    replay, are still mapped on demand and returned when freed.
    """
    if platform.libc_ver()[0] == "glibc" and os.environ.get("WORKBENCH_KEEP_MEMORY") != "0":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 2**28)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_TOP_PAD, 2**26)  # a whole heap of a thread's arena, so that none is unmapped when it empties

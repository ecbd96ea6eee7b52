"""Where a run computes, in which precision, and how it gets its memory."""

import ctypes
import functools
import os
import platform
import re
import shutil
import subprocess
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress

import torch

from workbench.checks import check_names

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h
DRIVERS = {"12": 525, "13": 580}  # the oldest NVIDIA driver for each major version of CUDA
MAXWELL, TURING, BLACKWELL = 5.0, 7.5, 10.0  # compute capabilities


def choose_device(name: str) -> torch.device:
    check_names("device", [name.partition(":")[0]], ("auto", "cpu", "cuda"), {"gpu": "cuda"})
    device = torch.device("cuda" if name == "auto" else name)
    if device.type == "cpu":
        return device
    if problem := _missing_kernels(device) if torch.cuda.is_available() else _unused_card():
        if name != "auto":
            raise ValueError(f"device={name!r} cannot be used. {problem}")
        warnings.warn(f"Training runs on the CPU. {problem}", stacklevel=1)
    elif torch.cuda.is_available():
        return device
    elif name != "auto":
        raise ValueError(f"device={name!r} was asked for, but PyTorch finds no CUDA device here. Use device='cpu'.")
    return torch.device("cpu")


def _missing_kernels(device: torch.device) -> str:
    """A binary (sm) runs on later cards of its own major version, and PTX (compute) on any later card."""
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none in a build for AMD
    if not built or any((int(a), int(b)) <= (major, minor) and (k != "sm" or int(a) == major) for k, a, b in built):
        return ""
    fix = _working_build(major + minor / 10, _ask_driver("driver_version"))
    return f"This PyTorch has no kernels for this GPU, of compute capability {major}.{minor}. {fix}"


def _unused_card() -> str:
    """Why PyTorch finds no GPU beside an NVIDIA driver, if its build is the reason."""
    if not shutil.which("nvidia-smi"):
        return ""
    cuda, driver = torch.version.cuda, _ask_driver("driver_version")
    if cuda is None:
        cause = "This machine has an NVIDIA driver, but this PyTorch was built without CUDA."
    elif driver and driver < DRIVERS.get(cuda.partition(".")[0], 0):
        cause = f"The NVIDIA driver, of series {int(driver)}, is too old for this PyTorch's CUDA {cuda}."
    else:
        return ""
    return f"{cause} {_working_build(_ask_driver('compute_cap'), driver)}"


def _working_build(capability: float | None, driver: float | None) -> str:
    """PyTorch's CUDA 12.6 builds cover Maxwell to Hopper, and its later ones Turing and on."""
    capability, driver = capability or TURING, driver or DRIVERS["13"]
    if capability < MAXWELL:
        return "No current build of PyTorch supports this GPU."
    for_old_driver = "cu126" if capability < BLACKWELL else "cu129"
    build = "cu130" if capability >= TURING and driver >= DRIVERS["13"] else for_old_driver
    update = f"update the driver to {DRIVERS['12']} or later, and " if driver < DRIVERS["12"] else ""
    index = f"https://download.pytorch.org/whl/{build}"
    return f"To use the GPU, {update}run: pip install --force-reinstall torch --index-url {index}"


def _ask_driver(field: str) -> float | None:
    """Of the first GPU, as major.minor."""
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader"]
        return float(".".join(subprocess.check_output(command, text=True, timeout=30).split(".")[:2]))
    return None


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

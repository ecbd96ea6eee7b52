"""Keeping freed memory in the process."""

import ctypes
import functools
import os
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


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

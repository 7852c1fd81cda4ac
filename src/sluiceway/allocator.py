"""Having a long-lived process give large blocks of memory back to the system."""

import ctypes
import platform

M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.
LARGE_BYTES = 1 << 20


def return_large_blocks() -> None:
    """Fix the size from which glibc maps a block on its own, and so unmaps it when it is freed.

    By default that size grows to 32 MB. Each thread that has handled a large request then keeps
    several copies' worth of memory, which no other thread can use.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGE_BYTES)

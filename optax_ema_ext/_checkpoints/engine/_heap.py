"""Keeps glibc's allocator from holding too much freed memory, or too little."""

import ctypes
import platform

import numpy as np
import psutil

_LARGE_BLOCK = 30 * 2**20  # Bytes. glibc's mmap threshold rises to at most 32 MiB.


class Heap:
    """Gives freed memory back to the system, when enough has piled up.

    Results never depend on this class. If it stops working, time or memory grows.

    Args:
      slack: The bytes by which resident memory may grow before it is trimmed. Memory
        that is trimmed and then used again costs a page fault for each page.
    """

    def __init__(self, slack: int = 2**24) -> None:
        self._slack = slack
        self._glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        self._process = psutil.Process()
        self._trimmed_to = self._process.memory_info().rss
        # This line allocates a large block and frees it, so that glibc starts to reuse
        # smaller blocks (see "dynamic mmap threshold" in mallopt(3)). Without it, each
        # array that is read lands on fresh pages, which takes longer than the read.
        np.empty(_LARGE_BLOCK, np.uint8)

    def trim(self) -> None:
        """Releases freed memory, if resident memory has grown by more than the slack.

        glibc keeps what each thread has freed, and TensorStore has many threads.
        Without trimming, resident memory grows to several times what is in use.
        """
        if not self._glibc:
            return
        if self._process.memory_info().rss > self._trimmed_to + self._slack:
            self._glibc.malloc_trim(0)
            self._trimmed_to = self._process.memory_info().rss

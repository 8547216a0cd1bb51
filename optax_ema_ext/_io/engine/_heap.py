"""Keeps glibc's allocator from holding too much freed memory, or too little."""

import ctypes
import platform

import numpy as np
import psutil

_SLACK = 2**24  # The bytes by which resident memory may grow before it is trimmed.


class Heap:
    """Results never depend on this; if it stops working, time or memory grows."""

    def __init__(self) -> None:
        self._glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        self._process = psutil.Process()
        self._trimmed_to = self._process.memory_info().rss
        # glibc gives memory back at once unless it has seen a larger block freed (see
        # "dynamic mmap threshold" in mallopt(3)). Each piece would then land on fresh
        # pages, which takes longer than reading it.
        np.empty(30 * 2**20, np.uint8)

    def trim(self) -> None:
        """glibc keeps what each thread has freed, and TensorStore has many threads.

        Without this, resident memory grows to several times what is in use.
        """
        if self._glibc and self._process.memory_info().rss > self._trimmed_to + _SLACK:
            self._glibc.malloc_trim(0)
            self._trimmed_to = self._process.memory_info().rss

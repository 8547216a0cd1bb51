"""The processes of a `jax.distributed` job, when they do one piece of work together."""

import concurrent.futures
import heapq
import itertools
import json
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from optax_ema_ext._checkpoints.storage import _concurrency

_T = TypeVar("_T")
_ROUND = 1  # The seconds between exchanges while there is work.
_PATIENCE = 3600  # The seconds that a process waits for the others to make a call.
_MEETINGS = itertools.count()  # All processes have them in the same order.


def is_joined() -> bool:
    """Whether this process is in a job. It neither imports JAX nor starts a device."""
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


class Team:
    """Every process must make the same calls in the same order.

    Args:
      is_shared: Whether it is all the job's processes, or this one alone.

    Attributes:
      index: This process's number in the team.
      count: How many processes it has.
      stop: Set in all of them, soon after one has failed or has set it.
    """

    def __init__(self, is_shared: bool = False) -> None:
        self.index, self.count, self.stop = 0, 1, threading.Event()
        if is_shared:
            import jax

            self.index, self.count = jax.process_index(), jax.process_count()

    def alone(self) -> "Team":
        """A team of this process, which stops when this one does."""
        team = Team()
        team.stop = self.stop
        return team

    def share(self, sizes: Mapping[_T, int]) -> list[_T]:
        """This process's items. The largest go first, each to whichever has least."""
        loads, own = [(0, n) for n in range(self.count)], set()
        for item in sorted(sizes, key=lambda item: (-sizes[item], item)):
            load, process = loads[0]
            heapq.heapreplace(loads, (load + sizes[item], process))
            if process == self.index:
                own.add(item)
        return [item for item in sizes if item in own]

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, by way of JSON. It waits for those that are late."""
        if self.count > 1:
            _meet()
        return self._exchange(value)

    def _exchange(self, value: Any) -> list[Any]:
        """Like `gather`, for processes that are known to be only moments apart."""
        data = json.dumps(value).encode()
        if self.count == 1:
            return [json.loads(data)]
        longest = int(_allgather(np.array([len(data)], np.uint32)).max())
        data = data.ljust(2 ** max(longest, 256).bit_length())  # Few shapes to compile.
        return [json.loads(x.tobytes()) for x in _allgather(np.frombuffer(data, "B"))]

    def first(self, work: Callable[[], Any]) -> Any:
        """Calls `work` in process 0 alone. All get its result, or all fail."""
        return self._exchange(self.each(lambda: None if self.index else work()))[0]

    def each(self, work: Callable[[], _T]) -> _T:
        """Calls `work` in every process, and waits for all. If one fails, all do.

        The work runs in a thread while the processes compare notes. So a failure stops
        the others soon, and no exchange times out because one process is slow.
        """
        if self.count == 1:
            return work()
        _meet()
        with _concurrency.threads(1) as pool:
            future = pool.submit(work)
            try:
                failure = self._watch(future)
            except BaseException:
                self.stop.set()
                raise
        if failure:
            raise failure
        return future.result()

    def _watch(self, future: concurrent.futures.Future[Any]) -> BaseException | None:
        """Waits until all have ended, and returns the first error of any."""
        failure, are_done = None, False
        while not are_done:
            is_done = bool(concurrent.futures.wait([future], _ROUND).done)
            own = future.exception() if is_done else None
            if isinstance(own, _Stopped):
                own = None
            error = own and [isinstance(own, OSError), str(own) or repr(own)]
            done, stops, errors = zip(
                *self._exchange([is_done, self.stop.is_set(), error]), strict=True
            )
            if any(errors) and not failure:
                n = next(n for n, x in enumerate(errors) if x)
                kind = OSError if errors[n][0] else ValueError
                failure = own or kind(f"Process {n} failed: {errors[n][1]}")
            if failure or any(stops):
                self.stop.set()
            are_done = all(done)
        return failure

    def check(self) -> None:
        """Ends a long piece of work, if another process has failed."""
        if self.stop.is_set():
            raise _Stopped


class _Stopped(Exception):
    pass


def _meet() -> None:
    """Waits for every process. On CPU, a collective gives up after 30 seconds."""
    import orbax.checkpoint as ocp  # JAX's own public barrier is a collective.

    wait = ocp.multihost.get_barrier_sync_fn()
    try:
        wait(key=f"optax_ema_ext:{next(_MEETINGS)}", timeout_ms=1000 * _PATIENCE)
    except RuntimeError as error:
        raise ConnectionError(
            "Another process has ended, or has not made this call within an hour. All "
            f"must make the same calls. {str(error).splitlines()[0]}"
        ) from error


def _allgather(row: np.ndarray) -> np.ndarray:
    from jax.experimental import multihost_utils

    try:
        return np.asarray(multihost_utils.process_allgather(row))
    except (RuntimeError, ValueError) as error:  # JAX raises either for a dead peer.
        raise ConnectionError(
            "Another process has ended or cannot be reached. It may have been killed, "
            f"or have run out of memory; see its log. {str(error).splitlines()[0]}"
        ) from error

"""The processes of a `jax.distributed` job, when they do one piece of work together."""

import concurrent.futures
import heapq
import itertools
import json
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from optax_ema_ext._checkpoints.storage import _concurrency

_T = TypeVar("_T")
_ROUND = 1  # The seconds between exchanges while there is work.
_PATIENCE = 3600  # The seconds that a process waits for the others to make a call.
_MEETINGS = itertools.count()  # Numbers the barriers, which all pass in one order.
_SHORTEST_MESSAGE = 256  # Bytes. A shorter message is padded as if it had this length.


def is_joined() -> bool:
    """Whether this process is in a job. It neither imports JAX nor starts a device."""
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


class Team:
    """Processes that share a piece of work. All must make the same calls in one order.

    Args:
      is_shared: Whether the team is all the job's processes, or this process alone.

    Attributes:
      index: This process's number in the team.
      count: How many processes the team has.
      stop: An event that is set in every process, soon after one fails or sets it.
    """

    def __init__(self, is_shared: bool = False) -> None:
        self.index = 0
        self.count = 1
        self.stop = threading.Event()
        if is_shared:
            import jax

            self.index = jax.process_index()
            self.count = jax.process_count()

    def alone(self) -> "Team":
        """A team of only this process, with the same `stop` event as this team."""
        team = Team()
        team.stop = self.stop
        return team

    def share(self, sizes: Mapping[_T, int]) -> list[_T]:
        """Divides the items among the processes, and returns those of this process.

        The largest items go first, each to the process with the least load so far. The
        result has the order of `sizes`.
        """
        loads = [(0, process) for process in range(self.count)]
        assigned = set()
        for item in sorted(sizes, key=lambda item: (-sizes[item], item)):
            load, process = loads[0]
            heapq.heapreplace(loads, (load + sizes[item], process))
            if process == self.index:
                assigned.add(item)
        return [item for item in sizes if item in assigned]

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, by way of JSON. It waits for late processes."""
        if self.count > 1:
            _meet()
        return self._exchange(value)

    def _exchange(self, value: Any) -> list[Any]:
        """Like `gather`, for processes that are known to be only moments apart."""
        data = json.dumps(value).encode()
        if self.count == 1:
            return [json.loads(data)]
        lengths = _allgather(np.array([len(data)], np.uint32))
        longest = max(int(lengths.max()), _SHORTEST_MESSAGE)
        # Padding to a power of two leaves JAX few shapes to compile.
        padded = data.ljust(2 ** longest.bit_length())
        messages = _allgather(np.frombuffer(padded, np.uint8))
        return [json.loads(message.tobytes()) for message in messages]

    def first(self, work: Callable[[], Any]) -> Any:
        """Calls `work` in process 0 alone. All get its result, or all fail."""
        result = self.everywhere(lambda: work() if self.index == 0 else None)
        return self._exchange(result)[0]

    def everywhere(self, work: Callable[[], _T]) -> _T:
        """Calls `work` in every process, and returns this process's own result.

        It waits for all the processes. If one fails, all do.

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
        """Waits until the work has ended in all processes. Returns the first error."""
        failure = None
        are_all_done = False
        while not are_all_done:
            is_done = bool(concurrent.futures.wait([future], _ROUND).done)
            local_error = future.exception() if is_done else None
            if isinstance(local_error, _Stopped):
                local_error = None
            note = [is_done, self.stop.is_set(), _report(local_error)]
            are_done, are_stopping, reports = zip(*self._exchange(note), strict=True)
            if any(reports) and not failure:
                failure = local_error or _first_error(reports)
            if failure or any(are_stopping):
                self.stop.set()
            are_all_done = all(are_done)
        return failure

    def check(self) -> None:
        """Ends a long piece of work, if another process has failed."""
        if self.stop.is_set():
            raise _Stopped


class _Stopped(Exception):
    """This process gave up its work because the team's `stop` was set."""


def _report(error: BaseException | None) -> list[Any] | None:
    """An error as JSON data: whether it is an OSError, and its text."""
    if error is None:
        return None
    return [isinstance(error, OSError), str(error) or repr(error)]


def _first_error(reports: Sequence[Any]) -> Exception:
    """The error of the lowest process that has failed, from each one's `_report`."""
    process = next(index for index, report in enumerate(reports) if report)
    is_os_error, text = reports[process]
    error_type = OSError if is_os_error else ValueError
    return error_type(f"Process {process} failed: {text}")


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
    """Stacks the rows of all processes, which must have the same length."""
    from jax.experimental import multihost_utils

    try:
        return np.asarray(multihost_utils.process_allgather(row))
    except (RuntimeError, ValueError) as error:  # JAX raises either for a dead peer.
        raise ConnectionError(
            "Another process has ended or cannot be reached. It may have been killed, "
            f"or have run out of memory; see its log. {str(error).splitlines()[0]}"
        ) from error

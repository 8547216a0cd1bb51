"""Runs a plan in threads, within its memory."""

import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from optax_ema_ext._checkpoints.engine import _heap, _inspection, _summation, _tasks
from optax_ema_ext._checkpoints.engine._plan import Plan
from optax_ema_ext._checkpoints.engine._tasks import Shards, Task
from optax_ema_ext._checkpoints.storage import _concurrency
from optax_ema_ext._checkpoints.storage._team import Team
from optax_ema_ext._checkpoints.stored import _regions
from optax_ema_ext._checkpoints.stored._contents import Sink
from optax_ema_ext._checkpoints.stored._leaves import Reader, Spec
from optax_ema_ext._checkpoints.stored._regions import Box
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Key

Progress = Callable[[int, int], object]  # Takes the bytes read, and the bytes to read.

_MOST_LOCAL_THREADS = 32
_TASKS_PER_THREAD = 2  # About how many tasks may be running or queued for each thread.


class NotFinite(ValueError):
    """An input holds NaN, or an infinity that the others lack."""

    def __str__(self) -> str:
        return (
            f"{self.cause} Leave that step out, with --step or --select (in Python, "
            "step= or select)."
        )

    @property
    def cause(self) -> str:
        """The message without the advice."""
        return self.args[0]


def execute(
    plan: Plan,
    sinks: Sequence[Sink],
    *,
    shards: Mapping[Key, Shards] | None = None,
    team: Team | None = None,
    progress: Progress | None = None,
) -> dict[int, NotFinite]:
    """Writes each result of `plan` to its sink, but does not commit it.

    It verifies checksums, checks that no input changed, and issues the warnings that
    the inputs call for.

    Args:
      plan: What to compute.
      sinks: A sink for each result.
      shards: This process's parts of the leaves that are spread over several processes.
      team: The processes that run this plan. By default, all do if there are shards.
      progress: Called now and then.

    Returns:
      The results that are not finite, by index, each with the error that says why.
    """
    team = team or Team(is_shared=bool(shards))
    run = _Pass(plan, sinks, progress, team.stop)

    def work() -> None:
        total_bytes, tasks = _tasks.cut(
            plan, sinks[0].wanted, shards or {}, is_first=team.index == 0
        )
        run.all(total_bytes, tasks)
        checkpoints = dict.fromkeys(view.checkpoint for view in plan.inputs)
        _concurrency.each(lambda checkpoint: checkpoint.verify(), checkpoints)

    team.everywhere(work)
    failed = {}
    for failures in team.gather(list(run.failed.items())):
        for result, message in failures:
            failed[result] = NotFinite(message)
    if len(failed) < len(sinks):  # Otherwise the pass ended early.
        team.check()
        run.inspection.conclude(team)
    return failed


class _Pass:
    """The state that the threads of one pass share.

    Attributes:
      inspection: What has been seen of the arrays so far.
      failed: For each result that is not finite, by index, the message that says why.
    """

    def __init__(
        self,
        plan: Plan,
        sinks: Sequence[Sink],
        progress: Progress | None,
        stop: threading.Event,
    ) -> None:
        self._plan = plan
        self._sinks = sinks
        self._progress = progress
        self.inspection = _inspection.Inspection(plan)
        self.failed: dict[int, str] = {}
        self._stop = stop
        self._lock = threading.Lock()
        self._bytes_done = 0
        self._total_bytes = 0
        self._room = plan.room
        self._heap = _heap.Heap(plan.room)

    def all(self, total_bytes: int, tasks: Iterable[Task]) -> None:
        """Starts each task when there is room. A task that is too large runs alone."""
        self._total_bytes = total_bytes
        threads = _thread_count(self._plan)
        running: dict[concurrent.futures.Future[None], int] = {}  # With their memory.

        def has_room_for(task: Task) -> bool:
            if len(running) > _TASKS_PER_THREAD * threads:
                return False
            return sum(running.values()) + task.memory <= self._room

        def finish_one() -> None:
            future = next(concurrent.futures.as_completed(running))
            running.pop(future)
            future.result()

        with _concurrency.threads(threads) as pool:
            try:
                for task in tasks:
                    if self._stop.is_set():
                        break
                    while running and not has_room_for(task):
                        finish_one()
                    running[pool.submit(self._run_task, task)] = task.memory
                while running:
                    finish_one()
            except BaseException:
                self._stop.set()
                raise

    def _run_task(self, task: Task) -> None:
        """Works through a task's region, all at once or in streamed pieces."""
        readers: Mapping[int, Reader] = task.arrays
        boxes: Iterable[Box] = [task.region]
        if task.piece and not self._stop.is_set():
            boxes = _regions.tiles(task.region, task.piece)
            readers = {
                index: array.stream(task.region, task.request_size)
                for index, array in task.arrays.items()
            }
        for box in boxes:
            if self._stop.is_set():
                return
            if task.key is None:  # The arrays are read only for their checksums.
                self._read(task, readers, box, list(readers))
            else:
                self._compute_piece(task, task.key, readers, box)
            self._heap.trim()
            with self._lock:
                self._bytes_done += _tasks.bytes_read(task.arrays, box)
                if self._progress:
                    self._progress(self._bytes_done, self._total_bytes)

    def _read(
        self, task: Task, readers: Mapping[int, Reader], box: Box, indices: list[int]
    ) -> dict[int, np.ndarray]:
        """Reads a piece from these inputs, all at once."""
        what = repr(_keys.spell(task.key)) if task.key else "an array"
        pending = {}
        for index in indices:
            with self._plan.inputs[index].checkpoint.reading(what):
                pending[index] = readers[index].read(box)
        arrays = {}
        for index in indices:
            with self._plan.inputs[index].checkpoint.reading(what):
                arrays[index] = pending.pop(index)()
            if task.is_counted:
                self.inspection.count(index, arrays[index])
        return arrays

    def _compute_piece(
        self, task: Task, key: Key, readers: Mapping[int, Reader], box: Box
    ) -> None:
        """Computes one piece of every result, and reads each input's part once."""
        mixes = [result[key] for result in self._plan.results]
        dtype = self._plan.specs[key].dtype
        bases = self._read(task, readers, box, sorted({mix.base for mix in mixes}))
        totals = {}
        for result, mix in enumerate(mixes):
            if mix.weights:
                totals[result] = _summation.Total(mix, bases[mix.base], dtype)
        last = bases[max(bases)]
        is_first_piece = all(start == 0 for start, _ in box)

        def add(arrays: Mapping[int, np.ndarray]) -> None:
            self.inspection.compare(key, arrays, last, is_first_piece)
            for result, total in totals.items():
                self._attempt(result, key, functools.partial(total.add, arrays))

        others = [index for index in readers if index not in bases]
        for start in range(0, len(others), task.group):
            group = others[start : start + task.group]
            add(self._read(task, readers, box, group))
        add(bases)

        for result, mix in enumerate(mixes):
            if result in totals:
                array = self._attempt(result, key, totals.pop(result).finish)
            else:
                array = _cast(key, bases[mix.base], dtype)
            if array is not None:
                self.inspection.check_result(key, mix, array, bases[mix.base])
                self._write(result, key, box, array)

    def _write(self, result: int, key: Key, box: Box, array: np.ndarray) -> None:
        if self._plan.observer:
            self._plan.observer(key, box, array)
        self._sinks[result].write(key, box, array)

    def _attempt(
        self, result: int, key: Key, step: Callable[[], np.ndarray | None]
    ) -> np.ndarray | None:
        """Takes a step in the sum for a result, or gives None if the result has failed.

        An input that is not finite fails this result alone, and the others go on.
        """
        if result in self.failed:
            return None
        try:
            return step()
        except _summation.NonFiniteInput as error:
            culprit = self._plan.inputs[error.index].checkpoint
            message = f"{culprit.path} has NaN or infinity in {_keys.spell(key)!r}."
            self.failed.setdefault(result, message)
            if len(self.failed) == len(self._sinks):
                self._stop.set()
            return None
        except OverflowError:
            raise _too_large(key, self._plan.specs[key].dtype) from None


def _thread_count(plan: Plan) -> int:
    if plan.is_remote:
        return _concurrency.REQUESTS // 2
    cores = os.cpu_count() or 1
    return min(cores + 1, _MOST_LOCAL_THREADS)


def _cast(key: Key, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copied leaf in the result's dtype. It may be rounded, but may not overflow."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):
        cast = array.astype(dtype)
    if Spec((), dtype).is_float:
        overflowed = np.isfinite(array) & ~np.isfinite(cast)
    else:
        overflowed = cast != array
    if overflowed.any():
        raise _too_large(key, dtype)
    return cast


def _too_large(key: Key, dtype: np.dtype) -> ValueError:
    return ValueError(
        f"{_keys.spell(key)!r} has values too large for {dtype}. Ask for a wider dtype."
    )

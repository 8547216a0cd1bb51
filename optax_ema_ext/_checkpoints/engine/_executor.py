"""Runs a plan in threads, within its memory."""

import concurrent.futures
import itertools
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


class NotFinite(ValueError):
    """An input holds NaN, or an infinity that the others lack."""

    def __str__(self) -> str:
        return (
            f"{self.cause} Leave that step out, with --step or --select (in Python, "
            "step= or select)."
        )

    @property
    def cause(self) -> str:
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
      sinks: One for each result.
      shards: For the leaves that are spread over several processes, this one's parts.
      team: The processes that run this plan. By default it is all if there are shards.
      progress: Called now and then.

    Returns:
      The results that are not finite, by index, each with the error that says why.
    """
    team = team or Team(is_shared=bool(shards))
    run = _Pass(plan, sinks, progress, team.stop)

    def work() -> None:
        run.all(*_tasks.cut(plan, sinks[0].wanted, shards or {}, team.index == 0))
        checkpoints = {view.checkpoint: None for view in plan.inputs}
        _concurrency.each(lambda x: x.verify(), checkpoints)

    team.each(work)
    failures = team.gather(list(run.failed.items()))
    failed = {n: NotFinite(message) for own in failures for n, message in own}
    if len(failed) < len(sinks):  # Otherwise the pass ended early.
        team.check()
        run.inspection.conclude(team)
    return failed


class _Pass:
    """The state that the threads of one pass share."""

    def __init__(
        self,
        plan: Plan,
        sinks: Sequence[Sink],
        progress: Progress | None,
        stop: threading.Event,
    ) -> None:
        self._plan, self._sinks, self._progress = plan, sinks, progress
        self.inspection = _inspection.Inspection(plan)
        self.failed: dict[int, str] = {}
        self._stop, self._lock = stop, threading.Lock()
        self._done = self._total = 0
        self._room, self._heap = plan.room, _heap.Heap(plan.room)

    def all(self, total: int, tasks: Iterable[Task]) -> None:
        """Starts each task when there is room. One that is too large runs alone."""
        self._total = total
        threads = min((os.cpu_count() or 1) + 1, 32)
        threads = _concurrency.REQUESTS // 2 if self._plan.is_remote else threads
        running: dict[concurrent.futures.Future[None], int] = {}

        def finish_one() -> None:
            future = next(concurrent.futures.as_completed(running))
            running.pop(future)
            future.result()

        with _concurrency.threads(threads) as pool:
            try:
                for task in itertools.takewhile(
                    lambda _: not self._stop.is_set(), tasks
                ):
                    while running and (
                        len(running) > 2 * threads
                        or sum(running.values()) + task.memory > self._room
                    ):
                        finish_one()
                    running[pool.submit(self._task, task)] = task.memory
                while running:
                    finish_one()
            except BaseException:
                self._stop.set()
                raise

    def _task(self, task: Task) -> None:
        readers: Mapping[int, Reader] = task.arrays
        boxes: Iterable[Box] = [task.region]
        if task.piece and not self._stop.is_set():
            boxes = _regions.tiles(task.region, task.piece)
            readers = {
                n: x.stream(task.region, task.request_size)
                for n, x in task.arrays.items()
            }
        for box in boxes:
            if self._stop.is_set():
                return
            if task.key is None:
                self._read(task, readers, box, list(readers))
            else:
                self._piece(task, task.key, readers, box)
            self._heap.trim()
            with self._lock:
                self._done += _tasks.bytes_read(task.arrays, box)
                if self._progress:
                    self._progress(self._done, self._total)

    def _read(
        self, task: Task, readers: Mapping[int, Reader], box: Box, indices: list[int]
    ) -> dict[int, np.ndarray]:
        """Reads a piece from these inputs, all at once."""
        what = repr(_keys.spell(task.key)) if task.key else "an array"
        pending, arrays = {}, {}
        for index in indices:
            with self._plan.inputs[index].checkpoint.reading(what):
                pending[index] = readers[index].read(box)
        for index in indices:
            with self._plan.inputs[index].checkpoint.reading(what):
                arrays[index] = pending.pop(index)()
            if task.is_counted:
                self.inspection.count(index, arrays[index])
        return arrays

    def _piece(
        self, task: Task, key: Key, readers: Mapping[int, Reader], box: Box
    ) -> None:
        """Computes one piece of every result, and reads each input's part once."""
        mixes, dtype = [x[key] for x in self._plan.results], self._plan.specs[key].dtype
        bases = self._read(task, readers, box, sorted({mix.base for mix in mixes}))
        totals = {
            n: _summation.Total(mix, bases[mix.base], dtype)
            for n, mix in enumerate(mixes)
            if mix.weights
        }
        others = [index for index in readers if index not in bases]
        groups = [others[n : n + task.group] for n in range(0, len(others), task.group)]

        def add(arrays: Mapping[int, np.ndarray]) -> None:
            is_first = not any(start for start, _ in box)
            self.inspection.compare(key, arrays, bases[max(bases)], is_first)
            for n, total in totals.items():
                self._attempt(n, key, lambda total=total: total.add(arrays))

        for group in groups:
            add(self._read(task, readers, box, group))
        add(bases)
        for n, mix in enumerate(mixes):
            if n in totals:
                array = self._attempt(n, key, totals.pop(n).finish)
            else:
                array = _cast(key, bases[mix.base], dtype)
            if array is not None:
                self.inspection.check_result(key, mix, array, bases[mix.base])
                if self._plan.observer:
                    self._plan.observer(key, box, array)
                self._sinks[n].write(key, box, array)

    def _attempt(
        self, result: int, key: Key, step: Callable[[], np.ndarray | None]
    ) -> np.ndarray | None:
        """Takes a step in a sum. If that is not finite, the other results go on."""
        try:
            return None if result in self.failed else step()
        except _summation.NonFiniteInput as error:
            culprit = self._plan.inputs[error.index].checkpoint
            message = f"{culprit.path} has NaN or infinity in {_keys.spell(key)!r}."
            self.failed.setdefault(result, message)
            if len(self.failed) == len(self._sinks):
                self._stop.set()
        except OverflowError:
            raise _too_large(key, self._plan.specs[key].dtype) from None


def _cast(key: Key, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copied leaf in the result's dtype. It may be rounded, but may not overflow."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):
        cast = array.astype(dtype)
    is_float = Spec((), dtype).is_float
    if (np.isfinite(array) > np.isfinite(cast) if is_float else cast != array).any():
        raise _too_large(key, dtype)
    return cast


def _too_large(key: Key, dtype: np.dtype) -> ValueError:
    return ValueError(
        f"{_keys.spell(key)!r} has values too large for {dtype}. Ask for a wider dtype."
    )

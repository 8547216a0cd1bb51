"""One pass over some sources, a few pieces at a time, in memory that does not grow."""

import collections
import concurrent.futures
import math
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from optax_ema_ext._io import _heap, _hosts, _inspection, _pieces, _sources, _summation
from optax_ema_ext._io._sources import Box, Piece, Source, Spec
from optax_ema_ext._tree import _paths
from optax_ema_ext._tree._paths import Key

Progress = Callable[[int, int], object]  # Takes the bytes read, and the bytes to read.
# The shards of this process, and whether it is the first to own each.
Shards = Mapping[Box, bool]

IN_FLIGHT = 2**22  # The elements that may be under way beside the largest piece.


class Mix(NamedTuple):
    """What to compute.

    Attributes:
      sources: The inputs, oldest first. They share their paths.
      weights: A row for each result, and a column for each source.
      bases: For each result, the source that gives the leaves that are not summed.
      summed: The paths of the leaves that are.
      inspect: Whether the inputs might be quantized, or of unrelated runs.
    """

    sources: Sequence[Source]
    weights: np.ndarray
    bases: Sequence[int]
    summed: Collection[Key]
    inspect: bool = False


class NotFinite(ValueError):
    """A source holds NaN, or an infinity that the others lack."""

    def __init__(self, source: Source, key: Key) -> None:
        super().__init__(f"{source.path} has NaN or infinity in {_paths.spell(key)!r}.")
        self.source, self.key = source, key


class Pass:
    """Computes `specs` from a `Mix`. Call `only` or `collect`, and then `warn`.

    Args:
      mix: What to compute.
      specs: The shape and dtype of each leaf of a result.
      shards: For the leaves that are spread over several processes, this one's parts.
        If there are any, every process must make the same pass.
      progress: Called now and then.
    """

    def __init__(
        self,
        mix: Mix,
        specs: Mapping[Key, Spec],
        shards: Mapping[Key, Shards] | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._mix, self._specs, self._shards = mix, specs, shards or {}
        self._progress, self._stored = progress, mix.sources[-1].specs
        self._inspection = _inspection.Inspection(mix.sources, mix.weights)
        self._expected = [source.checksum() for source in mix.sources]
        self._word_sums: collections.Counter[int] = collections.Counter()
        self._lock, self._heap = threading.Lock(), _heap.Heap()

    def _inputs(self, key: Key) -> list[int]:
        """The sources that a leaf is read from."""
        mix = self._mix
        compared = mix.inspect and _inspection.may_be_quantized(self._stored[key])
        if key in mix.summed or compared:
            return list(range(len(mix.sources)))
        return sorted(set(mix.bases))

    def _own(self, key: Key) -> Shards:
        first = not self._shards or jax.process_index() == 0
        return self._shards.get(key, {_sources.whole(self._specs[key].shape): first})

    def _compute(self, piece: Piece) -> list[np.ndarray]:
        mix, key, dtype = self._mix, piece.key, self._specs[piece.key].dtype

        def fetch(index: int) -> np.ndarray:
            array = mix.sources[index].read(key, piece.box)
            self._heap.trim()
            if self._expected[index] is not None and self._own(key)[piece.shard]:
                words = _sources.word_sum(array)
                with self._lock:
                    self._word_sums[index] += words
            return array

        last = fetch(len(mix.sources) - 1)

        def read(index: int) -> np.ndarray:
            if index == len(mix.sources) - 1:
                return last
            array = fetch(index)
            if mix.inspect:
                self._inspection.compare(piece, index, array, last)
            return array

        if key not in mix.summed:
            arrays = ((index, read(index)) for index in self._inputs(key))
            kept = {index: array for index, array in arrays if index in mix.bases}
            return [kept[base].astype(dtype) for base in mix.bases]
        try:
            return _summation.weighted_sums(read, mix.weights, mix.bases, dtype)
        except _summation.NotFinite as error:
            raise NotFinite(mix.sources[error.source], key) from None
        except OverflowError:
            raise ValueError(
                f"{_paths.spell(key)!r} has values too large for {dtype}. Ask for a "
                "wider dtype."
            ) from None

    def __iter__(self) -> Iterator[tuple[Piece, list[np.ndarray]]]:
        """Each piece, with its array in each result."""
        pieces = [
            piece
            for key in self._specs
            for shard in self._own(key)
            for piece in _pieces.cut(
                key, shard, [self._mix.sources[n] for n in reversed(self._inputs(key))]
            )
        ]

        def cost(piece: Piece) -> int:
            size = math.prod(piece.shape) * self._stored[piece.key].dtype.itemsize
            return size * len(self._inputs(piece.key))

        done, total = 0, sum(map(cost, pieces))
        for piece, future in _in_threads(self._compute, pieces):
            yield piece, future.result()
            del future
            if self._progress:
                self._progress(done := done + cost(piece), total)

    def only(self) -> Iterator[tuple[Piece, np.ndarray]]:
        """The pieces of the one result. A wrong checksum raises at the end."""
        for piece, arrays in self:
            yield piece, arrays.pop()
        self._verify(self._word_sums)

    def collect(self) -> list[dict[Key, dict[Box, np.ndarray]]]:
        """Each result in host memory, as the shards of each leaf."""
        results = [collections.defaultdict(dict) for _ in self._mix.bases]
        joiners = [_pieces.Joiner() for _ in results]
        try:
            for piece, arrays in self:
                for result, joiner, array in zip(results, joiners, arrays, strict=True):
                    if (shard := joiner.add(piece, array)) is not None:
                        result[piece.key][piece.shard] = shard
        except Exception:
            self._totals(failed=True)
            raise
        self._verify(self._totals(failed=False))
        return list(map(dict, results))

    def _totals(self, *, failed: bool) -> Mapping[int, int]:
        """The word sums over all processes. One that failed must say so too."""
        if not self._shards:
            return self._word_sums
        sums = [self._word_sums[n] for n in range(len(self._expected))]
        rows = _hosts.gather([failed, *sums])
        if rows[:, 0].any() and not failed:
            raise ValueError(
                f"Process {rows[:, 0].argmax()} could not sum its shards; see its "
                "error."
            )
        return dict(enumerate(rows[:, 1:].sum(0).tolist()))

    def _verify(self, word_sums: Mapping[int, int]) -> None:
        for index, expected in enumerate(self._expected):
            if expected is not None and (word_sums[index] - expected) % 2**32:
                raise self._mix.sources[index].damaged("it does not match its checksum")

    def warn(self) -> None:
        """Issues the warnings that the inputs call for."""
        self._inspection.warn()


def _in_threads(
    work: Callable[[Piece], list[np.ndarray]], pieces: Iterable[Piece]
) -> Iterator[tuple[Piece, concurrent.futures.Future[list[np.ndarray]]]]:
    """Runs `work` on each piece, and yields them as they finish."""
    sizes = {piece: math.prod(piece.shape) for piece in pieces}
    room, workers = max(sizes.values(), default=0) + IN_FLIGHT, os.cpu_count() or 1
    waiting, running = collections.deque(sizes), {}
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        while waiting or running:
            while waiting and len(running) <= workers and sizes[waiting[0]] <= room:
                piece = waiting.popleft()
                running[pool.submit(work, piece)] = piece
                room -= sizes[piece]
            future = next(concurrent.futures.as_completed(running))
            piece = running.pop(future)
            yield piece, future
            del future
            room += sizes[piece]

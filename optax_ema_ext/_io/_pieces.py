"""Cuts arrays into pieces that are cheap to read and to hold, and joins them again."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from optax_ema_ext._io import _sources
from optax_ema_ext._io._sources import Box, Piece, Source, Stream
from optax_ema_ext._tree._paths import Key

# Elements: enough to hide the cost of a call, and few enough for a cache.
_SIZE = 2**20


def cut(key: Key, shard: Box, sources: Sequence[Source]) -> Iterator[Piece]:
    """Pieces that cover `shard`, along the chunks in which `sources` store it."""
    shape = _sources.extent(shard)
    if math.prod(shape) <= _SIZE:
        yield Piece(key, shard, shard)
        return
    steps = [1] * len(shape)
    for source in sources:
        steps = list(map(max, steps, source.chunk(key)))
        if all(step >= size for step, size in zip(steps, shape, strict=True)):
            break
    for axis in reversed(range(len(shape))):  # Grow small chunks, last axis first.
        steps[axis] = min(
            steps[axis] * max(_SIZE // math.prod(steps), 1), shard[axis][1]
        )
    spans = [
        itertools.pairwise(
            [start, *range(start - start % step + step, stop, step), stop]
        )
        for (start, stop), step in zip(shard, steps, strict=True)
    ]
    for box in itertools.product(*spans):
        yield Piece(key, box, shard)


class Joiner:
    """Puts pieces together into their shards, in whatever order they come."""

    def __init__(self) -> None:
        self._open: dict[tuple[Key, Box], tuple[np.ndarray, int]] = {}

    def add(self, piece: Piece, array: np.ndarray) -> np.ndarray | None:
        """Returns the shard, if this piece completes it."""
        if piece.box == piece.shard:
            return array
        place = piece.key, piece.shard
        if place not in self._open:
            self._open[place] = np.empty(_sources.extent(piece.shard), array.dtype), 0
        shard, filled = self._open.pop(place)
        inside = tuple(
            slice(start - origin, stop - origin)
            for (start, stop), (origin, _) in zip(piece.box, piece.shard, strict=True)
        )
        shard[inside] = array
        if filled + array.size == shard.size:
            return shard
        self._open[place] = shard, filled + array.size
        return None


def join(pieces: Stream) -> Iterator[tuple[Piece, np.ndarray]]:
    """Whole shards, each as soon as it is complete."""
    joiner = Joiner()
    for piece, array in pieces:
        if (array := joiner.add(piece, array)) is not None:
            yield piece._replace(box=piece.shard), array
        del array  # Or it stays alive while the next is computed.

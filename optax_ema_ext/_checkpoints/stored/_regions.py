"""Rectangular parts of arrays, and how an array is cut into them."""

import itertools
import math
from collections.abc import Iterable, Iterator

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]  # A start and a stop for each axis.

PIECE = 2**20  # The elements that are summed and written in one step.
_MOST_SHRINKAGE = 4  # A piece for several results is at most this many times smaller.


def whole(shape: Iterable[int]) -> Box:
    """The box that covers an array of this shape."""
    return tuple((0, size) for size in shape)


def of_slices(index: Iterable[slice] | None, shape: Shape) -> Box:
    """The box that these slices select in an array of this shape."""
    axes = zip(index or (), shape, strict=True)
    return tuple(span.indices(length)[:2] for span, length in axes)


def extent(box: Box) -> Shape:
    """The shape of the array that fills the box."""
    return tuple(stop - start for start, stop in box)


def size(box: Box) -> int:
    return math.prod(extent(box))


def slices(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """Indexes `box` in a whole array, or in an array that holds only `within`."""
    origins = [start for start, _ in within] if within else [0] * len(box)
    axes = zip(box, origins, strict=True)
    return tuple(slice(start - origin, stop - origin) for (start, stop), origin in axes)


def contains(outer: Box, inner: Box) -> bool:
    axes = zip(outer, inner, strict=True)
    return all(low <= start and stop <= high for (low, high), (start, stop) in axes)


def tiles(box: Box, shape: Shape) -> Iterator[Box]:
    """The parts of `box` on a grid of this cell shape, in row-major order."""
    if not size(box):
        return iter(())
    spans = []
    for (start, stop), step in zip(box, shape, strict=True):
        first_line = start - start % step + step
        edges = [start, *range(first_line, stop, step), stop]
        spans.append(itertools.pairwise(edges))
    return itertools.product(*spans)


def piece_shape(shape: Shape, chunk: Shape, results: int = 1) -> Shape:
    """A shape of about `PIECE` elements that suits an array stored in such chunks.

    A piece is either several whole chunks, or as large as a contiguous part of one.
    Each result holds a running sum of the piece, so a piece is up to four times smaller
    if there are several results.
    """
    target = PIECE // min(results, _MOST_SHRINKAGE)
    clipped = tuple(max(min(lengths), 1) for lengths in zip(chunk, shape, strict=True))
    if math.prod(clipped) <= target:
        return _several_chunks(shape, clipped, target)
    return _part_of_a_chunk(shape, clipped, target)


def _several_chunks(shape: Shape, chunk: Shape, target: int) -> Shape:
    """Repeats the chunk, along the last axes first, up to `target` elements."""
    piece = list(chunk)
    for axis in reversed(range(len(shape))):
        grown = piece[axis] * (target // math.prod(piece))
        piece[axis] = max(min(grown, shape[axis]), 1)
    return tuple(piece)


def _part_of_a_chunk(shape: Shape, chunk: Shape, target: int) -> Shape:
    """Cuts the chunk's first axes down to a contiguous part of about `target`."""
    piece = list(chunk)
    for axis, length in enumerate(piece):
        wanted = max(target // math.prod(piece[axis + 1 :]), 1)
        if wanted >= length:
            break
        # If other chunks follow on this axis, a piece that spans two is written twice.
        divisor = nearest_divisor(length, wanted)
        has_more_chunks = length < shape[axis]
        is_near = wanted / 2 <= divisor <= 2 * wanted
        piece[axis] = divisor if has_more_chunks and is_near else wanted
        if piece[axis] > 1:
            break
    return tuple(piece)


def divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return [*low, *(number // n for n in low)]


def nearest_divisor(number: int, wanted: int) -> int:
    """The divisor of `number` that is nearest to `wanted` on a log scale."""
    return min(divisors(number), key=lambda n: abs(math.log(n / wanted)))

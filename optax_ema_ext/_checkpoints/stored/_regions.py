"""Rectangular parts of arrays, and how an array is cut into them."""

import itertools
import math
from collections.abc import Iterable, Iterator

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]  # A start and a stop for each axis.

PIECE = 2**20  # The elements that are summed and written in one step.


def whole(shape: Iterable[int]) -> Box:
    return tuple((0, size) for size in shape)


def of_slices(index: Iterable[slice] | None, shape: Shape) -> Box:
    return tuple(x.indices(n)[:2] for x, n in zip(index or (), shape, strict=True))


def extent(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def size(box: Box) -> int:
    return math.prod(extent(box))


def slices(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """Indexes `box` in a whole array, or in an array that holds only `within`."""
    origins = [start for start, _ in within] if within else [0] * len(box)
    return tuple(slice(a - x, b - x) for (a, b), x in zip(box, origins, strict=True))


def contains(outer: Box, inner: Box) -> bool:
    return all(a <= c and d <= b for (a, b), (c, d) in zip(outer, inner, strict=True))


def tiles(box: Box, shape: Shape) -> Iterator[Box]:
    """The parts of `box` on a grid of this cell shape, in row-major order."""
    if not size(box):
        return iter(())
    spans = [
        itertools.pairwise([a, *range(a - a % step + step, b, step), b])
        for (a, b), step in zip(box, shape, strict=True)
    ]
    return itertools.product(*spans)


def piece_shape(shape: Shape, chunk: Shape, results: int = 1) -> Shape:
    """A shape of about `PIECE` elements that suits an array stored in such chunks.

    A piece is either several whole chunks, or as large as a contiguous part of one.
    Each result holds a running sum of it, so it is up to four times smaller if there
    are several.
    """
    target = PIECE // min(results, 4)
    piece = [max(min(a, b), 1) for a, b in zip(chunk, shape, strict=True)]
    if math.prod(piece) <= target:
        for axis in reversed(range(len(shape))):
            grown = piece[axis] * (target // math.prod(piece))
            piece[axis] = max(min(grown, shape[axis]), 1)
        return tuple(piece)
    for axis, length in enumerate(piece):
        wanted = max(target // math.prod(piece[axis + 1 :]), 1)
        if wanted >= length:
            break
        # If other chunks follow on this axis, a piece that spans two is written twice.
        divisor = nearest_divisor(length, wanted)
        is_near = length < shape[axis] and wanted / 2 <= divisor <= 2 * wanted
        piece[axis] = divisor if is_near else wanted
        if piece[axis] > 1:
            break
    return tuple(piece)


def divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return [*low, *(number // n for n in low)]


def nearest_divisor(number: int, wanted: int) -> int:
    return min(divisors(number), key=lambda n: abs(math.log(n / wanted)))

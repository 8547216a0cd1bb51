"""Bounds on what a checkpoint's metadata may ask for, far above those of real runs."""

import math
from collections.abc import Sequence

LEVELS = 100  # In a leaf's path.
ITEMS = 100_000  # In a list, and among a model's shards.
ELEMENTS = 2 * 10**12  # In one array.


class Exceeded(Exception):
    """A limit is exceeded. The text is worded to follow the checkpoint's name."""

    def __init__(self, what: str, count: int, limit: int) -> None:
        super().__init__(
            f"has {what} of {count:,}, and the limit is {limit:,}. No real run comes "
            "near that, so check where the file came from."
        )


def check(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise Exceeded(what, count, limit)


def check_path(path: Sequence[object]) -> None:
    """Raises if a path has too many levels. Both "/" and "." start a level."""
    text = "/".join(map(str, path))
    depth = 1 + text.count("/") + text.count(".")
    check("a path with a depth", depth, LEVELS)


def check_size(key: Sequence[str], *shapes: Sequence[int]) -> None:
    """Raises if any of an array's shapes has too many elements."""
    size = max(_size(shape) for shape in shapes)
    if size > ELEMENTS:
        raise Exceeded(f"the array {'/'.join(key)!r} with a size", size, ELEMENTS)


def _size(shape: Sequence[int]) -> int:
    """The number of elements, with an empty axis taken to have a length of one."""
    return math.prod(length or 1 for length in shape)

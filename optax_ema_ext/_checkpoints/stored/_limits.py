"""Bounds on what a checkpoint's metadata may ask for, far above those of real runs."""

import math
from collections.abc import Sequence

LEVELS = 100  # In a leaf's path.
ITEMS = 100_000  # In a list, and among a model's shards.
ELEMENTS = 2 * 10**12  # In one array.


class Exceeded(Exception):
    """Its text follows the checkpoint's name."""

    def __init__(self, what: str, count: int, limit: int) -> None:
        super().__init__(
            f"has {what} of {count:,}, and the limit is {limit:,}. No real run comes "
            "near that, so check where the file came from."
        )


def check(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise Exceeded(what, count, limit)


def check_path(path: Sequence[object]) -> None:
    text = "/".join(map(str, path))
    check("a path with a depth", 1 + text.count("/") + text.count("."), LEVELS)


def check_size(key: Sequence[str], *shapes: Sequence[int]) -> None:
    size = max(math.prod(length or 1 for length in shape) for shape in shapes)
    if size > ELEMENTS:
        raise Exceeded(f"the array {'/'.join(key)!r} with a size", size, ELEMENTS)

"""Cuts a plan into tasks, and estimates the memory that each one needs.

A task covers a region of one leaf that is made of whole stored chunks, so that each
chunk is fetched and decoded once. A large chunk is decoded as a stream, piece by piece.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from optax_ema_ext._checkpoints.engine._plan import Plan
from optax_ema_ext._checkpoints.storage._team import Team
from optax_ema_ext._checkpoints.stored import _regions
from optax_ema_ext._checkpoints.stored._leaves import Array
from optax_ema_ext._checkpoints.stored._regions import Box, Shape
from optax_ema_ext._util._keys import Key

# The parts of a leaf that this process holds, and whether it is the first to hold each.
Shards = Mapping[Box, bool]

_GROUP = 16  # The most inputs that are read and added in one step.
_WINDOW = 2**21  # The bytes that a decompressor holds.


class Task(NamedTuple):
    """Work for one thread.

    Attributes:
      key: The leaf; None if the arrays are read only for their checksums.
      arrays: What is read, by the index of the input.
      region: The part of the leaf.
      piece: The shape of the parts that are streamed, or None to read it all at once.
      group: How many inputs are read at once.
      request_size: The bytes that a stream fetches at once.
      memory: The most bytes that the task holds.
      is_counted: Whether it adds to checksums. Only one process counts each shard.
    """

    key: Key | None
    arrays: Mapping[int, Array]
    region: Box
    piece: Shape | None
    group: int
    request_size: int
    memory: int
    is_counted: bool


def bytes_read(arrays: Mapping[int, Array], box: Box) -> int:
    return _regions.size(box) * sum(x.spec.dtype.itemsize for x in arrays.values())


def _inputs(plan: Plan, key: Key) -> dict[int, Array]:
    """The arrays that a leaf needs."""
    needed = {n for x in plan.results for n in (x[key].base, *x[key].weights)}
    if key in plan.constants:
        needed |= {n for n in plan.compared if key in plan.inputs[n].arrays}
    return {n: plan.inputs[n].arrays[key] for n in sorted(needed)}


def _grid(arrays: Collection[Array], results: int) -> tuple[Shape, Shape, Shape]:
    """The shapes of the largest stored chunk, of a piece, and of a task's region."""
    chunk = tuple(map(max, zip(*(x.chunk for x in arrays), strict=True)))
    piece = _regions.piece_shape(next(iter(arrays)).spec.shape, chunk, results)
    return chunk, piece, tuple(map(max, chunk, piece))


def share(plan: Plan, chunks: Mapping[Key, Shape], team: Team) -> dict[Key, Shards]:
    """This process's parts of the leaves that are written in chunks of these shapes.

    A part is made of whole chunks, so that no two processes write to one. It is made of
    whole regions too, so the tasks and their rounding are those of a single process.
    """
    sizes = {}
    for key, written in chunks.items() if team.count > 1 else ():
        arrays = _inputs(plan, key)
        cell = map(math.lcm, _grid(arrays.values(), len(plan.results))[2], written)
        for box in _regions.tiles(_regions.whole(plan.specs[key].shape), tuple(cell)):
            sizes[key, box] = bytes_read(arrays, box)
    shards: dict[Key, dict[Box, bool]] = {key: {} for key, _ in sizes}
    for key, box in team.share(sizes):
        shards[key][box] = True
    return dict(shards)


def cut(
    plan: Plan, keys: Sequence[Key], shards: Mapping[Key, Shards], is_first: bool
) -> tuple[int, Iterator[Task]]:
    """The bytes that one process reads, and its tasks, which are made as they are due.

    `is_first` says that this process counts the unsharded leaves.
    """
    leaves: list[tuple[Key | None, Mapping[int, Array], Shards]] = []
    for key in keys:
        whole = {_regions.whole(plan.specs[key].shape): is_first}
        leaves.append((key, _inputs(plan, key), shards.get(key, whole)))
    # A checksum covers all of its checkpoint, and so the other arrays are read too.
    read = {array for _, arrays, _ in leaves for array in arrays.values()}
    for index, view in enumerate(plan.inputs):
        if view.checkpoint.checksum is not None and is_first:
            for array in view.checkpoint.view(view.checkpoint.leaves).arrays.values():
                if array not in read:
                    whole = {_regions.whole(array.spec.shape): True}
                    leaves.append((None, {index: array}, whole))
    total = sum(bytes_read(arrays, box) for _, arrays, own in leaves for box in own)
    return total, (task for leaf in leaves for task in _of_leaf(plan, *leaf))


def _of_leaf(
    plan: Plan, key: Key | None, arrays: Mapping[int, Array], shards: Shards
) -> Iterator[Task]:
    inputs, room = list(arrays.values()), plan.room
    bases = 0 if key is None else len({result[key].base for result in plan.results})
    results = [] if key is None else [plan.specs[key].dtype] * len(plan.results)
    itemsize = max(x.spec.dtype.itemsize for x in inputs)
    chunk, piece, cell = _grid(inputs, max(len(results), 1))
    per_element = sum(8 + dtype.itemsize for dtype in results)  # With float64 sums.
    chunked = sum(math.prod(x.chunk) > 1 for x in inputs)
    request_size = min(max(room // (16 * len(inputs)), 2**17), 2**23)

    def estimate(elements: int, fixed: int, decoding: int) -> tuple[int, int]:
        """How many inputs to add in one step, and the memory that this needs.

        A large group is several times faster. It leaves room for a second task if it
        can, but may always add a quarter to what the task needs anyway.
        """
        fixed += elements * (per_element + bases * itemsize)
        each, others = elements * itemsize + decoding, max(len(inputs) - bases, 1)
        spare = max(room // 2 - fixed, fixed // 4)
        most = min(max(spare // each, 1), _GROUP)
        group = math.ceil(others / math.ceil(others / most))  # Groups of equal size.
        return group, fixed + group * each

    for shard, is_counted in shards.items():
        for region in _regions.tiles(shard, cell):
            size, streamed = _regions.size(region), None
            decoding = 2 * itemsize * max(math.prod(chunk), size) if chunked else 0
            group, memory = estimate(size, 0, decoding)
            if size > math.prod(piece) and all(x.can_stream(region) for x in inputs):
                streams = chunked * (3 * request_size + _WINDOW)
                other = estimate(math.prod(piece), streams, 0)
                if other[1] < memory or other[1] <= room // 2:
                    (group, memory), streamed = other, piece
            yield Task(
                key, arrays, region, streamed, group, request_size, memory, is_counted
            )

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
_SUM_ITEMSIZE = 8  # The running sums are float64.
# The bytes that a stream fetches at once: the least, and the most.
_SMALLEST_REQUEST = 2**17
_LARGEST_REQUEST = 2**23
_REQUESTS_IN_ROOM = 16  # How many requests of every input should fit in a plan's room.
_REQUESTS_PER_STREAM = 3  # How many requests' bytes a stream may hold.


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


class _Leaf(NamedTuple):
    """What one process reads of a leaf. `key` and `arrays` are as in `Task`."""

    key: Key | None
    arrays: Mapping[int, Array]
    shards: Shards


class _Grid(NamedTuple):
    """The shapes by which a leaf is cut.

    Attributes:
      chunk: The largest stored chunk.
      piece: A part that is streamed.
      region: The part that one task covers.
    """

    chunk: Shape
    piece: Shape
    region: Shape


def bytes_read(arrays: Mapping[int, Array], box: Box) -> int:
    """The bytes in this part of all the arrays together."""
    return _regions.size(box) * sum(x.spec.dtype.itemsize for x in arrays.values())


def _inputs(plan: Plan, key: Key) -> dict[int, Array]:
    """The arrays that a leaf needs, by the index of the input."""
    needed = set()
    for result in plan.results:
        needed.add(result[key].base)
        needed.update(result[key].weights)
    if key in plan.constants:
        needed |= {index for index in plan.compared if key in plan.inputs[index].arrays}
    return {index: plan.inputs[index].arrays[key] for index in sorted(needed)}


def _grid(arrays: Collection[Array], results: int) -> _Grid:
    chunks = [array.chunk for array in arrays]
    chunk = tuple(max(lengths) for lengths in zip(*chunks, strict=True))
    shape = next(iter(arrays)).spec.shape
    piece = _regions.piece_shape(shape, chunk, results)
    return _Grid(chunk, piece, region=tuple(map(max, chunk, piece)))


def share(plan: Plan, chunks: Mapping[Key, Shape], team: Team) -> dict[Key, Shards]:
    """This process's parts of the leaves that are written in chunks of these shapes.

    A part is made of whole chunks, so that no two processes write to one. It is made of
    whole regions too, so the tasks and their rounding are those of a single process.
    """
    if team.count == 1:
        return {}
    sizes = {}
    for key, written_chunk in chunks.items():
        arrays = _inputs(plan, key)
        grid = _grid(arrays.values(), len(plan.results))
        part = tuple(map(math.lcm, grid.region, written_chunk))
        for box in _regions.tiles(_regions.whole(plan.specs[key].shape), part):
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
    leaves = []
    for key in keys:
        whole = {_regions.whole(plan.specs[key].shape): is_first}
        leaves.append(_Leaf(key, _inputs(plan, key), shards.get(key, whole)))
    if is_first:
        leaves += _only_for_checksums(plan, leaves)
    total_bytes = 0
    for leaf in leaves:
        total_bytes += sum(bytes_read(leaf.arrays, box) for box in leaf.shards)
    return total_bytes, _tasks_of(plan, leaves)


def _only_for_checksums(plan: Plan, summed: Sequence[_Leaf]) -> list[_Leaf]:
    """The arrays that no sum reads, in the inputs whose checksum covers every array."""
    already_read = set()
    for leaf in summed:
        already_read.update(leaf.arrays.values())
    leaves = []
    for index, view in enumerate(plan.inputs):
        checkpoint = view.checkpoint
        if checkpoint.checksum is None:
            continue
        for array in checkpoint.view(checkpoint.leaves).arrays.values():
            if array not in already_read:
                whole = {_regions.whole(array.spec.shape): True}
                leaves.append(_Leaf(None, {index: array}, whole))
    return leaves


def _tasks_of(plan: Plan, leaves: Sequence[_Leaf]) -> Iterator[Task]:
    for leaf in leaves:
        cutter = _Cutter(plan, leaf)
        for shard, is_counted in leaf.shards.items():
            for region in _regions.tiles(shard, cutter.grid.region):
                yield cutter.task(region, is_counted)


class _Cost(NamedTuple):
    """How many inputs to add in one step, and the bytes that a task then holds."""

    group: int
    memory: int


class _Cutter:
    """Makes the tasks of one leaf, each with an estimate of its memory."""

    def __init__(self, plan: Plan, leaf: _Leaf) -> None:
        self._leaf = leaf
        self._room = plan.room
        arrays = list(leaf.arrays.values())
        self._itemsize = max(array.spec.dtype.itemsize for array in arrays)
        self._chunked_inputs = sum(1 for array in arrays if math.prod(array.chunk) > 1)
        request_size = self._room // (_REQUESTS_IN_ROOM * len(arrays))
        self._request_size = min(max(request_size, _SMALLEST_REQUEST), _LARGEST_REQUEST)

        # A task holds its bases, sums and results throughout. It reads the other inputs
        # in groups.
        if leaf.key is None:
            self.grid = _grid(arrays, results=1)
            self._held_per_element = 0
            self._other_inputs = len(arrays)
        else:
            results = len(plan.results)
            bases = len({result[leaf.key].base for result in plan.results})
            per_result = _SUM_ITEMSIZE + plan.specs[leaf.key].dtype.itemsize
            self.grid = _grid(arrays, results)
            self._held_per_element = results * per_result + bases * self._itemsize
            self._other_inputs = max(len(arrays) - bases, 1)

    def task(self, region: Box, is_counted: bool) -> Task:
        """The task for a region. It streams if that saves memory or fits well."""
        piece = None
        cost = self._cost_at_once(region)
        if self._can_stream(region):
            streamed = self._cost_of_streaming()
            if streamed.memory < cost.memory or streamed.memory <= self._room // 2:
                piece = self.grid.piece
                cost = streamed
        return Task(
            key=self._leaf.key,
            arrays=self._leaf.arrays,
            region=region,
            piece=piece,
            group=cost.group,
            request_size=self._request_size,
            memory=cost.memory,
            is_counted=is_counted,
        )

    def _can_stream(self, region: Box) -> bool:
        if _regions.size(region) <= math.prod(self.grid.piece):
            return False
        return all(array.can_stream(region) for array in self._leaf.arrays.values())

    def _cost_at_once(self, region: Box) -> _Cost:
        elements = _regions.size(region)
        decoding = 0
        if self._chunked_inputs:
            decoding = 2 * self._itemsize * max(math.prod(self.grid.chunk), elements)
        return self._cost(elements, streams=0, decoding=decoding)

    def _cost_of_streaming(self) -> _Cost:
        per_stream = _REQUESTS_PER_STREAM * self._request_size + _WINDOW
        streams = self._chunked_inputs * per_stream
        return self._cost(math.prod(self.grid.piece), streams=streams, decoding=0)

    def _cost(self, elements: int, streams: int, decoding: int) -> _Cost:
        """Chooses how many inputs to add in one step.

        A large group is several times faster. The group leaves room for a second task
        if it can, but may always add a quarter to what the task needs anyway.

        Args:
          elements: The size of the part that is summed at once.
          streams: The bytes that all the task's streams hold.
          decoding: The extra bytes that each input needs while it is read.
        """
        fixed = streams + elements * self._held_per_element
        per_input = elements * self._itemsize + decoding
        spare = max(self._room // 2 - fixed, fixed // 4)
        largest_group = min(max(spare // per_input, 1), _GROUP)
        steps = math.ceil(self._other_inputs / largest_group)
        group = math.ceil(self._other_inputs / steps)  # The groups are of equal size.
        return _Cost(group, memory=fixed + group * per_input)

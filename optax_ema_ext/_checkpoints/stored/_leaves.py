"""The leaves of a checkpoint, before any of their values is read."""

import abc
import dataclasses
import math
from collections.abc import Container
from typing import NamedTuple, Protocol

import numpy as np

from optax_ema_ext._checkpoints import _vocabulary
from optax_ema_ext._checkpoints.storage._storage import Pending
from optax_ema_ext._checkpoints.stored import _limits
from optax_ema_ext._checkpoints.stored._regions import Box, Shape
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Key, Tree


class Spec(NamedTuple):
    """An array's shape and dtype."""

    shape: Shape
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        """Whether it is real or complex. NumPy has no kind for bfloat16 and float8."""
        return self.dtype.kind in "fc" or "float" in self.dtype.name


class Reader(Protocol):
    """Reads parts of one array."""

    def read(self, box: Box) -> Pending:
        """Starts to read a part of an array. The result is contiguous."""
        ...


class Array(abc.ABC):
    """A stored array. Threads may share it."""

    def open(self) -> None:  # noqa: B027
        """Starts to fetch `spec` and `chunk`, if that takes a request."""

    @property
    @abc.abstractmethod
    def spec(self) -> Spec: ...

    @property
    def chunk(self) -> Shape:
        """The shape of the smallest part that `read` can fetch and decode alone."""
        return (1,) * self.spec.ndim

    @abc.abstractmethod
    def read(self, box: Box) -> Pending: ...

    def can_stream(self, region: Box) -> bool:
        """Whether `stream` can decode this region without holding all of it."""
        return math.prod(self.chunk) == 1

    def stream(self, region: Box, request_size: int) -> Reader:
        """A reader for contiguous parts of `region`, which are asked for in order."""
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """A leaf of a checkpoint.

    Attributes:
      key: Its path in the checkpoint.
      value: An array, or the text of a string.
      is_number: Whether it was saved from a bare number, and not from an array.
      key_impl: If it is a typed PRNG key, the name of the generator.
    """

    key: Key
    value: Array | str
    is_number: bool = False
    key_impl: str | None = None

    def __post_init__(self) -> None:
        _limits.check_path(self.key)

    @property
    def array(self) -> Array:
        assert isinstance(self.value, Array)
        return self.value

    @property
    def shape(self) -> Shape:
        return () if isinstance(self.value, str) else self.value.spec.shape


def leaves_of(tree: Tree) -> dict[Key, Stored]:
    """The leaves of a stored tree, by their paths in that tree."""
    leaves = {}
    for path, node in _keys.walk(tree):
        if isinstance(node, Stored):
            leaves[tuple(map(str, path))] = node
    return leaves


def pruned(tree: Tree, kept: Container[Key], *, by_name: bool = False) -> Tree:
    """`tree` with only the `kept` leaves. In a list, None stands for a dropped item.

    Empty nodes stay, because a restore's target has them too. With `by_name`, an empty
    node that is named as an optimizer's state is dropped as well.
    """

    def stays(name: object, node: Tree) -> bool:
        leaves = leaves_of(node).values()
        if leaves:
            return any(leaf.key in kept for leaf in leaves)
        return not (by_name and _vocabulary.OPTIMIZER.fullmatch(str(name)))

    def visit(node: Tree) -> Tree:
        if isinstance(node, dict):
            return {k: visit(x) for k, x in node.items() if stays(k, x)}
        if isinstance(node, list):
            return [visit(x) if stays(n, x) else None for n, x in enumerate(node)]
        return node

    return visit(tree)

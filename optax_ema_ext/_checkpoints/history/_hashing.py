"""The hash of a checkpoint's weights, which is a step's identity. It is stored.

A leaf's hash is the sum of `word[i] * BASE**i` modulo 2**64, over the 32-bit words of
its values in float32 or wider. Pieces can be added in any order, so the hash does not
depend on the format, the chunks or the threads. It guards against accidents only.
"""

import functools
import math
import threading
from collections.abc import Mapping

import numpy as np

from optax_ema_ext._checkpoints.engine import _executor, _plan
from optax_ema_ext._checkpoints.history import _stamps
from optax_ema_ext._checkpoints.rules._selection import Selection
from optax_ema_ext._checkpoints.stored import _names, _regions
from optax_ema_ext._checkpoints.stored._contents import Sink
from optax_ema_ext._checkpoints.stored._leaves import Spec
from optax_ema_ext._checkpoints.stored._regions import Box
from optax_ema_ext._util._keys import Key

_BASE = 0x9E3779B97F4A7C15
_MODULUS = 2**64
_FORM = 4  # A hash starts with so many digits that stand for the paths and shapes.


class Hasher(Sink):
    """Takes the pieces of these weights, and ignores those of other leaves."""

    def __init__(self, weights: Mapping[Key, Spec]) -> None:
        self.wanted = list(weights)
        self._shapes = {key: spec.shape for key, spec in weights.items()}
        self._sums = dict.fromkeys(weights, 0)
        self._lock = threading.Lock()

    def write(self, key: Key, box: Box, array: np.ndarray) -> None:
        if key in self._sums:
            piece = _sum_of_piece(array, box, self._shapes[key])
            with self._lock:
                self._sums[key] = (self._sums[key] + piece) % _MODULUS

    def result(self) -> str:
        """The hash: a few digits for the paths and shapes, and then the values'."""
        keys = sorted(self._sums, key=_names.parts)
        form = [(_names.parts(key), list(map(int, self._shapes[key]))) for key in keys]
        sums = [self._sums[key] for key in keys]
        return _stamps.digest(form, _FORM) + _stamps.digest(sums)


def of(selection: Selection) -> str:
    """Reads the weights of a checkpoint, and hashes them."""
    checkpoint = selection.checkpoint
    view = checkpoint.view({key: checkpoint.leaves[key] for key in selection.weights})
    plan = _plan.copying(view, view.specs)._replace(memory=selection.options.memory)
    hasher = Hasher(view.specs)
    _executor.execute(plan, [hasher])
    return hasher.result()


def are_of_one_model(a: str, b: str) -> bool:
    """Whether two hashes are of weights with the same paths and shapes."""
    return a[:_FORM] == b[:_FORM]


def _sum_of_piece(array: np.ndarray, box: Box, shape: tuple[int, ...]) -> int:
    """`sum(word[i] * BASE**i)` over one piece, where i is a word's index in the leaf.

    The piece is `box` of a leaf of this `shape`. The caller reduces the result.
    """
    if array.itemsize < 4:  # So that each value fills whole words.
        array = array.astype(np.float32)
    words = np.ascontiguousarray(array).reshape(-1).view(np.uint32)
    width = array.itemsize // 4  # The words in one value.
    strides = [width * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # The words within one value are a last axis. Each pass sums over one axis, and
    # uint64 wraps around at the modulus.
    axes = [*zip(strides, _regions.extent(box), strict=True), (1, width)]
    for stride, length in reversed(axes):
        if length > 1:
            rows = words.reshape(-1, length)
            words = np.einsum("ij,j->i", rows, _powers(stride, length))
    offset = sum(x * start for x, (start, _) in zip(strides, box, strict=True))
    return int(words[0]) * pow(_BASE, int(offset), _MODULUS)


@functools.lru_cache(maxsize=16)
def _powers(stride: int, length: int) -> np.ndarray:
    """`BASE ** (stride * i)`, for i from 0 to `length`."""
    factors = np.full(length, pow(_BASE, int(stride), _MODULUS), np.uint64)
    factors[0] = 1
    return np.cumprod(factors)

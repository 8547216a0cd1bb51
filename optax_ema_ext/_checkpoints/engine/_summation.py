"""The one weighted sum of stored arrays.

A result's base is the last input that it uses. With weights w,

    result = base - sum(w_i * (base - x_i)) / sum(w_i)

in float64, rounded once. Differences leave a frozen weight exact, and keep large
weights of opposite signs from cancelling. Dividing last keeps a plain mean exact.

Inputs of equal weight share one difference, `k * base - (x_1 + ... + x_k)`, so each
costs one addition. That is as exact, since float64 has at least 29 bits to spare for
narrower inputs. float64 inputs get a difference each.
"""

import collections
import itertools
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from optax_ema_ext._checkpoints.engine._plan import Mix

BLOCK = 2**18  # Elements. The buffers for one block stay in the processor's cache.
_DROPPED = np.uint64(2**29 - 1)  # The bits that float64 has and float32 lacks.
# The bits of bfloat16's infinity, with the sign shifted out. Those of NaN are greater.
_SHIFTED_INFINITY = 0xFF00


class NonFiniteInput(ArithmeticError):
    """The input with this index holds NaN, or an infinity that the others lack."""

    def __init__(self, index: int) -> None:
        self.index = index


def _as_native(array: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    """bfloat16 as float32, by a shift that is quicker than its cast.

    The result lies in `buffer`. An array of another dtype is returned as it is.
    """
    if array.dtype != ml_dtypes.bfloat16:
        return array
    bits = buffer[: array.size]
    bits[:] = array.view(np.uint16)
    bits <<= 16
    return bits.view(np.float32)


def _is_finite(array: np.ndarray) -> bool:
    if array.dtype == ml_dtypes.bfloat16:  # Its own isfinite is several times slower.
        return (array.view(np.uint16) << 1).max() < _SHIFTED_INFINITY
    return bool(np.isfinite(array).all())


def _round_to_odd(exact: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    """float32 values whose last bit says whether any later bit was set.

    A cast to a narrower dtype by way of float32 is far quicker, but rounds twice. From
    these values, the cast gives what rounding once would. Both arguments are
    overwritten.
    """
    bits = exact.view(np.uint64)
    sticky = buffer.view(np.uint64)
    np.bitwise_and(bits, _DROPPED, out=sticky)
    sticky += _DROPPED
    bits |= sticky
    bits &= ~_DROPPED
    return exact.astype(np.float32)


class Total:
    """The running sum for one piece of one result."""

    def __init__(self, mix: Mix, base: np.ndarray, dtype: np.dtype) -> None:
        self._mix = mix
        self._shape = base.shape
        self._dtype = dtype
        self._base = base.reshape(-1)
        self._wide = np.dtype(np.complex128 if base.dtype.kind == "c" else np.float64)
        self._scale = max(map(abs, mix.weights.values()))
        edges = [*range(0, base.size, BLOCK), base.size]
        self._blocks = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        self._sums = np.zeros(base.size, self._wide)

    def _buffers(self) -> tuple[np.ndarray, np.ndarray]:
        """Scratch space for one block: for wide values, and for `_as_native`."""
        size = min(self._base.size, BLOCK)
        return np.empty(size, self._wide), np.empty(size, np.uint32)

    def _groups(self, arrays: Mapping[int, np.ndarray]) -> list[list[int]]:
        """The inputs that the result uses, in groups that can share a difference."""
        groups = collections.defaultdict(list)
        for index, array in arrays.items():
            if index in self._mix.weights and index != self._mix.base:
                is_wide = max(array.itemsize, self._base.itemsize) > 4
                alone = index if is_wide else None  # A wide input shares with no other.
                groups[self._mix.weights[index], alone].append(index)
        return list(groups.values())

    @np.errstate(invalid="ignore", over="ignore")
    def add(self, arrays: Mapping[int, np.ndarray]) -> None:
        """Adds a piece of some inputs, by index. It skips any that have no weight."""
        buffer, bits = self._buffers()
        for block, group in itertools.product(self._blocks, self._groups(arrays)):
            base = self._base[block]
            parts = [arrays[index].reshape(-1)[block] for index in group]
            gap = buffer[: base.size]
            gap[:] = _as_native(base, bits)
            if len(group) > 1:
                gap *= len(group)
            for part in parts:
                np.subtract(gap, _as_native(part, bits), out=gap, dtype=self._wide)
            if not _is_finite(gap):
                self._check_infinities(base, group, parts, ~np.isfinite(gap))
                gap[~np.isfinite(gap)] = 0
            weight = self._mix.weights[group[0]] / self._scale
            if weight != 1:
                gap *= weight
            self._sums[block] += gap

    def _check_infinities(
        self,
        base: np.ndarray,
        group: Sequence[int],
        parts: Sequence[np.ndarray],
        where: np.ndarray,
    ) -> None:
        """Raises unless all inputs hold the same infinity at `where`, as in a mask."""
        for index, part in zip(group, parts, strict=True):
            if (~np.isfinite(part) & (part != base)).any():
                raise NonFiniteInput(index)
        if any((where & (part != base)).any() for part in parts):
            raise NonFiniteInput(self._mix.base)

    @np.errstate(invalid="ignore", over="ignore")
    def finish(self) -> np.ndarray:
        """The result. It raises `OverflowError` if that is too large for its dtype."""
        result = np.empty(self._base.size, self._dtype)
        buffer, bits = self._buffers()
        divisor = sum(x / self._scale for x in self._mix.weights.values())
        for block in self._blocks:
            base = self._base[block]
            exact = self._sums[block]
            exact /= divisor
            np.subtract(_as_native(base, bits), exact, out=exact, dtype=self._wide)
            if self._dtype.itemsize < 4:
                exact = _round_to_odd(exact, buffer[: base.size])
            result[block] = exact
            if not _is_finite(result[block]):
                if np.isnan(base).any():
                    raise NonFiniteInput(self._mix.base)
                if (np.isfinite(base) & ~np.isfinite(result[block])).any():
                    raise OverflowError
        return result.reshape(self._shape)

"""The one weighted sum of stored arrays, for any number of results.

Each result has a base: the last source that it uses. With weights w,

    result = base - sum(w_i * (base - x_i)) / sum(w_i)

in float64, rounded once. Differences leave a frozen weight exact, and keep large
weights of opposite signs from cancelling. Dividing last keeps a plain mean exact.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# The float64 differences that are held at once. Fewer would stay in the cache, but the
# calls would be so short that threads spend their time waiting for the interpreter.
_BLOCK = 2**20
# BLAS keeps to one thread for so few columns, and our own threads get the cores.
_COLUMNS = 1024
_GROUP_BYTES = 2**25  # The inputs that are held at once, for each result.
_SCRATCH = threading.local()


class NotFinite(ArithmeticError):
    """The source with this index holds NaN, or an infinity that the others lack."""

    def __init__(self, source: int) -> None:
        self.source = source


def weighted_sums(
    read: Callable[[int], np.ndarray],
    weights: np.ndarray,
    bases: Sequence[int],
    dtype: np.dtype,
) -> list[np.ndarray]:
    """Sums one piece of a leaf, and reads each source's part of it once.

    Args:
      read: Gives the piece from the source with this index.
      weights: A row for each result, and a column for each source.
      bases: The index of each result's base.
      dtype: The dtype of the results.

    Raises:
      NotFinite: If a result would not be finite, unless every input is the same.
      OverflowError: If a result is too large for `dtype`.
    """
    held = {base: read(base) for base in sorted(set(bases))}
    first = held[bases[0]]
    rows = {base: np.flatnonzero(np.equal(bases, base)) for base in held}
    totals = {base: _Total(base, held[base], weights[rows[base]]) for base in held}
    used = np.flatnonzero(weights.any(0)).tolist()
    # Several sources at a time make one matrix product, which serves every result.
    count = max(_GROUP_BYTES * min(len(bases), 2) // max(first.nbytes, 1), 1)
    *earlier, final = (used[n : n + count] for n in range(0, len(used), count))

    def fetch(indices: list[int]) -> dict[int, np.ndarray]:
        return {n: held[n] if n in held else read(n) for n in indices}

    results = {}
    with np.errstate(invalid="ignore", over="ignore"):
        for group in map(fetch, earlier):
            for total in totals.values():
                total.add(group)
            del group
        group = fetch(final)
        for base, total in totals.items():
            results |= dict(zip(rows[base], total.finish(group, dtype), strict=True))
    return [results[row].reshape(first.shape) for row in range(len(bases))]


def _blocks(size: int, rows: int) -> Iterator[slice]:
    step = max(_BLOCK // max(rows, 16) // _COLUMNS, 1) * _COLUMNS
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def _scratch(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Memory that this thread uses again. Fresh pages cost more than the arithmetic."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not hasattr(_SCRATCH, name) or getattr(_SCRATCH, name).size < size:
        setattr(_SCRATCH, name, np.empty(size, np.uint8))
    return getattr(_SCRATCH, name)[:size].view(dtype).reshape(shape)


def _widen(array: np.ndarray, out: np.ndarray) -> np.ndarray:
    if array.dtype == jnp.bfloat16:  # The top half of a float32; its own cast is slow.
        bits = _scratch("bits", array.shape, np.uint32)
        array = np.left_shift(array.view(np.uint16), 16, out=bits, dtype=np.uint32)
        array = array.view(np.float32)
    out[...] = array
    return out


def _round(exact: np.ndarray, out: np.ndarray) -> None:
    if out.dtype != jnp.bfloat16:
        out[...] = exact
        return
    # By way of float32 is ten times as fast, and differs only where that makes a tie.
    out[...] = near = exact.astype(np.float32)
    false_ties = (near.view(np.uint32) << 16 == 2**31) & (near != exact)
    out[false_ties] = exact[false_ties]


class _Total:
    """The running sums of the results that share a base."""

    def __init__(self, index: int, base: np.ndarray, weights: np.ndarray) -> None:
        self._index, self._base = index, base.reshape(-1)
        self._weights = weights / abs(weights).max(1, keepdims=True)
        self._wide = np.complex128 if np.iscomplexobj(base) else np.float64
        self._sums: np.ndarray | None = None

    def _wide_base(self, block: slice) -> np.ndarray:
        base = self._base[block]
        return _widen(base, _scratch("base", base.shape, self._wide))

    def _part(
        self, group: dict[int, np.ndarray], block: slice, base: np.ndarray
    ) -> np.ndarray:
        """`sum(w_i * (base - x_i))` over a group, with a row for each result."""
        weights, runs = self._weights[:, list(group)], math.ceil(base.size / _COLUMNS)
        width = min(base.size, _COLUMNS)
        gaps = _scratch("gaps", (len(group), runs * width), self._wide)
        part = _scratch("part", (len(weights), runs * width), self._wide)
        gaps[:, base.size :] = 0
        for gap, array in zip(gaps[:, : base.size], group.values(), strict=True):
            np.subtract(base, _widen(array.reshape(-1)[block], gap), out=gap)

        def multiply() -> None:
            a, b = (x.reshape(len(x), runs, width).swapaxes(0, 1) for x in (gaps, part))
            np.matmul(weights, a, out=b)

        multiply()
        if not np.isfinite(part[0]).all():  # 0 * inf is NaN, so one row tells.
            for gap, (index, array) in zip(
                gaps[:, : base.size], group.items(), strict=True
            ):
                x = array.reshape(-1)[block].astype(self._wide)
                gap[x == base] = 0  # An infinity that both hold, as in a mask.
                if (bad := ~np.isfinite(gap)).any():
                    raise NotFinite(self._index if np.isfinite(x[bad]).all() else index)
            multiply()
        return part[:, : base.size]

    def _own(self, group: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        used = self._weights.any(0)
        return {n: x for n, x in group.items() if used[n] and n != self._index}

    def add(self, group: dict[int, np.ndarray]) -> None:
        if not (group := self._own(group)):
            return
        if self._sums is None:
            self._sums = np.zeros((len(self._weights), self._base.size), self._wide)
        for block in _blocks(self._base.size, max(len(group), len(self._weights))):
            self._sums[:, block] += self._part(group, block, self._wide_base(block))

    def finish(self, group: dict[int, np.ndarray], dtype: np.dtype) -> list[np.ndarray]:
        """Adds the last group. If that is the only one, no sums are ever stored."""
        group, divisors = self._own(group), self._weights.sum(1, keepdims=True)
        results = [np.empty(self._base.size, dtype) for _ in self._weights]
        narrowed = float(jnp.finfo(dtype).max) < float(jnp.finfo(self._base.dtype).max)
        for block in _blocks(self._base.size, max(len(group), len(results))):
            base = self._wide_base(block)
            if np.isnan(base).any():
                raise NotFinite(self._index)
            sums = self._part(group, block, base)
            sums += 0.0 if self._sums is None else self._sums[:, block]  # Never -0.0.
            sums /= divisors
            for exact, result in zip(
                np.subtract(base, sums, out=sums), results, strict=True
            ):
                _round(exact, result[block])
                if narrowed and (np.isfinite(exact) > np.isfinite(result[block])).any():
                    raise OverflowError
        return results

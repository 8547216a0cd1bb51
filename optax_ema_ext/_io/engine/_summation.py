"""The one weighted sum of stored arrays.

A result's base is the last input that it uses. With weights w,

    result = base - sum(w_i * (base - x_i)) / sum(w_i)

in float64, rounded once. Differences leave a frozen weight exact, and keep large
weights of opposite signs from cancelling. Dividing last keeps a plain mean exact.

Large blocks run compiled by XLA. XLA flushes subnormal numbers to zero, so the compiled
code turns them into NaN. NumPy then repeats any block that is not finite, with the same
two functions, and finds out whether an input is at fault.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from optax_ema_ext._io import _storage
from optax_ema_ext._io.engine._plan import Mix

BLOCK = 2**17  # Elements. With one size, each dtype is compiled once.
_ZEROS = _storage.buffer(8 * BLOCK).view(np.float64)
_ZEROS[:] = 0
_COMPILED_DTYPES = tuple(map(np.dtype, (jnp.bfloat16, np.float16, np.float32)))
# It moved out of jax.experimental in jax 0.8.
_enable_x64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)[
    "enable_x64"
]


class NotFinite(ArithmeticError):
    """The input with this index holds NaN, or an infinity that the others lack."""

    def __init__(self, index: int) -> None:
        self.index = index


def _widen(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    if array.dtype == np.float16:  # Its subnormal numbers are normal in float32.
        return array.astype(np.float64)
    shift = 32 - 8 * array.dtype.itemsize
    bits = array.view(f"u{array.dtype.itemsize}").astype(np.uint32) << shift
    is_subnormal = (bits << 1) - 1 < 2**24 - 1
    return jnp.where(is_subnormal, np.nan, bits.view(np.float32)).astype(np.float64)


def _add(sums: Any, weights: Any, base: Any, arrays: Sequence[Any]) -> Any:
    base = _widen(base)
    for n, array in enumerate(map(_widen, arrays)):
        gap = base - array
        if isinstance(gap, np.ndarray):
            gap[array == base] = 0  # Both may hold the same infinity, as in a mask.
        sums = sums + weights[n] * gap
    return sums


def _finish(sums: Any, divisor: Any, base: Any, dtype: np.dtype) -> Any:
    exact = _widen(base) - sums / divisor
    if not isinstance(exact, np.ndarray):
        exact = jnp.where((exact != 0) & (abs(exact) < 2.0**-126), np.nan, exact)
    if dtype.itemsize < 4:
        # A cast by way of float32 is far quicker, but rounds twice. That is harmless if
        # the bits that float32 drops are collected in its last bit ("round to odd").
        bits, dropped = exact.view(np.uint64), np.uint64(2**29 - 1)
        exact = ((bits | ((bits & dropped) + dropped)) & ~dropped).view(np.float64)
        exact = exact.astype(np.float32)
    return exact.astype(dtype)


_compiled_add = jax.jit(_add)
_compiled_finish = jax.jit(_finish, static_argnums=3)


@functools.cache
def _cpu() -> Any:
    """The device to compile for, or None if the caller's JAX has no CPU backend."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


@contextlib.contextmanager
def _own_settings(compiled: bool) -> Iterator[None]:
    """Overrides the caller's JAX settings, in this thread alone."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(np.errstate(invalid="ignore", over="ignore"))
        if compiled:
            stack.enter_context(_enable_x64(True))
            stack.enter_context(jax.default_device(_cpu()))
            stack.enter_context(jax.transfer_guard("allow"))
            stack.enter_context(jax.debug_nans(False))
            stack.enter_context(jax.debug_infs(False))
        yield


def _padded(array: np.ndarray) -> np.ndarray:
    if array.size == BLOCK:
        return array
    padded = _storage.buffer(BLOCK * array.itemsize)
    padded[: array.nbytes], padded[array.nbytes :] = array.view(np.uint8), 0
    return padded.view(array.dtype)


def _is_finite(array: np.ndarray) -> bool:
    if array.dtype == jnp.bfloat16:  # Its own isfinite is several times slower.
        return (array.view(np.uint16) << 1).max() < 0xFF00
    return bool(np.isfinite(array).all())


class Total:
    """The running sum for one piece of one result."""

    def __init__(self, mix: Mix, base: np.ndarray, dtype: np.dtype) -> None:
        self._mix, self._shape, self._dtype = mix, base.shape, dtype
        self._base = base.reshape(-1)
        self._scale = max(map(abs, mix.weights.values()))
        edges = [*range(0, base.size, BLOCK), base.size]
        self._blocks = [slice(*x) for x in itertools.pairwise(edges)]
        self._sums: list[np.ndarray | None] = [None] * len(self._blocks)

    def _compiles(self, block: slice, *dtypes: np.dtype) -> bool:
        return (
            block.stop - block.start >= BLOCK // 4
            and all(x in _COMPILED_DTYPES for x in (self._base.dtype, *dtypes))
            and _cpu() is not None
        )

    def _so_far(self, n: int) -> np.ndarray:
        sums, block = self._sums[n], self._blocks[n]
        return _ZEROS[: block.stop - block.start] if sums is None else sums

    def add(self, arrays: Mapping[int, np.ndarray]) -> None:
        """Adds those of these inputs that the result uses."""
        mix = self._mix
        used = [n for n in arrays if n in mix.weights and n != mix.base]
        weights = np.array([mix.weights[n] / self._scale for n in used])
        for n, block in enumerate(self._blocks if used else ()):
            base, before = self._base[block], self._so_far(n)
            group = [arrays[index].reshape(-1)[block] for index in used]
            compiled = self._compiles(block, *(x.dtype for x in group))
            with _own_settings(compiled):
                if compiled:
                    sums = _compiled_add(
                        _padded(before), weights, _padded(base), [*map(_padded, group)]
                    )
                    self._sums[n] = sums = np.asarray(sums)[: base.size]
                    if _is_finite(sums):
                        continue
                self._sums[n] = sums = _add(before, weights, base, group)
                if not _is_finite(sums):
                    raise NotFinite(self._culprit(base, used, group))

    def _culprit(
        self, base: np.ndarray, used: Sequence[int], group: Sequence[np.ndarray]
    ) -> int:
        for index, array in zip(used, group, strict=True):
            if (~np.isfinite(array) & (array != base)).any():
                return index
        return self._mix.base

    def finish(self) -> np.ndarray:
        """The result. It raises `OverflowError` if that is too large for its dtype."""
        dtype, result = self._dtype, np.empty(self._base.size, self._dtype)
        divisor = np.float64(sum(x / self._scale for x in self._mix.weights.values()))
        for n, block in enumerate(self._blocks):
            base, sums = self._base[block], self._so_far(n)
            self._sums[n], compiled = None, self._compiles(block, dtype)
            with _own_settings(compiled):
                if compiled:
                    out = _compiled_finish(_padded(sums), divisor, _padded(base), dtype)
                    result[block] = np.asarray(out)[: base.size]
                    if _is_finite(result[block]):
                        continue
                result[block] = _finish(sums, divisor, base, dtype)
                if np.isnan(base).any():
                    raise NotFinite(self._mix.base)
                if (np.isfinite(base) & ~np.isfinite(result[block])).any():
                    raise OverflowError
        return result.reshape(self._shape)

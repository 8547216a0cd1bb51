"""Looks at the arrays as they pass, for what would make their sum meaningless."""

import collections
import threading
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from optax_ema_ext._io import _sources
from optax_ema_ext._io._sources import Piece, Source, Spec
from optax_ema_ext._tree import _messages
from optax_ema_ext._tree._paths import Key

_SAMPLE = 4096  # The elements of each matrix that show whether runs are related.
_UNRELATED = 0.5  # At this cosine, two models are as far from each other as from zero.


def may_be_quantized(spec: Spec) -> bool:
    if jnp.issubdtype(spec.dtype, jnp.floating):
        return spec.dtype.itemsize == 1
    is_integer = jnp.issubdtype(spec.dtype, jnp.integer)
    return is_integer and spec.ndim > 1 and not _sources.may_be_prng_key(spec)


class Inspection:
    """Compares inputs with the last of them. Threads may share it."""

    def __init__(self, sources: Sequence[Source], weights: np.ndarray) -> None:
        self._sources = sources
        # The start of a long run may well be far from its end, and counts for little.
        self._matter = (abs(weights) >= 0.1 * abs(weights).max(1, keepdims=True)).any(0)
        self._lock = threading.Lock()
        self._quantized: set[Key] = set()
        # By source: its products with itself and with the last, and the sample's size.
        self._products: dict[int, np.ndarray] = collections.defaultdict(
            lambda: np.zeros((2, 2))
        )
        self._sampled: collections.Counter[int] = collections.Counter()

    def compare(
        self, piece: Piece, index: int, array: np.ndarray, last: np.ndarray
    ) -> None:
        spec = Spec(_sources.extent(piece.shard), array.dtype)
        if may_be_quantized(spec):
            if array.tobytes() != last.tobytes():
                with self._lock:
                    self._quantized.add(piece.key)
            return
        is_first = all(
            a[0] == b[0] for a, b in zip(piece.box, piece.shard, strict=True)
        )
        # Vectors say little: norm scales start at 1 in every run.
        if is_first and spec.ndim > 1 and jnp.issubdtype(spec.dtype, jnp.floating):
            pair = np.array(
                [x.reshape(-1)[:_SAMPLE] for x in (array, last)], np.float64
            )
            if (
                self._matter[index]
                and np.isfinite(pair).all()
                and (pair[0] != pair[1]).any()
            ):
                with self._lock:
                    self._products[index] += pair @ pair.T
                    self._sampled[index] += pair.shape[1]

    def warn(self) -> None:
        if self._quantized:
            _messages.warn(
                f"The quantized weights {_messages.listing(sorted(self._quantized))} "
                "differ between the inputs. Codes and scales cannot be averaged apart: "
                "average full-precision checkpoints, and quantize the result."
            )
        strangers = [
            str(self._sources[index].path)
            for index, x in sorted(self._products.items())
            if self._sampled[index] >= 32
            and x[0, 1] < _UNRELATED * np.sqrt(x[0, 0] * x[1, 1])
        ]
        if strangers:
            _messages.warn(
                f"{', '.join(strangers[:3])} and {self._sources[-1].path} are about as "
                "far from each other as from zero, so they look like unrelated runs. "
                "Averaging helps only weights that share much of their training."
            )

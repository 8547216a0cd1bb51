"""Looks at the arrays as they pass, for damage and for inputs that do not belong."""

import collections
import threading
from collections.abc import Mapping

import numpy as np

from optax_ema_ext._io._leaves import Spec
from optax_ema_ext._io.engine._plan import Plan
from optax_ema_ext._tree import _messages
from optax_ema_ext._tree._keys import Key

_SAMPLE = 4096  # The elements of each matrix that show whether runs are related.
_UNRELATED = 0.5  # At this cosine, two models are as far from each other as from zero.
_MINOR = 0.1  # An input with a smaller share may be far off, as a run's start is.


class Inspection:
    """Adds up checksums, and compares inputs with the last one. Threads may share it.

    Attributes:
      word_sums: For each input that has a checksum, the sum of its words so far.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._lock = plan, threading.Lock()
        self.word_sums = [0] * len(plan.inputs)
        self._quantized: set[Key] = set()
        # For each input, the products of its sample with itself and with the last's.
        self._products: dict[int, np.ndarray] = {}
        self._sampled: collections.Counter[int] = collections.Counter()

    def count(self, index: int, array: np.ndarray) -> None:
        """Adds a part of an input to its checksum, which is the same in any order."""
        if self._plan.inputs[index].checkpoint.checksum is not None:
            words = array.reshape(-1).view(f"u{min(array.itemsize, 4)}")
            total = int(words.sum(dtype=np.uint32))
            with self._lock:
                self.word_sums[index] += total

    def compare(
        self, key: Key, arrays: Mapping[int, np.ndarray], last: np.ndarray, first: bool
    ) -> None:
        """Compares pieces with the last input's. `first` marks a leaf's first piece."""
        shares, spec = self._plan.compared, Spec(last.shape, last.dtype)
        arrays = {n: x for n, x in arrays.items() if n in shares}
        if key in self._plan.codes:
            if any(x.tobytes() != last.tobytes() for x in arrays.values()):
                self._quantized.add(key)
        # Vectors say little, since the scales of norm layers start at 1 in every run.
        elif first and spec.ndim > 1 and spec.is_float and spec.dtype.kind != "c":
            for index, array in arrays.items():
                if shares[index] >= _MINOR:
                    self._sample(index, array, last)

    def _sample(self, index: int, array: np.ndarray, last: np.ndarray) -> None:
        pair = np.array([x.reshape(-1)[:_SAMPLE] for x in (array, last)], np.float64)
        if np.isfinite(pair).all() and (pair[0] != pair[1]).any():
            with self._lock:
                self._products[index] = self._products.get(index, 0) + pair @ pair.T
                self._sampled[index] += pair.shape[1]

    def conclude(self, word_sums: list[int]) -> None:
        """Checks the word sums of all processes together, and issues any warnings."""
        checkpoints = [view.checkpoint for view in self._plan.inputs]
        for checkpoint, total in zip(checkpoints, word_sums, strict=True):
            expected = checkpoint.checksum
            if expected is not None and (total - expected) % 2**32:
                raise checkpoint.damaged("it does not match its checksum")
        if self._quantized:
            _messages.warn(
                f"The quantized weights {_messages.listing(sorted(self._quantized))} "
                "differ between the inputs. Their codes and scales cannot be averaged "
                "separately: average full-precision checkpoints, and quantize the "
                "result."
            )
        strangers = [
            str(checkpoints[index].path)
            for index, x in sorted(self._products.items())
            if self._sampled[index] >= 32
            and x[0, 1] < _UNRELATED * np.sqrt(x[0, 0] * x[1, 1])
        ]
        if strangers:
            _messages.warn(
                f"{', '.join(strangers[:3])} and {checkpoints[-1].path} are about as "
                "far from each other as from zero, so they look like unrelated runs. "
                "Averaging helps only weights that share much of their training."
            )

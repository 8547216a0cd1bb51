"""Looks at the arrays as they pass, for damage and for inputs that do not belong."""

import collections
import threading
from collections.abc import Mapping

import numpy as np

from optax_ema_ext._checkpoints import _vocabulary
from optax_ema_ext._checkpoints.engine._plan import Mix, Plan
from optax_ema_ext._checkpoints.storage._team import Team
from optax_ema_ext._checkpoints.stored._leaves import Spec
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key

_SAMPLE = 4096  # The elements of each matrix that show whether runs are related.
_UNRELATED = 0.5  # At this cosine, two models are as far from each other as from zero.
_MINOR = 0.1  # An input with a smaller share may be far off, as a run's start is.


class Inspection:
    """Adds up checksums, and compares inputs with the last. Threads may share it."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._lock = plan, threading.Lock()
        self._paths = [view.checkpoint.path for view in plan.inputs]
        self._word_sums = [0] * len(plan.inputs)
        self._faults: dict[str, str] = {}  # The first of each kind.
        # By input, and by whether they are of LoRA's random factors: the count of its
        # sampled elements, then the products of its samples and the last input's.
        self._products = np.zeros((len(plan.inputs), 2, 5))

    def count(self, index: int, array: np.ndarray) -> None:
        """Adds a part of an input to its checksum, which is the same in any order."""
        if self._plan.inputs[index].checkpoint.checksum is not None:
            words = array.reshape(-1).view(f"u{min(array.itemsize, 4)}")
            total = int(words.sum(dtype=np.uint32))
            with self._lock:
                self._word_sums[index] += total

    def _fault(self, kind: str, message: str) -> None:
        if self._plan.strict:
            raise ValueError(
                f"{message} To average them anyway, pass --nostrict (strict=False)."
            )
        self._faults.setdefault(kind, message)

    def compare(
        self, key: Key, arrays: Mapping[int, np.ndarray], last: np.ndarray, first: bool
    ) -> None:
        """Compares pieces with the last input's. `first` marks a leaf's first piece."""
        shares, what = self._plan.compared, self._plan.constants.get(key)
        is_real = Spec((), last.dtype).is_float and last.dtype.kind != "c"
        for index in shares.keys() & arrays.keys():
            if what and not _is_same(arrays[index], last):
                self._fault(
                    what,
                    f"{_keys.spell(key)!r} differs between {self._paths[index]} and "
                    f"{self._paths[-1]}. It holds {what}, so their mean is not a "
                    "working model. If it holds something else, pass --exclude.",
                )
            # Vectors say little, since the scales of norm layers start at 1 in every
            # run.
            elif first and last.ndim > 1 and is_real and shares[index] >= _MINOR:
                is_factor = int(
                    bool(_vocabulary.RANDOM_FACTOR.search(_keys.spell(key)))
                )
                self._sample((index, is_factor), arrays[index], last)

    @np.errstate(invalid="ignore")
    def _sample(
        self, group: tuple[int, int], array: np.ndarray, last: np.ndarray
    ) -> None:
        pair = np.array([x.reshape(-1)[:_SAMPLE] for x in (array, last)], np.float64)
        if np.isfinite(pair).all() and (pair[0] != pair[1]).any():
            with self._lock:
                self._products[group] += [pair.shape[1], *(pair @ pair.T).flat]

    def check_result(
        self, key: Key, mix: Mix, result: np.ndarray, last: np.ndarray
    ) -> None:
        """Weights below zero extrapolate, which can take a variance below zero."""
        extrapolates = min(mix.weights.values(), default=0) < 0
        is_variance = extrapolates and _vocabulary.VARIANCE.search(_keys.spell(key))
        if is_variance and (result < 0).any() and not (last < 0).any():
            self._fault(
                "variance",
                f"The weights below zero make the variance {_keys.spell(key)!r} "
                "negative, so the model would give NaN. Pass --exclude for the "
                "statistics, or use no weight below zero.",
            )

    def conclude(self, team: Team) -> None:
        """Checks what all processes saw together, and issues any warnings."""
        own = [self._word_sums, self._products.tolist(), self._faults]
        word_sums, products, faults = zip(*team.gather(own), strict=True)
        self._faults = dict(collections.ChainMap(*faults))
        for index, view in enumerate(self._plan.inputs):
            total, expected = sum(x[index] for x in word_sums), view.checkpoint.checksum
            if expected is not None and (total - expected) % 2**32:
                raise view.checkpoint.damaged("it does not match its checksum")
        products = np.sum(products, 0)
        for index, is_factor in np.ndindex(products.shape[:2]):
            pair = f"{self._paths[index]} and {self._paths[-1]}"
            count, square, product, _, last_square = products[index, is_factor]
            is_far = product < _UNRELATED * np.sqrt(square * last_square)
            if not is_far or count < (8 if is_factor else 32):
                continue
            if is_factor:
                self._fault(
                    "LoRA",
                    f"The LoRA adapters in {pair} did not start from the same random "
                    "factors, so the mean of their factors is not the mean of their "
                    "updates. Average the products instead, as PEFT's "
                    'add_weighted_adapter does with combination_type="cat" or "svd".',
                )
            else:
                self._faults.setdefault(
                    "unrelated",
                    f"{pair} are about as far from each other as from zero, so they "
                    "look like unrelated runs. Averaging helps only weights that share "
                    "much of their training.",
                )
        for message in self._faults.values():
            _messages.warn(message)


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype == b.dtype:
        return a.tobytes() == b.tobytes()
    return np.array_equal(a.astype(np.float64), b.astype(np.float64))

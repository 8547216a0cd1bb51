"""Looks at the arrays as they pass, for damage and for inputs that do not belong."""

import collections
import threading
from collections.abc import Mapping, Sequence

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
# The fewest sampled elements from which a cosine counts.
_FEWEST_SAMPLES = 32
_FEWEST_FACTOR_SAMPLES = 8

# The samples of LoRA's random factors are added up apart from those of other matrices.
_MATRICES = 0
_RANDOM_FACTORS = 1


class Inspection:
    """Adds up checksums, and compares inputs with the last. Threads may share it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._lock = threading.Lock()
        self._paths = [view.checkpoint.path for view in plan.inputs]
        self._word_sums = [0] * len(plan.inputs)
        self._faults: dict[str, str] = {}  # The first message of each kind.
        # By input, and then by _MATRICES or _RANDOM_FACTORS: the count of the sampled
        # elements, and the four products of the input's samples and the last input's.
        self._products = np.zeros((len(plan.inputs), 2, 5))

    def count(self, index: int, array: np.ndarray) -> None:
        """Adds a part of an input to its checksum, which is the same in any order."""
        if self._plan.inputs[index].checkpoint.checksum is not None:
            words = array.reshape(-1).view(f"u{min(array.itemsize, 4)}")
            total = int(words.sum(dtype=np.uint32))
            with self._lock:
                self._word_sums[index] += total

    def _fault(self, kind: str, message: str) -> None:
        """Raises if the plan is strict, and else keeps the message for a warning."""
        if self._plan.strict:
            raise ValueError(
                f"{message} To average them anyway, pass --nostrict (strict=False)."
            )
        self._faults.setdefault(kind, message)

    def compare(
        self,
        key: Key,
        arrays: Mapping[int, np.ndarray],
        last: np.ndarray,
        is_first_piece: bool,
    ) -> None:
        """Compares one piece of some inputs with the same piece of the last input.

        A constant must be equal. Of a matrix, only the first piece is sampled.
        """
        shares = self._plan.compared
        constant = self._plan.constants.get(key)
        is_real = Spec((), last.dtype).is_float and last.dtype.kind != "c"
        # Vectors say little, since the scales of norm layers start at 1 in every run.
        is_sampled = is_first_piece and last.ndim > 1 and is_real
        for index in shares.keys() & arrays.keys():
            if constant and not _is_same(arrays[index], last):
                self._fault(
                    constant,
                    f"{_keys.spell(key)!r} differs between {self._paths[index]} and "
                    f"{self._paths[-1]}. It holds {constant}, so their mean is not a "
                    "working model. If it holds something else, pass --exclude.",
                )
            elif is_sampled and shares[index] >= _MINOR:
                self._sample(index, key, arrays[index], last)

    @np.errstate(invalid="ignore")
    def _sample(
        self, index: int, key: Key, array: np.ndarray, last: np.ndarray
    ) -> None:
        """Adds the start of a matrix to an input's products with the last input."""
        is_factor = _vocabulary.RANDOM_FACTOR.search(_keys.spell(key))
        kind = _RANDOM_FACTORS if is_factor else _MATRICES
        pair = np.array([x.reshape(-1)[:_SAMPLE] for x in (array, last)], np.float64)
        if np.isfinite(pair).all() and (pair[0] != pair[1]).any():
            with self._lock:
                self._products[index, kind] += [pair.shape[1], *(pair @ pair.T).flat]

    def check_result(
        self, key: Key, mix: Mix, result: np.ndarray, last: np.ndarray
    ) -> None:
        """Checks that weights below zero have not made a variance negative."""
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
        seen_here = [self._word_sums, self._products.tolist(), self._faults]
        word_sums, products, faults = zip(*team.gather(seen_here), strict=True)
        self._faults = dict(collections.ChainMap(*faults))
        self._check_checksums(word_sums)
        for index, input_products in enumerate(np.sum(products, 0)):
            self._check_related(index, input_products)
        for message in self._faults.values():
            _messages.warn(message)

    def _check_checksums(self, word_sums: Sequence[Sequence[int]]) -> None:
        """Raises if an input is damaged. `word_sums` is by process, then by input."""
        for index, view in enumerate(self._plan.inputs):
            total = sum(of_process[index] for of_process in word_sums)
            expected = view.checkpoint.checksum
            if expected is not None and (total - expected) % 2**32 != 0:
                raise view.checkpoint.damaged("it does not match its checksum")

    def _check_related(self, index: int, products: np.ndarray) -> None:
        """Notes a fault if an input's samples are far from those of the last input."""
        pair = f"{self._paths[index]} and {self._paths[-1]}"
        if _are_far_apart(products[_MATRICES], _FEWEST_SAMPLES):
            self._faults.setdefault(
                "unrelated",
                f"{pair} are about as far from each other as from zero, so they "
                "look like unrelated runs. Averaging helps only weights that share "
                "much of their training.",
            )
        if _are_far_apart(products[_RANDOM_FACTORS], _FEWEST_FACTOR_SAMPLES):
            self._fault(
                "LoRA",
                f"The LoRA adapters in {pair} did not start from the same random "
                "factors, so the mean of their factors is not the mean of their "
                "updates. Average the products instead, as PEFT's "
                'add_weighted_adapter does with combination_type="cat" or "svd".',
            )


def _are_far_apart(products: np.ndarray, fewest_samples: int) -> bool:
    """Whether enough samples of two inputs show a cosine below `_UNRELATED`."""
    count, square, product, _, last_square = products
    is_far = product < _UNRELATED * np.sqrt(square * last_square)
    return is_far and count >= fewest_samples


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype == b.dtype:
        return a.tobytes() == b.tobytes()
    return np.array_equal(a.astype(np.float64), b.astype(np.float64))

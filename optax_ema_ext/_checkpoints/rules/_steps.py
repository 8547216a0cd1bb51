"""Which number in a checkpoint's name is its step.

It is the number after "step" or "iter", or else the only number that differs between
the names. It must be a plain whole number, and neither an epoch nor a number before it
may fall while it rises. Anything else is unclear, and is never guessed.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from optax_ema_ext._checkpoints import _vocabulary

# A number as people write it, such as 500, 1.25, 10,000, 10_000, 1e5 or 20k. The 16 in
# "fp16" is not one.
_NUMBER = re.compile(
    r"(?<![0-9])(?<!\bfp)(?<!\bbf)(?<!_fp)(?<!_bf)"
    r"[0-9]+(?:[.,][0-9]+|_000(?![0-9]))*(?:e[-+]?[0-9]+|[kmbgt](?![a-z]))?",
    re.IGNORECASE,
)


class _Column(NamedTuple):
    """The numbers at one position in all the names, and the text before them."""

    label: str
    numbers: tuple[str, ...]

    @property
    def is_whole(self) -> bool:
        return all(number.isdigit() for number in self.numbers)


def pattern(name: str) -> str | None:
    """The name with "#" for each number, or None if it has no number."""
    masked, count = _NUMBER.subn("#", name)
    return masked if count else None


def of(names: Sequence[str]) -> list[int] | None:
    """The step in each name, or None if that is unclear."""
    patterns = set(map(pattern, names))
    if len(patterns) != 1 or None in patterns:
        return None
    columns = _columns(names)
    step_column = _step_column(columns)
    if step_column is None or not step_column.is_whole:
        return None
    steps = list(map(int, step_column.numbers))
    step_position = [column.numbers for column in columns].index(step_column.numbers)
    for position, column in enumerate(columns):
        must_not_fall = position < step_position or _is_epochs_or_thousands(column)
        if must_not_fall and column.is_whole and _falls(column, steps):
            return None  # As in "epoch0-step800" and "epoch1-step200".
    return steps


def _columns(names: Sequence[str]) -> list[_Column]:
    labels = _NUMBER.split(names[0])
    rows = [_NUMBER.findall(name) for name in names]
    by_position = zip(*rows, strict=False)
    return [_Column(*pair) for pair in zip(labels, by_position, strict=False)]


def _step_column(columns: Sequence[_Column]) -> _Column | None:
    """The only column, the only one labelled as a step, or the only one that varies."""
    if len(columns) == 1:
        return columns[0]
    labelled = [x for x in columns if _vocabulary.STEP_LABEL.search(x.label)]
    if len(labelled) == 1:
        return labelled[0]
    varying = [column for column in columns if len(set(column.numbers)) > 1]
    return varying[0] if len(varying) == 1 else None


def _is_epochs_or_thousands(column: _Column) -> bool:
    """Whether a column holds epochs, or the last digits of numbers such as 1_250."""
    if _vocabulary.EPOCH_LABEL.search(column.label):
        return True
    return column.label == "_" and all(len(number) == 3 for number in column.numbers)


def _falls(column: _Column, steps: Sequence[int]) -> bool:
    """Whether a column of whole numbers falls anywhere as the step rises."""
    by_step = sorted(zip(steps, map(int, column.numbers), strict=True))
    numbers = [number for _, number in by_step]
    return any(earlier > later for earlier, later in itertools.pairwise(numbers))

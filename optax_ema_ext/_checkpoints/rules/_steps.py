"""Which number in a checkpoint's name is its step.

It is the number after "step" or "iter", or else the only number that differs between
the names. It must be a plain whole number, and neither an epoch nor a number before it
may fall while it rises. Anything else is unclear, and is never guessed.
"""

import itertools
import re
from collections.abc import Sequence

from optax_ema_ext._checkpoints import _vocabulary

# A number as people write it, such as 500, 1.25, 10,000, 10_000, 1e5 or 20k. The 16 in
# "fp16" is not one.
_NUMBER = re.compile(
    r"(?<![0-9])(?<!\bfp)(?<!\bbf)(?<!_fp)(?<!_bf)"
    r"[0-9]+(?:[.,][0-9]+|_000(?![0-9]))*(?:e[-+]?[0-9]+|[kmbgt](?![a-z]))?",
    re.IGNORECASE,
)


def pattern(name: str) -> str | None:
    """The name with "#" for each number, or None if it has no number."""
    found, count = _NUMBER.subn("#", name)
    return found if count else None


def of(names: Sequence[str]) -> list[int] | None:
    """The step in each name, or None if that is unclear."""
    patterns = set(map(pattern, names))
    if len(patterns) != 1 or None in patterns:
        return None
    columns = list(zip(*map(_NUMBER.findall, names), strict=False))
    texts = _NUMBER.split(names[0])  # Each column comes after the text of its index.
    chosen = [
        x
        for x, text in zip(columns, texts, strict=False)
        if _vocabulary.STEP_LABEL.search(text)
    ]
    if len(chosen) != 1:
        chosen = [x for x in columns if len(set(x)) > 1 or len(columns) == 1]
    if len(chosen) != 1 or not all(map(str.isdigit, chosen[0])):
        return None
    steps = list(map(int, chosen[0]))
    for n, (column, text) in enumerate(zip(columns, texts, strict=False)):
        is_thousands = text == "_" and {len(x) for x in column} == {3}  # As in 1_250.
        counts = (
            n < columns.index(chosen[0])
            or _vocabulary.EPOCH_LABEL.search(text)
            or is_thousands
        )
        if counts and all(map(str.isdigit, column)):
            by_step = sorted(zip(steps, map(int, column), strict=True))
            if any(a > b for (_, a), (_, b) in itertools.pairwise(by_step)):
                return None  # As in "epoch0-step800" and "epoch1-step200".
    return steps

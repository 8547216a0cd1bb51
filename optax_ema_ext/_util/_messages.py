"""Helpers for errors and warnings."""

import difflib
import inspect
import re
import warnings
from collections.abc import Hashable, Iterable, Sequence

from optax_ema_ext._util import _keys

_NOT_CALLERS = ("optax_ema_ext", "contextlib")
# Control characters, those that turn the direction of text, and bytes that are no text.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UnfilledWarning(UserWarning):
    """The checkpoint has no value for some weights or statistics of `like` or `params`.

    Those leaves keep the values that you passed in. That is expected if only a part
    of the model was saved or averaged, as with LoRA.

    Examples:
      >>> import warnings
      >>> like = {"w": jnp.zeros(1), "new_head": jnp.ones(1)}
      >>> with warnings.catch_warnings(action="ignore", category=oe.UnfilledWarning):
      ...     oe.posthoc.load("ckpts").reconstruct(last=2, like=like)["new_head"]
      Array([1.], dtype=float32)
    """


class OrderWarning(UserWarning):
    """Checkpoints are given out of order. The command takes that for an error."""


def printable(text: object) -> str:
    """`text` as one line, with an escape for each character that a terminal acts on."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a warning from the line that called this package."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(_NOT_CALLERS):
        frame = frame.f_back
        level += 1
    warnings.warn(printable(message), category, stacklevel=level)


def listing(paths: Iterable[Iterable[Hashable]], most: int = 6) -> str:
    """Quotes the first `most` paths, and says how many more there are."""
    names = [repr(_keys.spell(path)) for path in paths]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def nearest(text: str, candidates: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The candidate that is most like `text`, or None if none reaches `cutoff`.

    Likeness goes from 0 to 1.
    """
    matches = difflib.get_close_matches(text, set(candidates), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def table(rows: Sequence[Sequence[object]], sides: str) -> list[str]:
    """Lines of aligned columns. `sides` has "<" or ">" for each column."""
    cells = [list(map(printable, row)) for row in rows]
    formats = []
    for column, side in enumerate(sides):
        width = max(len(row[column]) for row in cells)
        formats.append(f"{side}{width}")
    return ["  ".join(map(format, row, formats)).rstrip() for row in cells]

"""Helpers for errors and warnings."""

import difflib
import inspect
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from optax_ema_ext._tree import _arrays, _paths
from optax_ema_ext._tree._paths import Key

_NOT_CALLERS = ("optax_ema_ext", "contextlib")
_CHANGED = (
    "If the model has changed, carry its average over with "
    "oe.set_ema(tx.init(params), old_state, strict=False)."
)


class UnfilledWarning(UserWarning):
    """The checkpoint has no value for some weights of `like` or `params`.

    Those weights keep the values that you passed in. That is expected if only a part
    of the model was saved or averaged, as with LoRA.

    Examples:
      >>> import warnings
      >>> with warnings.catch_warnings():
      ...     warnings.simplefilter("ignore", oe.UnfilledWarning)
    """


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a warning from the line that called this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(_NOT_CALLERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def listing(paths: Iterable[Iterable[Hashable]], most: int = 6) -> str:
    """Names a few paths."""
    names = [repr(_paths.spell(path)) for path in paths]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def nearest(text: str, candidates: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(text, set(candidates), n=1, cutoff=0.0)
    return matches[0] if matches else None


def require_match(key: Key, average: Any, params: Mapping[Key, Any]) -> None:
    """Raises unless `params` has an array with the path and shape of `average`."""
    value = params.get(key)
    if _arrays.is_array(value) and value.shape == average.shape:
        return
    shapes = {
        _paths.spell(k): v.shape for k, v in params.items() if _arrays.is_array(v)
    }
    closest = nearest(_paths.spell(key), shapes)
    found = "no arrays" if closest is None else f"{closest!r} with {shapes[closest]}"
    fix = "Pass one optimizer's state, and a tree like the one it was initialised with."
    if not key:
        fix += " If the averager is inside optax.flatten, move it after that."
    else:
        fix += f" {_CHANGED}"
    raise ValueError(
        f"The stored average {_paths.spell(key)!r} with shape {average.shape} has no "
        f"leaf of that path and shape in `params`; the nearest is {found}. {fix}"
    )


def require_complete(averages: Mapping[Key, Any]) -> None:
    """Raises on None, which Orbax restores where a checkpoint had no average."""
    missing = [key for key, value in averages.items() if value is None]
    if missing:
        raise ValueError(
            f"The state has no average for {listing(missing)}: it was made with a "
            "narrower mask. Use that mask, or copy the averages to a new state with "
            "oe.set_ema(tx.init(params), old_state, strict=False)."
        )


def require_known(stored: Mapping[Key, Any], params: Mapping[Key, Any]) -> None:
    """Raises if `params` has weights that `stored` neither averages nor masks out."""
    unknown = [
        key
        for key, value in params.items()
        if _arrays.is_weight(value) and _paths.covering(stored, key) is None
    ]
    if unknown:
        raise ValueError(
            f"`params` has {listing(unknown)}, which the averager was not initialised "
            f"with. Call init on the same tree. {_CHANGED}"
        )

"""Checks that a stored average belongs to the weights that it is given."""

from collections.abc import Mapping
from typing import Any

from optax_ema_ext._tree import _arrays
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key

_CHANGED = (
    "If the model has changed, carry its average over with "
    "oe.set_ema(tx.init(params), old_state, strict=False)."
)


def require_match(key: Key, average: Any, params: Mapping[Key, Any]) -> None:
    """Raises unless `params` has an array with the path and shape of `average`."""
    value = params.get(key)
    if _arrays.is_array(value) and value.shape == average.shape:
        return
    shapes = {_keys.spell(k): v.shape for k, v in params.items() if _arrays.is_array(v)}
    closest = _messages.nearest(_keys.spell(key), shapes)
    nearest = "no arrays" if closest is None else f"{closest!r} with {shapes[closest]}"
    fix = "Pass one optimizer's state, and a tree like the one it was initialised with."
    if not key:
        fix += " If the averager is inside optax.flatten, move it after that."
    else:
        fix += f" {_CHANGED}"
    raise ValueError(
        f"The stored average {_keys.spell(key)!r} with shape {average.shape} has no "
        f"leaf of that path and shape in `params`; the nearest is {nearest}. {fix}"
    )


def require_complete(averages: Mapping[Key, Any]) -> None:
    """Raises on None, which Orbax restores where a checkpoint had no average."""
    missing = [key for key, value in averages.items() if value is None]
    if missing:
        raise ValueError(
            f"The state has no average for {_messages.listing(missing)}: it was made "
            "with a narrower mask. Use that mask, or copy the averages to a new state "
            "with oe.set_ema(tx.init(params), old_state, strict=False)."
        )


def require_known(stored: Mapping[Key, Any], params: Mapping[Key, Any]) -> None:
    """Raises if `params` has weights that `stored` neither averages nor masks out."""
    unknown = [
        key
        for key, value in params.items()
        if _arrays.is_weight(value) and _keys.covering(stored, key) is None
    ]
    if unknown:
        raise ValueError(
            f"`params` has {_messages.listing(unknown)}, which the averager was not "
            f"initialised with. Call init on the same tree. {_CHANGED}"
        )

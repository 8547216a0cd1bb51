"""From a training state to the arrays and the record of a snapshot."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema_ext._checkpoints.runs import _solver
from optax_ema_ext._checkpoints.snapshots._folder import Record
from optax_ema_ext._opt_state import _placement, _tracking, _view
from optax_ema_ext._tree import _memory, _overlay
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Tree


def snapshot(
    opt_state: Any, params: Tree, dtype: np.dtype | None
) -> tuple[Record, dict[str, list[Any]]]:
    """A record that has no place in a run yet, and the arrays of each item."""
    tracked = _tracking.read(opt_state)
    live = _overlay.values(params)
    names = [average.name for average in tracked.averages.values()]
    _placement.warn_if_misplaced(_view.Average(opt_state, names[0]))
    tables = [average.arrays(live) for average in tracked.averages.values()]
    # Orbax refuses empty arrays, and there is nothing in them to rebuild.
    paths = sorted(key for key, array in tables[0].items() if array.size)
    lag, squared_norm, broken = _measure_all(tables[0], live, paths)
    if broken:
        _messages.warn(
            f"At step {tracked.step} the weights have NaN or infinity in "
            f"{_messages.listing(broken)}. The snapshot is saved, but no average can "
            "be rebuilt from it."
        )
    items = {}
    for name, table in zip([*names, "live"], [*tables, live], strict=True):
        items[name] = [_storable(key, table[key], dtype) for key in paths]
    eps = max(float(jnp.finfo(x.dtype).eps) for x in items[names[0]])
    record = Record(
        run="",
        origin=tracked.origin,
        sigma_rels=list(tracked.averages),
        every=tracked.every,
        paths=[list(path) for path in paths],
        shapes=[list(live[path].shape) for path in paths],
        step=tracked.step,
        serial=0,
        earlier=[],
        checksums={name: _checksum(item) for name, item in items.items()},
        lag=lag,
        rounding=squared_norm * _solver.rounding_error(eps),
    )
    return record, items


def _storable(path: Key, array: Any, dtype: np.dtype | None) -> Any:
    """An array in a form that Orbax can save, and narrowed to `dtype` if wider."""
    is_jax = isinstance(array, jax.Array)
    # In a multi-process run, Orbax rejects host-local arrays, such as pmap's.
    is_rejected = is_jax and array.is_fully_addressable and jax.process_count() > 1
    if not is_jax or is_rejected:
        array = np.array(array, jax.dtypes.canonicalize_dtype(array.dtype))
    if dtype is None or jnp.iscomplexobj(array) or array.itemsize <= dtype.itemsize:
        return array
    array = _memory.move(array, host=False)
    if jnp.any(jnp.isfinite(array) & (abs(array) > float(jnp.finfo(dtype).max))):
        raise ValueError(
            f"{_keys.spell(path)!r} has values too large for {dtype}. Use dtype=None."
        )
    return array.astype(dtype)


def _measure_all(
    average: Mapping[Key, Any], live: Mapping[Key, Any], paths: Sequence[Key]
) -> tuple[float, float, list[Key]]:
    """The two sums of `_measure` over all leaves, and the paths that are not finite."""
    measures = _memory.one_by_one(lambda key: _measure(average[key], live[key]), paths)
    measures = jax.device_get(measures)
    lag, squared_norm, _ = np.array(measures, np.float64).sum(0).tolist()
    broken = []
    for key, (_, _, is_broken) in zip(paths, measures, strict=True):
        if is_broken:
            broken.append(key)
    return lag, squared_norm, broken


@jax.jit
def _measure(average: jax.Array, live: jax.Array) -> jax.Array:
    """The arrays' squared distance, the average's squared norm, and 1 if not finite.

    Frozen weights are left out: their rounding is the same in every item, so it
    cancels, and a constant such as an attention mask would swamp the norm.
    """
    average = _memory.move(average, host=False)
    live = live.astype(average.dtype)
    lag = average - live
    moved = jnp.isfinite(lag) & (lag != 0)
    broken = jnp.any(~jnp.isfinite(lag) & (average != live))
    squared_distance = jnp.sum(abs(lag) ** 2, where=moved)
    squared_norm = jnp.sum(abs(average) ** 2, where=moved)
    return jnp.stack([squared_distance, squared_norm, broken])


def _checksum(arrays: list[Any]) -> int:
    checksums = _memory.one_by_one(_tracking.checksum, arrays)
    return sum(map(int, checksums)) % 2**32

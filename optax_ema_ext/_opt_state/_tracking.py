"""Reads the state of `posthoc.track`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema_ext._opt_state import _view
from optax_ema_ext._tree import _arrays, _memory

_PREFIX = "power_"
COUNTERS = frozenset({"posthoc_step", "posthoc_every", "posthoc_origin", "ema_step"})


def name_of(sigma_rel: float) -> str:
    """The name of the tracker's average of this width, such as "power_0.05"."""
    return f"{_PREFIX}{float(sigma_rel)!r}"


@jax.jit
def checksum(array: jax.Array) -> jax.Array:
    """The sum of the array's words modulo 2**32: the same under any sharding."""
    array = _memory.move(array, host=False)
    if jnp.iscomplexobj(array):
        return checksum(array.real) + checksum(array.imag)
    word = jnp.dtype(f"u{min(array.dtype.itemsize, 4)}")
    return jax.lax.bitcast_convert_type(array, word).sum(dtype=jnp.uint32)


class Reading(NamedTuple):
    """What the trackers in an optimizer's state hold."""

    step: int
    every: int
    origin: int
    averages: dict[float, _view.Average]  # By width, narrowest first.


def read(opt_state: Any) -> Reading:
    """Reads the tracker (or one for each multi_transform group), and validates it."""
    trackers = _view.trackers(opt_state)
    if not trackers:
        raise ValueError(
            "Found no tracker in this state. Pass the optimizer's state first, and "
            "end its chain with oe.posthoc.track()."
        )
    _view.require_unswapped(_view.averagers(opt_state), "save a snapshot")
    steps = set(_integers(trackers, "posthoc_step"))
    intervals = set(_integers(trackers, "posthoc_every"))
    averagers = _view.averagers(trackers)
    averaged_steps = {int(averager.scalar("ema_step")) for averager in averagers}
    if len(steps | averaged_steps) > 1:
        raise ValueError(
            "The tracked averages did not all start together, which happens after "
            "reset_ema. Start a new tracker with its init(params), and save its "
            "snapshots to a new folder."
        )
    names = {averager.name for averager in averagers} - {""}
    widths = sorted(float(name.removeprefix(_PREFIX)) for name in names)
    if not widths:
        raise ValueError(
            "The tracker holds no leaf. Check its `mask`, and any optax.masked or "
            "multi_transform around it."
        )
    averages = {width: _view.Average(trackers, name_of(width)) for width in widths}
    leaf_sets = {frozenset(average.keys) for average in averages.values()}
    if len(intervals) > 1 or 0 in intervals or len(leaf_sets) > 1:
        raise ValueError(
            "A tracker's `every` changed during the run, or two trackers differ in "
            "`every` or `sigma_rels`. Use one setting throughout."
        )
    origin = sum(_integers(trackers, "posthoc_origin")) % 2**32
    return Reading(steps.pop(), intervals.pop(), origin, averages)


def _integers(trackers: list[Any], field: str) -> list[int]:
    """The value of one counter in each tracker. It must be a concrete scalar."""
    values = jax.tree.leaves([_view.fields(node)[field] for node in trackers])
    if _arrays.is_traced(values[0]) or np.ndim(values[0]) > 0:
        raise ValueError(
            "Save a snapshot outside jit, from an unreplicated state. After pmap "
            "or vmap, take jax.tree.map(lambda x: x[0], ...) of both arguments."
        )
    return [int(value) for value in values]

"""Numbers to log about each average."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optax_ema_ext._opt_state import _placement, _reading, _view
from optax_ema_ext._tree import _memory, _overlay
from optax_ema_ext._util._keys import Key, Tree


def ema_metrics(opt_state: Any, params: Tree) -> dict[str, jax.Array]:
    """Returns scalars to log for every average in a state. It works under `jit`.

    It reads each average in full, so call it when you log, not at every step.

    Args:
      opt_state: As for `get_ema`.
      params: The live weights: any pytree, or an NNX Module.

    Returns:
      Four entries for each average, including those of `posthoc.track`.
      `"<name>/step"` and `"<name>/decay"` are as in `ema_info`. `"<name>/distance"`
      is `norm(average - live) / norm(live)`, over the averaged leaves.
      `"<name>/nonfinite"` counts the average's NaN and infinite elements. For a state
      that vmap or pmap has stacked, as over seeds, each entry has those leading axes.

    Examples:
      >>> state = oe.ema_params().init(jnp.full(3, 1.5))
      >>> jax.tree.map(float, oe.ema_metrics(state, jnp.full(3, 2.0)))
      {'ema/decay': 0.0, 'ema/distance': 0.25, 'ema/nonfinite': 0.0, 'ema/step': 0.0}
    """
    live = _overlay.values(params)
    for averager in _view.averagers(opt_state):
        if averager.swapped:
            live |= averager.displaced(live)
    metrics = {}
    for name in _view.names(opt_state) or [None]:  # `Average` raises if there is none.
        average = _view.Average(opt_state, name)
        _placement.warn_if_misplaced(average)
        squared_distance, squared_norm, nonfinite = _totals(average, live)
        divisor = jnp.where(squared_distance == 0, 1, squared_norm)  # So 0 / 0 is 0.
        info = _reading.ema_info(opt_state, name=name)
        metrics |= {
            f"{name}/step": info.step,
            f"{name}/decay": info.decay,
            f"{name}/distance": jnp.sqrt(squared_distance / divisor),
            f"{name}/nonfinite": nonfinite,
        }
    return metrics


def _totals(average: _view.Average, live: Mapping[Key, Any]) -> tuple[Any, Any, Any]:
    """The sums of the three results of `_measure`, over the leaves of `average`."""
    squared_distance = 0.0
    squared_norm = 0.0
    nonfinite = jnp.uint32(0)
    arrays = average.arrays(live)
    measure = functools.partial(_measure, stack_axes=len(average.stack_shape))
    rows = _memory.one_by_one(measure, arrays.values(), map(live.get, arrays))
    for leaf_distance, leaf_norm, leaf_nonfinite in rows:
        squared_distance = squared_distance + leaf_distance
        squared_norm = squared_norm + leaf_norm
        room = ~nonfinite  # The count stops at 2**32 - 1.
        nonfinite += jnp.minimum(leaf_nonfinite, room)
    return squared_distance, squared_norm, nonfinite


@functools.partial(jax.jit, static_argnames="stack_axes")
def _measure(
    average: jax.Array, live: jax.Array, stack_axes: int
) -> tuple[jax.Array, ...]:
    """The squared distance, the squared norm of `live`, and the non-finite count."""
    average = _memory.move(average, host=False)
    wide = jnp.promote_types(average.dtype, jnp.float32)
    a = average.astype(wide)
    p = _memory.sharded_as(live, average).astype(wide)
    a, p = jax.lax.stop_gradient((a, p))
    is_counted = ~((a == p) & jnp.isinf(p))  # Skips the -inf of an attention mask.
    axes = tuple(range(stack_axes, average.ndim))
    squared_distance = jnp.sum(abs(a - p) ** 2, axes, where=is_counted)
    squared_norm = jnp.sum(abs(p) ** 2, axes, where=is_counted)
    nonfinite = jnp.sum(~jnp.isfinite(a), axes, dtype=jnp.uint32)
    return squared_distance, squared_norm, nonfinite

"""Reading the average in an optimizer's state."""

from typing import Any, NamedTuple

import jax

from optax_ema_ext._opt_state import _placement, _view
from optax_ema_ext._tree import _memory, _overlay
from optax_ema_ext._util._keys import Tree


class EmaInfo(NamedTuple):
    """What `ema_info` returns.

    Attributes:
      step: The number of updates seen, as uint32.
      decay: The latest per-step decay, without the adjustments for `debias` and
        `every`. It is 0 until averaging starts.

    Examples:
      >>> tx, params = oe.ema_params(0.5), jnp.ones(2)
      >>> _, state = tx.update(None, tx.init(params), params)
      >>> step, decay = oe.ema_info(state)
      >>> int(step), float(decay)
      (1, 0.5)
    """

    step: jax.Array
    decay: jax.Array


def get_ema(opt_state: Any, params: Tree = None, *, name: str | None = None) -> Tree:
    """Returns the averaged weights.

    Args:
      opt_state: One optimizer's state with an averager at any depth, an
        `nnx.Optimizer`, a `ModelEMA`, or such a state restored without a target.
      params: The live weights: any pytree, or an NNX Module.
      name: The average to read. By default the only one, or "ema" if there are several.

    Returns:
      A copy of `params` with each averaged leaf replaced by its average. It has the
      same structure, dtypes, sharding and Variable types, and shares no buffer with
      the arguments. No gradient flows through it. Without `params`, the result holds
      only the stored averages, in the accumulator's dtype.

    Warns:
      PlacementWarning: If the averager seems to be in the wrong place.

    Examples:
      >>> tx = oe.ema_params(0.5, debias=False, mask="w")
      >>> state = tx.init({"w": jnp.zeros(()), "b": jnp.zeros(())})
      >>> params = {"w": jnp.ones(()), "b": jnp.ones(())}
      >>> _, state = tx.update(None, state, params)
      >>> jax.tree.map(float, oe.get_ema(state, params))
      {'b': 1.0, 'w': 0.5}
      >>> jax.tree.map(float, oe.get_ema(state))
      {'b': None, 'w': 0.5}
    """
    average = _view.Average(opt_state, name)
    _placement.warn_if_misplaced(average)
    if params is None:
        return jax.tree.map(_copy, average.tree())
    arrays = average.arrays(_overlay.values(params))
    return _overlay.overlay(arrays, params)


def ema_info(opt_state: Any, *, name: str | None = None) -> EmaInfo:
    """Returns an averager's update count and latest decay, for logging.

    Args:
      opt_state: As for `get_ema`.
      name: The average to describe; see `get_ema`. If several averagers share the
        name, as in `multi_transform` groups, the first is described.

    Returns:
      An `EmaInfo` of scalar arrays.

    Examples:
      >>> tx, params = oe.ema_params(0.5), jnp.zeros(2)
      >>> _, state = tx.update(None, tx.init(params), params)
      >>> info = oe.ema_info(state)
      >>> int(info.step), float(info.decay)
      (1, 0.5)
    """
    first = _view.Average(opt_state, name).parts[0]
    step = first.scalar("ema_step")
    decay = first.scalar("ema_decay")
    return EmaInfo(_copy(step), _copy(decay))


def _copy(array: Any) -> Any:
    """A copy of `array` that has the same placement, and shares no buffer with it."""
    return _memory.copy_like(array, array)

"""Swapping and restarting the average in an optimizer's state."""

from typing import Any

import optax
from flax import nnx

from optax_ema_ext._access import _placement, _view
from optax_ema_ext._tree import _overlay
from optax_ema_ext._tree._paths import Tree


def swap_ema(
    opt_state: optax.OptState, params: Tree, *, name: str | None = None
) -> tuple[optax.OptState, Tree]:
    """Exchanges the live weights for the average, or back again.

    Swapping twice gives back both inputs bit for bit. In between, the state also
    holds the live weights, and `update` refuses it. For NNX, see `use_ema`.

    Args:
      opt_state: An optimizer's state that holds an averager.
      params: The weights to put aside.
      name: The average to swap; see `get_ema`.

    Returns:
      The new `(opt_state, params)`.

    Examples:
      >>> state, params = oe.ema_params().init(jnp.zeros(())), jnp.ones(())
      >>> state, params = oe.swap_ema(state, params)
      >>> float(params)
      0.0
      >>> state, params = oe.swap_ema(state, params)
      >>> float(params)
      1.0
    """
    if isinstance(opt_state, nnx.Optimizer) or isinstance(params, nnx.Module):
        raise TypeError(
            "swap_ema takes plain pytrees. For NNX objects, write "
            "`with oe.use_ema(optimizer, model): ...`."
        )
    average, live = _view.Average(opt_state, name), _overlay.values(params)
    for other in _view.averagers(opt_state):
        shared = other.swapped and average.keys & other.stored().keys()
        if shared and other.name != average.name:
            raise ValueError(
                f"The average {other.name!r} is swapped in, and holds the live "
                f"weights. Swap it back before you swap {average.name!r}."
            )
    if average.parts[0].swapped:
        arrays = {k: v for x in average.parts for k, v in x.displaced(live).items()}
        opt_state = average.replace(lambda part: part.unswapped)
    else:
        _placement.warn(average)
        arrays = average.arrays(live)
        opt_state = average.replace(lambda part: part.holding(live))
    return opt_state, _overlay.overlay(arrays, params)


def reset_ema(opt_state: Any, params: Tree, *, name: str | None = None) -> Any:
    """Restarts one average at `params`, with its counter, ramp and delay.

    Args:
      opt_state: As for `get_ema`. An NNX object is changed in place.
      params: The weights to start from: any pytree, or an NNX Module.
      name: The average to restart; see `get_ema`.

    Returns:
      The state. Everything else in it, such as Adam's moments, is as it was.

    Examples:
      >>> state = oe.ema_params().init(jnp.zeros(()))
      >>> float(oe.get_ema(oe.reset_ema(state, jnp.ones(()))))
      1.0
    """
    average, live = _view.Average(opt_state, name), _overlay.values(params)
    _view.require_unswapped(average.parts, "reset the average")
    new = average.replace(lambda part: part.restarted(live))
    if isinstance(opt_state, nnx.Optimizer):
        nnx.update(opt_state.opt_state, nnx.state(new))
        return opt_state
    return new

"""Swapping, restarting and setting the average in an optimizer's state."""

import functools
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from optax_ema_ext._arguments import _checks
from optax_ema_ext._averaging import _counters
from optax_ema_ext._opt_state import _placement, _view
from optax_ema_ext._tree import (
    _arrays,
    _graphs,
    _matching,
    _overlay,
    _paths,
    _requirements,
    _selectors,
)
from optax_ema_ext._tree._paths import Leaf
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Key, Tree


def swap_ema(
    opt_state: optax.OptState, params: Tree, *, name: str | None = None
) -> tuple[optax.OptState, Tree]:
    """Exchanges the live weights for the average, or back again.

    Swapping twice restores both inputs bit for bit. In between, the state also
    holds the live weights, and `update` raises an error. For NNX, see `use_ema`.

    Args:
      opt_state: An optimizer's state that holds an averager.
      params: The model's current weights.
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
    if _graphs.is_optimizer(opt_state) or _graphs.is_module(params):
        raise TypeError(
            "swap_ema takes plain pytrees. For NNX objects, write "
            "`with oe.use_ema(optimizer, model): ...`."
        )
    average = _view.Average(opt_state, name)
    live = _overlay.values(params)
    _require_no_other_swap(opt_state, average)
    if average.parts[0].swapped:
        arrays = average.displaced(live)
        opt_state = average.replace(lambda part: part.unswapped)
    else:
        _placement.warn_if_misplaced(average)
        arrays = average.arrays(live)
        opt_state = average.replace(lambda part: part.holding(live))
    return opt_state, _overlay.overlay(arrays, params)


def _require_no_other_swap(opt_state: Any, average: _view.Average) -> None:
    """Raises if another average of any of the same weights is swapped in."""
    for other in _view.averagers(opt_state):
        is_another_swap = other.swapped and other.name != average.name
        if is_another_swap and not average.keys.isdisjoint(other.stored()):
            raise ValueError(
                f"The average {other.name!r} is swapped in, and holds the live "
                f"weights. Swap it back before you swap {average.name!r}."
            )


def reset_ema(opt_state: Any, params: Tree, *, name: str | None = None) -> Any:
    """Restarts one average from `params`, and sets its step counter to 0.

    Any decay schedule, and the wait for `start_step`, begin again.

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
    average = _view.Average(opt_state, name)
    live = _overlay.values(params)
    _view.require_unswapped(average.parts, "reset the average")
    new = average.replace(lambda part: part.restarted(live))
    layout = _layout(average)
    if layout is not None:
        _requirements.require_known(layout, _trained(opt_state, average, params))
    return _store(opt_state, new)


def set_ema(
    opt_state: Any,
    source: Any,
    *,
    step: int | jax.Array | None = None,
    rename: _matching.Rename = None,
    strict: bool = True,
    name: str | None = None,
) -> Any:
    """Sets the average to an existing one, from another library or an earlier model.

    Args:
      opt_state: As for `get_ema`. An NNX object is changed in place.
      source: Averaged weights, as a pytree or an NNX Module. Or another optimizer
        state with an averager, whose counters are then copied too.
      step: The number of updates that the average has seen. Pass it only if `source`
        is weights. Any decay schedule continues from there, and `debias` applies no
        further correction. For a state that is stacked, as over seeds, it is one
        number, or an array with one for each.
      rename: A function that maps a "/"-joined path in `source` to its path in
        `opt_state`, or to None to drop the leaf. Or a dict, whose entries apply to
        whole subtrees: `{"embed": "backbone", "head": None}`.
      strict: Whether to raise an error if a leaf is in only one of the two, or
        differs in shape. If False, such leaves keep their current averages.
      name: The average to set; see `get_ema`. If `source` is a state, its average of
        the same name is read, or else the one that `get_ema` would choose.

    Returns:
      The new state. It keeps its dtypes, sharding and host or device memory.

    Examples:
      >>> tx = oe.dynamic_ema(0.999)
      >>> state = tx.init({"w": jnp.zeros(())})
      >>> state = oe.set_ema(state, {"w": jnp.float32(5)}, step=20_000)
      >>> _, state = tx.update(None, state, {"w": jnp.zeros(())})
      >>> print(f"{oe.get_ema(state)['w']:.3f}")
      4.995
    """
    average = _view.Average(opt_state, name)
    _view.require_unswapped(average.parts, "set the average")
    if average.name in _view.names(_view.trackers(opt_state)):
        raise ValueError(
            f"Cannot set {average.name!r}: it belongs to a post-hoc tracker, whose "
            "snapshots rely on its whole history. Start a new tracker with "
            "init(params), and save its snapshots to a new folder."
        )
    stored = average.stored()
    match = functools.partial(
        _matching.match, target=stored, rename=rename, strict=strict, required=stored
    )
    if _view.averagers(source):
        old = _source_average(source, average.name, step)
        values = old.stored()
        places = match(values)
        counters = _carried(old.parts, average.parts, places)
    else:
        counters = [_imported(step, average.stack_shape)] * len(average.parts)
        values = _weights(source)
        places = match(values, spare=_left_out_test(opt_state, average, source))
    arrays = {new_key: values[old_key] for new_key, old_key in places.items()}
    counters_in_turn = iter(counters)  # `replace` visits the parts in their order.
    new = average.replace(lambda part: part.refilled(arrays, next(counters_in_turn)))
    return _store(opt_state, new)


def _source_average(source: Any, name: str, step: Any) -> _view.Average:
    """The average to copy from a state: the one called `name`, or else the default."""
    if step is not None:
        raise ValueError(
            "`source` is an optimizer state, which has its own step counter; got "
            f"step={step} too. Leave `step` out."
        )
    average = _view.Average(source, name if name in _view.names(source) else None)
    _placement.warn_if_misplaced(average)
    return average


def _left_out_test(
    opt_state: Any, average: _view.Average, source: Tree
) -> Callable[[Key, Key], bool]:
    """A test for the weights of `source` that the averager leaves out on purpose.

    The test takes a weight's path in `source`, and its path after renaming.
    """
    trained = _trained(opt_state, average, source)
    layout = _layout(average) or {}

    def is_left_out(old_key: Key, new_key: Key) -> bool:
        return old_key not in trained or _keys.covering(layout, new_key) is not None

    return is_left_out


def _weights(source: Tree) -> dict[Key, Any]:
    """The floating-point arrays of `source` by path. They must be JAX's or NumPy's."""
    values = _overlay.values(source)
    for key, value in values.items():
        if _arrays.is_foreign(value) or isinstance(value, jax.ShapeDtypeStruct):
            raise TypeError(
                f"{_keys.spell(key)!r} is a {type(value).__name__}. Pass JAX or NumPy "
                "arrays; from torch, tensor.detach().float().cpu().numpy()."
            )
    return {key: value for key, value in values.items() if _arrays.is_weight(value)}


def _imported(step: Any, stack_shape: tuple[int, ...]) -> dict[str, Any]:
    """The counters for imported weights that have seen `step` updates."""
    if step is None:
        raise ValueError(
            "`source` is a tree of weights, so pass step=, the number of updates that "
            "they have seen. Otherwise a decay warm-up would restart and erase them."
        )
    step = _graphs.value_of(step)
    _checks.integer("step", step, 0, shape=stack_shape)
    return _counters.complete_at(step)


def _carried(
    old: list[_view.Averager], new: list[_view.Averager], places: Mapping[Key, Key]
) -> list[dict[str, Any]]:
    """For each new averager, the counters of the old one with most of its leaves."""
    owners: dict[Key, int] = {}
    for index, part in enumerate(old):
        owners |= dict.fromkeys(part.stored(), index)
    counters = []
    for index, part in enumerate(new):
        givers = [owners[places[key]] for key in part.stored() if key in places]
        if givers:
            giver = statistics.mode(givers)
        elif len(old) == len(new):
            giver = index
        else:
            giver = 0
        counters.append(old[giver].counters())
    return counters


def _layout(average: _view.Average) -> dict[Key, Leaf] | None:
    """Every leaf that `init` saw. None if the state was restored without a target."""
    layouts = [part.layout() for part in average.parts]
    leaves = {}
    for layout in layouts:
        if layout is None:
            return None
        leaves |= {leaf.key: leaf for leaf in layout}
    return leaves


def _trained(opt_state: Any, average: _view.Average, params: Tree) -> dict[Key, Any]:
    """The leaves of `params`, without NNX Variables that the averager never sees."""
    if not _graphs.is_optimizer(opt_state):
        layout = _layout(average) or {}
        return _overlay.values_like(params, layout.values())
    is_seen = _selectors.variable_filter(opt_state.wrt)
    leaves = _paths.leaves(_overlay.state(params))
    return {leaf.key: leaf.value for leaf in leaves if is_seen(leaf)}


def _store(opt_state: Any, new: Tree) -> Any:
    """The state to return: `new`, or the `nnx.Optimizer` with `new` written into it."""
    if _graphs.is_optimizer(opt_state):
        _graphs.update(opt_state.opt_state, _graphs.state(new))
        return opt_state
    return new

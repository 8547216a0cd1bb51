"""Reading, swapping and restarting the average in an optimizer's state."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from optax_ema_ext import _memory, _overlay, _paths, _placement, _state
from optax_ema_ext._paths import Key, Leaf, Tree
from optax_ema_ext._state import Averager


class EmaInfo(NamedTuple):
    """What `ema_info` returns.

    Attributes:
      step: The number of updates seen, as uint32.
      decay: The latest per-step decay, before debiasing and `every`; 0 until
        averaging starts.

    Examples:
      >>> oe.EmaInfo._fields
      ('step', 'decay')
    """

    step: jax.Array
    decay: jax.Array


def get_ema(opt_state: Any, params: Tree = None, *, name: str | None = None) -> Tree:
    """Returns the averaged weights.

    Args:
      opt_state: One optimizer's state with an averager at any depth, an
        `nnx.Optimizer`, a `ModelEMA`, or such a state restored without a target.
      params: The live weights: any pytree, or an NNX Module.
      name: The average to read. By default the only one, or else "ema".

    Returns:
      A copy of `params` (structure, dtypes, sharding, Variable types) in which
      each averaged leaf has its average. It shares no buffer with the arguments
      and carries no gradient. Without `params`: only the stored averages, in the
      accumulator's dtype.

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
    group = _state.find(opt_state, name)
    averages = _state.stored(group)
    _placement.warn(opt_state, group, stacklevel=2)
    if params is None:
        return _export(group)
    return _overlay.overlay(averages, params, typed=group[0].typed)


def _export(group: Sequence[Averager]) -> Tree:
    """The group's averages as one tree, without the optimizer's own boxes."""

    def is_box(node: Any) -> bool:
        # NNX boxes every array of an optimizer; the step shows what a box looks like.
        step = _state.fields(group[0].state)["ema_step"]
        if isinstance(step, Mapping) and isinstance(node, Mapping):
            return node.keys() == step.keys() and jax.tree_util.all_leaves(
                node.values()
            )
        return isinstance(node, nnx.OptState)

    def copy(leaf: Leaf) -> Any:
        if _paths.is_gap(leaf.value):
            return None
        return _memory.copy_like(leaf.value, leaf.value)

    tree = functools.reduce(_union, [averager.tree for averager in group])
    tree = jax.tree.map(
        lambda node: _paths.children(node)[0][0] if is_box(node) else node,
        tree,
        is_leaf=is_box,
    )
    tree = _paths.map_leaves(copy, tree)
    if isinstance(tree, nnx.State):  # nnx.update would write a None into the model.
        flat = nnx.to_flat_state(tree)
        return nnx.from_flat_state([item for item in flat if item[1] is not None])
    return tree


def _union(a: Tree, b: Tree) -> Tree:
    if not jax.tree.leaves(b):
        return a
    if not jax.tree.leaves(a):
        return b
    if isinstance(a, Mapping) and a.keys() != b.keys():  # nnx.state dropped the gaps.
        return {key: _union(a.get(key), b.get(key)) for key in {**a, **b}}
    return jax.tree.map(_union, a, b, is_leaf=lambda child: child is not a)


def _refill(
    averager: Averager, live: Mapping[Key, Any], fn: Callable[[Any, Any], Any]
) -> Tree:
    """The averager's tree, with `fn(live value, average)` for each average."""
    keys = _overlay.align(averager.averages(), live, typed=averager.typed)

    def visit(leaf: Leaf) -> Any:
        return fn(live[keys[leaf.key]], leaf.value) if leaf.key in keys else leaf.value

    return _paths.map_leaves(visit, averager.tree)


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
    group = _state.find(opt_state, name)
    averages = _state.stored(group)
    for other in _state.find_all(opt_state):
        shared = other.swapped and averages.keys() & other.averages().keys()
        if shared and other.name != group[0].name:
            raise ValueError(
                f"The average {other.name!r} is swapped in, and holds the live "
                f"weights. Swap it back before you swap {group[0].name!r}."
            )
    if group[0].swapped:
        parked = [_paths.by_key(_state.fields(x.node)["ema_live"]) for x in group]
        arrays = {k: v for t in parked for k, v in t.items() if not _paths.is_gap(v)}
        params = _overlay.overlay(arrays, params, typed=group[0].typed)
        return _state.replace(opt_state, group, lambda x: x.state), params
    _placement.warn(opt_state, group, stacklevel=2)
    averaged = _overlay.overlay(averages, params, typed=group[0].typed)
    live = _overlay.values(params)

    def park(averager: Averager) -> _state.SwappedState:
        aside = _refill(averager, live, lambda value, _: value)
        return _state.SwappedState(averager.state, aside)

    return _state.replace(opt_state, group, park), averaged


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
    group = _state.find(opt_state, name)
    _state.stored(group)  # Refuses one name twice on a leaf.
    live = _overlay.values(params)

    def restart(averager: Averager) -> Any:
        _state.require_unswapped(averager.node, "reset the average")
        tree = _refill(averager, live, _memory.copy_like)

        def field(node: Any) -> Any:
            return tree if node is averager.tree else jnp.zeros_like(node)

        return jax.tree.map(field, averager.state, is_leaf=lambda x: x is averager.tree)

    new = _state.replace(_state.unwrap(opt_state), group, restart)
    if isinstance(opt_state, nnx.Optimizer):
        nnx.update(opt_state.opt_state, nnx.state(new))
        return opt_state
    return new


def ema_info(opt_state: Any, *, name: str | None = None) -> EmaInfo:
    """Returns an averager's update count and latest decay, for logging.

    Args:
      opt_state: As for `get_ema`.
      name: The average to describe; see `get_ema`. Of several groups, the first.

    Returns:
      An `EmaInfo` of scalar arrays.

    Examples:
      >>> tx, params = oe.ema_params(0.5), jnp.zeros(2)
      >>> _, state = tx.update(None, tx.init(params), params)
      >>> info = oe.ema_info(state)
      >>> int(info.step), float(info.decay)
      (1, 0.5)
    """
    first = _state.find(opt_state, name)[0]
    scalars = first.scalar("ema_step"), first.scalar("ema_decay")
    return EmaInfo(*(_memory.copy_like(x, x) for x in scalars))

"""Learning rates that fall with a layer's distance from the output."""

import numbers
import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from optax_ema_ext._tree import _arrays, _keys, _labels, _layers, _messages, _paths
from optax_ema_ext._tree._keys import Key, Tree
from optax_ema_ext._tree._paths import Leaf
from optax_ema_ext._tree._selectors import Selector


def _natural(key: Key) -> list[Any]:
    """Sorts "layer_2" before "layer_10"."""
    parts = re.split(r"(\d+)", _keys.spell(key))
    return [int(x) if n % 2 else x for n, x in enumerate(parts)]


def _in_list(model: Tree, node: Key, leaves: Sequence[Leaf]) -> list[Key]:
    """The layers that one node lists. There are none if it is a stack."""
    known = _layers.matrices(model) if isinstance(model, nnx.Module) else {}
    are_stacked = {bool(x.stack) for leaf in leaves if (x := known.get(leaf.key))}
    parent = node
    while len(children := {x.key[: len(parent) + 1] for x in leaves}) == 1:
        if parent in children or min(children)[-1].isdigit():
            break
        parent = min(children)  # A Sequential holds its list as `layers`.
    names = [key[-1] for key in children if key != parent]
    is_list = bool(names) and all(x.isdigit() for x in names)
    if is_list and are_stacked != {True}:
        return sorted(children, key=_natural)
    is_numbered = len(names) > 1 and all(re.search(r"\d", x) for x in names)
    if is_list or False in are_stacked or (is_numbered and not are_stacked):
        raise ValueError(
            f"{_keys.spell(node)!r} is not plainly a list of layers or a stack. If "
            "each of its parts is a layer, pass "
            f"layers={_keys.spell((*parent, '*'))!r}. If it is a stack, pass `axis`."
        )
    return []


def _stack_depth(leaves: Sequence[Leaf], axis: int) -> int:
    by_size: dict[int | None, Key] = {}
    for leaf in leaves:
        shape = np.shape(leaf.value)
        has_axis = -len(shape) <= axis < len(shape)
        by_size.setdefault(shape[axis] if has_axis else None, leaf.key)
    if len(by_size) > 1 or (depth := next(iter(by_size))) is None:
        sizes = (
            f"{_keys.spell(k)} has {n or 'no such axis'}" for n, k in by_size.items()
        )
        raise ValueError(
            f"A stack's weights must all have the same depth along axis {axis}, but "
            f"{', '.join(sizes)}. Check `layers` and `axis`."
        )
    return depth


def _distances(
    model: Tree, found: _labels.Params, layers: Selector, axis: int | None
) -> tuple[dict[Key, Any], int]:
    """L - i for each leaf in a layer, as an array for a stack; and L."""
    parts = layers if isinstance(layers, tuple | list) else [layers]
    nodes = [x for part in parts for x in sorted(found.nodes(part), key=_natural)]
    named = set(nodes)
    leaves = [x for x in found.leaves if _keys.covering(named, x.key) is not None]
    leaves = [x for x in leaves if _arrays.is_array(x.value)]
    if not leaves:
        raise ValueError(f"layers={layers!r} holds no array. Name the model's layers.")
    if axis is None and len(nodes) == 1:
        nodes = _in_list(model, nodes[0], leaves)
    if axis is None and nodes:
        steps = {node: len(nodes) - i for i, node in enumerate(nodes)}
        own = {x.key: steps[_keys.covering(steps, x.key) or ()] for x in leaves}
        return own, len(nodes)
    depth, own = _stack_depth(leaves, axis := axis or 0), {}
    for leaf in leaves:
        shape = [1] * np.ndim(leaf.value)
        shape[axis] = depth
        own[leaf.key] = np.arange(depth, 0, -1).reshape(shape)
    return own, depth


def layerwise_decay(
    model: Tree,
    factor: float,
    *,
    layers: Selector,
    before: Selector = None,
    axis: int | None = None,
    wrt: nnx.filterlib.Filter = nnx.Param,
) -> optax.GradientTransformation:
    """Scales each layer's updates by its depth. Chain it after the optimizer.

    Of L layers, layer i (from 0) gets `factor ** (L - i)`, the leaves in `before` get
    `factor ** (L + 1)`, and the rest get 1, as in BEiT.

    Args:
      model: An NNX Module, an `nnx.State`, or any pytree. It may be abstract.
      factor: A number above 0, and at most 1.
      layers: The path of a list of layers, or of a stack. Or else a glob or a Module
        type that matches each layer, in the order of their names; or a tuple of those.
      before: The leaves that come before the first layer, such as the embeddings.
      axis: The axis along which `layers` is stacked. For a stack, the default is 0.
      wrt: The Variables of a Module that are trained, if they are not all `nnx.Param`.

    Raises:
      ValueError: If a selector matches nothing, or a stack's depths are unequal.

    Examples:
      >>> params = {"blocks": jnp.ones(2), "embed": jnp.ones(1), "head": jnp.ones(1)}
      >>> tx = oe.layerwise_decay(params, 0.5, layers="blocks", before="embed")
      >>> jax.tree.map(lambda x: x.tolist(), tx.update(params, tx.init(params))[0])
      {'blocks': [0.25, 0.5], 'embed': [0.125], 'head': [1.0]}
    """
    if not isinstance(factor, numbers.Real) or not 0 < factor <= 1:
        raise ValueError(f"`factor` must be above 0, and at most 1; got {factor!r}.")
    found = _labels.Params(model, nnx.Any(nnx.Param, wrt))
    distances, depth = _distances(model, found, layers, axis)
    early = [] if before is None else found.select(before)
    if both := [key for key in early if key in distances]:
        raise ValueError(
            f"Both `layers` and `before` select {_messages.listing(both)}. Narrow one."
        )
    rest = {leaf.key: 0 for leaf in found.leaves}
    distances = rest | distances | dict.fromkeys(early, depth + 1)

    def scale(leaf: Leaf) -> Any:
        update = leaf.value
        if _arrays.is_gap(update):
            return update
        if not np.any(distance := _labels.look_up(distances, leaf)):
            return update
        # The factor keeps float32's precision, also for a bfloat16 update.
        wide = jnp.promote_types(update.dtype, jnp.float32)
        factors = np.asarray(float(factor) ** distance, wide)
        return (update.astype(wide) * factors).astype(update.dtype)

    return optax.stateless(lambda updates, _: _paths.map_leaves(scale, updates))

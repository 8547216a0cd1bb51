"""Learning rates that fall with a layer's distance from the output."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from optax_ema_ext._tree import (
    _arrays,
    _graphs,
    _keys,
    _labels,
    _layers,
    _messages,
    _paths,
)
from optax_ema_ext._tree._graphs import PARAM, Filter
from optax_ema_ext._tree._keys import Key, Tree
from optax_ema_ext._tree._paths import Leaf
from optax_ema_ext._tree._selectors import Selector


def _natural(key: Key) -> list[Any]:
    """Sorts "layer_2" before "layer_10"."""
    parts = re.split(r"(\d+)", _keys.spell(key))
    return [int(x) if n % 2 else x for n, x in enumerate(parts)]


def _listed(node: Key, leaves: Sequence[Leaf]) -> list[Key]:
    """A node's parts. A Sequential has them one level down, under `layers`."""
    while len(parts := {x.key[: len(node) + 1] for x in leaves}) == 1:
        if node in parts or min(parts)[-1].isdigit():
            break
        node = min(parts)
    return [] if node in parts else sorted(parts, key=_natural)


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


def _by_node(nodes: Iterable[Key], leaves: Iterable[Leaf]) -> dict[Key, list[Leaf]]:
    groups: dict[Key, list[Leaf]] = {node: [] for node in nodes}
    for leaf in leaves:
        if (node := _keys.covering(groups, leaf.key)) is not None:
            groups[node].append(leaf)
    return {node: own for node, own in groups.items() if own}


def _groups(
    node: Key,
    leaves: list[Leaf],
    known: Mapping[Key, _layers.Matrix | None],
    named_by: Selector,
    axis: int | None,
    is_alone: bool,
) -> list[tuple[list[Leaf], int | None]]:
    """The leaves of each layer in a node, with None; or a stack's, with its axis.

    Args:
      node: One match of `layers`.
      leaves: Its arrays.
      known: What the model's layer types say about them.
      named_by: The part of `layers` that matched it.
      axis: The user's.
      is_alone: Whether that is the only part.
    """
    stacks = [x.stack for leaf in leaves if (x := known.get(leaf.key))]
    is_stack, is_plain = bool(stacks) and all(stacks), not all(stacks)
    if axis is not None and (is_alone or not is_plain):
        return [(leaves, axis)]
    is_path = isinstance(named_by, str) and "*" not in named_by
    parts = _listed(node, leaves) if is_path else []
    is_list = bool(parts) and all(key[-1].isdigit() for key in parts)
    if is_list and not is_stack:
        return [(own, None) for own in _by_node(parts, leaves).values()]
    if is_stack:
        if not is_list and (is_path or not isinstance(named_by, str)):
            return [(leaves, stacks[0][0])]
    elif not is_path:
        return [(leaves, None)]
    elif not is_alone:
        sizes = {np.shape(leaf.value)[:1] for leaf in leaves}
        if is_plain or len(sizes) > 1 or sizes == {()}:
            return [(leaves, None)]
    elif not is_plain and not (parts and all(re.search(r"\d", x[-1]) for x in parts)):
        return [(leaves, 0)]
    raise ValueError(
        f"{_keys.spell(node)!r} is not plainly a list of layers or a stack. If it is a "
        "stack, pass `axis`. Otherwise pass a glob with a * that matches each layer."
    )


def _distances(
    model: Tree, found: _labels.Params, layers: Selector, axis: int | None
) -> tuple[dict[Key, Any], int]:
    """L - i for each leaf in a layer, as an array for a stack; and L."""
    known = _layers.matrices(model) if _graphs.is_module(model) else {}
    arrays = [leaf for leaf in found.leaves if _arrays.is_array(leaf.value)]
    parts, groups = layers if isinstance(layers, tuple | list) else [layers], []
    for part in parts:
        nodes = sorted(found.nodes(part), key=_natural)
        for node, leaves in _by_node(nodes, arrays).items():
            groups += _groups(node, leaves, known, part, axis, len(parts) == 1)
    distances, total = {}, 0
    for leaves, along in reversed(groups):
        depth = 1 if along is None else _stack_depth(leaves, along)
        for leaf in leaves:
            if leaf.key in distances:
                raise ValueError(
                    f"`layers` names {_keys.spell(leaf.key)!r} twice. Name it once."
                )
            shape = [1] * np.ndim(leaf.value)
            if along is not None:
                shape[along] = depth
            distances[leaf.key] = np.arange(total + depth, total, -1).reshape(shape)
        total += depth
    if not total:
        raise ValueError(f"layers={layers!r} holds no array. Name the model's layers.")
    return distances, total


def layerwise_decay(
    model: Tree,
    factor: float,
    *,
    layers: Selector,
    before: Selector = None,
    axis: int | None = None,
    wrt: Filter = PARAM,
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
      axis: The axis along which `layers` is stacked. By default it is found from
        the layers' shapes, or else it is 0.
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
    found = _labels.Params(model, (PARAM, wrt))
    distances, depth = _distances(model, found, layers, axis)
    early = [] if before is None else found.select_each(before)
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

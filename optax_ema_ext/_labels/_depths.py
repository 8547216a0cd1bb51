"""Learning rates that fall with a layer's distance from the output."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from optax_ema_ext._labels import _labels, _sequence
from optax_ema_ext._labels._labels import Params
from optax_ema_ext._labels._layers import Layers
from optax_ema_ext._labels._sequence import Group
from optax_ema_ext._tree import _arrays, _paths
from optax_ema_ext._tree._graphs import PARAM, Filter
from optax_ema_ext._tree._paths import Leaf
from optax_ema_ext._tree._selectors import Selector
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Tree

Shapes = Mapping[Key, tuple[int, ...]]


class ByDepth(optax.GradientTransformation):
    """The transform of `layerwise_decay`, whose factors `label_table` can show."""

    factors: Mapping[Key, np.ndarray]


def layerwise_decay(
    model: Tree,
    factor: float,
    *,
    layers: Selector,
    before: Selector = None,
    after: Selector = None,
    axis: int | None = None,
    wrt: Filter = PARAM,
) -> optax.GradientTransformation:
    """Scales each layer's updates by its depth. Chain it after the optimizer.

    Of L layers, layer i (from 0) gets `factor ** (L - i)`, the leaves in `before` get
    `factor ** (L + 1)`, and the rest get 1, as in BEiT. `label_table` shows the result.

    Args:
      model: An NNX Module, an `nnx.State`, or any pytree. It may be abstract. In its
        names, a dot separates two parts of a path.
      factor: A number above 0, and at most 1.
      layers: The path of a list of layers, or of a stack. Or else a glob or a Module
        type that matches each layer, in the order of their numbers. Or a tuple of
        those, in which an inner tuple is one layer.
      before: The leaves that come before the first layer, such as the embeddings.
      after: The leaves that come after the last layer. If it is given, every trained
        weight must be in `before`, `layers` or `after`, so that none is forgotten.
      axis: The axis along which `layers` is stacked, if the shapes do not settle it.
      wrt: The Variables of a Module that are trained, if they are not all `nnx.Param`.

    Raises:
      ValueError: If a selector matches nothing, if the layers or their order are
        unclear, or if a weight has no place or two.

    Examples:
      >>> params = {"blocks": jnp.ones(2), "embed": jnp.ones(1), "head": jnp.ones(1)}
      >>> tx = oe.layerwise_decay(
      ...     params, 0.5, layers="blocks", before="embed", after="head"
      ... )
      >>> jax.tree.map(lambda x: x.tolist(), tx.update(params, tx.init(params))[0])
      {'blocks': [0.25, 0.5], 'embed': [0.125], 'head': [1.0]}
    """
    if not isinstance(factor, numbers.Real) or not 0 < factor <= 1:
        raise ValueError(f"`factor` must be above 0, and at most 1; got {factor!r}.")
    params = Params(model, (PARAM, wrt))
    reader = _sequence.Reader(params, Layers(model, params.shapes), axis)
    groups = reader.groups(layers)
    distances, depth = _distances(groups, params.shapes)
    if not depth:
        raise ValueError(f"layers={layers!r} holds no array. Name the model's layers.")
    early = [] if before is None else params.select_dotted(before)
    late = [] if after is None else params.select_dotted(after)
    _refuse_overlaps({"layers": list(distances), "before": early, "after": late})
    distances |= dict.fromkeys(early, depth + 1)
    distances |= dict.fromkeys(late, 0)

    trained = params if wrt is PARAM else Params(model, wrt)
    unplaced = [key for key in trained.shapes if key not in distances]
    _sequence.refuse_gaps(groups, unplaced)
    if unplaced and after is not None:
        raise ValueError(
            f"`before`, `layers` and `after` leave out {_messages.listing(unplaced)}. "
            "Name each in one of them."
        )
    factors = {
        leaf.key: np.asarray(float(factor) ** distances.get(leaf.key, 0))
        for leaf in params.leaves
    }
    return _scaling(factors)


def _distances(groups: Sequence[Group], shapes: Shapes) -> tuple[dict[Key, Any], int]:
    """Each weight's distance from the output, and the number L of layers.

    A weight of layer i has the distance L - i. A distance is an array that broadcasts
    against its weight, with an entry for each layer if the weight is a stack.
    """
    distances: dict[Key, Any] = {}
    total = 0
    for group in reversed(groups):
        if group.axis is None:
            depth = 1
        else:
            depth = _stack_depth(group.keys, group.axis, shapes)
        for key in group.keys:
            if key in distances:
                raise ValueError(
                    f"`layers` names {_keys.spell(key)!r} twice. Name it once."
                )
            shape = [1] * len(shapes[key])
            if group.axis is not None:
                shape[group.axis] = depth
            distances[key] = np.arange(total + depth, total, -1).reshape(shape)
        total += depth
    return distances, total


def _stack_depth(keys: Sequence[Key], axis: int, shapes: Shapes) -> int:
    """The size along `axis` that the weights at `keys` must all have."""
    by_size: dict[int | None, Key] = {}
    for key in keys:
        shape = shapes[key]
        has_axis = -len(shape) <= axis < len(shape)
        by_size.setdefault(shape[axis] if has_axis else None, key)
    depth = next(iter(by_size))
    if len(by_size) > 1 or depth is None:
        sizes = [
            f"{_keys.spell(key)} has {size or 'no such axis'}"
            for size, key in by_size.items()
        ]
        raise ValueError(
            f"A stack's weights must all have the same depth along axis {axis}, but "
            f"{', '.join(sizes)}. Check `layers` and `axis`."
        )
    return depth


def _refuse_overlaps(selections: Mapping[str, Sequence[Key]]) -> None:
    """Raises if two arguments select one leaf. `selections` is by argument name."""
    places: dict[Key, str] = {}
    for name, keys in selections.items():
        twice = [key for key in keys if key in places]
        if twice:
            raise ValueError(
                f"Both `{places[twice[0]]}` and `{name}` select "
                f"{_messages.listing(twice)}. Narrow one."
            )
        places |= dict.fromkeys(keys, name)


def _scaling(factors: Mapping[Key, np.ndarray]) -> ByDepth:
    """The transform that multiplies each update by the factor at its path."""

    def scale(leaf: Leaf) -> Any:
        update = leaf.value
        if _arrays.is_gap(update):
            return update
        factor = _labels.look_up(factors, leaf)
        if np.all(factor == 1):
            return update
        # The factor keeps float32's precision, also for a bfloat16 update.
        wide = jnp.promote_types(update.dtype, jnp.float32)
        return (update.astype(wide) * factor.astype(wide)).astype(update.dtype)

    scaling = optax.stateless(lambda updates, _: _paths.map_leaves(scale, updates))
    transform = ByDepth(scaling.init, scaling.update)
    transform.factors = factors
    return transform

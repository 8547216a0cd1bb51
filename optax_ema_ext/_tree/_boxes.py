"""Boxes around an array: `nnx.Variable`, and linen's `Partitioned`.

A box adds nothing to a path, so a weight has the same path boxed or bare.
"""

from collections.abc import Mapping

import jax
from flax import linen, nnx

from optax_ema_ext._tree import _keys


def is_box(node: object) -> bool:
    if not isinstance(node, (nnx.Variable, linen.meta.AxisMetadata)):
        return False
    return not jax.tree_util.all_leaves([node])  # A hijax Variable is a pytree leaf.


def is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def is_optimizer_box(node: object, *, sample: object) -> bool:
    """Whether `node` is the box that `nnx.Optimizer` puts around each of its arrays.

    `sample` is a scalar field of the same state. If it is a dict, the state was
    restored without a target, and the boxes are `{"value": array}`.
    """
    if isinstance(sample, Mapping) and isinstance(node, Mapping):
        return node.keys() == {_keys.BOX} and jax.tree_util.all_leaves(node.values())
    return isinstance(node, nnx.OptState)

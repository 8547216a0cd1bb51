"""Boxes around an array: `nnx.Variable`, and linen's `Partitioned`.

A box adds nothing to a path, so a weight has the same path boxed or bare.
"""

import sys
from collections.abc import Mapping
from typing import Any

import jax

from optax_ema_ext._tree import _graphs, _releases
from optax_ema_ext._util import _keys


def is_box(node: object) -> bool:
    """Whether `node` is a box of NNX or of linen that JAX can look into."""
    # A program that has not imported linen has none of its boxes.
    linen_box = getattr(sys.modules.get("flax.core.meta"), "AxisMetadata", ())
    is_nnx_box = _graphs.is_variable(node) or _releases.is_stand_in(node)
    if not (is_nnx_box or isinstance(node, linen_box)):
        return False
    return not jax.tree_util.all_leaves([node])  # A hijax Variable is a pytree leaf.


def variable_of(box: object) -> Any:
    """The box as an NNX Variable, or None if the box is linen's."""
    variable = _releases.as_variable(box)
    return variable if _graphs.is_variable(variable) else None


def is_optimizer_box(node: object, *, sample: object) -> bool:
    """Whether `node` is the box that `nnx.Optimizer` puts around each of its arrays.

    `sample` is a scalar field of the same state. If `sample` is a dict, the state was
    restored without a target, and the boxes are `{"value": array}`.
    """
    if isinstance(sample, Mapping) and isinstance(node, Mapping):
        return node.keys() == {_keys.BOX} and jax.tree_util.all_leaves(node.values())
    variable = variable_of(node)
    if variable is None:
        return False
    return isinstance(variable, _releases.loaded_nnx().optimizer.OptState)

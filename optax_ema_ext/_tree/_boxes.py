"""Boxes around an array: `nnx.Variable`, and linen's `Partitioned`.

A box adds nothing to a path, so a weight has the same path boxed or bare. But a
checkpoint that is read without a target shows each box as `{"value": array}`, and a
model may have a layer named "value" too. The functions here tell the two apart.
"""

from collections.abc import Container, Mapping

import jax
from flax import linen, nnx

_CONTENT = "value"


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
        return node.keys() == {_CONTENT} and jax.tree_util.all_leaves(node.values())
    return isinstance(node, nnx.OptState)


def unboxed(key: tuple[str, ...], known: Container[tuple[str, ...]]) -> tuple[str, ...]:
    """Drops a trailing "value" from `key`, if the rest is one of the `known` paths."""
    return key[:-1] if key[-1:] == (_CONTENT,) and key[:-1] in known else key


def bare(key: tuple[str, ...]) -> tuple[str, ...]:
    """Drops a trailing "value" from `key`, which may or may not be a box."""
    return key[:-1] if key[-1:] == (_CONTENT,) else key

"""Tests for the kinds of leaf: array, weight, tracer, or gap (None or MaskedNode)."""

from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
import optax

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def is_gap(node: object) -> bool:
    """Whether `node` stands where a leaf or a subtree was left out."""
    return node is None or isinstance(node, optax.MaskedNode)


def is_array(value: object) -> TypeGuard[Any]:
    return isinstance(value, _ARRAYS)


def is_weight(value: object) -> bool:
    """Whether `value` can be averaged: a real or complex floating-point array."""
    return is_array(value) and jnp.issubdtype(value.dtype, jnp.inexact)


def is_foreign(value: object) -> bool:
    """Whether `value` holds weights, but is no array: a torch tensor, or a jax.Ref."""
    dtype = str(getattr(value, "dtype", ""))
    return not is_array(value) and ("float" in dtype or "complex" in dtype)


def has_shape(value: object) -> TypeGuard[Any]:
    """Whether `value` is an array, or holds weights as a hijax Variable does."""
    return is_array(value) or is_foreign(value)


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)  # pyright: ignore[reportAttributeAccessIssue]

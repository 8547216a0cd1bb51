"""Copies a parameter tree or an NNX Module, replacing some leaves by path."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from optax_ema_ext._tree import _graphs, _memory, _paths
from optax_ema_ext._tree._keys import Key, Tree
from optax_ema_ext._tree._paths import Leaf


def state(params: Tree) -> Tree:
    return _graphs.state(params) if isinstance(params, nnx.Module) else params


def values(params: Tree) -> dict[Key, Any]:
    """The leaves of a tree or a Module, by path."""
    return _paths.by_key(state(params))


def overlay(
    arrays: dict[Key, Any], params: Tree, after_each: Callable[[], None] | None = None
) -> Tree:
    """A fresh copy of `params` that takes its values from `arrays` where it can.

    It empties `arrays` as it goes, so that each can be freed once it is copied.
    With `after_each`, it waits for each copy, and then calls that.
    """
    if isinstance(params, nnx.Module):
        graph, variables = _graphs.split(params)
        return nnx.merge(graph, overlay(arrays, variables, after_each))

    def choose(leaf: Leaf) -> Any:
        value = _memory.copy_like(arrays.pop(leaf.key, leaf.value), leaf.value)
        if after_each:
            jax.block_until_ready(value)
            after_each()
        return value

    return _paths.map_leaves(choose, params)

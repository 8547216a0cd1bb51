"""Copies a parameter tree or an NNX Module, replacing some leaves by path."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from optax_ema_ext._tree import _graphs, _memory, _paths
from optax_ema_ext._tree._keys import Key, Tree
from optax_ema_ext._tree._paths import Leaf


def state(params: Tree) -> Tree:
    return _graphs.state(params) if _graphs.is_module(params) else params


def values(params: Tree) -> dict[Key, Any]:
    """The leaves of a tree or a Module, by path."""
    return _paths.by_key(state(params))


def map_leaves(fn: Callable[[Leaf], Any], params: Tree) -> Tree:
    """A new tree or Module, with `fn` of each leaf."""
    mapped = _paths.map_leaves(fn, state(params))
    return _graphs.with_state(params, mapped) if _graphs.is_module(params) else mapped


def values_like(params: Tree, known: Iterable[Leaf]) -> dict[Key, Any]:
    """Like `values`, without the kinds of NNX Variable that `known` has none of."""
    kinds = {type(leaf.node) for leaf in known}
    return {
        leaf.key: leaf.value
        for leaf in _paths.leaves(state(params))
        if type(leaf.node) in kinds or not _graphs.is_variable(leaf.node)
    }


def overlay(
    arrays: dict[Key, Any], params: Tree, after_each: Callable[[], None] | None = None
) -> Tree:
    """A fresh copy of `params` that takes its values from `arrays` where it can.

    It empties `arrays` as it goes, so that each can be freed once it is copied.
    With `after_each`, it waits for each copy, and then calls that.
    """

    def choose(leaf: Leaf) -> Any:
        value = _memory.copy_like(arrays.pop(leaf.key, leaf.value), leaf.value)
        if after_each:
            jax.block_until_ready(value)
            after_each()
        return value

    return map_leaves(choose, params)

"""Copies a parameter tree or an NNX Module, replacing some leaves by path."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from optax_ema_ext._tree import _graphs, _memory, _paths, _releases
from optax_ema_ext._tree._paths import Leaf
from optax_ema_ext._util._keys import Key, Tree


def state(params: Tree) -> Tree:
    """`params` as a pytree. Before Flax 0.11, JAX cannot look into a Module."""
    if _graphs.is_module(params):
        return _graphs.state(params)
    if _holds_opaque_modules(params):
        params = jax.tree.map(lambda x: state(x) if _graphs.is_module(x) else x, params)
    return _releases.as_pytree(params)


def _holds_opaque_modules(tree: Tree) -> bool:
    """Whether `tree` holds a Module that JAX treats as a leaf."""
    return any(map(_graphs.is_module, jax.tree.leaves(tree)))


def values(params: Tree) -> dict[Key, Any]:
    """The leaves of a tree or a Module, by path."""
    return _paths.by_key(state(params))


def map_leaves(fn: Callable[[Leaf], Any], params: Tree) -> Tree:
    """A new tree or Module, with `fn(leaf)` in place of each leaf."""
    return _rebuilt(params, _paths.map_leaves(fn, state(params)))


def _rebuilt(params: Tree, new_state: Tree) -> Tree:
    """The inverse of `state`: a tree or Module like `params` that holds `new_state`."""
    if _graphs.is_module(params):
        return _graphs.with_state(params, new_state)
    if _holds_opaque_modules(params):
        return jax.tree.map(_rebuilt, params, new_state)
    return _releases.undo_as_pytree(new_state, params)


def values_like(params: Tree, known: Iterable[Leaf]) -> dict[Key, Any]:
    """Like `values`, without the kinds of NNX Variable that `known` has none of.

    So an average of a model's Params need not have its statistics.
    """
    leaves = _paths.leaves(state(params))
    known_keys = {leaf.key for leaf in known}
    known_kinds = {type(leaf.node) for leaf in leaves if leaf.key in known_keys}

    def is_kept(leaf: Leaf) -> bool:
        if not known_kinds or type(leaf.node) in known_kinds:
            return True
        return not _graphs.is_variable(leaf.node)

    return {leaf.key: leaf.value for leaf in leaves if is_kept(leaf)}


def overlay(
    arrays: dict[Key, Any], params: Tree, after_each: Callable[[], None] | None = None
) -> Tree:
    """A fresh copy of `params` that takes its values from `arrays` where it can.

    Each array is removed from `arrays` as it is copied, so that it can be freed.
    If `after_each` is given, it is called whenever the copy of a leaf is complete.
    """

    def choose(leaf: Leaf) -> Any:
        value = _memory.copy_like(arrays.pop(leaf.key, leaf.value), leaf.value)
        if after_each:
            jax.block_until_ready(value)
            after_each()
        return value

    return map_leaves(choose, params)

"""Lays arrays over a parameter tree or an NNX Module, by path."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from optax_ema_ext import _memory, _paths
from optax_ema_ext._paths import Key, Leaf, Tree


def values(params: Tree) -> dict[Key, Any]:
    """The leaves of a tree or a Module, by path."""
    return _paths.by_key(
        nnx.state(params) if isinstance(params, nnx.Module) else params
    )


def align(
    arrays: Mapping[Key, Any], live: Mapping[Key, Any], *, typed: bool = True
) -> dict[Key, Key]:
    """Maps the path of each of `arrays` to the leaf of `live` that it belongs to.

    A checkpoint read without a target (`typed=False`) shows each box as a dict
    with the key "value". That key is dropped only if `live` has a leaf above it.
    """
    found = {}
    for key, array in arrays.items():
        boxed = not typed and key[-1:] == ("value",) and key[:-1] in live
        found[key] = key[:-1] if boxed else key
        _paths.require_match(found[key], array, live)
    return found


def overlay(arrays: Mapping[Key, Any], params: Tree, *, typed: bool = True) -> Tree:
    """A fresh copy of `params` that takes its values from `arrays` where it can."""
    if isinstance(params, nnx.Module):
        graph, state = nnx.split(params)
        return nnx.merge(graph, overlay(arrays, state, typed=typed))
    keys = align(arrays, _paths.by_key(params), typed=typed)
    table = {keys[key]: array for key, array in arrays.items()}

    def choose(leaf: Leaf) -> Any:
        return _memory.copy_like(table.get(leaf.key, leaf.value), leaf.value)

    return _paths.map_leaves(choose, params)

"""One spelling of leaf paths, for every kind of parameter tree.

`nnx.Variable` and linen's `Partitioned` are boxes around an array. A box adds
nothing to a path, so a weight has the same path boxed or bare.
"""

import difflib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

Tree = Any
Path = tuple[Hashable, ...]
Key = tuple[str, ...]  # A path as strings: checkpoints turn index 0 into "0".


class Leaf(NamedTuple):
    """A value, its path, and the Variable that holds it (or else the value)."""

    path: Path
    value: Any
    node: Any

    @property
    def key(self) -> Key:
        return tuple(map(str, self.path))


def is_gap(node: Any) -> bool:
    """Whether `node` stands where a leaf or a subtree was left out."""
    return node is None or isinstance(node, optax.MaskedNode)


def is_array(value: Any) -> bool:
    return isinstance(value, (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct))


def is_weight(value: Any) -> bool:
    """Whether `value` can be averaged: a real or complex floating-point array."""
    return is_array(value) and jnp.issubdtype(value.dtype, jnp.inexact)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)  # pyright: ignore[reportAttributeAccessIssue]


def _is_box(node: Any) -> bool:
    return isinstance(node, (nnx.Variable, linen.meta.AxisMetadata))


def _plain(entry: Any) -> Hashable:
    if isinstance(entry, jax.tree_util.SequenceKey):
        return entry.idx
    if isinstance(entry, jax.tree_util.GetAttrKey):
        return entry.name
    return getattr(entry, "key", entry)


def children(node: Tree) -> tuple[list[Any], Any]:
    """Flattens one level of `node`."""
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)


def map_leaves(
    fn: Callable[[Leaf], Any], tree: Tree, *, keep_boxes: bool = True
) -> Tree:
    """Replaces each leaf and each gap of `tree` with `fn` of it.

    With `keep_boxes` the result goes back into a copy of the leaf's box, unless
    it is a gap. Without, the result takes the place of the whole box.
    """

    def walk(subtree: Tree, prefix: Path, variable: Any) -> Tree:
        def visit(entries: tuple[Any, ...], node: Any) -> Any:
            path = prefix + tuple(map(_plain, entries))
            if not _is_box(node):
                return fn(Leaf(path, node, node if variable is None else variable))
            (content,), box = children(node)
            owner = node if isinstance(node, nnx.Variable) else variable
            if not keep_boxes:
                return fn(Leaf(path, content, content if owner is None else owner))
            result = walk(content, path, owner)
            if is_gap(result) and result is not content:
                return result
            return jax.tree.unflatten(box, [result])

        return jax.tree_util.tree_map_with_path(
            visit, subtree, is_leaf=lambda node: is_gap(node) or _is_box(node)
        )

    return walk(tree, (), None)


def leaves(tree: Tree, *, keep_boxes: bool = True) -> list[Leaf]:
    """Lists what `map_leaves` visits."""
    found: list[Leaf] = []
    map_leaves(lambda leaf: found.append(leaf), tree, keep_boxes=keep_boxes)
    return found


def by_key(tree: Tree) -> dict[Key, Any]:
    """The values and gaps of `tree`, by path."""
    return {leaf.key: leaf.value for leaf in leaves(tree)}


def covering(table: Mapping[Key, Any], key: Key) -> Key | None:
    """The entry of `table` that is `key` or lies above it."""
    return next((key[:n] for n in range(len(key), -1, -1) if key[:n] in table), None)


def spell(path: Iterable[Hashable]) -> str:
    return "/".join(map(str, path))


def listing(paths: Iterable[Iterable[Hashable]], most: int = 6) -> str:
    """Names a few paths for an error message."""
    names = [repr(spell(path)) for path in paths]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def nearest(text: str, candidates: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(text, set(candidates), n=1, cutoff=0.0)
    return matches[0] if matches else None


def require_match(key: Key, average: Any, params: Mapping[Key, Any]) -> None:
    """Raises unless `params` has an array with the path and shape of `average`."""
    value = params.get(key)
    if value is not None and is_array(value) and value.shape == average.shape:
        return
    shapes = {spell(k): v.shape for k, v in params.items() if is_array(v)}
    closest = nearest(spell(key), shapes)
    found = "no arrays" if closest is None else f"{closest!r} with {shapes[closest]}"
    fix = "Pass one optimizer's state, and a tree like the one it was initialised with."
    if not key:
        fix += " If the averager is inside optax.flatten, move it after that."
    raise ValueError(
        f"The stored average {spell(key)!r} with shape {average.shape} has no leaf of "
        f"that path and shape in `params`; the nearest is {found}. {fix}"
    )

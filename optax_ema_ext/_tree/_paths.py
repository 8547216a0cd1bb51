"""Leaf paths in one common form, for every kind of parameter tree."""

from collections.abc import Callable, Container, Hashable
from typing import Any, NamedTuple

import jax

from optax_ema_ext._tree import _arrays, _boxes
from optax_ema_ext._util._keys import Key, Path, Tree


class Leaf(NamedTuple):
    """A value, its path, and the Variable that holds it (or else the value)."""

    path: Path
    value: Any
    node: Any

    @property
    def key(self) -> Key:
        return tuple(map(str, self.path))


def plain(entry: Any) -> Hashable:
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
            path = prefix + tuple(map(plain, entries))
            if not _boxes.is_box(node):
                return fn(Leaf(path, node, node if variable is None else variable))
            (content,), box = children(node)
            owner = _boxes.variable_of(node)
            if owner is None:
                owner = variable
            if not keep_boxes:
                return fn(Leaf(path, content, content if owner is None else owner))
            result = walk(content, path, owner)
            if _arrays.is_gap(result) and result is not content:
                return result
            return jax.tree.unflatten(box, [result])

        return jax.tree_util.tree_map_with_path(
            visit,
            subtree,
            is_leaf=lambda node: _arrays.is_gap(node) or _boxes.is_box(node),
        )

    return walk(tree, (), None)


def leaves(tree: Tree, *, keep_boxes: bool = True) -> list[Leaf]:
    """Lists what `map_leaves` visits."""
    found: list[Leaf] = []
    map_leaves(lambda leaf: found.append(leaf), tree, keep_boxes=keep_boxes)
    paths: dict[Key, Path] = {}
    for leaf in found:
        if (other := paths.setdefault(leaf.key, leaf.path)) != leaf.path:
            raise ValueError(
                f"The paths {other} and {leaf.path} are the same as strings, so a "
                "checkpoint could not tell them apart. Rename one."
            )
    return found


def by_key(tree: Tree) -> dict[Key, Any]:
    """The values and gaps of `tree`, by path."""
    return {leaf.key: leaf.value for leaf in leaves(tree)}


def down_to(tree: Tree, keys: Container[Key]) -> dict[Key, Any]:
    """Like `by_key`, but a subtree at one of `keys` is treated as one leaf."""
    table: dict[Key, Any] = {}

    def visit(key: Key, node: Any) -> None:
        if key in keys or _arrays.is_gap(node) or jax.tree_util.all_leaves([node]):
            table[key] = node
            return
        below = jax.tree_util.tree_leaves_with_path(node, lambda x: x is not node)
        for (entry,), child in below:
            visit((*key, str(plain(entry))), child)

    visit((), map_leaves(lambda leaf: leaf.value, tree, keep_boxes=False))
    return table


def present(tree: Tree) -> dict[Key, Any]:
    """The values of `tree`, by path."""
    return {k: v for k, v in by_key(tree).items() if not _arrays.is_gap(v)}

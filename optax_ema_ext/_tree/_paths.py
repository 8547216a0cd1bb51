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
        """The path as strings."""
        return tuple(map(str, self.path))


def _leaf(path: Path, value: Any, variable: Any) -> Leaf:
    """The `Leaf` of a value. `variable` is None if no Variable holds that value."""
    return Leaf(path, value, node=value if variable is None else variable)


def plain(entry: Any) -> Hashable:
    """The index, attribute name or dict key in one entry of a JAX key path."""
    if isinstance(entry, jax.tree_util.SequenceKey):
        return entry.idx
    if isinstance(entry, jax.tree_util.GetAttrKey):
        return entry.name
    return getattr(entry, "key", entry)


def children(node: Tree) -> tuple[list[Any], Any]:
    """The direct children of `node`, and the treedef that puts them together again."""
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)


def map_leaves(
    fn: Callable[[Leaf], Any], tree: Tree, *, keep_boxes: bool = True
) -> Tree:
    """Replaces each leaf and each gap of `tree` with what `fn` returns for its `Leaf`.

    A gap is None or a MaskedNode. A box, such as an NNX Variable, wraps one leaf. With
    `keep_boxes` the result goes back into a copy of that box, unless `fn` has turned
    the leaf into a gap. Without `keep_boxes`, the result replaces the whole box.
    """

    def walk(subtree: Tree, prefix: Path, outer_variable: Any) -> Tree:
        def visit(entries: tuple[Any, ...], node: Any) -> Any:
            path = prefix + tuple(map(plain, entries))
            if not _boxes.is_box(node):
                return fn(_leaf(path, node, outer_variable))
            (content,), box_treedef = children(node)
            variable = _boxes.variable_of(node)
            if variable is None:  # The box is linen's, and may be inside a Variable.
                variable = outer_variable
            if not keep_boxes:
                return fn(_leaf(path, content, variable))
            result = walk(content, path, variable)
            has_become_a_gap = _arrays.is_gap(result) and result is not content
            if has_become_a_gap:
                return result
            return jax.tree.unflatten(box_treedef, [result])

        return jax.tree_util.tree_map_with_path(
            visit,
            subtree,
            is_leaf=lambda node: _arrays.is_gap(node) or _boxes.is_box(node),
        )

    return walk(tree, (), None)


def leaves(tree: Tree, *, keep_boxes: bool = True) -> list[Leaf]:
    """Lists what `map_leaves` visits."""
    visited: list[Leaf] = []
    map_leaves(visited.append, tree, keep_boxes=keep_boxes)
    paths: dict[Key, Path] = {}
    for leaf in visited:
        other = paths.setdefault(leaf.key, leaf.path)
        if other != leaf.path:
            raise ValueError(
                f"The paths {other} and {leaf.path} are the same as strings, so a "
                "checkpoint could not tell them apart. Rename one."
            )
    return visited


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
    """The values of `tree` without its gaps, by path."""
    values = by_key(tree)
    return {key: value for key, value in values.items() if not _arrays.is_gap(value)}

"""The model that `extract` writes: a stored average, with the rest of its model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from optax_ema_ext._checkpoints.rules import _averages, _copies
from optax_ema_ext._checkpoints.rules._roles import Kind
from optax_ema_ext._checkpoints.rules._selection import Selection
from optax_ema_ext._checkpoints.stored import _names
from optax_ema_ext._checkpoints.stored._leaves import Stored
from optax_ema_ext._tree import _paths
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Key, Path, Tree


class Model(NamedTuple):
    """An output's leaves.

    Attributes:
      tree: Its structure, with the checkpoint's `Stored` for each leaf.
      averaged: For each leaf that is an average, the path of the weight it follows.
    """

    tree: Tree
    averaged: dict[Key, Key]


def whole_model(selection: Selection, name: str, average: Tree) -> Model:
    """Fills the gaps in `average` with the live leaves, and drops the excluded ones."""
    if selection.options.include:
        raise ValueError(
            "extract writes the whole model, so without --drop_in it takes no "
            "--include. Leave that out."
        )
    leaves = {leaf.path: leaf.value for leaf in _paths.leaves(average) if leaf.value}
    try:
        stored = selection.checkpoint.leaves.values()
        subtrees, by_weight = _averages.follow(selection, stored, name)
    except _averages.WithoutWeights:
        subtrees = set()
        by_weight = {leaf.key: leaf for leaf in leaves.values()}
    averaged = {leaf.key: weight for weight, leaf in by_weight.items()}
    for subtree in sorted(subtrees):
        for path, leaf in _live_leaves(selection, subtree):
            if leaf.key in by_weight:  # The average takes the place of this weight.
                continue
            if path in leaves and leaves[path] is not leaf:
                raise ValueError(
                    f"Two parts of the model would be named {_keys.spell(path)!r}. "
                    "Pass --drop_in, which keeps the checkpoint's own names."
                )
            leaves[path] = leaf
    _ = selection.file_fates  # A glob that matches nothing is an error.
    kept = _without_excluded(selection, leaves, averaged)
    return Model(_names.build_tree(kept), averaged)


def _without_excluded(
    selection: Selection, leaves: Mapping[Path, Stored], averaged: Mapping[Key, Key]
) -> dict[Path, Stored]:
    """Drops the excluded leaves. An average goes by the path of its weight."""
    kept = {}
    for path, leaf in leaves.items():
        if averaged.get(leaf.key, leaf.key) not in selection.excluded:
            kept[path] = leaf
    if not any(leaf.key in averaged for leaf in kept.values()):
        raise ValueError("--exclude leaves out every averaged weight. Narrow it.")
    return kept


def _live_leaves(selection: Selection, subtree: Key) -> Iterator[tuple[Path, Stored]]:
    """The leaves of the model whose weights are at `subtree`, by their new paths."""
    kept = set(selection.kept(whole=True, optimizer=False))
    rows = [
        (path, leaf)
        for path, leaf in _keys.walk(selection.checkpoint.tree)
        if isinstance(leaf, Stored) and leaf.key in kept
    ]
    yield from _below(subtree, len(subtree), rows)
    for collection in _collections_beside(selection, subtree):
        yield from _below(collection, len(collection) - 1, rows)


def _below(
    node: Key, depth: int, rows: Iterable[tuple[Path, Stored]]
) -> Iterator[tuple[Path, Stored]]:
    """The leaves below a node, without the first `depth` names or NNX's boxes."""
    inside = []
    for path, leaf in rows:
        if leaf.key[: len(node)] == node:
            inside.append((path[depth:], leaf))
    are_boxed = all(path[-1:] == (_keys.BOX,) for path, _ in inside)
    for path, leaf in inside:
        new_path = path[:-1] if are_boxed else path
        yield new_path, leaf


def _collections_beside(selection: Selection, subtree: Key) -> list[Key]:
    """The subtrees beside `params` that hold more of its model, and no copy of it.

    linen keeps a model's other arrays there, as in `batch_stats`.
    """
    if subtree[-1:] != ("params",):
        return []
    parent = subtree[:-1]
    copies = {_names.parts([root])[: len(subtree)] for root in _copies.roots(selection)}
    nodes = set()
    for key, spec in selection.specs.items():
        is_a_weight = selection.found_roles[key].kind in (Kind.WEIGHT, Kind.UNCLEAR)
        if is_a_weight and spec.shape and key[: len(parent)] == parent:
            nodes.add(key[: len(subtree)])
    return sorted(nodes - copies - {subtree})

"""The model that `extract` writes: a stored average, with the rest of its model."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from optax_ema_ext._checkpoints import _vocabulary
from optax_ema_ext._checkpoints.rules import _averages, _copies
from optax_ema_ext._checkpoints.rules._roles import TRAINED, Kind
from optax_ema_ext._checkpoints.rules._selection import Selection
from optax_ema_ext._checkpoints.stored import _names
from optax_ema_ext._checkpoints.stored._leaves import Spec, Stored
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
    selection.require_globs_of_leaves()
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
    """The subtrees beside the weights that hold more of their model, as `batch_stats`.

    It raises if one of them may be a part of the model, and no flag says whether it is.
    """
    if not subtree:
        return []
    parent = subtree[:-1]
    siblings = collections.defaultdict(list)
    for key in selection.specs.keys() - selection.excluded:
        if key[: len(parent)] == parent and key[: len(subtree)] != subtree:
            siblings[key[: len(subtree)]].append(key)
    copies = {twin[: len(subtree)] for twin in _copies.twins(selection, subtree)}
    parts = []
    for node, keys in sorted(siblings.items()):
        is_included = not selection.included.isdisjoint(keys)
        if node in copies and not is_included:
            continue
        if is_included or _is_of_the_model(selection, subtree, node, keys):
            parts.append(node)
    return parts


def _is_of_the_model(
    selection: Selection, weights: Key, node: Key, keys: Sequence[Key]
) -> bool:
    """Whether a node beside the weights, with these arrays, belongs to their model."""
    name = node[-1]
    roles = {selection.found_roles[key] for key in keys}
    kinds = {role.kind for role in roles}
    is_another_model = TRAINED in roles or _vocabulary.COPY_OF_WEIGHTS.search(name)
    if is_another_model or Kind.OPTIMIZER in kinds:
        return False
    # A Module is whole by itself. linen's `params` are not.
    if weights[-1] != "params" and not _vocabulary.MODEL_STATE.fullmatch(name):
        return False
    if Kind.WEIGHT in kinds and Kind.UNCLEAR not in kinds:
        return True
    if _vocabulary.BOOKKEEPING.search(name):
        return False
    inner = (selection.specs[key] for key in keys if _keys.bare(key) != node)
    if Kind.UNCLEAR in kinds or any(map(_may_be_a_constant, inner)):
        path = _keys.spell(node)
        raise ValueError(
            f"It is unclear whether {path!r} in {selection.checkpoint.path} is a part "
            f"of the model. Pass --include={path} to write it too, or --exclude={path} "
            "to leave it out."
        )
    return False


def _may_be_a_constant(spec: Spec) -> bool:
    """Whether an array is neither a counter nor a generator's key."""
    return spec.is_float or (bool(spec.shape) and spec.dtype != "uint32")

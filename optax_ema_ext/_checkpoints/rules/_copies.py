"""Finds the copies of a model's weights in a checkpoint."""

from optax_ema_ext._checkpoints._vocabulary import COPY_OF_WEIGHTS, HOLDER
from optax_ema_ext._checkpoints.rules._roles import Kind
from optax_ema_ext._checkpoints.rules._selection import Selection
from optax_ema_ext._checkpoints.rules._structure import Structure
from optax_ema_ext._checkpoints.stored import _names
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Key


def roots(selection: Selection) -> list[str]:
    """The subtrees that are named as weights, and the subtrees that repeat them.

    The subtrees that are named as an average come first.
    """
    weights = {}
    for key, spec in selection.specs.items():
        if selection.found_roles[key].kind in (Kind.WEIGHT, Kind.UNCLEAR):
            weights[_names.parts(key)] = spec
    tree = Structure(weights, empty=())
    nodes = set()
    for node in _outermost_named(tree, ()):
        nodes.add(node)
        nodes.update(tree.repeats(node, node))
    paths = {_keys.spell(node) for node in nodes} - {""}
    return sorted(paths, key=lambda path: (not COPY_OF_WEIGHTS.search(path), path))


def twins(selection: Selection, node: Key) -> list[Key]:
    """The other subtrees that have all the paths and shapes of this one."""
    return list(Structure(selection.specs, empty=()).repeats(node, node))


def _outermost_named(tree: Structure, node: Key) -> list[Key]:
    """The highest nodes, at or below `node`, with a name like "params" or "ema"."""
    if tree.is_scalars(node) or node[-1:] == ("batch_stats",):
        return []
    if node and (HOLDER.fullmatch(node[-1]) or COPY_OF_WEIGHTS.search(node[-1])):
        return [node]
    named = []
    for child in tree.children(node):
        named += _outermost_named(tree, child)
    return named

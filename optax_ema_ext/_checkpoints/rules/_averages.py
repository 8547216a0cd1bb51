"""The averages that an optimizer kept, and the weights beside them that they follow."""

import collections
import itertools
from collections.abc import Iterable, Mapping

from optax_ema_ext._checkpoints.rules._roles import Kind
from optax_ema_ext._checkpoints.rules._selection import Selection
from optax_ema_ext._checkpoints.stored import _names
from optax_ema_ext._checkpoints.stored._leaves import Spec, Stored
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key

# The stored state keeps an average under the path "ema_average/named_<name>".
_FIELD = "ema_average"
_PREFIX = "named_"


class WithoutWeights(ValueError):
    """A checkpoint has an average, and not the weights that it follows."""


def _averagers(leaves: Iterable[Stored]) -> dict[Key, dict[Key, Stored]]:
    """Each averager's leaves by their own paths, under a path that ends in its name."""
    averagers = collections.defaultdict(dict)
    for leaf in leaves:
        for depth, (field, name) in enumerate(itertools.pairwise(leaf.key), start=2):
            if field == _FIELD and name.startswith(_PREFIX):
                place = leaf.key[:depth]
                averagers[place][leaf.key[depth:]] = leaf
    return averagers


def names(leaves: Iterable[Stored]) -> list[str]:
    """The names of the averages among these leaves."""
    return sorted({place[-1].removeprefix(_PREFIX) for place in _averagers(leaves)})


def follow(
    selection: Selection, leaves: Iterable[Stored], name: str
) -> tuple[set[Key], dict[Key, Stored]]:
    """The subtrees that an average follows, and its leaves by their weights' paths."""
    subtrees = set()
    by_weight = {}
    for place, average in _averagers(leaves).items():
        if place[-1] != _PREFIX + name:
            continue
        subtree, paths = _followed(selection, place, average)
        subtrees.add(subtree)
        shared = by_weight.keys() & paths.values()
        if shared:
            raise ValueError(
                f"Two averagers named {name!r} in {selection.checkpoint.path} both "
                f"hold {_messages.listing(sorted(shared))}. Give each its own name=."
            )
        by_weight |= {paths[key]: leaf for key, leaf in average.items()}
    return subtrees, by_weight


def _followed(
    selection: Selection, place: Key, average: Mapping[Key, Stored]
) -> tuple[Key, dict[Key, Key]]:
    """The subtree that one averager follows, and where each of its leaves is there."""
    candidates = _candidates(selection, average)
    subject = f"The average {_keys.spell(place)!r} in {selection.checkpoint.path}"
    if not candidates:
        raise WithoutWeights(
            f"{subject} is stored without the weights that it follows."
        )
    root = selection.options.root
    ranks = {subtree: _rank(subtree, place, root) for subtree in candidates}
    highest = max(ranks.values())
    best = [subtree for subtree, rank in ranks.items() if rank == highest]
    if len(best) > 1:
        raise ValueError(
            f"{subject} may follow any of {_messages.listing(best)}. Pass one as the "
            "root."
        )
    return best[0], candidates[best[0]]


def _candidates(
    selection: Selection, average: Mapping[Key, Stored]
) -> dict[Key, dict[Key, Key]]:
    """The subtrees that match an average, each with the weight for each leaf."""
    weights = _weights_by_spelling(selection)
    first_leaf = _keys.bare(next(iter(average)))
    candidates = {}
    for key in weights:
        subtree = key[: len(key) - len(first_leaf)]
        if subtree + first_leaf == key:
            paths = _match(average, subtree, weights, selection.specs)
            if paths is not None:
                candidates[subtree] = paths
    return candidates


def _weights_by_spelling(selection: Selection) -> dict[Key, Key]:
    """The stored path of each possible weight, by its path with or without a box."""
    specs = selection.specs
    roles = selection.found_roles
    keys = [key for key in specs if roles[key].kind in (Kind.WEIGHT, Kind.UNCLEAR)]
    return {_keys.bare(key): key for key in keys} | {key: key for key in keys}


def _match(
    average: Mapping[Key, Stored],
    subtree: Key,
    weights: Mapping[Key, Key],
    specs: Mapping[Key, Spec],
) -> dict[Key, Key] | None:
    """The weight in `subtree` for each leaf, or None unless all have one that fits."""
    paths = {}
    for key, leaf in average.items():
        weight = weights.get(_keys.unboxed(subtree + key, weights))
        if not weight or specs[weight].shape != leaf.shape:
            return None
        paths[key] = weight
    return paths


def _rank(subtree: Key, place: Key, root: str | None) -> tuple[bool, int, int, bool]:
    """Is highest for the subtree that the averager at `place` most likely follows.

    A second copy of the weights is deeper, farther off, or named otherwise.
    """
    is_named = subtree[-1:] in (("params",), ("model",))
    nearness = 0
    if is_named:
        depths = range(len(subtree) + 1)
        nearness = sum(1 for depth in depths if subtree[:depth] == place[:depth])
    is_in_root = _names.below(subtree, root) is not None
    return is_named, nearness, -len(subtree), is_in_root

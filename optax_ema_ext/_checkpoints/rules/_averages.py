"""The averages that an optimizer kept, and the weights beside them that they follow."""

import collections
import itertools
from collections.abc import Iterable, Mapping

from optax_ema_ext._checkpoints.rules._roles import Kind
from optax_ema_ext._checkpoints.rules._selection import Selection
from optax_ema_ext._checkpoints.stored import _names
from optax_ema_ext._checkpoints.stored._leaves import Stored
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key

_FIELD, _PREFIX = "ema_average", "named_"  # As in the stored state.


class WithoutWeights(ValueError):
    """A checkpoint has an average, and not the weights that it follows."""


def _averagers(leaves: Iterable[Stored]) -> dict[Key, dict[Key, Stored]]:
    """Each averager's leaves by their own paths, under a path that ends in its name."""
    found = collections.defaultdict(dict)
    for leaf in leaves:
        for n, pair in enumerate(itertools.pairwise(leaf.key), 2):
            if pair[0] == _FIELD and pair[1].startswith(_PREFIX):
                found[leaf.key[:n]][leaf.key[n:]] = leaf
    return found


def names(leaves: Iterable[Stored]) -> list[str]:
    return sorted({place[-1].removeprefix(_PREFIX) for place in _averagers(leaves)})


def follow(
    selection: Selection, leaves: Iterable[Stored], name: str
) -> tuple[set[Key], dict[Key, Stored]]:
    """The subtrees that an average follows, and its leaves by the paths of those."""
    subtrees, found = set(), {}
    for place, own in _averagers(leaves).items():
        if place[-1] == _PREFIX + name:
            subtree, paths = _followed(selection, place, own)
            subtrees.add(subtree)
            if shared := found.keys() & paths.values():
                raise ValueError(
                    f"Two averagers named {name!r} in {selection.checkpoint.path} both "
                    f"hold {_messages.listing(sorted(shared))}. Give each its own "
                    "name=."
                )
            found |= {paths[key]: leaf for key, leaf in own.items()}
    return subtrees, found


def _followed(
    selection: Selection, place: Key, own: Mapping[Key, Stored]
) -> tuple[Key, dict[Key, Key]]:
    """The subtree that one averager follows, and where each of its leaves is there."""
    specs, roles = selection.specs, selection.found_roles
    weights = [k for k in specs if roles[k].kind in (Kind.WEIGHT, Kind.UNCLEAR)]
    weights = {_keys.bare(key): key for key in weights} | {key: key for key in weights}
    first, candidates = _keys.bare(next(iter(own))), {}
    for key in weights:
        subtree = key[: len(key) - len(first)]
        if subtree + first == key:
            paths = {k: weights.get(_keys.unboxed(subtree + k, weights)) for k in own}
            if all(x and specs[x].shape == own[k].shape for k, x in paths.items()):
                candidates[subtree] = paths

    def rank(subtree: Key) -> tuple[bool, int, int, bool]:
        """A second copy of the weights is deeper, farther off, or named otherwise."""
        is_named = subtree[-1:] in (("params",), ("model",))
        shared = sum(subtree[:n] == place[:n] for n in range(len(subtree) + 1))
        in_root = _names.below(subtree, selection.options.root) is not None
        return is_named, is_named * shared, -len(subtree), in_root

    best = [x for x in candidates if rank(x) == max(map(rank, candidates))]
    subject = f"The average {_keys.spell(place)!r} in {selection.checkpoint.path}"
    if not best:
        raise WithoutWeights(
            f"{subject} is stored without the weights that it follows."
        )
    if len(best) > 1:
        raise ValueError(
            f"{subject} may follow any of {_messages.listing(best)}. Pass one as the "
            "root."
        )
    return best[0], candidates[best[0]]

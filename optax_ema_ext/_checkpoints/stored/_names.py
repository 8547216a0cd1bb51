"""The paths of stored leaves: roots, matching, and the subtrees that messages name.

A path keeps the nesting that its format gave it. Orbax stores `("a", "b")`, and
safetensors stores `("a.b",)`. This is the one module that takes the two as equal.
"""

import collections
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from optax_ema_ext._checkpoints.stored import _limits
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Path, Tree

_SEPARATOR = re.compile(r"[./]")
_TYPO = 0.6  # The likeness from which a root may be a misspelling of another.


def parts(key: Iterable[str]) -> Key:
    """The path with one name for each level, whichever format it came from."""
    return tuple(filter(None, _SEPARATOR.split("/".join(key))))


def below(key: Key, root: str | None) -> Key | None:
    """`key` as seen from `root`, or None if it lies outside."""
    for name in parts([root or ""]):
        if not key:
            return None
        head, *rest = _SEPARATOR.split(key[0].lstrip("./"), maxsplit=1)
        if head != name:
            return None
        key = (*rest, *key[1:])
    return key


def match(keys: Iterable[Key], wanted: Collection[Key]) -> dict[Key, Key]:
    """Maps each of `keys` to the path in `wanted` that names the same leaf, if any."""
    keys = list(keys)
    matches = {key: key for key in keys if key in wanted}
    unmatched = {parts(key): key for key in wanted if key not in matches}
    for key in keys:
        if key in matches:
            continue
        path = parts(key)
        # Either side may have been saved with NNX's boxes, and the other without.
        for spelling in (_keys.unboxed(path, unmatched), (*path, _keys.BOX)):
            if spelling in unmatched:
                matches[key] = unmatched.pop(spelling)
                break
    return matches


def ancestors(keys: Iterable[Key]) -> set[Key]:
    """The paths of all the subtrees above these paths, with the empty path."""
    above = set()
    for key in keys:
        above.update(key[:depth] for depth in range(len(key)))
    return above


def no_such_root(keys: Collection[Key], root: str | None) -> str:
    """Says that a checkpoint has nothing under `root`, after the checkpoint's name."""
    if not (keys and root):
        return "holds no arrays."
    paths = {parts(key) for key in keys}
    prefixes = (paths | ancestors(paths)) - {()}
    roots = sorted(map(_keys.spell, prefixes))
    suffix = f"/{_keys.spell(parts([root]))}"
    ending = [candidate for candidate in roots if candidate.endswith(suffix)]
    if ending:
        closest = min(ending, key=len)
    else:  # One array is seldom the root that was meant.
        closest = _messages.nearest(root, map(_keys.spell, ancestors(paths)), _TYPO)
    tops = _messages.listing(sorted({path[:1] for path in paths}))
    advice = f"Did you mean {closest!r}?" if closest else "Name another, or none."
    return f"has no arrays under the root {root!r}. Its top level has {tops}. {advice}"


def best_root(keys: Iterable[Key], wanted: Collection[Key]) -> tuple[str, int]:
    """The root under which most of `keys` are `wanted` paths, and how many are."""
    names = {parts(key) for key in wanted}
    votes: collections.Counter[Key] = collections.Counter()
    for path in map(parts, keys):
        for depth in range(len(path) + 1):
            if _keys.unboxed(path[depth:], names) in names:
                votes[path[:depth]] += 1

    def merit(root: Key) -> tuple[int, int, bool]:
        # Adam's moments match as well as the weights do, but lie deeper.
        return votes[root], -len(root), "params" in root

    best = max(votes, key=merit, default=())
    return _keys.spell(best), votes[best]


def subtrees(chosen: Iterable[Key], others: Iterable[Key]) -> list[str]:
    """The fewest subtrees that hold all of `chosen`, and none of `others`."""
    shared = ancestors(others) | {()}

    def largest_subtree(path: Key) -> Key:
        for depth in range(len(path)):
            if path[:depth] not in shared:
                return path[:depth]
        return path

    tops = {largest_subtree(path) for path in chosen}
    return sorted(map(_keys.spell, tops))


def build_tree(table: Mapping[Path, Any]) -> Tree:
    """The tree with these paths: lists where a name is an int, and dicts elsewhere."""
    if () in table:
        return table[()]
    branches = collections.defaultdict(dict)
    for path, value in table.items():
        branches[path[0]][path[1:]] = value
    tree = {name: build_tree(branch) for name, branch in branches.items()}
    if tree and all(isinstance(name, int) for name in tree):
        length = max(tree) + 1
        _limits.check("a list with a length", length, _limits.ITEMS)
        return [tree.get(index) for index in range(length)]
    return {str(name): child for name, child in tree.items()}

"""The paths of stored leaves: roots, matching, and the subtrees that messages name.

A path keeps the nesting that its format gave it. Orbax stores `("a", "b")`, and
safetensors stores `("a.b",)`. This is the one module that takes those for the same.
"""

import collections
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from optax_ema_ext._checkpoints.stored import _limits
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Path, Tree


def parts(key: Iterable[str]) -> Key:
    """The path with one name for each level, whichever format it came from."""
    return tuple(filter(None, re.split(r"[./]", "/".join(key))))


def below(key: Key, root: str | None) -> Key | None:
    """`key` as seen from `root`, or None if it lies outside."""
    for name in parts([root or ""]):
        head, *rest = (
            re.split(r"[./]", key[0].lstrip("./"), maxsplit=1) if key else [""]
        )
        if head != name:
            return None
        key = (*rest, *key[1:])
    return key


def match(keys: Iterable[Key], wanted: Collection[Key]) -> dict[Key, Key]:
    """Maps each of `keys` to the one of `wanted` that names the same leaf, if any."""
    keys = list(keys)
    found = {key: key for key in keys if key in wanted}
    free = {parts(key): key for key in wanted if key not in found}
    for key in keys:
        if key in found:
            continue
        path = parts(key)
        # Either side may have been saved with NNX's boxes, and the other without.
        for spelling in (_keys.unboxed(path, free), (*path, _keys.BOX)):
            if spelling in free:
                found[key] = free.pop(spelling)
                break
    return found


def no_such_root(keys: Collection[Key], root: str | None) -> str:
    """Says that a checkpoint has nothing under `root`, after the checkpoint's name."""
    if not (keys and root):
        return "holds no arrays."
    prefixes = {x[: n + 1] for x in map(parts, keys) for n in range(len(x))}
    roots = sorted(map(_keys.spell, prefixes))
    ending = [x for x in roots if x.endswith(f"/{_keys.spell(parts([root]))}")]
    closest = min(ending, key=len) if ending else _messages.nearest(root, roots)
    return (
        f"has no arrays under the root {root!r}. Did you mean {closest!r}? It holds "
        f"{_messages.listing(keys)}."
    )


def best_root(keys: Iterable[Key], wanted: Collection[Key]) -> tuple[str, int]:
    """The root under which most of `keys` are `wanted` paths, and how many are."""
    names = {parts(key) for key in wanted}
    votes = collections.Counter(
        key[:n]
        for key in map(parts, keys)
        for n in range(len(key) + 1)
        if _keys.unboxed(key[n:], names) in names
    )
    # Adam's moments match as well as the weights do, but lie deeper.
    best = max(votes, key=lambda x: (votes[x], -len(x), "params" in x), default=())
    return _keys.spell(best), votes[best]


def subtrees(chosen: Iterable[Key], others: Iterable[Key]) -> list[str]:
    """The fewest subtrees that hold all of `chosen`, and none of `others`."""
    shared = {path[:n] for path in others for n in range(len(path))} | {()}
    tops = {
        next((path[:n] for n in range(len(path)) if path[:n] not in shared), path)
        for path in chosen
    }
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
        _limits.check("a list with a length", max(tree) + 1, _limits.ITEMS)
        return [tree.get(n) for n in range(max(tree) + 1)]
    return {str(name): child for name, child in tree.items()}

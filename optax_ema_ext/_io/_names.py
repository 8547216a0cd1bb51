"""The paths of stored leaves: roots, the optimizer's state, and matching.

A path keeps the nesting that its format gave it. Orbax stores `("a", "b")`, and
safetensors stores `("a.b",)`. This is the one module that takes those for the same.
"""

import collections
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from optax_ema_ext._tree import _keys, _messages
from optax_ema_ext._tree._keys import Key, Path, Tree

_OPTIMIZER = re.compile(
    r"/(optimi[sz]ers?|(\w+_)?(opt|optim|optimi[sz]er)_?states?)(_\d+)?/"
    # A layer may have one of these names too, so they count by what is below them.
    r"|/\w+_optimi[sz]ers?/(\d+/|step/|state/|$)|/opt/\d+/(\d+|count|mu|nu|trace)/",
    re.IGNORECASE,
)
# The fields of Adam's state, of an averager's (swapped or not) and of a tracker's.
_STATE_FIELDS = (
    {"count", "mu", "nu"},
    {"ema_step", "ema_average"},
    {"ema_parked"},
    {"posthoc_step"},
)


def parts(key: Iterable[str]) -> Key:
    """The path with one name for each level, whichever format it came from."""
    return tuple(filter(None, re.split(r"[./]", "/".join(key))))


def joined(keys: Iterable[Key], separator: str) -> dict[Key, str]:
    """The name under which a format stores each path. Two may not share one."""
    found: dict[str, Key] = {}
    for key in keys:
        name = separator.join(key) or "params"
        if found.setdefault(name, key) != key:
            raise ValueError(
                f"Two weights would be stored under the one name {name!r}. Use "
                "Run.reconstruct from Python."
            )
    return {key: name for name, key in found.items()}


def is_optimizer(key: Key) -> bool:
    """Whether a path has a name such as `opt_state` or `optimizer` in it."""
    return bool(_OPTIMIZER.search(f"/{'/'.join(parts(key))}/"))


def unnamed_optimizer(keys: Collection[Key]) -> set[Key]:
    """The paths inside a state that shows by its fields that it is an optimizer's."""
    fields = collections.defaultdict(set)
    for path in map(parts, keys):
        for n, name in enumerate(path):
            fields[path[:n]].add(name)
    states = {k: k for k, x in fields.items() if any(map(x.issuperset, _STATE_FIELDS))}
    return {key for key in keys if _keys.covering(states, parts(key)) is not None}


def below(key: Key, root: str | None) -> Key | None:
    """`key` as seen from `root`, or None if it lies outside.

    With no root, everything but the optimizer's state is inside.
    """
    if root is None:
        return None if is_optimizer(key) else key
    for name in parts([root]):
        head, *rest = (
            re.split(r"[./]", key[0].lstrip("./"), maxsplit=1) if key else [""]
        )
        if head != name:
            return None
        key = (*rest, *key[1:])
    return key


def within(table: Mapping[Key, Any], root: str | None) -> dict[Key, Any]:
    """The entries of `table` under `root`, by their paths as seen from there."""
    return {new: x for key, x in table.items() if (new := below(key, root)) is not None}


def match(keys: Iterable[Key], wanted: Collection[Key]) -> dict[Key, Key]:
    """Maps each of `keys` to the one of `wanted` that names the same leaf, if any."""
    keys = list(keys)
    found = {key: key for key in keys if key in wanted}
    free = {parts(key): key for key in wanted if key not in found}
    for key in keys:
        if key not in found and (path := _keys.unboxed(parts(key), free)) in free:
            found[key] = free.pop(path)
    return found


def no_such_root(keys: Collection[Key], root: str | None) -> str:
    """Says that a checkpoint has nothing under `root`, after the checkpoint's name."""
    holds = _messages.listing(keys) or "no arrays"
    if root is None or not keys:
        return (
            "holds no arrays outside its optimizer's state. Pass a root to use that; "
            f"it holds {holds}."
        )
    prefixes = {x[: n + 1] for x in map(parts, keys) for n in range(len(x))}
    roots = sorted(map(_keys.spell, prefixes))
    ending = [x for x in roots if x.endswith(f"/{_keys.spell(parts([root]))}")]
    closest = min(ending, key=len) if ending else _messages.nearest(root, roots)
    return (
        f"has no arrays under the root {root!r}. Did you mean {closest!r}? It holds "
        f"{holds}."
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


def build_tree(table: Mapping[Path, Any]) -> Tree:
    """The tree with these paths: lists where a name is an int, and dicts elsewhere."""
    if () in table:
        return table[()]
    branches = collections.defaultdict(dict)
    for path, value in table.items():
        branches[path[0]][path[1:]] = value
    tree = {name: build_tree(branch) for name, branch in branches.items()}
    if tree and all(isinstance(name, int) for name in tree):
        return [tree.get(n) for n in range(max(tree) + 1)]
    return {str(name): child for name, child in tree.items()}

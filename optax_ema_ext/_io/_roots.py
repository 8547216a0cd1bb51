"""Which leaves of a checkpoint are the model: those under `root`."""

import collections
from collections.abc import Collection, Iterable

from optax_ema_ext._io import _sources
from optax_ema_ext._tree import _boxes, _messages, _paths
from optax_ema_ext._tree._paths import Key

OPTIMIZER_NAMES = frozenset({"opt_state", "optimizer"})


def below(key: Key, root: str | None) -> Key | None:
    """`key` as seen from `root`, or None if it lies outside.

    A name in a safetensors file is a whole path, so "." separates as "/" does.
    """
    if root is None:
        return None if OPTIMIZER_NAMES & set(key) else key
    prefix = root.strip("/").replace("/", ".")
    if not prefix:
        return key
    if not f"{_sources.dotted(key).replace('/', '.')}.".startswith(f"{prefix}."):
        return None
    left = len(prefix) + 1
    while key and left > len(key[0]):
        left, key = left - len(key[0]) - 1, key[1:]
    return (key[0][left:], *key[1:]) if key else ()


def within(keys: Iterable[Key], root: str | None) -> dict[Key, Key]:
    """Maps each path as seen from `root` to the path as stored."""
    return {new: key for key in keys if (new := below(key, root)) is not None}


def select(source: _sources.Source, root: str | None) -> _sources.Selection:
    """The arrays under `root`. It is an error if there are none."""
    if stored := within(source.keys(), root):
        return _sources.Selection(source, stored)
    roots = all_roots(source.keys())
    if root is None:
        raise ValueError(
            f"{source.path} holds no arrays outside its optimizer's state. Pass a root "
            f"to use that; it holds {_messages.listing(source.keys())}."
        )
    ending = [x for x in roots if x.endswith(f"/{root.strip('/')}")]
    closest = min(ending, key=len) if ending else _messages.nearest(root, roots)
    raise ValueError(
        f"{source.path} has no arrays under the root {root!r}. Did you mean "
        f"{closest!r}? It holds {_messages.listing(source.keys())}."
    )


def parts(key: Key) -> Key:
    return tuple(_sources.dotted(key).split("."))


def all_roots(keys: Iterable[Key]) -> list[str]:
    prefixes = {parts(key)[:n] for key in keys for n in range(1, len(parts(key)) + 1)}
    return sorted(map(_paths.spell, prefixes))


def best_root(keys: Iterable[Key], wanted: Collection[Key]) -> tuple[str, int]:
    """The root under which most of `keys` are `wanted` paths, and how many are."""
    names = {parts(key) for key in wanted}
    votes = collections.Counter(
        key[:n]
        for key in map(parts, keys)
        for n in range(len(key) + 1)
        if _boxes.unboxed(key[n:], names) in names
    )
    # Adam's moments match as well as the weights do, but lie deeper.
    best = max(votes, key=lambda x: (votes[x], -len(x), "params" in x), default=())
    return _paths.spell(best), votes[best]

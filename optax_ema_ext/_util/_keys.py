"""Paths as strings, and trees of plain dicts and lists. This module needs no JAX."""

from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

Tree: TypeAlias = Any  # Any class can register as a pytree, so no type can say more.
Path = tuple[Hashable, ...]
Key = tuple[str, ...]  # A path as strings: checkpoints turn index 0 into "0".

# A checkpoint that is read without a target shows an NNX Variable as {"value": array}.
BOX = "value"


def spell(path: Iterable[Hashable]) -> str:
    """A path as text, such as "layers/0/kernel"."""
    return "/".join(map(str, path))


def segments(key: Key) -> Key:
    """Splits names such as PyTorch's "h.0.weight" and Haiku's "net/linear"."""
    if not key:
        return ()
    return tuple(spell(key).replace(".", "/").split("/"))


def prefixes(key: Key) -> Iterator[Key]:
    """Each prefix of `key`, from the empty path to `key` itself."""
    for length in range(len(key) + 1):
        yield key[:length]


def covering(table: Container[Key], key: Key) -> Key | None:
    """The longest prefix of `key` (or `key` itself) that is in `table`."""
    for length in range(len(key), -1, -1):
        prefix = key[:length]
        if prefix in table:
            return prefix
    return None


def unboxed(key: Key, known: Container[Key]) -> Key:
    """Drops a trailing "value" from `key`, if the rest is one of the `known` paths."""
    if key[-1:] == (BOX,) and key[:-1] in known:
        return key[:-1]
    return key


def bare(key: Key) -> Key:
    """Drops a trailing "value" from `key`, which may be a box or a layer's name."""
    return key[:-1] if key[-1:] == (BOX,) else key


def nest(table: Mapping[Key, Any]) -> Tree:
    """The nested dicts that hold each value of `table` at its path."""
    if () in table:
        return table[()]
    tree = {}
    for (*parents, name), value in table.items():
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return tree


def walk(tree: Tree, *, lists: bool = True) -> Iterator[tuple[Path, Any]]:
    """Each leaf and empty node, by sorted path. Without `lists`, a list is a leaf."""
    if isinstance(tree, dict) and tree:
        children = sorted(tree.items(), key=lambda item: str(item[0]))
    elif lists and isinstance(tree, list) and tree:
        children = enumerate(tree)
    else:
        yield (), tree
        return
    for name, child in children:
        for path, leaf in walk(child, lists=lists):
            yield (name, *path), leaf

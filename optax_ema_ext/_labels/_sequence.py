"""Reads the `layers` of `layerwise_decay` as a sequence of layers and stacks.

docs/labels.md has these rules as a table. A path here is in segments: a dot in a name
separates two, as a slash does.
"""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from optax_ema_ext._labels._labels import Params
from optax_ema_ext._labels._layers import Layers
from optax_ema_ext._tree._selectors import Selector
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key

_NUMBER = re.compile(r"(\d+)")


class Group(NamedTuple):
    """One layer, or one stack of layers.

    Attributes:
      nodes: The paths that it was named by.
      keys: Its weights.
      axis: The axis along which it is stacked, or None for one layer.
    """

    nodes: Sequence[Key]
    keys: Sequence[Key]
    axis: int | None = None


def _natural(path: Iterable[str]) -> list[Any]:
    """Sorts "layer_2" before "layer_10"."""
    parts = _NUMBER.split(_keys.spell(path))
    return [int(x) if n % 2 else x for n, x in enumerate(parts)]


def _pattern(path: Iterable[str]) -> str:
    """What a path has in common with those that differ from it only in numbers."""
    return _NUMBER.sub("*", _keys.spell(path))


def _is_tuple(selector: object) -> bool:
    return isinstance(selector, tuple | list)


class Reader:
    """Applies the rules to one model.

    Args:
      params: Its leaves.
      layers: What its layer types say.
      axis: The user's.
    """

    def __init__(self, params: Params, layers: Layers, axis: int | None) -> None:
        self._params = params
        self._layers = layers
        self._axis = axis
        self._below: dict[Key, list[Key]] = collections.defaultdict(list)
        for key in params.shapes:
            path = _keys.segments(key)
            for depth in range(len(path) + 1):
                self._below[path[:depth]].append(key)

    def groups(self, layers: Any) -> list[Group]:
        """The layers and stacks, from the input to the output."""
        parts = layers if _is_tuple(layers) else [layers]
        groups = []
        for part in parts:
            if _is_tuple(part):
                groups.append(self._joined(part))
            elif isinstance(part, str) and "*" not in part:
                for node in self._nodes(part):
                    groups += self._at_a_path(node, is_alone=len(parts) == 1)
            else:
                groups += self._matches(part)
        return groups

    def _nodes(self, selector: Selector) -> list[Key]:
        nodes = [x for x in self._params.nodes(selector) if x in self._below]
        return sorted(nodes, key=_natural)

    def _joined(self, selectors: Iterable[Selector]) -> Group:
        """A tuple inside `layers` is one layer."""
        nodes = [node for selector in selectors for node in self._nodes(selector)]
        keys = list(dict.fromkeys(key for node in nodes for key in self._below[node]))
        if not keys:
            raise ValueError(
                f"{selectors!r} in `layers` holds no weight. Leave it out."
            )
        return Group(nodes, keys)

    def _matches(self, selector: Selector) -> list[Group]:
        """Each match of a glob or a type is a layer, or a stack."""
        nodes = self._nodes(selector)
        patterns = list(dict.fromkeys(map(_pattern, nodes)))
        if len(patterns) > 1:
            raise ValueError(
                f"In `layers`, {selector!r} matches parts whose names differ in more "
                f"than numbers, so their order is unknown: {patterns[:6]}. Name each "
                "in a tuple, from the input to the output. If they are the parts of a "
                "layer or a stack, name that instead."
            )
        return [
            self._stack(x) if self._is_stack(x) else Group([x], self._below[x])
            for x in nodes
        ]

    def _is_stack(self, node: Key) -> bool:
        """Layer types settle it. Without them, passing `axis` says that it is."""
        is_stacked = self._layers.is_stacked(self._below[node])
        return self._axis is not None if is_stacked is None else is_stacked

    def _at_a_path(self, node: Key, is_alone: bool) -> list[Group]:
        """A path names a stack or a list. In a tuple, it may also name one layer."""
        items = self._items(node)
        if self._is_stack(node):
            if items and self._axis is None:
                raise _unclear(node, "is a list whose items are stacked")
            return [self._stack(node)]
        if items:
            return self._list(node, items)
        keys = self._below[node]
        axes = self._layers.stack_axes(keys)
        could_be_a_stack = self._layers.is_stacked(keys) is None and 0 in axes
        if is_alone and could_be_a_stack:
            return [self._untyped_stack(node, axes)]
        if is_alone or could_be_a_stack:
            raise _unclear(node, "is not plainly a list of layers or a stack")
        return [Group([node], keys)]

    def _children(self, node: Key) -> list[Key]:
        paths = {_keys.segments(key)[: len(node) + 1] for key in self._below[node]}
        return sorted(paths - {node}, key=_natural)

    def _items(self, node: Key) -> list[Key]:
        """A list's items, if it is one. A Sequential has them under `layers`."""
        children = self._children(node)
        if all(child[-1].isdigit() for child in children):
            return children
        return self._items(children[0]) if len(children) == 1 else []

    def _list(self, node: Key, items: Sequence[Key]) -> list[Group]:
        inner = self._items(items[0]) if len(items) == 1 else []
        if len(inner) > 1:
            raise ValueError(
                f"{_keys.spell(node)!r} holds nothing but another list, so it would be "
                f"one layer. Pass {_keys.spell(inner[0][:-1])!r} as `layers`."
            )
        return [Group([item], self._below[item]) for item in items]

    def _untyped_stack(self, node: Key, axes: Sequence[int]) -> Group:
        """Without types, it is a stack only if nothing else fits the shapes."""
        keys = self._below[node]
        ranks = {len(self._params.shapes[key]) for key in keys}
        children = self._children(node)
        is_numbered = children and all(_NUMBER.search(x[-1]) for x in children)
        may_be_one_layer = 1 in ranks and len(ranks) > 1  # As a norm and a matrix are.
        if len(axes) > 1 or is_numbered or may_be_one_layer:
            raise _unclear(node, "is not plainly a stack along its first axis")
        return Group([node], keys, 0)

    def _stack(self, node: Key) -> Group:
        keys = self._below[node]
        axes = self._layers.stack_axes(keys) if self._axis is None else [self._axis]
        if len(axes) != 1:
            fit = f"the axes {axes} all fit" if axes else "no one axis fits"
            raise ValueError(
                f"{_keys.spell(node)!r} is a stack, and {fit} its weights. Pass the "
                "axis of its layers as `axis`."
            )
        return Group([node], keys, axes[0])


def _unclear(node: Key, cause: str) -> ValueError:
    path = _keys.spell(node)
    return ValueError(
        f"In `layers`, {path!r} {cause}. If it is a stack, pass `axis`. If it holds "
        "several layers, pass a glob with a * that matches each. If it is one layer, "
        f"put it in a tuple of its own, as ({path!r},)."
    )


def refuse_gaps(groups: Iterable[Group], unplaced: Iterable[Key]) -> None:
    """Raises if a weight that has no place lies between two layers."""
    branches: dict[Key, set[str]] = collections.defaultdict(set)
    for node in (node for group in groups for node in group.nodes):
        for depth, name in enumerate(node):
            branches[node[:depth]].add(name)
    spans: dict[tuple[Key, str], list[Any]] = collections.defaultdict(list)
    for parent, names in branches.items():
        for name in (
            sorted(names, key=lambda x: _natural([x])) if len(names) > 1 else ()
        ):
            spans[parent, _pattern([name])].append(_natural([name]))
    between = [key for key in unplaced if _is_within(_keys.segments(key), spans)]
    if between:
        raise ValueError(
            f"No layer holds {_messages.listing(between)}, which seem to lie between "
            "layers and would get the full rate. Join each to a layer with a tuple "
            "inside `layers`, or name it in `before` or `after`."
        )


def _is_within(path: Key, spans: Mapping[tuple[Key, str], Sequence[Any]]) -> bool:
    """Whether, where the layers branch, it is in one branch or numbered among them."""
    for depth, name in enumerate(path):
        span = spans.get((path[:depth], _pattern([name])))
        if span and span[0] <= _natural([name]) <= span[-1]:
            return True
    return False

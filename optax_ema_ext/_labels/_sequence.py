"""Reads the `layers` of `layerwise_decay` as a sequence of layers and stacks.

docs/labels.md has these rules as a table. A path here is in segments: a dot in a name
separates two segments, as a slash does.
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
_MOST_PATTERNS_SHOWN = 6

# For a parent and a pattern of names, the sort keys of the layers' names, in order.
_Spans = Mapping[tuple[Key, str], Sequence[Any]]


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
    """A sort key that puts "layer_2" before "layer_10"."""
    parts = _NUMBER.split(_keys.spell(path))  # Text and numbers alternate.
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _pattern(path: Iterable[str]) -> str:
    """The path with "*" for each number, which the paths of a series have in common."""
    return _NUMBER.sub("*", _keys.spell(path))


def _is_tuple(selector: object) -> bool:
    return isinstance(selector, tuple | list)


class Reader:
    """Applies the rules to one model.

    Args:
      params: The model's leaves.
      layers: What the model's layer types say.
      axis: The `axis` that the user passed to `layerwise_decay`.
    """

    def __init__(self, params: Params, layers: Layers, axis: int | None) -> None:
        self._params = params
        self._layers = layers
        self._axis = axis
        # For each node of the model, the weights below that node.
        self._below: dict[Key, list[Key]] = collections.defaultdict(list)
        for key in params.shapes:
            for node in _keys.prefixes(_keys.segments(key)):
                self._below[node].append(key)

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
        """The nodes that `selector` names and that hold a weight, in natural order."""
        nodes = [node for node in self._params.nodes(selector) if node in self._below]
        return sorted(nodes, key=_natural)

    def _joined(self, selectors: Iterable[Selector]) -> Group:
        """The one layer that a tuple inside `layers` stands for."""
        nodes = []
        for selector in selectors:
            nodes += self._nodes(selector)
        keys = []
        for node in nodes:
            keys += self._below[node]
        if not keys:
            raise ValueError(
                f"{selectors!r} in `layers` holds no weight. Leave it out."
            )
        return Group(nodes, list(dict.fromkeys(keys)))

    def _matches(self, selector: Selector) -> list[Group]:
        """A layer or a stack for each match of a glob or a Module type."""
        nodes = self._nodes(selector)
        patterns = list(dict.fromkeys(map(_pattern, nodes)))
        if len(patterns) > 1:
            shown = patterns[:_MOST_PATTERNS_SHOWN]
            raise ValueError(
                f"In `layers`, {selector!r} matches parts whose names differ in more "
                f"than numbers, so their order is unknown: {shown}. Pass `layers` as "
                "one tuple that names them from the input to the output. If they are "
                "the parts of a layer or a stack, name that instead."
            )
        return [
            self._stack(node) if self._is_stack(node) else self._layer(node)
            for node in nodes
        ]

    def _layer(self, node: Key) -> Group:
        """The weights below `node`, as one layer."""
        return Group([node], self._below[node])

    def _is_stack(self, node: Key) -> bool:
        """Whether the layer types, or else a given `axis`, make `node` a stack."""
        is_stacked = self._layers.is_stacked(self._below[node])
        if is_stacked is None:
            return self._axis is not None
        return is_stacked

    def _at_a_path(self, node: Key, is_alone: bool) -> list[Group]:
        """The groups that a path without wildcards names: a stack, or a list's items.

        Unless the path `is_alone` in `layers`, it may also name one layer.
        """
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
        return [self._layer(node)]

    def _children(self, node: Key) -> list[Key]:
        paths = {_keys.segments(key)[: len(node) + 1] for key in self._below[node]}
        return sorted(paths - {node}, key=_natural)

    def _items(self, node: Key) -> list[Key]:
        """The items of a list, or else nothing. A Sequential has them in `layers`."""
        children = self._children(node)
        if all(child[-1].isdigit() for child in children):
            return children
        return self._items(children[0]) if len(children) == 1 else []

    def _list(self, node: Key, items: Sequence[Key]) -> list[Group]:
        """A layer for each of the `items` of the list at `node`."""
        inner = self._items(items[0]) if len(items) == 1 else []
        if len(inner) > 1:
            raise ValueError(
                f"{_keys.spell(node)!r} holds nothing but another list, so it would be "
                f"one layer. Pass {_keys.spell(inner[0][:-1])!r} as `layers`."
            )
        return [self._layer(item) for item in items]

    def _untyped_stack(self, node: Key, axes: Sequence[int]) -> Group:
        """`node` as a stack along axis 0. Raises if anything else fits the shapes."""
        keys = self._below[node]
        ranks = {len(self._params.shapes[key]) for key in keys}
        children = self._children(node)
        is_numbered = bool(children) and all(_NUMBER.search(x[-1]) for x in children)
        may_be_one_layer = 1 in ranks and len(ranks) > 1  # As a norm and a matrix are.
        if len(axes) > 1 or is_numbered or may_be_one_layer:
            raise _unclear(node, "is not plainly a stack along its first axis")
        return Group([node], keys, 0)

    def _stack(self, node: Key) -> Group:
        """`node` as a stack, along the user's axis or else the only axis that fits."""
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
    """The error for a path in `layers` that could be read in several ways."""
    path = _keys.spell(node)
    return ValueError(
        f"In `layers`, {path!r} {cause}. If it is a stack, pass `axis`. If it holds "
        "several layers, pass a glob with a * that matches each. If it is one layer, "
        f"put it in a tuple of its own, as ({path!r},)."
    )


def refuse_gaps(groups: Iterable[Group], unplaced: Iterable[Key]) -> None:
    """Raises if a weight that has no place lies between two layers."""
    spans = _spans(groups)
    between = [key for key in unplaced if _is_within(_keys.segments(key), spans)]
    if between:
        raise ValueError(
            f"No layer holds {_messages.listing(between)}, which seem to lie between "
            "layers and would get the full rate. Join each to a layer with a tuple "
            "inside `layers`, or name it in `before` or `after`."
        )


def _spans(groups: Iterable[Group]) -> _Spans:
    """The names of the branches, at each node where the paths of the layers part."""
    branches: dict[Key, set[str]] = collections.defaultdict(set)
    for group in groups:
        for node in group.nodes:
            for depth, name in enumerate(node):
                branches[node[:depth]].add(name)
    spans = collections.defaultdict(list)
    for parent, names in branches.items():
        if len(names) > 1:
            for name in names:
                spans[parent, _pattern([name])].append(_natural([name]))
    return {place: sorted(span) for place, span in spans.items()}


def _is_within(path: Key, spans: _Spans) -> bool:
    """Whether `path` is in a branch of the layers, or numbered among the branches."""
    for depth, name in enumerate(path):
        span = spans.get((path[:depth], _pattern([name])))
        if span and span[0] <= _natural([name]) <= span[-1]:
            return True
    return False

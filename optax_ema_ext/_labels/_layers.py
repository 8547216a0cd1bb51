"""The matrices of a model's known layers, and the axes along which they are stacked."""

import collections
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from optax_ema_ext._labels import _layouts
from optax_ema_ext._labels._layouts import Axis, Layout, Shapes
from optax_ema_ext._tree import _arrays, _graphs, _paths
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Key, Tree

Axes = tuple[int, ...]


class Matrix(NamedTuple):
    """The axes of a weight. The axes in `stack` come from a scan or a vmap."""

    inputs: Axes
    outputs: Axes
    stack: Axes

    def unstacked(self) -> "Matrix":
        """The axes that the weight has in one layer of the stack."""

        def moved(axis: int) -> int:
            return axis - sum(1 for other in self.stack if other < axis)

        inputs = tuple(map(moved, self.inputs))
        outputs = tuple(map(moved, self.outputs))
        return Matrix(inputs, outputs, stack=())

    def has_axes(self, inputs: set[int], outputs: set[int]) -> bool:
        """Whether these are all its inputs, and some or all of its outputs."""
        return inputs == set(self.inputs) and outputs <= set(self.outputs)


class _Layer(NamedTuple):
    """A Module, and the path and the shape of each weight that it holds itself."""

    module: Any
    keys: Mapping[str, Key]
    shapes: Shapes


class Layers:
    """What the layer types of an NNX or an Equinox model say. Other trees say nothing.

    Args:
      model: The model.
      shapes: The shape of each of its weights.

    Attributes:
      has_types: Whether the model holds any Module.
      readings: For each matrix of a known layer, every way in which it fits that layer.
      for_adam: The biases, norms and embeddings.
    """

    def __init__(self, model: Tree, shapes: Mapping[Key, tuple[int, ...]]) -> None:
        self._shapes = shapes
        self.readings: dict[Key, list[Matrix]] = {}
        self.for_adam: set[Key] = set()
        layers = list(_layers_of(model, shapes))
        self.has_types = bool(layers)
        for layer in layers:
            for name, readings in _readings(layer).items():
                self.readings.setdefault(layer.keys[name], readings)
        for layer in layers:
            is_embedding = _layouts.is_an_embedding(layer.module)
            for name, key in layer.keys.items():
                is_named = _layouts.is_named_for_adam(layer.module, name)
                if is_embedding or (is_named and key not in self.readings):
                    self.for_adam.add(key)
        self._axes_below = functools.cache(self._find_axes_below)

    def is_stacked(self, keys: Iterable[Key]) -> bool | None:
        """Whether the known matrices at `keys` are all stacked; None without any."""
        stacks = [self.readings[key][0].stack for key in keys if key in self.readings]
        return all(stacks) if stacks else None

    def stack_axes(self, keys: Sequence[Key]) -> list[int]:
        """The axes along which all these weights could be one stack."""
        ranks = {len(self._shapes[key]) for key in keys}
        lowest_rank = min(ranks)
        candidates = list(range(lowest_rank))
        if len(ranks) > 1:  # With only one rank, the negative axes are the same axes.
            candidates += range(-lowest_rank, 0)
        return [axis for axis in candidates if self._can_stack(keys, axis)]

    def _can_stack(self, keys: Sequence[Key], axis: int) -> bool:
        """Whether the weights agree in size along `axis`, and their layers allow it."""
        sizes = {self._shapes[key][axis] for key in keys}
        if len(sizes) != 1:
            return False
        return all(self._along(key, [axis]) for key in keys if key in self.readings)

    def _along(self, key: Key, axes: Iterable[int]) -> list[Matrix]:
        """The readings of a matrix that have one of `axes` as an axis of the stack."""
        rank = len(self._shapes[key])
        positions = {axis % rank for axis in axes if -rank <= axis < rank}
        readings = self.readings[key]
        return [matrix for matrix in readings if positions.intersection(matrix.stack)]

    def readings_along(self, key: Key, axis: int | None) -> list[Matrix]:
        """A weight's readings. If it has several, those that suit the user's `axis`."""
        readings = self.readings.get(key, [])
        if len(readings) > 1 and axis is not None:
            return self._along(key, [axis])
        return readings

    def matrix(self, key: Key, axis: int | None) -> Matrix:
        """The axes of the matrix at `key`.

        Of several readings, the result is the one that is stacked along the user's
        `axis`, if that is given, and that fits the weights around the matrix too.
        """
        readings = self.readings_along(key, axis)
        for depth in reversed(range(len(key))):
            if len(readings) < 2:
                break
            fitting = self._along(key, self._axes_below(key[:depth]))
            if not set(fitting).intersection(readings):
                break  # This Module is more than the stack.
            readings = [matrix for matrix in readings if matrix in fitting]
        if len(readings) != 1:
            choices: set[int] = set()
            for matrix in self.readings[key]:
                choices.update(matrix.stack)
            raise ValueError(
                f"{_keys.spell(key)!r} has the shape {self._shapes[key]}, so it could "
                f"be stacked along any of the axes {sorted(choices)}. Pass that one as "
                "`axis`, or give this weight a rule."
            )
        return readings[0]

    @functools.cached_property
    def _keys_below(self) -> Mapping[Key, list[Key]]:
        """For each inner node of the model, the weights below the node."""
        below = collections.defaultdict(list)
        for key in self._shapes:
            for depth in range(len(key)):
                below[key[:depth]].append(key)
        return below

    def _find_axes_below(self, node: Key) -> list[int]:
        """The axes along which the weights below `node` could be one stack."""
        return self.stack_axes(self._keys_below[node])


def _layers_of(model: Tree, shapes: Mapping[Key, tuple[int, ...]]) -> Iterator[_Layer]:
    """Each Module of the model, with its weights among `shapes`."""
    if _graphs.is_module(model):
        modules = _flax_modules(model)
    else:
        modules = _equinox_modules(model, ())
    for module, keys in modules:
        keys = {name: key for name, key in keys.items() if key in shapes}
        yield _Layer(module, keys, {name: shapes[key] for name, key in keys.items()})


def _flax_modules(model: Any) -> Iterator[tuple[Any, dict[str, Key]]]:
    """Each NNX Module, and the paths of its Variables and Modules by attribute.

    A tied weight has the one path under which the State holds it.
    """
    nodes = _graphs.nodes(model)
    keys = {id(node): tuple(map(str, path)) for path, node in nodes}
    for _, node in nodes:
        if _graphs.is_module(node):
            by_attribute = {
                name: keys[id(child)]
                for name, child in vars(node).items()
                if id(child) in keys
            }
            yield node, by_attribute


def _equinox_modules(tree: Tree, prefix: Key) -> Iterator[tuple[Any, dict[str, Key]]]:
    """Each Equinox Module in `tree`, and the paths of its arrays by attribute."""
    module_type = getattr(sys.modules.get("equinox"), "Module", None)
    if module_type is None:
        return
    children = jax.tree_util.tree_leaves_with_path(
        tree, lambda x: x is not tree and isinstance(x, module_type)
    )
    keys = {}
    for path, child in children:
        names = tuple(str(_paths.plain(entry)) for entry in path)
        if isinstance(child, module_type):
            yield from _equinox_modules(child, prefix + names)
        elif len(names) == 1 and _arrays.is_array(child):
            keys[names[0]] = prefix + names
    if isinstance(tree, module_type):
        yield tree, keys


def _readings(layer: _Layer) -> dict[str, list[Matrix]]:
    """By attribute, each way in which all the layer's matrices fit it together."""
    readings = collections.defaultdict(list)
    for layout in _layouts.layouts(layer.module, layer.shapes):
        for stack in _possible_stacks(layout, layer.shapes):
            placed = {
                name: _placed(axes, layer.shapes[name], stack)
                for name, axes in layout.items()
            }
            if all(placed.values()):
                for name, matrix in placed.items():
                    readings[name].append(matrix)
    return readings


def _possible_stacks(layout: Layout, shapes: Shapes) -> Iterable[Axes]:
    """Each choice of positions for the extra axes of the layout's first matrix."""
    name = next(iter(layout))
    rank = len(shapes[name])
    extra_axes = max(rank - len(layout[name]), 0)
    return itertools.combinations(range(rank), extra_axes)


def _placed(axes: Sequence[Axis], shape: tuple[int, ...], stack: Axes) -> Matrix | None:
    """The positions of `axes` in `shape` around `stack`, or None if they do not fit."""
    positions = [n for n in range(len(shape)) if n not in stack]
    if len(positions) != len(axes):
        return None
    by_position = dict(zip(positions, axes, strict=True))
    if any(axis.size not in (None, shape[n]) for n, axis in by_position.items()):
        return None
    inputs = tuple(n for n, axis in by_position.items() if axis.role == "input")
    outputs = tuple(n for n, axis in by_position.items() if axis.role == "output")
    return Matrix(inputs, outputs, stack)

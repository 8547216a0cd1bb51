"""Which weights Muon trains, and along which axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optax

from optax_ema_ext._labels import _labels
from optax_ema_ext._labels._labels import Params, Rules
from optax_ema_ext._labels._layers import Layers, Matrix
from optax_ema_ext._tree import _graphs, _releases
from optax_ema_ext._tree._graphs import PARAM, Filter
from optax_ema_ext._tree._selectors import Selector
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Tree


def muon_dimensions(
    model: Tree,
    *,
    exclude: Selector = None,
    rules: Rules | None = None,
    axis: int | None = None,
    wrt: Filter = PARAM,
) -> Any:
    """Builds the `muon_weight_dimension_numbers` of `optax.contrib.muon`.

    The matrices of linear layers, convolutions, attention, LoRA and einsums get their
    input and output axes, also when they are stacked. Embeddings, norms and biases get
    None, and so Adam. So does a matrix in any other layer, and a warning names it.

    Args:
      model: An NNX or an Equinox Module, which may be abstract.
      exclude: More leaves for Adam, such as the output layer; see `label_tree`.
      rules: Maps a selector to `MuonDimensionNumbers`, or to None for Adam. The first
        match wins, over `exclude` and the layer's type too. Its axes are those of the
        stored array, so a stack's axis counts.
      axis: The axis along which layers are stacked, if their shapes fit several.
      wrt: The Variables to cover, as given to `nnx.Optimizer`.

    Returns:
      A tree like the model's State that holds `MuonDimensionNumbers` and None. For
      Equinox it is a function that gives such a tree, which optax takes too.

    Raises:
      ValueError: If a selector matches no leaf, if a rule does not fit its weight, if
        no matrix is left, or if over half of the hidden weights are in unknown layers.

    Examples:
      >>> model = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
      >>> oe.muon_dimensions(model)["out"]["kernel"]
      MuonDimensionNumbers(reduction_axis=(0, 1), output_axis=(2,))
    """
    _releases.require_muon_axes()
    whole = Params(model, (PARAM, wrt))  # A selector may name a weight that is frozen.
    layers = Layers(model, whole.shapes)
    if not layers.has_types:
        raise TypeError(
            f"muon_dimensions needs an NNX or an Equinox Module, since a "
            f"{type(model).__name__} has no layer types. For other trees, use "
            "label_tree with rules."
        )
    trained = Params(model, wrt)
    excluded = [] if exclude is None else whole.select_each(exclude)
    numbers: dict[Key, Any] = dict.fromkeys([*layers.for_adam, *excluded])
    ruled = _by_rules(whole, rules or {})
    for key, given in ruled.items():
        if given is not None:
            readings = layers.readings_along(key, axis)
            _require_stack_counted(key, whole.shapes[key], given, readings)
    numbers |= ruled
    unknown = []
    for key, shape in trained.shapes.items():
        if key in numbers:
            continue
        if key in layers.readings:
            inputs, outputs, _ = layers.matrix(key, axis)
            numbers[key] = optax.contrib.MuonDimensionNumbers(inputs, outputs)
        elif _is_matrix(shape):
            unknown.append(key)
    numbers = {leaf.key: numbers.get(leaf.key) for leaf in trained.leaves}
    for_muon = [key for key, axes in numbers.items() if axes is not None]
    _check_coverage(trained.shapes, for_muon, unknown)
    if _graphs.is_module(model):
        return _labels.fill(numbers, trained.tree)
    return lambda params: _labels.fill(numbers, params)


def _is_matrix(shape: tuple[int, ...]) -> bool:
    """Whether at least two axes are longer than 1."""
    long_axes = [size for size in shape if size > 1]
    return len(long_axes) >= 2


def _by_rules(params: Params, rules: Rules) -> dict[Key, Any]:
    """The checked dimension numbers, or None, of each weight that a rule matches."""
    numbers = _labels.matched(params, rules)
    for key, given in numbers.items():
        if given is None:
            continue
        if not isinstance(given, optax.contrib.MuonDimensionNumbers):
            raise TypeError(
                "A rule gives optax.contrib.MuonDimensionNumbers, or None for Adam; "
                f"got {given!r} for {_keys.spell(key)!r}."
            )
        if key in params.shapes and not _fits(given, len(params.shapes[key])):
            raise ValueError(
                f"{given} does not fit {_keys.spell(key)!r}, which has the shape "
                f"{params.shapes[key]}. Narrow the rule, or name other axes."
            )
    return {key: given for key, given in numbers.items() if key in params.shapes}


def _fits(numbers: "optax.contrib.MuonDimensionNumbers", rank: int) -> bool:
    """Whether `numbers` names different axes that all exist in an array of this rank.

    optax would wrap an axis that does not exist around.
    """
    axes = np.append(numbers.reduction_axis, numbers.output_axis).tolist()
    if not all(-rank <= axis < rank for axis in axes):
        return False
    return len({axis % rank for axis in axes}) == len(axes)


def _require_stack_counted(
    key: Key,
    shape: tuple[int, ...],
    numbers: "optax.contrib.MuonDimensionNumbers",
    readings: Sequence[Matrix],
) -> None:
    """Raises if a rule overlooks a stack, however the known matrix is stacked."""
    inputs = set(np.atleast_1d(numbers.reduction_axis).tolist())
    outputs = set(np.atleast_1d(numbers.output_axis).tolist())
    stored_inputs = {axis % len(shape) for axis in inputs}
    stored_outputs = {axis % len(shape) for axis in outputs}

    def overlooks_the_stack(matrix: Matrix) -> bool:
        stack = set(matrix.stack)
        if not stack:
            return False
        if stored_inputs <= stack or stored_outputs <= stack:
            return True  # One side of Muon's matrix would be the layers themselves.
        suits_one_layer = matrix.unstacked().has_axes(inputs, outputs)
        return suits_one_layer and not matrix.has_axes(stored_inputs, stored_outputs)

    if readings and all(map(overlooks_the_stack, readings)):
        raise ValueError(
            f"{_keys.spell(key)!r} has the shape {shape}, with layers stacked along "
            f"axis {readings[0].stack[0]}, and {numbers} overlooks that. Count that "
            "axis too, and name only the axes of each layer's matrix."
        )


def _check_coverage(
    shapes: Mapping[Key, tuple[int, ...]], for_muon: list[Key], unknown: list[Key]
) -> None:
    """Warns of `unknown` matrices. Raises if they outweigh Muon's, or it has none."""
    known_count = sum(math.prod(shapes[key]) for key in for_muon)
    unknown_count = sum(math.prod(shapes[key]) for key in unknown)
    advice = "Give them their axes in `rules`, or list them in `exclude`."
    if unknown_count > known_count:
        share = unknown_count / (unknown_count + known_count)
        largest = sorted(unknown, key=lambda key: -math.prod(shapes[key]))
        raise ValueError(
            f"Adam would train {share:.1%} of the hidden weights, since their layers "
            f"do not show which axes are inputs: {_messages.listing(largest)}. {advice}"
        )
    if not for_muon:
        raise ValueError(
            "No matrix is left for Muon. It needs a linear layer, a convolution or an "
            "einsum that is not excluded, or else `rules`."
        )
    if unknown:
        _messages.warn(
            f"Adam will train {_messages.listing(unknown)}, whose input axes no layer "
            f"shows. {advice}"
        )

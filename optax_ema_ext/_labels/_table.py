"""Shows labels, masks, Muon's axes and layer-wise factors as a table."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from optax_ema_ext._labels import _labels
from optax_ema_ext._labels._depths import ByDepth
from optax_ema_ext._tree import _arrays, _paths
from optax_ema_ext._tree._graphs import PARAM, Filter
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Tree


def label_table(params: Tree, labels: Tree, *, wrt: Filter = PARAM) -> str:
    """Lists each array's path, shape and label, then the totals for each label.

    Args:
      params: An NNX Module, an `nnx.State`, or any pytree. It may be abstract.
      labels: The result of `label_tree`, `label_fn`, `mask_tree`, `muon_dimensions` or
        `layerwise_decay`.
      wrt: The Variables of a Module to list.

    Returns:
      The table, as text.

    Examples:
      >>> params = {"bias": jnp.zeros(3), "kernel": jnp.ones((2, 3))}
      >>> print(oe.label_table(params, oe.mask_tree(params, "kernel")))
      path    shape   label
      bias    (3,)    False
      kernel  (2, 3)  True
      <BLANKLINE>
      label  arrays  weights
      False  1       3
      True   1       6
    """
    tree = _labels.Params(params, wrt).tree
    table, spell = _by_key(labels, tree)
    rows = [("path", "shape", "label")]
    sizes = collections.defaultdict(list)
    for leaf in _paths.leaves(tree):
        if _arrays.has_shape(leaf.value):
            label = spell(_labels.look_up(table, leaf))
            rows.append((_keys.spell(leaf.path), str(leaf.value.shape), label))
            sizes[label].append(math.prod(leaf.value.shape))
    totals = [("label", "arrays", "weights")]
    for label, array_sizes in sizes.items():
        totals.append((label, str(len(array_sizes)), f"{sum(array_sizes):,}"))
    lines = [*_messages.table(rows, "<<<"), "", *_messages.table(totals, "<<<")]
    return "\n".join(lines)


def _by_key(labels: Any, tree: Tree) -> tuple[Mapping[Key, Any], Callable[[Any], str]]:
    """The labels by path, and the function that writes a label as text."""
    if isinstance(labels, ByDepth):
        return labels.factors, _spell_factors
    if isinstance(labels, optax.GradientTransformation):
        raise TypeError(
            "label_table cannot see inside this transformation. Pass the result of "
            "layerwise_decay itself, and not a chain."
        )
    if callable(labels) and jax.tree_util.all_leaves([labels]):
        labels = labels(tree)
    table = _paths.down_to(labels, _paths.by_key(tree))
    if any(map(_is_for_muon, table.values())):
        return table, _spell_axes
    return table, str


def _spell_factors(factors: np.ndarray) -> str:
    """A weight's one factor as text, or the range of a stack's factors."""
    if factors.size == 1:
        return f"{factors.item():.4g}"
    axis = factors.shape.index(factors.size)
    return f"{factors.min():.4g} to {factors.max():.4g} along axis {axis}"


def _is_for_muon(label: Any) -> bool:
    return isinstance(label, getattr(optax.contrib, "MuonDimensionNumbers", ()))


def _spell_axes(label: Any) -> str:
    """Muon's axes as text. None stands for Adam."""
    if not _is_for_muon(label):
        return "Adam" if label is None else str(label)
    inputs = ", ".join(map(str, np.atleast_1d(label.reduction_axis)))
    outputs = ", ".join(map(str, np.atleast_1d(label.output_axis)))
    return f"Muon (in {inputs}; out {outputs})"

"""What the types and attributes of Flax's layers say about their weights."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import optax

from optax_ema_ext._tree import _graphs, _labels, _messages, _releases
from optax_ema_ext._tree._graphs import PARAM, Filter
from optax_ema_ext._tree._keys import Key, Tree
from optax_ema_ext._tree._selectors import Selector

if TYPE_CHECKING:
    from flax import nnx

Shape = tuple[int, ...]


class _Layout(NamedTuple):
    """The sizes of a weight's axes before any stacking, in their stored order."""

    batch: Shape
    inputs: Shape
    outputs: Shape


class Matrix(NamedTuple):
    """The axes of a weight. Those of `stack` come from `nnx.scan` or `nnx.vmap`."""

    inputs: Shape
    outputs: Shape
    stack: Shape


def _layouts(layer: Any) -> Iterator[dict[str, _Layout]]:
    """Each layout that a layer's matrices may have, by their attributes."""
    from flax import nnx

    if isinstance(layer, nnx.Linear):
        yield {"kernel": _Layout((), (layer.in_features,), (layer.out_features,))}
    elif isinstance(layer, nnx.LinearGeneral):
        sizes = layer.batch_axis.values(), layer.in_features, layer.out_features
        yield {"kernel": _Layout(*map(tuple, sizes))}
    elif isinstance(layer, nnx.Conv):
        yield {"kernel": _Layout((), layer.kernel_shape[:-1], layer.kernel_shape[-1:])}
    elif isinstance(layer, nnx.LoRA):
        for rank in reversed(layer.lora_a.shape):  # The layer does not store its rank.
            yield {
                "lora_a": _Layout((), (layer.in_features,), (rank,)),
                "lora_b": _Layout((), (rank,), (layer.out_features,)),
            }


def _placed(layout: _Layout, shape: Shape, stack: Shape) -> Matrix | None:
    """A weight's axes, if it has this layout apart from the axes of `stack`."""
    axes = tuple(n for n in range(len(shape)) if n not in stack)
    if [shape[n] for n in axes] != list(itertools.chain(*layout)):
        return None
    split = len(axes) - len(layout.outputs)
    return Matrix(axes[len(layout.batch) : split], axes[split:], stack)


def _matrices_of(layer: Any) -> dict[str, Matrix]:
    """If the shapes fit more than one way, the stack is along the earliest axes."""
    fits = []
    for layouts in _layouts(layer):
        shapes = {name: np.shape(getattr(layer, name)) for name in layouts}
        first = next(iter(layouts))
        extra = len(shapes[first]) - sum(map(len, layouts[first]))
        for stack in itertools.combinations(range(len(shapes[first])), max(extra, 0)):
            found = {k: _placed(x, shapes[k], stack) for k, x in layouts.items()}
            if all(found.values()):
                fits.append((stack, found))
    return min(fits, key=lambda fit: fit[0])[1] if fits else {}


def matrices(model: "nnx.Module") -> dict[Key, Matrix | None]:
    """The weights of the layers that are known. Those that are no matrix have None."""
    from flax import nnx

    nodes = _graphs.nodes(model)
    found: dict[int, Matrix | None] = {}
    for _, layer in nodes:
        # Many models define their own norms, so those are known by name.
        if isinstance(layer, nnx.Embed) or type(layer).__name__.endswith("Norm"):
            found |= dict.fromkeys(map(id, vars(layer).values()))
        elif isinstance(layer, nnx.Module):
            found[id(getattr(layer, "bias", None))] = None
            for name, matrix in _matrices_of(layer).items():
                # A head's kernel that is tied to an embedding stays an embedding.
                found.setdefault(id(getattr(layer, name)), matrix)
    return {
        tuple(map(str, path)): found[id(x)]
        for path, x in nodes
        if isinstance(x, nnx.Variable) and id(x) in found
    }


def muon_dimensions(
    model: "nnx.Module",
    *,
    exclude: Selector = None,
    wrt: Filter = PARAM,
) -> Tree:
    """Builds the `muon_weight_dimension_numbers` of `optax.contrib.muon`.

    The matrices of `Linear`, `LinearGeneral` (and so attention), `Conv` and `LoRA` get
    their input and output axes, also when they are stacked. Embeddings, norms and
    biases get None, and so Adam. So does a matrix in any other layer, and a warning
    names it.

    Args:
      model: An NNX Module, which may be abstract.
      exclude: More leaves for Adam, such as the output layer; see `label_tree`.
      wrt: The Variables to cover, as given to `nnx.Optimizer`.

    Returns:
      A tree like the model's State that holds `MuonDimensionNumbers` and None.

    Raises:
      ValueError: If `exclude` matches no leaf, or if no matrix is left.

    Examples:
      >>> model = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
      >>> oe.muon_dimensions(model)["out"]["kernel"]
      MuonDimensionNumbers(reduction_axis=(0, 1), output_axis=(2,))
    """
    _releases.require_muon_axes()
    if not _graphs.is_module(model):
        raise TypeError(
            f"muon_dimensions needs an NNX Module, since a {type(model).__name__} does "
            "not have NNX's layer types. For other trees, use label_tree with rules."
        )
    found, known = _labels.Params(model, wrt), matrices(model)
    if exclude is not None:  # It may name a weight that `wrt` has frozen.
        whole = _labels.Params(model, (PARAM, wrt))
        known |= dict.fromkeys(whole.select_each(exclude))
    numbers = {
        leaf.key: (x := known.get(leaf.key))
        and optax.contrib.MuonDimensionNumbers(x.inputs, x.outputs)
        for leaf in found.leaves
    }
    unknown = [
        leaf.key
        for leaf in found.leaves
        if leaf.key not in known and sum(n > 1 for n in np.shape(leaf.value)) > 1
    ]
    if not any(numbers.values()):
        raise ValueError(
            "No matrix is left for Muon. It needs a Linear, LinearGeneral, Conv or "
            "LoRA that is not excluded. For other layers, use label_tree with rules."
        )
    if unknown:
        _messages.warn(
            f"Adam will train {_messages.listing(unknown)}, since the layer does not "
            "show which axes are inputs. Put a MuonDimensionNumbers at each path of "
            "the result, or list them in `exclude`."
        )
    return _labels.fill(numbers, found.tree)

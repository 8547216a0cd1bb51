"""Averaged weights in a Flax NNX model, in place."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from optax_ema_ext._opt_state import _placement, _view
from optax_ema_ext._tree import _arrays, _graphs, _matching, _memory, _overlay, _paths
from optax_ema_ext._tree._paths import Leaf
from optax_ema_ext._util._keys import Key, Tree


def _find(optimizer: Any, model: nnx.Module, name: str | None) -> _view.Average:
    """The average called `name`, after a check that `model` is a Module."""
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be an NNX Module; got a {type(model).__name__}. "
            "For a plain pytree, use get_ema or swap_ema."
        )
    return _view.Average(optimizer, name)


def _assign(table: Mapping[Key, Any], model: nnx.Module) -> None:
    """Writes a copy of each array of `table` into the model's Variable at its path."""

    def choose(leaf: Leaf) -> Any:
        if leaf.key in table:
            return _memory.copy_like(table[leaf.key], leaf.value)
        return leaf.value

    nnx.update(model, _paths.map_leaves(choose, _graphs.state(model)))


def assign_ema(
    optimizer: Any,
    model: nnx.Module,
    *,
    name: str | None = None,
    rename: _matching.Rename = None,
    strict: bool = True,
) -> None:
    """Overwrites the model's weights with their average, permanently.

    Args:
      optimizer: An `nnx.Optimizer`, a `ModelEMA`, or any state `get_ema` reads.
      model: The model to change. Leaves with no average keep their values.
      name: The average to use; see `get_ema`.
      rename: Maps the average's paths to the model's; see `set_ema`.
      strict: Whether to raise an error if an averaged leaf has no leaf of the same
        path and shape in `model`. If False, that average is skipped.

    Examples:
      >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
      >>> ema = oe.ModelEMA(model)
      >>> model.bias[...] += 1
      >>> oe.assign_ema(ema, model)
      >>> float(model.bias[0])
      0.0
    """
    average = _find(optimizer, model, name)
    _placement.warn_if_misplaced(average)
    stored = average.stored()
    live = {k: v for k, v in _overlay.values(model).items() if _arrays.is_weight(v)}
    places = _matching.match(stored, live, rename=rename, strict=strict)
    _assign({new: stored[old] for new, old in places.items()}, model)


@contextlib.contextmanager
def use_ema(
    optimizer: nnx.Optimizer, model: nnx.Module, *, name: str | None = None
) -> Iterator[None]:
    """Gives the model its averaged weights for the length of a `with` block.

    Only the averaged leaves are copied. On exit, or on an error, every Variable
    except RNG state gets its earlier value back. Use it outside `jit`, and do not
    update the optimizer inside the block.

    Args:
      optimizer: An `nnx.Optimizer` or a `ModelEMA`.
      model: The model to change.
      name: The average to use; see `get_ema`.

    Examples:
      >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
      >>> ema = oe.ModelEMA(model)
      >>> model.bias[...] += 1
      >>> with oe.use_ema(ema, model):
      ...     float(model.bias[0])
      0.0
      >>> float(model.bias[0])
      1.0
    """
    average = _find(optimizer, model, name)
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"use_ema takes an nnx.Optimizer or a ModelEMA; got a "
            f"{type(optimizer).__name__}. For other states, use get_ema or assign_ema."
        )
    # The identity map makes new Variables, which keep the current arrays.
    saved = jax.tree.map(lambda x: x, _graphs.state(model, nnx.Not(nnx.RngState)))
    if _holds_a_tracer((saved, optimizer.step[...])):
        raise ValueError("use_ema works only outside jit. Under jit, call get_ema.")
    _placement.warn_if_misplaced(average)
    opt_state = optimizer.opt_state
    step = np.array(optimizer.step[...])
    live = _paths.by_key(saved)
    _assign(average.arrays(live), model)
    try:
        optimizer.opt_state = average.replace(lambda part: part.holding(live))
        yield
    finally:
        optimizer.opt_state = opt_state
        nnx.update(model, _surviving(saved, model))
    # A step that cached the optimizer (nnx.cached_partial) never sees the swap.
    if not np.array_equal(step, optimizer.step[...]):
        raise ValueError(
            "The optimizer was updated inside use_ema, from the averaged weights. "
            "Move the training step out of the block."
        )


def _holds_a_tracer(tree: Tree) -> bool:
    return any(map(_arrays.is_traced, jax.tree.leaves(tree)))


def _surviving(saved: nnx.State, model: nnx.Module) -> nnx.State:
    """`saved`, with the model's current value for any array since donated."""
    live = _overlay.values(model)

    def choose(leaf: Leaf) -> Any:
        donated = isinstance(leaf.value, jax.Array) and leaf.value.is_deleted()
        return live[leaf.key] if donated else leaf.value

    return _paths.map_leaves(choose, saved)

"""Averaged weights in a Flax NNX model, in place."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from optax_ema_ext import _memory, _overlay, _paths, _placement, _state, _transforms
from optax_ema_ext._paths import Leaf, Tree


class ModelEMA(nnx.Optimizer):
    """Averages a model beside its optimizer, BatchNorm statistics included.

    Pass it wherever this library takes an `nnx.Optimizer`. It goes through
    `nnx.jit`, `nnx.split` and Orbax as an optimizer does.

    Args:
      model: The model to follow.
      tx: An averager, or any composition of them. By default `ema_params()`.
      wrt: The Variables to average.

    Examples:
      >>> model = nnx.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))
      >>> ema = oe.ModelEMA(model, oe.swa())
      >>> for x in (1.0, 3.0):
      ...     _ = model(jnp.full((4, 1), x))
      ...     ema.update(model)
      >>> float(oe.get_ema(ema, model).mean[0])
      2.0
    """

    def __init__(
        self,
        model: nnx.Module,
        tx: optax.GradientTransformation | None = None,
        *,
        wrt: nnx.filterlib.Filter = (nnx.Param, nnx.BatchStat),
    ) -> None:
        tx = _transforms.ema_params() if tx is None else tx
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise TypeError(f"`tx` must be like oe.ema_params(0.999); got {tx!r}.")
        super().__init__(model, tx, wrt=wrt)
        if not _placement.only_averages(self.opt_state):
            raise ValueError(
                "A ModelEMA's `tx` must hold averagers, such as oe.ema_params(0.999), "
                "and no optimizer. (optax.ema smooths updates, not weights.)"
            )

    def update(self, model: nnx.Module) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Takes the model's current values into the average."""
        state, values = _unbox((self.opt_state, nnx.state(model, self.wrt)))
        nnx.update(self.opt_state, nnx.state(_observe(self.tx, state, values)))
        self.step[...] += 1


def _unbox(tree: Tree) -> Tree:
    return _paths.map_leaves(lambda leaf: leaf.value, tree, keep_boxes=False)


@functools.partial(jax.jit, static_argnums=0)
def _observe(tx: optax.GradientTransformation, state: Tree, values: Tree) -> Tree:
    # multi_transform needs updates with the structure of the values, so not None.
    return tx.update(jax.tree.map(jnp.zeros_like, values), state, values)[1]


def _find(optimizer: Any, model: nnx.Module, name: str | None) -> list[_state.Averager]:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"Only an NNX Module can change in place; got a {type(model).__name__}. "
            "For a plain pytree, use get_ema or swap_ema."
        )
    return _state.find(optimizer, name)


def _assign(group: Sequence[_state.Averager], model: nnx.Module) -> None:
    averages, state = _state.stored(group), nnx.state(model)
    keys = _overlay.align(averages, _paths.by_key(state), typed=group[0].typed)
    table = {keys[key]: average for key, average in averages.items()}

    def choose(leaf: Leaf) -> Any:
        if leaf.key in table:
            return _memory.copy_like(table[leaf.key], leaf.value)
        return leaf.value

    nnx.update(model, _paths.map_leaves(choose, state))


def assign_ema(optimizer: Any, model: nnx.Module, *, name: str | None = None) -> None:
    """Overwrites the model's weights with their average, for good.

    Args:
      optimizer: An `nnx.Optimizer`, a `ModelEMA`, or any state `get_ema` reads.
      model: The model to change. Leaves with no average keep their values.
      name: The average to use; see `get_ema`.

    Examples:
      >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
      >>> ema = oe.ModelEMA(model)
      >>> model.bias[...] += 1
      >>> oe.assign_ema(ema, model)
      >>> float(model.bias[0])
      0.0
    """
    group = _find(optimizer, model, name)
    _placement.warn(optimizer, group, stacklevel=2)
    _assign(group, model)


@contextlib.contextmanager
def use_ema(
    optimizer: nnx.Optimizer, model: nnx.Module, *, name: str | None = None
) -> Iterator[None]:
    """Gives the model its averaged weights for the length of a `with` block.

    Only the averaged leaves are copied. On exit, or on an error, every Variable
    but RNG state gets its earlier value back. Use it outside `jit`, and do not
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
    group = _find(optimizer, model, name)
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"use_ema takes an nnx.Optimizer or a ModelEMA; got a "
            f"{type(optimizer).__name__}. For other states, use get_ema or assign_ema."
        )
    saved = jax.tree.map(lambda x: x, nnx.state(model, nnx.Not(nnx.RngState)))
    if any(map(_paths.is_traced, jax.tree.leaves((saved, optimizer.step)))):
        raise ValueError("use_ema works outside jit. Inside, call get_ema.")
    _placement.warn(optimizer, group, stacklevel=3)
    opt_state, step = optimizer.opt_state, np.array(optimizer.step[...])
    _assign(group, model)
    try:
        optimizer.opt_state = _state.replace(
            opt_state, group, lambda averager: _state.SwappedState(averager.state, ())
        )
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


def _surviving(saved: nnx.State, model: nnx.Module) -> nnx.State:
    """`saved`, with the model's current value for any array since donated."""
    live = _overlay.values(model)

    def choose(leaf: Leaf) -> Any:
        donated = isinstance(leaf.value, jax.Array) and leaf.value.is_deleted()
        return live[leaf.key] if donated else leaf.value

    return _paths.map_leaves(choose, saved)

"""An average that sits beside the optimizer."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from optax_ema_ext._averaging import _transforms
from optax_ema_ext._opt_state import _placement, _view
from optax_ema_ext._tree import _graphs, _paths, _releases
from optax_ema_ext._util._keys import Tree


class ModelEMA(nnx.Optimizer):
    """Averages a model beside its optimizer, BatchNorm statistics included.

    Pass it wherever this library takes an `nnx.Optimizer`. It goes through
    `nnx.jit`, `nnx.split` and Orbax as an optimizer does.

    Args:
      model: The model to average.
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
        if tx is None:
            tx = _transforms.ema_params()
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise TypeError(f"`tx` must be like oe.ema_params(0.999); got {tx!r}.")
        with _releases.graph_mode():
            super().__init__(model, tx, wrt=wrt)
        # Before Flax 0.11 an optimizer holds its model, and a checkpoint would too.
        vars(self).pop("model", None)
        state = _view.unwrap(self)
        if not _placement.only_averages(state, stateless_groups=True):
            raise ValueError(
                "A ModelEMA's `tx` must hold averagers, such as oe.ema_params(0.999), "
                "and no optimizer. (optax.ema smooths updates, not weights.)"
            )

    def update(self, model: nnx.Module) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Adds the model's current values to the average. Call it once per step."""
        state = _unbox(_view.unwrap(self))
        values = _unbox(_graphs.state(model, self.wrt))
        new_values = jax.tree.leaves(_observe(self.tx, state, values))
        variables = jax.tree.leaves(self.opt_state, is_leaf=_graphs.is_variable)
        for variable, value in zip(variables, new_values, strict=True):
            _releases.assign(variable, value)
        _releases.assign(self.step, self.step[...] + 1)


def _unbox(tree: Tree) -> Tree:
    """`tree`, with each Variable's array in place of the Variable."""
    return _paths.map_leaves(lambda leaf: leaf.value, tree, keep_boxes=False)


@functools.partial(jax.jit, static_argnums=0)
def _observe(tx: optax.GradientTransformation, state: Tree, values: Tree) -> Tree:
    """The state of `tx` after it has averaged `values` as they are."""
    # multi_transform needs updates with the structure of the values, so not None.
    no_updates = jax.tree.map(jnp.zeros_like, values)
    _, new_state = tx.update(no_updates, state, values)
    return new_state

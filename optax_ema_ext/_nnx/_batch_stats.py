"""Recomputes BatchNorm statistics for averaged weights."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from optax_ema_ext._tree import _graphs, _releases
from optax_ema_ext._util import _messages


class _Pooling(nnx.BatchNorm):
    """Normalises by each batch, and pools the statistics of all it has seen."""

    seen: nnx.BatchStat  # A Variable, so that it follows scanned and vmapped layers.

    def __call__(
        self, x: Any, use_running_average: Any = None, *, mask: Any = None
    ) -> jax.Array:
        del use_running_average
        mean = self.mean[...]
        var = self.var[...]
        seen = self.seen[...]
        y = super().__call__(x, use_running_average=False, mask=mask)
        count, batch_mean, batch_var = self._moments(x, mask)
        share = count / (seen + count)
        shift = batch_mean - mean
        pooled_var = var + share * (batch_var - var + (1 - share) * shift**2)
        _releases.assign(self.mean, jnp.where(count > 0, mean + share * shift, mean))
        _releases.assign(self.var, jnp.where(count > 0, pooled_var, var))
        _releases.assign(self.seen, seen + count)
        return y

    def _moments(self, x: Any, mask: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The batch's count, mean and variance, weighting each device by its count."""
        axes = tuple(n for n in range(x.ndim) if n != self.axis % x.ndim)
        x = jnp.asarray(x, self.seen.dtype)

        def total(values: jax.Array) -> jax.Array:
            local = values.sum(axes, keepdims=True, where=mask)
            if self.axis_name is None:
                return local
            groups = self.axis_index_groups
            return jax.lax.psum(local, self.axis_name, axis_index_groups=groups)

        count = total(jnp.ones_like(x))
        mean = total(x) / count
        return count.ravel(), mean.ravel(), (total((x - mean) ** 2) / count).ravel()


@functools.cache
def _pooling_class(cls: type) -> type:
    """A subclass of `cls` whose calls to BatchNorm's `__call__` go to `_Pooling`."""
    if cls is nnx.BatchNorm:
        return _Pooling
    return type(cls.__name__, (cls, _Pooling), {})


def _batch_norms(model: nnx.Module) -> list[Any]:
    return [node for _, node in _graphs.nodes(model) if isinstance(node, nnx.BatchNorm)]


def recompute_batch_stats(
    model: nnx.Module,
    batches: Iterable[Any],
    forward: Callable[[Any, Any], Any] | None = None,
) -> None:
    """Sets each BatchNorm's statistics to the mean and variance over `batches`.

    Every example has the same weight, whatever the size of its batch. During the
    pass, BatchNorm layers normalise with each batch's own statistics. Other layers
    run in their current mode, so call `model.eval()` first to turn dropout off.
    Only the statistics change, and only in the layers that are called.

    Args:
      model: The model to change, usually the result of `get_ema`.
      batches: Any iterable. It is read once, a batch at a time.
      forward: Runs the model, as `forward(model, batch)`; by default
        `model(batch)`. Wrap it in `nnx.jit` for speed.

    Examples:
      >>> model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
      >>> oe.recompute_batch_stats(model, [jnp.zeros((3, 1)), jnp.full((1, 1), 4.0)])
      >>> float(model.mean[0]), float(model.var[0])
      (1.0, 3.0)
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"`model` must be an NNX Module; got a {type(model).__name__}.")
    with _releases.graph_mode():
        twin = nnx.clone(model)
    layers = list(zip(_batch_norms(model), _batch_norms(twin), strict=True))
    if not layers:
        if jax.tree.leaves(_graphs.state(model, nnx.BatchStat)):
            message = "The model has no nnx.BatchNorm, so its BatchStats are unchanged."
            _messages.warn(message)
        return
    for _, pooled in layers:
        _start_pooling(pooled)
    _run_on_batches(twin, batches, forward)
    if not any(pooled.seen[...].any() for _, pooled in layers):
        raise ValueError(
            "No BatchNorm saw any data. `forward` must run the model that it is given "
            "as its first argument, not one from an outer scope."
        )
    for layer, pooled in layers:
        _copy_statistics(pooled, layer)


def _start_pooling(layer: Any) -> None:
    """Turns a BatchNorm, in place, into a `_Pooling` layer that has seen no data."""
    # Changing the class in place reaches a layer wherever the model holds it, tied
    # or stacked, and keeps a subclass's own code. It would raise TypeError if Flax
    # gave its Modules __slots__.
    object.__setattr__(layer, "__class__", _pooling_class(type(layer)))
    layer.use_fast_variance = False
    zeros = jnp.zeros_like(layer.mean[...], float)
    for name in ("mean", "var", "seen"):
        setattr(layer, name, layer.mean.replace(zeros.copy()))


def _run_on_batches(
    model: Any, batches: Iterable[Any], forward: Callable[[Any, Any], Any] | None
) -> None:
    """Runs the model on each batch, and raises if there is no batch."""
    is_empty = True
    for batch in batches:
        is_empty = False
        if forward:
            forward(model, batch)
        else:
            model(batch)
    if is_empty:
        raise ValueError(
            "`batches` is empty. If it is an iterator, it may already be used up."
        )


def _copy_statistics(pooled: Any, layer: Any) -> None:
    """Gives `layer` the mean and variance of `pooled`, wherever `pooled` saw data."""
    for old, new in ((layer.mean, pooled.mean), (layer.var, pooled.var)):
        value = new[...].astype(old.dtype)
        _releases.assign(old, jnp.where(pooled.seen[...] > 0, value, old[...]))

"""The tracker: the power averages that are kept in training and saved as snapshots."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema_ext._averaging import _transforms
from optax_ema_ext._opt_state import _tracking
from optax_ema_ext._tree import _memory
from optax_ema_ext._tree._selectors import Mask


class TrackerState(NamedTuple):
    """State of `track`. The field names are the stored format.

    Attributes:
      posthoc_step: The number of updates. If an average's own count differs, that
        average was reset.
      posthoc_every: The sampling interval, or 0 if that changed during the run.
      posthoc_origin: A checksum of the starting weights, to tell runs apart.
      inner_averagers: One `EmaState` for each `sigma_rel`, named like "power_0.05".
    """

    posthoc_step: jax.Array
    posthoc_every: jax.Array
    posthoc_origin: jax.Array
    inner_averagers: optax.OptState


def track(
    sigma_rels: Sequence[float] = (0.05, 0.10),
    *,
    every: int = 1,
    mask: Mask = None,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Keeps the averages that let you choose the averaging window after training.

    Put it last in the chain, like `ema_params`. It keeps one `power_ema` for each
    width, which `get_ema` reads under the name `f"power_{float(sigma_rel)!r}"`, such
    as "power_0.05".

    Args:
      sigma_rels: The widths to keep; see `power_ema`. Each costs one float32
        copy of the weights.
      every: As in `ema_params`.
      mask: As in `ema_params`.
      offload: As in `ema_params`.

    Returns:
      An `optax.GradientTransformationExtraArgs`.

    Examples:
      >>> tx = optax.chain(optax.adam(1e-3), oe.posthoc.track())
      >>> oe.get_ema(tx.init(jnp.ones(2)), name="power_0.05")
      Array([1., 1.], dtype=float32)
    """
    widths = sorted(map(float, sigma_rels)) if np.ndim(sigma_rels) == 1 else []
    if not widths or len(set(widths)) < len(widths):
        raise ValueError(
            "`sigma_rels` must be a sequence of different widths, such as "
            f"(0.05, 0.10); got {sigma_rels!r}."
        )
    options = {"every": every, "mask": mask, "offload": offload}
    power_emas = [
        _transforms.power_ema(width, name=_tracking.name_of(width), **options)
        for width in widths
    ]
    inner = optax.chain(*power_emas)

    def init(params: optax.Params) -> TrackerState:
        state: Any = inner.init(params)
        starting_weights = jax.tree.leaves(state[0].ema_average)
        checksums = _memory.one_by_one(_tracking.checksum, starting_weights)
        origin = sum(checksums, jnp.zeros([], jnp.uint32))
        return TrackerState(
            posthoc_step=jnp.zeros([], jnp.uint32),
            posthoc_every=jnp.array(every, jnp.int32),
            posthoc_origin=origin,
            inner_averagers=state,
        )

    def update(
        updates: Any, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, TrackerState]:
        del extra_args
        updates, averagers = inner.update(updates, state.inner_averagers, params)
        return updates, state._replace(
            posthoc_step=state.posthoc_step + 1,
            posthoc_every=jnp.where(state.posthoc_every == every, every, jnp.int32(0)),
            inner_averagers=averagers,
        )

    return optax.GradientTransformationExtraArgs(init, update)

"""The tracker: the power averages that are kept in training and saved as snapshots."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema_ext._averaging import _transforms
from optax_ema_ext._opt_state import _view
from optax_ema_ext._tree import _arrays, _memory
from optax_ema_ext._tree._selectors import Mask

_PREFIX = "power_"
COUNTERS = frozenset({"posthoc_step", "posthoc_every", "posthoc_origin", "ema_step"})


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


def name_of(sigma_rel: float) -> str:
    return f"{_PREFIX}{float(sigma_rel)!r}"


@jax.jit
def checksum(array: jax.Array) -> jax.Array:
    """The sum of the array's words modulo 2**32: the same under any sharding."""
    array = _memory.move(array, host=False)
    if jnp.iscomplexobj(array):
        return checksum(array.real) + checksum(array.imag)
    word = jnp.dtype(f"u{min(array.dtype.itemsize, 4)}")
    return jax.lax.bitcast_convert_type(array, word).sum(dtype=jnp.uint32)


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
    inner = optax.chain(
        *(_transforms.power_ema(s, name=name_of(s), **options) for s in widths)
    )

    def init(params: optax.Params) -> TrackerState:
        state: Any = inner.init(params)
        start = jax.tree.leaves(state[0].ema_average)
        origin = sum(_memory.one_by_one(checksum, start), jnp.zeros([], jnp.uint32))
        step = jnp.zeros([], jnp.uint32)
        return TrackerState(step, jnp.array(every, jnp.int32), origin, state)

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


class Reading(NamedTuple):
    """What the trackers in an optimizer's state hold."""

    step: int
    every: int
    origin: int
    averages: dict[float, _view.Average]  # By width, narrowest first.


def read(opt_state: Any) -> Reading:
    """Reads the tracker (or one for each multi_transform group), and validates it."""
    trackers = _view.trackers(opt_state)
    if not trackers:
        raise ValueError(
            "Found no tracker in this state. Pass the optimizer's state first, and "
            "end its chain with oe.posthoc.track()."
        )
    _view.require_unswapped(_view.averagers(opt_state), "save a snapshot")

    def numbers(field: str) -> list[int]:
        values = jax.tree.leaves([_view.fields(node)[field] for node in trackers])
        if _arrays.is_traced(values[0]) or np.ndim(values[0]):
            raise ValueError(
                "Save a snapshot outside jit, from an unreplicated state. After pmap "
                "or vmap, take jax.tree.map(lambda x: x[0], ...) of both arguments."
            )
        return [int(value) for value in values]

    steps, intervals = set(numbers("posthoc_step")), set(numbers("posthoc_every"))
    averagers = _view.averagers(trackers)
    if len(steps | {int(x.scalar("ema_step")) for x in averagers}) > 1:
        raise ValueError(
            "The tracked averages did not all start together, which happens after "
            "reset_ema. Start a new tracker with its init(params), and save its "
            "snapshots to a new folder."
        )
    names = {averager.name for averager in averagers} - {""}
    widths = sorted(float(name.removeprefix(_PREFIX)) for name in names)
    if not widths:
        raise ValueError(
            "The tracker holds no leaf. Check its `mask`, and any optax.masked or "
            "multi_transform around it."
        )
    averages = {s: _view.Average(trackers, name_of(s)) for s in widths}
    leaf_sets = {frozenset(average.keys) for average in averages.values()}
    if len(intervals) > 1 or 0 in intervals or len(leaf_sets) > 1:
        raise ValueError(
            "A tracker's `every` changed during the run, or two trackers differ in "
            "`every` or `sigma_rels`. Use one setting throughout."
        )
    origin = sum(numbers("posthoc_origin")) % 2**32
    return Reading(steps.pop(), intervals.pop(), origin, averages)

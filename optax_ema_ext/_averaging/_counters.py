"""The scalar half of an update: which steps are sampled, and at what rate.

Update n has the decay d_n. Every k-th update from `first` on takes a sample:

    D = the product of the d_n since the last sample     (log D is `ema_pending`)
    T = the product of all the d_n so far                (log T is `ema_total`)
    average += (1 - D) / (1 - T) * (weights - average)   with `debias`
    average += (1 - D) * (weights - average)             without

Before `first` the rate is 1, a copy; between samples it is 0. Products are kept as
sums of logs, since float32 cannot tell a decay near 1 from its neighbours.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_ema_ext._arguments import _decay
from optax_ema_ext._state import EmaState
from optax_ema_ext._tree import _arrays

LOG_ZERO = -100.0  # Stands for log(0), and keeps the sums finite.
# The `ema_pending` that set_ema writes, since the decays since the last sample are not
# known. The next update uses its own decay for them. A real sum is never above 0.
UNKNOWN = 1.0
# The largest count that a schedule is given. It can add 1 and still have an int32.
_LARGEST_COUNT = 2**31 - 2


def complete_at(step: int | jax.Array) -> dict[str, jax.Array]:
    """The counters of an average of `step` updates that needs no more debiasing."""
    return {
        "ema_step": jnp.asarray(step, jnp.uint32),
        "ema_decay": jnp.zeros([]),
        "ema_pending": jnp.asarray(UNKNOWN),
        "ema_total": jnp.asarray(LOG_ZERO),
        "ema_total_error": jnp.zeros([]),
    }


def dtype_for(averages: Iterable[Any]) -> DTypeLike:
    """The dtype of the sums: float64 if an average is that wide, and else float32."""
    is_wide = any(jnp.finfo(x.dtype).bits == 64 for x in averages)
    return jax.dtypes.canonicalize_dtype(jnp.float64 if is_wide else jnp.float32)


def _position(step: jax.Array, start_step: int) -> tuple[jax.Array, ...]:
    """The first averaged update, whether `step` has reached it, and the steps since."""
    first = jnp.maximum(jnp.asarray(start_step, jnp.uint32), 1)
    started = step >= first
    return first, started, jnp.where(started, step - first, 0)


def _decay_at(
    count: jax.Array,
    started: jax.Array,
    decay: optax.ScalarOrSchedule,
    dtype: DTypeLike,
) -> tuple[jax.Array, jax.Array]:
    """`1 - d` and `log(d)` for the decay d at `count`. Until `started`, d is 0."""
    rate = _decay.rate_at(decay, jnp.minimum(count, _LARGEST_COUNT).astype(jnp.int32))
    rate = jnp.where(started, rate, 1).astype(dtype)
    with jax.debug_infs(False):  # log(0)
        return rate, jnp.maximum(jnp.log1p(-rate), LOG_ZERO)


def advance(
    state: EmaState,
    decay: optax.ScalarOrSchedule,
    debias: bool,
    start_step: int,
    every: int,
) -> tuple[EmaState, jax.Array, jax.Array]:
    """Counts an update. Returns the state, this blend's rate and the sample number.

    The comments use the symbols of the formulas at the top of this module.
    """
    # On overflow the counter wraps to 2**31, not 0, so that it stays past `start_step`.
    step = jnp.asarray(state.ema_step) + 1
    step = jnp.where(step == 0, jnp.uint32(2**31), step)
    first, started, count = _position(step, start_step)
    sample, phase = jnp.divmod(count + 1, jnp.asarray(every, jnp.uint32))
    due = started & (phase == 0)

    # If a run resumes with a later `start_step`, discard the earlier sums.
    is_new = (step <= first) & (first > 1)
    pending = jnp.where(is_new, 0, state.ema_pending)
    previous_total = jnp.where(is_new, 0, state.ema_total)
    total_error = jnp.where(is_new, 0, state.ema_total_error)

    # 1 - d_n, then log D and 1 - D. For a single decay, 1 - d_n is used directly.
    step_rate, log_decay = _decay_at(count, started, decay, state.ema_total.dtype)
    missed = (count % jnp.asarray(every, jnp.uint32)).astype(log_decay.dtype)
    earlier = jnp.where(pending == UNKNOWN, missed * log_decay, pending)
    pending = earlier + log_decay
    rate = jnp.where(earlier == 0, step_rate, -jnp.expm1(pending))

    # log T, by Kahan's summation.
    addend = jnp.where(due, pending, 0) - total_error
    total = previous_total + addend
    total_error = (total - previous_total) - addend

    if debias:
        rate = _debiased(rate, previous_total, total)
    rate = jnp.where(due, rate, 0)
    rate = jnp.where(started, rate, 1)

    state = state._replace(
        ema_step=step,
        ema_decay=1 - step_rate,
        ema_pending=jnp.where(started & ~due, pending, 0),
        ema_total=total,
        ema_total_error=total_error,
    )
    return state, rate, sample


def _debiased(
    rate: jax.Array, previous_log_product: jax.Array, log_product: jax.Array
) -> jax.Array:
    """`rate / (1 - T)`, where T is the product of all the decays so far.

    The other arguments are log T before and after this update. A log of 0 means that
    no sample has had any weight yet.
    """
    divisor = jnp.where(log_product == 0, 1, -jnp.expm1(log_product))  # Never 0.
    # The first sample with a nonzero rate gets a rate of exactly 1: a copy.
    is_first = previous_log_product == 0
    return jnp.where(is_first, jnp.sign(rate), jnp.minimum(rate / divisor, 1))


def without_state(
    step: int | jax.Array,
    decay: optax.ScalarOrSchedule,
    start_step: int,
    every: int,
    dtype: DTypeLike,
) -> tuple[jax.Array, jax.Array]:
    """The rate and the sample number that `advance` gives at `step`, without debias."""
    is_counted = jnp.asarray(step) > 0  # Any other step is a copy.
    step = jnp.where(is_counted, jnp.asarray(step), 1).astype(jnp.uint32)
    zero = jnp.zeros([], dtype)
    pending = _pending_at(step, decay, start_step, every, zero)
    before = EmaState(
        ema_step=step - 1,
        ema_decay=zero,
        ema_pending=pending,
        ema_total=zero,
        ema_total_error=zero,
        ema_average={},
    )
    _, rate, sample = advance(
        before, decay, debias=False, start_step=start_step, every=every
    )
    return jnp.where(is_counted, rate, 1), sample


def _pending_at(
    step: jax.Array,
    decay: optax.ScalarOrSchedule,
    start_step: int,
    every: int,
    zero: jax.Array,
) -> jax.Array:
    """If `step` takes a sample, the sum of the log decays since the last sample.

    The terms are added in the same order as in `advance`, so that the bits agree.
    """
    if not _arrays.is_traced(every) and every == 1:
        return zero
    _, started, count = _position(step, start_step)
    phase = count % jnp.asarray(every, jnp.uint32)
    is_due = phase + 1 == jnp.asarray(every, jnp.uint32)
    skipped = jnp.where(is_due, phase, 0)

    def add(earlier: jax.Array, total: jax.Array) -> jax.Array:
        _, log_decay = _decay_at(earlier, started, decay, zero.dtype)
        return total + log_decay

    if _arrays.is_traced(skipped):
        return jax.lax.fori_loop(count - skipped, count, add, zero)
    total = zero  # Outside jit, fori_loop would compile again on every call.
    for earlier in range(int(count - skipped), int(count)):
        total = add(jnp.uint32(earlier), total)
    return total

"""The scalar half of an update: which steps are sampled, and at what rate.

Update n has the decay d_n. Every k-th update from `first` on takes a sample:

    D = the product of the d_n since the last sample     (log D is `ema_pending`)
    T = the product of all the d_n so far                (log T is `ema_total`)
    average += (1 - D) / (1 - T) * (weights - average)   with `debias`
    average += (1 - D) * (weights - average)             without

Before `first` the rate is 1, a copy; between samples it is 0. Products are kept as
sums of logs, since float32 cannot tell a decay near 1 from its neighbours.
"""

import jax
import jax.numpy as jnp
import optax

from optax_ema_ext._averaging import _decay
from optax_ema_ext._state import EmaState

LOG_ZERO = -100.0  # Stands for log(0), and keeps the sums finite.
# The `ema_pending` that set_ema writes, since the decays since the last sample are not
# known. The next update uses its own decay for them. A real sum is never above 0.
UNKNOWN = 1.0


def complete_at(step: int | jax.Array) -> dict[str, jax.Array]:
    """The counters of an average of `step` updates that needs no more debiasing."""
    return {
        "ema_step": jnp.asarray(step, jnp.uint32),
        "ema_decay": jnp.zeros([]),
        "ema_pending": jnp.asarray(UNKNOWN),
        "ema_total": jnp.asarray(LOG_ZERO),
        "ema_total_error": jnp.zeros([]),
    }


def advance(
    state: EmaState,
    decay: optax.ScalarOrSchedule,
    debias: bool,
    start_step: int,
    every: int,
) -> tuple[EmaState, jax.Array, jax.Array]:
    """Counts an update. Returns the state, this blend's rate and the sample number."""
    # On overflow the counter wraps to 2**31, not 0, so that it stays past `start_step`.
    step = jnp.asarray(state.ema_step) + 1
    step = jnp.where(step == 0, jnp.uint32(2**31), step)
    first = jnp.maximum(jnp.asarray(start_step, jnp.uint32), 1)
    started = step >= first
    count = jnp.where(started, step - first, 0)
    sample, phase = jnp.divmod(count + 1, jnp.asarray(every, jnp.uint32))
    due = started & (phase == 0)

    # If a run resumes with a later `start_step`, discard the earlier sums.
    is_new = (step <= first) & (first > 1)
    pending, total, total_error = (
        jnp.where(is_new, 0, x)
        for x in (state.ema_pending, state.ema_total, state.ema_total_error)
    )

    # 1 - d_n, then log D and 1 - D. For a single decay, 1 - d_n is used directly.
    step_rate = _decay.rate_at(decay, jnp.minimum(count, 2**31 - 2).astype(jnp.int32))
    step_rate = jnp.where(started, step_rate, 1).astype(state.ema_total.dtype)
    with jax.debug_infs(False):  # log(0)
        log_decay = jnp.maximum(jnp.log1p(-step_rate), LOG_ZERO)
    missed = (count % jnp.asarray(every, jnp.uint32)).astype(log_decay.dtype)
    earlier = jnp.where(pending == UNKNOWN, missed * log_decay, pending)
    pending = earlier + log_decay
    rate = jnp.where(earlier == 0, step_rate, -jnp.expm1(pending))

    # log T, by Kahan's summation.
    addend = jnp.where(due, pending, 0) - total_error
    before, total = total, total + addend
    total_error = (total - before) - addend

    if debias:
        weight = jnp.where(total == 0, 1, -jnp.expm1(total))  # 1 - T, but never 0.
        # The first sample with a nonzero rate gets a rate of exactly 1: a copy.
        rate = jnp.where(before == 0, jnp.sign(rate), jnp.minimum(rate / weight, 1))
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

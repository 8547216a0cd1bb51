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


def advance(
    state: EmaState,
    decay: optax.ScalarOrSchedule,
    debias: bool,
    start_step: int,
    every: int,
) -> tuple[EmaState, jax.Array, jax.Array]:
    """Counts an update. Returns the state, this blend's rate and the sample number."""
    # Where the run is. The counter wraps to 2**31, so that averaging stays started.
    step = jnp.asarray(state.ema_step) + 1
    step = jnp.where(step == 0, jnp.uint32(2**31), step)
    first = jnp.maximum(jnp.asarray(start_step, jnp.uint32), 1)
    started = step >= first
    count = jnp.where(started, step - first, 0)
    sample, phase = jnp.divmod(count + 1, jnp.asarray(every, jnp.uint32))
    due = started & (phase == 0)

    # 1 - d_n, then log D and 1 - D. One decay alone skips the round trip by the log.
    step_rate = _decay.rate_at(decay, jnp.minimum(count, 2**31 - 2).astype(jnp.int32))
    step_rate = jnp.where(started, step_rate, 1).astype(state.ema_total.dtype)
    pending = state.ema_pending + jnp.maximum(jnp.log1p(-step_rate), LOG_ZERO)
    rate = jnp.where(state.ema_pending == 0, step_rate, -jnp.expm1(pending))

    # log T, by Kahan's summation.
    addend = jnp.where(due, pending, 0) - state.ema_total_error
    total = state.ema_total + addend
    total_error = (total - state.ema_total) - addend

    if debias:
        weight = jnp.where(total == 0, 1, -jnp.expm1(total))  # 1 - T, but never 0.
        # The first sample that has any weight has all of it: an exact copy.
        is_first = state.ema_total == 0
        rate = jnp.where(is_first, jnp.sign(rate), jnp.minimum(rate / weight, 1))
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

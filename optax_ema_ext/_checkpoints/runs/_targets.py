"""Averages as cumulative profiles: C(s) is the total weight on steps 0 to s.

An average with the profile C is `p_T - sum(C(s) * (p_(s+1) - p_s) for s < T)`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema_ext import schedules
from optax_ema_ext._arguments import _decay
from optax_ema_ext._checkpoints.runs._solver import Profile, all_steps, sampled

_LOWEST_LOG = -1e3  # The log of a decay of 0. It is finite, so that 0 times it is 0.
_TOLERANCE = 1e-6  # How far an annealing factor may lie outside [0, 1].


def _at_start(steps: np.ndarray) -> np.ndarray:
    """The profile of an average that has had no sample: the starting weights."""
    return np.ones(len(steps))


def exponents(sigma_rels: Iterable[float]) -> np.ndarray:
    """The exponent, gamma + 1, of the profile of each power average."""
    return np.array([schedules.sigma_rel_to_gamma(x) + 1 for x in sigma_rels])


def power(sigma_rel: float, step: int, every: int) -> Profile:
    """The profile of the power average of this width at `step`."""
    (exponent,) = exponents([sigma_rel])
    if step < every:
        return _at_start
    return lambda steps: (sampled(steps, every) / sampled(step, every)) ** exponent


def debiased(decay: optax.ScalarOrSchedule, step: int, every: int) -> Profile:
    """The profile of `ema_params(decay, every=every)`."""
    log_later = _log_of_later_decays(decay, step, every)
    if log_later(0) == 0:
        return _at_start
    # exp(log_later(s)) is what remains of steps 0 to s; step 0 then loses its share.
    total = np.expm1(log_later(0))
    return lambda steps: 1 - np.expm1(log_later(sampled(steps, every))) / total


def _log_of_later_decays(
    decay: optax.ScalarOrSchedule, step: int, every: int
) -> Callable[[Any], Any]:
    """A function that sums the logs of the decays from given steps to the end."""
    end = sampled(step, every)
    if not callable(decay):
        log = _log_decay(np.float64(_decay.complement("decay", decay)))
        return lambda steps: (end - steps) * log
    _decay.check_start(decay)
    rates = jax.vmap(lambda count: _decay.rate_at(decay, count))(all_steps(step))
    rates = np.asarray(rates, np.float64)[:end]
    if np.isnan(rates).any():
        raise ValueError(f"`decay` gives NaN at count {np.isnan(rates).argmax()}.")
    sums_to_end = np.cumsum(_log_decay(rates)[::-1])[::-1]
    logs = np.append(sums_to_end, 0)
    return lambda steps: logs[steps]


def _log_decay(rates: Any) -> Any:
    """The log of each decay, from its rate, which is 1 minus the decay."""
    with np.errstate(divide="ignore"):
        return np.maximum(np.log1p(-rates), _LOWEST_LOG)


def annealed(schedule: optax.Schedule) -> Profile:
    """The profile of the weights had update n been multiplied by `schedule(n - 1)`."""
    if not callable(schedule):
        raise TypeError(
            "`anneal` must be a schedule, such as optax.linear_schedule(1, 0, 2000, "
            f"transition_begin=8000); got {schedule!r}."
        )

    def profile(steps: np.ndarray) -> np.ndarray:
        fits_int32 = steps.max(initial=0) < 2**31
        counts = jnp.asarray(steps.astype(np.int32 if fits_int32 else float))
        factors = np.asarray(jax.vmap(schedule)(counts), np.float64)
        bad = ~(abs(factors - 0.5) <= 0.5 + _TOLERANCE)  # NaN is bad too.
        if bad.any():
            raise ValueError(
                f"`anneal` must give factors in [0, 1]; got {factors[bad][0]:g} at "
                f"step {steps[bad][0]}. Divide a learning-rate schedule by the rate "
                "that was used."
            )
        return 1 - np.clip(factors, 0, 1)

    return profile

"""Averages as cumulative profiles: entry s is the total weight on steps 0 to s.

An average with the profile C is `p_T - sum(C[s] * (p_(s+1) - p_s) for s < T)`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema_ext import schedules
from optax_ema_ext._averaging import _decay


def sampled(steps: Any, every: int) -> Any:
    """The latest sampled step at each of `steps`."""
    return steps // every * every


def power(sigma_rel: float, step: int, every: int) -> np.ndarray:
    exponent = schedules.sigma_rel_to_gamma(sigma_rel) + 1
    if step < every:  # No sample yet: the starting weights.
        return np.ones(step)
    return (sampled(np.arange(step), every) / sampled(step, every)) ** exponent


def debiased(decay: optax.ScalarOrSchedule, step: int, every: int) -> np.ndarray:
    """The profile of `ema_params(decay, every=every)`."""
    if callable(decay):
        _decay.check_start(decay)
        rates = jax.vmap(lambda count: _decay.rate_at(decay, count))(jnp.arange(step))
    else:
        rates = np.full(step, _decay.complement("decay", decay))
    rates = np.asarray(rates, np.float64)[: sampled(step, every)]
    if np.isnan(rates).any():
        raise ValueError(f"`decay` gives NaN at count {np.isnan(rates).argmax()}.")
    with np.errstate(divide="ignore"):
        later = np.append(np.cumsum(np.log1p(-rates)[::-1])[::-1], 0)
    if later[0] == 0:
        return np.ones(step)
    # exp(later[s]) is what remains of steps 0 to s; step 0 then loses its share.
    profile = 1 - np.expm1(later) / np.expm1(later[0])
    return profile[sampled(np.arange(step), every)]


def explicit(weights: Any, step: int) -> np.ndarray:
    weights = np.asarray(weights, np.float64)
    if weights.shape != (step,):
        raise ValueError(
            f"`weights` needs one entry for each of the {step} updates; got the shape "
            f"{weights.shape}."
        )
    if not (np.isfinite(weights).all() and weights.sum() > 0):
        raise ValueError(
            f"`weights` must be finite, with a sum above 0; the sum is {weights.sum()}."
        )
    return np.append(0, np.cumsum(weights[:-1])) / weights.sum()

"""Decay schedules, for `ema_params(decay=...)`.

Each is an ordinary optax schedule, `count -> decay`. In the formulas, count starts at
0 and n = count + 1. Each also gives the averager `1 - decay` directly, which is more
precise when the decay is near 1. Wrapping one in your own function loses that.
"""

import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema_ext._arguments import _checks, _decay
from optax_ema_ext._arguments._decay import Scalar
from optax_ema_ext._tree import _arrays

__all__ = [
    "cosine",
    "gamma_to_sigma_rel",
    "half_life",
    "inverse_power",
    "polynomial",
    "power",
    "ramp",
    "rescale_decay",
    "sigma_rel_to_gamma",
    "uniform",
]

_WIDEST = math.sqrt(1 / 12)  # The width of the plain mean.
_WIDTH_TOLERANCE = 1e-7  # Admits a `_WIDEST` that has been rounded up.


def half_life(steps: Scalar, ramp: Scalar | None = None) -> optax.Schedule:
    """Halves a sample's weight every h steps: `0.5 ** (1 / h)`.

    Args:
      steps: The half-life h, above 0.
      ramp: If given, h warms up as `min(steps, ramp * (count + 1))`. Above 0.

    Examples:
      >>> print(f"{oe.schedules.half_life(1000)(0):.6f}")
      0.999307
    """
    _checks.number("steps", steps, 0, above=True)
    if ramp is not None:
        _checks.number("ramp", ramp, 0, above=True)

    def rate(count: jax.Array) -> jax.Array:
        h = jnp.full_like(count, steps)
        if ramp is not None:
            h = jnp.minimum(h, ramp * (count + 1))
        return -jnp.expm1(-math.log(2) / h)

    return _decay.RateSchedule(rate)


def ramp(decay: Scalar) -> optax.Schedule:
    """TensorFlow's warm-up: `min(decay, (1 + n) / (10 + n))`.

    Here n is the number of the update, which is the schedule's count plus 1.

    Args:
      decay: The maximum decay, in [0, 1].

    Examples:
      >>> print(f"{oe.schedules.ramp(0.999)(0):.4f}")  # 2 / 11
      0.1818
    """
    return _decay.dynamic(decay, start_step=0)


def inverse_power(
    decay: Scalar, inv_gamma: Scalar = 1.0, power: Scalar = 2 / 3
) -> optax.Schedule:
    """The warm-up of timm and diffusers.

        min(decay, 1 - (1 + count / inv_gamma) ** -power)

    Args:
      decay: The maximum decay, in [0, 1].
      inv_gamma: Above 0. A larger value makes the warm-up slower.
      power: Above 0. A larger value makes the warm-up faster.

    Examples:
      >>> print(f"{oe.schedules.inverse_power(0.9999)(999):.4f}")
      0.9900
    """
    floor = _decay.complement("decay", decay)
    _checks.number("inv_gamma", inv_gamma, 0, above=True)
    _checks.number("power", power, 0, above=True)
    return _decay.RateSchedule(
        lambda count: jnp.maximum(floor, (1 + count / inv_gamma) ** -power)
    )


def cosine(start: Scalar, steps: Scalar, end: Scalar = 1.0) -> optax.Schedule:
    """The teacher schedule of BYOL and DINO, held at `end` after `steps`.

        end - (end - start) * (1 + cos(pi * count / steps)) / 2

    Args:
      start: The first decay, in [0, 1].
      steps: The length of the curve, above 0.
      end: The last decay, in [0, 1].

    Examples:
      >>> print(f"{oe.schedules.cosine(0.996, 1000)(500):.4f}")
      0.9980
    """
    first_rate = _decay.complement("start", start)
    last_rate = _decay.complement("end", end)
    _checks.number("steps", steps, 0, above=True)

    def rate(count: jax.Array) -> jax.Array:
        # Squared sines keep their digits near either end, where 1 + cos does not.
        total = jnp.asarray(steps, float)
        done = jnp.minimum(count, total)
        remaining = total - done
        falling = jnp.sin(jnp.pi / 2 * remaining / total)
        rising = jnp.sin(jnp.pi / 2 * done / total)
        return first_rate * falling**2 + last_rate * rising**2

    return _decay.RateSchedule(rate)


def power(sigma_rel: Scalar) -> optax.Schedule:
    """The power average of Karras et al. (2024): `(1 - 1/n) ** (gamma + 1)`.

    Here n is the number of the update, which is the schedule's count plus 1.

    Args:
      sigma_rel: The window's standard deviation, as a fraction of the length of the
        run, in (0, 0.288675]. `sigma_rel_to_gamma` gives gamma from it.

    Examples:
      >>> print(f"{oe.schedules.power(0.1)(999):.4f}")
      0.9921
    """
    exponent = sigma_rel_to_gamma(sigma_rel) + 1
    return _decay.RateSchedule(
        lambda count: -jnp.expm1(exponent * jnp.log1p(-1 / (count + 1)))
    )


def polynomial(eta: Scalar = 8) -> optax.Schedule:
    """Polynomial-decay averaging (Shamir and Zhang): `1 - (eta + 1) / (n + eta)`.

    Here n is the number of the update, which is the schedule's count plus 1.

    Args:
      eta: At least 0. 0 gives the plain mean, and larger values favour later steps.

    Examples:
      >>> print(f"{oe.schedules.polynomial()(1):.4f}")
      0.1000
    """
    _checks.number("eta", eta, 0)

    def rate(count: jax.Array) -> jax.Array:
        return 1 / (1 + count / (jnp.asarray(eta, float) + 1))

    return _decay.RateSchedule(rate)


def uniform() -> optax.Schedule:
    """The plain mean: `1 - 1 / (count + 1)`.

    Examples:
      >>> float(oe.schedules.uniform()(3))
      0.75
    """
    return polynomial(0)


def sigma_rel_to_gamma(sigma_rel: Scalar) -> Any:
    """The exponent of the power average whose relative width is `sigma_rel`.

    Args:
      sigma_rel: In (0, 0.288675].

    Examples:
      >>> round(oe.schedules.sigma_rel_to_gamma(0.05), 6)
      16.972199
    """
    _checks.number("sigma_rel", sigma_rel, 0, _WIDEST + _WIDTH_TOLERANCE, above=True)
    if _arrays.is_traced(sigma_rel):
        return _solve_for_gamma(sigma_rel, jnp)
    return float(_solve_for_gamma(float(sigma_rel), np))


def _solve_for_gamma(sigma: Scalar, xp: ModuleType) -> Any:
    """Inverts `gamma_to_sigma_rel`. `xp` is `numpy` or `jax.numpy`."""
    # With x = gamma + 2, x^2 (x + 1) = (x - 1) / sigma^2. This is its largest root,
    # in the trigonometric form and scaled by sigma so that nothing overflows.
    m = xp.sqrt(3 + sigma**2)
    angle = xp.arccos(-sigma * (18 + sigma**2) / m**3)
    x = (2 * m * xp.cos(angle / 3) / sigma - 1) / 3
    return xp.maximum(x - 2, 0)


def gamma_to_sigma_rel(gamma: Scalar) -> Any:
    """The relative width of the power average with exponent `gamma`.

        sigma_rel ** 2 = (gamma + 1) / ((gamma + 2) ** 2 * (gamma + 3))

    Args:
      gamma: At least 0. 0 gives the plain mean.

    Examples:
      >>> round(oe.schedules.gamma_to_sigma_rel(0), 6)
      0.288675
    """
    _checks.number("gamma", gamma, 0)
    return ((gamma + 1) / (gamma + 3)) ** 0.5 / (gamma + 2)


def rescale_decay(decay: Scalar, batch_ratio: Scalar) -> Any:
    """The decay that averages over the same number of examples at a new batch size.

    Args:
      decay: The decay at the old batch size, in [0, 1].
      batch_ratio: The new batch size divided by the old one, above 0.

    Returns:
      `decay ** batch_ratio`.

    Examples:
      >>> round(oe.schedules.rescale_decay(0.9999, 8), 6)
      0.9992
    """
    _checks.number("decay", decay, 0, 1)
    _checks.number("batch_ratio", batch_ratio, 0, above=True)
    return decay**batch_ratio

"""Ports of other libraries' averagers, with the same argument names and defaults.

Each gives the same average as the original at every step, quirks included. Each also
takes `mask` and `name`, as `ema_params` does, and is read with `get_ema`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from optax_ema_ext import schedules
from optax_ema_ext._arguments import _checks, _decay
from optax_ema_ext._arguments._decay import Scalar
from optax_ema_ext._averaging import _kernel
from optax_ema_ext._tree._selectors import Mask

__all__ = ["diffusers", "ema_pytorch", "model_garden", "objax", "polyak", "timm"]

_Rate = Callable[[jax.Array], Scalar]  # Gives `1 - decay` at a count.


def objax(
    momentum: Scalar = 0.999,
    debias: bool = False,
    eps: Scalar = 1e-6,
    *,
    mask: Mask = None,
    name: str = "ema",
) -> optax.GradientTransformationExtraArgs:
    """Objax's `ExponentialMovingAverage`. It starts from zeros.

    With `debias`, the average is divided by `1 - (1 - eps) * momentum ** n`.

    Examples:
      >>> tx = oe.compat.objax(momentum=0.75)
      >>> _, state = tx.update(None, tx.init(jnp.ones(())), jnp.ones(()))
      >>> float(oe.get_ema(state))
      0.25
    """
    base = _decay.complement("momentum", momentum)
    _checks.number("eps", eps, 0, 1)

    def rate(count: jax.Array) -> jax.Array:
        # The debiased average is itself a moving average, with rate `base / divisor`.
        divisor = -jnp.expm1(jnp.log1p(-eps) + (count + 1) * jnp.log1p(-base))
        return jnp.where(base == 0, 0, base / divisor)

    decay = _decay.RateSchedule(rate) if debias else momentum
    return _kernel.averager(decay, zero_start=True, mask=mask, name=name)


def model_garden(
    average_decay: Scalar = 0.99,
    start_step: int = 0,
    dynamic_decay: bool = True,
    *,
    mask: Mask = None,
    name: str = "ema",
) -> optax.GradientTransformationExtraArgs:
    """TensorFlow Model Garden's `ExponentialMovingAverage`. It starts from zeros.

    Examples:
      >>> tx = oe.compat.model_garden()
      >>> _, state = tx.update(None, tx.init(jnp.ones(())), jnp.ones(()))
      >>> print(f"{oe.get_ema(state):.4f}")  # 9 / 11
      0.8182
    """
    _checks.number("average_decay", average_decay, 0, 1)
    if dynamic_decay:
        decay = _decay.dynamic(average_decay, start_step)
    else:
        decay = average_decay
    return _kernel.averager(
        decay, start_step=start_step, zero_start=True, mask=mask, name=name
    )


def polyak(
    polyak: Scalar = 0.0, *, mask: Mask = None, name: str = "ema"
) -> optax.GradientTransformationExtraArgs:
    """The `polyak` argument of common PyTorch optimizer wrappers. Starts from zeros.

    Examples:
      >>> tx = oe.compat.polyak(0.5)
      >>> _, state = tx.update(None, tx.init(jnp.ones(())), jnp.ones(()))
      >>> float(oe.get_ema(state))
      0.5
    """
    _checks.number("polyak", polyak, 0, 1)
    return _kernel.averager(polyak, zero_start=True, mask=mask, name=name)


def _delayed(update_after_step: int, rate: _Rate) -> _decay.RateSchedule:
    """A schedule that copies the weights at first, and then follows `rate`.

    At update n, with `k = n - update_after_step - 1`, its rate is `rate(k)` if k is
    positive, and 1 otherwise.
    """
    _checks.integer("update_after_step", update_after_step, 0)

    def delayed(count: jax.Array) -> jax.Array:
        k = count - jnp.asarray(update_after_step, float)
        return jnp.where(k <= 0, 1, rate(jnp.maximum(k, 0)))

    return _decay.RateSchedule(delayed)


def _at_least(name: str, least: Scalar, decay: optax.Schedule) -> _Rate:
    """The rate of `max(decay(k), least)`. Errors call `least` by `name`."""
    ceiling = _decay.complement(name, least)
    return lambda k: jnp.minimum(_decay.rate_at(decay, k), ceiling)


def timm(
    decay: Scalar = 0.9999,
    min_decay: Scalar = 0.0,
    update_after_step: int = 0,
    use_warmup: bool = False,
    warmup_gamma: Scalar = 1.0,
    warmup_power: Scalar = 2 / 3,
    *,
    mask: Mask = None,
    name: str = "ema",
) -> optax.GradientTransformationExtraArgs:
    """timm's `ModelEmaV3`, called as `update(model, step=n)` with n from 1.

    Examples:
      >>> tx = oe.compat.timm(use_warmup=True)
      >>> _, state = tx.update(None, tx.init(jnp.zeros(())), jnp.ones(()))
      >>> float(oe.get_ema(state))  # The first update is a copy.
      1.0
    """
    _checks.number("warmup_gamma", warmup_gamma, 0, above=True)
    _checks.number("warmup_power", warmup_power, 0, above=True)
    warmup = schedules.inverse_power(decay, warmup_gamma, warmup_power)
    warmup_rate = _at_least("min_decay", min_decay, warmup)
    constant_rate = functools.partial(_decay.rate_at, decay)
    schedule = _delayed(update_after_step, warmup_rate if use_warmup else constant_rate)
    return _kernel.averager(schedule, mask=mask, name=name)


def diffusers(
    decay: Scalar = 0.9999,
    min_decay: Scalar = 0.0,
    update_after_step: int = 0,
    use_ema_warmup: bool = False,
    inv_gamma: Scalar = 1.0,
    power: Scalar = 2 / 3,
    *,
    mask: Mask = None,
    name: str = "ema",
) -> optax.GradientTransformationExtraArgs:
    """diffusers' `EMAModel`. Without `use_ema_warmup`, it uses TensorFlow's warm-up.

    Examples:
      >>> tx, params = oe.compat.diffusers(), jnp.zeros(())
      >>> _, state = tx.update(None, tx.init(params), params)
      >>> _, state = tx.update(None, state, params)
      >>> print(f"{oe.ema_info(state).decay:.4f}")  # 2 / 11
      0.1818
    """
    warmup = schedules.inverse_power(decay, inv_gamma, power)
    ramp = warmup if use_ema_warmup else _decay.dynamic(decay, start_step=1)
    schedule = _delayed(update_after_step, _at_least("min_decay", min_decay, ramp))
    return _kernel.averager(schedule, mask=mask, name=name)


def ema_pytorch(
    beta: Scalar = 0.9999,
    update_after_step: int = 100,
    update_every: int = 10,
    inv_gamma: Scalar = 1.0,
    power: Scalar = 2 / 3,
    min_value: Scalar = 0.0,
    *,
    mask: Mask = None,
    name: str = "ema",
) -> optax.GradientTransformationExtraArgs:
    """ema-pytorch's `EMA`. Unlike `every`, `update_every` lengthens the window.

    Examples:
      >>> tx = oe.compat.ema_pytorch()
      >>> state = tx.init(jnp.zeros(()))
      >>> for n in range(1, 16):
      ...     _, state = tx.update(None, state, jnp.float32(n))
      >>> float(oe.get_ema(state))  # It copied at updates 1 and 11.
      11.0
    """
    floor = _decay.complement("beta", beta)
    _checks.integer("update_every", update_every, 1)
    warmup = schedules.inverse_power(1.0, inv_gamma, power)
    rate = _at_least("min_value", min_value, warmup)
    delayed = _delayed(update_after_step, lambda k: jnp.maximum(rate(k), floor))

    # The kernel copies at n = 1, then samples where (n - 1) % update_every == 0, with
    # the product of the decays since the last sample. Each step's decay is the k-th
    # root of ema-pytorch's, so that the product equals ema-pytorch's decay.
    def root(count: jax.Array) -> jax.Array:
        k = jnp.asarray(update_every, float)
        next_sample = (count // k + 1) * k
        log_decay = jnp.log1p(-_decay.rate_at(delayed, next_sample))
        return -jnp.expm1(log_decay / k)

    schedule = _decay.RateSchedule(root)
    return _kernel.averager(
        schedule, start_step=2, every=update_every, mask=mask, name=name
    )

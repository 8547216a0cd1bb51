"""Decays as rates, `1 - decay`: float32 keeps their digits when the decay nears 1."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ema_ext._arguments import _checks
from optax_ema_ext._tree import _arrays

Scalar = float | jax.Array


@dataclasses.dataclass(frozen=True)
class RateSchedule:
    """An optax schedule of decays, defined by its rate at a floating-point count."""

    rate: Callable[[jax.Array], Scalar]

    def __call__(self, count: ArrayLike) -> jax.Array:
        return 1 - rate_at(self, count)


def complement(name: str, decay: Any) -> Scalar:
    """Checks a decay and returns `1 - decay`, before any rounding to float32."""
    _checks.number(name, decay, 0, 1)
    if _arrays.is_traced(decay):
        return 1 - decay
    return 1 - float(decay)


def rate_at(decay: optax.ScalarOrSchedule, count: ArrayLike) -> jax.Array:
    """`1 - decay` at `count`, for a constant or any schedule."""
    if isinstance(decay, RateSchedule):
        with jax.debug_infs(False):  # A schedule may compute log(0) for a decay of 0.
            rate = decay.rate(jnp.asarray(count, float))
    elif callable(decay):
        rate = complement("decay(count)", decay(count))
    else:
        rate = complement("decay", decay)
    return jnp.clip(jnp.asarray(rate, float), 0, 1)


def check_start(decay: optax.ScalarOrSchedule) -> None:
    """Checks a user's schedule at count 0, since later counts may be traced."""
    if not isinstance(decay, RateSchedule):
        rate_at(decay, jnp.zeros([], jnp.int32))


def dynamic(decay: optax.ScalarOrSchedule, start_step: Scalar) -> RateSchedule:
    """TensorFlow's decay, `min(decay, (1 + x) / (10 + x))`, as a rate of `1 - decay`.

    x is the number of the update, minus `start_step`.
    """
    if not callable(decay):
        _checks.number("decay", decay, 0, 1)

    def rate(count: jax.Array) -> jax.Array:
        # `count` is 0 at the first averaged update. That is update `start_step`, or
        # update 1 if `start_step` is 0.
        x = count + jnp.where(start_step == 0, 1, 0)
        return jnp.maximum(rate_at(decay, count.astype(int)), 9 / (10 + x))

    return RateSchedule(rate)

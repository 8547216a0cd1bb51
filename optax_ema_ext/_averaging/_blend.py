"""`average + rate * (value - average)`, rounded so that small steps are not lost.

Rounding to nearest drops every step under half a unit in the last place (ulp), and
the average stalls. Here a step of x ulp moves it by one ulp in a fraction x of the
samples: those whose `dither`, a scalar spread evenly over (0, 1], is below x.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

_GOLDEN_RATIO_STEP = 0x9E3779B9  # 2**32 divided by the golden ratio.
_BFLOAT16_NAN = 0x7FC0
_HALF_A_BFLOAT16_ULP = 0x8000  # In the bits of a float32.


class Sample(NamedTuple):
    """The scalars that the blends of all leaves share."""

    rate: jax.Array
    gain: jax.Array  # 0.5 / dither
    is_copy: jax.Array  # rate == 1


def sample_for(rate: jax.Array, number: jax.Array) -> Sample:
    """The shared scalars for the sample with this `number`, which sets the dither."""
    # The golden-ratio sequence needs no key, so replicas and resumed runs agree.
    bits = number * jnp.uint32(_GOLDEN_RATIO_STEP)
    dither = (bits | 1).astype(jnp.float32) * 2.0**-32
    # XLA fuses cheap scalar code into every leaf's loop, and compiles each copy. It
    # does not duplicate a division, so divide by a 1 that it cannot constant-fold. This
    # affects only compile time; a test counts the compiled operations.
    rate = rate / jnp.sign(dither).astype(rate.dtype)
    return Sample(rate, 0.5 / dither, rate == 1)


@jax.jit  # Leaves of one shape are then traced once.
def blend(average: jax.Array, value: jax.Array, sample: Sample) -> jax.Array:
    """Moves `average` towards `value`, and keeps its dtype.

    As in the formulas of `ema_params`, `a` is the average and `p` is the weight.
    """
    chex.assert_equal_shape([average, value])
    if jnp.iscomplexobj(average):
        return lax.complex(
            blend(average.real, value.real, sample),
            blend(average.imag, value.imag, sample),
        )
    stored = average.dtype
    work = jnp.promote_types(stored, jnp.float32)
    a = average.astype(work)
    p = value.astype(work)
    if value.dtype == jnp.bfloat16:  # XLA may not have rounded it yet.
        p = lax.reduce_precision(p, exponent_bits=8, mantissa_bits=7)

    step = sample.rate.astype(work) * (p - a)
    nearest = _rounded(a + step, stored)
    # `push` is the rounding error, scaled so that it exceeds half an ulp (and changes
    # the result) exactly when the error exceeds `dither` ulp. The cap is between 0.6
    # and 1.2 ulp, so the result moves by one ulp at most.
    # Plain additive noise would be cheaper, but cannot climb past a power of two.
    push = (step - (nearest - a)) * sample.gain.astype(work)
    cap = _magnitude(nearest, stored) * (0.6 * float(jnp.finfo(stored).eps))
    push = lax.select(push > cap, cap, push)  # Faster on CPU than jnp.clip.
    floor = -cap
    push = lax.select(push < floor, floor, push)
    new = nearest + push

    # `new` is NaN if either input is not finite. Copying `p` then makes the average
    # follow a non-finite weight, and restart from the next finite one.
    takes_value = (p == a) | sample.is_copy | (new != new)
    new = lax.select(takes_value, p, new)
    if stored == jnp.bfloat16:
        return lax.bitcast_convert_type(_top_half(new).astype(jnp.uint16), stored)
    return new.astype(stored)


def _top_half(x: jax.Array) -> jax.Array:
    """The bits of the bfloat16 nearest a float32. On CPU, a cast is far slower."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    is_nan = x != x
    return jnp.where(is_nan, _BFLOAT16_NAN, (bits + _HALF_A_BFLOAT16_ULP) >> 16)


def _rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The nearest number of `dtype`. XLA would remove a cast there and back."""
    if x.dtype == dtype:
        return x
    if dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(_top_half(x) << 16, jnp.float32)
    info = jnp.finfo(jnp.float16)
    normal = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=info.nmant)
    unit = float(info.smallest_subnormal)
    is_subnormal = jnp.abs(x) < float(info.tiny)
    return jnp.where(is_subnormal, jnp.rint(x / unit) * unit, normal)


def _magnitude(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The size that an ulp is proportional to. Only float16's subnormals matter."""
    if dtype == jnp.float16:
        return jnp.maximum(jnp.abs(x), float(jnp.finfo(dtype).tiny))
    return jnp.abs(x)

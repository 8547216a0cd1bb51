"""`average + rate * (value - average)`, rounded so that small steps are not lost.

Rounding to nearest drops every step under half a unit in the last place (ulp), and
the average stalls. Here a step of x ulp moves it by one ulp in a fraction x of the
samples: those whose `dither`, a scalar spread evenly over (0, 1], is below x.
"""

from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax


def dither_for(sample: jax.Array) -> jax.Array:
    """The golden-ratio sequence. It needs no key, so replicas and resumes agree."""
    bits = sample * jnp.uint32(0x9E3779B9)
    return (bits | 1).astype(jnp.float32) * 2.0**-32


@jax.jit  # Leaves of one shape are then traced once.
def blend(
    average: jax.Array, value: jax.Array, rate: jax.Array, dither: jax.Array
) -> jax.Array:
    """Moves `average` towards `value`, and keeps its dtype."""
    chex.assert_equal_shape([average, value])
    chex.assert_rank([rate, dither], 0)
    if jnp.iscomplexobj(average):
        return lax.complex(
            blend(average.real, value.real, rate, dither),
            blend(average.imag, value.imag, rate, dither),
        )
    narrow = average.dtype.itemsize < 4
    work = jnp.float32 if narrow else average.dtype
    a, p, rate, dither = (x.astype(work) for x in (average, value, rate, dither))
    if narrow:
        return _blend_narrow(a, p, rate, dither, average.dtype)
    step = rate * (p - a)
    nearest = a + step
    # What rounding dropped, scaled to pass half an ulp just when it exceeds `dither`
    # ulp. The cap is between 0.6 and 1.2 ulp, so the result moves by one at most.
    # Plain additive noise would be cheaper, but cannot climb past a power of two.
    push = (step - (nearest - a)) * (0.5 / dither)
    cap = jnp.abs(nearest) * (0.6 * float(jnp.finfo(work).eps))
    push = lax.select(push > cap, cap, push)  # Faster on CPU than jnp.clip.
    push = lax.select(push < (low := -cap), low, push)
    return _or_copy(nearest + push, a, p, rate)


def _or_copy(new: jax.Array, a: jax.Array, p: jax.Array, rate: jax.Array) -> jax.Array:
    """Keeps a frozen infinity, and makes a rate of 1 an exact copy."""
    return lax.select((p == a) | (rate == 1), p, new)


def _blend_narrow(
    a: jax.Array, p: jax.Array, rate: jax.Array, dither: jax.Array, dtype: Any
) -> jax.Array:
    """Blends in float32, adds a fraction of a 16-bit ulp, and truncates."""
    info = jnp.finfo(dtype)
    dropped = 23 - info.nmant
    # A rate too small to register even in float32 is applied larger, less often.
    boost = jnp.maximum(1, 2.0 ** (4 - dropped) / jnp.maximum(rate, 1e-30))
    dither = jnp.where(rate == 1, 0.5, dither * boost)
    rate = jnp.where(dither <= 1, rate * boost, 0)
    # In whole float32 ulps, so the sum below is exact; never 0, as 0 * inf is NaN.
    noise = jnp.clip(jnp.floor(dither * 2**dropped), 0.25, 2**dropped - 1) * 2.0**-23

    new = _or_copy(a + rate * (p - a), a, p, rate)
    if dtype == jnp.bfloat16:
        bits = _bits(new + _keep_bits(new, 0) * noise) >> 16
        return lax.bitcast_convert_type(bits.astype(jnp.uint16), dtype)
    # float16's subnormals are spaced like its lowest normal numbers: round there.
    tiny = float(info.tiny)
    shift = jnp.copysign(jnp.where(jnp.abs(new) < tiny, tiny, 0), new)
    new += shift
    new = _keep_bits(new + _keep_bits(new, 0) * noise, info.nmant)
    return jnp.copysign(new - shift, new).astype(dtype)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _keep_bits(x: jax.Array, count: int) -> jax.Array:
    """Truncates the mantissa of a float32 to `count` bits."""
    mask = jnp.uint32(2**32 - 2 ** (23 - count))
    return lax.bitcast_convert_type(_bits(x) & mask, jnp.float32)

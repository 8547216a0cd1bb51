"""Checks on arguments. The range of a traced value cannot be checked."""

import math
import numbers
import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema_ext._tree import _arrays

_FLOAT32_BYTES = 4


def number(
    name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False
) -> None:
    """Requires a finite scalar in [low, high], or in (low, high] if `above`."""
    opening = "(" if above else "["
    closing = ")" if high == math.inf else "]"
    allowed = f"{opening}{low:g}, {high:g}{closing}"
    is_array = _arrays.is_array(value)
    is_scalar = value.shape == () if is_array else isinstance(value, numbers.Real)
    if not is_scalar:
        raise TypeError(f"`{name}` must be a number in {allowed}; got {_shown(value)}.")
    is_float_array = is_array and jnp.issubdtype(value.dtype, jnp.floating)
    if is_float_array and value.itemsize < _FLOAT32_BYTES:
        raise ValueError(
            f"`{name}` arrived as {value.dtype}, which is too coarse: bfloat16 rounds "
            "0.999 to 1. Pass float32; with optax.inject_hyperparams, set "
            "hyperparam_dtype=jnp.float32 and wrap the averager alone."
        )
    if _arrays.is_traced(value):
        return
    scalar = float(value)
    in_range = low < scalar <= high if above else low <= scalar <= high
    if not (math.isfinite(scalar) and in_range):
        raise ValueError(f"`{name}` must be in {allowed}; got {value}.")


def integer(name: str, value: Any, low: int, shape: tuple[int, ...] = ()) -> None:
    """Requires an integer from `low` up to the largest int32, or a `shape` of them."""
    rule = f"`{name}` must be an integer in [{low}, 2**31)"
    if _arrays.is_array(value):
        is_integer = jnp.issubdtype(value.dtype, jnp.integer)
        if value.shape not in ((), shape) or not is_integer:
            raise TypeError(f"{rule}; got {_shown(value)}.")
    elif isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{rule}; got {_shown(value)}.")
    if _arrays.is_traced(value):
        return
    for element in np.asarray(value).ravel().tolist():
        if not low <= element < 2**31:
            raise ValueError(f"{rule}; got {element}.")


def _shown(value: Any) -> str:
    """Describes a value in one line. The repr of an array may have many lines."""
    if _arrays.is_array(value):
        return f"an array of {value.dtype} with the shape {value.shape}"
    return " ".join(reprlib.repr(value).split())


def storage(argument: str, dtype: Any) -> None:
    """Requires None, or a floating-point dtype that JAX can hold."""
    if dtype is None:
        return
    if _arrays.is_array(dtype):
        raise TypeError(
            f"`{argument}` must be a dtype; got an array. Under "
            "optax.inject_hyperparams, list it in static_args."
        )
    name = np.dtype(dtype).name
    if name not in ("bfloat16", "float16", "float32", "float64"):
        raise ValueError(
            f"`{argument}` must be None, bfloat16, float16, float32 or float64; "
            f"got {name}."
        )
    if jax.dtypes.canonicalize_dtype(dtype).name != name:
        raise ValueError(
            f"{argument}=float64 needs 64-bit mode. Call "
            "jax.config.update('jax_enable_x64', True) first, or use float32."
        )

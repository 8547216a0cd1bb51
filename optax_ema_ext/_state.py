"""The averager's state. Checkpoints hold its fields, and pickles name this module."""

from typing import Any, NamedTuple

import jax

DEFAULT_NAME = "ema"
# Without a prefix, `optax.tree.get(state, "count")` would find an average of that name.
NAME_PREFIX = "named_"


class EmaState(NamedTuple):
    """State of every averager. The field names are the stored format.

    Attributes:
      ema_step: The number of updates, as uint32. After 2**32 - 1 it wraps to 2**31.
      ema_decay: The latest per-step decay; 0 before averaging starts.
      ema_pending: The sum of the log decays since the last sample. Right after
        `set_ema` imports weights it is 1, which means unknown.
      ema_total: The sum of the log decays up to the last sample.
      ema_total_error: The rounding error of `ema_total` (Kahan summation).
      ema_average: `{"named_" + name: tree}`. The tree mirrors the parameters,
        with `optax.MaskedNode` at the leaves that have no average.

    Examples:
      >>> state = oe.ema_params().init({"w": jnp.ones(2, jnp.bfloat16)})
      >>> state.ema_average["named_ema"]["w"].nbytes  # It is stored in float32.
      8
    """

    ema_step: jax.Array
    ema_decay: jax.Array
    ema_pending: jax.Array
    ema_total: jax.Array
    ema_total_error: jax.Array
    ema_average: dict[str, Any]


COUNTERS = EmaState._fields[:-1]  # Every field but `ema_average`.


class SwappedState(NamedTuple):
    """An untouched `EmaState`, and the live weights that its average displaced."""

    ema_parked: EmaState
    ema_live: Any


def swapped_error(action: str) -> ValueError:
    """The error for an `action`, such as "update", that a swapped state refuses."""
    return ValueError(
        f"Cannot {action} while the averaged weights are swapped in. Call "
        "swap_ema again, or leave the use_ema block, first."
    )

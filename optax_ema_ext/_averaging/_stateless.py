"""An average that the program keeps itself, in a field beside the optimizer's state."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema_ext._arguments import _checks, _decay
from optax_ema_ext._averaging import _counters, _kernel
from optax_ema_ext._tree import _arrays, _graphs, _memory, _overlay, _paths, _selectors
from optax_ema_ext._tree._paths import Leaf
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Tree


def update_ema(
    average: Tree,
    params: Tree,
    decay: optax.ScalarOrSchedule = 0.999,
    *,
    step: int | jax.Array,
    start_step: int = 0,
    every: int = 1,
    mask: _selectors.Mask = None,
) -> Tree:
    """Moves an average that you keep yourself towards the weights.

        new = d * average + (1 - d) * params

    It keeps no state, so a checkpoint that has the average in a field of its own stays
    as it is. In float32, it equals `ema_params(decay, debias=False)` bit for bit.

    Args:
      average: The average so far: any pytree, an NNX State or an NNX Module. Start it
        as a copy of the weights, in float32.
      params: The weights after this update. They are paired with `average` by path.
      decay: d, in [0, 1]; or a schedule, whose count is 0 at the first update that is
        averaged.
      step: The number of this update, from 1. It may be traced. A step of 0 copies
        `params`, so add 1 to a count that starts at 0.
      start_step: The first update to average. Earlier ones copy `params`.
      every: With `every=k`, only every k-th update is sampled, with the product of the
        k decays. Call this function on every update all the same.
      mask: The leaves to average, as in `ema_params`.

    Returns:
      The new average, with the structure, dtypes and sharding of `average`. Leaves that
      are not averaged, such as integers, keys and masked ones, are copies of those in
      `params`, but Python bools stay. A Module is not changed in place.

    Examples:
      >>> average, params = {"w": jnp.zeros(())}, {"w": jnp.ones(())}
      >>> for step in (1, 2):
      ...     average = oe.update_ema(average, params, 0.5, step=step)
      >>> float(average["w"])
      0.75
    """
    number = _graphs.value_of(step)
    _checks.integer("step", number, 0)
    if not _arrays.is_traced(number):  # It may be on other devices than the average.
        number = int(number)
    _kernel.check_options(decay, start_step, every)
    _decay.check_start(decay)

    leaves = _paths.leaves(_overlay.state(average))
    values = _overlay.values_like(params, leaves)
    _require_alike({leaf.key: leaf.value for leaf in leaves}, values)
    selected = _selectors.averaged_keys(mask, _overlay.state(params))
    averages = {
        leaf.key: leaf.value
        for leaf in leaves
        if leaf.key in selected and _arrays.is_weight(leaf.value)
    }
    _require_averaged(averages, values)
    if mask is None:
        _require_no_float_moves(leaves, values)

    new = _blended(averages, values, number, decay, start_step, every)

    def choose(leaf: Leaf) -> Any:
        if leaf.key in new:
            return new[leaf.key]
        if _arrays.is_gap(leaf.value) or isinstance(leaf.value, bool):
            return leaf.value  # A Python bool is a mode, such as Equinox's `inference`.
        return _copy(values[leaf.key], like=leaf.value)

    return _overlay.map_leaves(choose, average)


def _blended(
    averages: Mapping[Key, jax.Array],
    values: Mapping[Key, Any],
    step: int | jax.Array,
    decay: optax.ScalarOrSchedule,
    start_step: int,
    every: int,
) -> dict[Key, jax.Array]:
    """The averages after update `step`, by path. Each stays in the memory it is in."""
    arrays = list(averages.values())
    on_host = tuple(map(_memory.on_host, arrays))
    if any(on_host):
        _memory.require_offload()
    dtype = _counters.dtype_for(arrays)
    rate, sample = _counters.without_state(step, decay, start_step, every, dtype)
    blended = _kernel.blend_all(
        arrays,
        [_memory.beside(values[key], array) for key, array in averages.items()],
        rate,
        sample,
        sparse=_kernel.is_sparse(every),
        may_hold=_kernel.may_hold(decay),
        on_host=on_host,
    )
    return dict(zip(averages, blended, strict=True))


def _copy(value: Any, like: Any) -> Any:
    """Copies a leaf that is not averaged. `value` or `like` may be a Python number."""
    if not _arrays.is_array(like):
        like = value
    elif not _arrays.is_array(value):
        value = np.asarray(value)
    return _memory.copy_like(value, like)


def _kind(value: Any) -> str:
    """What must be the same in a leaf of the average and in its weight."""
    if not _arrays.is_weight(value):
        return "not a floating-point array"
    return "complex" if jnp.iscomplexobj(value) else "a floating-point array"


def _require_alike(stored: Mapping[Key, Any], values: Mapping[Key, Any]) -> None:
    """Raises unless the trees match. A gap in `stored` stands for any subtree."""
    gaps = {key for key, leaf in stored.items() if _arrays.is_gap(leaf)}
    present = {key for key, leaf in values.items() if not _arrays.is_gap(leaf)}
    only_stored = [key for key in stored if key not in gaps and key not in present]
    only_live = [
        key
        for key in values
        if key in present and key not in stored and _keys.covering(gaps, key) is None
    ]
    differences = ""
    if only_stored:
        differences += f"Only `average` has {_messages.listing(only_stored)}. "
    if only_live:
        differences += f"Only `params` has {_messages.listing(only_live)}. "
    if differences:
        raise ValueError(
            f"The trees differ. {differences}Pass the average first, and then "
            "weights with the same paths."
        )
    for key, leaf in stored.items():
        if key not in gaps:
            _require_same_form(_keys.spell(key), leaf, values[key])


def _require_same_form(path: str, stored: Any, value: Any) -> None:
    """Raises unless a leaf of the average has the kind and the shape of its weight."""
    if _kind(stored) != _kind(value):
        raise TypeError(
            f"{path!r} is {_kind(stored)} in `average`, and {_kind(value)} in "
            "`params`. Start the average as a copy of the weights."
        )
    stored_shape = getattr(stored, "shape", ())
    live_shape = getattr(value, "shape", ())
    if stored_shape != live_shape:
        raise ValueError(
            f"{path!r} has the shape {stored_shape} in `average`, and {live_shape} in "
            "`params`. Pass two trees of one model, both stacked or neither."
        )


def _require_no_float_moves(leaves: Sequence[Leaf], values: Mapping[Key, Any]) -> None:
    """Raises if a Python float in the average differs from its value in the weights.

    Such a float would be copied here, but averaged under jit.
    """
    for leaf in leaves:
        if type(leaf.value) is float and leaf.value != values[leaf.key]:
            raise TypeError(
                f"{_keys.spell(leaf.key)!r} is a Python float, and only arrays are "
                "averaged. Make it an array in both trees, or put None there in "
                "`average`."
            )


def _require_averaged(averages: Mapping[Key, Any], values: Mapping[Key, Any]) -> None:
    """Raises if the weights have no average, or if an average is under 16 bits wide."""
    if not averages and any(map(_arrays.is_weight, values.values())):
        raise ValueError(
            "`average` holds no array to average. Start it as a copy of the weights: "
            "jax.tree.map(jnp.copy, params)."
        )
    for key, array in averages.items():
        if array.dtype.itemsize < 2:
            raise TypeError(
                f"The average {_keys.spell(key)!r} is {array.dtype}, which is too "
                "coarse. Keep it in float32, or leave it out with `mask`."
            )

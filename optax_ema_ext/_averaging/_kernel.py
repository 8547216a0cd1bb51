"""The one averaging transformation. Every scheme is this with its own schedule."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import DTypeLike

from optax_ema_ext import _state
from optax_ema_ext._arguments import _checks, _decay
from optax_ema_ext._averaging import _blend, _counters
from optax_ema_ext._state import EmaState
from optax_ema_ext._tree import (
    _arrays,
    _memory,
    _paths,
    _releases,
    _requirements,
    _selectors,
)
from optax_ema_ext._tree._paths import Leaf
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Tree

_FLOAT32_BYTES = 4


def averager(
    decay: optax.ScalarOrSchedule,
    *,
    debias: bool = False,
    start_step: int = 0,
    every: int = 1,
    mask: _selectors.Mask = None,
    accumulator_dtype: DTypeLike | None = None,
    offload: bool = False,
    name: str = _state.DEFAULT_NAME,
    zero_start: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """See `ema_params`. `zero_start` starts from zeros, as some libraries do."""
    check_options(decay, start_step, every)
    _checks.storage("accumulator_dtype", accumulator_dtype)
    if not isinstance(name, str) or not name:
        raise ValueError(f"`name` must be a non-empty string; got {name!r}.")
    slot = _state.NAME_PREFIX + name

    def init(params: optax.Params) -> EmaState:
        if offload:
            _memory.require_offload()
        _decay.check_start(decay)
        keys = _selectors.averaged_keys(mask, params)

        def start(leaf: Leaf) -> Any:
            if leaf.key not in keys:
                return optax.MaskedNode()
            dtype = _storage_dtype(leaf.value.dtype, accumulator_dtype)
            average = jnp.array(leaf.value, dtype, copy=True)
            if zero_start:  # Unlike zeros_like, this keeps the sharding under jit.
                average = jnp.where(jnp.isnan(average), average, 0)
            return _memory.move(average, host=offload)

        tree = _paths.map_leaves(start, params)
        dtype = _counters.dtype_for(jax.tree.leaves(tree))
        return EmaState(
            ema_decay=jnp.zeros([], dtype),
            ema_pending=jnp.zeros([], dtype),
            ema_total=jnp.zeros([], dtype),
            ema_total_error=jnp.zeros([], dtype),
            ema_step=jnp.zeros([], jnp.uint32),
            ema_average={slot: tree},
        )

    def update(
        updates: Any, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, EmaState]:
        del extra_args
        tree = _stored_tree(state, slot)
        averages, values = _pair(tree, params, updates, mask)
        state, rate, number = _counters.advance(state, decay, debias, start_step, every)
        arrays = list(averages.values())
        to_host = _goes_to_host(arrays, offload)
        blended = blend_all(
            arrays,
            values,
            rate,
            number,
            sparse=is_sparse(every),
            may_hold=may_hold(decay),
            on_host=(to_host,) * len(arrays),
        )
        new = dict(zip(averages, blended, strict=True))
        tree = _paths.map_leaves(lambda leaf: new.get(leaf.key, leaf.value), tree)
        return updates, state._replace(ema_average={slot: tree})

    return optax.GradientTransformationExtraArgs(init, update)


def check_options(decay: optax.ScalarOrSchedule, start_step: int, every: int) -> None:
    """Checks the options that `update_ema` shares with the averagers."""
    if not callable(decay):
        _checks.number("decay", decay, 0, 1)
    _checks.integer("start_step", start_step, 0)
    _checks.integer("every", every, 1)


def is_sparse(every: int) -> bool:
    """Whether some updates may take no sample."""
    return _arrays.is_traced(every) or int(every) > 1


def may_hold(decay: optax.ScalarOrSchedule) -> bool:
    """Whether the decay may be 1, which leaves the average as it is."""
    return not (isinstance(decay, float) and decay < 1)


def _goes_to_host(averages: list[jax.Array], offload: bool) -> bool:
    """Whether the new averages go to host memory. Under jit, they stay where they are.

    If they moved, JAX would reuse a donated device buffer for a host result (or the
    reverse), and XLA would fail to compile, or crash.
    """
    first = averages[0] if averages else None
    if not _arrays.is_traced(first) or _memory.on_host(first) == offload:
        return offload
    memory = "device" if offload else "host"
    _messages.warn(
        f"This averager has offload={offload}, but its state is in "
        f"{memory} memory, and under jit it stays there. "
        "Restore it with tx.init(params) as the target, or move it by calling "
        "oe.set_ema(tx.init(params), state) outside jit."
    )
    return not offload


@functools.partial(jax.jit, static_argnames=("sparse", "may_hold", "on_host"))
def blend_all(
    averages: list[jax.Array],
    values: list[jax.Array],
    rate: jax.Array,
    number: jax.Array,
    *,
    sparse: bool,
    may_hold: bool,
    on_host: tuple[bool, ...],
) -> list[jax.Array]:
    """Moves each average towards its value, and returns the new averages.

    Args:
      averages: The averages so far.
      values: The weight that belongs to each average.
      rate: The share of the way to move: 0 holds the averages, and 1 copies `values`.
      number: The number of this sample, which sets the dither of the rounding.
      sparse: Whether some updates may take no sample; see `is_sparse`.
      may_hold: Whether the decay may be 1; see the function of that name.
      on_host: For each new average, whether it goes to host memory.
    """
    sample = _blend.sample_for(rate, number)
    values = _as_stored(values)

    def blend(averages: list[jax.Array]) -> list[jax.Array]:
        results = []
        for average, value, host in zip(averages, values, on_host, strict=True):
            if host and results:
                # Without the barrier, XLA copies all leaves to the device at once.
                results[-1], average = _releases.barrier((results[-1], average))
            average = _memory.move(average, host=False)
            new = _blend.blend(average, _memory.sharded_as(value, average), sample)
            if may_hold and not sparse:  # At rate 0, even a NaN weight changes nothing.
                new = jnp.where(sample.rate == 0, average, new)
            results.append(_memory.move(new, host=host))
        return results

    def hold(averages: list[jax.Array]) -> list[jax.Array]:
        pairs = zip(averages, on_host, strict=True)
        return [_memory.move(average, host=host) for average, host in pairs]

    def on_cpu(averages: list[jax.Array]) -> list[jax.Array]:
        is_due = sample.rate != 0
        return lax.cond(is_due, lambda: blend(averages), lambda: hold(averages))

    def elsewhere(averages: list[jax.Array]) -> list[jax.Array]:
        return lax.cond(sample.rate == 0, hold, blend, averages)

    if not sparse:
        return blend(averages)
    # The two forms give the same result. On the wrong platform, each makes XLA copy the
    # averages, which is slower.
    return _releases.per_platform(averages, cpu=on_cpu, default=elsewhere)


def _as_stored(values: list[jax.Array]) -> list[jax.Array]:
    """Forces XLA to round 16-bit weights, instead of passing on a float32 intermediate.

    Otherwise the average would be of values that the model never had.
    """
    if all(value.itemsize >= _FLOAT32_BYTES for value in values):
        return values
    # A barrier splits a GPU's kernel in two, so there `blend` rounds bfloat16 itself.
    return _releases.per_platform(
        values,
        cpu=lambda arrays: _fenced(arrays, except_dtype=None),
        default=lambda arrays: _fenced(arrays, except_dtype="bfloat16"),
    )


def _fenced(values: list[jax.Array], except_dtype: str | None) -> list[jax.Array]:
    """Puts a barrier after each value that is narrower than float32."""
    fenced = []
    for value in values:
        if value.itemsize < _FLOAT32_BYTES and value.dtype.name != except_dtype:
            value = _releases.barrier(value)
        fenced.append(value)
    return fenced


def _storage_dtype(dtype: Any, requested: DTypeLike | None) -> Any:
    """The dtype of a weight's average, given its `dtype` and `accumulator_dtype`."""
    wide = jnp.finfo(dtype if requested is None else requested).bits == 64
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return jax.dtypes.canonicalize_dtype(jnp.complex128 if wide else jnp.complex64)
    if requested is None:
        return jax.dtypes.canonicalize_dtype(jnp.float64 if wide else jnp.float32)
    return requested


def _stored_tree(state: Any, slot: str) -> Tree:
    """The tree of averages under `slot`. Raises if `state` is not that averager's."""
    if isinstance(state, _state.SwappedState):
        raise _state.swapped_error("update")
    if not isinstance(state, EmaState):
        raise TypeError(
            f"Expected an averager's state; got a {type(state).__name__}. Pass the "
            "result of this transformation's init, or restore into that as the target."
        )
    if slot not in state.ema_average:
        (held_slot,) = state.ema_average
        held = held_slot.removeprefix(_state.NAME_PREFIX)
        wanted = slot.removeprefix(_state.NAME_PREFIX)
        raise ValueError(
            f"This state holds the average {held!r}, not {wanted!r}. Use the name it "
            "was made with."
        )
    return state.ema_average[slot]


def _pair(
    tree: Tree, params: Tree, updates: Tree, mask: _selectors.Mask
) -> tuple[dict[Key, jax.Array], list[jax.Array]]:
    """The averages by path, and the matching weights with `updates` applied."""
    if params is None:
        raise ValueError(
            "Averaging needs the weights. Call tx.update(updates, state, params)."
        )
    stored = _paths.by_key(tree)
    weights = _paths.by_key(params)
    steps = _paths.by_key(updates)
    _requirements.require_complete(stored)
    _requirements.require_complete(_selectors.newly_selected(mask, stored, weights))
    averages = {key: leaf for key, leaf in stored.items() if not _arrays.is_gap(leaf)}
    values = []
    for key, average in averages.items():
        _requirements.require_match(key, average, weights)
        values.append(_updated(weights[key], key, steps))
    _requirements.require_known(stored, weights)
    return averages, values


def _updated(weight: Any, key: Key, updates: Mapping[Key, Any]) -> jax.Array:
    """The weight at `key` with its update applied. A gap stands for no update."""
    covering = _keys.covering(updates, key)
    if covering is not None and _arrays.is_gap(updates[covering]):
        return weight
    if covering != key:
        raise ValueError(
            f"`updates` has no leaf {_keys.spell(key)!r}. Pass a tree like "
            "`params`, or None to average `params` as they are."
        )
    return jnp.asarray(optax.apply_updates(weight, updates[key]))

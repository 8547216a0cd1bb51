"""Results with the structure, dtypes and sharding of a user's tree."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema_ext._io import _heap, _sources
from optax_ema_ext._io._sources import Box, Spec
from optax_ema_ext._io._streaming import Shards
from optax_ema_ext._tree import _arrays, _boxes, _messages, _overlay
from optax_ema_ext._tree._paths import Key, Tree


def match(keys: Collection[Key], live: Mapping[Key, Any]) -> dict[Key, Key]:
    """The leaf of `live` that each stored path stands for, where there is one."""
    by_name = {_sources.dotted(key): key for key in live}
    known = {tuple(name.split(".")): key for name, key in by_name.items()}
    found = {}
    for key in keys:
        parts = tuple(_sources.dotted(key).split("."))
        place = key if key in live else known.get(_boxes.unboxed(parts, known))
        if place is not None and not _arrays.is_gap(live[place]):
            found[key] = place
    return found


def _box(index: tuple[slice, ...] | None, shape: tuple[int, ...]) -> Box:
    return tuple(x.indices(n)[:2] for x, n in zip(index or (), shape, strict=True))


def _is_prng_key(leaf: Any) -> bool:
    return _arrays.is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _spread(leaf: Any) -> jax.sharding.Sharding | None:
    """The leaf's sharding, if other processes hold some of it."""
    sharding = getattr(leaf, "sharding", None)
    if sharding is None or sharding.is_fully_addressable or _is_prng_key(leaf):
        return None
    return sharding


def _own_shards(sharding: jax.sharding.Sharding, shape: tuple[int, ...]) -> Shards:
    owners: dict[Box, set[int]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        owners.setdefault(_box(index, shape), set()).add(device.process_index)
    me = jax.process_index()
    return {box: me == min(x) for box, x in owners.items() if me in x}


class Like:
    """Lays stored arrays over a pytree or an NNX Module.

    Attributes:
      specs: What to compute for each stored path.
      shards: This process's parts of the leaves that are spread over several.
    """

    def __init__(
        self, like: Tree, stored: Mapping[Key, Spec], places: Mapping[Key, Key]
    ) -> None:
        self._like, self._live, self._places = like, _overlay.values(like), places
        self.specs: dict[Key, Spec] = {}
        self.shards: dict[Key, Shards] = {}
        for key, place in places.items():
            spec, leaf = stored[key], self._live[place]
            if _is_prng_key(leaf) or not _arrays.is_array(leaf):
                self.specs[key] = spec
                continue
            _messages.require_match(place, spec, self._live)
            if _arrays.is_weight(spec) and not _arrays.is_weight(leaf):
                raise ValueError(
                    f"{_messages.listing([place])} is stored as {spec.dtype}, and "
                    f"`like` has {leaf.dtype}. Give it a floating-point dtype."
                )
            self.specs[key] = Spec(spec.shape, leaf.dtype)
            if sharding := _spread(leaf):
                self.shards[key] = _own_shards(sharding, spec.shape)

    def build(
        self, result: dict[Key, dict[Box, np.ndarray]], texts: Mapping[Key, str]
    ) -> Tree:
        """A copy of the tree with these values. It empties `result` as it goes."""
        heap, values = _heap.Heap(), {}
        for key, place in self._places.items():
            value = self._value(result.pop(key, {}), self._live[place])
            # Each is copied to its devices now, so that its host memory can go.
            values[place] = jax.block_until_ready(value)
            heap.trim()
        values.update(texts)
        return _overlay.overlay(values, self._like, after_each=heap.trim)

    def _value(self, shards: dict[Box, np.ndarray], leaf: Any) -> Any:
        if sharding := _spread(leaf):
            return jax.make_array_from_callback(
                leaf.shape,
                sharding,
                lambda index: shards[_box(index, leaf.shape)],
                leaf.dtype,
            )
        (array,) = shards.values()
        if _is_prng_key(leaf):
            kinds = []  # Only tracing shows the kind of an abstract key.
            jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), leaf)
            return jax.random.wrap_key_data(jnp.asarray(array), impl=kinds[0])
        return array if _arrays.is_array(leaf) or array.ndim else array.item()

"""Results in memory, with the structure, dtypes and sharding of a user's tree."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema_ext._checkpoints.engine import _heap
from optax_ema_ext._checkpoints.engine._tasks import Shards
from optax_ema_ext._checkpoints.stored import _names, _regions
from optax_ema_ext._checkpoints.stored._contents import Sink
from optax_ema_ext._checkpoints.stored._leaves import Spec
from optax_ema_ext._checkpoints.stored._regions import Box
from optax_ema_ext._tree import _arrays, _matching, _memory, _overlay, _paths
from optax_ema_ext._tree._matching import Rename
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Tree


class Memory(Sink):
    """The sink that keeps a result in host memory.

    Attributes:
      arrays: For each leaf, this process's shards of it.
    """

    def __init__(self, specs: Mapping[Key, Spec], shards: Mapping[Key, Shards]) -> None:
        self.wanted = list(specs)
        self.arrays: dict[Key, dict[Box, np.ndarray]] = {}
        for key, spec in specs.items():
            self.arrays[key] = {}
            for box in shards.get(key, [_regions.whole(spec.shape)]):
                self.arrays[key][box] = np.empty(_regions.extent(box), spec.dtype)

    def write(self, key: Key, box: Box, array: np.ndarray) -> None:
        for shard, target in self.arrays[key].items():
            if _regions.contains(shard, box):
                target[_regions.slices(box, shard)] = array

    def whole(self) -> dict[Key, np.ndarray]:
        """The leaves of a result that has no shards."""
        return {key: next(iter(x.values())) for key, x in sorted(self.arrays.items())}


def renamed(keys: Iterable[Key], rename: Rename) -> dict[Key, Key]:
    """Maps stored paths to new ones, as `set_ema` does. Dropped paths are left out."""
    keys = list(keys)
    if rename is None:
        return {key: key for key in keys}
    # A checkpoint shows NNX's boxes as "value", and a user's paths do not have that.
    is_boxed = all(_keys.bare(key) != key for key in keys)
    names = {key: _keys.bare(key) if is_boxed else key for key in keys}
    if isinstance(rename, Mapping):  # Its entries may have dots where the names do.
        names = {key: _names.parts(name) for key, name in names.items()}
        rename = {k.replace(".", "/"): x for k, x in rename.items()}
    move = _matching.renamer(rename, list(map(_keys.spell, names.values())))
    origins: dict[Key, Key] = {}  # The stored path for each new path.
    for key, name in names.items():
        spelling = _keys.spell(name)
        moved = move(spelling)
        if moved is None:
            continue
        if moved == spelling:
            new = key
        elif is_boxed:
            new = (*moved.split("/"), key[-1])
        else:
            new = tuple(moved.split("/"))
        if new in origins:
            raise ValueError(
                f"Both {_messages.listing([origins[new], key])} would go to "
                f"{moved!r}. Rename one, or drop it with None."
            )
        origins[new] = key
    return {key: new for new, key in origins.items()}


def _is_prng_key(leaf: Any) -> bool:
    return _arrays.is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _needs_a_value(leaf: Any) -> bool:
    """Whether a leaf should be filled. A concrete counter or key may keep its value."""
    is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
    return (is_abstract or _arrays.is_weight(leaf)) and leaf.size > 0


def has_shape(leaf: Any, spec: Spec) -> bool:
    """Whether a leaf of a user's tree can take a stored array."""
    stored_shape = spec.shape[:-1] if _is_prng_key(leaf) else spec.shape
    live_shape = leaf.shape if _arrays.is_array(leaf) else ()
    return stored_shape == live_shape


def _spread(leaf: Any) -> jax.sharding.Sharding | None:
    """The leaf's sharding, if other processes hold some of it."""
    sharding = _memory.sharding_of(leaf)
    if sharding is None or sharding.is_fully_addressable or _is_prng_key(leaf):
        return None
    return sharding


def _own_shards(sharding: jax.sharding.Sharding, shape: tuple[int, ...]) -> Shards:
    """This process's parts of an array, and whether it is the first to hold each."""
    holders: dict[Box, set[int]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        box = _regions.of_slices(index, shape)
        holders.setdefault(box, set()).add(device.process_index)
    this_process = jax.process_index()
    shards = {}
    for box, processes in holders.items():
        if this_process in processes:
            shards[box] = this_process == min(processes)
    return shards


class Like:
    """Lays stored arrays over a pytree or an NNX Module.

    Args:
      like: The user's tree.
      stored: The shape and dtype of each stored array.
      places: The leaf of `like` that each stored path fills.
      argument: The name under which the user passed `like`.

    Attributes:
      specs: What to compute for each stored path.
      shards: This process's parts of the leaves that several processes hold.
    """

    def __init__(
        self,
        like: Tree,
        stored: Mapping[Key, Spec],
        places: Mapping[Key, Key],
        argument: str = "like",
    ) -> None:
        self._like = like
        self._live = _overlay.values(like)
        self._places = places
        self._argument = argument
        self.specs: dict[Key, Spec] = {}
        self.shards: dict[Key, Shards] = {}
        for key in places.keys() & stored.keys():
            self._check(places[key], stored[key])
        for key, spec in stored.items():
            if key not in places:
                continue
            leaf = self._live[places[key]]
            if _arrays.is_array(leaf) and not _is_prng_key(leaf):
                self.specs[key] = Spec(spec.shape, np.dtype(leaf.dtype))
            else:
                self.specs[key] = spec
            sharding = _spread(leaf)
            if sharding:
                self.shards[key] = _own_shards(sharding, spec.shape)
        self._warn_of_unfilled()

    def _check(self, place: Key, spec: Spec) -> None:
        """Raises unless the user's leaf at `place` can take an array with this spec."""
        leaf = self._live[place]
        is_array = _arrays.is_array(leaf)
        if not has_shape(leaf, spec):
            has = f"the shape {leaf.shape}" if is_array else f"a {type(leaf).__name__}"
            raise ValueError(
                f"{_messages.listing([place])} is stored with the shape {spec.shape}, "
                f"and `{self._argument}` has {has} there. Pass a tree like the one "
                "that was saved, or drop that leaf with `rename`."
            )
        if is_array and spec.is_float and not _arrays.is_weight(leaf):
            raise ValueError(
                f"{_messages.listing([place])} is stored as {spec.dtype}, and "
                f"`{self._argument}` has {leaf.dtype}. Give it a floating-point dtype."
            )

    def _warn_of_unfilled(self) -> None:
        filled = set(self._places.values())
        unfilled = [
            leaf.key
            for leaf in _paths.leaves(_overlay.state(self._like))
            if leaf.key not in filled and _needs_a_value(leaf.value)
        ]
        if unfilled:
            _messages.warn(
                f"No stored value fills {len(unfilled)} of the arrays in "
                f"`{self._argument}`, so they stay as they are, even if that is random "
                f"or abstract: {_messages.listing(unfilled)}. If that is meant, as "
                "with LoRA or a mask, ignore oe.UnfilledWarning.",
                _messages.UnfilledWarning,
            )

    def build(self, result: Memory, texts: Mapping[Key, str]) -> Tree:
        """A copy of the tree with these values. It empties `result` as it goes."""
        heap = _heap.Heap()
        values = {self._places[k]: x for k, x in texts.items() if k in self._places}
        for key in self.specs:
            place = self._places[key]
            value = self._value(result.arrays.pop(key), self._live[place])
            # Each array is copied to its devices now, so that its host memory can go.
            values[place] = jax.block_until_ready(value)
            heap.trim()
        return _overlay.overlay(values, self._like, after_each=heap.trim)

    def _value(self, shards: dict[Box, np.ndarray], leaf: Any) -> Any:
        """The computed shards as a value of the same kind as the user's `leaf`."""
        sharding = _spread(leaf)
        if sharding:
            return jax.make_array_from_callback(
                leaf.shape,
                sharding,
                lambda index: shards[_regions.of_slices(index, leaf.shape)],
                leaf.dtype,
            )
        (array,) = shards.values()
        if _is_prng_key(leaf):
            kinds = []  # Only tracing shows the kind of an abstract key.
            jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), leaf)
            return jax.random.wrap_key_data(jnp.asarray(array), impl=kinds[0])
        return array if _arrays.is_array(leaf) else array.item()

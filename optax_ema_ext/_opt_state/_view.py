"""One view of an averager's state, whatever form it is in.

A state may be an `EmaState`, or the plain dicts that Orbax restores without a target.
It may be swapped, and one average may be spread over several multi_transform groups.
This module hides those differences, and returns dicts from path to array.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema_ext import _state
from optax_ema_ext._tree import (
    _arrays,
    _boxes,
    _graphs,
    _memory,
    _paths,
    _releases,
    _requirements,
)
from optax_ema_ext._tree._paths import Leaf
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Tree


def fields(node: Any) -> Mapping[Any, Any]:
    """The fields of a NamedTuple, or of the dict that a checkpoint made of one."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return node._asdict()  # pyright: ignore[reportAttributeAccessIssue]
    # An nnx.Dict is a Mapping too, but in Flax 0.12.0 a missing key breaks its `get`.
    if isinstance(node, Mapping) and not _graphs.is_module(node):
        return node
    return {}


def is_averager(node: Any) -> bool:
    """Whether `node` is the state of an averager, swapped or not.

    Two field names are checked, since a weight might happen to have one of them.
    """
    unswapped = fields(node).get("ema_parked", node)
    names = fields(unswapped)
    return "ema_step" in names and ("ema_decay" in names or "ema_average" in names)


def is_tracker(node: Any) -> bool:
    """Whether `node` is the state of `posthoc.track`."""
    return {"posthoc_step", "posthoc_every", "posthoc_origin"} <= fields(node).keys()


def trackers(opt_state: Any) -> list[Any]:
    """The states of `posthoc.track` in an optimizer's state, at any depth."""
    nodes = jax.tree.leaves(unwrap(opt_state), is_leaf=is_tracker)
    return [node for node in nodes if is_tracker(node)]


def _held(opt_state: Any) -> Tree:
    """The state that an `nnx.Optimizer` holds, or else `opt_state` itself."""
    return opt_state.opt_state if _graphs.is_optimizer(opt_state) else opt_state


def unwrap(opt_state: Any) -> Tree:
    """The state as a pytree, outside any `nnx.Optimizer`."""
    return _releases.as_pytree(_held(opt_state))


class Averager:
    """The state of one averager.

    Attributes:
      node: The state, as it was found.
      unswapped: The state without the wrapper that a swap adds.
      swapped: Whether the average is in the model, and the live weights are here.
      name: The average's name; empty if a checkpoint lost it.
    """

    def __init__(self, node: Any) -> None:
        self.node = node
        self.swapped = "ema_parked" in fields(node)
        self.unswapped = fields(node)["ema_parked"] if self.swapped else node
        self._fields = fields(self.unswapped)
        self._typed = isinstance(self.unswapped, _state.EmaState)
        # nnx.state drops the average of a group that has no leaves.
        named = self._fields.get("ema_average") or {_state.NAME_PREFIX: None}
        ((slot, self._tree),) = named.items()
        self.name: str = slot.removeprefix(_state.NAME_PREFIX)

    def scalar(self, field: str) -> jax.Array:
        """The array of one counter, outside any box."""
        return jax.tree.leaves(self._fields[field])[0]

    def stored(self) -> dict[Key, Any]:
        """The averages, by their paths in the state."""
        if self._typed:
            _requirements.require_complete(_paths.by_key(self._tree))
        return _paths.present(self._tree)

    def averages(self, live: Mapping[Key, Any]) -> dict[Key, Any]:
        """The averages, by the paths of the `live` weights that they belong to."""
        return self._by_live_path(self.stored(), live)

    def displaced(self, live: Mapping[Key, Any]) -> dict[Key, Any]:
        """The weights that a swap put aside, by their paths in `live`."""
        aside = _paths.present(fields(self.node)["ema_live"])
        return self._by_live_path(aside, live)

    def holding(self, live: Mapping[Key, Any]) -> _state.SwappedState:
        """The swapped state that has put the `live` weights aside."""

        def visit(leaf: Leaf) -> Any:
            if _arrays.is_gap(leaf.value):
                return leaf.value
            return live[self._locate(leaf.key, leaf.value, live)]

        return _state.SwappedState(self.unswapped, _paths.map_leaves(visit, self._tree))

    def counters(self) -> dict[str, jax.Array]:
        return {field: self.scalar(field) for field in _state.COUNTERS}

    def refilled(self, arrays: Mapping[Key, Any], counters: Mapping[str, Any]) -> Any:
        """The state with copies of `counters`, and of `arrays` by stored path."""

        def copy(leaf: Leaf) -> Any:
            if leaf.key not in arrays or _arrays.is_gap(leaf.value):
                return leaf.value
            return _memory.copy_like(arrays[leaf.key], leaf.value)

        def visit(path: tuple[Any, ...], node: Any) -> Any:
            if node is self._tree:
                return _paths.map_leaves(copy, node)
            counter = counters[str(_paths.plain(path[0]))]
            if np.shape(counter) != node.shape:  # The state is stacked, as over seeds.
                counter = jnp.broadcast_to(counter, node.shape)
            return _memory.copy_like(counter, node)

        return jax.tree_util.tree_map_with_path(
            visit, self.unswapped, is_leaf=lambda node: node is self._tree
        )

    def restarted(self, live: Mapping[Key, Any]) -> Any:
        """The state with a copy of `live` as its average, and its counters at 0."""
        arrays = {
            key: live[self._locate(key, average, live)]
            for key, average in self.stored().items()
        }
        return self.refilled(arrays, jax.tree.map(jnp.zeros_like, self.counters()))

    def layout(self) -> list[Leaf] | None:
        """All leaves, masked or not. None if a restore may have dropped masked ones."""
        return _paths.leaves(self._tree) if self._typed else None

    def bare_tree(self) -> Tree:
        """The tree of averages, without the Variables that nnx.Optimizer adds."""
        is_box = functools.partial(
            _boxes.is_optimizer_box, sample=self._fields["ema_step"]
        )

        def unbox(node: Any) -> Any:
            if not is_box(node):
                return node
            contents, _ = _paths.children(node)
            return contents[0]

        return jax.tree.map(unbox, self._tree, is_leaf=is_box)

    def _by_live_path(
        self, arrays: Mapping[Key, Any], live: Mapping[Key, Any]
    ) -> dict[Key, Any]:
        """`arrays`, by their paths in `live` instead of their paths in the state."""
        return {self._locate(key, array, live): array for key, array in arrays.items()}

    def _locate(self, key: Key, array: Any, live: Mapping[Key, Any]) -> Key:
        """The path in `live` of the weight that a stored array belongs to, checked."""
        if not self._typed:
            key = _keys.unboxed(key, live)
        _requirements.require_match(key, array, live)
        return key


def averagers(opt_state: Any) -> list[Averager]:
    """The averagers in an optimizer's state, at any depth."""
    nodes = jax.tree.leaves(unwrap(opt_state), is_leaf=is_averager)
    return [Averager(node) for node in nodes if is_averager(node)]


def names(opt_state: Any) -> list[str]:
    """The names of the averages in an optimizer's state, sorted."""
    return sorted({averager.name for averager in averagers(opt_state)} - {""})


def require_unswapped(parts: list[Averager], action: str) -> None:
    """Raises an error that names `action` if any of the averagers is swapped."""
    if any(averager.swapped for averager in parts):
        raise _state.swapped_error(action)


class Average:
    """The averagers of one name in a state: one, or one for each group of leaves.

    Attributes:
      opt_state: The state that they are in, outside any `nnx.Optimizer`.
      name: Their name.
      parts: The averagers.
      keys: The paths that they hold, as the state spells them.
    """

    def __init__(self, opt_state: Any, name: str | None) -> None:
        self._held = _held(opt_state)
        self.opt_state = unwrap(opt_state)
        candidates = averagers(self.opt_state)
        if not candidates:
            raise ValueError(
                f"Found no averager in this {type(opt_state).__name__}. Pass the "
                "optimizer's state first, and end its chain with oe.ema_params(...). "
                "(optax.ema smooths updates; it does not average weights.)"
            )
        known = names(opt_state)
        if name is None:
            name = known[0] if len(known) == 1 else _state.DEFAULT_NAME
        self.name = name
        self.parts = [averager for averager in candidates if averager.name == name]
        if known and not self.parts:
            raise ValueError(
                f"No average is named {name!r}. Pass name= one of {known}."
            )
        self.keys = _disjoint_keys(self.parts, name)
        if not self.keys:
            raise ValueError(
                f"The average {name!r} holds no leaf. Check its `mask`, and any "
                "optax.masked or multi_transform around it. Only floating-point "
                "arrays are averaged, not Python numbers."
            )

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes that vmap or pmap gave every array of the state."""
        return self.parts[0].scalar("ema_step").shape

    def stored(self) -> dict[Key, Any]:
        """The averages, by their paths in the state."""
        stored = {}
        for part in self.parts:
            stored |= part.stored()
        return stored

    def arrays(self, live: Mapping[Key, Any]) -> dict[Key, Any]:
        """The averages, by the paths of the `live` weights that they belong to."""
        arrays = {}
        for part in self.parts:
            arrays |= part.averages(live)
        return arrays

    def displaced(self, live: Mapping[Key, Any]) -> dict[Key, Any]:
        """The weights that a swap put aside, by their paths in `live`."""
        weights = {}
        for part in self.parts:
            weights |= part.displaced(live)
        return weights

    def tree(self) -> Tree:
        """The averages as one tree, with None at the leaves that have none."""
        tree = functools.reduce(_union, [part.bare_tree() for part in self.parts])
        tree = _paths.map_leaves(
            lambda leaf: None if _arrays.is_gap(leaf.value) else leaf.value, tree
        )
        return _graphs.without_none(tree) if _graphs.is_state(tree) else tree

    def replace(self, fn: Callable[[Averager], Any]) -> Tree:
        """A copy of the optimizer's state with `fn(part)` in place of each part."""

        def visit(node: Any) -> Any:
            if not is_averager(node):
                return node
            averager = Averager(node)
            return fn(averager) if averager.name == self.name else node

        new = jax.tree.map(visit, self.opt_state, is_leaf=is_averager)
        return _releases.undo_as_pytree(new, self._held)


def _disjoint_keys(parts: list[Averager], name: str) -> set[Key]:
    """The paths that the averagers of one name hold. Raises if two hold one path."""
    keys: set[Key] = set()
    for part in parts:
        part_keys = part.stored().keys()
        twice = sorted(keys & part_keys)
        if twice:
            raise ValueError(
                f"Two averagers named {name!r} both hold "
                f"{_messages.listing(twice)}. Give each its own name=."
            )
        keys |= part_keys
    return keys


def _union(left: Tree, right: Tree) -> Tree:
    """Merges two trees, each of which has gaps where the other has leaves."""
    if not jax.tree.leaves(right):
        return left
    if not jax.tree.leaves(left):
        return right
    if isinstance(left, Mapping) and left.keys() != right.keys():
        # nnx.state dropped the gaps.
        return {key: _union(left.get(key), right.get(key)) for key in {**left, **right}}
    return jax.tree.map(_union, left, right, is_leaf=lambda child: child is not left)

"""The averager's state, which users' checkpoints hold, and how to find it again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from optax_ema_ext import _paths
from optax_ema_ext._paths import Key, Tree

DEFAULT_NAME = "ema"
NAME_PREFIX = "named_"  # Keeps a name from answering to `optax.tree.get`.


class EmaState(NamedTuple):
    """State of every averager. The field names are the stored format.

    Attributes:
      ema_step: Updates seen, as uint32. After 2**32 - 1 it goes on from 2**31.
      ema_decay: The latest per-step decay; 0 before averaging starts.
      ema_pending: The sum of the log decays since the last sample.
      ema_total: The sum of the log decays up to the last sample.
      ema_total_error: The rounding error of `ema_total` (Kahan summation).
      ema_average: `{"named_" + name: tree}`. The tree mirrors the parameters,
        with `optax.MaskedNode` at the leaves that have no average.
    """

    ema_step: jax.Array
    ema_decay: jax.Array
    ema_pending: jax.Array
    ema_total: jax.Array
    ema_total_error: jax.Array
    ema_average: dict[str, Tree]


class SwappedState(NamedTuple):
    """An untouched `EmaState`, and the live weights that its average displaced."""

    ema_parked: EmaState
    ema_live: Tree


def fields(node: Any) -> Mapping[Any, Any]:
    """The fields of a NamedTuple, or of the dict that a checkpoint made of one."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return node._asdict()  # pyright: ignore[reportAttributeAccessIssue]
    return node if isinstance(node, Mapping) else {}


def is_averager(node: Any) -> bool:
    names = fields(node)
    return "ema_step" in names or "ema_parked" in names


def require_unswapped(node: Any, action: str) -> None:
    if "ema_parked" in fields(node):
        raise ValueError(
            f"Cannot {action} while the averaged weights are swapped in. Call "
            "swap_ema again, or leave the use_ema block, first."
        )


def require_complete(averages: Mapping[Key, Any]) -> None:
    """Raises on None, which Orbax restores where a checkpoint had no average."""
    missing = [key for key, value in averages.items() if value is None]
    if missing:
        raise ValueError(
            f"The state has no average for {_paths.listing(missing)}: the checkpoint "
            "was saved with a narrower mask. Restore with that mask, or start a new "
            "average from the averager's init(params)."
        )


class Averager:
    """A view of one averager's state, typed or restored without a target."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self.swapped = "ema_parked" in fields(node)
        self.state = fields(node)["ema_parked"] if self.swapped else node
        self.typed = isinstance(self.state, EmaState)
        # nnx.state drops the average of a group that has no leaves.
        named = fields(self.state).get("ema_average") or {NAME_PREFIX: None}
        ((key, self.tree),) = named.items()
        self.name = key.removeprefix(NAME_PREFIX)

    def scalar(self, field: str) -> jax.Array:
        return jax.tree.leaves(fields(self.state)[field])[0]

    def averages(self) -> dict[Key, Any]:
        table = _paths.by_key(self.tree)
        if self.typed:
            require_complete(table)
        return {key: v for key, v in table.items() if not _paths.is_gap(v)}


def unwrap(opt_state: Any) -> Tree:
    return opt_state.opt_state if isinstance(opt_state, nnx.Optimizer) else opt_state


def find_all(opt_state: Any) -> list[Averager]:
    nodes = jax.tree.leaves(unwrap(opt_state), is_leaf=is_averager)
    return [Averager(node) for node in nodes if is_averager(node)]


def find(opt_state: Any, name: str | None) -> list[Averager]:
    """The averagers of one name: one, or one for each group of leaves."""
    found = find_all(opt_state)
    if not found:
        raise ValueError(
            f"Found no averager in this {type(opt_state).__name__}. Pass the "
            "optimizer's state first, and end its chain with oe.ema_params(...). "
            "(optax.ema smooths updates; it does not average weights.)"
        )
    names = sorted({averager.name for averager in found} - {""})
    if name is None:
        name = names[0] if len(names) == 1 else DEFAULT_NAME
    group = [averager for averager in found if averager.name == name]
    if names and not group:
        raise ValueError(f"No average is named {name!r}. Pass name= one of {names}.")
    if not any(jax.tree.leaves(averager.tree) for averager in group):
        raise ValueError(
            f"The average {name!r} holds no leaf. Check its mask and its group; only "
            "floating-point arrays are averaged, not Python numbers."
        )
    return group


def stored(group: Sequence[Averager]) -> dict[Key, Any]:
    """The averages of a group, by path."""
    table: dict[Key, Any] = {}
    for averager in group:
        averages = averager.averages()
        if twice := sorted(table.keys() & averages.keys()):
            raise ValueError(
                f"Two averagers named {averager.name!r} both hold "
                f"{_paths.listing(twice)}. Give each its own name=."
            )
        table |= averages
    return table


def replace(
    opt_state: Tree, group: Sequence[Averager], fn: Callable[[Averager], Any]
) -> Tree:
    """A copy of `opt_state` with `fn(averager)` in place of each of `group`."""
    name = group[0].name

    def visit(node: Any) -> Any:
        if is_averager(node) and (averager := Averager(node)).name == name:
            return fn(averager)
        return node

    return jax.tree.map(visit, opt_state, is_leaf=is_averager)

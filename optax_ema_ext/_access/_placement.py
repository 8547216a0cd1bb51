"""Spots, from the state alone, an averager that sits where it sees wrong weights."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import optax

from optax_ema_ext._access import _view
from optax_ema_ext._tree import _messages, _paths
from optax_ema_ext._tree._paths import Tree


class PlacementWarning(UserWarning):
    """An averager's place in the optimizer makes it average the wrong thing.

    The check reads only the state, so it can be wrong: `optax.identity()` after
    the averager looks like `optax.scale(...)`. Silence it with `warnings`.

    Examples:
      >>> import warnings
      >>> tx = optax.chain(oe.ema_params(), optax.sgd(0.1))  # The wrong order.
      >>> with warnings.catch_warnings(record=True, action="always") as caught:
      ...     _ = oe.get_ema(tx.init(jnp.ones(2)))
      >>> caught[0].category.__name__
      'PlacementWarning'
    """


# optax's states are known by their fields, which a checkpoint keeps.
_SKIP_STEPS = {
    "optax.MultiSteps": {"mini_step", "inner_opt_state"},
    "optax.apply_every": {"count", "grad_acc"},
    "optax.apply_if_finite": {"notfinite_count", "inner_state"},
}
_HAVE_OWN_WEIGHTS = {
    "optax.lookahead": {"fast_state", "steps_since_sync"},
    "optax.contrib.schedule_free": {"base_optimizer_state", "z"},
}


def _kind(node: Any, kinds: dict[str, set[str]]) -> str | None:
    names = _view.fields(node).keys()
    return next((kind for kind, marks in kinds.items() if marks <= names), None)


def _skipper(node: Any) -> str | None:
    # conditionally_transform has the same fields, and is harmless.
    if isinstance(node, optax.ConditionallyMaskState):
        return "optax.conditionally_mask"
    return _kind(node, _SKIP_STEPS)


def _is_masked(node: Any) -> bool:
    return _view.fields(node).keys() == {"inner_state"}


def _is_chain(node: Any) -> bool:
    return type(node) in (tuple, list, collections.OrderedDict)


def only_averages(node: Tree) -> bool:
    """Whether `node` is the state of averagers, and of nothing that moves weights."""
    if _view.is_averager(node):
        return True
    if _is_chain(node):
        return all(map(only_averages, _paths.children(node)[0]))
    fields = _view.fields(node)
    if "inner_states" in fields:  # A group with no state is taken for identity().
        groups = [g for g in fields["inner_states"].values() if jax.tree.leaves(g)]
        return bool(groups) and all(map(only_averages, groups))
    inner = [state for name, state in fields.items() if str(name).startswith("inner_")]
    return bool(inner) and all(map(only_averages, inner))


def _faults(node: Tree, group: Sequence[_view.Averager]) -> Iterator[str]:
    if _view.is_averager(node):
        return
    parts = _paths.children(node)[0]
    for index, part in enumerate(parts):
        inside = jax.tree.leaves(part, is_leaf=_view.is_averager)
        if not any(averager.node is x for x in inside for averager in group):
            continue
        if kind := _kind(node, _HAVE_OWN_WEIGHTS):
            yield (
                f"is inside {kind}, where it sees other weights than the model's. "
                f"Put it after: optax.chain({kind}(...), averager)."
            )
        if _is_chain(node):
            yield from _chain_faults(parts[:index], part, parts[index + 1 :])
        yield from _faults(part, group)


def _chain_faults(before: list[Tree], part: Tree, after: list[Tree]) -> Iterator[str]:
    if _is_masked(part):  # Its masked neighbours may own other leaves.
        before, after = ([x for x in xs if not _is_masked(x)] for xs in (before, after))
    if not all(map(only_averages, after)):
        yield (
            "comes before another transformation, so it averages weights that are "
            "never applied. Put it last in the chain."
        )
    for node in jax.tree.leaves(before, is_leaf=lambda x: bool(_skipper(x))):
        if kind := _skipper(node):
            fix = f"Put it inside: {kind}(optax.chain(optimizer, averager), ...)."
            if kind == "optax.apply_every":
                fix = "Use optax.MultiSteps, with the averager inside it."
            yield f"comes after {kind}, so it counts the steps that are skipped. {fix}"


def warn(average: _view.Average) -> None:
    """Issues a `PlacementWarning` for the first fault around `average`, if any."""
    fault = next(_faults(average.opt_state, average.parts), None)
    if fault is not None:
        message = f"The averager {average.name!r} {fault}"
        _messages.warn(message, PlacementWarning)

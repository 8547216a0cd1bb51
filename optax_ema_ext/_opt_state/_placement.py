"""Detects a misplaced averager from the structure of the optimizer's state."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from optax_ema_ext._opt_state import _view
from optax_ema_ext._tree import _paths, _releases
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Tree


class PlacementWarning(UserWarning):
    """An averager is misplaced in the optimizer, and sees the wrong weights or steps.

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


# optax's states are recognised by field names, since a checkpoint loses their types.
_SKIP_STEPS = {
    "optax.MultiSteps": {"mini_step", "inner_opt_state"},
    "optax.apply_every": {"count", "grad_acc"},
    "optax.apply_if_finite": {"notfinite_count", "inner_state"},
}
_HAVE_OWN_WEIGHTS = {
    "optax.lookahead": {"fast_state", "steps_since_sync"},
    "optax.contrib.schedule_free": {"base_optimizer_state", "z"},
    "optax.contrib.mechanize": {"base_optimizer_state", "x0"},
}
_SAM = "optax.contrib.sam"


def _kind(node: Any, kinds: dict[str, set[str]]) -> str | None:
    """The first of `kinds` whose field names `node` has, if there is one."""
    names = _view.fields(node).keys()
    for kind, marks in kinds.items():
        if marks <= names:
            return kind
    return None


def _skipper(node: Any) -> str | None:
    """If `node` is the state of a transformation that skips steps, its name."""
    # conditionally_transform has the same fields, and is harmless.
    if _releases.is_optax_state(node, "ConditionallyMaskState"):
        return "optax.conditionally_mask"
    if _is_sam(node) and _view.fields(node).get("cache") is not None:
        return _SAM  # In opaque mode it has no cache, and takes only real steps.
    return _kind(node, _SKIP_STEPS)


def _is_sam(node: Any) -> bool:
    return {"steps_since_sync", "adv_state"} <= _view.fields(node).keys()


def _is_masked(node: Any) -> bool:
    return _view.fields(node).keys() == {"inner_state"}


def _is_chain(node: Any) -> bool:
    return type(node) in (tuple, list, collections.OrderedDict)


def only_averages(node: Tree, *, stateless_groups: bool = False) -> bool:
    """Whether `node` is the state of averagers, and of nothing that moves weights.

    A multi_transform group with an empty state is assumed to be identity(). A group
    that is a chain of empty states is more likely sgd(), and is ignored only with
    `stateless_groups`.
    """
    if _view.is_averager(node):
        return True
    if _is_chain(node):
        parts, _ = _paths.children(node)
    else:
        parts = _inner_states(node, stateless_groups=stateless_groups)
        if not parts:
            return False
    return all(only_averages(part, stateless_groups=stateless_groups) for part in parts)


def _inner_states(node: Tree, *, stateless_groups: bool) -> list[Tree]:
    """The states that a wrapper holds, without the groups `only_averages` ignores."""
    fields = _view.fields(node)
    if "inner_states" not in fields:
        return [
            state for name, state in fields.items() if str(name).startswith("inner_")
        ]
    groups = fields["inner_states"].values()
    if stateless_groups:
        return [group for group in groups if jax.tree.leaves(group)]
    return [group for group in groups if not _is_empty(group)]


def _is_empty(masked: Tree) -> bool:
    """Whether `masked` holds one stateless step, such as freeze() or identity()."""
    inner = _view.fields(masked).get("inner_state")
    return not jax.tree.leaves(masked) and not _is_chain(inner)


def _faults(node: Tree, group: Sequence[_view.Averager]) -> Iterator[str]:
    """Each fault in the placement of `group` below `node`, outermost first.

    A fault is the rest of a sentence that starts with "The averager".
    """
    if _view.is_averager(node):
        return
    parts, _ = _paths.children(node)
    for index, part in enumerate(parts):
        if not _holds_any(part, group):
            continue
        yield from _wrapper_faults(node, part)
        if _is_chain(node):
            yield from _chain_faults(parts[:index], part, parts[index + 1 :])
        yield from _faults(part, group)


def _holds_any(state: Tree, group: Sequence[_view.Averager]) -> bool:
    """Whether any averager of `group` is in `state`, at any depth."""
    wanted = {id(averager.node) for averager in group}
    nodes = jax.tree.leaves(state, is_leaf=_view.is_averager)
    return any(id(node) in wanted for node in nodes)


def _wrapper_faults(node: Tree, part: Tree) -> Iterator[str]:
    """The faults of an averager in `part` that come from the wrapper `node`."""
    kind = _kind(node, _HAVE_OWN_WEIGHTS)
    if kind:
        yield (
            f"is inside {kind}, so the weights that it sees are not the model's. "
            f"Put it after: optax.chain({kind}(...), averager)."
        )
    if _is_sam(node) and part is _view.fields(node)["adv_state"]:
        yield f"is in the adversary of {_SAM}. Put it after the outer optimizer."
    is_conditional = _releases.is_optax_state(node, "ConditionallyTransformState")
    if is_conditional and not only_averages(part):
        yield (
            "shares optax.conditionally_transform with an optimizer, so it misses "
            "the updates that bypass them. Put it after conditionally_transform."
        )


def _may_overlap(masked: Tree, other: Tree) -> bool:
    """Whether the step whose state is `other` may change what `masked` averages."""
    if not _is_masked(other):
        return True
    averagers = _view.averagers(masked)
    averaged: set[Key] = set()
    for averager in averagers:
        averaged.update(map(_keys.bare, averager.stored()))
    other_keys = _paths.present(other)
    if any(map(_averages_every_leaf, averagers)):
        return True
    # In a step's state, the path of a weight follows the names of the state's fields.
    return any(_has_suffix_in(_keys.bare(key), averaged) for key in other_keys)


def _averages_every_leaf(averager: _view.Averager) -> bool:
    """Whether the averager is known to have leaves, none of which is masked out."""
    layout = averager.layout()
    if not layout:
        return False
    return len(layout) == len(averager.stored())


def _has_suffix_in(key: Key, suffixes: set[Key]) -> bool:
    return any(key[start:] in suffixes for start in range(len(key)))


def _chain_faults(before: list[Tree], part: Tree, after: list[Tree]) -> Iterator[str]:
    """The faults of an averager in `part` that come from its neighbours in a chain."""
    if _is_masked(part):  # Other masked steps in the chain may act on other leaves.
        if before or not only_averages(part):  # Otherwise no optimizer precedes it.
            after = [x for x in after if _is_empty(x) or _may_overlap(part, x)]
        before = [x for x in before if _may_overlap(part, x)]
    if not all(map(only_averages, after)):
        yield (
            "comes before another transformation, so it averages weights that are "
            "never applied. Put it last in the chain."
        )
    for node in jax.tree.leaves(before, is_leaf=lambda x: bool(_skipper(x))):
        kind = _skipper(node)
        if kind:
            fix = _fix_for_skipping(kind)
            yield f"comes after {kind}, so it counts the steps that are skipped. {fix}"


def _fix_for_skipping(kind: str) -> str:
    """Where to put an averager that comes after a transformation that skips steps."""
    if kind == _SAM:
        return "Put it inside, after the outer optimizer."
    if kind == "optax.apply_every":
        return "Use optax.MultiSteps, with the averager inside it."
    return f"Put it inside: {kind}(optax.chain(optimizer, averager), ...)."


def warn_if_misplaced(average: _view.Average) -> None:
    """Issues a `PlacementWarning` for the first fault around `average`, if any."""
    fault = next(_faults(average.opt_state, average.parts), None)
    if fault is not None:
        message = f"The averager {average.name!r} {fault}"
        _messages.warn(message, PlacementWarning)

"""Turns selectors and masks into tests on leaves."""

import inspect
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any, TypeAlias, TypeGuard

import jax
import numpy as np
import optax

from optax_ema_ext._tree import _arrays, _graphs, _paths
from optax_ema_ext._tree._paths import Leaf
from optax_ema_ext._util import _globs, _keys, _messages
from optax_ema_ext._util._keys import Key, Path, Tree

Predicate: TypeAlias = Callable[[Path, Any], Any]
Selector: TypeAlias = (
    str
    | re.Pattern[str]
    | type
    | Predicate
    | bool
    | EllipsisType
    | Sequence["Selector"]
    | None
)
Flags: TypeAlias = bool | Mapping[Any, "Flags"] | Sequence["Flags"]
Mask: TypeAlias = Selector | Flags | Callable[[Tree], Flags]


def is_layer(selector: object) -> TypeGuard[type]:
    """Whether `selector` is a Module type of NNX or of Equinox."""
    if not isinstance(selector, type):
        return False
    if _graphs.is_module_type(selector):
        return True
    return any(base.__module__.startswith("equinox.") for base in selector.__mro__)


def matcher(selector: Selector) -> Callable[[Leaf], bool]:
    """The test that `selector` stands for."""
    if isinstance(selector, str):
        glob = _globs.Glob(selector)
        return lambda leaf: glob.matches(leaf.key or [""])
    if isinstance(selector, re.Pattern):
        return lambda leaf: bool(selector.search(_keys.spell(leaf.path)))
    if isinstance(selector, (tuple, list)):
        tests = [matcher(part) for part in selector]
        return lambda leaf: any(test(leaf) for test in tests)
    if isinstance(selector, (bool, EllipsisType, type(None))):
        return lambda leaf: bool(selector)
    if _graphs.is_variable_type(selector):
        predicate = _graphs.predicate(selector)
        return lambda leaf: predicate(leaf.path, leaf.node)
    if _takes(selector, 2):
        return lambda leaf: _ask(selector, leaf)
    if is_layer(selector):
        raise TypeError(
            "An averager sees a State, which has no layer types. Pass "
            f"mask=oe.mask_tree(model, {selector.__name__})."
        )
    raise TypeError(
        "A selector is a glob, a re.Pattern, a Variable or Module type, a function "
        f"(path, leaf) -> bool, or a tuple of those; got {selector!r}. "
        "Under optax.inject_hyperparams, list `mask` in static_args."
    )


def variable_filter(wrt: _graphs.Filter) -> Callable[[Leaf], bool]:
    """An NNX filter as a test on leaves. Leaves that are not Variables always pass."""
    predicate = _graphs.predicate(wrt)

    def test(leaf: Leaf) -> bool:
        return not _graphs.is_variable(leaf.node) or predicate(leaf.path, leaf.node)

    return test


def _ask(predicate: Predicate, leaf: Leaf) -> bool:
    """Calls a user's predicate, on nothing but arrays and Variables."""
    node = leaf.node
    if isinstance(node, numbers.Number):
        node = np.asarray(node)
    if _arrays.has_shape(node) or _graphs.is_variable(node):
        return bool(predicate(leaf.path, node))
    return False


def _takes(fn: Any, count: int) -> TypeGuard[Callable[..., Any]]:
    """Whether `fn` can be called with `count` positional arguments."""
    if isinstance(fn, type) or _graphs.is_variable(fn) or not callable(fn):
        return False
    arguments = [None] * count
    try:
        inspect.signature(fn).bind(*arguments)
    except TypeError:
        return False
    return True


def advice(selector: Selector, leaves: Sequence[Leaf]) -> str:
    """What to try in place of a selector that matched nothing."""
    keys = [leaf.key for leaf in leaves]
    text = f"The paths are {_messages.listing(keys)}."
    if isinstance(selector, (tuple, list)) and selector:
        selector = selector[0]
    if isinstance(selector, (str, re.Pattern)):
        pattern = str(getattr(selector, "pattern", selector))
        closest = _messages.nearest(pattern, _simple_globs(keys))
        return f"Did you mean {closest!r}? {text}" if closest else text
    if isinstance(selector, type) and not is_layer(selector):
        kinds = sorted({type(leaf.node).__name__ for leaf in leaves})
        return f"The leaves have the types {kinds}; check `wrt`. {text}"
    return text


def _simple_globs(keys: Sequence[Key]) -> set[str]:
    """The globs to suggest: each subtree's path, and "**/name" for each inner name."""
    globs = set()
    for key in keys:
        globs.update(_keys.spell(prefix) for prefix in _keys.prefixes(key) if prefix)
        globs.update(f"**/{name}" for name in key[1:])
    return globs


def warn_unused(
    selector: Selector, leaves: Sequence[Leaf], matches: Callable[[Selector], object]
) -> None:
    """Warns about each glob, regex or Module type that matches nothing."""
    if isinstance(selector, (tuple, list)):
        for part in selector:
            warn_unused(part, leaves, matches)
        return
    names_something = isinstance(selector, (str, re.Pattern)) or is_layer(selector)
    if names_something and not matches(selector):
        _messages.warn(f"{selector!r} matches no leaf. {advice(selector, leaves)}")


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool) or (_arrays.is_array(value) and value.dtype == bool)


def _is_flag_tree(mask: Mask) -> bool:
    flags = jax.tree.leaves(mask)
    return bool(flags) and all(map(_is_flag, flags))


def _check_flags(flags: Mapping[Key, Any], leaves: Sequence[Leaf]) -> None:
    """Raises unless each entry of a mask is one bool, at a path that the model has."""
    present: set[Key] = set()
    for leaf in leaves:
        present.update(_keys.prefixes(leaf.key))
    gaps = {leaf.key: None for leaf in leaves if _arrays.is_gap(leaf.value)}
    for key, flag in flags.items():
        if _arrays.is_gap(flag):
            continue
        if not _is_flag(flag) or np.ndim(flag):
            raise TypeError(
                f"A mask holds one bool for each leaf; got {flag!r} at "
                f"{_keys.spell(key)!r}. oe.mask_tree builds one."
            )
        if key not in present and _keys.covering(gaps, key) is None:
            raise ValueError(
                f"The mask has an entry {_keys.spell(key)!r} that `params` lacks. "
                + advice(_keys.spell(key), leaves)
            )


def _flagged(mask: Tree, leaves: Sequence[Leaf]) -> Callable[[Leaf], bool]:
    """A tree of bools as a test on leaves, by path: its containers need not match."""
    flags = _paths.by_key(mask)
    _check_flags(flags, leaves)

    def test(leaf: Leaf) -> bool:
        key = _keys.covering(flags, leaf.key)
        if key is None:
            raise ValueError(
                f"The mask has no entry for {_keys.spell(leaf.path)!r}. Add True or "
                "False for it, or pass a selector such as 'encoder' as the mask."
            )
        return bool(flags[key])

    return test


def averaged_keys(mask: Any, params: Tree) -> set[Key]:
    """The paths of the floating-point leaves of `params` that `mask` selects."""
    leaves = _paths.leaves(params)
    weights = [
        leaf
        for leaf in leaves
        if _arrays.is_weight(leaf.value) or _arrays.is_foreign(leaf.value)
    ]
    keys = _selected(mask, params, leaves, weights)
    for leaf in weights:
        if leaf.key in keys and _arrays.is_foreign(leaf.value):
            kind = type(leaf.value)
            raise TypeError(
                f"{_keys.spell(leaf.path)!r} is a {kind.__name__} from "
                f"{kind.__module__.split('.')[0]}, and only JAX and NumPy arrays can "
                "be averaged. Pass its array (in NNX, make the Variable without ref= "
                "and hijax=), or leave it out with `mask`."
            )
    return keys


def newly_selected(
    mask: Mask, stored: Mapping[Key, Any], params: Mapping[Key, Any]
) -> dict[Key, None]:
    """The weights that `mask` selects, but that have no average in `stored`.

    Masks that are functions or Variable types are evaluated only at `init`, so they are
    not checked. Scalars are skipped, since they may have been Python numbers at `init`.
    """
    left_out = []
    for key, value in params.items():
        is_masked = key in stored and _arrays.is_gap(stored[key])
        if is_masked and _arrays.is_weight(value) and value.shape:
            left_out.append(Leaf(key, value, value))
    if not left_out:
        return {}
    test = _test_by_path(mask)
    if test is None:
        return {}
    return dict.fromkeys(leaf.key for leaf in left_out if test(leaf))


def _test_by_path(mask: Any) -> Callable[[Leaf], bool] | None:
    """The test that `mask` stands for, or None if the test needs more than a path."""
    kinds = set(map(type, jax.tree.leaves(mask)))
    if kinds == {bool}:
        flags = _paths.by_key(mask)

        def is_flagged(leaf: Leaf) -> bool:
            key = _keys.covering(flags, leaf.key)
            return key is not None and bool(flags[key])

        return is_flagged
    if kinds <= {str, re.Pattern}:
        return matcher(True if mask is None else mask)
    return None


def _selected(
    mask: Any, params: Tree, leaves: Sequence[Leaf], weights: Sequence[Leaf]
) -> set[Key]:
    """The paths of the `weights` that `mask` selects. `leaves` is all of `params`."""
    if mask is None or not weights:
        return {leaf.key for leaf in weights}
    if _is_flag_tree(mask):  # First, since an Equinox tree of bools is callable.
        test = _flagged(mask, leaves)
    elif _takes(mask, 1):
        test = _flagged(mask(params), leaves)
    else:
        test = matcher(mask)
    keys = {leaf.key for leaf in weights if test(leaf)}
    # A group of optax.masked or multi_transform may have none of the selected leaves.
    in_group = any(isinstance(leaf.value, optax.MaskedNode) for leaf in leaves)
    if in_group:
        return keys
    if not keys:
        shown = "" if _is_flag_tree(mask) else f" {mask!r}"
        raise ValueError(
            f"The mask{shown} selects no floating-point leaf. {advice(mask, weights)}"
        )
    if not _is_flag_tree(mask):
        warn_unused(mask, leaves, lambda part: any(map(matcher(part), leaves)))
    return keys

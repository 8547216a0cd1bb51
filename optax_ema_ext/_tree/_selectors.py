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
    """Whether it is a Module type of NNX or of Equinox."""
    return isinstance(selector, type) and (
        _graphs.is_module_type(selector)
        or any(x.__module__.startswith("equinox.") for x in selector.__mro__)
    )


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
    return lambda leaf: (
        not _graphs.is_variable(leaf.node) or predicate(leaf.path, leaf.node)
    )


def _ask(predicate: Predicate, leaf: Leaf) -> bool:
    """Calls a user's predicate, on nothing but arrays and Variables."""
    node = np.asarray(leaf.node) if isinstance(leaf.node, numbers.Number) else leaf.node
    askable = _arrays.is_array(node) or _arrays.is_foreign(node)
    askable = askable or _graphs.is_variable(node)
    return askable and bool(predicate(leaf.path, node))


def _takes(fn: Any, count: int) -> TypeGuard[Callable[..., Any]]:
    """Whether `fn` can be called with `count` positional arguments."""
    if isinstance(fn, type) or _graphs.is_variable(fn) or not callable(fn):
        return False
    try:
        inspect.signature(fn).bind(*[None] * count)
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
        globs = {_keys.spell(key[: n + 1]) for key in keys for n in range(len(key))}
        globs |= {f"**/{part}" for key in keys for part in key[1:]}
        closest = _messages.nearest(str(getattr(selector, "pattern", selector)), globs)
        return f"Did you mean {closest!r}? {text}" if closest else text
    if isinstance(selector, type) and not is_layer(selector):
        kinds = sorted({type(leaf.node).__name__ for leaf in leaves})
        return f"The leaves have the types {kinds}; check `wrt`. {text}"
    return text


def warn_unused(
    selector: Selector, leaves: Sequence[Leaf], matches: Callable[[Selector], object]
) -> None:
    """Warns about each glob, regex or Module type that matches nothing."""
    if isinstance(selector, (tuple, list)):
        for part in selector:
            warn_unused(part, leaves, matches)
    elif (
        isinstance(selector, (str, re.Pattern)) or is_layer(selector)
    ) and not matches(selector):
        message = f"{selector!r} matches no leaf. {advice(selector, leaves)}"
        _messages.warn(message)


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool) or (_arrays.is_array(value) and value.dtype == bool)


def _is_flag_tree(mask: Mask) -> bool:
    flags = jax.tree.leaves(mask)
    return bool(flags) and all(map(_is_flag, flags))


def _flagged(mask: Tree, leaves: Sequence[Leaf]) -> Callable[[Leaf], bool]:
    """Reads a tree of bools by path, so that its containers need not match."""
    flags = _paths.by_key(mask)
    present = {leaf.key[:n] for leaf in leaves for n in range(len(leaf.path) + 1)}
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
        x for x in leaves if _arrays.is_weight(x.value) or _arrays.is_foreign(x.value)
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
    left_out = [
        Leaf(key, value, value)
        for key, value in params.items()
        if key in stored and _arrays.is_gap(stored[key])
        if _arrays.is_weight(value) and value.shape
    ]
    if not left_out:
        return {}
    kinds = set(map(type, jax.tree.leaves(mask)))
    if kinds == {bool}:
        flags = _paths.by_key(mask)
        found = (x for x in left_out if flags.get(_keys.covering(flags, x.key) or ()))
    elif kinds <= {str, re.Pattern}:
        found = filter(matcher(True if mask is None else mask), left_out)  # pyright: ignore[reportArgumentType]
    else:
        return {}
    return dict.fromkeys(leaf.key for leaf in found)


def _selected(
    mask: Any, params: Tree, leaves: Sequence[Leaf], weights: Sequence[Leaf]
) -> set[Key]:
    if mask is None or not weights:
        return {leaf.key for leaf in weights}
    if _is_flag_tree(mask):  # First, since an Equinox tree of bools is callable.
        test = _flagged(mask, leaves)
    elif _takes(mask, 1):
        test = _flagged(mask(params), leaves)
    else:
        test = matcher(mask)
    keys = {leaf.key for leaf in weights if test(leaf)}
    in_group = any(isinstance(leaf.value, optax.MaskedNode) for leaf in leaves)
    if not keys and not in_group:
        shown = "" if _is_flag_tree(mask) else f" {mask!r}"
        raise ValueError(
            f"The mask{shown} selects no floating-point leaf. {advice(mask, weights)}"
        )
    if not in_group and not _is_flag_tree(mask):
        warn_unused(mask, leaves, lambda part: any(map(matcher(part), leaves)))
    return keys

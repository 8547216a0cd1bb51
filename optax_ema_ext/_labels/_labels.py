"""Label and mask trees for `optax.multi_transform` and `optax.masked`."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax

from optax_ema_ext._tree import _arrays, _graphs, _index, _paths, _releases, _selectors
from optax_ema_ext._tree._graphs import PARAM, Filter
from optax_ema_ext._tree._paths import Leaf
from optax_ema_ext._tree._selectors import Selector
from optax_ema_ext._util import _globs, _keys, _messages
from optax_ema_ext._util._keys import Key, Path, Tree

Rules = Mapping[Selector, Any]


class Params:
    """The leaves of a model that take a label, and the ways to select among them.

    Attributes:
      tree: The model as a pytree. For a Module, it is the State of the `wrt` Variables.
      leaves: The leaves of `tree`, without its gaps.
    """

    def __init__(self, params: Tree, wrt: Filter) -> None:
        is_module = _graphs.is_module(params)
        self.tree = _graphs.state(params, wrt) if is_module else params
        self.leaves = [
            leaf
            for leaf in _paths.leaves(self.tree, keep_boxes=False)
            if not _arrays.is_gap(leaf.node)
        ]
        if not self.leaves:
            if is_module:
                cause = f"the Module has no Variable that matches wrt={wrt!r}"
            else:
                cause = "`params` has no leaves"
            raise ValueError(f"Nothing to label: {cause}.")
        ties = _releases.ties(params) if is_module else []
        self._index = _index.Index(self.leaves, ties, self._instances)
        self._params = params

    def _instances(self, kind: type) -> list[Path]:
        """The paths of the Modules of this type."""
        if _graphs.is_module(self._params):
            nodes = _graphs.nodes(self._params)
            return [path for path, node in nodes if isinstance(node, kind)]
        if _graphs.is_state(self._params):
            raise TypeError(
                f"A State has no layer types, so {kind.__name__} cannot select from "
                "it. Pass the model itself."
            )
        nodes = jax.tree_util.tree_leaves_with_path(
            self._params, lambda node: isinstance(node, kind)
        )
        return [
            tuple(map(_paths.plain, entries))
            for entries, node in nodes
            if isinstance(node, kind)
        ]

    @functools.cached_property
    def shapes(self) -> dict[Key, tuple[int, ...]]:
        """The shape of each weight. Integers and keys are not trained."""
        return {
            leaf.key: tuple(leaf.value.shape)
            for leaf in self.leaves
            if _arrays.is_weight(leaf.value) or _arrays.is_foreign(leaf.value)
        }

    @functools.cached_property
    def _dotted(self) -> _index.Index:
        """An index of the leaves by their paths split at dots.

        Each `Leaf` in it has the real path as its value, so that a match can be traced
        back.
        """
        leaves = [Leaf(_keys.segments(x.key), x.key, x.node) for x in self.leaves]
        return _index.Index(leaves, [], lambda _: [])

    def _find_dotted(self, glob: str) -> list[Key]:
        """The leaves that `glob` matches if a dot separates names, as a slash does."""
        return [leaf.value for leaf in self._dotted.find(glob.replace(".", "/"))]

    def nodes(self, selector: Selector) -> set[Key]:
        """The outermost paths, in segments, that match a glob or a Module type."""
        if _selectors.is_layer(selector):
            named = {tuple(map(str, path)) for path in self._instances(selector)}
            nodes = _outermost(self.select(selector), named.__contains__)
            return set(map(_keys.segments, nodes))
        if not isinstance(selector, str):
            raise TypeError(
                f"Name layers by a glob or a Module type; got {selector!r}."
            )
        keys = self._find_dotted(selector)
        if keys:
            glob = _globs.Glob(selector.replace(".", "/"))
            return _outermost(map(_keys.segments, keys), glob.matches)
        nodes = _outermost(self.select(selector), _globs.Glob(selector).matches)
        return set(map(_keys.segments, nodes))

    def select_dotted(self, selector: Selector) -> list[Key]:
        """Like `select_each`, but a glob may also end at a dot in a name."""
        if isinstance(selector, tuple | list):
            names = [part for part in selector if _is_name(part)]
            others = [part for part in selector if not _is_name(part)]
            keys = self.select(others, required=False) if others else []
            for name in names:
                keys += self.select_dotted(name)
            return list(dict.fromkeys(keys))
        keys = self._find_dotted(selector) if isinstance(selector, str) else []
        if not keys:
            return self.select(selector)
        keys += [leaf.key for leaf in self._index.find(selector)]
        return list(dict.fromkeys(keys))

    def select(self, selector: Selector, *, required: bool = True) -> list[Key]:
        """The paths of the leaves that `selector` matches, each once.

        With `required`, it is an error if no leaf matches. Otherwise, and for a part of
        a tuple, a glob, regex or Module type that matches nothing gives a warning.
        """
        keys = list(dict.fromkeys(leaf.key for leaf in self._index.find(selector)))
        if required and not keys:
            advice = _selectors.advice(selector, self.leaves)
            raise ValueError(f"The selector {selector!r} matches no leaf. {advice}")
        if not keys or isinstance(selector, (tuple, list)):
            _selectors.warn_unused(selector, self.leaves, self._index.find)
        return keys

    def select_each(self, selector: Selector) -> list[Key]:
        """Like `select`, but a misspelt name is an error within a tuple too."""
        if isinstance(selector, tuple | list):
            for part in selector:
                if _is_name(part):
                    self.select(part)  # This raises if the name matches no leaf.
        return self.select(selector)


def _is_name(selector: Selector) -> bool:
    """Whether `selector` is a glob or a regex."""
    return isinstance(selector, str | re.Pattern)


def _outermost(keys: Iterable[Key], matches: Callable[[Key], bool]) -> set[Key]:
    """The shortest prefix of each key that matches, if one does."""
    nodes = set()
    for key in keys:
        for prefix in _keys.prefixes(key):
            if matches(prefix):
                nodes.add(prefix)
                break
    return nodes


def _flat_rules(rules: Rules, prefix: str = "") -> Iterator[tuple[Selector, Any]]:
    """Flattens nested rules: `{"a": {"b": label}}` gives `("a/b", label)`."""
    if not isinstance(rules, Mapping):
        raise TypeError(
            f"`rules` must be a dict from selector to label; got {rules!r}."
        )
    for selector, label in rules.items():
        if isinstance(selector, str) or type(selector) is int:
            selector = f"{prefix}{selector}"
            if isinstance(label, Mapping):
                yield from _flat_rules(label, f"{selector}/")
                continue
        elif prefix:
            raise TypeError(
                f"The keys of nested rules must be names; got {selector!r} in "
                f"{prefix!r}. Move that rule to the top level."
            )
        if isinstance(label, Mapping):
            raise TypeError(
                f"A label can be anything but a dict; got {label!r} for {selector!r}. "
                "A dict is read as nested rules, which need a name as their key."
            )
        yield selector, label


def matched(params: Params, rules: Rules) -> dict[Key, Any]:
    """The label of each leaf that a rule matches."""
    labels: dict[Key, Any] = {}
    for selector, label in _flat_rules(rules):
        keys = params.select(selector)
        if all(key in labels for key in keys):
            raise ValueError(
                f"The rule {selector!r} has no effect: earlier rules already label "
                f"{_messages.listing(keys)}. The first match wins, so move it up."
            )
        for key in keys:
            labels.setdefault(key, label)
    return labels


def _resolve(params: Params, rules: Rules | None, default: Any) -> dict[Key, Any]:
    """The label of every leaf, from the arguments of `label_tree`."""
    if rules is None:
        labels = {leaf.key: leaf.key[0] for leaf in params.leaves if leaf.path}
    else:
        labels = matched(params, rules)
    rest = [leaf for leaf in params.leaves if leaf.key not in labels]
    # Functions and flags, which Equinox models hold as leaves, need no label.
    missing = [leaf.key for leaf in rest if _holds_an_array(leaf)]
    if missing and default is None:
        raise ValueError(
            f"No rule labels {_messages.listing(missing)}. Add a rule such as "
            f"{_keys.spell(missing[0][:1])!r}, or pass default=."
        )
    return labels | {leaf.key: default for leaf in rest}


def _holds_an_array(leaf: Leaf) -> bool:
    return any(map(_arrays.has_shape, jax.tree.leaves(leaf.value)))


def look_up(labels: Mapping[Key, Any], leaf: Leaf) -> Any:
    """The label of `leaf`, or of the nearest subtree that holds it. A gap stays one."""
    if _arrays.is_gap(leaf.node):
        return leaf.node
    key = _keys.covering(labels, leaf.key)
    if key is None:
        path = _keys.spell(leaf.path)
        closest = _messages.nearest(path, map(_keys.spell, labels))
        raise ValueError(
            f"There is no label for {path!r}; the nearest path is {closest!r}. Build "
            "the labels from the same model, with the optimizer's `wrt`."
        )
    return labels[key]


def fill(labels: Mapping[Key, Any], tree: Tree) -> Tree:
    """A tree like `tree`, with each leaf's label in place of the leaf."""
    # A label replaces its Variable: nnx.Optimizer hands `init` Variables and
    # `update` bare arrays, and only such a tree is a prefix of both.
    return _paths.map_leaves(lambda leaf: look_up(labels, leaf), tree, keep_boxes=False)


def label_tree(
    params: Tree,
    rules: Rules | None = None,
    *,
    default: Any = None,
    wrt: Filter = PARAM,
) -> Tree:
    """Builds the labels that `optax.multi_transform` needs for `params`.

    Args:
      params: An NNX Module, an `nnx.State`, or any pytree.
      rules: Maps selector to label; the first match wins. A selector is a glob
        over the "/"-joined path, a `re.Pattern`, an `nnx.Variable` type, a
        Module type, a function `(path, leaf) -> bool` such as an NNX filter, or a
        tuple of those. A label is any object but a dict. Without rules, a leaf's
        label is the first key of its path.
      default: The label of the leaves that no rule matches.
      wrt: The Variables of a Module to label, as given to `nnx.Optimizer`.

    Returns:
      A tree like `params` (for a Module, like its State) that holds labels.

    Raises:
      ValueError: If a leaf gets no label, or a rule labels no leaf.

    Examples:
      >>> params = {"head": {"bias": jnp.zeros(2), "kernel": jnp.ones((2, 2))}}
      >>> oe.label_tree(params)
      {'head': {'bias': 'head', 'kernel': 'head'}}
      >>> oe.label_tree(params, {"**/bias": "no_decay"}, default="rest")
      {'head': {'bias': 'no_decay', 'kernel': 'rest'}}
    """
    model = Params(params, wrt)
    return fill(_resolve(model, rules, default), model.tree)


def label_fn(
    params: Tree,
    rules: Rules | None = None,
    *,
    default: Any = None,
    wrt: Filter = PARAM,
) -> Callable[[Tree], Tree]:
    """Like `label_tree`, but returns a function that labels a tree by path.

    Use it for Equinox, where optax would mistake a tree of labels for a
    function and call it. The rules are resolved once, here.

    Examples:
      >>> params = {"body": jnp.ones(2), "head": jnp.ones(2)}
      >>> oe.label_fn(params, {"head": "train"}, default="freeze")(params)
      {'body': 'freeze', 'head': 'train'}
    """
    labels = _resolve(Params(params, wrt), rules, default)
    return lambda tree: fill(labels, tree)


def mask_tree(
    params: Tree,
    selector: Selector = "**",
    *,
    exclude: Selector = None,
    wrt: Filter = PARAM,
) -> Tree:
    """Builds a tree of bools, for `optax.masked` or any `mask` argument.

    Args:
      params: An NNX Module, an `nnx.State`, or any pytree.
      selector: The leaves that are True; see `label_tree`.
      exclude: Leaves that are False even if `selector` matches them.
      wrt: The Variables of a Module to cover, as given to `nnx.Optimizer`.

    Returns:
      A tree like `params` (for a Module, like its State) that holds bools.

    Raises:
      ValueError: If no leaf is True.

    Examples:
      >>> params = {"head": {"bias": jnp.zeros(2), "kernel": jnp.ones((2, 2))}}
      >>> oe.mask_tree(params, exclude="**/bias")
      {'head': {'bias': False, 'kernel': True}}
    """
    model = Params(params, wrt)
    excluded = model.select(exclude, required=False)
    keys = _without(model.select(selector), excluded, exclude)
    flags = {leaf.key: leaf.key in keys for leaf in model.leaves}
    return fill(flags, model.tree)


def _without(
    selected: list[Key], excluded: list[Key], exclude: Selector
) -> frozenset[Key]:
    """`selected` without `excluded`. If no key is left, an error blames `exclude`."""
    keys = frozenset(selected).difference(excluded)
    if not keys:
        raise ValueError(
            f"The mask is empty: exclude={exclude!r} removes all of "
            f"{_messages.listing(selected)}. Exclude fewer leaves."
        )
    return keys


@dataclasses.dataclass(frozen=True)
class _PathFilter:
    """An NNX filter by path. Equal filters hash alike, so they share a compilation."""

    keys: frozenset[Key]

    def __call__(self, path: Path, _: Any) -> bool:
        return tuple(map(str, path)) in self.keys

    def __repr__(self) -> str:
        return f"wrt_filter({_messages.listing(sorted(self.keys))})"


def wrt_filter(
    params: Tree,
    selector: Selector = "**",
    *,
    exclude: Selector = None,
    wrt: Filter = PARAM,
) -> Callable[[Path, Any], bool]:
    """Builds an NNX filter of the weights to train, from the arguments of `mask_tree`.

    Give it to `nnx.Optimizer` and `nnx.DiffState`. The other weights then get no
    gradient, no optimizer state and no average. It goes by paths, so use it on this
    same model.

    Raises:
      ValueError: If `selector` or `exclude` matches no leaf, or if none is left.

    Examples:
      >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
      >>> list(nnx.state(model, oe.wrt_filter(model, exclude="kernel")))
      ['bias']
    """
    model = Params(params, wrt)
    excluded = [] if exclude is None else model.select_each(exclude)
    return _PathFilter(_without(model.select_each(selector), excluded, exclude))

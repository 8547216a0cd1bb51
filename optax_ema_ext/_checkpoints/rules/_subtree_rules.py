"""Gives a role to each subtree of a checkpoint. docs/formats.md states the rules.

A tree is a model, and all its floats are weights, unless it shows that it is a training
state. There, the first rule in `_IN_A_STATE` that gives a role decides. If none does,
the subtree's children are judged one by one.
"""

import collections
import dataclasses
import re
from collections.abc import Callable

from optax_ema_ext._checkpoints import _vocabulary
from optax_ema_ext._checkpoints._vocabulary import (
    BOOKKEEPING,
    COPY_OF_WEIGHTS,
    GRADIENTS,
    HOLDER,
    LAYER_ARRAY,
    LOSS_WEIGHT,
)
from optax_ema_ext._checkpoints.rules._optimizers import Findings
from optax_ema_ext._checkpoints.rules._roles import (
    MODEL,
    SCHEDULE_FREE,
    TRAINED,
    Kind,
    Role,
)
from optax_ema_ext._checkpoints.rules._structure import Structure, ancestors
from optax_ema_ext._checkpoints.stored._leaves import Spec
from optax_ema_ext._util._keys import Key

_NUMBERED = re.compile(r"(arr_)?\d+")  # An item of a list, also as NumPy saves one.


@dataclasses.dataclass(frozen=True)
class _Subtree:
    """What a rule is asked about.

    Attributes:
      node: The subtree's path.
      tree: The whole checkpoint.
      optimizers: What is known of the optimizer's state there.
      holders: The nodes with a name like "params" beside `node`, or beside an ancestor.
      is_in_a_state: Whether a training state is above `node`.
    """

    node: Key
    tree: Structure
    optimizers: Findings
    holders: frozenset[Key] = frozenset()
    is_in_a_state: bool = False

    @property
    def name(self) -> str:
        return self.node[-1] if self.node else ""

    @property
    def is_beside_params(self) -> bool:
        return any(holder[-1] == "params" for holder in self.holders)

    def holds_any(self, nodes: set[Key]) -> bool:
        """Whether any of `nodes` lies strictly below this subtree's node."""
        depth = len(self.node)
        return any(len(x) > depth and x[:depth] == self.node for x in nodes)

    def twins(self) -> list[Key]:
        """The other subtrees that have all of this one's paths and shapes."""
        if self.tree.is_leaf(self.node):
            return []
        return list(self.tree.repeats(self.node, self.node))


def roles_of_subtrees(tree: Structure, optimizers: Findings) -> dict[Key, Role]:
    """The roles of some nodes. A leaf has the role of the nearest such node above."""
    roles: dict[Key, Role] = {(): MODEL}
    above_an_optimizer = set()
    for state in optimizers.states:
        above_an_optimizer.update(ancestors(state))
    waiting = [_Subtree((), tree, optimizers)]
    while waiting:
        subtree = waiting.pop()
        node = subtree.node
        holds_an_optimizer = node in above_an_optimizer
        is_a_state = holds_an_optimizer or _shows_training(subtree)
        role = _role_of(subtree, is_a_state, holds_an_optimizer)
        if role:
            roles[node] = role
            continue
        holders = subtree.holders.union(tree.holders(node))
        is_in_a_state = subtree.is_in_a_state or is_a_state
        for child in tree.children(node):
            waiting.append(_Subtree(child, tree, optimizers, holders, is_in_a_state))
    for state in optimizers.states:
        if tree.names(state) >= _vocabulary.SCHEDULE_FREE:
            roles[(*state, "z")] = SCHEDULE_FREE
    return roles


def _role_of(
    subtree: _Subtree, is_a_state: bool, holds_an_optimizer: bool
) -> Role | None:
    """The role of a whole subtree, or None if its children are judged one by one."""
    if subtree.node in subtree.optimizers.states:
        return Role(Kind.OPTIMIZER, "it has the form of one")
    if holds_an_optimizer:
        return None
    if is_a_state:
        rules = _ANYWHERE
    elif subtree.is_in_a_state or subtree.name == "params":
        rules = _ANYWHERE + _IN_A_STATE
    else:
        rules = _ANYWHERE + _IN_A_MODEL
    for rule in rules:
        role = rule(subtree)
        if role is not None:
            return role
    return None


# The signs of a training state.


def _shows_training(subtree: _Subtree) -> bool:
    """Whether a counter, a metric or a second copy stands beside the weights."""
    tree = subtree.tree
    node = subtree.node
    is_top = node == tree.top
    if not (is_top or tree.holders(node)):
        return False
    # At the top, an integer of any name counts as a counter.
    has_a_counter = tree.has_integer(node) if is_top else tree.has_counter(node)
    if has_a_counter:
        return True
    return any(_is_a_sign_of_training(subtree, child) for child in tree.children(node))


def _is_a_sign_of_training(subtree: _Subtree, child: Key) -> bool:
    return (
        _is_a_metric_beside_weights(subtree.tree, child)
        or _is_a_copy_beside_weights(subtree.tree, child)
        or _is_a_doubtful_opt_state(subtree.optimizers, child)
    )


def _is_a_metric_beside_weights(tree: Structure, node: Key) -> bool:
    if not _has_a_bookkeeping_name(tree, node):
        return False
    if "params" in tree.names(node[:-1]):
        return tree.is_leaf(node) or not tree.is_layers(node)
    if not tree.is_scalars(node):
        return False
    return tree.is_leaf(node) or bool(tree.holders(node[:-1]))


def _is_a_copy_beside_weights(tree: Structure, holder: Key) -> bool:
    """Whether a node that holds weights has a twin that only training would keep.

    A model may have twin networks, but has no twin of its `params`, and no gradients.
    """
    if not HOLDER.fullmatch(holder[-1]) or tree.is_leaf(holder):
        return False
    parent = holder[:-1]
    for twin in tree.repeats(holder, holder):
        is_below_parent = len(twin) > len(parent) and twin[: len(parent)] == parent
        if not is_below_parent:
            continue
        is_named_as_gradients = GRADIENTS.search(twin[-1])
        if holder[-1] == "params":
            if is_named_as_gradients or not HOLDER.fullmatch(twin[-1]):
                return True
        elif is_named_as_gradients and twin[:-1] == parent:
            return True
    return False


def _is_a_doubtful_opt_state(optimizers: Findings, node: Key) -> bool:
    return node in optimizers.doubtful and "state" in node[-1].lower()


def _has_a_bookkeeping_name(tree: Structure, node: Key) -> bool:
    """Whether a node has floats under a name like "loss", and no loss's own weights."""
    floats = tree.floats(node)
    if not floats or not BOOKKEEPING.search(node[-1]):
        return False
    return not any(LOSS_WEIGHT.fullmatch(leaf[-1]) for leaf in floats)


# The rules. Each gives a role, or None if it does not apply.


def _trained_weights(subtree: _Subtree) -> Role | None:
    """What an optimizer's state repeats is a weight, unless it may be the gradients."""
    trained = subtree.optimizers.trained
    if subtree.node not in trained:
        return None
    is_named_as_gradients = subtree.is_in_a_state and GRADIENTS.search(subtree.name)
    is_outermost = subtree.node[:-1] not in trained
    if is_named_as_gradients and is_outermost and trained.intersection(subtree.twins()):
        return None
    return TRAINED


def _running_sums(subtree: _Subtree) -> Role | None:
    """A sum means something only with its count, so both come from one input."""
    tree = subtree.tree
    node = subtree.node
    has_a_count = "count" in tree.names(node) and tree.is_scalars((*node, "count"))
    if not (has_a_count or tree.has_integer(node)):
        return None
    if node == tree.top or tree.holders(node):
        return None
    subtrees = [child for child in tree.children(node) if not tree.is_leaf(child)]
    has_a_sum = any(map(_vocabulary.RUNNING_SUM.search, tree.names(node)))
    if has_a_sum and not any(map(tree.is_layers, subtrees)):
        return Role(Kind.STATE, "running sums with their count")
    return None


def _flattened_state(subtree: _Subtree) -> Role | None:
    """A flat list in which the shapes recur may hold weights and their moments."""
    tree = subtree.tree
    items = tree.children(subtree.node)
    is_flat = all(tree.is_leaf(x) and _NUMBERED.fullmatch(x[-1]) for x in items)
    if not items or not is_flat or tree.is_scalars(subtree.node):
        return None
    shapes = _shapes(tree, subtree.node)
    holders = [x for x in subtree.holders if x[:-1] == subtree.node[:-1]]
    if subtree.node in holders or _is_named_as_a_copy(subtree):
        holders = []
    has_the_weights_shapes = any(
        _shapes(tree, holder).keys() == shapes.keys() for holder in holders
    )
    has_recurring_shapes = tree.has_integer(subtree.node) and min(shapes.values()) > 1
    if has_the_weights_shapes or has_recurring_shapes:
        return Role(Kind.UNCLEAR, "a flat list that may hold an optimizer's moments")
    return None


def _shapes(tree: Structure, node: Key) -> collections.Counter[tuple[int, ...]]:
    """How many floating-point arrays have each shape. Scalars do not count."""
    shapes = (tree.specs[leaf].shape for leaf in tree.floats(node))
    return collections.Counter(shape for shape in shapes if shape)


def _named_weights(subtree: _Subtree) -> Role | None:
    """A name like "params" or "logit_scale" shows weights."""
    if LOSS_WEIGHT.fullmatch(subtree.name):
        return MODEL
    if subtree.node not in subtree.holders:
        return None
    if GRADIENTS.search(subtree.name) and subtree.twins():
        return None
    has_arrays = not subtree.tree.is_scalars(subtree.node)
    if has_arrays or subtree.name == "params" or subtree.optimizers.trains_a_scalar:
        return MODEL
    return None


def _is_named_as_a_copy(subtree: _Subtree) -> bool:
    return any(map(COPY_OF_WEIGHTS.search, subtree.node))


def _possible_optimizer(subtree: _Subtree) -> Role | None:
    """One sign of an optimizer's state is not enough."""
    if subtree.node in subtree.optimizers.doubtful and not _is_named_as_a_copy(subtree):
        return Role(Kind.UNCLEAR, "it may be an optimizer's state")
    return None


def _second_copy(subtree: _Subtree) -> Role | None:
    """A twin of the weights is an average if its name or the optimizer shows that."""
    trained = subtree.optimizers.trained
    twins = subtree.twins()
    is_unnamed = subtree.name.isdigit() and not subtree.tree.is_scalars(subtree.node)
    if GRADIENTS.search(subtree.name):  # These may be of any network beside them.
        is_a_copy = any(twin[:-1] == subtree.node[:-1] for twin in twins)
    else:
        is_a_copy = is_unnamed and bool(twins)
    if not (is_a_copy or any(x in trained or x in subtree.holders for x in twins)):
        return None
    if _is_named_as_a_copy(subtree) or (trained and not GRADIENTS.search(subtree.name)):
        return Role(Kind.WEIGHT, "another copy of the weights")
    return Role(Kind.UNCLEAR, "it may be momentum, or a copy of the weights")


def _bookkeeping(subtree: _Subtree) -> Role | None:
    """A name like "loss" settles a scalar, or an array that is plainly untrained."""
    tree = subtree.tree
    node = subtree.node
    trained = subtree.optimizers.trained
    if not _has_a_bookkeeping_name(tree, node):
        return None
    if tree.is_layers(node) or subtree.holds_any(trained):
        return None
    bookkeeping = Role(Kind.STATE, "it has the name of a counter or a metric")
    if tree.is_scalars(node):
        return bookkeeping
    has_other_words = BOOKKEEPING.sub("", subtree.name).strip("_")  # As "cls_tokens".
    if has_other_words and not _vocabulary.REPLAY.search(subtree.name):
        return None
    parent = node[:-1]
    is_beside_an_optimizer = any(
        parent in ancestors(state) for state in subtree.optimizers.states
    )
    if trained and parent not in trained and is_beside_an_optimizer:
        return bookkeeping
    return Role(Kind.UNCLEAR, "an array with the name of a counter or a metric")


def _loose_scalars(subtree: _Subtree) -> Role | None:
    """Other scalars are not trained, if an optimizer's state or `params` shows that."""
    tree = subtree.tree
    if not tree.is_scalars(subtree.node):
        return None
    if any(LOSS_WEIGHT.fullmatch(x[-1]) for x in tree.floats(subtree.node)):
        return None
    is_settled = subtree.optimizers.states or subtree.is_beside_params
    if is_settled and not _lacks_its_trained_scalar(tree, subtree.optimizers):
        return Role(Kind.STATE, "a scalar beside the weights")
    return Role(Kind.UNCLEAR, "a scalar that may be trained")


def _lacks_its_trained_scalar(tree: Structure, optimizers: Findings) -> bool:
    """Whether the optimizer trains a scalar, and no scalar is named as a weight."""
    if not optimizers.trains_a_scalar:
        return False
    names = (path[-1] for path, spec in tree.specs.items() if path and not spec.shape)
    return not any(LOSS_WEIGHT.fullmatch(x) or HOLDER.fullmatch(x) for x in names)


def _table_of_data(subtree: _Subtree) -> Role | None:
    """Arrays with a position, or with one row for each example, may be a buffer."""
    tree = subtree.tree
    node = subtree.node
    parent = node[:-1]
    if not node or not (parent == tree.top or tree.holders(parent)):
        return None
    if node in subtree.holders or subtree.holds_any(subtree.optimizers.trained):
        return None
    arrays = [leaf for leaf in tree.leaves(node) if _may_hold_data(tree.specs[leaf])]
    of_layers = [x for x in arrays if any(map(LAYER_ARRAY.fullmatch, x[-2:]))]
    if tree.is_scalars(node) or 2 * len(of_layers) >= len(arrays):
        return None
    specs = [tree.specs[leaf] for leaf in arrays]
    shares_rows = len({spec.shape[0] for spec in specs}) == 1 and len(set(specs)) > 1
    is_suspect = shares_rows and not all(spec.is_float for spec in specs)
    if subtree.is_in_a_state or subtree.is_beside_params:
        # Stacked layers share a first axis too, but it is not their longest.
        is_tall = all(x.shape[0] > max(x.shape[1:], default=1) for x in specs)
        is_suspect = is_suspect or (shares_rows and is_tall) or tree.has_integer(node)
    return Role(Kind.UNCLEAR, "it may be a buffer of data") if is_suspect else None


def _may_hold_data(spec: Spec) -> bool:
    """Whether an array has axes, and is not the key or the count of a generator."""
    return bool(spec.shape) and spec.dtype != "uint32"


def _model_without_an_optimizer(subtree: _Subtree) -> Role | None:
    """If no optimizer shows the weights, they are the layers, or else all the rest."""
    tree = subtree.tree
    optimizers = subtree.optimizers
    if optimizers.trained or subtree.holds_any(optimizers.doubtful):
        return None
    if tree.is_scalars(subtree.node) or _may_be_a_replicated_metric(subtree):
        return None
    if _holds_a_twin_of_the_weights(subtree):
        return None
    return MODEL if tree.is_layers(subtree.node) or not subtree.holders else None


def _holds_a_twin_of_the_weights(subtree: _Subtree) -> bool:
    tree = subtree.tree
    twins = set()
    for holder in subtree.holders:
        if not tree.is_leaf(holder):
            twins.update(tree.repeats(holder, holder))
    return subtree.holds_any(twins)


def _may_be_a_replicated_metric(subtree: _Subtree) -> bool:
    """Whether a subtree is a vector beside the weights, with a name like "loss".

    "loss_scale" is such a metric, although it also has the name of a layer's array.
    """
    spec = subtree.tree.specs.get(subtree.node)
    is_a_vector = spec is not None and spec.ndim == 1
    return is_a_vector and bool(subtree.holders and BOOKKEEPING.search(subtree.name))


def _loose_array(subtree: _Subtree) -> Role | None:
    """An array that no other rule explains is a weight if it is named as a layer's."""
    if not subtree.tree.is_leaf(subtree.node):
        return None
    names = subtree.node[-2:]  # Haiku has "mean_ema/average".
    is_named = any(map(LAYER_ARRAY.fullmatch, names))
    if is_named and not _may_be_a_replicated_metric(subtree):
        return Role(Kind.WEIGHT, "it has the name of a layer's array")
    return Role(Kind.UNCLEAR, "an array beside the weights")


_Rules = tuple[Callable[[_Subtree], Role | None], ...]
_ANYWHERE: _Rules = _trained_weights, _running_sums, _flattened_state
_IN_A_MODEL: _Rules = (_table_of_data,)
_IN_A_STATE: _Rules = (
    _named_weights,
    _possible_optimizer,
    _second_copy,
    _bookkeeping,
    _loose_scalars,
    _table_of_data,
    _model_without_an_optimizer,
    _loose_array,
)

"""Finds the optimizer's state in a checkpoint's tree, and the weights that it trains.

An optimizer's state repeats the paths of the trained weights. So do twin networks, and
a layer may have any name. So neither a repeat nor a name counts alone. docs/formats.md
states each rule in one sentence.
"""

import dataclasses
import enum
from typing import NamedTuple

from optax_ema_ext._checkpoints import _vocabulary
from optax_ema_ext._checkpoints._vocabulary import HOLDER, OPTIMIZER, SLOT
from optax_ema_ext._checkpoints.rules._structure import Structure, ancestors
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Key

_DEEPEST_PART = 4  # How many levels below "opt_state" a moment may lie.


@dataclasses.dataclass
class Findings:
    """What the rules have shown.

    Attributes:
      states: The nodes that are an optimizer's state.
      doubtful: The nodes that may be one.
      trained: The nodes that such a state repeats.
      repeated_leaves: The arrays that such a state repeats, with the same shape.
      trains_a_scalar: Whether a state is of one bare scalar, which no path identifies.
    """

    states: set[Key] = dataclasses.field(default_factory=set)
    doubtful: set[Key] = dataclasses.field(default_factory=set)
    trained: set[Key] = dataclasses.field(default_factory=set)
    repeated_leaves: set[Key] = dataclasses.field(default_factory=set)
    trains_a_scalar: bool = False


class _Answer(enum.Enum):
    NO = enum.auto()
    MAYBE = enum.auto()
    YES = enum.auto()


class _Repeat(NamedTuple):
    """A part of a node that may be an optimizer's state, and the weights it repeats."""

    state: Key
    part: Key
    weights: Key

    @property
    def parent(self) -> Key:
        """The lowest node that holds both the state and the weights."""
        shared = (x for x in ancestors(self.state) if x == self.weights[: len(x)])
        return max(shared, key=len)

    @property
    def way_to_part(self) -> Key:
        """The path from `parent` to the part."""
        return self.part[len(self.parent) :]

    @property
    def way_to_weights(self) -> Key:
        """The path from `parent` to the weights."""
        return self.weights[len(self.parent) :]


def find(tree: Structure) -> Findings:
    """Finds the optimizer's states in a tree, and the weights that they repeat.

    The search goes up the tree, so a wrapper is judged after the state that it holds.
    """
    findings = Findings()
    for node in sorted(tree.nodes, key=lambda node: (-len(node), node)):
        answer = _judge(tree, node, findings)
        if answer is _Answer.YES:
            findings.states.add(node)
        elif answer is _Answer.MAYBE:
            findings.doubtful.add(node)
    findings.trained = _outside(findings.states, findings.trained)
    findings.repeated_leaves = _outside(findings.states, findings.repeated_leaves)
    return findings


def _outside(states: set[Key], nodes: set[Key]) -> set[Key]:
    """The nodes that are neither one of `states` nor below one."""
    return {node for node in nodes if _keys.covering(states, node) is None}


def _judge(tree: Structure, node: Key, findings: Findings) -> _Answer:
    """Whether a node is an optimizer's state. It adds the repeats to `findings`."""
    if _has_known_fields(tree, node):
        _note_what_its_slots_repeat(tree, node, findings)
        return _Answer.YES
    if _wraps_a_state(tree, node, findings):
        return _Answer.YES
    if not node or tree.holders(node):
        return _Answer.NO
    answers = {x: _judge_repeat(tree, x) for x in _repeats_in(tree, node)}
    for repeat, answer in answers.items():
        if answer is _Answer.YES:
            _note_repeat(tree, repeat, findings)
    if _Answer.YES in answers.values():
        return _Answer.YES
    if _Answer.MAYBE in answers.values():
        return _Answer.MAYBE
    return _judge_without_a_repeat(tree, node)


def _is_named_opt_state(name: str) -> bool:
    return bool(OPTIMIZER.fullmatch(name)) and "state" in name.lower()


def _is_a_scalar(tree: Structure, node: Key) -> bool:
    """Whether a node is a leaf, and is no floating-point array with an axis."""
    return tree.is_leaf(node) and tree.is_scalars(node)


def _slots(tree: Structure, node: Key) -> list[Key]:
    """The children that hold floats, apart from scalars like a learning rate."""
    slots = []
    for child in tree.children(node):
        if not tree.floats(child):
            continue
        if SLOT.fullmatch(child[-1]) or not _is_a_scalar(tree, child):
            slots.append(child)
    return slots


def _has_only_slots(tree: Structure, node: Key) -> bool:
    """Whether all of a node's arrays are under names like "mu" and "trace"."""
    slots = _slots(tree, node)
    return bool(slots) and all(SLOT.fullmatch(x[-1]) for x in slots)


def _is_a_chain(tree: Structure, node: Key) -> bool:
    """Whether a node is a list with an empty item, as a stateless transform leaves."""
    return tree.is_list(node) and not tree.empty.isdisjoint(tree.children(node))


def _has_known_fields(tree: Structure, node: Key) -> bool:
    """Whether a node has the fields of a known state, or a counter and only slots."""
    names = tree.names(node)
    if any(fields <= names for fields in _vocabulary.SIGNATURES):
        return True
    is_counted = tree.has_counter(node) or _vocabulary.UNCOUNTED_SLOT in names
    return is_counted and _has_only_slots(tree, node)


def _note_what_its_slots_repeat(tree: Structure, node: Key, findings: Findings) -> None:
    slots = _slots(tree, node)
    slots = [x for x in slots if x[-1] not in _vocabulary.SLOTS_OF_SETTINGS]
    shaped = [slot for slot in slots if not _is_a_scalar(tree, slot)]
    if slots and not shaped:
        findings.trains_a_scalar = True
    for slot in shaped:
        for weights in tree.repeats(slot, node, exact=tree.is_leaf(slot)):
            _note_repeat(tree, _Repeat(node, slot, weights), findings)


def _note_repeat(tree: Structure, repeat: _Repeat, findings: Findings) -> None:
    """Notes the weights of a repeat as trained, and the arrays that match in shape."""
    findings.trained.add(repeat.weights)
    holds_the_state = repeat.weights == repeat.parent
    for moment in tree.floats(repeat.part):
        leaf = repeat.weights + moment[len(repeat.part) :]
        if tree.specs[leaf].shape == tree.specs[moment].shape:
            findings.repeated_leaves.add(leaf)
        if holds_the_state:  # The weights are its siblings, with no node of their own.
            findings.trained.add(leaf[: len(repeat.weights) + 1])


def _wraps_a_state(tree: Structure, node: Key, findings: Findings) -> bool:
    """Whether a node holds a state, and nothing but more of the optimizer."""
    children = tree.children(node)
    if findings.states.isdisjoint(children) or tree.holders(node):
        return False
    if _has_only_slots(tree, node) and (node or tree.has_counter(node)):
        return True
    others = [x for x in children if x not in findings.states]
    if not findings.trained.isdisjoint([node, *others]):
        return False
    if node and OPTIMIZER.fullmatch(node[-1]):
        return True
    return all(_could_be_a_transforms_state(tree, x) for x in others)


def _could_be_a_transforms_state(tree: Structure, node: Key) -> bool:
    if node in tree.empty or _has_only_slots(tree, node):
        return True
    return tree.is_list(node[:-1]) and not tree.is_leaf(node) and tree.is_scalars(node)


def _parts_to_compare(tree: Structure, node: Key) -> set[Key]:
    """The nodes, at or below `node`, that could be moments if `node` is a state.

    There are none unless the node has the name or the counter of a state.
    """
    if OPTIMIZER.fullmatch(node[-1]):
        parts = set()
        for leaf in tree.floats(node):
            parts.update(ancestors(leaf)[len(node) : len(node) + _DEEPEST_PART + 1])
        return parts
    if SLOT.fullmatch(node[-1]):
        return set() if _is_a_scalar(tree, node) else {node}
    if tree.has_counter(node):
        return {slot for slot in _slots(tree, node) if not tree.is_leaf(slot)}
    return set()


def _repeats_in(tree: Structure, node: Key) -> list[_Repeat]:
    """Each part of a node that repeats a subtree outside the node."""
    exact = not _is_named_opt_state(node[-1])  # Adafactor's moments have other shapes.
    repeats = []
    for part in sorted(_parts_to_compare(tree, node)):
        for weights in tree.repeats(part, node, exact=exact):
            repeats.append(_Repeat(node, part, weights))
    return repeats


def _judge_repeat(tree: Structure, repeat: _Repeat) -> _Answer:
    """Whether a repeat is that of an optimizer's state."""
    if _is_between_layers(tree, repeat):
        return _Answer.NO
    is_a_slot = SLOT.fullmatch(repeat.state[-1])
    if not (is_a_slot or _has_an_optimizers_name(repeat) or _is_in_a_list(repeat)):
        return _Answer.MAYBE  # A counter and a copy of the weights may be an EMA.
    between = ancestors(repeat.part)[len(repeat.parent) + 1 :]
    if any(_is_a_chain(tree, node) for node in between):
        return _Answer.YES
    if not all(map(HOLDER.fullmatch, repeat.way_to_weights[1:])):
        return _Answer.NO  # The part repeats a layer, and not a model.
    if any(map(_is_named_opt_state, repeat.way_to_part)):
        return _Answer.YES
    if not _could_be_a_training_state(tree, repeat.parent):
        return _Answer.NO
    if repeat.weights[-1:] == ("params",):
        return _Answer.YES
    signs = _weak_signs(tree, repeat)
    if len(signs) > 1:
        return _Answer.YES
    return _Answer.MAYBE if signs else _Answer.NO


def _weak_signs(tree: Structure, repeat: _Repeat) -> list[str]:
    """The weak signs of a state in a repeat. A model may show one, but never two."""
    parent = repeat.parent
    is_a_saved_tuple = parent == tree.top and tree.is_list(parent)
    signs = {
        "an optimizer's name": _has_an_optimizers_name(repeat),
        "a place in a list": _is_in_a_list(repeat),
        "a counter of its own": tree.has_counter(repeat.state),
        "a counter beside it": tree.has_integer(parent),
        "named weights": any(map(HOLDER.fullmatch, repeat.way_to_weights[-1:])),
        "a saved tuple": is_a_saved_tuple and len(repeat.way_to_part) > 1,
    }
    return [name for name, is_present in signs.items() if is_present]


def _is_between_layers(tree: Structure, repeat: _Repeat) -> bool:
    """Whether both sides are layers with names like "mu", or are two moments."""
    if _has_only_slots(tree, repeat.state[:-1]):
        return _has_only_slots(tree, repeat.weights[:-1])
    return bool(SLOT.fullmatch(repeat.state[-1])) and len(repeat.way_to_part) > 1


def _has_an_optimizers_name(repeat: _Repeat) -> bool:
    return any(map(OPTIMIZER.fullmatch, repeat.way_to_part))


def _is_in_a_list(repeat: _Repeat) -> bool:
    """Whether the part lies as it would in the state of an `optax.chain`."""
    if OPTIMIZER.fullmatch(repeat.state[-1]):
        return repeat.weights == repeat.parent and repeat.part[-1].isdigit()
    return len(repeat.way_to_part) > 2 and repeat.part[-2].isdigit()


def _could_be_a_training_state(tree: Structure, node: Key) -> bool:
    return node == tree.top or tree.has_integer(node) or bool(tree.holders(node))


def _judge_without_a_repeat(tree: Structure, node: Key) -> _Answer:
    """Judges a state with no arrays, or with flattened or quantized ones."""
    if tree.is_leaf(node):
        return _Answer.MAYBE if _is_a_flattened_moment(tree, node) else _Answer.NO
    is_named = OPTIMIZER.fullmatch(node[-1])
    if not (is_named or _is_a_chain(tree, node)):
        return _Answer.NO
    is_beside_a_counter = tree.has_integer(node[:-1])
    is_in_a_state = is_beside_a_counter or bool(tree.holders(node[:-1]))
    if _is_named_opt_state(node[-1]):
        return _Answer.YES if is_in_a_state else _judge_a_lone_opt_state(tree, node)
    if is_in_a_state and not tree.floats(node):
        return _Answer.YES
    if not (is_named and is_in_a_state):
        return _Answer.NO
    if is_beside_a_counter or not tree.is_layers(node):
        return _Answer.MAYBE
    return _Answer.NO


def _is_a_flattened_moment(tree: Structure, leaf: Key) -> bool:
    parent = leaf[:-1]
    is_in_a_list = bool(parent) and parent[-1].isdigit()
    is_a_slot = bool(SLOT.fullmatch(leaf[-1]) and tree.floats(leaf))
    return is_a_slot and is_in_a_list and _has_only_slots(tree, parent)


def _judge_a_lone_opt_state(tree: Structure, node: Key) -> _Answer:
    """Judges an "opt_state" with no sign of training beside it.

    The name then counts only with a counter, a chain, or nothing but scalars.
    """
    is_one_layer = tree.is_layers(node) and all(map(tree.is_leaf, tree.children(node)))
    if is_one_layer or "params" in node[:-1]:
        return _Answer.NO
    has_integers = any(not tree.specs[x].is_float for x in tree.leaves(node))
    if has_integers or _is_a_chain(tree, node) or tree.is_scalars(node):
        return _Answer.YES
    return _Answer.MAYBE

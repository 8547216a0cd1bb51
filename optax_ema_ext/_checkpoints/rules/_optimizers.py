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
      repeated_leaves: The arrays that it repeats, with the same shape.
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
        return self.part[len(self.parent) :]

    @property
    def way_to_weights(self) -> Key:
        return self.weights[len(self.parent) :]


def find(tree: Structure) -> Findings:
    """Goes up the tree, so that a wrapper is judged after the state that it holds."""
    findings = Findings()
    for node in sorted(tree.nodes, key=lambda node: (-len(node), node)):
        answer = _judge(tree, node, findings)
        if answer is _Answer.YES:
            findings.states.add(node)
        elif answer is _Answer.MAYBE:
            findings.doubtful.add(node)
    for nodes in (findings.trained, findings.repeated_leaves):
        nodes -= {x for x in nodes if _keys.covering(findings.states, x) is not None}
    return findings


def _judge(tree: Structure, node: Key, findings: Findings) -> _Answer:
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
    for answer in (_Answer.YES, _Answer.MAYBE):
        if answer in answers.values():
            return answer
    return _judge_without_a_repeat(tree, node)


def _is_named_opt_state(name: str) -> bool:
    return bool(OPTIMIZER.fullmatch(name)) and "state" in name.lower()


def _slots(tree: Structure, node: Key) -> list[Key]:
    """The children that hold floats, apart from scalars like a learning rate."""
    slots = []
    for child in tree.children(node):
        is_a_scalar = tree.is_leaf(child) and tree.is_scalars(child)
        if tree.floats(child) and (SLOT.fullmatch(child[-1]) or not is_a_scalar):
            slots.append(child)
    return slots


def _has_only_slots(tree: Structure, node: Key) -> bool:
    """Whether all its arrays are under names like "mu" and "trace"."""
    slots = _slots(tree, node)
    return bool(slots) and all(SLOT.fullmatch(x[-1]) for x in slots)


def _is_a_chain(tree: Structure, node: Key) -> bool:
    """Whether it is a list with an empty item, which a stateless transform leaves."""
    return tree.is_list(node) and not tree.empty.isdisjoint(tree.children(node))


def _has_known_fields(tree: Structure, node: Key) -> bool:
    names = tree.names(node)
    if any(fields <= names for fields in _vocabulary.SIGNATURES):
        return True
    is_counted = tree.has_counter(node) or _vocabulary.UNCOUNTED_SLOT in names
    return is_counted and _has_only_slots(tree, node)


def _note_what_its_slots_repeat(tree: Structure, node: Key, findings: Findings) -> None:
    slots = _slots(tree, node)
    slots = [x for x in slots if x[-1] not in _vocabulary.SLOTS_OF_SETTINGS]
    shaped = [x for x in slots if not (tree.is_leaf(x) and tree.is_scalars(x))]
    if slots and not shaped:
        findings.trains_a_scalar = True
    for slot in shaped:
        for weights in tree.repeats(slot, node, exact=tree.is_leaf(slot)):
            _note_repeat(tree, _Repeat(node, slot, weights), findings)


def _note_repeat(tree: Structure, repeat: _Repeat, findings: Findings) -> None:
    findings.trained.add(repeat.weights)
    holds_the_state = repeat.weights == repeat.parent
    for moment in tree.floats(repeat.part):
        leaf = repeat.weights + moment[len(repeat.part) :]
        if tree.specs[leaf].shape == tree.specs[moment].shape:
            findings.repeated_leaves.add(leaf)
        if holds_the_state:  # The weights are its siblings, with no node of their own.
            findings.trained.add(leaf[: len(repeat.weights) + 1])


def _wraps_a_state(tree: Structure, node: Key, findings: Findings) -> bool:
    """Whether it holds a state, and nothing but more of the optimizer."""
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


def _repeats_in(tree: Structure, node: Key) -> list[_Repeat]:
    """It looks into a node that has the name or the counter of a state."""
    parts: set[Key] = set()
    if OPTIMIZER.fullmatch(node[-1]):
        for leaf in tree.floats(node):
            parts.update(ancestors(leaf)[len(node) : len(node) + _DEEPEST_PART + 1])
    elif SLOT.fullmatch(node[-1]):
        if not (tree.is_leaf(node) and tree.is_scalars(node)):
            parts.add(node)
    elif tree.has_counter(node):
        parts.update(x for x in _slots(tree, node) if not tree.is_leaf(x))
    exact = not _is_named_opt_state(node[-1])  # Adafactor's moments have other shapes.
    return [
        _Repeat(node, part, weights)
        for part in sorted(parts)
        for weights in tree.repeats(part, node, exact=exact)
    ]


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
        return _Answer.NO  # It repeats a layer, and not a model.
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
    """Each of these occurs in models too, but no two of them."""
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
    if is_named and (
        is_beside_a_counter or (is_in_a_state and not tree.is_layers(node))
    ):
        return _Answer.MAYBE
    return _Answer.NO


def _is_a_flattened_moment(tree: Structure, leaf: Key) -> bool:
    parent = leaf[:-1]
    is_in_a_list = bool(parent) and parent[-1].isdigit()
    is_a_slot = bool(SLOT.fullmatch(leaf[-1]) and tree.floats(leaf))
    return is_a_slot and is_in_a_list and _has_only_slots(tree, parent)


def _judge_a_lone_opt_state(tree: Structure, node: Key) -> _Answer:
    """Nothing beside it shows training, so its name needs a counter or a chain."""
    is_one_layer = tree.is_layers(node) and all(map(tree.is_leaf, tree.children(node)))
    if is_one_layer or "params" in node[:-1]:
        return _Answer.NO
    has_integers = any(not tree.specs[x].is_float for x in tree.leaves(node))
    if has_integers or _is_a_chain(tree, node) or tree.is_scalars(node):
        return _Answer.YES
    return _Answer.MAYBE

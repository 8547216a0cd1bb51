"""Says which leaves of a checkpoint are weights. docs/formats.md lists the rules.

A tree is a model, and all its floats are weights, unless it shows that it is a training
state. There, each subtree is judged by what it repeats, and then by its name.
"""

import collections
import enum
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from optax_ema_ext._io import _names
from optax_ema_ext._io._leaves import Spec
from optax_ema_ext._io.inputs import _structure
from optax_ema_ext._io.inputs._structure import HOLDER, LAYER_ARRAY, Structure
from optax_ema_ext._tree import _keys
from optax_ema_ext._tree._keys import Key


def _words(pattern: str) -> re.Pattern[str]:
    """Finds one of these words in a name such as "best_loss"."""
    return re.compile(rf"(?<![a-z])({pattern})(?![a-z])", re.IGNORECASE)


_BOOKKEEPING = _words(
    "loss(es)?|lr|learning_rate|steps?|epochs?|iter|iterations?|iterator|tokens|seen"
    "|best|metrics?|acc|accuracy|history|timer?|seconds|elapsed|dynamic_scale|scaler"
    "|schedule|scheduler|rngs?|replay|grad_norm|flops|config|hparams"
)
COPY_OF_WEIGHTS = _words("ema|swa|avg|averaged?|averaging|target|teacher|slow|shadow")
_GRADIENTS = _words(r"grads?|gradients?|accum\w*|momentum|moments?|velocity|fisher")
_LOSS_WEIGHT = re.compile(
    r"logit_(scale|bias)|temperature|log_(alpha|std|sigma|vars?|scale|temp\w*)"
)
_NORMALIZATION = re.compile(r"norm_stats|(^|/)(un)?normalize_(inputs|targets|outputs)/")
_ADAPTER = re.compile("lora|hada_|lokr_", re.IGNORECASE)
_FP8_STATE = re.compile(r"(input|kernel|output_grad)_(scale|amax_history)")


class Kind(enum.Enum):
    WEIGHT = "weight"
    OPTIMIZER = "optimizer's state"
    STATE = "other state"
    UNCLEAR = "unclear"


class Role(NamedTuple):
    kind: Kind
    reason: str


_MODEL = Role(Kind.WEIGHT, "part of a model")
_TRAINED = Role(Kind.WEIGHT, "the optimizer's state repeats it")
_NOT_FLOAT = Role(Kind.STATE, "it is not floating-point")
SCHEDULE_FREE = Role(Kind.WEIGHT, "schedule-free's evaluation weights depend on it")
# These describe the model, so they must be the same in every input.
CODES = Role(Kind.STATE, "quantized codes")
LORA_SCALE = Role(Kind.STATE, "a LoRA's scale")
NORMALIZATION = Role(Kind.STATE, "statistics that normalize the data")


def _may_be_codes(path: Key, spec: Spec) -> bool:
    """Whether integers have the form of codes, which may be packed in wider ones."""
    is_prng_key = spec.dtype == "uint32" and spec.shape[-1:] in ((2,), (4,))
    is_counter = any(map(_BOOKKEEPING.search, path[-1:])) or "count" in _keys.spell(
        path
    )
    has_form = spec.ndim > (spec.dtype.itemsize > 1) and spec.dtype.kind != "b"
    return has_form and not (is_prng_key or is_counter)


def _is_lora_scale(tree: Structure, path: Key) -> bool:
    is_named = path[-1:] in (("alpha",), ("lora_alpha",), ("scaling",))
    return is_named and any(map(_ADAPTER.search, tree.children[path[:-1]]))


def assign(
    specs: Mapping[Key, Spec | None],
    numbers: Iterable[Key] = (),
    empty: Iterable[Key] = (),
) -> dict[Key, Role]:
    """The role of each leaf.

    Args:
      specs: The leaves, with None for a string.
      numbers: Those that were saved from Python floats.
      empty: The tree's empty nodes.
    """
    paths = {key: _names.parts(key) for key in specs}
    siblings = collections.Counter(path[:-1] for path in paths.values())
    paths = {k: _keys.bare(x) if siblings[x[:-1]] == 1 else x for k, x in paths.items()}
    arrays = {paths[key]: spec for key, spec in specs.items() if spec}
    tree = Structure(arrays, map(_names.parts, empty))
    judge, numbers = _Judge(tree), set(numbers)

    def role(key: Key, path: Key) -> Role:
        found = judge.roles[_keys.covering(judge.roles, path) or ()]
        if found.kind is Kind.OPTIMIZER:
            return found
        if path in arrays and _NORMALIZATION.search(_keys.spell(path)):
            return NORMALIZATION
        if path in arrays and not arrays[path].shape and _is_lora_scale(tree, path):
            return LORA_SCALE
        if path not in arrays or not arrays[path].is_float:
            is_codes = path in arrays and _may_be_codes(path, arrays[path])
            return CODES if is_codes and found.kind is Kind.WEIGHT else _NOT_FLOAT
        if "_overwrite_with_gradient" in path or (
            "input_amax_history" in tree.children.get(path[:-1], ())
            and _FP8_STATE.fullmatch(path[-1])
        ):
            return Role(Kind.STATE, "an fp8 scale or history")
        if key in numbers and found is not _TRAINED and "params" not in path:
            return Role(Kind.STATE, "a Python float")
        return found

    return {key: role(key, path) for key, path in paths.items()}


class _Judge:
    """Goes down the tree.

    Attributes:
      roles: The role of some nodes. A leaf has that of the nearest one above it.
    """

    def __init__(self, tree: Structure) -> None:
        self._tree = tree
        self.roles: dict[Key, Role] = {(): _MODEL}
        self._above_optimizer = {x[:n] for x in tree.optimizer for n in range(len(x))}
        self._above_doubt = {x[:n] for x in tree.doubtful for n in range(len(x))}
        scalars = [path[-1] for path, x in tree.specs.items() if path and not x.shape]
        self._lacks_a_trained_scalar = tree.trains_a_scalar and not any(
            _LOSS_WEIGHT.fullmatch(name) or HOLDER.fullmatch(name) for name in scalars
        )
        self._visit((), in_state=False)
        for node in tree.optimizer:
            if tree.children[node].keys() >= _structure.SCHEDULE_FREE:
                self.roles[(*node, "z")] = SCHEDULE_FREE

    def _visit(self, node: Key, in_state: bool) -> None:
        """`in_state` says that a training state is above the node."""
        tree, is_state = self._tree, self._is_training_state(node)
        if node in tree.optimizer:
            role = Role(Kind.OPTIMIZER, "it has the form of one")
        elif (
            node in tree.trained
            and node not in self._above_optimizer
            and not (in_state and _GRADIENTS.search(node[-1]))
        ):
            role = _TRAINED
        elif is_state or not (in_state or node[-1:] == ("params",)):
            role = None
        else:
            role = self._in_state(node)
        if role:
            self.roles[node] = role
        for child in () if role else tree.below(node):
            self._visit(child, in_state or is_state)

    def _is_training_state(self, node: Key) -> bool:
        """Whether it has an optimizer, a counter or a metric beside the weights."""
        tree = self._tree
        if node in self._above_optimizer:
            return True
        has_holder = bool(tree.holders(node))
        if not has_holder and node != tree.top:
            return False
        return tree.has_counter(node, named=node != tree.top) or any(
            has_holder or x in tree.specs
            for x in tree.below(node)
            if self._is_bookkeeping(x)
            and (tree.is_scalars(x) or "params" in tree.children[node])
        )

    def _is_bookkeeping(self, node: Key) -> bool:
        """Whether it has floats under a name like "loss", and no loss's own weights."""
        floats = self._tree.floats[node]
        is_named = floats and _BOOKKEEPING.search(node[-1])
        is_trained = any(_LOSS_WEIGHT.fullmatch(path[-1]) for path in floats)
        return bool(is_named) and not (is_trained or self._tree.is_layers(node))

    def _in_state(self, node: Key) -> Role | None:
        """Judges a subtree of a training state, or leaves that to its children."""
        tree, name = self._tree, node[-1]
        above = [node[:n] for n in range(len(node))]
        holders = [holder for x in above for holder in tree.holders(x)]
        is_copy = any(map(COPY_OF_WEIGHTS.search, node))
        is_holder = (
            name == "params" or tree.trains_a_scalar or not tree.is_scalars(node)
        )
        if (is_holder and node in holders) or _LOSS_WEIGHT.fullmatch(name):
            return _MODEL
        if node in tree.doubtful and not is_copy:
            return Role(Kind.UNCLEAR, "it may be an optimizer's state")
        twins = [] if node in tree.specs else list(tree.repeated(node, node))
        is_unnamed = name.isdigit() and not tree.is_scalars(node)
        if any(x in tree.trained or x in holders or is_unnamed for x in twins):
            if is_copy or (tree.trained and not _GRADIENTS.search(name)):
                return Role(Kind.WEIGHT, "another copy of the weights")
            return Role(Kind.UNCLEAR, "it may be momentum, or a copy of the weights")
        if self._is_bookkeeping(node):
            return Role(Kind.STATE, "it has the name of a counter or a metric")
        if tree.is_scalars(node):
            if any(_LOSS_WEIGHT.fullmatch(path[-1]) for path in tree.floats[node]):
                return None
            is_settled = tree.optimizer or any(x[-1] == "params" for x in holders)
            if is_settled and not self._lacks_a_trained_scalar:
                return Role(Kind.STATE, "a scalar beside the weights")
            return Role(Kind.UNCLEAR, "a scalar that may be trained")
        is_model = tree.is_layers(node) or not holders
        if is_model and not tree.trained and node not in self._above_doubt:
            return _MODEL
        if node not in tree.specs:
            return None
        if any(map(LAYER_ARRAY.fullmatch, node[-2:])):  # Haiku has "mean_ema/average".
            return Role(Kind.WEIGHT, "it has the name of a layer's array")
        return Role(Kind.UNCLEAR, "an array beside the weights")

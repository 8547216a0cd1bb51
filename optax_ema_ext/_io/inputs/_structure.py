"""Finds the optimizer's state in a checkpoint's tree, and the weights that it trains.

An optimizer's state repeats the paths of the trained weights. So do twin networks, and
a layer may have any name. So neither a repeat nor a name counts without other signs.
"""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping

from optax_ema_ext._io._leaves import Spec
from optax_ema_ext._io._names import OPTIMIZER
from optax_ema_ext._tree import _keys
from optax_ema_ext._tree._keys import Key

# Names that say that a subtree holds weights, and those of a layer's own arrays.
HOLDER = re.compile(r"(\w+_)?(params|models?|weights|variables|batch_stats)(_\w+)?")
LAYER_ARRAY = re.compile(
    r"(.*_)?(kernel|bias|weights?|scale|embed\w*|w|b|gamma|beta|offset|mean|var\w*|std)"
    r"(_.*)?|lora.*"
)
# The fields in which optax's and PyTorch's optimizers, and their wrappers, keep arrays.
_SLOT = re.compile(
    r"mu|nu(_max)?|trace|momentum(_buffer)?|velocity|[mvngrs]|m[12]|x0|params0|e_[gx]"
    r"|v_(row|col)|(max_)?exp_avg(_sq)?|(grad_)?sum_of_squares|grad(s|_acc|_sum(_sq)?)?"
    r"|acc_grads|previous_gradient|step_sizes|prev_updates|max_dist|init_params"
    r"|projector|ns_coeffs|info|hyperparams|inner_(opt_)?states?"
    r"|(fast|base_optimizer)_state"
)
SCHEDULE_FREE = {"weight_sum", "max_lr", "z"}
# States that are known by their fields alone: ours, L-BFGS's, COCOB's and SAM's.
_SIGNATURES = (
    {"ema_step", "ema_average"},
    {"ema_step", "ema_total_error"},
    {"ema_parked", "ema_live"},
    {"posthoc_step", "posthoc_origin"},
    {"diff_params_memory", "weights_memory"},
    {"init_particles", "subgradients"},
    {"adv_state", "steps_since_sync"},
    SCHEDULE_FREE,
)
_COUNTER = re.compile(r"t|(\w+_)?(count|steps?|iter|iterations?)(_\w+)?", re.IGNORECASE)


def _is_plainly_optimizers(name: str) -> bool:
    return bool(OPTIMIZER.fullmatch(name)) and "state" in name.lower()


class Structure:
    """A tree's nodes by path, with one name for each level.

    Args:
      specs: Its arrays.
      empty: Its empty nodes, which is what a stateless step of an optimizer leaves.

    Attributes:
      children: The names below each node.
      floats: The floating-point arrays at or below each node.
      top: The first node that branches.
      optimizer: The nodes that are an optimizer's state.
      doubtful: The nodes that may be one.
      trained: The nodes that such a state repeats.
      trains_a_scalar: Whether a state is of one bare scalar, which no path identifies.
    """

    def __init__(self, specs: Mapping[Key, Spec], empty: Iterable[Key]) -> None:
        self.specs, self._empty = specs, set(empty)
        self.children: dict[Key, dict[str, None]] = collections.defaultdict(dict)
        self.floats: dict[Key, list[Key]] = collections.defaultdict(list)
        self._by_ending: dict[Key, list[Key]] = collections.defaultdict(list)
        for path in (*specs, *self._empty):
            for n, name in enumerate(path):
                self.children[path[:n]][name] = None
        for path in (path for path, spec in specs.items() if spec.is_float):
            for n in range(len(path) + 1):
                self.floats[path[:n]].append(path)
                self._by_ending[path[n:]].append(path[:n])
        self.top: Key = ()
        while len(children := self.below(self.top)) == 1:
            (self.top,) = children
        self.optimizer: set[Key] = set()
        self.doubtful: set[Key] = set()
        self.trained: set[Key] = set()
        self.trains_a_scalar = False
        for node in sorted({*self.children, *specs, *self._empty}, key=len)[::-1]:
            if self._has_fields(node) or self._wraps(node) or self._has_signs(node):
                self.optimizer.add(node)
        self.trained = {x for x in self.trained if not self.is_optimizers(x)}

    def is_optimizers(self, node: Key) -> bool:
        return _keys.covering(self.optimizer, node) is not None

    def below(self, node: Key) -> list[Key]:
        return [(*node, name) for name in self.children.get(node, ())]

    def is_scalars(self, node: Key) -> bool:
        """Whether no floating-point array at or below `node` has an axis."""
        return not any(self.specs[path].shape for path in self.floats[node])

    def is_layers(self, node: Key) -> bool:
        """Whether it has arrays with the names that layers give them."""
        arrays = (path for path in self.floats[node] if self.specs[path].shape)
        return any(LAYER_ARRAY.fullmatch(path[-1]) for path in arrays)

    def holders(self, node: Key) -> list[Key]:
        named = (x for x in self.below(node) if HOLDER.fullmatch(x[-1]))
        return [x for x in named if self.floats[x] and not _SLOT.fullmatch(x[-1])]

    def has_counter(self, node: Key, *, named: bool = True) -> bool:
        """Whether an integer scalar is directly below `node`. pmap gives it an axis."""
        return any(
            spec.ndim <= (name == "count") and (_COUNTER.fullmatch(name) or not named)
            for name in self.children.get(node, ())
            if (spec := self.specs.get((*node, name))) and not spec.is_float
        )

    def repeated(self, node: Key, outside: Key, *, exact: bool = True) -> Iterator[Key]:
        """The nodes that have all the paths below `node`, and if `exact` the shapes."""
        own = {x[len(node) :]: self.specs[x].shape for x in self.floats[node]}
        for other in self._by_ending[max(own, key=len)] if own else ():
            if other[: len(outside)] != outside and all(
                (spec := self.specs.get(other + rest))
                and (spec.shape == shape or not exact)
                for rest, shape in own.items()
            ):
                yield other

    def _is_list(self, node: Key) -> bool:
        return all(map(str.isdigit, self.children.get(node, "x")))

    def _has_empty_step(self, node: Key) -> bool:
        return self._is_list(node) and not self._empty.isdisjoint(self.below(node))

    def _slots(self, node: Key) -> list[Key]:
        """The children that hold floats, apart from scalars like a learning rate."""
        return [
            x
            for x in self.below(node)
            if self.floats[x]
            and (x not in self.specs or self.specs[x].shape or _SLOT.fullmatch(x[-1]))
        ]

    def _has_only_slots(self, node: Key) -> bool:
        slots = self._slots(node)
        return bool(slots) and all(_SLOT.fullmatch(x[-1]) for x in slots)

    def _has_fields(self, node: Key) -> bool:
        """Whether it has the fields of a known state, which needs no other sign."""
        names = self.children.get(node, {}).keys()
        is_counted = self.has_counter(node) or "exp_avg_sq" in names
        if not (
            any(x <= names for x in _SIGNATURES)
            or (is_counted and self._has_only_slots(node))
        ):
            return False
        slots = [x for x in self._slots(node) if x[-1] not in ("hyperparams", "info")]
        scalars = [x for x in slots if x in self.specs and self.is_scalars(x)]
        self.trains_a_scalar |= bool(slots) and scalars == slots
        for slot in set(slots).difference(scalars):
            self.trained.update(self.repeated(slot, node, exact=slot in self.specs))
        return True

    def _wraps(self, node: Key) -> bool:
        """Whether it holds a state, and nothing but more of the optimizer."""
        children = self.below(node)
        if self.optimizer.isdisjoint(children) or self.holders(node):
            return False
        if self._has_only_slots(node) and (node or self.has_counter(node)):
            return True
        others = [x for x in children if x not in self.optimizer]
        if not self.trained.isdisjoint([node, *others]):
            return False
        return bool(node and OPTIMIZER.fullmatch(node[-1])) or all(
            x in self._empty
            or self._has_only_slots(x)
            or (self._is_list(node) and x not in self.specs and self.is_scalars(x))
            for x in others
        )

    def _has_signs(self, node: Key) -> bool:
        """Judges a node that has the name or the counter of an optimizer's state."""
        if not node or self.holders(node):
            return False
        name, parent = node[-1], node[:-1]
        if OPTIMIZER.fullmatch(name):
            inner = {x[:n] for x in self.floats[node] for n in range(len(node), len(x))}
            parts = [x for x in inner if len(x) <= len(node) + 4]
        elif _SLOT.fullmatch(name):
            parts = [] if node in self.specs and self.is_scalars(node) else [node]
        else:
            parts = [x for x in self._slots(node) if x not in self.specs]
            parts *= self.has_counter(node)
        exact = not _is_plainly_optimizers(name)
        signs = {
            weights: self._signs(node, part, weights)
            for part in parts
            for weights in self.repeated(part, node, exact=exact)
        }
        if sure := [weights for weights, count in signs.items() if count >= 2]:
            self.trained.update(sure)
            return True
        if 1 in signs.values():
            self.doubtful.add(node)
            return False
        return self._repeats_nothing(node, parent)

    def _signs(self, node: Key, part: Key, weights: Key) -> int:
        """Counts the signs that `node`, which holds `part`, is these weights' state."""
        shared = max(n for n in range(len(node)) if node[:n] == weights[:n])
        common, way = node[:shared], part[shared:]
        is_slot = bool(_SLOT.fullmatch(node[-1]))
        if is_slot and len(way) > 1 and not self._has_only_slots(node[:-1]):
            return 0
        if self._has_only_slots(weights[:-1]) and self._has_only_slots(node[:-1]):
            return 0  # They are two moments, or two layers.
        is_named = any(map(OPTIMIZER.fullmatch, way))
        if OPTIMIZER.fullmatch(node[-1]):
            is_chained = weights == common and part[-1].isdigit()
        else:
            is_chained = len(way) > 2 and part[-2].isdigit()
        if not (is_slot or is_named or is_chained):
            return 1  # A counter and a copy of the weights may be a trainer's own EMA.
        if any(self._has_empty_step(part[:n]) for n in range(shared + 1, len(part))):
            return 2
        if not all(map(HOLDER.fullmatch, weights[shared + 1 :])):
            return 0  # It repeats a layer, and not a model.
        is_counted = self.has_counter(common, named=False)
        if not (common == self.top or is_counted or self.holders(common)):
            return 2 * any(map(_is_plainly_optimizers, way))
        return sum(
            (
                is_named,
                any(map(_is_plainly_optimizers, way)),
                is_chained,
                any(map(HOLDER.fullmatch, weights[shared:][-1:])),
                weights[-1:] == ("params",),
                common == self.top and self._is_list(common) and len(way) > 1,
                is_counted,
                self.has_counter(node),
            )
        )

    def _repeats_nothing(self, node: Key, parent: Key) -> bool:
        """Judges a state with no arrays, or with flattened or quantized ones."""
        name, has_floats = node[-1], bool(self.floats[node])
        if _SLOT.fullmatch(name) and node in self.specs and has_floats:
            if parent and parent[-1].isdigit() and self._has_only_slots(parent):
                self.doubtful.add(node)
            return False
        is_named, is_layers = OPTIMIZER.fullmatch(name), self.is_layers(node)
        if node in self.specs or not (is_named or self._has_empty_step(node)):
            return False
        is_counted = self.has_counter(parent, named=False)
        is_in_state = is_counted or bool(self.holders(parent))
        if _is_plainly_optimizers(name):
            is_one_layer = is_layers and all(x in self.specs for x in self.below(node))
            return is_in_state or not (is_one_layer or "params" in parent)
        if is_named and has_floats and (is_counted or (is_in_state and not is_layers)):
            self.doubtful.add(node)
        return is_in_state and not has_floats

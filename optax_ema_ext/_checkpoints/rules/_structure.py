"""The shape of a checkpoint's tree, as the rules for roles see it."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Set

from optax_ema_ext._checkpoints._vocabulary import COUNTER, HOLDER, LAYER_ARRAY, SLOT
from optax_ema_ext._checkpoints.stored._leaves import Spec
from optax_ema_ext._util._keys import Key


def ancestors(node: Key) -> list[Key]:
    """The nodes above this one, from the top down."""
    return [node[:depth] for depth in range(len(node))]


class Structure:
    """A tree's nodes by path, with one name for each level.

    Args:
      specs: Its arrays.
      empty: Its empty nodes, which is what a stateless step of an optimizer leaves.

    Attributes:
      nodes: The path of every node and leaf.
      top: The first node that branches.
    """

    def __init__(self, specs: Mapping[Key, Spec], empty: Iterable[Key]) -> None:
        self.specs = specs
        self.empty = set(empty)
        self._names: dict[Key, dict[str, None]] = collections.defaultdict(dict)
        for path in (*specs, *sorted(self.empty)):
            for depth, name in enumerate(path):
                self._names[path[:depth]][name] = None
        self.nodes = {*self._names, *specs, *self.empty}

        self._floats: dict[Key, list[Key]] = collections.defaultdict(list)
        # For each ending of a float's path, the nodes that have such a path below them.
        self._by_ending: dict[Key, list[Key]] = collections.defaultdict(list)
        for path, spec in specs.items():
            if spec.is_float:
                for depth in range(len(path) + 1):
                    self._floats[path[:depth]].append(path)
                    self._by_ending[path[depth:]].append(path[:depth])

        self._holders: dict[Key, list[Key]] = collections.defaultdict(list)
        for node in self._floats:
            if node and HOLDER.fullmatch(node[-1]) and not SLOT.fullmatch(node[-1]):
                self._holders[node[:-1]].append(node)

        self.top: Key = ()
        while len(self.names(self.top)) == 1:
            (self.top,) = self.children(self.top)

    def names(self, node: Key) -> Set[str]:
        """The names of a node's children."""
        return self._names.get(node, {}).keys()

    def children(self, node: Key) -> list[Key]:
        return [(*node, name) for name in self._names.get(node, ())]

    def leaves(self, node: Key) -> Iterator[Key]:
        """The arrays at or below a node."""
        if node in self.specs:
            yield node
        for child in self.children(node):
            yield from self.leaves(child)

    def floats(self, node: Key) -> list[Key]:
        """The floating-point arrays at or below a node."""
        return self._floats.get(node, [])

    def is_leaf(self, node: Key) -> bool:
        return node in self.specs

    def is_list(self, node: Key) -> bool:
        names = self._names.get(node, ())
        return bool(names) and all(map(str.isdigit, names))

    def is_scalars(self, node: Key) -> bool:
        """Whether no floating-point array at or below a node has an axis."""
        return not any(self.specs[path].shape for path in self.floats(node))

    def is_layers(self, node: Key) -> bool:
        """Whether a node has arrays with the names that layers give them."""
        arrays = (path for path in self.floats(node) if self.specs[path].shape)
        return any(LAYER_ARRAY.fullmatch(path[-1]) for path in arrays)

    def holders(self, node: Key) -> list[Key]:
        """The children with floats and a name like "params"."""
        return self._holders.get(node, [])

    def _integer_scalars(self, node: Key) -> Iterator[str]:
        """The names of the integer scalars directly below a node."""
        for name in self._names.get(node, ()):
            spec = self.specs.get((*node, name))
            most_axes = 1 if name == "count" else 0  # A vmap gives optax's an axis.
            if spec and not spec.is_float and spec.ndim <= most_axes:
                yield name

    def has_integer(self, node: Key) -> bool:
        """Whether an integer scalar is directly below a node."""
        return any(self._integer_scalars(node))

    def has_counter(self, node: Key) -> bool:
        """Whether a node has an integer scalar named like "step" directly below it."""
        return any(map(COUNTER.fullmatch, self._integer_scalars(node)))

    def repeats(self, node: Key, outside: Key, *, exact: bool = True) -> Iterator[Key]:
        """The nodes that have all the paths below `node`, and if `exact` the shapes.

        The nodes at or below `outside` are left out.
        """
        shapes = {x[len(node) :]: self.specs[x].shape for x in self.floats(node)}
        if not shapes:
            return
        longest_ending = max(shapes, key=len)
        for other in self._by_ending[longest_ending]:
            is_outside = other[: len(outside)] != outside
            if is_outside and self._has_all(other, shapes, exact):
                yield other

    def _has_all(
        self, node: Key, shapes: Mapping[Key, tuple[int, ...]], exact: bool
    ) -> bool:
        """Whether a node has all these paths below it, and if `exact` their shapes."""
        for ending, shape in shapes.items():
            spec = self.specs.get(node + ending)
            if spec is None or (exact and spec.shape != shape):
                return False
        return True

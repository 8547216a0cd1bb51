"""Finds the leaves that a selector matches, by any path that leads to them.

Tied weights make a model a graph, which may have cycles and far more paths than nodes.
"""

import collections
import functools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence

from optax_ema_ext._tree import _selectors
from optax_ema_ext._tree._paths import Leaf
from optax_ema_ext._tree._selectors import Selector
from optax_ema_ext._util import _globs
from optax_ema_ext._util._keys import Path

# The most extra paths to tied nodes that a regex or a function is tried on.
_MOST_PATHS = 200_000
_Edge = tuple[Hashable, Path]  # A key, and the node that it leads to.


class Index:
    """The graph of a model's nodes, each identified by its path in the State.

    Args:
      leaves: The State's leaves.
      ties: For each shared node, that path and then the other references to it.
      instances: Gives the paths of the Modules of a type.
    """

    def __init__(
        self,
        leaves: Sequence[Leaf],
        ties: Iterable[Sequence[Path]],
        instances: Callable[[type], Iterable[Path]],
    ) -> None:
        self._instances = functools.cache(instances)
        self._leaves = {leaf.path: leaf for leaf in leaves}
        self._children: dict[Path, dict[Hashable, Path]] = collections.defaultdict(dict)
        # By parent and first segment, and by any segment: Haiku's keys have several.
        self._starting: dict[tuple[Path, str], list[_Edge]] = collections.defaultdict(
            list
        )
        self._containing: dict[str, list[_Edge]] = collections.defaultdict(list)
        for path in self._leaves:
            self._link(path, path)
        for first, *others in ties:
            for other in others if first else ():  # Not references back to the root.
                self._link(other, first)

    def _link(self, path: Path, node: Path) -> None:
        while path and path[-1] not in self._children[parent := path[:-1]]:
            self._children[parent][path[-1]] = node
            segments = str(path[-1]).split("/")
            self._starting[parent, segments[0]].append((path[-1], node))
            for segment in segments:
                self._containing[segment].append((path[-1], node))
            path = node = parent

    def find(self, selector: Selector) -> list[Leaf]:
        """The leaves that `selector` matches. One may come more than once."""
        if isinstance(selector, (tuple, list)):
            return [leaf for part in selector for leaf in self.find(part)]
        if isinstance(selector, str) and () not in self._leaves:
            return self._walk(_globs.Glob(selector))
        if _selectors.is_layer(selector):
            return self._below(self._instances(selector))
        test = _selectors.matcher(selector)
        is_function = callable(selector) and not isinstance(selector, type)
        if is_function or isinstance(selector, re.Pattern):
            return [self._leaves[node] for node, leaf in self._spelled if test(leaf)]
        return list(filter(test, self._leaves.values()))

    def _below(self, nodes: Iterable[Path]) -> list[Leaf]:
        seen = dict.fromkeys(waiting := list(nodes))
        while waiting:
            new = [x for x in self._children[waiting.pop()].values() if x not in seen]
            seen |= dict.fromkeys(new)
            waiting += new
        return [self._leaves[node] for node in seen if node in self._leaves]

    def _walk(self, glob: _globs.Glob) -> list[Leaf]:
        """Visits each node at most once in each of the glob's states."""
        seen: set[tuple[Path, int]] = set()
        waiting = collections.deque()

        def follow(edges: Iterable[_Edge], state: int) -> None:
            for key, node in edges:
                for new in glob.after(state, str(key)):
                    # From "**/name" at the root, every such name has been followed.
                    if (node, new) not in seen and (new or glob.anywhere is None):
                        seen.add((node, new))
                        waiting.append((node, new))

        if glob.anywhere is None:
            waiting.append(((), 0))
        else:
            follow(self._containing.get(glob.anywhere, ()), 0)
        found = []
        while waiting:
            node, state = waiting.popleft()
            if node in self._leaves and state == glob.done:
                found.append(self._leaves[node])
            elif (name := glob.literal(state)) is not None:
                follow(self._starting.get((node, name), ()), state)
            else:
                follow(self._children[node].items(), state)
        return found

    @functools.cached_property
    def _spelled(self) -> list[tuple[Path, Leaf]]:
        """Each leaf under each path to it that passes no node twice."""
        found, extra = [], 0
        waiting: list[tuple[Path, tuple[Path, ...]]] = [((), ((),))]
        while waiting:
            path, trail = waiting.pop()
            node = trail[-1]
            if (extra := extra + (path != node)) > _MOST_PATHS:
                raise ValueError(
                    f"This model's shared Modules give over {_MOST_PATHS:,} paths, too "
                    "many to try a regex or a function on. Use a glob, or pass "
                    "nnx.state(model, nnx.Param), which has one path to each weight."
                )
            if node in self._leaves:
                found.append((node, self._leaves[node]._replace(path=path)))
            for key, child in reversed(self._children[node].items()):
                if child not in trail:
                    waiting.append(((*path, key), (*trail, child)))
        return found

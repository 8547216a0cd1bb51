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
      ties: For each shared node, its path in the State and then its other paths.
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
        # A key may have several segments, as Haiku's do. `_starting` has the edges by
        # parent and first segment, and `_containing` has them by any segment.
        self._starting: dict[tuple[Path, str], list[_Edge]] = collections.defaultdict(
            list
        )
        self._containing: dict[str, list[_Edge]] = collections.defaultdict(list)
        for path in self._leaves:
            self._link(path, path)
        for node, *other_paths in ties:
            if not node:  # References back to the root are not followed.
                continue
            for path in other_paths:
                self._link(path, node)

    def _link(self, path: Path, node: Path) -> None:
        """Adds the edges that are missing for `path` to lead to `node`."""
        while path:
            parent = path[:-1]
            key = path[-1]
            if key in self._children[parent]:
                return
            self._children[parent][key] = node
            segments = str(key).split("/")
            self._starting[parent, segments[0]].append((key, node))
            for segment in segments:
                self._containing[segment].append((key, node))
            path = parent
            node = parent

    def find(self, selector: Selector) -> list[Leaf]:
        """The leaves that `selector` matches. A leaf may come more than once."""
        if isinstance(selector, (tuple, list)):
            matches = []
            for part in selector:
                matches += self.find(part)
            return matches
        if isinstance(selector, str) and () not in self._leaves:
            return self._walk(_globs.Glob(selector))
        if _selectors.is_layer(selector):
            return self._below(self._instances(selector))
        test = _selectors.matcher(selector)
        is_function = callable(selector) and not isinstance(selector, type)
        if is_function or isinstance(selector, re.Pattern):
            return [
                self._leaves[node]
                for node, leaf in self._leaves_by_every_path
                if test(leaf)
            ]
        return [leaf for leaf in self._leaves.values() if test(leaf)]

    def _below(self, nodes: Iterable[Path]) -> list[Leaf]:
        """The leaves that can be reached from any of `nodes`."""
        waiting = list(nodes)
        seen = dict.fromkeys(waiting)
        while waiting:
            children = self._children[waiting.pop()].values()
            unseen = [child for child in children if child not in seen]
            seen |= dict.fromkeys(unseen)
            waiting += unseen
        return [self._leaves[node] for node in seen if node in self._leaves]

    def _walk(self, glob: _globs.Glob) -> list[Leaf]:
        """The leaves that `glob` matches.

        The search visits each node at most once in each of the glob's states.
        """
        seen: set[tuple[Path, int]] = set()
        waiting = collections.deque()

        def follow(edges: Iterable[_Edge], state: int) -> None:
            for key, node in edges:
                for next_state in glob.after(state, str(key)):
                    # From "**/name" at the root, every such name has been followed.
                    if next_state == 0 and glob.anywhere is not None:
                        continue
                    if (node, next_state) not in seen:
                        seen.add((node, next_state))
                        waiting.append((node, next_state))

        if glob.anywhere is None:
            waiting.append(((), 0))
        else:
            follow(self._containing.get(glob.anywhere, ()), 0)
        matches = []
        while waiting:
            node, state = waiting.popleft()
            if node in self._leaves and state == glob.done:
                matches.append(self._leaves[node])
            else:
                follow(self._edges_from(node, glob.literal(state)), state)
        return matches

    def _edges_from(self, node: Path, segment: str | None) -> Iterable[_Edge]:
        """The edges from `node` whose keys start with `segment`; for None, all."""
        if segment is None:
            return self._children[node].items()
        return self._starting.get((node, segment), ())

    @functools.cached_property
    def _leaves_by_every_path(self) -> list[tuple[Path, Leaf]]:
        """Each leaf under each path to it that passes no node twice."""
        spelled = []
        extra_paths = 0
        # A node goes by its path in the State. Each entry is any path to a node, and
        # the trail of nodes that it passes.
        root: Path = ()
        waiting: list[tuple[Path, tuple[Path, ...]]] = [(root, (root,))]
        while waiting:
            path, trail = waiting.pop()
            node = trail[-1]
            if path != node:
                extra_paths += 1
            if extra_paths > _MOST_PATHS:
                raise ValueError(
                    f"This model's shared Modules give over {_MOST_PATHS:,} paths, too "
                    "many to try a regex or a function on. Use a glob, or pass "
                    "nnx.state(model, nnx.Param), which has one path to each weight."
                )
            if node in self._leaves:
                spelled.append((node, self._leaves[node]._replace(path=path)))
            for key, child in reversed(self._children[node].items()):
                if child not in trail:
                    waiting.append(((*path, key), (*trail, child)))
        return spelled

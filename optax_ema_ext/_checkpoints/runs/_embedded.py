"""The averagers inside ordinary checkpoints. A tracker's serve as a snapshot's do."""

import itertools
import shlex
from collections.abc import Sequence
from typing import Any

import jax

from optax_ema_ext._checkpoints.formats.hugging_face import _hugging_face
from optax_ema_ext._checkpoints.rules import _averages, _copies
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.rules._selection import Selection
from optax_ema_ext._checkpoints.runs._points import Point, Tracked, TrackedPoint
from optax_ema_ext._checkpoints.storage import _concurrency
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._checkpoints.stored._leaves import Stored
from optax_ema_ext._opt_state import _placement, _tracking, _view
from optax_ema_ext._util import _messages
from optax_ema_ext._util._keys import Tree


def stored_average(checkpoint: Checkpoint, name: str | None) -> tuple[str, Tree]:
    """The name and the tree of the average that `get_ema` would read."""
    if isinstance(checkpoint, _hugging_face.Folder) or not _view.averagers(
        checkpoint.tree
    ):
        raise _no_averager(checkpoint)
    average = _view.Average(checkpoint.tree, name)
    _placement.warn(average)
    return average.name, average.tree()


def _no_averager(checkpoint: Checkpoint) -> ValueError:
    """Says how to read the weights that the checkpoint does hold."""
    roots = _copies.roots(Selection(checkpoint, Options()))
    path = str(checkpoint.path)
    command = f"optax-ema average {shlex.quote(path)} --last=1"
    if not roots:
        return ValueError(
            f"{path} holds no averager's state. To read its weights, call "
            f"oe.load_weights({path!r}), or run `{command} --output=OUT`."
        )
    return ValueError(
        f"{path} holds no averager's state. It has weights under "
        f"{', '.join(map(repr, roots))}. To read one of those, call "
        f"oe.load_weights({path!r}, root={roots[0]!r}), or run "
        f"`{command} --root={shlex.quote(roots[0])} --output=OUT`."
    )


def with_tracker(points: Sequence[Point], newest: Point) -> Sequence[Point]:
    """The points with their tracked averages, and the tracker's steps.

    It raises a `ValueError` that says why, if the tracker cannot be used.
    """

    def read(point: Point) -> Any:
        try:
            return _read(point)
        except (Unreadable, FileNotFoundError) as error:
            return error

    if not _read(newest):
        return points
    usable, settings = {}, set()
    for point, found in zip(points, _concurrency.each(read, points), strict=True):
        if isinstance(found, Exception):  # Without its tracker's step, it has no order.
            _messages.warn(f"A checkpoint is left out of this tracked run. {found}")
            continue
        if found is None:
            raise ValueError(f"{point.checkpoint.path} has none.")
        usable[point], (state, tracked) = found, found
        paths = frozenset(k for _, leaves in tracked.averages.values() for k in leaves)
        settings.add((state.origin, state.every, tuple(state.averages), paths))
    if len(settings) > 1:
        raise ValueError("Its settings or its starting weights differ between them.")
    if any(a.step >= b.step for (a, _), (b, _) in itertools.pairwise(usable.values())):
        raise ValueError("Its step does not rise from each to the next.")
    return [
        TrackedPoint(state.step, point.checkpoint, point.options, tracked)
        for point, (state, tracked) in usable.items()
    ]


def _read(point: Point) -> tuple[_tracking.Reading, Tracked] | None:
    """The trackers that follow weights under the root, and their averages."""
    checkpoint = point.checkpoint

    def with_counters(leaf: Stored) -> Any:
        if leaf.shape or not _tracking.COUNTERS & set(leaf.key[-2:]):
            return leaf
        with checkpoint.reading("the tracker's counters"):
            return leaf.array.read(())()

    def is_under_root(node: Any) -> bool:
        leaves = jax.tree.leaves(node)
        tables = (
            _averages.follow(point, leaves, x)[1] for x in _averages.names(leaves)
        )
        return any(table.keys() & point.paths.keys() for table in tables)

    if not (nodes := list(filter(is_under_root, _view.trackers(checkpoint.tree)))):
        return None
    state = _tracking.read(jax.tree.map(with_counters, nodes))
    leaves = jax.tree.leaves(nodes)
    averages = {
        width: (checkpoint, _averages.follow(point, leaves, average.name)[1])
        for width, average in state.averages.items()
    }
    return state, Tracked(averages, state.every)

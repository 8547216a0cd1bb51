"""The averagers inside ordinary checkpoints.

A tracker's averages in a checkpoint serve as the averages in a snapshot do.
"""

import itertools
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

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


class _Tracker(NamedTuple):
    """The tracker in one checkpoint: its counters and settings, and its averages."""

    state: _tracking.Reading
    tracked: Tracked

    def settings(self) -> tuple[Any, ...]:
        """All that must be equal in the checkpoints of one tracked run."""
        paths = set()
        for _, leaves in self.tracked.averages.values():
            paths.update(leaves or ())
        widths = tuple(self.state.averages)
        return self.state.origin, self.state.every, widths, frozenset(paths)


def stored_average(checkpoint: Checkpoint, name: str | None) -> tuple[str, Tree]:
    """The name and the tree of the average that `get_ema` would read."""
    is_hugging_face = isinstance(checkpoint, _hugging_face.Folder)
    if is_hugging_face or not _view.averagers(checkpoint.tree):
        raise _no_averager(checkpoint)
    average = _view.Average(checkpoint.tree, name)
    _placement.warn_if_misplaced(average)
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
    if _read(newest) is None:
        return points
    trackers = _read_all(points)
    if len({tracker.settings() for tracker in trackers.values()}) > 1:
        raise ValueError("Its settings or its starting weights differ between them.")
    steps = [tracker.state.step for tracker in trackers.values()]
    if any(earlier >= later for earlier, later in itertools.pairwise(steps)):
        raise ValueError("Its step does not rise from each to the next.")
    return [
        TrackedPoint(state.step, point.checkpoint, point.options, tracked)
        for point, (state, tracked) in trackers.items()
    ]


def _read_all(points: Sequence[Point]) -> dict[Point, _Tracker]:
    """The tracker of each point that can be read. A point without one is an error."""

    def attempt(point: Point) -> _Tracker | Exception | None:
        try:
            return _read(point)
        except (Unreadable, FileNotFoundError) as error:
            return error

    trackers = {}
    for point, outcome in zip(points, _concurrency.each(attempt, points), strict=True):
        if isinstance(outcome, Exception):
            # Without its tracker's step, a checkpoint has no place in the order.
            _messages.warn(f"A checkpoint is left out of this tracked run. {outcome}")
        elif outcome is None:
            raise ValueError(f"{point.checkpoint.path} has none.")
        else:
            trackers[point] = outcome
    return trackers


def _follows_weights_under_root(point: Point, tracker: Tree) -> bool:
    """Whether a tracker averages any weight under the root that the user chose."""
    leaves = jax.tree.leaves(tracker)
    for name in _averages.names(leaves):
        _, by_weight = _averages.follow(point, leaves, name)
        if by_weight.keys() & point.paths.keys():
            return True
    return False


def _read(point: Point) -> _Tracker | None:
    """Reads the trackers that follow weights under the root, or gives None."""
    checkpoint = point.checkpoint

    def read_if_counter(leaf: Stored) -> Any:
        if leaf.shape or not _tracking.COUNTERS & set(leaf.key[-2:]):
            return leaf
        with checkpoint.reading("the tracker's counters"):
            return leaf.array.read(())()

    all_nodes = _view.trackers(checkpoint.tree)
    nodes = [node for node in all_nodes if _follows_weights_under_root(point, node)]
    if not nodes:
        return None
    state = _tracking.read(jax.tree.map(read_if_counter, nodes))
    leaves = jax.tree.leaves(nodes)
    averages = {}
    for width, average in state.averages.items():
        _, by_weight = _averages.follow(point, leaves, average.name)
        averages[width] = (checkpoint, by_weight)
    return _Tracker(state, Tracked(averages, state.every))

"""From what the user points at, to the points of a run and the path of an output."""

import numbers
import os
from collections.abc import Mapping, Sequence

from etils import epath

from optax_ema_ext._checkpoints.history import _reading
from optax_ema_ext._checkpoints.rules import _discovery
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.runs import _points
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.snapshots import _snapshots
from optax_ema_ext._checkpoints.storage import _concurrency, _storage
from optax_ema_ext._checkpoints.storage._storage import Entry, Location
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._util import _keys, _messages

Inputs = Location | Sequence[Location] | Mapping[int, Location]


def open_points(
    inputs: Inputs, options: Options
) -> tuple[list[Point], list[epath.Path]]:
    """The points, and the paths that an output must not overlap."""
    if isinstance(inputs, str | os.PathLike):
        points, paths = _in_folder(_storage.locate(inputs, hub=True), options)
    else:
        points = _listed(inputs, options)
        paths = [point.checkpoint.path for point in points]
    newest = _points.newest_readable(points)  # A wrong root fails now.
    _ = newest.file_fates  # So does a glob that matches nothing.
    names = {name for key in newest.checkpoint.leaves for name in key}
    if any(
        "ema_parked" in key[:-1] for key in map(_keys.bare, newest.checkpoint.leaves)
    ):
        _messages.warn(
            f"{newest.checkpoint.path} was saved with an average swapped in, so its "
            "weights are that average, and not the live ones."
        )
    if "posthoc_step" in names:
        from optax_ema_ext._checkpoints.runs import _embedded  # It imports JAX.

        try:
            points = list(_embedded.with_tracker(points, newest))
        except Unreadable:
            raise
        except ValueError as error:
            if isinstance(inputs, str | os.PathLike | Mapping):  # A list may be a soup.
                _messages.warn(f"The tracker in these checkpoints is not used. {error}")
    return points, paths


def locate_output(output: Location) -> epath.Path:
    """The path of an output, which must not be in a snapshot or in a history."""
    path = _storage.locate(output)
    _snapshots.require_outside(path)
    _reading.require_outside(path)
    return path


def _entry(path: epath.Path) -> Entry | None:
    return None if _storage.is_on_hub(path) else _discovery.require(path)


def _in_folder(
    path: epath.Path, options: Options
) -> tuple[list[Point], list[epath.Path]]:
    entry = _entry(path)
    if entry and _snapshots.is_or_holds_one(entry):
        points = _snapshots.open_points(path, options)
        return points, [points[-1].checkpoint.path]
    if entry:
        _reading.refuse_as_a_run(entry)
    found = _discovery.checkpoints_in(path, entry)
    points = [Point(step, checkpoint, options) for step, checkpoint in found.items()]
    return points, [path, *(x.path for x in found.values())]


def _listed(
    inputs: Sequence[Location] | Mapping[int, Location], options: Options
) -> list[Point]:
    by_step = inputs if isinstance(inputs, Mapping) else dict(enumerate(inputs, 1))
    if not by_step or not all(
        isinstance(x, numbers.Integral) and x >= 0 for x in by_step
    ):
        raise ValueError(
            "Pass a folder, a list of checkpoints, or a dict from step (a whole "
            f"number) to checkpoint; got {inputs!r}."
        )
    steps = sorted(map(int, by_step))
    paths = [_storage.locate(by_step[step], hub=True) for step in steps]
    named = None if isinstance(inputs, Mapping) else _discovery.steps_of(paths)
    rows = zip(steps, _concurrency.each(_single, paths), named or steps, strict=True)
    return [Point(step, checkpoint, options, name) for step, checkpoint, name in rows]


def _single(path: epath.Path) -> Checkpoint:
    entry = _entry(path)
    if entry and _snapshots.is_or_holds_one(entry):
        raise ValueError(
            f"{path} has snapshots, which make a run of their own. Pass it alone."
        )
    return _discovery.single(path, entry)

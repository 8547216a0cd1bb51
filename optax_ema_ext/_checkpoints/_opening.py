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
    """The points of a run, and the paths that an output must not overlap."""
    if isinstance(inputs, str | os.PathLike):
        points, paths = _in_folder(_storage.locate(inputs, hub=True), options)
    else:
        points = _listed(inputs, options)
        paths = [point.checkpoint.path for point in points]
    newest = _points.newest_readable(points)  # A wrong root fails now.
    _ = newest.file_fates  # A glob that matches nothing fails now too.
    _warn_if_swapped(newest.checkpoint)
    if any("posthoc_step" in key for key in newest.checkpoint.leaves):
        may_be_a_soup = not isinstance(inputs, str | os.PathLike | Mapping)
        points = _with_tracker_if_usable(points, newest, may_be_a_soup)
    return points, paths


def _warn_if_swapped(checkpoint: Checkpoint) -> None:
    if any("ema_parked" in _keys.bare(key)[:-1] for key in checkpoint.leaves):
        _messages.warn(
            f"{checkpoint.path} was saved with an average swapped in, so its "
            "weights are that average, and not the live ones."
        )


def _with_tracker_if_usable(
    points: list[Point], newest: Point, may_be_a_soup: bool
) -> list[Point]:
    """The points with their tracker's averages, or unchanged if those are unusable.

    A soup is of several runs, so its unusable tracker needs no warning.
    """
    from optax_ema_ext._checkpoints.runs import _embedded  # This imports JAX.

    try:
        return list(_embedded.with_tracker(points, newest))
    except Unreadable:
        raise
    except ValueError as error:
        if not may_be_a_soup:
            _messages.warn(f"The tracker in these checkpoints is not used. {error}")
        return points


def locate_output(output: Location) -> epath.Path:
    """The path of an output, which must not be in a snapshot or in a history."""
    path = _storage.locate(output)
    _snapshots.require_outside(path)
    _reading.require_outside(path)
    return path


def _entry(path: epath.Path) -> Entry | None:
    """The file or folder at `path`, which must exist, or None for a path on the Hub."""
    return None if _storage.is_on_hub(path) else _discovery.require(path)


def _in_folder(
    path: epath.Path, options: Options
) -> tuple[list[Point], list[epath.Path]]:
    """Like `open_points`, for the path of a run or of one checkpoint."""
    entry = _entry(path)
    if entry and _snapshots.is_or_holds_one(entry):
        points = _snapshots.open_points(path, options)
        return points, [points[-1].checkpoint.path]
    if entry:
        _reading.refuse_as_a_run(entry)
    by_step = _discovery.checkpoints_in(path, entry)
    points = [Point(step, checkpoint, options) for step, checkpoint in by_step.items()]
    checkpoint_paths = [checkpoint.path for checkpoint in by_step.values()]
    return points, [path, *checkpoint_paths]


def _listed(
    inputs: Sequence[Location] | Mapping[int, Location], options: Options
) -> list[Point]:
    """The points for a dict of checkpoints by step, or a list, which counts from 1."""
    by_step = inputs if isinstance(inputs, Mapping) else dict(enumerate(inputs, 1))
    if not by_step or not all(map(_is_a_step, by_step)):
        raise ValueError(
            "Pass a folder, a list of checkpoints, or a dict from step (a whole "
            f"number) to checkpoint; got {inputs!r}."
        )
    steps = sorted(map(int, by_step))
    paths = [_storage.locate(by_step[step], hub=True) for step in steps]
    named_steps = steps
    if not isinstance(inputs, Mapping):
        named_steps = _discovery.steps_of(paths) or steps
    checkpoints = _concurrency.each(_single, paths)
    rows = zip(steps, checkpoints, named_steps, strict=True)
    return [Point(step, checkpoint, options, named) for step, checkpoint, named in rows]


def _is_a_step(value: object) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= 0


def _single(path: epath.Path) -> Checkpoint:
    """The checkpoint at `path`, which must be neither a run nor a snapshot."""
    entry = _entry(path)
    if entry and _snapshots.is_or_holds_one(entry):
        raise ValueError(
            f"{path} has snapshots, which make a run of their own. Pass it alone."
        )
    return _discovery.single(path, entry)

"""From what the user points at, to the points of a run."""

import numbers
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from optax_ema_ext._checkpoints.rules import _discovery
from optax_ema_ext._checkpoints.rules._selection import Options
from optax_ema_ext._checkpoints.runs import _points
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.snapshots import _folder, _snapshots
from optax_ema_ext._checkpoints.storage import _concurrency, _storage
from optax_ema_ext._checkpoints.storage._storage import Entry, Location
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._util import _keys, _messages

Inputs = Location | Sequence[Location] | Mapping[int, Location]
Globs = str | Sequence[str] | None


def options(
    root: str | None, include: Globs, exclude: Globs, strict: bool, memory: int | None
) -> Options:
    """Checks the arguments of `load`."""
    if root is not None and not isinstance(root, str):
        raise TypeError(f"`root` must be a path such as 'state/params'; got {root!r}.")
    if memory is not None and not (
        isinstance(memory, numbers.Real) and 1 <= memory < 2**63
    ):
        raise ValueError(
            f"`memory` must be a number of bytes, such as 2 * 10**9; got {memory!r}."
        )
    globs = _globs("include", include), _globs("exclude", exclude)
    return Options(root, *globs, strict, memory and int(memory))


def _globs(name: str, given: Any) -> Sequence[str]:
    globs = given if isinstance(given, list | tuple) else [given] * (given is not None)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(
            f"`{name}` must be a glob such as 'params/head', or a list of globs; got "
            f"{given!r}."
        )
    return tuple(globs)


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


def _entry(path: epath.Path) -> Entry | None:
    return None if _storage.is_on_hub(path) else _discovery.require(path)


def _in_folder(
    path: epath.Path, options: Options
) -> tuple[list[Point], list[epath.Path]]:
    entry = _entry(path)
    end = _folder.parse(path.name) if entry and entry.is_dir else None
    if end or (entry and _snapshots.holds_snapshots(entry)):
        points = _snapshots.open_points(path.parent if end else path, options, end)
        return points, [points[-1].checkpoint.path]
    names = entry.children if entry else ()
    if "history.json" in names and any(re.match(r"mean_\d{6}", x) for x in names):
        raise ValueError(
            f"{path} is a history. Name the run's folder, even if that is gone, and "
            f"pass --history={path} (in Python, history=)."
        )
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
    if entry and (_folder.parse(path.name) or _snapshots.holds_snapshots(entry)):
        raise ValueError(
            f"{path} has snapshots, which make a run of their own. Pass it alone."
        )
    return _discovery.single(path, entry)

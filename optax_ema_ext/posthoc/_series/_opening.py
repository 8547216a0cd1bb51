"""From what the user points at, to a run."""

import dataclasses
import numbers
import os
from collections.abc import Mapping, Sequence

from etils import epath

from optax_ema_ext._io import _concurrency, _storage
from optax_ema_ext._io._checkpoint import Checkpoint
from optax_ema_ext._io._storage import Entry, Location
from optax_ema_ext._io.inputs import _discovery
from optax_ema_ext.posthoc._series import _embedded, _snapshots
from optax_ema_ext.posthoc._series._types import Point, Series
from optax_ema_ext.posthoc._snapshots import _folder

Inputs = Location | Sequence[Location] | Mapping[int, Location]


def open_series(
    inputs: Inputs, root: str | None, strict: bool, memory: int | None
) -> Series:
    """See `load`."""
    if root is not None and not isinstance(root, str):
        raise TypeError(f"`root` must be a path such as 'state/params'; got {root!r}.")
    if memory is not None and not (
        isinstance(memory, numbers.Real) and 1 <= memory < 2**63
    ):
        raise ValueError(
            f"`memory` must be a number of bytes, such as 2 * 10**9; got {memory!r}."
        )
    if isinstance(inputs, (str, os.PathLike)):
        series = _in_folder(_storage.locate(inputs, hub=True), root)
    else:
        series = _listed(inputs, root)
    end = series.newest_readable()  # A wrong root fails now.
    if not series.is_snapshots:
        is_one_run = isinstance(inputs, (str, os.PathLike, Mapping))
        newest = series.points[end].checkpoint
        series = _embedded.with_tracker(series, newest, is_one_run=is_one_run)
    return dataclasses.replace(series, strict=strict, memory=memory and int(memory))


def _entry(path: epath.Path) -> Entry | None:
    return None if _storage.is_on_hub(path) else _discovery.require(path)


def _in_folder(path: epath.Path, root: str | None) -> Series:
    entry = _entry(path)
    if entry and entry.is_dir and (name := _folder.parse(path.name)):
        return _snapshots.open_series(path.parent, root, end=name)
    if entry and _snapshots.holds_snapshots(entry):
        return _snapshots.open_series(path, root)
    found = _discovery.checkpoints_in(path, entry)
    points = [Point(step, checkpoint) for step, checkpoint in found.items()]
    return Series(points, root, [path, *(x.path for x in found.values())])


def _listed(
    inputs: Sequence[Location] | Mapping[int, Location], root: str | None
) -> Series:
    by_step = inputs if isinstance(inputs, Mapping) else dict(enumerate(inputs, 1))
    if not by_step or not all(
        isinstance(x, numbers.Integral) and x >= 0 for x in by_step
    ):
        raise ValueError(
            "Pass a folder, a list of checkpoints, or a dict from step (a whole "
            f"number) to checkpoint; got {inputs!r}."
        )
    steps = sorted(by_step)
    paths = [_storage.locate(by_step[step], hub=True) for step in steps]
    named = None if isinstance(inputs, Mapping) else _discovery.steps_of(paths)
    points = [
        Point(int(step), checkpoint, named_step=named[n] if named else None)
        for n, (step, checkpoint) in enumerate(
            zip(steps, _concurrency.each(_single, paths), strict=True)
        )
    ]
    return Series(points, root, paths, is_chosen=True)


def _single(path: epath.Path) -> Checkpoint:
    entry = _entry(path)
    if entry and (_folder.parse(path.name) or _snapshots.holds_snapshots(entry)):
        raise ValueError(
            f"{path} has snapshots, which make a run of their own. Pass it alone."
        )
    return _discovery.single(path, entry)

"""From what the user points at, to a run."""

import numbers
import os
from collections.abc import Mapping, Sequence

from etils import epath

from optax_ema_ext._io import _discovery, _hugging_face, _locations, _sources
from optax_ema_ext._io._locations import Location
from optax_ema_ext.posthoc import _embedded, _folder, _snapshots
from optax_ema_ext.posthoc._series import Point, Series

Inputs = Location | Sequence[Location] | Mapping[int, Location]


def open_series(inputs: Inputs, root: str | None) -> Series:
    """See `load`."""
    if root is not None and not isinstance(root, str):
        raise TypeError(f"`root` must be a path such as 'state/params'; got {root!r}.")
    if isinstance(inputs, (str, os.PathLike)):
        series = _in_folder(_locations.locate(inputs), root)
    else:
        steps = inputs if isinstance(inputs, Mapping) else dict(enumerate(inputs, 1))
        if not steps or not all(
            isinstance(x, numbers.Integral) and x >= 0 for x in steps
        ):
            raise ValueError(
                "Pass a folder, a list of checkpoints, or a dict from step (a whole "
                f"number) to checkpoint; got {inputs!r}."
            )
        points = [
            Point(int(n), _single(_locations.locate(steps[n]))) for n in sorted(steps)
        ]
        paths = [point.weights.path for point in points]
        named = None if isinstance(inputs, Mapping) else _discovery.steps_of(paths)
        series = Series(points, root, paths, ignored_steps=named)
        series = _embedded.with_tracker(series, is_one_run=isinstance(inputs, Mapping))
    series.model(-1)  # A wrong root fails now.
    return series


def _in_folder(path: epath.Path, root: str | None) -> Series:
    if (name := _folder.parse(path.name)) and path.is_dir():
        return _snapshots.open_series(path.parent, root, end=name)
    if _snapshots.holds_snapshots(path):
        return _snapshots.open_series(path, root)
    found = _discovery.checkpoints_in(path)
    series = Series(
        [Point(*x) for x in found.items()],
        root,
        [path, *(x.path for x in found.values())],
    )
    return _embedded.with_tracker(series, is_one_run=True)


def _single(path: epath.Path) -> _sources.Checkpoint:
    if _folder.parse(path.name) or _snapshots.holds_snapshots(path):
        raise ValueError(
            f"{path} has snapshots, which make a run of their own. Pass it alone."
        )
    if not _hugging_face.has_own_weights(path) and (steps := _discovery.numbered(path)):
        raise ValueError(
            f"{path} is a whole run. Pass it alone, or name one of its checkpoints, "
            f"such as {steps[max(steps)]}."
        )
    return _discovery.open_checkpoint(path)

"""A run together with its history, as points."""

import math
from collections.abc import Mapping

import numpy as np
from etils import epath

from optax_ema_ext._io import _concurrency, _storage, formats
from optax_ema_ext._io._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._io._concurrency import once
from optax_ema_ext._io._leaves import Spec
from optax_ema_ext._io.formats._unsupported import Unsupported
from optax_ema_ext._io.inputs import _discovery
from optax_ema_ext._io.inputs._roles import Kind, Role
from optax_ema_ext._io.inputs._selection import Options
from optax_ema_ext._tree._keys import Key
from optax_ema_ext.posthoc._history import _manifest
from optax_ema_ext.posthoc._history._manifest import Manifest
from optax_ema_ext.posthoc._series import _snapshots
from optax_ema_ext.posthoc._series._points import Point


class Mean(Point):
    """A stored mean. It has the roles and the dtypes of the run's checkpoints."""

    def __init__(
        self, folder: epath.Path, name: str, manifest: Manifest, options: Options
    ) -> None:
        if not (entry := _storage.look_up(folder / name)):
            raise FileNotFoundError(
                f"The history's mean {folder / name} is missing. If the follower has "
                "just merged it, try again."
            )
        self.steps, self._dtypes = manifest.means[name], manifest.dtypes
        options = options._replace(include=(), exclude=())
        super().__init__(self.steps[-1], formats.identify(entry), options)

    @once
    def specs(self) -> Mapping[Key, Spec]:
        stored = self.checkpoint.view(self.checkpoint.leaves).specs
        return {
            k: Spec(x.shape, np.dtype(self._dtypes.get(k, x.dtype)))
            for k, x in stored.items()
        }

    @once
    def found_roles(self) -> dict[Key, Role]:
        weight = Role(Kind.WEIGHT, "the history averages it")
        other = Role(Kind.STATE, "the history copies it")
        return {
            key: weight if key in self._dtypes else other
            for key in self.checkpoint.leaves
        }


def checkpoints(run: epath.Path, manifest: Manifest) -> dict[int, Checkpoint]:
    """A run's finished checkpoints. There may be none yet, or none any more."""
    if not (entry := _storage.look_up(run)):
        return {}
    try:
        found = _discovery.numbered(entry, set(manifest.steps))
    except Unreadable:
        return {}
    is_one = not found and not isinstance(formats.identify(entry), Unsupported)
    if is_one or _snapshots.holds_snapshots(entry):
        raise ValueError(
            "A history follows a folder of checkpoints with steps in their names, and "
            f"{run} is one checkpoint or a folder of snapshots."
        )
    return found


def open_points(run: epath.Path, folder: epath.Path, options: Options) -> list[Point]:
    """Every step that entered the history, and the run's newer ones."""
    if not (manifest := _manifest.read(folder)):
        raise FileNotFoundError(
            f"{folder} holds no history. Start one with `optax-ema follow`."
        )
    live, options = checkpoints(run, manifest), manifest.options_for(folder, options)
    manifest = manifest.against(
        folder, run, {k: _manifest.stamp(x) for k, x in live.items()}
    )
    points = {
        step: Point(step, x, options)
        for step, x in live.items()
        if step not in manifest.seen
    }
    entered = set(manifest.steps)
    points |= {step: Point(step, live[step], options) for step in entered & live.keys()}
    # If the run ends earlier than the history, the trainer has gone back.
    names = [
        k for k, x in manifest.means.items() if x[-1] <= max(live, default=math.inf)
    ]
    for mean in _concurrency.each(lambda x: Mean(folder, x, manifest, options), names):
        for step in mean.steps:
            points.setdefault(step, Point(step, mean.checkpoint, options)).mean = mean
    if not points:
        raise ValueError(
            f"Neither {run} nor its history holds a checkpoint yet. Wait for one."
        )
    return [points[step] for step in sorted(points)]

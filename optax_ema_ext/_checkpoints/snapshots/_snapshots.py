"""A folder of snapshots as a run."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from optax_ema_ext._checkpoints.formats.orbax import _orbax
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.rules._roles import Kind, Role
from optax_ema_ext._checkpoints.runs._points import Point, Tracked, TrackedPoint
from optax_ema_ext._checkpoints.snapshots import _folder
from optax_ema_ext._checkpoints.snapshots._folder import Name, Record
from optax_ema_ext._checkpoints.storage import _concurrency, _storage
from optax_ema_ext._checkpoints.storage._concurrency import once
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored import _leaves
from optax_ema_ext._checkpoints.stored._checkpoint import Unreadable
from optax_ema_ext._checkpoints.stored._leaves import Spec, Stored
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key, Tree


class _Item(_orbax.Orbax):
    """One copy of the weights in a snapshot: an Orbax list, with the record's paths."""

    def __init__(self, snapshot: epath.Path, record: Record, name: str) -> None:
        super().__init__(Entry(snapshot / name, is_dir=True))
        self.path = snapshot
        self.checksum = record.checksums[name]
        self._record = record

    def _read_tree(self) -> Tree:
        arrays = [
            leaf.array for leaf in _leaves.leaves_of(super()._read_tree()).values()
        ]
        for array in arrays:
            array.open()
        if [list(array.spec.shape) for array in arrays] != self._record.shapes:
            raise self.damaged(
                f"{self.entry.path.name} has other shapes than its record"
            )
        keys = map(tuple, self._record.paths)
        return _keys.nest({k: Stored(k, x) for k, x in zip(keys, arrays, strict=True)})

    def _list_files(self) -> Mapping[str, Any]:
        return {}

    def damaged(self, cause: str) -> Unreadable:
        return _folder.damaged(self.path, cause)


class Snapshot(TrackedPoint):
    """It holds nothing but tracked weights, in a dtype that need not be the model's."""

    noun = "snapshot"
    is_the_trainers = False
    is_only_tracked = True
    is_vetted = True  # Their records were compared as they opened.
    has_known_order = True

    @once
    def specs(self) -> Mapping[Key, Spec]:
        stored = self.checkpoint.view(self.checkpoint.leaves).specs
        return {
            key: Spec(spec.shape, np.dtype("f4")) if spec.dtype.itemsize < 4 else spec
            for key, spec in stored.items()
        }

    @once
    def found_roles(self) -> dict[Key, Role]:
        return dict.fromkeys(self.checkpoint.leaves, Role(Kind.WEIGHT, "it is tracked"))

    @once
    def metrics(self) -> dict[str, float]:
        return {}

    def check_drop_in(self) -> None:
        raise ValueError(
            "A drop-in output is a copy of a training checkpoint, and snapshots hold "
            "only weights. Export without drop_in, or lay the average over your state "
            "with reconstruct(like=...)."
        )

    def rows(self, run: Sequence[Point], is_whole_run: bool) -> list[tuple[int, str]]:
        """For a whole run, it also shows the snapshots that are set aside."""
        if not is_whole_run:
            return super().rows(run, is_whole_run)
        counting = {point.checkpoint.name for point in run}
        saved = sorted(_folder.listing(self.checkpoint.path.parent).snapshots)
        return [
            (name.step, str(name) if str(name) in counting else f"{name}  (set aside)")
            for name in saved
        ]


def require_outside(output: epath.Path) -> None:
    if any(map(_folder.parse, _storage.real(output).parts)):
        raise ValueError(f"{output} is part of a snapshot. Choose another output.")


def _records(folder: epath.Path, names: list[Name]) -> tuple[list[Record], set[Name]]:
    """The records, checked against each other, and the names that they continue."""
    continued: set[str] = set()
    shared: dict[str, Record] = {}

    def read(name: Name) -> Record | None:
        try:
            record = _folder.read_record(folder / str(name))
        except Unreadable:
            if name in _folder.listing(folder).snapshots:
                raise
            return None  # The run is live, and has just deleted it.
        first = shared.setdefault("first", record)
        if cause := _folder.difference(record, first):
            for x in (first, record):  # This raises if a record is what is wrong.
                _ = _Item(folder / str(x.name), x, "live").tree
            raise ValueError(
                f"{folder} mixes two runs, in {name} and {first.name}: {cause}. Keep "
                "each run in a folder of its own."
            )
        continued.update(record.earlier)
        # One copy of what they share keeps a long run small.
        return dataclasses.replace(
            record, paths=first.paths, shapes=first.shapes, earlier=[]
        )

    records = _concurrency.each(read, names, 32 if _storage.is_remote(folder) else 1)
    return [*filter(None, records)], {*filter(None, map(_folder.parse, continued))}


def holds_snapshots(folder: Entry) -> bool:
    return any(_folder.parse(name) and x.is_dir for name, x in folder.children.items())


def is_or_holds_one(entry: Entry) -> bool:
    return (entry.is_dir and bool(_folder.parse(entry.path.name))) or holds_snapshots(
        entry
    )


def open_points(path: epath.Path, options: Options) -> list[Point]:
    """The snapshots that count in a folder, or that counted when this one was saved."""
    end = _folder.parse(path.name)
    folder = path.parent if end else path
    listing = _folder.listing(folder)
    names = sorted(x for x in listing.snapshots if end is None or x <= end)
    records, continued = _records(folder, names)
    markers = {x for x in listing.markers if end is None or x <= end}
    counting = _folder.counting([*names, *continued, *markers])
    by_name = {record.name: record for record in records}
    kept = [by_name[name] for name in counting if name in by_name]
    if names and counting[-1] not in names:
        note = (
            f"The run in {folder} resumed at {counting[-1]}, which is no longer there. "
            f"The snapshots that it set aside count again if you delete {counting[-1]}"
            f"{_folder.MARKER}."
        )
        if not kept:
            raise ValueError(note)
        _messages.warn(note)
    if not kept:
        raise ValueError(
            f"{folder} holds no finished snapshot. Save one with SnapshotWriter, and "
            "close the writer."
        )
    serial, count = collections.Counter(x.serial for x in kept).most_common(1)[0]
    if count > 1:
        _messages.warn(
            f"{count} snapshots in {folder} have the serial number {serial}, so two "
            "writers may have used this folder. Check that they are of one run."
        )
    points = []
    for record in kept:
        *averages, live = (
            _Item(folder / str(record.name), record, x) for x in record.items
        )
        by_width = {
            k: (x, None) for k, x in zip(record.sigma_rels, averages, strict=True)
        }
        tracked = Tracked(by_width, record.every, record.lag, record.rounding)
        points.append(Snapshot(record.step, live, options, tracked))
    return points

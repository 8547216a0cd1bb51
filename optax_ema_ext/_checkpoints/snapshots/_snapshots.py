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

_BUCKET_THREADS = 32  # How many records are read from a bucket at once.


class _Item(_orbax.Orbax):
    """One copy of the weights in a snapshot: an Orbax list, with the record's paths."""

    def __init__(self, snapshot: epath.Path, record: Record, name: str) -> None:
        super().__init__(Entry(snapshot / name, is_dir=True))
        self.path = snapshot
        self.checksum = record.checksums[name]
        self._record = record

    def _read_tree(self) -> Tree:
        leaves = _leaves.leaves_of(super()._read_tree())
        arrays = [leaf.array for leaf in leaves.values()]
        for array in arrays:
            array.open()
        if [list(array.spec.shape) for array in arrays] != self._record.shapes:
            raise self.damaged(
                f"{self.entry.path.name} has other shapes than its record"
            )
        pairs = zip(map(tuple, self._record.paths), arrays, strict=True)
        return _keys.nest({key: Stored(key, array) for key, array in pairs})

    def _list_files(self) -> Mapping[str, Any]:
        return {}

    def damaged(self, cause: str) -> Unreadable:
        return _folder.damaged(self.path, cause)


class Snapshot(TrackedPoint):
    """A step of only tracked weights, in a dtype that need not be the model's."""

    noun = "snapshot"
    is_the_trainers = False
    is_only_tracked = True
    is_vetted = True  # The snapshots' records were compared as they opened.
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
        rows = []
        for name in saved:
            remark = "" if str(name) in counting else "  (set aside)"
            rows.append((name.step, f"{name}{remark}"))
        return rows


def require_outside(output: epath.Path) -> None:
    """Raises if an output would be a snapshot, or would be inside one."""
    if any(map(_folder.parse, _storage.real(output).parts)):
        raise ValueError(f"{output} is part of a snapshot. Choose another output.")


def _records(folder: epath.Path, names: list[Name]) -> tuple[list[Record], set[Name]]:
    """The records, checked against each other, and the names that they continue."""
    continued: set[str] = set()
    shared: dict[str, Record] = {}  # The first record that any thread has read.

    def read(name: Name) -> Record | None:
        try:
            record = _folder.read_record(folder / str(name))
        except Unreadable:
            if name in _folder.listing(folder).snapshots:
                raise
            return None  # The run is live, and has just deleted the snapshot.
        first = shared.setdefault("first", record)
        cause = _folder.difference(record, first)
        if cause:
            for suspect in (first, record):
                # Reading the tree raises if the cause is really a damaged record.
                _ = _Item(folder / str(suspect.name), suspect, "live").tree
            raise ValueError(
                f"{folder} mixes two runs, in {name} and {first.name}: {cause}. Keep "
                "each run in a folder of its own."
            )
        continued.update(record.earlier)
        # One copy of what the records share keeps a long run small.
        return dataclasses.replace(
            record, paths=first.paths, shapes=first.shapes, earlier=[]
        )

    threads = _BUCKET_THREADS if _storage.is_remote(folder) else 1
    records = _concurrency.each(read, names, threads)
    parsed = [_folder.parse(text) for text in continued]
    return [record for record in records if record], {name for name in parsed if name}


def holds_snapshots(folder: Entry) -> bool:
    return any(_folder.parse(name) and x.is_dir for name, x in folder.children.items())


def is_or_holds_one(entry: Entry) -> bool:
    """Whether this is a snapshot, or a folder of snapshots."""
    is_snapshot = entry.is_dir and _folder.parse(entry.path.name) is not None
    return is_snapshot or holds_snapshots(entry)


def open_points(path: epath.Path, options: Options) -> list[Point]:
    """The snapshots that count in the folder at `path`.

    If `path` is a snapshot, they are those that counted when it was saved.
    """
    end = _folder.parse(path.name)
    folder = path.parent if end else path
    records = _counting_records(folder, end)
    _warn_of_shared_serials(folder, records)
    return [_snapshot(folder, record, options) for record in records]


def _counting_records(folder: epath.Path, end: Name | None) -> list[Record]:
    """The records of the snapshots that count, by step, with no save after `end`."""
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
    return kept


def _warn_of_shared_serials(folder: epath.Path, records: Sequence[Record]) -> None:
    serials = collections.Counter(record.serial for record in records)
    serial, count = serials.most_common(1)[0]
    if count > 1:
        _messages.warn(
            f"{count} snapshots in {folder} have the serial number {serial}, so two "
            "writers may have used this folder. Check that they are of one run."
        )


def _snapshot(folder: epath.Path, record: Record, options: Options) -> Snapshot:
    path = folder / str(record.name)
    *averages, live = [_Item(path, record, name) for name in record.items]
    pairs = zip(record.sigma_rels, averages, strict=True)
    by_width = {width: (average, None) for width, average in pairs}
    tracked = Tracked(by_width, record.every, record.lag, record.rounding)
    return Snapshot(record.step, live, options, tracked)

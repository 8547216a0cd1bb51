"""A folder of snapshots as a run."""

import collections
import dataclasses
from collections.abc import Collection, Mapping

import numpy as np
import tensorstore
from etils import epath

from optax_ema_ext._io import _orbax, _orbax_writing, _sources
from optax_ema_ext._io._sources import Box, Selection, Spec, Stream
from optax_ema_ext._tree import _messages, _paths
from optax_ema_ext._tree._paths import Key
from optax_ema_ext.posthoc import _folder
from optax_ema_ext.posthoc._folder import Name, Record
from optax_ema_ext.posthoc._series import Point, Series


class _Item(_sources.Checkpoint):
    """One copy of the weights in a snapshot: an Orbax list, in the record's order."""

    writes_remotely = True

    def __init__(
        self, path: epath.Path, record: Record, name: str, order: Mapping[Key, int]
    ) -> None:
        super().__init__(path)
        self._record, self._name, self._order = record, name, order
        self._item = _orbax.Item(path / name)

    def keys(self) -> Collection[Key]:
        return self._order.keys()

    def _read_specs(self) -> Mapping[Key, Spec]:
        with _orbax.reading(self, self._name):
            specs = [Spec(x.shape, x.dtype) for x in self._item.tree]
        if [list(spec.shape) for spec in specs] != self._record.shapes:
            raise self._misshapen()
        return dict(zip(self._order, specs, strict=True))

    def _misshapen(self) -> ValueError:
        return self.damaged(f"{self._name} has other shapes than its record")

    def _open(self, key: Key) -> tensorstore.TensorStore:
        with _orbax.reading(self, self._name):
            store = self._item.open(str(self._order[key]))
        if list(store.shape) != self._record.shapes[self._order[key]]:
            raise self._misshapen()
        return store

    def read(self, key: Key, box: Box) -> np.ndarray:
        store = self._open(key)
        with _orbax.reading(self, self._name):
            return _orbax.read_box(store, box)

    def chunk(self, key: Key) -> tuple[int, ...]:
        return _orbax.chunk_of(self._open(key))

    def checksum(self) -> int:
        return self._record.checksums[self._name]

    def damaged(self, cause: str) -> ValueError:
        return _folder.Damaged(self.path, cause)

    def write_like(
        self,
        folder: epath.Path,
        root: str | None,
        specs: Mapping[Key, Spec],
        pieces: Stream,
    ) -> None:
        _orbax_writing.write(folder, _paths.nest(specs), pieces)


def _order(record: Record) -> dict[Key, int]:
    return {tuple(path): n for n, path in enumerate(record.paths)}


def _records(folder: epath.Path, names: list[Name]) -> tuple[list[Record], set[Name]]:
    """The records, checked against each other, and the names that they continue."""
    records: list[Record] = []
    continued: set[str] = set()
    for name in names:
        record = _folder.read_record(folder / str(name))
        first = records[0] if records else record
        if cause := _folder.difference(record, first):
            for x in (first, record):  # Raises if the record is what is wrong.
                _ = _Item(folder / str(x.name), x, "live", _order(x)).specs
            raise ValueError(
                f"{folder} mixes two runs, in {name} and {first.name}: {cause}. Keep "
                "each run in a folder of its own."
            )
        continued.update(record.earlier)
        # One copy of what they share keeps a long run small.
        shared = {"paths": first.paths, "shapes": first.shapes, "earlier": []}
        records.append(dataclasses.replace(record, **shared))
    return records, {name for name in map(_folder.parse, continued) if name}


def holds_snapshots(folder: epath.Path) -> bool:
    return folder.is_dir() and any(
        _folder.parse(x.name) and x.is_dir() for x in folder.iterdir()
    )


def open_series(
    folder: epath.Path, root: str | None, end: Name | None = None
) -> Series:
    """The snapshots that count, or that counted when `end` was saved."""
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
            f"{count} snapshots in {folder} have the serial number {serial}, so one "
            "was saved without sight of the other. Check that they are of one run."
        )
    order = _order(kept[0])
    same = {key: key for key in order}
    points = []
    for record in kept:
        path = folder / str(record.name)
        *averages, live = (_Item(path, record, name, order) for name in record.items)
        averages = [Selection(item, same) for item in averages]
        points.append(Point(record.step, live, averages, record.lag, record.rounding))
    return Series(
        points,
        "" if root is None else root,  # A snapshot holds no optimizer to leave out.
        inputs=[folder / str(name) for name in names[-1:]],
        sigma_rels=kept[0].sigma_rels,
        every=kept[0].every,
        is_snapshots=True,
    )

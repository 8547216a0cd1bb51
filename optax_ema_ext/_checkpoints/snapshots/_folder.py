"""The snapshot folder: its names, its records, and which snapshots count.

A snapshot counts unless one that was saved after it has the same or an earlier step,
as when a run resumes from an older checkpoint. That follows from the names alone, so
nothing is moved. The rule still holds when the later snapshot is taken away: each
record lists the names that it continues, and a resume leaves an empty marker file.
"""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Container, Iterable
from typing import NamedTuple

from etils import epath

from optax_ema_ext._checkpoints.formats.orbax._orbax_writer import COMMIT
from optax_ema_ext._checkpoints.storage import _concurrency, _storage
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._checkpoint import Unreadable
from optax_ema_ext._util import _keys

FORMAT = 1
MARKER = ".resumed"
_NAME = re.compile(r"snapshot_(\d+)_step_(\d+)")
_WIDTH_LIMIT = 0.29  # Every power average has a smaller sigma_rel.


class Name(NamedTuple):
    """A snapshot's name. Names sort in the order of saving."""

    serial: int
    step: int

    def __str__(self) -> str:
        return f"snapshot_{self.serial:04}_step_{self.step}"


def parse(text: str) -> Name | None:
    """The name that this text spells, or None if it is not a snapshot's."""
    match = _NAME.fullmatch(text)
    return Name(int(match[1]), int(match[2])) if match else None


def counting(names: Iterable[Name]) -> list[Name]:
    """The snapshots that no resumed run has replaced, by step."""
    kept: list[Name] = []
    for name in sorted(set(names), reverse=True):
        if not kept or name.step < kept[-1].step:
            kept.append(name)
    return kept[::-1]


class Listing(NamedTuple):
    """What a folder holds, by name alone."""

    snapshots: set[Name]
    markers: set[Name]
    unfinished: dict[str, Name]  # The remains of saves and deletions.


def listing(folder: epath.Path, *, trusted: Container[Name] = ()) -> Listing:
    """Lists a folder. A name that is `trusted` is known to be a finished snapshot."""
    result = Listing(snapshots=set(), markers=set(), unfinished={})
    unknown: dict[str, Name] = {}
    is_remote = _storage.is_remote(folder)
    # On a local disk, making a Path of each of 1,000 names takes as long as a save.
    texts = _storage.listing(folder) if is_remote else os.listdir(folder)
    for text in texts:
        stem, dot, suffix = text.partition(".")
        name = parse(stem)
        if name is None:
            continue
        if dot + suffix == MARKER:
            result.markers.add(name)
        elif suffix.startswith(("orbax-checkpoint-tmp", "deleted")):
            result.unfinished[text] = name
        elif dot:
            continue
        elif name in trusted:
            result.snapshots.add(name)
        elif is_remote:
            unknown[text] = name
        elif os.path.isdir(folder / text):
            result.snapshots.add(name)
    _add_by_commit_file(result, folder, unknown)
    return result


def _add_by_commit_file(
    result: Listing, folder: epath.Path, unknown: dict[str, Name]
) -> None:
    """Adds a bucket's snapshots to `result`. There, a file marks the end of a save."""
    paths = [folder / text / COMMIT for text in unknown]
    commits = _concurrency.each(_storage.look_up, paths)
    for (text, name), commit in zip(unknown.items(), commits, strict=True):
        if commit:
            result.snapshots.add(name)
        else:
            result.unfinished[text] = name


@dataclasses.dataclass(frozen=True)
class Record:
    """Describes a snapshot, as JSON inside it. The fields are the stored format."""

    run: str  # A random identifier, the same throughout a folder.
    origin: int  # The checksum of the starting weights.
    sigma_rels: list[float]
    every: int
    paths: list[list[str]]  # Sorted. Each item of the snapshot is a list in this order.
    shapes: list[list[int]]
    step: int
    serial: int  # Counts the saves to this folder.
    earlier: list[str]  # The names of the snapshots that this one continues.
    checksums: dict[str, int]  # By item.
    lag: float  # Squared distance from the narrowest average to the live weights.
    rounding: float  # Expected squared error of an item, from its dtype.
    format: int = FORMAT

    @property
    def name(self) -> Name:
        return Name(self.serial, self.step)

    @property
    def items(self) -> list[str]:
        """The name of each copy of the weights: the averages, then the live weights."""
        averages = [f"power_{float(width)!r}" for width in self.sigma_rels]
        return [*averages, "live"]

    def is_sound(self) -> bool:
        """Whether a save could have written this. A field of a wrong type may raise."""
        return (
            self._has_sound_counts()
            and self._has_sound_paths()
            and self._has_sound_widths()
            and all(type(self.checksums[item]) is int for item in self.items)
            and not (self.lag < 0 or self.rounding < 0)  # Either may be NaN.
            and all(type(name) is str for name in self.earlier)
        )

    def _has_sound_counts(self) -> bool:
        return (
            all(type(x) is int and 0 <= x < 2**32 for x in (self.step, self.serial))
            and type(self.every) is int
            and self.every > 0
        )

    def _has_sound_paths(self) -> bool:
        return (
            len(self.paths) == len(self.shapes)
            and len(self.paths) > 0
            and all(a < b for a, b in itertools.pairwise(self.paths))
            and all(type(part) is str for part in itertools.chain(*self.paths))
        )

    def _has_sound_widths(self) -> bool:
        return (
            all(0 < width < _WIDTH_LIMIT for width in self.sigma_rels)
            and self.sigma_rels == sorted(self.sigma_rels)
            and len(self.sigma_rels) > 0
        )


def difference(a: Record, b: Record) -> str | None:
    """Why two snapshots cannot be of one run, if they cannot."""
    for field in ("sigma_rels", "every"):
        if getattr(a, field) != getattr(b, field):
            return f"{field} is {getattr(a, field)} against {getattr(b, field)}"
    if (a.paths, a.shapes) != (b.paths, b.shapes):
        ours = _shapes_by_path(a)
        theirs = _shapes_by_path(b)
        key = next(key for key in ours | theirs if ours.get(key) != theirs.get(key))
        shapes = f"{ours.get(key)} against {theirs.get(key)}"
        return f"the shape of {_keys.spell(key)!r} is {shapes}"
    if a.origin != b.origin:
        return "they started from different weights"
    if a.run != b.run:
        return "they were saved to different folders"
    return None


def _shapes_by_path(record: Record) -> dict[tuple[str, ...], tuple[int, ...]]:
    pairs = zip(record.paths, record.shapes, strict=True)
    return {tuple(path): tuple(shape) for path, shape in pairs}


def damaged(path: epath.Path, cause: str) -> Unreadable:
    return Unreadable(
        path,
        f"is damaged: {cause}. Restore that snapshot from a copy, or move it out of "
        "the folder; the others work without it.",
    )


def read_record(path: epath.Path) -> Record:
    """A snapshot's record. It raises if the snapshot is damaged, or is too new."""
    snapshot = Entry(path, is_dir=True)
    try:
        file = _storage.look_up(path / "record" / "metadata")
        fields = json.loads(file.read_bytes() if file else b"")
        record = Record(**fields) if fields["format"] <= FORMAT else None
        is_sound = record is None or record.is_sound()
    except (FileNotFoundError, EOFError, ValueError, TypeError, KeyError) as error:
        raise damaged(path, "its record cannot be read") from error
    if record is None:
        raise ValueError(
            f"The snapshot {path} has format {fields['format']}, and this release "
            f"reads up to {FORMAT}. Upgrade optax_ema_ext."
        )
    if not is_sound:
        raise damaged(path, "its record is not one that a save writes")
    if str(record.name) != path.name:
        raise damaged(path, f"it was saved under the name {record.name}")
    missing = set(record.items) - snapshot.children.keys()
    if missing:
        raise damaged(path, f"it lacks {min(missing)}, as if it were half copied")
    return record

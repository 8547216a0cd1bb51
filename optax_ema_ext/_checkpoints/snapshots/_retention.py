"""What a writer knows of its folder, and may remove. Process 0 alone uses it."""

import dataclasses
import uuid

from etils import epath

from optax_ema_ext._checkpoints.formats.orbax._orbax_writer import COMMIT
from optax_ema_ext._checkpoints.snapshots import _folder
from optax_ema_ext._checkpoints.snapshots._folder import Listing, Name, Record
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.stored._checkpoint import Unreadable
from optax_ema_ext._util import _messages


def thinned(snapshots: set[Name], counting: list[Name], most: int) -> list[Name]:
    """The snapshots to delete so that `most` are left, in order.

    The snapshots that are set aside go first. Then goes whichever snapshot leaves the
    smallest gap, so that the rest stay about evenly spaced. The newest never goes.
    """
    kept = [name for name in counting if name in snapshots]
    set_aside = sorted(snapshots.difference(kept))
    excess = max(len(snapshots) - most, 0)
    doomed = set_aside[:excess]
    while len(kept) > most:
        steps = [0, *(name.step for name in kept)]
        gaps = [after - before for before, after in zip(steps, steps[2:], strict=False)]
        smallest = gaps.index(min(gaps))
        doomed.append(kept.pop(smallest))
    return doomed


def earlier_runs(snapshots: set[Name], markers: set[Name]) -> set[Name]:
    """The snapshots from before the last save that set all of them aside.

    That save may have begun a second run from the same weights, so they are never
    deleted.
    """
    earlier: set[Name] = set()
    for marker in sorted(markers):
        before = {name for name in snapshots if name < marker}
        if all(x.step >= marker.step for x in _folder.counting(before - earlier)):
            earlier = before
    return earlier


class Keeper:
    """Gives each new snapshot its place in the folder's run, and deletes old ones.

    It reads one record at the start, and only names after that.
    """

    def __init__(self, folder: epath.Path, max_to_keep: int | None) -> None:
        self._folder = folder
        self._max_to_keep = max_to_keep
        listing = _folder.listing(folder)
        self._latest = self._newest_record(listing.snapshots)
        self._finished = set(listing.snapshots)
        self._remains = set(listing.unfinished)  # Of a process that was killed.
        self._known = listing.snapshots | listing.markers
        if self._latest:
            self._known.update(filter(None, map(_folder.parse, self._latest.earlier)))
        seen = [*self._known, *listing.unfinished.values()]
        self._first_serial = max((name.serial for name in seen), default=-1) + 1
        self._serial = self._first_serial  # That of the next snapshot.
        self._admitted: set[Name] = set()

    def _newest_record(self, names: set[Name]) -> Record | None:
        """The record of the newest snapshot that can be read."""
        for name in sorted(names, reverse=True):
            try:
                return _folder.read_record(self._folder / str(name))
            except Unreadable as error:  # That is no reason to stop training.
                _messages.warn(str(error))
        return None

    def admit(self, draft: Record) -> Record:
        """`draft` with its place in the run, unless the folder is another run's."""
        listing = _folder.listing(self._folder, trusted=self._finished)
        self._require_no_other_writer(listing)
        self._known |= listing.snapshots  # Some may be back from an archive.
        counting = _folder.counting(self._known)
        record = dataclasses.replace(
            draft,
            run=self._latest.run if self._latest else uuid.uuid4().hex,
            serial=self._serial,
            earlier=[str(name) for name in counting if name.step < draft.step],
        )
        self._require_same_run(record)
        later = [x for x in counting if x.step > draft.step and x in listing.snapshots]
        if later:
            self._warn_of_setting_aside(later, record, listing)
        self._serial += 1
        self._admitted.add(record.name)
        return record

    def _require_no_other_writer(self, listing: Listing) -> None:
        present = [*listing.snapshots, *listing.unfinished.values()]
        new = {name for name in present if name.serial >= self._first_serial}
        strangers = new - self._admitted
        if strangers:
            raise ValueError(
                f"{self._folder} has gained {min(strangers)}, which this writer did "
                "not write. Two runs must not share a folder: give each its own."
            )

    def _require_same_run(self, record: Record) -> None:
        if self._latest is None:
            return
        cause = _folder.difference(record, self._latest)
        if cause:
            raise ValueError(
                f"This state and the snapshots in {self._folder} are of different "
                f"runs: {cause}. Use a new folder, or restore that run's state first."
            )

    def _warn_of_setting_aside(
        self, later: list[Name], record: Record, listing: Listing
    ) -> None:
        """Warns that the `later` snapshots stop counting once `record` is saved."""
        never_deleted = earlier_runs(listing.snapshots, {*listing.markers, record.name})
        are_safe = later[0] in never_deleted or not self._max_to_keep
        ending = "." if are_safe else ", until max_to_keep removes them."
        _messages.warn(
            f"This save at step {record.step} sets aside {len(later)} later "
            f"snapshots, up to step {later[-1].step}. If the run was meant to go "
            "on from there, stop it and restore its checkpoint. They open with "
            f"posthoc.load({str(self._folder / str(later[-1]))!r}){ending}"
        )

    def commit(self, record: Record) -> None:
        """Tidies the folder, once the snapshot of `record` is complete."""
        if any(name.step >= record.step for name in _folder.counting(self._known)):
            _storage.write(self._folder / f"{record.name}{_folder.MARKER}", b"")
        self._latest = record
        self._known.add(record.name)
        self._finished.add(record.name)
        self.clear(self._remains)
        if self._max_to_keep is not None:
            self._thin(record.name, self._max_to_keep)

    def _thin(self, newest: Name, most: int) -> None:
        """Deletes all but `most` of this run's snapshots up to `newest`."""
        listing = _folder.listing(self._folder, trusted=self._finished)
        snapshots = {name for name in listing.snapshots if name <= newest}
        snapshots -= earlier_runs(snapshots, listing.markers)
        counting = _folder.counting(self._known | snapshots)
        _storage.flush(self._folder / str(newest))  # Orbax syncs only its arrays.
        _storage.flush_names(self._folder)
        for name in thinned(snapshots, counting, most):
            self._delete(name)

    def abandon(self, name: Name) -> None:
        """Removes what a save that failed has left."""
        unfinished = _folder.listing(self._folder, trusted=self._finished).unfinished
        remains = {text for text, x in unfinished.items() if x == name}
        # The save's other threads may still be writing, so the next save clears again.
        self._remains |= remains
        self.clear(remains)

    def clear(self, names: set[str]) -> None:
        """Removes these files and folders, and empties `names` as it goes."""
        while names:
            _storage.remove(self._folder / names.pop())

    def _delete(self, name: Name) -> None:
        """First marks the snapshot unfinished, so that a kill leaves no half of it."""
        path = self._folder / str(name)
        self._finished.discard(name)
        if _storage.is_remote(path):
            _storage.remove(path / COMMIT)
        else:
            path = path.rename(path.with_name(f"{name}.deleted"))
        _storage.remove(path)

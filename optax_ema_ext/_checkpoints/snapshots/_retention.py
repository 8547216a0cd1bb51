"""What a writer knows of its folder, and may remove. Process 0 alone uses it."""

import dataclasses
import uuid

from etils import epath

from optax_ema_ext._checkpoints.formats.orbax._orbax_writer import COMMIT
from optax_ema_ext._checkpoints.snapshots import _folder
from optax_ema_ext._checkpoints.snapshots._folder import Name, Record
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.stored._checkpoint import Unreadable
from optax_ema_ext._util import _messages


def thinned(snapshots: set[Name], counting: list[Name], most: int) -> list[Name]:
    """The snapshots to delete so that `most` are left, in order.

    Those set aside go first. Then goes whichever leaves the smallest gap, so that the
    rest stay about evenly spaced. The newest never does.
    """
    kept = [name for name in counting if name in snapshots]
    doomed = sorted(snapshots.difference(kept))[: max(len(snapshots) - most, 0)]
    while len(kept) > most:
        steps = [0, *(name.step for name in kept)]
        gaps = [after - before for before, after in zip(steps, steps[2:], strict=False)]
        doomed.append(kept.pop(gaps.index(min(gaps))))
    return doomed


def earlier_runs(snapshots: set[Name], markers: set[Name]) -> set[Name]:
    """The snapshots from before the last save that set all of them aside.

    That save may have begun a second run from the same weights, so they are never
    deleted.
    """
    found: set[Name] = set()
    for marker in sorted(markers):
        before = {name for name in snapshots if name < marker}
        if all(x.step >= marker.step for x in _folder.counting(before - found)):
            found = before
    return found


class Keeper:
    """Reads one record at the start, and only names after that."""

    def __init__(self, folder: epath.Path, max_to_keep: int | None) -> None:
        self._folder, self._max_to_keep = folder, max_to_keep
        listing = _folder.listing(folder)
        self._latest = self._newest_record(listing.snapshots)
        self._finished = set(listing.snapshots)
        self._remains = set(listing.unfinished)  # Of a process that was killed.
        self._known = listing.snapshots | listing.markers
        if self._latest:
            self._known.update(filter(None, map(_folder.parse, self._latest.earlier)))
        seen = [*self._known, *listing.unfinished.values()]
        self._first = self._serial = max((x.serial for x in seen), default=-1) + 1
        self._own: set[Name] = set()

    def _newest_record(self, names: set[Name]) -> Record | None:
        for name in sorted(names, reverse=True):
            try:
                return _folder.read_record(self._folder / str(name))
            except Unreadable as error:  # That is no reason to stop training.
                _messages.warn(str(error))
        return None

    def admit(self, draft: Record) -> Record:
        """`draft` with its place in the run, unless the folder is another run's."""
        listing = _folder.listing(self._folder, trusted=self._finished)
        present = [*listing.snapshots, *listing.unfinished.values()]
        if strangers := [
            x for x in present if x.serial >= self._first and x not in self._own
        ]:
            raise ValueError(
                f"{self._folder} has gained {min(strangers)}, which this writer did "
                "not write. Two runs must not share a folder: give each its own."
            )
        self._known |= listing.snapshots  # Some may be back from an archive.
        counting = _folder.counting(self._known)
        record = dataclasses.replace(
            draft,
            run=self._latest.run if self._latest else uuid.uuid4().hex,
            serial=self._serial,
            earlier=[str(name) for name in counting if name.step < draft.step],
        )
        if self._latest and (cause := _folder.difference(record, self._latest)):
            raise ValueError(
                f"This state and the snapshots in {self._folder} are of different "
                f"runs: {cause}. Use a new folder, or restore that run's state first."
            )
        if later := [
            x for x in counting if x.step > draft.step and x in listing.snapshots
        ]:
            are_safe = (
                later[0]
                in earlier_runs(listing.snapshots, {*listing.markers, record.name})
                or not self._max_to_keep
            )
            _messages.warn(
                f"This save at step {draft.step} sets aside {len(later)} later "
                f"snapshots, up to step {later[-1].step}. If the run was meant to go "
                "on from there, stop it and restore its checkpoint. They open with "
                f"posthoc.load({str(self._folder / str(later[-1]))!r})"
                + ("." if are_safe else ", until max_to_keep removes them.")
            )
        self._serial += 1
        self._own.add(record.name)
        return record

    def commit(self, record: Record) -> None:
        """Tidies the folder, once the snapshot of `record` is complete."""
        if any(name.step >= record.step for name in _folder.counting(self._known)):
            _storage.write(self._folder / f"{record.name}{_folder.MARKER}", b"")
        self._latest = record
        self._known.add(record.name)
        self._finished.add(record.name)
        self.clear(self._remains)
        if self._max_to_keep is not None:
            snapshots, markers, _ = _folder.listing(
                self._folder, trusted=self._finished
            )
            snapshots = {x for x in snapshots if x <= record.name}
            snapshots -= earlier_runs(snapshots, markers)
            counting = _folder.counting(self._known | snapshots)
            for name in thinned(snapshots, counting, self._max_to_keep):
                self._delete(name)

    def abandon(self, name: Name) -> None:
        """Removes what a save that failed has left."""
        unfinished = _folder.listing(self._folder, trusted=self._finished).unfinished
        own = {text for text, x in unfinished.items() if x == name}
        # Its other threads may still be writing, so the next save clears it again.
        self._remains |= own
        self.clear(own)

    def clear(self, names: set[str]) -> None:
        while names:
            _storage.remove(self._folder / names.pop())

    def _delete(self, name: Name) -> None:
        """First makes the snapshot unfinished, so that a kill leaves no half of one."""
        path = self._folder / str(name)
        self._finished.discard(name)
        if _storage.is_remote(path):
            _storage.remove(path / COMMIT)
        else:
            path = path.rename(path.with_name(f"{name}.deleted"))
        _storage.remove(path)

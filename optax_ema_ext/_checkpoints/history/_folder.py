"""A history's folder in the hands of its one follower: what it commits and deletes.

It deletes a name only if the manifest lists it as trash, or if the name has the token
of one of the manifest's writers. Each commit is conditional on the file that was last
read, so a follower that has lost its lease can change nothing.
"""

import contextlib
import re
from collections.abc import Iterable

from etils import epath

from optax_ema_ext._checkpoints.history import _leases, _manifest
from optax_ema_ext._checkpoints.history._manifest import Manifest, OtherRun
from optax_ema_ext._checkpoints.storage import _storage

# What a follower that starts at the same moment may have written.
_STARTING = re.compile(r"(follower\.lease|history\.json)(\.__lock.*)?")
_WORK = r"mean_\d+-(?P<token>[0-9a-f]{8})(\.unfinished-[0-9a-f]{8})?"


def require_usable(path: epath.Path) -> None:
    """Raises unless the folder is missing, is empty, or holds a history."""
    names = _storage.listing(path)
    others = [name for name in names if not _STARTING.fullmatch(name)]
    if others and _manifest.NAME not in names:
        raise ValueError(
            f"{path} holds other things than a history, such as {others[0]}. Name a "
            "new folder."
        )


class Folder:
    """Making this object takes the lease, and `close` gives it up.

    Args:
      path: The folder.
      empty: The manifest to start with, unless a step has entered.

    Attributes:
      manifest: What the history holds.
    """

    def __init__(self, path: epath.Path, empty: Manifest) -> None:
        self.path = path
        self._lease = _leases.Lease(path / _leases.FOLLOWER)
        if not self._lease.take():
            raise self._other_follower()
        try:
            self._stored = _manifest.read_bytes(path)
            self.manifest = empty
            if self._stored is not None:
                self.manifest = _manifest.decode(self._stored, path)
            self._is_unsure = False  # Whether a commit raised, and may have succeeded.
            self._may_land = False  # Whether that commit may still reach a bucket.
            self._deleted: set[str] = set()
            self._serial = self.manifest.serial
            if not self.manifest.dtypes:  # No step has entered, so options can change.
                self.commit(self.manifest.replace(run=empty.run, options=empty.options))
        except BaseException:
            self._lease.release()
            raise

    def _other_follower(self) -> OtherRun:
        """The error for a history whose lease another follower has taken."""
        terms = _leases.terms_of(self._lease.path)
        who = ", or had one"
        if terms:
            who = f": process {terms['pid']} on {terms['host']}"
        return OtherRun(
            f"The history {self.path} has another follower{who}. If that was killed on "
            "another machine or in a container, try again in ten minutes."
        )

    def require_lease(self) -> None:
        """Raises unless this follower still holds the history's lease."""
        if not self._lease.is_held():
            raise self._other_follower()

    def commit(self, manifest: Manifest) -> None:
        """Stores a manifest. It raises if another follower has changed the file."""
        self.require_lease()
        manifest = manifest.replace(
            trash=tuple(name for name in manifest.trash if name not in self._deleted),
            serial=self._serial,
            revision=self.manifest.revision + 1,
        )
        data = _manifest.encode(manifest)
        self._is_unsure = True
        self._may_land = True
        try:
            is_written = _storage.swap(self.path / _manifest.NAME, self._stored, data)
        except OSError:
            self._may_land = _storage.is_remote(self.path)
            raise
        self._is_unsure = False
        if not is_written:
            raise self._other_follower()
        self._stored = data
        self.manifest = manifest
        self._deleted.clear()

    def recover(self) -> None:
        """After a commit that raised, reads the manifest that is really stored."""
        if not self._is_unsure:
            return
        stored = _manifest.read_bytes(self.path)
        self.require_lease()  # With the lease held, that manifest is this follower's.
        if stored is not None:
            self._stored = stored
            self.manifest = _manifest.decode(stored, self.path)
        if self._may_land:  # A new commit makes the late one fail its condition.
            self.commit(self.manifest)
        self._is_unsure = False
        self.discard_drafts()

    def claim(self) -> None:
        """Lists this follower as a writer, and deletes what killed followers left."""
        token = self._lease.token
        if token not in self.manifest.writers:
            self.commit(self.manifest.replace(writers=(*self.manifest.writers, token)))
        earlier = set(self.manifest.writers) - {token}
        if earlier:
            self._delete(self._work_of(earlier))
            self.commit(self.manifest.replace(writers=(token,)))

    def new_mean(self) -> str:
        """A name for a mean that none has had before. Call `claim` first."""
        self._serial += 1
        return f"mean_{self._serial - 1:06}-{self._lease.token}"

    def _work_of(self, tokens: Iterable[str]) -> list[str]:
        """The means that these followers wrote, and that the manifest does not list."""
        manifest = self.manifest
        listed = {*manifest.means, *manifest.set_aside, *manifest.trash}
        names = []
        for name in _storage.listing(self.path):
            match = re.fullmatch(_WORK, name)
            if match and match["token"] in tokens and name not in listed:
                names.append(name)
        return names

    def discard_drafts(self) -> None:
        """Deletes the means that this follower wrote for a step that did not enter."""
        if not self._is_unsure:
            self._delete(self._work_of([self._lease.token]))

    def empty_trash(self) -> None:
        """Deletes the means that no longer count, unless a reader holds them."""
        names = set(self.manifest.trash) - self._deleted
        if not names:
            return
        for name in filter(_leases.READER.fullmatch, _storage.listing(self.path)):
            terms = _leases.terms_of(self.path / name)
            if terms and _leases.is_alive(terms):
                names.difference_update(terms.get("means", ()))
            elif terms:
                self._delete([name])
        self._delete(sorted(names))
        self._deleted |= names

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            self.require_lease()
            _storage.remove(self.path / name)

    def close(self) -> None:
        """Clears up, and releases the lease. The next holder does what this cannot."""
        token = self._lease.token
        with contextlib.suppress(OSError, OtherRun):
            self.recover()
            if token in self.manifest.writers:
                self.empty_trash()
                self._delete(self._work_of([token]))
                writers = tuple(x for x in self.manifest.writers if x != token)
                self.commit(self.manifest.replace(writers=writers))
        self._lease.release()

"""Looks at a run: which steps it has, and which weights those have."""

import itertools
from collections.abc import Iterable, Mapping

from etils import epath

from optax_ema_ext._checkpoints import formats
from optax_ema_ext._checkpoints.formats._unsupported import Unsupported
from optax_ema_ext._checkpoints.history import _hashing, _stamps
from optax_ema_ext._checkpoints.history._deciding import Look
from optax_ema_ext._checkpoints.history._manifest import Manifest, Sighting
from optax_ema_ext._checkpoints.rules import _discovery
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.rules._selection import Selection
from optax_ema_ext._checkpoints.snapshots import _snapshots
from optax_ema_ext._checkpoints.storage import _concurrency, _storage
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint

_NEWEST = 4  # How many of the newest steps `is_current` looks into.
_BY_TURNS = 2  # How many of the other steps it looks into.


class Survey:
    """One listing of a run, and the stamps of its steps. Making it reads no weights.

    Attributes:
      checkpoints: The run's steps, finished or not. There may be none.
      sightings: Those that have any file.
    """

    def __init__(self, run: epath.Path, options: Options) -> None:
        self.run = run
        self._options = options
        self._folder = _storage.look_up(run) or Entry(run, is_dir=True)
        self.checkpoints = _checkpoints_in(self._folder)
        self._turns = itertools.cycle(list(self.checkpoints)[:-_NEWEST])
        self._stamps = self._stamps_now(self.checkpoints)
        unfinished = _discovery.unfinished(self.checkpoints)
        self.sightings = {
            step: Sighting(stamp) for step, stamp in self._stamps.items() if stamp
        }
        for step in unfinished.keys() & self.sightings.keys():
            path = self.checkpoints[step].path
            self.refuse(step, f"{path} is unfinished, as {unfinished[step]}.")
        self._is_steady = True

    def _stamps_now(self, steps: Iterable[int]) -> dict[int, _stamps.Stamp | None]:
        entries = {step: self.checkpoints[step].entry for step in steps}
        threads = 32 if _storage.is_remote(self.run) else 1
        stamps = _concurrency.each(_stamps.of, entries.values(), threads)
        return dict(zip(entries, stamps, strict=True))

    @property
    def look(self) -> Look:
        return Look(self.sightings, self._is_steady)

    def refuse(self, step: int, problem: str) -> None:
        """Notes that a step cannot be read, and why."""
        self.sightings[step] = Sighting(self.sightings[step].stamp, problem=problem)

    def identify(self, manifest: Manifest) -> None:
        """Hashes the steps that a decision may turn on, if their files changed."""
        for step, sighting in self.sightings.items():
            before = manifest.seen.get(step)
            if before and before.stamp == sighting.stamp:
                self.sightings[step] = before
            elif not sighting.problem and _needs_hash(manifest, step, sighting):
                self.hash(step, before)
        if max(self.sightings, default=-1) < manifest.last:
            self._is_steady = _storage.listing(self.run).keys() == self._names()

    def hash(self, step: int, before: Sighting | None = None) -> None:
        """Hashes a step's weights into its sighting, or refuses the step.

        `before` is the step's sighting when it was last hashed.
        """
        stamp = self.sightings[step].stamp
        try:
            weights = _hashing.of(Selection(self.checkpoints[step], self._options))
            self.require_unchanged(step)
        except (ValueError, FileNotFoundError) as error:
            self.refuse(step, str(error))
            return
        # What is left of a checkpoint may read as other weights.
        has_lost_files = before and stamp.has_only_lost_files(before.stamp)
        if before and has_lost_files and weights != before.weights:
            self.refuse(step, "It is being deleted.")
        else:
            self.sightings[step] = Sighting(stamp, weights)

    def require_unchanged(self, step: int) -> None:
        """Raises unless a step's files are unchanged, so that one save was read."""
        checkpoint = self.checkpoints[step]
        before = self.sightings[step].stamp
        now = _stamps.of(checkpoint.entry)
        if now is None or now.has_only_lost_files(before):
            raise FileNotFoundError(f"{checkpoint.path} was deleted while it was read.")
        if now != before:
            raise _storage.Rewritten(f"{checkpoint.path} changed while it was read.")

    def _names(self) -> Iterable[str]:
        return self._folder.children.keys()

    def is_current(self) -> bool:
        """Whether the run still looks as it did, in a fixed number of requests.

        It looks into the newest steps, and by turns into a few of the others.
        """
        listing = _storage.listing(self.run)
        if listing.keys() != self._names():
            return False
        for checkpoint in self.checkpoints.values():
            if listing[checkpoint.path.name].version != checkpoint.entry.version:
                return False
        newest = list(self.checkpoints)[-_NEWEST:]
        steps = {*newest, *itertools.islice(self._turns, _BY_TURNS)}
        return self._stamps_now(steps).items() <= self._stamps.items()


def _needs_hash(manifest: Manifest, step: int, sighting: Sighting) -> bool:
    """Whether the decision depends on this step's weights, and not just its stamp."""
    if step in manifest.weights or step in manifest.abandoned:
        return True
    refusal = manifest.left_out.get(step)
    if refusal and refusal.digest == sighting.stamp.digest:
        return False
    # A new step here may cut the history back, so it must be whole.
    return step <= manifest.last or manifest.watch.has_fallen


def _checkpoints_in(run: Entry) -> Mapping[int, Checkpoint]:
    """A run's checkpoints by step. It raises if the folder is of another kind."""
    checkpoints = _discovery.all_numbered(run)
    is_one = not checkpoints and not isinstance(formats.identify(run), Unsupported)
    if is_one or _snapshots.holds_snapshots(run):
        raise ValueError(
            "A history follows a folder of checkpoints with steps in their names, and "
            f"{run.path} is one checkpoint or a folder of snapshots."
        )
    return checkpoints

"""Opens a run together with its history, while a follower may be changing that."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from etils import epath

from optax_ema_ext._checkpoints.history import (
    _best,
    _deciding,
    _format_1,
    _leases,
    _manifest,
)
from optax_ema_ext._checkpoints.history._deciding import Cut, Decision
from optax_ema_ext._checkpoints.history._looking import Survey
from optax_ema_ext._checkpoints.history._manifest import Manifest, OtherRun
from optax_ema_ext._checkpoints.history._points import MISSING, Mean
from optax_ema_ext._checkpoints.history._windows import Deleted, Step, Unavailable
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.storage import _concurrency, _storage
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._checkpoint import Unreadable
from optax_ema_ext._util import _messages

_T = TypeVar("_T")
_ATTEMPTS = 20  # How often a reader starts again after the follower changed a mean.


class Merged(FileNotFoundError):
    """The follower has replaced a mean since the history was opened."""


class _Opened(NamedTuple):
    points: list[Point]
    notes: list[str]
    doubt: str | None  # Why the user must name the step at which an average ends.


class Reader:
    """A run with its history, as the follower would leave them after a look.

    Attributes:
      points: Every step that counts, and the run's newer ones.
      folder: The history's folder.
    """

    def __init__(self, run: epath.Path, folder: epath.Path, options: Options) -> None:
        self._open = functools.partial(_open_patiently, run, folder, options)
        self.folder = folder
        self.points, self._notes, self._doubt = self._open()

    def describe(self, points: Sequence[Point]) -> list[str]:
        """The sentences that `info` prints of the history, for a run of `points`.

        They give the values that `--last` can have, any breaks and damage, the best
        model, and whether a follower is running.
        """
        newest = points[-1]
        sizes = ", ".join(map(str, newest.windows(run=points))) or "nothing"
        lines = [f"With its history, `last` can be {sizes}.", *self._notes]
        model = _best.model_in(self.folder)
        manifest = _manifest.read(self.folder)
        if model and manifest:
            lines.append(_best.describe(model, manifest))
            if not model.is_intact():
                lines.append("That model has since been changed or removed.")
        return [*lines, _leases.describe_follower(self.folder)]

    def require_clear_end(self) -> None:
        """Raises if the user must name the step at which an average ends."""
        if self._doubt:
            raise ValueError(self._doubt)

    @contextlib.contextmanager
    def pinned(self, points: list[Point]) -> Iterator[list[Point]]:
        """Gives the same steps, in means that are kept until the block ends."""
        with contextlib.ExitStack() as stack:
            for _ in range(_ATTEMPTS):
                with contextlib.suppress(Merged):
                    stack.enter_context(pin(points))
                    break
                points = self._reopened(points)
            yield points

    def retrying(self, points: list[Point], read: Callable[[list[Point]], _T]) -> _T:
        """Calls `read` on these steps, and again if their files have been replaced."""
        attempt = points
        for _ in range(_ATTEMPTS):
            try:
                with self.pinned(attempt) as attempt:
                    return read(attempt)
            except (FileNotFoundError, Unreadable):
                fresh = self._reopened(attempt)
                if _sources(fresh) == _sources(attempt):
                    raise
                attempt = fresh
            except Unavailable as error:
                if attempt is points:
                    raise
                raise self._changed() from error
        raise self._changed()

    def _reopened(self, points: list[Point]) -> list[Point]:
        """The same saves, where they are stored now."""
        fresh = {point.step: point for point in self._open().points}
        for point in points:
            now = fresh.get(point.step)
            if not (isinstance(point, Step) and isinstance(now, Step)):
                raise self._changed()
            if point.save_hash and point.save_hash != now.save_hash:
                raise self._changed()
        return [fresh[point.step] for point in points]

    def _changed(self) -> Merged:
        """The error for a history that no longer holds the steps that were opened."""
        return Merged(
            f"The history {self.folder} has changed since it was opened. Load the run "
            "again."
        )


def _sources(points: Sequence[Point]) -> set[epath.Path]:
    """The checkpoints and means that these points are read from."""
    paths = {point.checkpoint.path for point in points}
    return paths | {point.lasting.checkpoint.path for point in points}


def _open_patiently(run: epath.Path, folder: epath.Path, options: Options) -> _Opened:
    """Calls `_open`, and again if the run or the history changed meanwhile."""
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(Merged, _storage.Rewritten):
            return _open(run, folder, options)
    return _open(run, folder, options)


def _open(run: epath.Path, folder: epath.Path, options: Options) -> _Opened:
    """Opens a run with its history. It raises if either changes meanwhile."""
    stored = _manifest.read(folder)
    if stored is None:
        raise FileNotFoundError(
            f"{folder} holds no history. Start one with `optax-ema follow`."
        )
    options = stored.options_for(folder, options)
    # A step's identity is its weights under the history's own root.
    survey = Survey(run, options._replace(root=stored.options.root))
    if stored.format == 1:
        stored = _format_1.upgraded(stored, folder, survey, to_store=False)
    survey.identify(stored)
    if not survey.look.is_steady:
        raise _storage.Rewritten(f"{run} changed while it was listed. Try again.")
    require_same_run(stored, folder, survey)
    decision = _decide(stored, survey)
    manifest = decision.manifest
    if decision.break_cause:
        first = decision.enters[0]
        manifest = _deciding.with_break(manifest, first, decision.break_cause)

    means = _concurrency.each(
        lambda name: Mean(folder, name, manifest, options), manifest.means
    )
    missing = [mean for mean in means if mean.is_missing]
    # If the follower went on during this look, the run may seem to have skipped a step.
    if missing or decision.break_cause:
        _require_same_means(stored, folder)

    points = _points_of(means, decision, survey, manifest, options)
    if not points:
        raise ValueError(
            f"Neither {run} nor its history holds a checkpoint yet. Wait for one."
        )

    notes = _notes(manifest, folder, missing, decision.enters)
    doubt = None
    may_have_gone_back = decision.ends_at is not None or manifest.watch.has_fallen
    if may_have_gone_back and not decision.enters:
        doubt = _doubt(decision.ends_at, manifest.last)
        notes.append(doubt)
    return _Opened(points, notes, doubt)


def _require_same_means(stored: Manifest, folder: epath.Path) -> None:
    """Raises if the follower has changed the means since `stored` was read."""
    now = _manifest.read(folder)
    if now and now.means != stored.means:
        raise Merged(f"The history {folder} changed while it was read. Try again.")


def _points_of(
    means: Sequence[Mean],
    decision: Decision,
    survey: Survey,
    manifest: Manifest,
    options: Options,
) -> list[Point]:
    """A point for each step in the means, and then for each that is to enter."""
    points: list[Point] = []
    for mean in means:
        for step in mean.steps:
            if step in decision.unchanged:
                holder = None if mean.is_missing else mean
                checkpoint = survey.checkpoints[step]
                points.append(Step(step, checkpoint, options, holder, manifest))
            else:
                points.append(Deleted(step, options, mean, manifest))
    for step in decision.enters:
        points.append(Step(step, survey.checkpoints[step], options, None, manifest))
    return points


def _decide(manifest: Manifest, survey: Survey) -> Decision:
    """What the follower would decide now. A half-written newest step waits."""
    decision = _deciding.decide(manifest, survey.look)
    if decision.enters:
        checkpoint = survey.checkpoints[decision.enters[-1]]
        try:
            checkpoint.view(checkpoint.leaves)
        except (Unreadable, FileNotFoundError) as error:
            survey.refuse(decision.enters[-1], str(error))
            decision = _deciding.decide(manifest, survey.look)
    for step, problem in decision.waits.items():
        _messages.warn(f"Step {step} is left out for now. {problem}")
    return decision


def require_same_run(manifest: Manifest, folder: epath.Path, survey: Survey) -> None:
    """Raises if the surveyed run is not the one that the history follows.

    A run in another folder is the same run if one of its steps has the hash that the
    history stored for that step.
    """
    if manifest.run == str(survey.run) or not manifest.means:
        return
    for step, sighting in survey.sightings.items():
        hash_now = sighting.weights
        if hash_now and hash_now == manifest.weights.get(step):
            return
    # A rewind to the newest step sets nothing aside, and vouches for the new folder.
    raise OtherRun(
        f"The history {folder} is of another run: {manifest.run}. No step in "
        f"{survey.run} has the weights that entered it. Give each run a history of its "
        f"own. If this is that run, follow it with --rewind={manifest.last}."
    )


def _doubt(run_end: int | None, history_end: int) -> str:
    """Says why the user must name the step at which an average ends."""
    all_of_it = f"pass --step={history_end} (in Python, step= or select)"
    if run_end is None:
        return (
            "The trainer may have gone back before the run was deleted. To average up "
            f"to the history's end, {all_of_it}."
        )
    return (
        f"The run ends at step {run_end}, and its history at step {history_end}. If "
        f"the trainer only tidied up, {all_of_it}. If it has gone back, pass "
        f"--step={run_end}."
    )


def _notes(
    manifest: Manifest,
    folder: epath.Path,
    missing: Sequence[Mean],
    entering: Sequence[int],
) -> list[str]:
    """Sentences on the history's breaks, and on what it lacks.

    Args:
      manifest: What the history holds.
      folder: The history's folder.
      missing: The means whose files are gone.
      entering: The run's steps that are about to join the history.
    """
    notes = [describe_break(manifest, x, entering) for x in sorted(manifest.breaks)]
    notes += [f"{mean.checkpoint.path} {MISSING}" for mean in missing]
    for name, steps in manifest.set_aside.items():
        notes.append(f"Set aside: {folder / name}, which holds {_span(steps)}.")
    if manifest.left_out:
        notes.append(f"Left out: {', '.join(map(str, sorted(manifest.left_out)))}.")
    return notes


def _span(steps: Sequence[int]) -> str:
    """Consecutive steps in words."""
    if len(steps) == 1:
        return f"step {steps[0]}"
    return f"the {len(steps)} steps from {steps[0]} to {steps[-1]}"


def describe_break(manifest: Manifest, step: int, entering: Sequence[int]) -> str:
    """Says which step the break before `step` follows, and gives its cause.

    `entering` are the run's steps that are about to join the history.
    """
    steps = [*manifest.steps, *entering]
    count = bisect.bisect_left(steps, step)
    before = steps[count - 1] if count else step - 1
    return f"There is a break after step {before}. {manifest.breaks[step]}"


def describe_cut(cut: Cut, before: Manifest, after: Manifest) -> str:
    """Says why the history went back, and which steps no longer count."""
    lost = before.steps[len(after.steps) :]
    text = cut.cause
    if lost:
        text += f" The history sets aside {_span(lost)}; `info` shows where."
    unentered = sorted(set(cut.abandoned).difference(before.steps))
    if unentered:
        text += f" Also left out: {_span(unentered)}."
    return text


@contextlib.contextmanager
def pin(points: Sequence[Point]) -> Iterator[None]:
    """Keeps these points' means from being deleted, if a lease can be written.

    Raises:
      Merged: If it is too late for that.
    """
    means = {x.mean for x in points if isinstance(x, Step) and x.mean}
    paths = sorted(mean.checkpoint.path for mean in means)
    if not paths:
        yield
        return
    folder = paths[0].parent
    names = [path.name for path in paths]
    lease = _leases.for_reader(folder, names)
    with contextlib.suppress(OSError):  # The history may be read-only.
        lease.take()
    try:
        # The follower commits, then reads the leases, and only then deletes.
        manifest = _manifest.read(folder)
        if manifest and not manifest.means.keys() >= set(names):
            raise Merged(f"The history {folder} has changed. Load the run again.")
        yield
    finally:
        lease.release()


def refuse_as_a_run(folder: Entry) -> None:
    """Raises if a folder that was named as a run is a history."""
    names = folder.children
    if _manifest.NAME in names and any(map(_manifest.MEAN.match, names)):
        raise ValueError(
            f"{folder.path} is a history. Name the run's folder, even if that is gone, "
            f"and pass --history={folder.path} (in Python, history=)."
        )


def require_outside(output: epath.Path) -> None:
    """Raises if an output would be in a history, where it could replace a mean."""
    for folder in list(_storage.real(output).parents)[:2]:
        if _storage.is_remote(folder) and not str(folder).partition("://")[2]:
            return  # This is above the bucket.
        try:
            is_history = _manifest.read(folder) is not None
        except (ValueError, OSError):  # Other programs write a history.json too.
            is_history = False
        if is_history:
            raise ValueError(
                f"The output {output} is inside the history at {folder}, which only "
                "its follower writes to. Choose another output."
            )

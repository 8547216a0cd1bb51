"""Takes a run's new checkpoints into its history."""

import contextlib
import itertools
import numbers
import time
from collections.abc import Iterator, Sequence

from optax_ema_ext._checkpoints.engine._executor import NotFinite
from optax_ema_ext._checkpoints.history import (
    _deciding,
    _folder,
    _format_1,
    _means,
    _reading,
)
from optax_ema_ext._checkpoints.history._deciding import Cut, Decision
from optax_ema_ext._checkpoints.history._looking import Survey
from optax_ema_ext._checkpoints.history._manifest import LeftOut, Manifest, OtherRun
from optax_ema_ext._checkpoints.history._points import MISSING, Mean
from optax_ema_ext._checkpoints.rules import _discovery, _options
from optax_ema_ext._checkpoints.rules._options import Globs, Options
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._storage import Location
from optax_ema_ext._checkpoints.stored._checkpoint import Unreadable
from optax_ema_ext._util import _messages

KEEP = 8


class Writer:
    """The one follower of a history. Use it in a `with` block.

    Attributes:
      folder: The history's folder, once the block has begun.
      saved: The run's finished steps at the latest update.
    """

    folder: _folder.Folder

    def __init__(
        self,
        directory: Location,
        history: Location,
        keep: int,
        options: Options,
        rewind: int | None = None,
    ) -> None:
        if not isinstance(keep, numbers.Integral) or keep < 2:
            raise ValueError(
                f"`keep` must be a whole number, at least 2; got {keep!r}."
            )
        is_a_step = isinstance(rewind, numbers.Integral) and rewind >= 0
        if rewind is not None and not is_a_step:
            raise ValueError(f"`rewind` must be a step; got {rewind!r}.")
        self.run = _storage.locate(directory)
        self.path = _storage.locate(history)
        self.options = options
        self.saved: set[int] = set()
        self._keep = keep
        self._rewind = None if rewind is None else int(rewind)
        self._damaged: set[str] = set()  # The means that cannot be read.
        self._settled: Survey | None = None  # The last look, if it left nothing to do.
        run = _storage.real(self.run)
        folder = _storage.real(self.path)
        if run in (folder, *folder.parents) or folder in run.parents:
            raise ValueError(
                f"The history {self.path} overlaps the run {self.run}, which is only "
                "ever read. Choose a folder beside it."
            )
        _folder.require_usable(self.path)

    @property
    def manifest(self) -> Manifest:
        return self.folder.manifest

    @property
    def newest_saved(self) -> int:
        return max(self.saved, default=-1)

    def __enter__(self) -> "Writer":
        self.folder = _folder.Folder(self.path, Manifest(str(self.run), self.options))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.folder.close)
            self.options = self.manifest.options_for(self.path, self.options)
            if self.options.root != self.manifest.options.root:
                raise ValueError(
                    f"The history {self.path} was made with no root. Leave it out."
                )
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.folder.close()

    def update(self, until: int | None = None) -> Iterator[int]:
        """Takes in the new steps, and yields each once it is in the history."""
        self.folder.require_lease()
        self.folder.recover()
        self.folder.empty_trash()
        if self._settled and self._settled.is_current():
            return  # The run is as it was at the last look, which left nothing to do.
        self._settled = None
        survey = Survey(self.run, self.options)
        decision = self._first_decision(survey)
        errors: dict[int, ValueError] = {}
        while decision.enters and (until is None or decision.enters[0] <= until):
            step = decision.enters[0]
            try:
                self._take_in(decision, survey)
            except OtherRun:  # It is a ValueError too, but is not this step's fault.
                raise
            except FileNotFoundError as error:
                if _storage.look_up(survey.checkpoints[step].path):
                    survey.refuse(step, str(error))  # Its files are still changing.
                    decision = _deciding.decide(self.manifest, survey.look)
                    continue
                del survey.sightings[step]
                _messages.warn(
                    f"Step {step} is left out: the trainer deleted it before it was "
                    "read."
                )
            except NotFinite as error:
                digest = survey.sightings[step].stamp.digest
                refusal = LeftOut("refused", error.cause, digest)
                self._commit(_deciding.with_left_out(decision.manifest, step, refusal))
            except ValueError as error:
                errors[step] = error
                survey.refuse(step, str(error))
            else:
                if self.manifest.last == step:  # Or it only set a half-read step aside.
                    yield step
            decision = _deciding.decide(self.manifest, survey.look)
        self._conclude(decision, survey, errors)

    def _first_decision(self, survey: Survey) -> Decision:
        """Decides on a new look, and commits what holds even if no step enters."""
        manifest = self.manifest
        if manifest.format == 1:
            manifest = _format_1.upgraded(manifest, self.path, survey, to_store=True)
        if self._rewind == manifest.last and manifest.run != str(self.run):
            # The user says that the run has moved, so its newer steps still count.
            watch = manifest.watch._replace(is_vouched=True)
            manifest = manifest.replace(run=str(self.run), watch=watch)
            self._rewind = None
        survey.identify(manifest)
        decision = _deciding.decide(manifest, survey.look, self._rewind)
        if self._rewind is None:
            _reading.require_same_run(manifest, self.path, survey)
        else:
            self._check_rewind(decision)
        if decision.cut:  # A touched file must not bring an abandoned step back.
            for step in decision.cut.abandoned:
                if not survey.sightings[step].weights:
                    survey.hash(step)
            decision = _deciding.decide(manifest, survey.look, self._rewind)

        manifest = decision.manifest.replace(run=str(self.run))
        self._commit(manifest, decision.cut, decision.enters)
        self._rewind = None
        if self.manifest.writers or self.manifest.trash:
            self.folder.claim()
            self.folder.empty_trash()
        for name in self.manifest.means.keys() - _storage.listing(self.path).keys():
            self._note_damage(name, f"{self.path / name} {MISSING}")
        return _deciding.decide(self.manifest, survey.look)

    def _check_rewind(self, decision: Decision) -> None:
        """Raises if this rewind repeats the last, and would set new steps aside.

        That happens if the flag was left in a job's script.
        """
        step = self._rewind
        is_repeated = step == self.manifest.watch.rewound_to
        if is_repeated and decision.manifest.abandoned != self.manifest.abandoned:
            raise ValueError(
                f"The history {self.path} was already rewound to step {step}, and the "
                "run has gone on since. Leave out --rewind. To rewind again, "
                f"pass --rewind={(step or 0) + 1}."
            )

    def _commit(
        self, manifest: Manifest, cut: Cut | None = None, entering: Sequence[int] = ()
    ) -> None:
        """Commits a change, and says what users should know of it."""
        before = self.manifest
        if manifest == before:
            return
        self.folder.commit(manifest)
        if cut:
            _messages.warn(_reading.describe_cut(cut, before, manifest))
        for step, refusal in manifest.left_out.items():
            if step not in before.left_out:
                _messages.warn(f"Step {step} is left out. {refusal.cause}")
        for step in sorted(manifest.breaks.keys() - before.breaks.keys()):
            _messages.warn(_reading.describe_break(manifest, step, entering))

    def _conclude(
        self, decision: Decision, survey: Survey, errors: dict[int, ValueError]
    ) -> None:
        """Ends an update: reports the steps that wait, and notes if nothing is left.

        `errors` has the error of each step that could not be taken in. If such a step
        is waiting, its error is raised, unless the step may just be half written.
        """
        sightings = survey.sightings
        finished = [step for step, x in sightings.items() if not x.problem]
        self.saved = {*finished, *errors}
        for step, problem in decision.waits.items():
            if step in errors and not isinstance(errors[step], Unreadable):
                raise errors[step]
            _messages.warn(f"Step {step} waits. {problem}")
        known = {*self.manifest.steps, *self.manifest.left_out}
        is_pending = any(
            x.problem and step not in known for step, x in sightings.items()
        )
        if sightings and survey.look.is_steady and not (is_pending or decision.enters):
            self._settled = survey

    def _take_in(self, decision: Decision, survey: Survey) -> None:
        """Writes a step as a mean of its own, and merges older ones to make room."""
        step = decision.enters[0]
        point = Point(step, survey.checkpoints[step], self.options)
        if self._replaces_a_half_read_step(point, decision, survey):
            return
        self._check_follows(point, survey)
        self.folder.claim()
        decision = _deciding.decide(self.manifest, survey.look)
        try:
            name = self.folder.new_mean()
            weights = _means.write_step(point, self.path / name)
            survey.require_unchanged(step)
            manifest = _deciding.with_step(
                decision, survey.look, name, weights, time.time()
            )
            dtypes = {key: spec.dtype.name for key, spec in point.weights.items()}
            self._commit(self._merged(manifest.replace(dtypes=dtypes)))
        except BaseException:
            with contextlib.suppress(OSError, OtherRun):
                self.folder.discard_drafts()
            raise
        survey.sightings[step] = self.manifest.seen[step]
        self.folder.empty_trash()

    def _replaces_a_half_read_step(
        self, point: Point, decision: Decision, survey: Survey
    ) -> bool:
        """Sets the history's only step aside if it entered half saved, and says if so.

        The sign is that the step has left the run, and that `point` has more weights.
        """
        manifest = self.manifest
        if len(manifest.steps) != 1 or manifest.last in decision.unchanged:
            return False
        if not _means.has_more_weights(point, manifest):
            return False
        cause = f"Step {manifest.last} was read before its save had ended."
        cut = Cut(manifest.last - 1, cause, abandoned=())
        self._commit(_deciding.cut_back(manifest, survey.look, cut), cut)
        return True

    def _check_follows(self, point: Point, survey: Survey) -> None:
        """Raises unless a step is complete, and fits the newest mean that opens."""
        names = reversed(list(self.manifest.means))
        sound = filter(None, (self._sound_mean(x, self.manifest) for x in names))
        latest = list(itertools.islice(sound, 2))
        if not latest:
            return
        _means.check_follows(latest[0], point)
        # Once the trainer has moved on, a file that is missing was an evaluation's.
        if point.step == max(survey.sightings):
            _means.check_companions(latest, point)

    def _merged(self, manifest: Manifest) -> Manifest:
        """Merges means until `keep` are left, or until no two can be merged."""
        while len(manifest.means) > self._keep:
            pair = _means.to_merge(manifest, self._damaged)
            if pair is None:
                _messages.warn(
                    f"The history holds more than {self._keep} means, since none can "
                    "merge across a break or with a damaged one. Each further break "
                    "takes the disk space of one more."
                )
                break
            older, newer = (self._sound_mean(name, manifest) for name in pair)
            if not (older and newer):
                continue
            name = self.folder.new_mean()
            try:
                _means.write_merged(older, newer, self.path / name)
            except (Unreadable, NotFinite, FileNotFoundError) as error:
                for damaged in pair:
                    self._note_damage(damaged, f"The history is damaged. {error}")
                continue
            means = {k: x for k, x in manifest.means.items() if k not in pair}
            means[name] = [*older.steps, *newer.steps]
            manifest = manifest.replace(
                means=dict(sorted(means.items(), key=lambda item: item[1][0])),
                trash=(*manifest.trash, *pair),
            )
        return manifest

    def _sound_mean(self, name: str, manifest: Manifest) -> Mean | None:
        """The mean of this name, or None, with a warning, if it does not open."""
        if name in self._damaged:
            return None
        mean = Mean(self.path, name, manifest, self.options)
        try:
            _ = mean.weights  # This opens the mean's files, and raises on damage.
        except (Unreadable, FileNotFoundError) as error:
            prefix = "" if mean.is_missing else "The history is damaged. "
            self._note_damage(name, f"{prefix}{error}")
            return None
        return mean

    def _note_damage(self, name: str, message: str) -> None:
        """Remembers that a mean is damaged, and warns the first time."""
        if name not in self._damaged:
            self._damaged.add(name)
            _messages.warn(message)


def update_history(
    directory: Location,
    history: Location,
    *,
    keep: int = KEEP,
    rewind: int | None = None,
    root: str | None = None,
    include: Globs = None,
    exclude: Globs = None,
    strict: bool = True,
    memory: int | None = None,
) -> list[int]:
    """Takes a run's new checkpoints into its history, which `load` can then use.

    It warns of each step that is left out, each rollback and each break. The other
    arguments are those of `load`.

    Args:
      directory: A folder of checkpoints with steps in their names. It is only read.
      history: The history's folder, local or in a bucket. It is made if it is missing.
      keep: The most means to store, unless breaks force more. Each is a float32 copy of
        the weights.
      rewind: A step that the trainer has gone back to. All that came after it is set
        aside, with the later steps that are in the run now.

    Returns:
      The steps that it added.

    Examples:
      >>> oe.posthoc.update_history("ckpts", "history")
      [100, 200, 300, 400]
      >>> oe.posthoc.load("ckpts", history="history").reconstruct(last=4)
      {'w': array([250.], dtype=float32)}
    """
    options = _options.checked(root, include, exclude, strict, memory)
    writer = Writer(directory, history, keep, options, rewind)
    _discovery.require(writer.run)
    with writer:
        return list(writer.update())

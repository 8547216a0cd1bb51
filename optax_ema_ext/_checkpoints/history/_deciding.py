"""Decides what enters a history, what is set aside, and where a break stands.

All of it is pure: it goes from a manifest and a look at the run, and touches no file.
docs/follow.md states the rules.
"""

import itertools
import math
import statistics
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeVar

from optax_ema_ext._checkpoints.history import _hashing
from optax_ema_ext._checkpoints.history._manifest import LeftOut, Manifest, Sighting

_T = TypeVar("_T")
_USUAL = 1.5  # A gap is usual if it is within this factor of the recent ones' median.
_RECENT_GAPS = 9  # How many gaps between steps count as recent.
_DISORDER = 60  # The seconds by which uploads may finish out of order.


class Look(NamedTuple):
    """What is in the run now.

    Attributes:
      steps: Each step that has any file, finished or not.
      is_steady: Whether the run held still for the look. If not, a step may be missing
        only because the trainer replaced it with the next.
    """

    steps: Mapping[int, Sighting]
    is_steady: bool = True


class Cut(NamedTuple):
    """The history goes back to a step.

    Attributes:
      end: The last step that may still count.
      cause: Why, as a sentence.
      abandoned: The steps in the run that are of the branch that was left.
    """

    end: int
    cause: str
    abandoned: Collection[int]


class Decision(NamedTuple):
    """What follows from a look.

    Attributes:
      manifest: The history after any cut, with all that the look showed. It holds
        whether or not a step then enters.
      cut: The cut that it has had, if any.
      enters: The steps to take in, in order.
      break_cause: Why a break must stand before the first of them, if one must.
      waits: The newer steps that cannot enter yet, and why.
      unchanged: The steps that are in the run with the weights that entered.
      ends_at: The run's newest step, if that is before the history's.
    """

    manifest: Manifest
    cut: Cut | None
    enters: list[int]
    break_cause: str | None
    waits: dict[int, str]
    unchanged: set[int]
    ends_at: int | None


def decide(manifest: Manifest, look: Look, rewind: int | None = None) -> Decision:
    """What a look at the run means for the history.

    With `rewind`, the user has said that the trainer went back to that step.
    """
    manifest = _noted(manifest, look)
    if rewind is not None:
        later = [step for step in look.steps if step > rewind]
        cut = Cut(rewind, f"The history was rewound to step {rewind}.", later)
        manifest = cut_back(manifest, look, cut)
        watch = manifest.watch._replace(rewound_to=rewind, is_vouched=True)
        manifest = manifest.replace(watch=watch)
    else:
        manifest, cut = _after_any_rollback(manifest, look)
    run = _Run(manifest, look)
    manifest = _without_late_steps(manifest, run)
    enters, waits = _queue(manifest, run)
    manifest = _with_old_steps_apart(manifest, run, enters)
    return Decision(
        manifest,
        cut,
        enters,
        _break_cause(manifest, run, enters),
        waits,
        run.unchanged,
        run.top if run.is_behind else None,
    )


class _Run:
    """The steps in a run, sorted by what the history knows of them.

    Attributes:
      unchanged: Those with the weights that entered.
      changed: Those that entered, and now have other weights.
      abandoned: Those that the trainer is known to have gone back from.
      new: Those that can be read, have no known hash, and were not refused as they are.
      top: The newest that is not known to be abandoned, or None.
      is_behind: Whether that lies before the history's newest.
    """

    def __init__(self, manifest: Manifest, look: Look) -> None:
        self.steps = look.steps
        self.unchanged: set[int] = set()
        self.changed: set[int] = set()
        self.new: set[int] = set()
        self.abandoned: set[int] = set()
        self._watch = manifest.watch
        for step, (stamp, weights, problem) in look.steps.items():
            known = manifest.weights.get(step)
            refusal = manifest.left_out.get(step)
            is_refused = refusal is not None and refusal.digest == stamp.digest
            if weights and weights == known:
                self.unchanged.add(step)
            elif known:
                # A step with other leaves than before may be half saved, so it is not
                # yet changed. But the history's only step may have entered half saved.
                is_first = len(manifest.steps) == 1
                if weights and (is_first or _hashing.are_of_one_model(weights, known)):
                    self.changed.add(step)
            elif {weights, stamp.digest} & set(manifest.abandoned.get(step, ())):
                self.abandoned.add(step)
            elif not (problem or is_refused):
                self.new.add(step)
        self.top = max(look.steps.keys() - self.abandoned, default=None)
        self.is_behind = self.top is not None and self.top < manifest.last

    def time(self, step: int) -> float:
        """When a step's weights were written."""
        return self.steps[step].stamp.time

    def was_saved_after(self, step: int, time: float) -> bool:
        """Whether a step was written after `time`, and not just copied."""
        return self.time(step) > max(time, self._watch.copied_at)


def _noted(manifest: Manifest, look: Look) -> Manifest:
    """The manifest with what this look has seen.

    That is the stamps of the steps, whether the run has been copied, and whether its
    newest step has fallen.
    """
    run = _Run(manifest, look)
    watch = manifest.watch
    was_copied = not manifest.means
    if run.unchanged:
        newest = max(run.unchanged)
        before = manifest.seen.get(newest)
        was_copied = before is None or before.stamp.time != run.time(newest)
    if was_copied:
        watch = watch._replace(copied_at=max(map(run.time, look.steps), default=0))
    if look.is_steady:
        falls_now = (
            run.is_behind and watch.top is not None and (run.top or 0) < watch.top
        )
        has_fallen = watch.has_fallen or (falls_now and not was_copied)
        watch = watch._replace(top=run.top, has_fallen=has_fallen)
        if falls_now:
            recent = manifest.seen.keys() & manifest.steps[-2:]
            watch = watch._replace(fell_by_one=recent == {manifest.last})
    if manifest.last in run.unchanged:
        watch = watch._replace(has_fallen=False)
    seen = {step: x for step, x in manifest.seen.items() if step in look.steps}
    seen |= {step: x for step, x in look.steps.items() if x.weights}
    return manifest.replace(watch=watch, seen=seen)


def _saved_below_the_newest(manifest: Manifest, run: _Run) -> set[int]:
    """The new steps that lie before the history's newest, and were written after it."""
    saved_at = manifest.watch.saved_at
    known = {*manifest.left_out, *manifest.steps}
    saves = set()
    for step in run.new:
        if step >= manifest.last or run.time(step) <= saved_at:
            continue
        may_be_a_copy = step in known and not run.was_saved_after(step, saved_at)
        # A left-out step has no hash, so only an unchanged step can rule out a copy.
        is_unprovable = step in manifest.left_out and not run.unchanged
        if not (may_be_a_copy or is_unprovable):
            saves.add(step)
    return saves


def _after_any_rollback(manifest: Manifest, look: Look) -> tuple[Manifest, Cut | None]:
    """The manifest, cut back if the look shows a rollback, and that cut or None."""
    run = _Run(manifest, look)
    arrivals = _arrivals_after_a_fall(manifest, run, look.is_steady)
    if run.changed:
        cause = f"The trainer went back: step {min(run.changed)} now has other weights."
    elif arrivals:
        cause = (
            "The trainer went back: its newest step fell, and then step "
            f"{min(arrivals)} arrived."
        )
    else:
        return manifest, None

    # `new_branch` holds the steps that the trainer has saved since it went back.
    saved_below = _saved_below_the_newest(manifest, run)
    new_branch = run.changed | arrivals | saved_below | _late_saves(manifest)
    first = min(new_branch)
    base = max((step for step in run.unchanged if step < first), default=None)
    end = first - 1 if base is None else base
    # A step that the trainer saved before it went back may not have entered yet.
    evidence = new_branch & run.steps.keys()
    for step in run.new:
        if step > manifest.last and not _predates_a_lower_step(run, step, evidence):
            new_branch.add(step)
    abandoned = [
        step
        for step, sighting in look.steps.items()
        if step > end and step not in new_branch and not sighting.problem
    ]
    cut = Cut(end, cause, abandoned)
    manifest = cut_back(manifest, look, cut)
    if base is None:
        cause += " No earlier step is left in the run to show where it went back to."
        manifest = with_break(manifest, first, cause)
    return manifest, cut


def _arrivals_after_a_fall(manifest: Manifest, run: _Run, is_steady: bool) -> set[int]:
    """The new steps that show a rollback, because the run's newest step has fallen."""
    saved_below = _saved_below_the_newest(manifest, run)
    if not manifest.watch.has_fallen:
        return saved_below if run.is_behind and is_steady else set()
    arrivals = saved_below | {step for step in run.new if step > manifest.last}
    if manifest.watch.fell_by_one and _is_the_usual_next(manifest, arrivals):
        return set()  # This trainer deletes its one step before it saves the next.
    return arrivals


def _late_saves(manifest: Manifest) -> set[int]:
    """The steps that earlier looks left out, since they were saved below the newest."""
    lowest = manifest.watch.late
    if lowest is None:
        return set()
    return {step for step in _left_out_as("late", manifest) if step >= lowest}


def _left_out_as(kind: str, manifest: Manifest) -> set[int]:
    return {step for step, refusal in manifest.left_out.items() if refusal.kind == kind}


def _predates_a_lower_step(run: _Run, step: int, others: Collection[int]) -> bool:
    """Whether one of `others` lies below `step`, and was saved after it."""
    return any(run.was_saved_after(x, run.time(step)) for x in others if x < step)


def cut_back(manifest: Manifest, look: Look, cut: Cut) -> Manifest:
    """Sets aside each mean that holds a step after the cut."""
    means = {name: x for name, x in manifest.means.items() if x[-1] <= cut.end}
    set_aside = {name: x for name, x in manifest.means.items() if name not in means}
    if set_aside:  # Only those of the latest rollback are kept.
        trash = (*manifest.trash, *manifest.set_aside)
        manifest = manifest.replace(means=means, set_aside=set_aside, trash=trash)

    return manifest.replace(
        abandoned=_abandoned_after(cut, manifest, look),
        weights=_up_to(cut.end, manifest.weights),
        breaks=_up_to(cut.end, manifest.breaks),
        left_out=_up_to(cut.end, manifest.left_out),
        watch=manifest.watch._replace(has_fallen=False, late=None, saved_at=0),
    )


def _abandoned_after(cut: Cut, manifest: Manifest, look: Look) -> dict[int, list[str]]:
    """`manifest.abandoned`, with the saves that this cut abandons.

    A save is known by the hash of its weights, or else by the digest of its stamp.
    """
    saves = [(step, x) for step, x in manifest.weights.items() if step > cut.end]
    for step in cut.abandoned:
        sighting = look.steps[step]
        saves.append((step, sighting.weights or sighting.stamp.digest))
    abandoned = {step: list(hashes) for step, hashes in manifest.abandoned.items()}
    for step, save_hash in saves:
        hashes = abandoned.setdefault(step, [])
        if save_hash not in hashes:
            hashes.append(save_hash)
    return abandoned


def _up_to(end: int, by_step: Mapping[int, _T]) -> dict[int, _T]:
    return {step: value for step, value in by_step.items() if step <= end}


def with_break(manifest: Manifest, step: int, cause: str) -> Manifest:
    """Separates the steps before this one from the rest, if there are any."""
    if not manifest.means:
        return manifest
    return manifest.replace(breaks={step: cause, **manifest.breaks})


def with_left_out(manifest: Manifest, step: int, refusal: LeftOut) -> Manifest:
    """Notes that a step did not enter, and why."""
    return manifest.replace(left_out={**manifest.left_out, step: refusal})


def _without_late_steps(manifest: Manifest, run: _Run) -> Manifest:
    """Leaves out the steps that appear below the history's newest.

    If one was also saved after the newest, the trainer may have gone back, so a break
    follows the newest.
    """
    below = {step for step in run.new - set(manifest.steps) if step < manifest.last}
    # A step that was skipped as half written may finish once without a break.
    skipped = _left_out_as("skipped", manifest)
    finished = {step for step in below & skipped if run.was_saved_after(step, 0)}
    saves = (below - skipped) & _saved_below_the_newest(manifest, run)
    for step in sorted((below - skipped) | finished):
        cause = "It appeared after a later step had entered."
        refusal = LeftOut("late", cause, run.steps[step].stamp.digest)
        manifest = with_left_out(manifest, step, refusal)
    if not saves:
        return manifest
    watch = manifest.watch
    late = min(saves if watch.late is None else saves | {watch.late})
    cause = (
        f"Step {min(saves)} was saved after step {manifest.last}, so the trainer may "
        "have gone back."
    )
    manifest = with_break(manifest, manifest.last + 1, cause)
    return manifest.replace(watch=watch._replace(late=late))


def _queue(manifest: Manifest, run: _Run) -> tuple[list[int], dict[int, str]]:
    """The steps that can enter now, and the cause for each step that must wait."""
    waits = {
        step: sighting.problem
        for step, sighting in run.steps.items()
        if sighting.problem and step > manifest.last and step not in run.abandoned
    }
    queue = sorted(step for step in run.new | run.unchanged if step > manifest.last)
    # An old step waits until it is saved again, or until the trainer saves past it.
    old = _old_steps(manifest, run, queue)
    while queue and queue[-1] in old:
        step = queue.pop()
        waits[step] = "It is older than an earlier step, as if left from a rollback."
    return queue, dict(sorted(waits.items()))


def _old_steps(manifest: Manifest, run: _Run, queue: list[int]) -> set[int]:
    """The steps in `queue` that were written before an earlier step was.

    Such a step may be left from before a rollback.
    """
    old: set[int] = set()
    latest = manifest.watch.saved_at
    for step in queue:
        if latest > max(run.time(step) + _DISORDER, manifest.watch.copied_at):
            old.add(step)
        latest = max(latest, run.time(step))
    return old - run.unchanged


def _with_old_steps_apart(manifest: Manifest, run: _Run, enters: list[int]) -> Manifest:
    """Puts a break on each side of the old steps that the trainer has saved past."""
    old = _old_steps(manifest, run, enters)
    for is_old, group in itertools.groupby(enters, old.__contains__):
        steps = list(group)
        after = steps[-1] + 1
        if is_old and after not in manifest.breaks:
            cause = (
                f"Step {steps[0]} is older than an earlier step, so it may be left "
                "from a rollback."
            )
            manifest = with_break(manifest, steps[0], cause)
            manifest = with_break(manifest, after, cause)
    return manifest


def _break_cause(manifest: Manifest, run: _Run, entering: list[int]) -> str | None:
    """Why a break must stand before the first entering step, or None if none must.

    No break is needed if the step can be shown to continue the history's last one.
    """
    if not entering or not manifest.means:
        return None
    if manifest.watch.is_vouched:  # With --rewind, the user has said that it does.
        return None
    step = entering[0]
    last = manifest.last
    has_a_break_already = (manifest.break_before(step) or 0) > last
    # A rollback would have deleted or changed a step that had entered.
    has_a_witness = last in run.unchanged or step in run.unchanged
    if has_a_break_already or has_a_witness:
        return None
    # A newer step that was saved first, and does not enter, has failed or diverged.
    # That is a reason for a trainer to go back.
    follows_a_failed_save = any(
        other > last and other != step and run.time(other) <= run.time(step)
        for other in run.steps.keys() - run.abandoned
    )
    if _is_the_usual_next(manifest, entering) and not follows_a_failed_save:
        return None
    return (
        f"Step {last} had left the run when step {step} was seen, so the trainer may "
        "have gone back between them. To keep up, poll more often, or have the trainer "
        "keep more checkpoints."
    )


def _is_the_usual_next(manifest: Manifest, steps: Collection[int]) -> bool:
    """Whether there is exactly one step, at about the usual gap after the newest."""
    if len(steps) != 1 or min(steps) < manifest.last:
        return False
    gap = min(steps) - manifest.last
    recent = manifest.steps[-_RECENT_GAPS - 1 :]
    gaps = [b - a for a, b in itertools.pairwise(recent)]
    return not gaps or 1 / _USUAL <= gap / statistics.median(gaps) <= _USUAL


def with_step(
    decision: Decision, look: Look, name: str, weights: str, now: float = math.inf
) -> Manifest:
    """The history once the decision's first step has entered, as the mean `name`.

    A time after `now` is not kept, since every later save would seem older.
    """
    manifest = decision.manifest
    step = decision.enters[0]
    if decision.break_cause:
        manifest = with_break(manifest, step, decision.break_cause)
    for earlier, problem in decision.waits.items():
        if earlier < step and earlier not in manifest.weights:
            cause = f"{problem} A later step was complete first."
            refusal = LeftOut("skipped", cause, look.steps[earlier].stamp.digest)
            manifest = with_left_out(manifest, earlier, refusal)
    stamp = look.steps[step].stamp
    watch = manifest.watch._replace(
        late=None,
        saved_at=min(max(manifest.watch.saved_at, stamp.time), now),
        is_vouched=manifest.watch.is_vouched and step in decision.unchanged,
    )
    return manifest.replace(
        means={**manifest.means, name: [step]},
        weights={**manifest.weights, step: weights},
        seen={**manifest.seen, step: Sighting(stamp, weights)},
        left_out={k: x for k, x in manifest.left_out.items() if k != step},
        watch=watch,
    )

"""Decides what enters a history, what is set aside, and where a break stands.

All of it is pure: it goes from a manifest and a look at the run, and touches no file.
docs/follow.md states the rules.
"""

import itertools
import math
import statistics
from collections.abc import Collection, Mapping
from typing import NamedTuple

from optax_ema_ext._checkpoints.history import _hashing
from optax_ema_ext._checkpoints.history._manifest import LeftOut, Manifest, Sighting

_USUAL = 1.5  # A gap is usual if it is within this factor of the recent ones' median.
_RECENT_GAPS = 9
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
    """With `rewind`, the user has said that the trainer went back to that step."""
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
                # With other leaves it may be half saved. So may a first step have been.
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
        return self.steps[step].stamp.time

    def was_saved_after(self, step: int, time: float) -> bool:
        """Whether it was written after that time, and not just copied."""
        return self.time(step) > max(time, self._watch.copied_at)


def _noted(manifest: Manifest, look: Look) -> Manifest:
    """The manifest with this look's stamps, and with any fall of the newest step."""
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
        falls = run.is_behind and watch.top is not None and (run.top or 0) < watch.top
        has_fallen = watch.has_fallen or (falls and not was_copied)
        watch = watch._replace(top=run.top, has_fallen=has_fallen)
        if falls:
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
    known = {*manifest.left_out, *manifest.steps}  # These may have been copied.
    return {
        step
        for step in run.new
        if step < manifest.last and run.time(step) > saved_at
        if step not in known or run.was_saved_after(step, saved_at)
        # A left-out step has no hash, so only an unchanged step can rule out a copy.
        if step not in manifest.left_out or run.unchanged
    }


def _after_any_rollback(manifest: Manifest, look: Look) -> tuple[Manifest, Cut | None]:
    run = _Run(manifest, look)
    watch = manifest.watch
    saved_below = _saved_below_the_newest(manifest, run)
    arrivals = set()
    if watch.has_fallen:
        arrivals = saved_below | {step for step in run.new if step > manifest.last}
        if watch.fell_by_one and _is_the_usual_next(manifest, arrivals):
            arrivals = set()  # This trainer deletes its one step before it saves.
    elif run.is_behind and look.is_steady:
        arrivals = saved_below
    if run.changed:
        cause = f"The trainer went back: step {min(run.changed)} now has other weights."
    elif arrivals:
        cause = (
            "The trainer went back: its newest step fell, and then step "
            f"{min(arrivals)} arrived."
        )
    else:
        return manifest, None

    late = {step for step, x in manifest.left_out.items() if x.kind == "late"}
    late = {step for step in late if watch.late is not None and step >= watch.late}
    new_branch = run.changed | arrivals | saved_below | late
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

    abandoned = {step: list(hashes) for step, hashes in manifest.abandoned.items()}
    marks = [(step, x) for step, x in manifest.weights.items() if step > cut.end]
    for step in cut.abandoned:
        marks.append((step, look.steps[step].weights or look.steps[step].stamp.digest))
    for step, mark in marks:
        if mark not in abandoned.setdefault(step, []):
            abandoned[step].append(mark)

    return manifest.replace(
        abandoned=abandoned,
        weights={k: x for k, x in manifest.weights.items() if k <= cut.end},
        breaks={k: x for k, x in manifest.breaks.items() if k <= cut.end},
        left_out={k: x for k, x in manifest.left_out.items() if k <= cut.end},
        watch=manifest.watch._replace(has_fallen=False, late=None, saved_at=0),
    )


def with_break(manifest: Manifest, step: int, cause: str) -> Manifest:
    """Separates the steps before this one from the rest, if there are any."""
    if not manifest.means:
        return manifest
    return manifest.replace(breaks={step: cause, **manifest.breaks})


def with_left_out(manifest: Manifest, step: int, refusal: LeftOut) -> Manifest:
    return manifest.replace(left_out={**manifest.left_out, step: refusal})


def _without_late_steps(manifest: Manifest, run: _Run) -> Manifest:
    """Leaves out the steps that appear below the newest. A new save makes a break."""
    below = {step for step in run.new - set(manifest.steps) if step < manifest.last}
    # A step that was skipped as half written may finish once without a break.
    skipped = {step for step, x in manifest.left_out.items() if x.kind == "skipped"}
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
    """The steps that enter, and those that wait."""
    waits = {
        step: sighting.problem
        for step, sighting in run.steps.items()
        if sighting.problem and step > manifest.last and step not in run.abandoned
    }
    queue = sorted(step for step in run.new | run.unchanged if step > manifest.last)
    # An old step waits until it is saved again, or until the trainer saves past it.
    old = _old_steps(manifest, run, queue)
    while queue and queue[-1] in old:
        waits[queue.pop()] = (
            "It is older than an earlier step, as if left from a rollback."
        )
    return queue, dict(sorted(waits.items()))


def _old_steps(manifest: Manifest, run: _Run, queue: list[int]) -> set[int]:
    """Those that were written before an earlier step, as if left from a rollback."""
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

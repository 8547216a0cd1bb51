"""Notices a step that a rollback left behind: it was saved before an earlier step."""

import itertools
from collections.abc import Sequence

from optax_ema_ext._checkpoints.rules import _discovery
from optax_ema_ext._checkpoints.storage import _concurrency
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint
from optax_ema_ext._util import _messages

_SLACK = 1  # The seconds by which files that were copied together may differ.


class MixedBranches(ValueError):
    """Some of the steps are from before a rollback, and some from after it."""


def check(checkpoints: Sequence[Checkpoint], strict: bool) -> None:
    """It applies only to steps in one folder, since a soup's inputs have no order."""
    paths = [checkpoint.path for checkpoint in checkpoints]
    steps = _discovery.steps_of(paths)
    if not steps or len(set(steps)) < 2 or len({x.parent for x in paths}) > 1:
        return
    times = _concurrency.each(lambda checkpoint: checkpoint.saved_at(), checkpoints)
    by_step = {step: time for step, time in zip(steps, times, strict=True) if time}
    for earlier, later in itertools.pairwise(sorted(by_step)):
        is_recorded = by_step[later].is_recorded
        if is_recorded != by_step[earlier].is_recorded:
            continue  # A copy has changed only one of the two.
        gap = by_step[earlier].seconds - by_step[later].seconds
        if gap <= (0 if is_recorded else _SLACK):
            continue
        problem = (
            f"Step {later} in {paths[0].parent} was saved before step {earlier}, so it "
            "may be left from before a rollback, and their mean would mix two branches."
        )
        advice = f"To leave it out, pass --step={earlier} or --select."
        if not is_recorded:
            _messages.warn(f"{problem} {advice} If the files were copied, ignore this.")
        elif strict:
            raise MixedBranches(
                f"{problem} {advice} To average them anyway, pass --nostrict "
                "(strict=False)."
            )
        else:
            _messages.warn(problem)
        return

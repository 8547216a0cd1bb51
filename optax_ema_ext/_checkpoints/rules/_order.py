"""Notices a step that a rollback left behind: it was saved before an earlier step."""

import itertools
from collections.abc import Sequence

from etils import epath

from optax_ema_ext._checkpoints import _vocabulary
from optax_ema_ext._checkpoints.rules import _discovery
from optax_ema_ext._checkpoints.storage import _concurrency
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, SaveTime
from optax_ema_ext._util import _messages

_SLACK = 1  # The seconds by which files that were copied together may differ.


class MixedBranches(ValueError):
    """Some of the steps are from before a rollback, and some from after it."""


def check(checkpoints: Sequence[Checkpoint], strict: bool) -> None:
    """Raises or warns if a step was saved before an earlier step.

    Only what is named as steps in one folder is checked, since a soup has no order.
    """
    paths = [checkpoint.path for checkpoint in checkpoints]
    steps = _discovery.steps_of(paths)
    folders = {path.parent for path in paths}
    if not steps or len(set(steps)) < 2 or len(folders) > 1:
        return
    if not _vocabulary.STEP_NAME.search(paths[0].name):
        return
    times = _concurrency.each(lambda checkpoint: checkpoint.saved_at(), checkpoints)
    by_step = {step: time for step, time in zip(steps, times, strict=True) if time}
    for earlier, later in itertools.pairwise(sorted(by_step)):
        if not _may_be_in_order(by_step[earlier], by_step[later]):
            for checkpoint in checkpoints:
                checkpoint.verify()  # A step that was just saved again says so here.
            is_recorded = by_step[later].is_recorded
            _report(paths[0].parent, earlier, later, is_recorded, strict)
            return


def _may_be_in_order(earlier: SaveTime, later: SaveTime) -> bool:
    if later.is_recorded != earlier.is_recorded:
        return True  # A copy has changed only one of the two times.
    slack = 0 if later.is_recorded else _SLACK
    return earlier.seconds - later.seconds <= slack


def _report(
    folder: epath.Path, earlier: int, later: int, is_recorded: bool, strict: bool
) -> None:
    """Reports two steps out of order. Only times that a format recorded can raise."""
    problem = (
        f"Step {later} in {folder} was saved before step {earlier}, so it "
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

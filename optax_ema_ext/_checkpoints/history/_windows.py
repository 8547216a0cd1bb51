"""The steps of a run with a history, and the windows that its means can give."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from optax_ema_ext._checkpoints.history._manifest import Manifest
from optax_ema_ext._checkpoints.history._points import MISSING, Mean
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.storage._concurrency import once
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._util import _messages


class Unavailable(ValueError):
    """An average needs a step that the history holds only within a mean."""


class Step(Point):
    """A step that is still in the run.

    Attributes:
      mean: The stored mean that holds it, or None if it has not entered yet.
      break_before: The latest break before it, as the step after it and its cause.
    """

    has_known_order = True  # The history has rules of its own for rollbacks.

    def __init__(
        self,
        step: int,
        checkpoint: Checkpoint,
        options: Options,
        mean: Mean | None,
        manifest: Manifest,
    ) -> None:
        super().__init__(step, checkpoint, options)
        self.mean = mean
        self.saves = manifest
        self.save_hash = manifest.weights.get(step)
        start = manifest.break_before(step)
        self.break_before = None if start is None else (start, manifest.breaks[start])

    @property
    def lasting(self) -> Point:
        return self.mean if self.mean and len(self.mean.steps) == 1 else self

    def windows(self, run: Sequence[Point]) -> list[int]:
        return _sizes(_steps_among(run))

    def stand_ins(
        self, run: Sequence[Point], shares: Mapping[Point, float], name: str
    ) -> Mapping[Point, float]:
        return _by_means(_steps_among(run), shares, name)


class Deleted(Step):
    """A step that only a stored mean holds. Its `checkpoint` is that mean's."""

    is_gone = True

    def __init__(
        self, step: int, options: Options, mean: Mean, manifest: Manifest
    ) -> None:
        super().__init__(step, mean.checkpoint, options, mean, manifest)
        self._mean = mean

    @property
    def lasting(self) -> Point:
        return self._mean

    def check_stored_averages(self) -> None:
        raise ValueError(
            f"The trainer has deleted step {self.step}, and a history does not hold "
            "the averages that the optimizer kept. End at a step that the run has."
        )

    @once
    def metrics(self) -> dict[str, float]:
        return {}


def _steps_among(points: Iterable[Point]) -> list[Step]:
    return [point for point in points if isinstance(point, Step)]


def _sizes(points: Sequence[Step]) -> list[int]:
    """The values that `last` can have in a run that ends with these points.

    A window may start at any step that is still in the run. Among the deleted steps, it
    can start only where a mean does.
    """
    newest = points[-1]
    if newest.options.strict:
        points = [x for x in points if x.break_before == newest.break_before]
    sizes = []
    count = 0
    for mean, group in itertools.groupby(reversed(points), lambda x: x.mean):
        steps = list(group)
        in_the_run = len(list(itertools.takewhile(lambda x: not x.is_gone, steps)))
        sizes += range(count + 1, count + in_the_run + 1)
        count += len(steps)
        if in_the_run < len(steps):
            if mean is None or mean.is_missing or len(mean.steps) != len(steps):
                break
            sizes.append(count)
    return sizes


def _by_means(
    points: Sequence[Step], shares: Mapping[Point, float], name: str
) -> dict[Point, float]:
    """The same sum, with a stored mean wherever all its steps have one share.

    Args:
      points: The run, up to the last step that has a share.
      shares: The coefficient of each step.
      name: What the average is called.
    """
    steps = _steps_among(shares)
    _check_breaks(points, steps, name)
    by_step = {point.step: share for point, share in shares.items()}
    is_even = {}
    for mean in {point.mean for point in steps if point.mean}:
        distinct_shares = {by_step.get(step) for step in mean.steps}
        is_even[mean] = len(distinct_shares) == 1
    terms: dict[Point, float] = {}
    for point in steps:
        if point.mean and point.mean.is_missing:
            raise Unreadable(point.mean.checkpoint.path, MISSING)
        if point.mean and is_even[point.mean]:
            terms[point.mean] = shares[point] * len(point.mean.steps)
        elif point.is_gone:
            raise Unavailable(
                f"The history cannot give {name}, as it holds step {point.step} only "
                f"within a mean. {_choices(points)}"
            )
        else:
            terms[point] = shares[point]
    return terms


def _choices(points: Sequence[Step]) -> str:
    """The sentence that lists the values that `last` can have."""
    return f"Up to step {points[-1].step}, `last` can be one of {_sizes(points)}."


def _check_breaks(points: Sequence[Step], steps: Sequence[Step], name: str) -> None:
    """Raises, or warns unless strict, if a break lies among an average's `steps`."""
    breaks = {step.break_before for step in steps}
    if len(breaks) == 1:
        return
    start, cause = max(filter(None, breaks))
    crossing = f"{name} crosses a break in the history, before step {start}. {cause}"
    if points[-1].options.strict:
        raise ValueError(
            f"{crossing} {_choices(points)} If the steps on both sides are of one run, "
            "pass --nostrict (strict=False)."
        )
    _messages.warn(crossing)

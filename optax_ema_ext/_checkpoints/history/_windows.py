"""Which averages a history can give, and from which stored means."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeGuard

from optax_ema_ext._checkpoints.history._manifest import Manifest
from optax_ema_ext._checkpoints.history._points import MISSING, Step
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.stored._checkpoint import Unreadable
from optax_ema_ext._util import _messages


class Unavailable(ValueError):
    """An average needs a step that the history holds only within a mean."""


def has_history(points: Sequence[Point]) -> TypeGuard[Sequence[Step]]:
    return isinstance(points[-1], Step)


def manifest_of(points: Sequence[Point]) -> Manifest | None:
    return points[-1].manifest if has_history(points) else None


def sizes(points: Sequence[Point]) -> list[int]:
    """The values that `last` can have. With a history, those are only some."""
    if not has_history(points):
        return list(range(1, len(points) + 1))
    newest = points[-1]
    if newest.options.strict:
        points = [x for x in points if x.break_before == newest.break_before]
    sizes, count = [], 0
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


def by_means(
    points: Sequence[Point], shares: Mapping[Point, float], name: str
) -> dict[Point, float]:
    """The same sum, with a stored mean wherever all its steps have one share.

    Args:
      points: The run, up to the last step that has a share.
      shares: The coefficient of each step.
      name: What the average is called.
    """
    steps = [point for point in shares if isinstance(point, Step)]
    _check_breaks(points, steps, name)
    by_step = {point.step: share for point, share in shares.items()}
    is_even = {
        mean: len({by_step.get(step) for step in mean.steps}) == 1
        for mean in {point.mean for point in steps}
        if mean
    }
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


def _choices(points: Sequence[Point]) -> str:
    return f"Up to step {points[-1].step}, `last` can be one of {sizes(points)}."


def _check_breaks(points: Sequence[Point], steps: Sequence[Step], name: str) -> None:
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

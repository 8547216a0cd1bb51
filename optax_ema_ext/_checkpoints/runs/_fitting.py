"""From what the user asks for, to coefficients."""

import numbers
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from optax_ema_ext._checkpoints.rules import _averages
from optax_ema_ext._checkpoints.runs import _solver
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.runs._solver import Fit, Profile
from optax_ema_ext._util import _messages

_TOO_EARLY = 0.1  # The share of a window before the first checkpoint that is a warning.
_TRAVEL = 0.01  # Where no lag was recorded: how far the weights went, over their norm.


def fit(points: Sequence[Point], target: str, value: Any) -> Fit:
    """The fit that ends at the last of `points`, for one argument of `Run.fit`."""
    _warn_of_named_steps(points, target)
    name = f"{target}={value}" if isinstance(value, numbers.Real | str) else target
    return _labelled(_solve(points, target, value), points, name)


def mean(points: Sequence[Point], name: str) -> Fit:
    """The plain mean, which does not depend on the order."""
    return _labelled(_solve(points, "last", len(points)), points, name)


def _labelled(found: Fit, points: Sequence[Point], name: str) -> Fit:
    found.name, found.steps = name, tuple(point.step for point in points)
    found._sigma_rels = tuple(points[-1].tracked.averages)
    return found


def _warn_of_named_steps(points: Sequence[Point], target: str) -> None:
    """A list's steps are 1, 2, ..., whatever the names of its checkpoints say."""
    named = [point.named_step for point in points]
    if named != sorted(named) and target != "weights":
        _messages.warn(
            f"The checkpoints are given out of order, with the steps {named}. Pass "
            "their folder, or name them in order.",
            _messages.OrderWarning,
        )
    elif named != [x.step for x in points] and target in ("sigma_rel", "decay"):
        _messages.warn(
            f"Checkpoints in a list have the steps 1, 2, ..., and not the {named} in "
            "their names. Pass their folder, or a dict from step to checkpoint."
        )


def _solve(points: Sequence[Point], target: str, value: Any) -> Fit:
    times, tracked = [point.step for point in points], points[-1].tracked
    if target == "last":
        return _of_live_weights(points, _last(value, times))
    if target == "ema":
        found = _of_live_weights(points, _last(1, times))
        found._ema = _checked_name(points[-1], value)
        return found
    if target == "weights":
        shares = _normalised(value)
        # If the counts agree, a tracker goes by updates and checkpoints by themselves.
        by_update = shares.shape == (times[-1],)
        if shares.shape == (len(times),) and not (by_update and tracked.averages):
            return _of_live_weights(points, shares)
        if not by_update:
            updates = f", or for each of the {times[-1]} updates"
            raise ValueError(
                f"`weights` needs one entry for each of the {len(times)} "
                f"{points[-1].noun}s{updates * (times[-1] != len(times))}; got the "
                f"shape {shares.shape}."
            )
        return _of_profile(points, np.append(0, np.cumsum(shares)).take)
    from optax_ema_ext._checkpoints.runs import _targets  # Schedules need JAX.

    if target == "anneal":
        return _of_profile(points, _targets.annealed(value))
    profile = _targets.power if target == "sigma_rel" else _targets.debiased
    return _of_profile(points, profile(value, times[-1], tracked.every))


def _last(count: int, times: Sequence[int]) -> np.ndarray:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"`last` must be a whole number of checkpoints; got {count!r}.")
    if not 1 <= count <= len(times):
        raise ValueError(
            f"`last` must be from 1 to {len(times)}, as there are {len(times)} "
            f"checkpoints up to step {times[-1]}; got {count}."
        )
    return (np.arange(len(times)) >= len(times) - count) / count


def _checked_name(point: Point, name: str) -> str:
    point.check_stored_averages()
    if name not in (known := _averages.names(point.checkpoint.leaves.values())):
        raise ValueError(
            f"{point.checkpoint.path} holds no average named {name!r}. "
            + (f"Pass one of {known}." if known else "Its optimizer kept none.")
        )
    return name


def _normalised(weights: Any) -> np.ndarray:
    found = np.asarray(weights, np.float64)
    if not (np.isfinite(found).all() and found.sum() > 0):
        raise ValueError(
            f"`weights` must be finite, with a sum above 0; the sum is {found.sum()}."
        )
    return found / found.sum()


def _of_live_weights(points: Sequence[Point], shares: np.ndarray) -> Fit:
    unused = np.zeros((len(shares), len(points[-1].tracked.averages)))
    return Fit(np.column_stack([unused, shares]), 0.0)


def _of_profile(points: Sequence[Point], target: Profile) -> Fit:
    times = [point.step for point in points]
    if points[-1].tracked.averages:
        found = _with_averages(points, target)
        if not points[-1].is_only_tracked:
            found._untracked = _solver.interpolate(times, target).coefficients[:, 0]
        return found
    early = float(target(np.array([times[0] - 1]))[0]) if times[0] else 0
    if early > _TOO_EARLY:
        _messages.warn(
            f"{early:.0%} of this window lies before the first checkpoint, at step "
            f"{times[0]}, which takes that weight. Choose a narrower window, or keep "
            "earlier checkpoints."
        )
    return _solver.interpolate(times, target)


def _with_averages(points: Sequence[Point], target: Profile) -> Fit:
    from optax_ema_ext._checkpoints.runs import _targets

    times, tracked = [point.step for point in points], points[-1].tracked
    exponents = _targets.exponents(tracked.averages)
    if tracked.lag is not None:
        lags = [point.tracked.lag or 0 for point in points]
        variances = _solver.step_variances(times, lags, exponents[0], tracked.every)
        roundings = np.nan_to_num([x.tracked.rounding or 0 for x in points], posinf=0)
    else:  # In units of the weights' norm. To measure would read every checkpoint.
        variances = np.full(len(times), _TRAVEL**2 / max(times[-1], 1))
        _, leaves = points[-1].source(min(tracked.averages))
        eps = max(ml_dtypes.finfo(x.array.spec.dtype).eps for x in leaves.values())
        roundings = np.full(len(times), _solver.rounding_error(float(eps)))
    return _solver.solve(
        times,
        target,
        exponents=exponents,
        every=tracked.every,
        variances=variances,
        roundings=roundings,
    )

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


def _labelled(result: Fit, points: Sequence[Point], name: str) -> Fit:
    """Gives a fit its name, and the steps and the widths that it is for."""
    result.name = name
    result.steps = tuple(point.step for point in points)
    result._sigma_rels = tuple(points[-1].tracked.averages)
    return result


def _warn_of_named_steps(points: Sequence[Point], target: str) -> None:
    """Warns if it matters that a list's steps are 1, 2, ..., whatever its names say."""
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
    """The coefficients of `points` for one target of `Run.fit`, and its value."""
    times = [point.step for point in points]
    if target == "last":
        return _of_live_weights(points, _last(value, times))
    if target == "ema":
        result = _of_live_weights(points, _last(1, times))
        result._ema = _checked_name(points[-1], value)
        return result
    if target == "weights":
        return _of_given_weights(points, _normalised(value))
    from optax_ema_ext._checkpoints.runs import _targets  # Schedules need JAX.

    every = points[-1].tracked.every
    if target == "anneal":
        profile = _targets.annealed(value)
    elif target == "sigma_rel":
        profile = _targets.power(value, times[-1], every)
    else:
        profile = _targets.debiased(value, times[-1], every)
    return _of_profile(points, profile)


def _of_given_weights(points: Sequence[Point], shares: np.ndarray) -> Fit:
    """The fit for shares that are given for each point, or for each update."""
    last = points[-1]
    is_by_point = shares.shape == (len(points),)
    is_by_update = shares.shape == (last.step,)
    # If both counts agree, a tracked run goes by updates, and any other run by points.
    if is_by_point and not (is_by_update and last.tracked.averages):
        return _of_live_weights(points, shares)
    if is_by_update:
        cumulative = np.append(0, np.cumsum(shares))
        return _of_profile(points, cumulative.take)
    wanted = f"each of the {len(points)} {last.noun}s"
    if last.step != len(points):
        wanted += f", or for each of the {last.step} updates"
    raise ValueError(
        f"`weights` needs one entry for {wanted}; got the shape {shares.shape}."
    )


def _last(count: int, times: Sequence[int]) -> np.ndarray:
    """The share of each time in the plain mean of the last `count`."""
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"`last` must be a whole number of checkpoints; got {count!r}.")
    if not 1 <= count <= len(times):
        raise ValueError(
            f"`last` must be from 1 to {len(times)}, as there are {len(times)} "
            f"checkpoints up to step {times[-1]}; got {count}."
        )
    is_used = np.arange(len(times)) >= len(times) - count
    return np.where(is_used, 1.0, 0.0) / count


def _checked_name(point: Point, name: str) -> str:
    """Returns `name` if the point holds a stored average of that name."""
    point.check_stored_averages()
    known = _averages.names(point.checkpoint.leaves.values())
    if name not in known:
        advice = f"Pass one of {known}." if known else "Its optimizer kept none."
        raise ValueError(
            f"{point.checkpoint.path} holds no average named {name!r}. {advice}"
        )
    return name


def _normalised(weights: Any) -> np.ndarray:
    array = np.asarray(weights, np.float64)
    if not (np.isfinite(array).all() and array.sum() > 0):
        raise ValueError(
            f"`weights` must be finite, with a sum above 0; the sum is {array.sum()}."
        )
    return array / array.sum()


def _of_live_weights(points: Sequence[Point], shares: np.ndarray) -> Fit:
    """The exact fit with these shares of the live weights, and no tracked average."""
    unused = np.zeros((len(shares), len(points[-1].tracked.averages)))
    return Fit(np.column_stack([unused, shares]), 0.0)


def _of_profile(points: Sequence[Point], target: Profile) -> Fit:
    """The fit that is nearest a profile, with the tracked averages if there are any."""
    times = [point.step for point in points]
    if points[-1].tracked.averages:
        result = _with_averages(points, target)
        if not points[-1].is_only_tracked:
            result._untracked = _solver.interpolate(times, target).coefficients[:, 0]
        return result
    early = float(target(np.array([times[0] - 1]))[0]) if times[0] else 0
    if early > _TOO_EARLY:
        _messages.warn(
            f"{early:.0%} of this window lies before the first checkpoint, at step "
            f"{times[0]}, which takes that weight. Choose a narrower window, or keep "
            "earlier checkpoints."
        )
    return _solver.interpolate(times, target)


def _with_averages(points: Sequence[Point], target: Profile) -> Fit:
    """Solves for a tracked run, from estimates of its walk and its rounding errors."""
    from optax_ema_ext._checkpoints.runs import _targets

    times = [point.step for point in points]
    tracked = points[-1].tracked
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

"""From what the user asks for, to coefficients."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_ema_ext import schedules
from optax_ema_ext._tree import _messages
from optax_ema_ext.posthoc import _solver, _targets
from optax_ema_ext.posthoc._series._types import Series
from optax_ema_ext.posthoc._solver import Fit
from optax_ema_ext.posthoc._targets import Profile

_TOO_EARLY = 0.1  # The share of a window before the first checkpoint that is a warning.
_TRAVEL = 0.01  # Where no lag was recorded: how far the weights went, over their norm.


class OutOfOrder(UserWarning):
    """A list is not in order of step, as when a shell's * sorts 1000 before 500."""


def fit(
    series: Series,
    sigma_rel: float | None = None,
    *,
    decay: optax.ScalarOrSchedule | None = None,
    weights: ArrayLike | Sequence[float] | None = None,
    last: int | None = None,
    anneal: optax.Schedule | None = None,
    step: int | None = None,
) -> Fit:
    """See `Run.fit`."""
    given = {
        "sigma_rel": sigma_rel,
        "decay": decay,
        "weights": weights,
        "last": last,
        "anneal": anneal,
    }
    given = {name: value for name, value in given.items() if value is not None}
    if len(given) > 1 or not (given or series.is_chosen):
        raise ValueError(
            "Give exactly one of sigma_rel, decay, weights, last and anneal; got "
            f"{list(given)}. Only a selection, a list or a dict needs none."
        )
    times = series.steps if step is None else series.steps[: series.index(step) + 1]
    _warn_of_named_steps(series, given)
    found = _solve(series, times, **given or {"last": len(times)})
    found.steps, found._sigma_rels = tuple(times), tuple(series.sigma_rels)
    found._target = "the plain mean"
    for name, value in given.items():
        found._target = f"{name}={value}" if isinstance(value, numbers.Real) else name
    return found


def _warn_of_named_steps(series: Series, target: Mapping[str, Any]) -> None:
    """A list's steps are 1, 2, ..., whatever the names of its checkpoints say."""
    named = [x.named_step for x in series.points if x.named_step is not None]
    if named != sorted(named) and target.keys() - {"weights"}:
        _messages.warn(
            f"The checkpoints are given out of order, with the steps {named}. Pass "
            "their folder, or name them in order.",
            OutOfOrder,
        )
    elif named and named != series.steps and target.keys() & {"sigma_rel", "decay"}:
        _messages.warn(
            f"Checkpoints in a list have the steps 1, 2, ..., and not the {named} in "
            "their names. Pass their folder, or a dict from step to checkpoint."
        )


def _solve(
    series: Series,
    times: Sequence[int],
    sigma_rel: float | None = None,
    decay: optax.ScalarOrSchedule | None = None,
    weights: ArrayLike | Sequence[float] | None = None,
    last: int | None = None,
    anneal: optax.Schedule | None = None,
) -> Fit:
    if last is not None:
        return _of_live_weights(series, _last(last, times))
    if sigma_rel is not None:
        target = _targets.power(sigma_rel, times[-1], series.every)
    elif decay is not None:
        target = _targets.debiased(decay, times[-1], series.every)
    elif anneal is not None:
        target = _targets.annealed(anneal)
    else:
        shares = np.asarray(weights, np.float64)
        # If the counts agree, a tracker goes by updates and checkpoints by themselves.
        by_update = shares.shape == (times[-1],)
        if shares.shape == (len(times),) and not (by_update and series.sigma_rels):
            return _of_live_weights(series, _targets.normalised(shares))
        if not by_update:
            raise ValueError(
                f"`weights` needs one entry for each of the {len(times)} "
                f"{series.noun}s"
                + f", or for each of the {times[-1]} updates"
                * (times[-1] != len(times))
                + f"; got the shape {shares.shape}."
            )
        target = _targets.explicit(shares)
    if series.sigma_rels:
        return _with_averages(series, times, target)
    _warn_if_early(times, target)
    return _solver.interpolate(times, target)


def _last(count: int, times: Sequence[int]) -> np.ndarray:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"`last` must be a whole number of checkpoints; got {count!r}.")
    if not 1 <= count <= len(times):
        raise ValueError(
            f"`last` must be from 1 to {len(times)}, as there are {len(times)} "
            f"checkpoints up to step {times[-1]}; got {count}."
        )
    return (np.arange(len(times)) >= len(times) - count) / count


def _of_live_weights(series: Series, shares: np.ndarray) -> Fit:
    unused = np.zeros((len(shares), len(series.sigma_rels)))
    return Fit(np.column_stack([unused, shares]), 0.0)


def _warn_if_early(times: Sequence[int], target: Profile) -> None:
    early = float(target(np.array([times[0] - 1]))[0]) if times[0] else 0
    if early > _TOO_EARLY:
        _messages.warn(
            f"{early:.0%} of this window lies before the first checkpoint, at step "
            f"{times[0]}, which takes that weight. Choose a narrower window, or keep "
            "earlier checkpoints."
        )


def _with_averages(series: Series, times: Sequence[int], target: Profile) -> Fit:
    points = series.points[: len(times)]
    exponents = np.array(
        [schedules.sigma_rel_to_gamma(x) + 1 for x in series.sigma_rels]
    )
    if points[-1].lag is not None:
        lags = [point.lag or 0 for point in points]
        variances = _solver.step_variances(times, lags, exponents[0], series.every)
        roundings = np.nan_to_num([point.rounding or 0 for point in points], posinf=0)
    else:  # In units of the weights' norm. To measure would read every checkpoint.
        variances = np.full(len(times), _TRAVEL**2 / max(times[-1], 1))
        specs = series.source(len(times) - 1, 0).specs.values()
        eps = max(float(jnp.finfo(spec.dtype).eps) for spec in specs)
        roundings = np.full(len(times), _solver.rounding_error(eps))
    return _solver.solve(
        times,
        target,
        exponents=exponents,
        every=series.every,
        variances=variances,
        roundings=roundings,
    )

"""Finds the combination of snapshots that is nearest a target average.

If the weights take a random walk, the expected squared error of a combination is
the squared distance between its cumulative profile and the target's, weighted by
the size of the walk's steps. The error from rounding adds a ridge.

Between two snapshot times, every stored profile is a multiple of a constant or of
one power. So a small QR of each stretch shrinks the problem, exactly, to a few rows
a stretch. The cost is linear in the steps, and no Gram matrix squares the
condition number.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optax_ema_ext import schedules
from optax_ema_ext.posthoc import _targets
from optax_ema_ext.posthoc._folder import Record


class Fit(NamedTuple):
    """What `Run.fit` returns.

    Attributes:
      coefficients: One row for each snapshot up to the target's step; one column
        for each of `run.sigma_rels`, then one for the live weights. They sum to 1.
      error: The estimated distance to the true average, over that average's
        distance to the live weights.

    Examples:
      >>> oe.posthoc.Fit._fields
      ('coefficients', 'error')
    """

    coefficients: np.ndarray
    error: float


def _step_variances(records: Sequence[Record], exponent: float) -> np.ndarray:
    """The walk's squared step before each snapshot, from how far its average lags."""
    every, variances = records[0].every, []
    for record in records:
        last = _targets.sampled(record.step, every)
        # The sum of that average's squared profile, which falls about geometrically.
        ratio = (1 - every / last) ** (2 * exponent + 1) if last else 0
        spread = record.step - last + every * ratio / (1 - ratio)
        variances.append(record.lag / spread if spread else 0)
    variances = np.nan_to_num(variances, posinf=0)
    # A stretch that looks still may not have been, and must keep some weight.
    return np.maximum(variances, 1e-4 * variances.mean() or 1)


def _stretches(records: Sequence[Record], target: np.ndarray) -> Iterator[np.ndarray]:
    """A few rows for each stretch: a column for each stored item, then the target."""
    every, widths = records[0].every, records[0].sigma_rels
    exponents = np.array([schedules.sigma_rel_to_gamma(s) + 1 for s in widths])
    variances = _step_variances(records, exponents[0])
    times = np.array([record.step for record in records])
    samples = _targets.sampled(times, every)
    for start, stop in itertools.pairwise(sorted({0, *times, *samples})):
        position = _targets.sampled(np.arange(start, stop), every) / stop
        curves = [*position ** exponents[:, None], np.ones(stop - start)]
        r = np.linalg.qr(np.transpose([*curves, target[start:stop]]), mode="r")
        r *= np.sqrt(variances[np.searchsorted(times, stop)])
        # Axes: row, snapshot, item. A profile is 1 once its snapshot has passed.
        powers, one = r[:, None, :-2], r[:, None, -2:-1]
        heights = (stop / np.maximum(samples, stop))[:, None] ** exponents
        averages = np.where((samples >= stop)[:, None], powers * heights, one)
        live = np.where((times >= stop)[:, None], 0, one)
        stored = np.concatenate([averages, live], axis=2).reshape(len(r), -1)
        yield np.column_stack([stored, r[:, -1]])


def solve(records: Sequence[Record], target: np.ndarray) -> Fit:
    """Fits `target`, a cumulative profile that ends at the last of `records`."""
    shape = len(records), len(records[0].items)
    x, error = np.zeros(math.prod(shape) - 1), 0.0
    if target.any():  # Or else it is the last live weights.
        rows = np.concatenate(list(_stretches(records, target)))
        rounding = np.nan_to_num([record.rounding for record in records], posinf=0)
        ridge = np.sqrt(np.repeat(rounding, shape[1]))
        # The last live weights have the profile 0, so they take up whatever makes the
        # coefficients sum to 1, and the rest is unconstrained least squares.
        matrix = np.vstack([rows[:, :-2], np.diag(ridge[:-1]), x + ridge[-1]])
        wanted = np.concatenate([rows[:, -1], x, ridge[-1:]])
        x = np.linalg.lstsq(matrix, wanted, rcond=1e-12)[0]
        distance = max(np.linalg.norm(rows[:, -1]), 1e-300)
        error = float(np.linalg.norm(matrix @ x - wanted) / distance)
    return Fit(np.append(x, 1 - x.sum()).reshape(shape), error)

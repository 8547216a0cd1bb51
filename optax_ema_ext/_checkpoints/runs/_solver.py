"""Finds the combination of stored weights that is nearest a target average.

If the weights take a random walk, the expected squared error of a combination is
the squared distance between its cumulative profile and the target's, weighted by
the size of the walk's steps. The error from rounding adds a ridge.

Between two stored times, any combination's profile is `1 - S + sum(A_k * power_k)`:
S sums the coefficients from the later time on, and A_k sums those of the k-th
average, each faded to that time. With (A, S) as the unknowns, each stretch involves
only its own, and the ridge only neighbours. So one sweep of small QR factorisations
solves it, in time linear in the steps and in the snapshots, and no Gram matrix
squares the condition number.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_POINTS = 2**21  # The steps at which `interpolate` reads a profile, at most.
Profile = Callable[[np.ndarray], np.ndarray]  # The total weight up to each step.
_MOST_STEPS = 10**8  # For whatever needs a number for each step.
_LEAST_VARIANCE = 1e-4  # The floor of a stretch's variance, over the mean variance.
_LEAST_RIDGE = 1e-10  # The floor of a ridge, over the target's distance.


def sampled(steps: Any, every: int) -> Any:
    """The latest sampled step at each of `steps`."""
    return steps // every * every


def all_steps(step: int) -> np.ndarray:
    """The steps before `step`. It is an error if there are too many."""
    if step > _MOST_STEPS:
        raise ValueError(
            f"This target needs a number for each step, which is limited to "
            f"{_MOST_STEPS:,} steps; the run has {step:,}. Use `last`, or `weights` "
            "with one for each checkpoint."
        )
    return np.arange(step)


class _Fields(NamedTuple):
    coefficients: np.ndarray
    error: float


class Fit(_Fields):
    """What `Run.fit` returns. It unpacks as `coefficients, error`.

    Attributes:
      coefficients: One row for each of `run.steps` up to the target's; one column for
        each of `run.sigma_rels`, then one for the live weights. They sum to 1.
      error: The estimated distance to the true average, over that average's
        distance to the live weights.
      steps: The step of each row. Another run applies the fit by these steps. A fit
        that is built by hand has None, and its rows go by position.
      name: What was asked for, such as "last=5". An output records it.

    Examples:
      >>> fit = oe.posthoc.load("ckpts").fit(weights=[0, 0, 1, 3])
      >>> dict(zip(fit.steps, fit.coefficients[:, -1].tolist()))
      {100: 0.0, 200: 0.0, 300: 0.25, 400: 0.75}
    """

    steps: tuple[int, ...] | None = None
    name: str = "coefficients given by hand"
    _sigma_rels: tuple[float, ...] = ()
    _untracked: np.ndarray | None = None  # For weights that the tracker leaves out.
    _ema: str | None = None  # The stored average that takes the live weights' place.

    def _replace(self, **fields: Any) -> "Fit":  # pyright: ignore[reportIncompatibleMethodOverride]
        """A changed copy, with all that still describes the new coefficients."""
        changed = super()._replace(**fields)
        changed._ema = self._ema
        if np.array_equal(changed.coefficients, self.coefficients):
            vars(changed).update(vars(self))
        elif np.shape(changed.coefficients) == np.shape(self.coefficients):
            changed.steps = self.steps
            changed._sigma_rels = self._sigma_rels
        return changed


def interpolate(times: Sequence[int], target: Profile) -> Fit:
    """Fits with the live weights alone, whose profile is constant between two times.

    The nearest constant is the target's mean there; before the first time it is 0.
    """
    starts = np.array([0, *times[:-1]])
    stops = np.array(times)
    # Each stretch between two times is read at evenly spaced samples. `stretch` says
    # which stretch a sample is in, and `within` is the sample's position there.
    counts = np.minimum(stops - starts, max(_POINTS // len(times), 1))
    stretch = np.repeat(np.arange(len(times)), counts)
    strides = ((stops - starts) / np.maximum(counts, 1))[stretch]
    within = np.arange(len(stretch)) - (np.cumsum(counts) - counts)[stretch]
    profile = target(starts[stretch] + ((within + 0.5) * strides).astype(np.int64))
    means = np.bincount(stretch, profile, len(times)) / np.maximum(counts, 1)
    means[0] = 0
    missed = (profile - means[stretch]) ** 2 @ strides
    distance = profile**2 @ strides
    error = float(np.sqrt(missed / distance)) if distance else 0.0
    return Fit(np.diff(means, append=1.0)[:, None], error)


def rounding_error(eps: float) -> float:
    """The expected squared error of rounding, relative to the squared norm."""
    return eps**2 / 24  # An ulp is about 0.7 eps |x|.


def step_variances(
    times: Sequence[int], lags: Sequence[float], exponent: float, every: int
) -> np.ndarray:
    """The walk's squared step before each time, from how far an average lags there."""
    variances = []
    for time, lag in zip(times, lags, strict=True):
        last = sampled(time, every)
        # The sum of that average's squared profile, which falls about geometrically.
        ratio = (1 - every / last) ** (2 * exponent + 1) if last else 0
        spread = time - last + every * ratio / (1 - ratio)
        variances.append(lag / spread if spread else 0)
    variances = np.nan_to_num(variances, posinf=0)
    # A stretch that looks still may not have been, and must keep some weight.
    floor = _LEAST_VARIANCE * variances.mean()
    if floor == 0:
        floor = 1
    return np.maximum(variances, floor)


def _fading(
    steps: np.ndarray, time: int, exponents: np.ndarray, every: int
) -> np.ndarray:
    """A column for each average that was stored at `time`: its profile at `steps`."""
    end = sampled(time, every)
    position = sampled(steps, every) / end if end else np.ones(len(steps))
    return position[:, None] ** exponents


def _triangle(rows: np.ndarray) -> np.ndarray:
    """The fewest rows that pose the same least-squares problem."""
    return np.asarray(np.linalg.qr(rows, mode="r"))


class _Problem(NamedTuple):
    """The least-squares problem of `solve`, with one set of unknowns for each time.

    Attributes:
      spans: The first step and the end of the stretch before each time.
      profile: The target's profile at every step.
      exponents: As in `solve`.
      every: As in `solve`.
      variances: As in `solve`.
      distance: The expected distance from the target to the live weights.
      ridges: The size of the penalty on each time's coefficients.
      basis: A time's coefficients are `basis @ (its unknowns - carry * the next's)`.
      carries: The `carry` of each time, which fades the next time's unknowns to it.
    """

    spans: Sequence[tuple[int, int]]
    profile: np.ndarray
    exponents: np.ndarray
    every: int
    variances: np.ndarray
    distance: float
    ridges: np.ndarray
    basis: np.ndarray
    carries: Sequence[np.ndarray]

    @property
    def size(self) -> int:
        """How many unknowns each time has."""
        return len(self.basis)

    @property
    def columns(self) -> tuple[slice, slice, int]:
        """The columns for a time's unknowns, for the next time's, and for the goal."""
        return slice(self.size), slice(self.size, 2 * self.size), 2 * self.size


def solve(
    times: Sequence[int],
    target: Profile,
    *,
    exponents: np.ndarray,
    every: int,
    variances: np.ndarray,
    roundings: np.ndarray,
) -> Fit:
    """Fits with the power averages and the live weights at each of `times`.

    Args:
      times: The steps at which the averages and the live weights were stored.
      target: The profile of the average that is wanted, which ends at the last time.
      exponents: gamma + 1 of each power average.
      every: The averages' sampling interval.
      variances: The walk's squared step in the stretch before each time.
      roundings: The expected squared rounding error of each time's arrays.
    """
    size = len(exponents) + 1
    profile = target(all_steps(times[-1]))
    spans = list(zip([0, *times[:-1]], times, strict=True))
    squares = [profile[start:stop] @ profile[start:stop] for start, stop in spans]
    distance = float(np.sqrt(variances @ squares))
    if distance == 0:  # The target is the last live weights.
        coefficients = np.zeros((len(times), size))
        coefficients[-1, -1] = 1
        return Fit(coefficients, 0.0)

    basis = np.eye(size)
    basis[-1, :-1] = -1
    carries = []
    for start, stop in spans[1:]:
        faded = _fading(np.array([start]), stop, exponents, every)
        carries.append(np.append(faded, 1))
    carries.append(np.zeros(size))
    # The floor picks the smallest coefficients where several fit alike.
    ridges = np.maximum(np.sqrt(roundings), _LEAST_RIDGE * distance)
    problem = _Problem(
        spans, profile, exponents, every, variances, distance, ridges, basis, carries
    )
    triangles, misfit = _sweep_forwards(problem)
    coefficients = _sweep_backwards(problem, triangles)
    return Fit(coefficients, float(np.sqrt(misfit) / distance))


def _stretch_rows(problem: _Problem, index: int) -> np.ndarray:
    """The rows that fit one stretch: the factors of its unknowns, then a goal."""
    start, stop = problem.spans[index]
    powers = _fading(np.arange(start, stop), stop, problem.exponents, problem.every)
    target = problem.profile[start:stop]
    rows = np.column_stack([powers, -np.ones(stop - start), target - 1])
    if stop > start:
        return np.sqrt(problem.variances[index]) * _triangle(rows)
    return rows


def _sweep_forwards(problem: _Problem) -> tuple[list[np.ndarray], float]:
    """Eliminates each time's unknowns in turn.

    Returns:
      For each time, the triangular rows that give its unknowns from the next time's.
      Then the squared error that remains.
    """
    size = problem.size
    this, following, goal = problem.columns
    passed_on = np.zeros((0, size + 1))
    triangles = []
    misfit = 0.0
    for index, carry in enumerate(problem.carries):
        known = np.vstack([passed_on, _stretch_rows(problem, index)])
        rows = np.zeros((len(known) + 3 * size, goal + 1))  # Zero rows keep R square.
        rows[: len(known), this] = known[:, :size]
        rows[: len(known), goal] = known[:, size]
        ridge = rows[len(known) : len(known) + size]
        ridge[:, this] = problem.ridges[index] * problem.basis
        ridge[:, following] = -problem.ridges[index] * problem.basis * carry
        if index == 0:  # Here S is the sum of all coefficients, and so is 1.
            rows[:, goal] -= rows[:, size - 1]
            rows[:, size - 1] = 0
            rows[-1, [size - 1, goal]] = problem.distance
        triangle = _triangle(rows)
        triangles.append(triangle[this])
        passed_on = triangle[following, size:]
        misfit += triangle[goal, goal] ** 2
    misfit += passed_on[:, size] @ passed_on[:, size]
    return triangles, float(misfit)


def _sweep_backwards(problem: _Problem, triangles: Sequence[np.ndarray]) -> np.ndarray:
    """Solves for each time's unknowns, from the last, and gives the coefficients."""
    this, following, goal = problem.columns
    coefficients = np.zeros((len(triangles), problem.size))
    later = np.zeros(problem.size)
    for index in reversed(range(len(triangles))):
        triangle = triangles[index]
        goals = triangle[:, goal] - triangle[:, following] @ later
        unknowns = np.linalg.solve(triangle[:, this], goals)
        coefficients[index] = problem.basis @ (
            unknowns - problem.carries[index] * later
        )
        later = unknowns
    return coefficients

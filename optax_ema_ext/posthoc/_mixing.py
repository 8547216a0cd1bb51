"""From coefficients to a plan for the engine, with the checks that the inputs agree."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from optax_ema_ext._io import _concurrency
from optax_ema_ext._io._checkpoint import Spec, View
from optax_ema_ext._io._regions import Box
from optax_ema_ext._io.engine import _executor
from optax_ema_ext._io.engine._plan import Mix, Plan
from optax_ema_ext._io.inputs import _alignment, _sameness
from optax_ema_ext._tree import _arrays, _messages
from optax_ema_ext._tree._keys import Key
from optax_ema_ext.posthoc._series._types import Series
from optax_ema_ext.posthoc._solver import Fit

ROUGH = 0.1  # The estimated error above which a tracked run warns.
_NEGLIGIBLE = 1e-8  # A coefficient below this is not worth reading its arrays.


def coefficients(series: Series, fit: Fit) -> np.ndarray:
    """Those of `fit` for this run's points, cut off after the last that it uses."""
    if not isinstance(fit, Fit):
        raise TypeError(f"Expected a Fit, such as run.fit(last=5); got {fit!r}.")
    x, columns = np.asarray(fit.coefficients, np.float64), len(series.sigma_rels) + 1
    if fit.steps is not None:
        x = _by_step(series, fit, x)
    fits_run = x.ndim == 2 and len(x) <= len(series.points) and x.shape[1] == columns
    if not (fits_run and abs(x.sum() - 1) < 1e-6):
        raise ValueError(
            f"A Fit for this run has up to {len(series.points)} rows of {columns} "
            f"coefficients, which sum to 1; got {x.shape}, with the sum {x.sum():g}. "
            "Use this run's own fit()."
        )
    x = np.where(abs(x) > _NEGLIGIBLE, x, 0)
    return x if series.sigma_rels else x[: np.flatnonzero(x.any(1))[-1] + 1]


def _by_step(series: Series, fit: Fit, x: np.ndarray) -> np.ndarray:
    assert fit.steps
    rows = {step: n for n, step in enumerate(series.steps)}
    used = {
        s: row
        for s, row in zip(fit.steps, x, strict=True)
        if abs(row).max() > _NEGLIGIBLE
    }
    if missing := [step for step in used if step not in rows]:
        raise ValueError(
            f"This Fit is of another run: it uses step {missing[0]}, where this run "
            f"has no {series.noun}. Use this run's own fit()."
        )
    same_columns = fit._sigma_rels == tuple(series.sigma_rels)
    if not same_columns and x[:, :-1].any():
        raise ValueError(
            "This Fit is of another run: it uses the tracked widths "
            f"{fit._sigma_rels}, and this run has {tuple(series.sigma_rels)}. Use this "
            "run's own fit()."
        )
    end = max(rows.get(step, 0) for step in (*used, fit.steps[-1]))
    table = np.zeros((end + 1, len(series.sigma_rels) + 1))
    for step, row in used.items():
        table[rows[step], 0 if same_columns else -1 :] = (
            row if same_columns else row[-1]
        )
    return table


def warn_if_rough(series: Series, fit: Fit) -> None:
    if series.sigma_rels and fit.error > ROUGH:
        _messages.warn(
            f"This average is rebuilt with an estimated error of {fit.error:.2f} of "
            "its distance to the live weights. Choose a wider window, or save "
            "snapshots more often."
        )


def plan(
    series: Series,
    tables: Sequence[np.ndarray],
    specs: Mapping[Key, Spec],
    end: int,
    ignored: Collection[Key] = (),
) -> Plan:
    """The plan that gives a result for each table of `coefficients`.

    Args:
      series: The run.
      tables: The coefficients of each result.
      specs: The leaves to compute, by their paths under the root.
      end: The index of the point that has all those leaves.
      ignored: Paths that are not averaged, and need not agree between the inputs.
    """
    live = len(series.sigma_rels)
    terms = [
        {(*map(int, x),): float(table[*x]) for x in np.argwhere(table)}
        for table in tables
    ]
    bases = [(len(table) - 1, live) for table in tables]
    places = sorted({(end, live), *bases, *(place for own in terms for place in own)})
    *views, model = _concurrency.each(lambda place: series.source(*place), places)
    summed = {
        k for k, x in model.specs.items() if _arrays.is_weight(x) and k not in ignored
    }
    if series.sigma_rels:
        summed &= series.source(places[-1][0], 0).specs.keys()
    if not summed:
        raise ValueError(
            f"{model.checkpoint.path} has no floating-point array to average; it holds "
            f"{_messages.listing(model.specs)}. Check the root."
        )
    views = [
        _alignment.aligned(
            view,
            model,
            summed if column < live else model.specs.keys(),
            ignored,
            series.strict,
        )
        for view, (_, column) in zip(views, places, strict=False)
    ] + [model]
    if not series.is_snapshots:  # Their records were compared when they were opened.
        checkpoints = dict.fromkeys(view.checkpoint for view in views)
        _sameness.check(list(checkpoints), strict=series.strict)

    index = {place: n for n, place in enumerate(places)}
    mixes = [
        Mix(index[base], {index[place]: x for place, x in own.items()})
        for own, base in zip(terms, bases, strict=True)
    ]
    results = [_leaf_mixes(mix, views, specs, summed) for mix in mixes]
    lacking = {k for x in results for k in summed & x.keys() if not x[k].weights}
    if lacking:
        _messages.warn(
            f"Some inputs lack {len(lacking)} of the weights, so those come from the "
            f"last input and are not averaged: {_messages.listing(sorted(lacking))}."
        )
    shares = {} if series.sigma_rels else _shares(mixes)
    return Plan(
        views,
        specs,
        results,
        dict.fromkeys(shares, 0) if series.is_searched else shares,
    )


def _leaf_mixes(
    mix: Mix, views: Sequence[View], keys: Collection[Key], summed: Collection[Key]
) -> dict[Key, Mix]:
    """`mix` for each leaf that all its inputs can sum, and a copy for the others."""
    shared = set(summed).intersection(
        *(views[n].specs for n in (mix.base, *mix.weights))
    )
    base, last = views[mix.base].specs, len(views) - 1
    return {
        k: mix if k in shared else Mix(mix.base if k in base else last, {})
        for k in keys
    }


def _shares(mixes: Sequence[Mix]) -> dict[int, float]:
    """Each input's greatest weight in any result, over the largest weight there."""
    shares = {}
    for mix in mixes:
        largest = max(map(abs, mix.weights.values()))
        for n, weight in mix.weights.items():
            shares[n] = max(shares.get(n, 0), abs(weight) / largest)
    return shares


class _Nowhere:
    """A sink that keeps nothing."""

    def __init__(self, wanted: Sequence[Key]) -> None:
        self.wanted = wanted

    def write(self, key: Key, box: Box, array: np.ndarray) -> None:
        pass

    def commit(self) -> None:
        pass


def with_advice(series: Series, error: _executor.NotFinite) -> _executor.NotFinite:
    """The error, with the last step before its checkpoint that is finite."""
    if error.checkpoint is None:
        return error
    paths = [point.checkpoint.path for point in series.points]
    earlier = reversed(range(paths.index(error.checkpoint.path)))
    advice = "No earlier step is clean."
    if (clean := next((n for n in earlier if _is_clean(series, n)), None)) is not None:
        step = series.points[clean].step
        advice = f"The last clean step is {step}: end there, with step={step}."
    return _executor.NotFinite(f"{error} {advice}", error.checkpoint)


def _is_clean(series: Series, index: int) -> bool:
    """Whether this checkpoint has no NaN, and the same infinities as the first."""
    table = np.zeros((index + 1, len(series.sigma_rels) + 1))
    table[0, -1] = table[index] = 1
    try:
        specs = series.default_specs(index)
        job = plan(series, [table], specs, index)._replace(compared={})
        return not _executor.execute(job, [_Nowhere(list(specs))], memory=series.memory)
    except (ValueError, FileNotFoundError):
        return False

"""Scores averages, and searches for the best window."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_ema_ext._io.engine._executor import NotFinite
from optax_ema_ext._tree import _messages
from optax_ema_ext.posthoc import _fitting, _mixing
from optax_ema_ext.posthoc._series._points import Point
from optax_ema_ext.posthoc._solver import Fit

# Lazily yields each fit's score, or a `NotFinite` error if its average is not finite.
Scorer = Callable[[Sequence[Fit]], Iterable[float | NotFinite]]

_LAST = "last=1"
_WIDTHS = tuple(n / 100 for n in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 25))
_COARSE_WIDTHS = (0.02, 0.04, 0.08, 0.16, 0.25)
_REFINEMENTS = 4


class Search(NamedTuple):
    """What `Run.search` returns. It prints as a table.

    Attributes:
      fit: The best average, for `reconstruct_all` or `export`.
      name: Its name, which says how to get it again, such as "last=6".
      score: Its score.
      scores: The score of each average by name, in the order tried.

    Examples:
      >>> oe.posthoc.Search(None, "last=4", 1.5, {"last=1": 2.0, "last=4": 1.5})
      average  score
      last=1       2
      last=4     1.5  best
    """

    fit: Fit
    name: str
    score: float
    scores: dict[str, float]

    def __repr__(self) -> str:
        return table(self.scores, self.name)


def table(scores: Mapping[str, float], best: str | None = None) -> str:
    rows = [(k, f"{x:.7g}", "best" * (k == best)) for k, x in scores.items()]
    return "\n".join(_messages.table([("average", "score", ""), *rows], "<><"))


def check_mode(mode: object) -> None:
    if mode not in ("min", "max"):
        raise ValueError(f"`mode` must be 'min' or 'max'; got {mode!r}.")


def score(evaluate: Callable[[Any], Any], average: Any) -> float:
    try:
        found = evaluate(average)
    except StopIteration as error:  # It would silently end the loop over candidates.
        raise RuntimeError(
            "`evaluate` raised StopIteration, as an exhausted dataset does. Make a new "
            "iterator for each call."
        ) from error
    try:
        return float(found)
    except (TypeError, ValueError):
        raise TypeError(f"`evaluate` must return one number; got {found!r}.") from None


def best_of(scores: Sequence[float], mode: str) -> int | None:
    """The index of the best score, and the first of equals. NaN never wins."""
    indices = [n for n, x in enumerate(scores) if not math.isnan(x)]
    return (min if mode == "min" else max)(
        indices, key=scores.__getitem__, default=None
    )


class _Trials:
    """The averages that have been tried."""

    def __init__(
        self, points: Sequence[Point], scorer: Scorer, mode: str, budget: int
    ) -> None:
        self.points, self._scorer = points, scorer
        self._mode, self._budget = mode, budget
        self.fits: dict[str, Fit] = {}
        self.scores: dict[str, float] = {}
        self.skipped: dict[str, NotFinite] = {}

    @property
    def left(self) -> int:
        return self._budget - len(self.scores)

    @property
    def best(self) -> str | None:
        return self.best_among(list(self.scores))

    def best_among(self, names: Sequence[str]) -> Any:
        index = best_of([self.scores[name] for name in names], self._mode)
        return None if index is None else names[index]

    def each(self, fits: Mapping[str, Fit]) -> Iterator[str]:
        """Builds these together, and scores each one when the caller goes on to it."""
        for name, found in zip(fits, self._scorer(list(fits.values())), strict=True):
            if isinstance(found, NotFinite):
                self.skipped[name] = found
            else:
                self.fits[name], self.scores[name] = fits[name], found
            yield name

    def all(self, fits: Mapping[str, Fit]) -> None:
        for _ in self.each(fits) if fits else ():
            pass

    def named(self, target: str, values: Iterable[Any]) -> dict[str, Fit]:
        return {f"{target}={x}": _fitting.fit(self.points, target, x) for x in values}


def _climb(trials: _Trials, names: Iterable[str], patience: int) -> None:
    """Scores from short to long, until `patience` in a row bring no gain."""
    line, misses = [_LAST], 0
    for name in names:
        if name in trials.skipped:  # Every longer window holds the same NaN.
            return
        line.append(name)
        misses = 0 if trials.best_among(line) == name else misses + 1
        if misses == patience:
            return


def _windows(count: int, most: int) -> list[int]:
    """Up to `most` windows, each at least twice the one before, up to `count`.

    So together they read less than twice as much as the longest does.
    """
    ratio, windows = max(count ** (1 / max(most, 1)), 2), []
    while count > 1 and len(windows) < most:
        windows.insert(0, count)
        count = int(count / ratio)
    return windows


def _around(
    options: Sequence[Any], tried: Sequence[Any], best: Any, most: int
) -> list[Any]:
    """Up to `most` options between the neighbours of `best`, evenly spaced in ratio."""
    low = max((x for x in tried if x < best), default=options[0])
    high = min((x for x in tried if x > best), default=best)
    inside = [x for x in options if low <= x <= high and x not in tried]
    # Spread one point more than needed, and drop the one that is nearest to `best`.
    ideals = np.geomspace(low, high, most + 3)[1:-1]
    ideals = np.delete(ideals, abs(np.log(ideals / best)).argmin())
    nearest = (min(inside, key=lambda x, y=y: abs(x - y)) for y in ideals if inside)
    return sorted(set(nearest))


def _explore(trials: _Trials) -> None:
    points, count = trials.points, len(trials.points)
    widths = [
        x for x in _WIDTHS if points[-1].tracked.averages and _is_accurate(points, x)
    ]
    rungs = max(trials.left // 3 if widths else 2 * (trials.left + 1) // 3 - 1, 2)
    windows = _windows(count, min(rungs, trials.left))
    names = (x for k in windows for x in trials.each(trials.named("last", [k])))
    _climb(trials, names, patience=2)
    if trials.best == _LAST and trials.left and not widths and windows[:1] > [2]:
        # Even the shortest window was too long, but a shorter one may still gain.
        trials.all(trials.named("last", [round(math.sqrt(windows[0]))]))
    coarse = [x for x in widths if x in _COARSE_WIDTHS][: trials.left]
    if coarse:
        patience = 1 if trials.best == _LAST else 2
        _climb(trials, trials.each(trials.named("sigma_rel", coarse)), patience)
    # Widths come first, as they average every step. Windows matter only if one leads.
    _refine(trials, "sigma_rel", widths)
    if (trials.best or "").startswith("last="):
        _refine(trials, "last", range(1, count + 1))


def _refine(trials: _Trials, target: str, options: Sequence[Any]) -> None:
    """Tries more options around the best, if that beats the last checkpoint."""
    values = {f"{target}={x}": x for x in options}
    best = trials.best_among(
        [_LAST, *(name for name in values if name in trials.scores)]
    )
    if best not in (None, _LAST):
        tried = [
            x for name, x in values.items() if name in trials.scores | trials.skipped
        ]
        finer = _around(options, tried, values[best], min(trials.left, _REFINEMENTS))
        trials.all(trials.named(target, finer))


def _is_accurate(points: Sequence[Point], width: float) -> bool:
    return _fitting.fit(points, "sigma_rel", width).error <= _mixing.ROUGH


def search(
    points: Sequence[Point],
    scorer: Scorer,
    *,
    mode: str,
    fits: Mapping[str, Fit] | None,
    budget: int,
) -> Search:
    """See `Run.search`."""
    check_mode(mode)
    if not isinstance(budget, numbers.Integral) or budget < 1:
        raise ValueError(
            f"`budget` must be a whole number, at least 1; got {budget!r}."
        )
    trials = _Trials(points, scorer, mode, budget)
    candidates = trials.named("last", [1])
    if fits is not None:
        candidates = _with_last_first(points, candidates[_LAST], fits, budget)
    for n, name in enumerate(trials.each(candidates)):
        if n == 0 and name in trials.skipped:
            raise trials.skipped[name]
    if fits is None:
        _explore(trials)
    if trials.skipped:
        cause = next(iter(trials.skipped.values()))
        _messages.warn(f"The search skipped {', '.join(trials.skipped)}. {cause}")
    if (name := trials.best) is None:
        raise ValueError("The evaluation gave NaN for every average.")
    return Search(trials.fits[name], name, trials.scores[name], trials.scores)


def _with_last_first(
    points: Sequence[Point], last: Fit, fits: Mapping[str, Fit], budget: int
) -> dict[str, Fit]:
    """The user's candidates after the last checkpoint, which may be among them."""
    if not isinstance(fits, Mapping):
        raise TypeError(f"`fits` must be a dict from a name to a Fit; got {fits!r}.")
    terms = _mixing.resolve(points, last).terms
    same = [k for k, x in fits.items() if _mixing.resolve(points, x).terms == terms]
    if _LAST in fits and _LAST not in same:
        raise ValueError(
            f"In `fits`, {_LAST!r} must be the last checkpoint. Rename it."
        )
    candidates = {(*same, _LAST)[0]: last, **fits}
    if len(candidates) > budget:
        raise ValueError(
            f"`fits` and the last checkpoint need {len(candidates)} evaluations, and "
            f"`budget` is {budget}. Raise it, or pass fewer."
        )
    return candidates

"""The search's strategies. Each proposes candidates, and sees only how they rank."""

import contextlib
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from optax_ema_ext._checkpoints.rules import _averages, _discovery
from optax_ema_ext._checkpoints.runs import _fitting, _mixing
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.runs._solver import Fit
from optax_ema_ext._checkpoints.search._record import LIVE
from optax_ema_ext._checkpoints.search._trials import Trials
from optax_ema_ext._util import _messages

_Candidate = tuple[str, Any]  # An argument of `Run.fit`, and its value.

BUDGET = 12
_WIDTHS = tuple(n / 100 for n in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 25))
_COARSE_WIDTHS = (0.02, 0.04, 0.08, 0.16, 0.25)
_MIXES = 20  # An interpolation goes in steps of 1 / _MIXES.
_GOLDEN = 0.382  # How far into a gap the next try goes, from the best so far.
_SMALL_BUDGET = 3  # With no more evaluations than this, a climb only doubles.
_AMPLE_BUDGET = 4  # With more evaluations left than this, a climb outlasts one miss.
_MIN_RATIO = 2  # The least factor between a window of a climb and the next.
_MAX_RATIO = 4
_MAX_RUNGS = 40  # Enough for a climb to reach the longest window of any run.


def _name(target: str, value: Any) -> str:
    """The flag of `optax-ema average` that gives this candidate, without its "--"."""
    if target == "weights":
        value = ",".join(f"{x:g}" for x in value)
    return f"{target}={value}"


def _named_fit(points: Sequence[Point], target: str, value: Any) -> Fit:
    fit = _fitting.fit(points, target, value)
    fit.name = _name(target, value)
    return fit


def _try(trials: Trials, candidates: Iterable[_Candidate]) -> None:
    """Scores the candidates that have not been tried, as far as the budget allows."""
    fits = {}
    for target, value in candidates:
        name = _name(target, value)
        if not trials.is_tried(name):
            fits[name] = _named_fit(trials.points, target, value)
    trials.run(fits)


class _Line:
    """Candidates that lie in order, along which the score should have one minimum.

    Args:
      trials: The search.
      target: The argument of `Run.fit` that the candidates differ in.
      values: That argument's value for each candidate, by its place on the line.

    Attributes:
      places: The place of each candidate, by name.
    """

    def __init__(
        self, trials: Trials, target: str, values: Mapping[float, Any]
    ) -> None:
        self._trials = trials
        self._target = target
        self._values = values
        self.places = {_name(target, value): place for place, value in values.items()}

    def run(self, places: Iterable[float]) -> None:
        """Scores the candidates at these places."""
        _try(self._trials, [(self._target, self._values[x]) for x in places])

    def nearest(self, ideal: float, places: Iterable[float] | None = None) -> float:
        """The place that is closest to `ideal`, among `places` or on the whole line."""
        if places is None:
            places = self._values
        return min(places, key=lambda place: abs(place - ideal))

    def climb(self, places: Sequence[float]) -> None:
        """Tries the places in order until the scores get worse.

        If the budget allows, it stops only after two worse scores in a row.
        """
        trials = self._trials
        names = {place: name for name, place in self.places.items()}
        for start in range(0, len(places), trials.width):
            reached = places[: start + trials.width]
            self.run(reached)
            tried = [names[place] for place in reached]
            # With a history, longer windows outlast a deleted step. Without one, every
            # longer window has the input that a skipped window failed on.
            if trials.points[-1].saves:
                tried = [name for name in tried if not trials.is_skipped(name)]
            is_blocked = any(map(trials.is_skipped, tried))
            patience = 2 if trials.left > _AMPLE_BUDGET else 1
            if self._misses(tried) >= patience or not trials.left or is_blocked:
                return

    def _misses(self, tried: list[str]) -> int:
        """How many of `tried` came after the best, which may be the live weights."""
        ranked = self._trials.ranked({LIVE, *tried})
        if ranked and ranked[0] in tried:
            return tried[::-1].index(ranked[0])
        return len(tried)

    def refine(self) -> None:
        """Narrows the gaps beside the best, until both its neighbours are scored."""
        while self._trials.left:
            ranked = self._trials.ranked(self.places)
            if not ranked:
                return
            chosen = self._next_around(self.places[ranked[0]])
            if not chosen:
                return
            self.run(chosen)

    def _next_around(self, best: float) -> list[float]:
        """The places to try next, between the tried places on each side of `best`."""
        trials = self._trials
        tried = [x for name, x in self.places.items() if trials.is_tried(name)]
        low = max((x for x in tried if x < best), default=-math.inf)
        high = min((x for x in tried if x > best), default=math.inf)
        free = [x for x in self._values if low < x < high and x != best]
        chosen: list[float] = []
        while len(chosen) < min(trials.width, len(free)):
            chosen.append(self._split({low, best, high, *chosen}, best, free))
        return chosen

    def _split(
        self, marks: Iterable[float], best: float, free: Sequence[float]
    ) -> float:
        """The free place that best divides the widest gap between `marks`."""
        splits = []
        for low, high in itertools.pairwise(sorted(marks)):
            inside = [x for x in free if low < x < high]
            if not inside:
                continue
            low = max(low, min(self._values))
            high = min(high, max(self._values))
            if low == best:
                share = _GOLDEN
            elif high == best:
                share = 1 - _GOLDEN
            else:
                share = 0.5
            place = self.nearest(low + share * (high - low), inside)
            gap = round(high - low, 9)  # So that rounding errors do not settle a tie.
            splits.append((-gap, place))
        _, place = min(splits)  # Of two equal gaps, the lower is divided.
        return place


def _recorded_windows(trials: Trials) -> dict[int, int]:
    """In a followed run, the record's best window at each step up to the newest."""
    newest = trials.points[-1]
    if not (trials.record and newest.saves):
        return {}
    windows = {}
    for step, scores in trials.record.curve(trials.mode, newest.saves).items():
        name = scores.best.name
        if name.startswith("last=") and step <= newest.step:
            windows[step] = int(name.removeprefix("last="))
    return windows


def window(trials: Trials) -> None:
    """Tries means of the last k checkpoints, stored averages, and a tracker's widths.

    It climbs the windows and the widths in large steps, and then refines each.
    """
    points = trials.points
    newest = points[-1]
    recorded = _recorded_windows(trials)
    best_here = recorded.pop(newest.step, None)
    best_before = next(reversed(recorded.values()), 1)

    sizes = newest.windows(points) or [1]
    widths = _accurate_widths(points)
    window_line = _Line(trials, "last", {math.log(size): size for size in sizes})
    width_line = _Line(trials, "sigma_rel", {math.log(x): x for x in widths})
    ladder = _ladder(window_line, best_before, sizes[-1], trials.left, bool(widths))

    stored = [("ema", name) for name in _stored_averages(newest)]
    if stored:
        _try(trials, [("last", 1), *stored])
    window_line.climb(ladder)
    width_line.climb([math.log(x) for x in widths if x in _COARSE_WIDTHS])
    for line in _best_first(trials, [window_line, width_line]):
        # Widths are refined only if one of them beats the live weights.
        if line is window_line or trials.ranked({LIVE, *line.places})[0] != LIVE:
            line.refine()
    if best_here in sizes and not trials.is_tried(_name("last", best_here)):
        trials.recall(_named_fit(points, "last", best_here))


def _ladder(
    line: _Line, start: int, longest: int, budget: int, has_widths: bool
) -> list[float]:
    """The places of the windows to climb: 1, then `start`, then ever longer windows.

    Half of the budget may go to the climbs, which the windows share with any widths.
    A very small budget stays with short windows.
    """
    rungs = max(budget // (4 if has_widths else 2), 1)
    ratio = _MIN_RATIO
    if budget > _SMALL_BUDGET:
        ratio = min(max(longest ** (1 / rungs), _MIN_RATIO), _MAX_RATIO)
    ideals = [math.log(start) + n * math.log(ratio) for n in range(_MAX_RUNGS)]
    nearest = [line.nearest(ideal) for ideal in [math.log(1), *ideals]]
    places = list(dict.fromkeys(nearest))
    return places[: rungs + 1] if has_widths else places


def _best_first(trials: Trials, lines: Sequence[_Line]) -> list[_Line]:
    """The lines that have a ranked candidate, in the order of their best scores."""
    ordered = []
    for name in trials.ranked():
        for line in lines:
            if name in line.places and line not in ordered:
                ordered.append(line)
    return ordered


def _accurate_widths(points: Sequence[Point]) -> list[float]:
    """The widths that the run's tracker, if it has one, can give with a small error."""
    if not points[-1].tracked.averages:
        return []
    widths = []
    for width in _WIDTHS:
        if _fitting.fit(points, "sigma_rel", width).error <= _mixing.ROUGH:
            widths.append(width)
    return widths


def _stored_averages(point: Point) -> Iterator[str]:
    """The averages that the optimizer kept of these weights, apart from a tracker's."""
    tracked = {f"power_{float(width)!r}" for width in point.tracked.averages}
    stored = set(_averages.names(point.checkpoint.leaves.values()))
    for name in sorted(stored - tracked):
        with contextlib.suppress(ValueError):  # It follows no weights that are here.
            _, leaves = point.source(name)
            if leaves.keys() & point.weights.keys():
                yield name


def soup(trials: Trials) -> None:
    """The greedy soup of Wortsman et al. (arXiv:2203.05482)."""
    count = len(trials.points)
    if trials.left < count:
        raise ValueError(
            f"A soup scores each of its {count} inputs first, and `budget` is "
            f"{trials.left}. Leave the budget out, or raise it."
        )

    def mean_of(members: Container[int]) -> _Candidate:
        return "weights", [1 if index in members else 0 for index in range(count)]

    singles = [mean_of([index]) for index in range(count)]
    index_of = {_name(*single): index for index, single in enumerate(singles)}
    _try(trials, singles)
    best_first = [index_of[name] for name in trials.ranked()]
    members = best_first[:1]
    for index in best_first[1:]:
        candidate = mean_of([*members, index])
        _try(trials, [candidate])
        if trials.ranked()[0] == _name(*candidate):
            members.append(index)


def interpolate(trials: Trials) -> None:
    """The best mix of two models, as in WiSE-FT (arXiv:2109.01903)."""
    if len(trials.points) != 2 or trials.left < 2:
        raise ValueError(
            "An interpolation takes two inputs and a budget of at least 2; got "
            f"{len(trials.points)} and {trials.left}. Name two, or pick two with "
            "--select."
        )
    mixes = {float(n): [(_MIXES - n) / _MIXES, n / _MIXES] for n in range(_MIXES + 1)}
    line = _Line(trials, "weights", mixes)
    line.run([_MIXES, 0, _MIXES // 2])
    line.refine()


def given(trials: Trials, fits: Mapping[str, Fit]) -> None:
    """Tries the last checkpoint, then the user's candidates, which may include it."""
    if not isinstance(fits, Mapping):
        raise TypeError(f"`fits` must be a dict from a name to a Fit; got {fits!r}.")
    last = _fitting.fit(trials.points, "last", 1)
    last_terms = _mixing.resolve(trials.points, last).terms
    names_of_last = []
    for name, fit in fits.items():
        if _mixing.resolve(trials.points, fit).terms == last_terms:
            names_of_last.append(name)
    if LIVE in fits and LIVE not in names_of_last:
        raise ValueError(f"In `fits`, {LIVE!r} must be the last checkpoint. Rename it.")
    first_name = names_of_last[0] if names_of_last else LIVE
    candidates = {first_name: last, **fits}
    if len(candidates) > trials.left:
        raise ValueError(
            f"`fits` and the last checkpoint need {len(candidates)} evaluations, and "
            f"`budget` is {trials.left}. Raise it, or pass fewer."
        )
    trials.run(candidates)


def choose(
    name: str, fits: Mapping[str, Fit] | None, points: Sequence[Point]
) -> tuple[Callable[[Trials], None], int]:
    """The strategy that the user asks for, and its default budget."""
    known = {"window": window, "soup": soup, "interpolate": interpolate}
    if name not in known or (fits is not None and name != "window"):
        raise ValueError(
            f"`strategy` must be one of {', '.join(known)}, and does not go with "
            f"`fits`; got {name!r}."
        )
    if fits is not None:
        return lambda trials: given(trials, fits), BUDGET
    if name == "window" and _is_a_list_without_steps(points):
        _messages.warn(
            "The names of these inputs hold no steps, and a window search goes by "
            "their order. If they are separate fine-tunes, pass --strategy=soup."
        )
    if name == "soup":  # It scores each input alone, then adds all but the best.
        return soup, 2 * len(points) - 1
    return known[name], BUDGET


def _is_a_list_without_steps(points: Sequence[Point]) -> bool:
    """Whether the user listed several inputs, and nothing else shows their order."""
    is_list = [point.step for point in points] == list(range(1, len(points) + 1))
    if len(points) == 1 or not is_list or points[0].has_known_order:
        return False
    steps = _discovery.steps_of([point.checkpoint.path for point in points]) or ()
    return len(set(steps)) < len(points)

"""Strategies. Each only proposes candidates, and sees how they rank."""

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

BUDGET = 12
_WIDTHS = tuple(n / 100 for n in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 25))
_COARSE_WIDTHS = (0.02, 0.04, 0.08, 0.16, 0.25)
_MIXES = 20  # An interpolation goes in steps of one over this.
_GOLDEN = 0.382  # How far into a gap the next try goes, from the best so far.


def _name(target: str, value: Any) -> str:
    """The flag of `optax-ema average` that gives this candidate, without its "--"."""
    shown = ",".join(f"{x:g}" for x in value) if target == "weights" else value
    return f"{target}={shown}"


def _try(trials: Trials, candidates: Iterable[tuple[str, Any]]) -> None:
    fits = {}
    for candidate in candidates:
        if not trials.is_tried(name := _name(*candidate)):
            fits[name] = _fitting.fit(trials.points, *candidate)
            fits[name].name = name
    trials.run(fits)


class _Line:
    """Candidates that lie in order, along which the score should have one minimum.

    Args:
      trials: The search.
      target: The argument of `Run.fit` that they differ in.
      values: Its value for each candidate, by the candidate's position on the line.
    """

    def __init__(
        self, trials: Trials, target: str, values: Mapping[float, Any]
    ) -> None:
        self._trials, self._target, self._values = trials, target, values
        self.positions = {_name(target, x): place for place, x in values.items()}

    def run(self, places: Iterable[float]) -> None:
        _try(self._trials, [(self._target, self._values[x]) for x in places])

    def nearest(self, ideal: float, places: Iterable[float] | None = None) -> float:
        return min(
            self._values if places is None else places, key=lambda x: abs(x - ideal)
        )

    def climb(self, places: Sequence[float]) -> None:
        """Tries these in order until they get worse; twice, if the budget allows."""
        trials, names = self._trials, {x: name for name, x in self.positions.items()}
        for end in range(trials.width, len(places) + trials.width, trials.width):
            self.run(places[:end])
            tried = [names[x] for x in places[:end]]
            if trials.points[-1].saves:  # Then longer windows outlast a deleted step.
                tried = [x for x in tried if not trials.is_skipped(x)]
            best = trials.ranked({LIVE, *tried})[:1]
            misses = len(
                list(itertools.takewhile(lambda x, y=best: [x] != y, tried[::-1]))
            )
            patience = 2 if trials.left > 4 else 1
            # Otherwise every longer window has the input that a skipped one failed on.
            if (
                misses >= patience
                or not trials.left
                or any(map(trials.is_skipped, tried))
            ):
                return

    def refine(self) -> None:
        """Narrows the gaps beside the best, until both its neighbours are scored."""
        trials = self._trials
        while trials.left and (ranked := trials.ranked(self.positions)):
            best, chosen = self.positions[ranked[0]], []
            tried = [x for name, x in self.positions.items() if trials.is_tried(name)]
            low = max((x for x in tried if x < best), default=-math.inf)
            high = min((x for x in tried if x > best), default=math.inf)
            free = [x for x in self._values if low < x < high and x != best]
            while len(chosen) < min(trials.width, len(free)):
                chosen.append(self._split({low, best, high, *chosen}, best, free))
            if not chosen:
                return
            self.run(chosen)

    def _split(
        self, marks: Iterable[float], best: float, free: Sequence[float]
    ) -> float:
        """The free place that best divides the widest gap between `marks`."""
        gaps = []
        for low, high in itertools.pairwise(sorted(marks)):
            if inside := [x for x in free if low < x < high]:
                low, high = max(low, min(self._values)), min(high, max(self._values))
                share = _GOLDEN if low == best else 1 - _GOLDEN if high == best else 0.5
                gaps.append(
                    (
                        round(low - high, 9),
                        self.nearest(low + share * (high - low), inside),
                    )
                )
        return min(gaps)[1]


def _followed(trials: Trials) -> dict[int, int]:
    """In a followed run, the best window in the record at each step up to this one."""
    saves = trials.points[-1].saves
    if not (trials.record and saves):
        return {}
    return {
        step: int(best.name.removeprefix("last="))
        for step, (_, best) in trials.record.curve(trials.mode, saves).items()
        if best.name.startswith("last=") and step <= trials.points[-1].step
    }


def window(trials: Trials) -> None:
    """Means of the last k checkpoints, and a tracker's widths."""
    points, budget, followed = trials.points, trials.left, _followed(trials)
    recorded = followed.pop(points[-1].step, None)
    start = next(reversed(followed.values()), 1)
    sizes = points[-1].windows(points) or [1]
    windows = _Line(trials, "last", {math.log(k): k for k in sizes})
    widths = [
        x for x in _WIDTHS if points[-1].tracked.averages and _is_accurate(points, x)
    ]
    lines = [windows, _Line(trials, "sigma_rel", {math.log(x): x for x in widths})]
    # Half of the budget may go to the climb. A very small one stays with short windows.
    rungs = max(budget // (4 if widths else 2), 1)
    ratio = min(max(sizes[-1] ** (1 / rungs), 2), 4) if budget > 3 else 2
    ideals = [0, *(math.log(start) + n * math.log(ratio) for n in range(40))]
    places = list(dict.fromkeys(map(windows.nearest, ideals)))
    stored = [("ema", name) for name in _stored_averages(points[-1])]
    if stored:
        _try(trials, [("last", 1), *stored])
    windows.climb(places[: rungs + 1] if widths else places)
    lines[1].climb([math.log(x) for x in widths if x in _COARSE_WIDTHS])
    ranked = trials.ranked()
    for line in dict.fromkeys(
        x for name in ranked for x in lines if name in x.positions
    ):
        if line is windows or trials.ranked({LIVE, *line.positions})[0] != LIVE:
            line.refine()
    if recorded in sizes and not trials.is_tried(name := _name("last", recorded)):
        (fit := _fitting.fit(points, "last", recorded)).name = name
        trials.recall(fit)


def _is_accurate(points: Sequence[Point], width: float) -> bool:
    return _fitting.fit(points, "sigma_rel", width).error <= _mixing.ROUGH


def _stored_averages(point: Point) -> Iterator[str]:
    """The averages that the optimizer kept of these weights, apart from a tracker's."""
    tracked = {f"power_{float(width)!r}" for width in point.tracked.averages}
    for name in sorted(
        set(_averages.names(point.checkpoint.leaves.values())) - tracked
    ):
        with contextlib.suppress(ValueError):  # It follows no weights that are here.
            if point.source(name)[1].keys() & point.weights.keys():
                yield name


def soup(trials: Trials) -> None:
    """The greedy soup of Wortsman et al. (arXiv:2203.05482)."""
    count = len(trials.points)
    if trials.left < count:
        raise ValueError(
            f"A soup scores each of its {count} inputs first, and `budget` is "
            f"{trials.left}. Leave the budget out, or raise it."
        )

    def mix(members: Container[int]) -> tuple[str, list[int]]:
        return "weights", [int(n in members) for n in range(count)]

    alone = {_name(*mix([n])): n for n in range(count)}
    _try(trials, [mix([n]) for n in range(count)])
    order = [alone[name] for name in trials.ranked()]
    members = order[:1]
    for n in order[1:]:
        _try(trials, [candidate := mix([*members, n])])
        if trials.ranked()[0] == _name(*candidate):
            members.append(n)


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
    """The user's candidates after the last checkpoint, which may be among them."""
    if not isinstance(fits, Mapping):
        raise TypeError(f"`fits` must be a dict from a name to a Fit; got {fits!r}.")
    last = _fitting.fit(trials.points, "last", 1)
    terms = _mixing.resolve(trials.points, last).terms
    same = [
        k for k, x in fits.items() if _mixing.resolve(trials.points, x).terms == terms
    ]
    if LIVE in fits and LIVE not in same:
        raise ValueError(f"In `fits`, {LIVE!r} must be the last checkpoint. Rename it.")
    candidates = {(*same, LIVE)[0]: last, **fits}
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
    paths = [point.checkpoint.path for point in points]
    steps = _discovery.steps_of(paths) or ()
    is_list = [point.step for point in points] == list(range(1, len(points) + 1))
    has_steps = points[0].has_known_order
    is_unnamed = len(set(steps)) < len(paths) > 1 and not has_steps
    if name == "window" and is_list and is_unnamed:
        _messages.warn(
            "The names of these inputs hold no steps, and a window search goes by "
            "their order. If they are separate fine-tunes, pass --strategy=soup."
        )
    return known[name], 2 * len(points) - 1 if name == "soup" else BUDGET

"""What every search shares: the scores, the budget and the record."""

import contextlib
import copy
import math
import numbers
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from optax_ema_ext._checkpoints.engine._executor import NotFinite
from optax_ema_ext._checkpoints.outputs._exporting import Export
from optax_ema_ext._checkpoints.rules._order import MixedBranches
from optax_ema_ext._checkpoints.runs import _mixing
from optax_ema_ext._checkpoints.runs._mixing import Recipe
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.runs._solver import Fit
from optax_ema_ext._checkpoints.search import _record
from optax_ema_ext._checkpoints.search._record import Record, Row
from optax_ema_ext._checkpoints.search._scores import Score
from optax_ema_ext._util import _messages

# Why a candidate is skipped. A missing file is an input that the trainer has deleted.
SKIPS = NotFinite, MixedBranches, FileNotFoundError
Outcome = Score | Exception
# Scores some candidates, and passes each outcome on as soon as it is known.
Scorer = Callable[[Sequence[Recipe], "Trials"], None]


class _Fields(NamedTuple):
    fit: Fit
    name: str
    score: float
    scores: dict[str, float]


class Search(_Fields):
    """What `Run.search` and `Run.search_files` return. It prints as a table.

    Attributes:
      fit: The best average, for `reconstruct_all` or `export`.
      name: Its name, which says how to get it again, such as "last=6".
      score: Its score.
      scores: The score of each average by name, in the order tried.
      label: The name under which the scores were read.
      export: If `search_files` wrote the best average, the account of that.

    Examples:
      >>> run = oe.posthoc.load("ckpts")
      >>> found = run.search(lambda params: abs(params["w"][0] - 340))
      >>> found.name, found.score, run.export(found.fit, "best").averaged
      ('last=2', 10.0, ['w'])
    """

    label: str = "score"
    export: Export | None = None

    def _replace(self, **fields: Any) -> "Search":  # pyright: ignore[reportIncompatibleMethodOverride]
        changed = super()._replace(**fields)
        vars(changed).update(vars(self))
        return changed

    def __repr__(self) -> str:
        rows = [("average", self.label, "")]
        for name, score in self.scores.items():
            mark = "best" if name == self.name else ""
            rows.append((name, f"{score:.7g}", mark))
        return "\n".join(_messages.table(rows, "<><"))


def check(mode: str, budget: int, jobs: int) -> None:
    """Raises if one of these arguments of a search is invalid."""
    if mode not in ("min", "max"):
        raise ValueError(f"`mode` must be 'min' or 'max'; got {mode!r}.")
    for name, count in (("budget", budget), ("jobs", jobs)):
        if not isinstance(count, numbers.Integral) or count < 1:
            raise ValueError(
                f"`{name}` must be a whole number, at least 1; got {count!r}."
            )


class Trials:
    """The candidates that have been tried. Threads may report their outcomes.

    Attributes:
      points: The run.
      mode: Whether the best score is the "min" or the "max".
      width: How many candidates can be scored at once.
      record: Where scores are kept, if anywhere.
      report: Called with each name and score as it arrives.
      agree: In a job of several processes, gives them all the number of process 0.
    """

    def __init__(
        self,
        points: Sequence[Point],
        scorer: Scorer,
        mode: str,
        budget: int,
        width: int = 1,
    ) -> None:
        check(mode, budget, width)
        self.points = points
        self.mode = mode
        self.width = width
        self._scorer = scorer
        self._budget = budget
        self._sign = 1 if mode == "min" else -1
        self.record: Record | None = None
        self.report: Callable[[str, float], object] | None = None
        self.agree: Callable[[float], float] = float
        self._fits: dict[str, Fit] = {}  # In the order proposed, which settles ties.
        self._scores: dict[str, Score] = {}
        self._skipped: dict[str, Exception] = {}
        self._lock = threading.Lock()

    @property
    def left(self) -> int:
        """How many more evaluations the budget allows. A recorded score counts too."""
        return self._budget - len(self._scores)

    def is_tried(self, name: str) -> bool:
        return name in self._fits

    def is_skipped(self, name: str) -> bool:
        return name in self._skipped

    def ranked(self, names: Container[str] | None = None) -> list[str]:
        """The candidates in `names`, or all, from best to worst. NaN has no rank."""
        scores = self._values()
        valid = [name for name, score in scores.items() if not math.isnan(score)]
        if names is not None:
            valid = [name for name in valid if name in names]
        return sorted(valid, key=lambda name: self._sign * scores[name])

    def _values(self) -> dict[str, float]:
        """The score of each candidate that has one, in the order proposed."""
        names = list(self._fits)  # A copy, since threads share the dict.
        return {x: self._scores[x].value for x in names if x in self._scores}

    def run(self, fits: Mapping[str, Fit]) -> None:
        """Scores the fits that have not been tried, as far as the budget allows."""
        untried = [name for name in fits if name not in self._fits]
        names = untried[: self.left]
        self._fits |= {name: fits[name] for name in names}
        due = []
        for name in names:
            fit = copy.copy(fits[name])
            fit.name = name
            recipe = _mixing.resolve(self.points, fit)
            recorded = self._recorded_score(recipe)
            if recorded is None:
                due.append(recipe)
            else:
                self._keep(name, recorded)
        self._scorer(due, self)
        # Every strategy begins with the candidate that the others are compared to.
        baseline = next(iter(self._fits))
        if baseline in self._skipped:
            raise self._skipped[baseline]

    def _recorded_score(self, recipe: Recipe) -> Score | None:
        """A candidate's score in the record. In a job, process 0's record counts."""
        try:
            score = self.record.find(recipe) if self.record else None
        except SKIPS:
            score = None  # Building the candidate fails too, and says why.
        is_recorded = self.agree(score is not None)
        if not is_recorded:
            return None
        if score is None:  # The value comes from process 0.
            score = Score(0, "score", {})
        return score._replace(value=self.agree(score.value))

    def recall(self, fit: Fit) -> None:
        """Adds a candidate if its score is in the record, whatever the budget."""
        with contextlib.suppress(*SKIPS):
            if self.record and self.record.find(_mixing.resolve(self.points, fit)):
                self._budget += 1
                self.run({fit.name: fit})

    def note(self, recipe: Recipe, outcome: Outcome) -> None:
        """Takes the outcome of one candidate."""
        with self._lock:
            if isinstance(outcome, Exception):
                self._skipped[recipe.name] = outcome
                return
            outcome = outcome._replace(value=self.agree(outcome.value))
            if self.record:
                self.record.add(self.row(recipe, outcome))
            self._keep(recipe.name, outcome)

    def row(self, recipe: Recipe, score: Score) -> Row:
        """The record's line for a score."""
        newest = self.points[-1]
        inputs = _record.inputs_of(recipe)
        return Row(newest.step, recipe.name, score, inputs, newest.save_hash)

    def score_of(self, name: str) -> Score:
        return self._scores[name]

    def _keep(self, name: str, score: Score) -> None:
        self._scores[name] = score
        if self.report:
            self.report(name, score.value)

    def result(self) -> Search:
        """The best candidate, and all scores. It warns of skips and of equal scores."""
        if self._skipped:
            causes = list(dict.fromkeys(map(str, self._skipped.values())))
            names = ", ".join(map(str, self._skipped))
            _messages.warn(f"The search skipped {names}. {' '.join(causes[:2])}")
        ranked = self.ranked()
        if not ranked:
            raise ValueError("The evaluation gave NaN for every average.")
        scores = self._values()
        if len(scores) > 1 and len(set(scores.values())) == 1:
            _messages.warn(
                f"All {len(scores)} scores are equal, so the evaluation may have "
                "ignored the average that it was given."
            )
        best = ranked[0]
        result = Search(self._fits[best], best, scores[best], scores)
        result.label = self._scores[best].label
        return result

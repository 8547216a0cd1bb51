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

# Why a candidate is skipped. The last means that the trainer has deleted an input.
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
        rows = [
            (k, f"{x:.7g}", "best" * (k == self.name)) for k, x in self.scores.items()
        ]
        return "\n".join(_messages.table([("average", self.label, ""), *rows], "<><"))


def check(mode: str, budget: int, jobs: int) -> None:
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
        self.points, self.mode, self.width = points, mode, width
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
        """How many more evaluations the budget allows. A recorded one counts too."""
        return self._budget - len(self._scores)

    def is_tried(self, name: str) -> bool:
        return name in self._fits

    def is_skipped(self, name: str) -> bool:
        return name in self._skipped

    def ranked(self, names: Container[str] | None = None) -> list[str]:
        """These candidates or all, from best to worst. NaN has no rank."""
        scores = {
            k: self._scores[k].value for k in list(self._fits) if k in self._scores
        }
        valid = [
            k
            for k, x in scores.items()
            if not math.isnan(x) and (names is None or k in names)
        ]
        return sorted(valid, key=lambda name: self._sign * scores[name])

    def run(self, fits: Mapping[str, Fit]) -> None:
        """Scores the new ones among these, as far as the budget allows."""
        names, due = [x for x in fits if x not in self._fits][: self.left], []
        self._fits |= {name: fits[name] for name in names}
        for name in names:
            (fit := copy.copy(fits[name])).name = name
            recipe = _mixing.resolve(self.points, fit)
            try:
                known = self.record and self.record.find(recipe)
            except SKIPS:
                known = None  # Building it fails too, and says why.
            if self.agree(bool(known)):
                known = known or Score(0, "score", {})
                self._keep(name, known._replace(value=self.agree(known.value)))
            else:
                due.append(recipe)
        self._scorer(due, self)
        if error := self._skipped.get(next(iter(self._fits))):
            raise error  # Every strategy begins with what the others are compared to.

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
        if self._skipped:
            causes = " ".join(list(dict.fromkeys(map(str, self._skipped.values())))[:2])
            _messages.warn(
                f"The search skipped {', '.join(map(str, self._skipped))}. {causes}"
            )
        if not (ranked := self.ranked()):
            raise ValueError("The evaluation gave NaN for every average.")
        scores = {k: self._scores[k].value for k in self._fits if k in self._scores}
        if len(scores) > 1 and len(set(scores.values())) == 1:
            _messages.warn(
                f"All {len(scores)} scores are equal, so the evaluation may have "
                "ignored the average that it was given."
            )
        found = Search(self._fits[ranked[0]], ranked[0], scores[ranked[0]], scores)
        found.label = self._scores[ranked[0]].label
        return found

"""Puts a search together, for averages in memory and for written ones."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from etils import epath

from optax_ema_ext._checkpoints import formats
from optax_ema_ext._checkpoints.engine._executor import Progress
from optax_ema_ext._checkpoints.outputs import _exporting
from optax_ema_ext._checkpoints.outputs._exporting import Form
from optax_ema_ext._checkpoints.rules import _discovery
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.runs import _fitting, _mixing
from optax_ema_ext._checkpoints.runs._mixing import Recipe
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.search import _record, _scores, _strategies
from optax_ema_ext._checkpoints.search._evaluation import Command, Task
from optax_ema_ext._checkpoints.search._plot import Plot
from optax_ema_ext._checkpoints.search._record import Record
from optax_ema_ext._checkpoints.search._scores import Score
from optax_ema_ext._checkpoints.search._trials import SKIPS, Outcome, Search, Trials
from optax_ema_ext._checkpoints.search._written import Written
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._storage import Location
from optax_ema_ext._checkpoints.storage._team import Team

if TYPE_CHECKING:
    from optax_ema_ext._checkpoints.outputs._rebuilding import Builder

_FUNCTION = "a Python function"


class Request(NamedTuple):
    """The arguments that both kinds of search take.

    Attributes:
      afterwards: Sees the outcome of a search for a window.
    """

    strategy: Callable[[Trials], None]
    mode: str
    budget: int
    score: str | None = None
    record: Location | None = None
    plot: Location | None = None
    afterwards: Callable[[Trials, Search], None] | None = None


class Evaluation(NamedTuple):
    """How written candidates are scored; see `Run.search_files`.

    Attributes:
      is_logged: Whether each line that a command prints gets the time and the step.
    """

    evaluate: str | Callable[[str], Any]
    score: str | None
    pattern: str | None
    jobs: int
    is_logged: bool = False

    def scorer(self) -> Callable[[Task], Score]:
        """What scores one candidate. It raises if the arguments could never work."""
        evaluate = self.evaluate
        if isinstance(evaluate, str):
            is_parallel = self.jobs > 1
            return Command(
                evaluate, self.score, self.pattern, is_parallel, self.is_logged
            )
        if self.pattern is not None:
            raise ValueError(
                "`score_pattern` reads what a command prints, and `evaluate` is a "
                "function. Return the number from it."
            )
        return lambda task: _call(evaluate, task.path, self.score)


def setup_of_run(
    run: epath.Path, options: Options, score: str | None
) -> dict[str, Any]:
    """What the scores in any record depend on."""
    return {
        "run": str(run),
        "--score": score,
        "--root": options.root,
        "--include": options.include,
        "--exclude": options.exclude,
    }


def setup_of_files(
    evaluation: Evaluation, form: Form, output: epath.Path
) -> dict[str, Any]:
    """What the scores of written candidates depend on, beside `setup_of_run`."""
    is_command = isinstance(evaluation.evaluate, str)
    dtype = _exporting.checked_dtype(form.dtype)
    is_file = formats.by_suffix(output) is not None
    return {
        "evaluation": evaluation.evaluate if is_command else _FUNCTION,
        "--score_pattern": evaluation.pattern,
        "--dtype": None if dtype is None else dtype.name,
        "--drop_in": form.drop_in,
        "--optimizer": form.optimizer,
        "output's format": output.suffix.lower() if is_file else "a folder",
    }


def _open_record(
    points: Sequence[Point],
    inputs: Sequence[epath.Path],
    request: Request,
    setup: Mapping[str, Any],
) -> Record | None:
    """Opens the record, if the user named one, with the run added to `setup`."""
    if request.record is None:
        return None
    is_listed = inputs[0] in (x.checkpoint.path for x in points)
    run = inputs[0].parent if is_listed else inputs[0]
    of_run = setup_of_run(run, points[-1].options, request.score)
    return Record(request.record, {**of_run, **setup}, points[-1].saves)


def _conclude(
    trials: Trials, request: Request, result: Search, plot: Plot | None
) -> None:
    """Shows the result to the request's `afterwards`, and draws the plot."""
    if request.afterwards and request.strategy is _strategies.window:
        request.afterwards(trials, result)
    if plot:
        plot.search(result)


def _call(evaluate: Callable[[Any], Any], average: Any, name: str | None) -> Score:
    """Calls the user's function, and reads the score `name` from what it returns."""
    try:
        return _scores.from_value(evaluate(average), name)
    except StopIteration as error:  # It would silently end a loop over candidates.
        raise RuntimeError(
            "`evaluate` raised StopIteration, as an exhausted dataset does. Make a new "
            "iterator for each call."
        ) from error


def _built(builder: "Builder", recipes: Sequence[Recipe]) -> Iterator[Any]:
    """Each average, or the error for which it is skipped.

    A deleted input fails its whole pass, so the rest are then built one at a time.
    """
    count = 0
    try:
        for average in builder.build(recipes, is_scored=True):
            count += 1
            yield average
            del average  # Frees its memory before the next average is built.
    except SKIPS as error:
        if len(recipes) == 1:
            yield error
        else:
            for recipe in recipes[count:]:
                yield from _built(builder, [recipe])


def in_memory(
    points: Sequence[Point],
    inputs: Sequence[epath.Path],
    builder: "Builder",
    evaluate: Callable[[Any], Any],
    request: Request,
) -> Search:
    """A search over averages that are built in memory; see `Run.search`."""

    def outcome_of(average: Any) -> Outcome:
        if isinstance(average, SKIPS):
            return average
        return _call(evaluate, average, request.score)

    def scorer(recipes: Sequence[Recipe], trials: Trials) -> None:
        # Unlike a loop's variable, `map` holds no average while the next is built.
        outcomes = map(outcome_of, _built(builder, recipes))
        for recipe, outcome in zip(recipes, outcomes, strict=True):
            trials.note(recipe, outcome)

    def open_record() -> None:
        if request.record is not None:
            form = _record.digest(builder.form)
            setup = {"evaluation": _FUNCTION, "`like` or `rename`": form}
            trials.record = _open_record(points, inputs, request, setup)

    trials = Trials(points, scorer, request.mode, request.budget)
    team = Team(builder.is_shared)
    plot = None
    if request.plot is not None and team.index == 0:
        plot = Plot(request.plot)
    if builder.is_shared:
        # All processes must take the same turns, even if their scores differ.
        trials.agree = lambda number: team.gather(float(number))[0]
    team.first(open_record)
    request.strategy(trials)
    result = trials.result()
    _conclude(trials, request, result, plot)
    return result


class OverFiles:
    """A search over written averages; see `Run.search_files` for the arguments.

    Candidates have the name of `beside`, and are written next to it. By default they go
    in the temporary folder.
    """

    def __init__(
        self,
        points: Sequence[Point],
        inputs: Sequence[epath.Path],
        evaluation: Evaluation,
        request: Request,
        form: Form,
        progress: Progress | None,
        beside: epath.Path | None,
    ) -> None:
        self._points = points
        self._inputs = inputs
        self._request = request
        self._form = form
        self._path = beside or _storage.locate(tempfile.gettempdir()) / "average"
        self._live: Point | None = None  # A copy of the newest checkpoint.
        self.written = Written(self._prepare, evaluation.scorer(), self._path, progress)
        self.trials = Trials(
            points, self.written, request.mode, request.budget, evaluation.jobs
        )
        self._setup = setup_of_files(evaluation, form, self._path)

    def _prepare(self, recipe: Recipe, path: epath.Path) -> _exporting.Job:
        """Plans a candidate's export, with any copy of the newest checkpoint."""
        inputs = list(self._inputs)
        if self._live:
            inputs.append(self._live.checkpoint.path.parent)
            if recipe.last.step == self._live.step and not recipe.ema:
                recipe = recipe._replace(last=self._live, live=None)
        export = _exporting.Request(path, self._form, is_scored=True)
        return _exporting.job(self._points, inputs, recipe, export)

    def _copy_newest(self) -> None:
        """Copies the newest checkpoint, which every drop-in candidate is made from.

        The trainer may delete the original before the last candidate is written.
        """
        points = self.trials.points
        recipe = _mixing.resolve(points, _fitting.fit(points, "last", 1))
        path = self.written.new_path()
        export = _exporting.Request(path, Form(drop_in=True))
        job = _exporting.job(points, self._inputs, recipe, export)
        job.write(self.written.progress)
        copied = _discovery.single(path / points[-1].checkpoint.path.name)
        self._live = Point(points[-1].step, copied, points[-1].options)

    def choose(self) -> Search:
        """Scores the candidates. Call it inside the block of `written`."""
        if self._form.drop_in and self._points[-1].saves:
            self._copy_newest()
        self._request.strategy(self.trials)
        return self.trials.result()

    def run(self, is_published: bool, overwrite: bool) -> Search:
        """The whole search. It first checks all that could fail after hours."""
        points = self._points
        request = self._request
        if request.strategy in (_strategies.soup, _strategies.interpolate):
            fit = _fitting.mean(points, "")
        else:
            fit = _fitting.fit(points, "last", 1)
        first = self._prepare(_mixing.resolve(points, fit), self._path)
        if is_published:
            dataclasses.replace(first.destination, overwrite=overwrite).check()
        plot = None if request.plot is None else Plot(request.plot)
        self.trials.record = _open_record(points, self._inputs, request, self._setup)
        with self.written:
            result = self.choose()
            if is_published:
                recipe = _mixing.resolve(points, result.fit)
                result.export = self.written.publish(recipe, overwrite)
        _conclude(self.trials, request, result, plot)
        return result

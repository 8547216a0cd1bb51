"""Puts a search together, for averages in memory and for written ones."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from etils import epath

from optax_ema_ext._io import _storage
from optax_ema_ext._io._storage import Location
from optax_ema_ext._io._team import Team
from optax_ema_ext._io.engine._executor import Progress
from optax_ema_ext._io.inputs import _discovery
from optax_ema_ext.posthoc import _exporting, _fitting, _mixing
from optax_ema_ext.posthoc._history import _windows
from optax_ema_ext.posthoc._mixing import Recipe
from optax_ema_ext.posthoc._searching import _plot, _record, _scores, _strategies
from optax_ema_ext.posthoc._searching._evaluation import Command
from optax_ema_ext.posthoc._searching._record import Record
from optax_ema_ext.posthoc._searching._scores import Score
from optax_ema_ext.posthoc._searching._trials import SKIPS, Search, Trials
from optax_ema_ext.posthoc._searching._written import Written
from optax_ema_ext.posthoc._series._points import Point

if TYPE_CHECKING:
    from optax_ema_ext.posthoc._rebuilding import Builder

_FUNCTION = "a Python function"


class Request(NamedTuple):
    """The arguments that both kinds of search take."""

    strategy: Callable[[Trials], None]
    mode: str
    budget: int
    score: str | None = None
    record: Location | None = None
    plot: Location | None = None


def _setup(
    points: Sequence[Point], inputs: Sequence[epath.Path], request: Request, **form: Any
) -> dict[str, Any]:
    """What a record's scores depend on."""
    options = points[-1].options
    is_listed = inputs[0] in (x.checkpoint.path for x in points)
    return {
        "run": str(inputs[0].parent if is_listed else inputs[0]),
        "--score": request.score,
        "--root": options.root,
        "--include": options.include,
        "--exclude": options.exclude,
        **form,
    }


def _call(evaluate: Callable[[Any], Any], average: Any, name: str | None) -> Score:
    try:
        return _scores.from_value(evaluate(average), name)
    except StopIteration as error:  # It would silently end a loop over candidates.
        raise RuntimeError(
            "`evaluate` raised StopIteration, as an exhausted dataset does. Make a new "
            "iterator for each call."
        ) from error


def _built(builder: "Builder", recipes: Sequence[Recipe]) -> Iterator[Any]:
    """Each average, or why it is skipped. A deleted input fails its whole pass."""
    count = 0
    try:
        for average in builder.build(recipes, is_scored=True):
            count += 1
            yield average
            del average
    except FileNotFoundError as error:
        if len(recipes) == 1:
            yield error
        for recipe in recipes[count:] if len(recipes) > 1 else ():
            yield from _built(builder, [recipe])


def in_memory(
    points: Sequence[Point],
    inputs: Sequence[epath.Path],
    builder: "Builder",
    evaluate: Callable[[Any], Any],
    request: Request,
) -> Search:
    """See `Run.search`."""

    def outcome(average: Any) -> Any:
        return (
            average
            if isinstance(average, SKIPS)
            else _call(evaluate, average, request.score)
        )

    def scorer(recipes: Sequence[Recipe], trials: Trials) -> None:
        for recipe, found in zip(
            recipes, map(outcome, _built(builder, recipes)), strict=True
        ):
            trials.note(recipe, found)

    def open_record() -> None:
        if request.record is not None:
            form = {
                "evaluation": _FUNCTION,
                "`like` or `rename`": _record.digest(builder.form),
            }
            trials.record = Record(
                request.record, _setup(points, inputs, request, **form)
            )

    trials = Trials(points, scorer, request.mode, request.budget)
    team = Team(builder.is_shared)
    has_plot = request.plot is not None and team.index == 0
    plot = _plot.Plot(request.plot or "") if has_plot else None
    if builder.is_shared:  # All must take the same turns, even if their scores differ.
        trials.agree = lambda x: team.gather(float(x))[0]
    team.first(open_record)
    request.strategy(trials)
    found = trials.result()
    if plot:
        plot.search(found)
    return found


class OverFiles:
    """A search over written averages; see `Run.search_files` for the arguments.

    Without an output, candidates are written `beside` a path, or in the temporary
    folder. Making this object checks all that could otherwise fail after hours of
    evaluation.
    """

    def __init__(
        self,
        points: Sequence[Point],
        inputs: Sequence[epath.Path],
        evaluate: str | Callable[[str], Any],
        output: Location | None,
        request: Request,
        *,
        jobs: int,
        overwrite: bool,
        progress: Progress | None,
        beside: epath.Path | None = None,
        **form: Any,
    ) -> None:
        def prepare(recipe: Recipe, path: epath.Path) -> _exporting.Job:
            if (
                self._live
                and recipe.last.step == self._live.step
                and not recipe.fit._ema
            ):
                recipe = recipe._replace(last=self._live)
            own = [*inputs, *(x.checkpoint.path.parent for x in [self._live] if x)]
            return _exporting.job(
                points, own, recipe, path, False, is_scored=True, **form
            )

        def call(path: str, name: str, job: int) -> Score:
            return _call(evaluate, path, request.score)  # pyright: ignore[reportArgumentType]

        self._live: Point | None = None  # A copy of the newest checkpoint.
        self._inputs = inputs
        self._needs_copy = form["drop_in"] and _windows.has_history(points)
        is_command = isinstance(evaluate, str)
        score = Command(evaluate, request.score, jobs > 1) if is_command else call
        unused = beside or _storage.locate(tempfile.gettempdir()) / "average"
        path = unused if output is None else _exporting.locate(output)
        self.written = Written(prepare, score, path, progress)
        self.trials = Trials(points, self.written, request.mode, request.budget, jobs)
        self._request = request
        self._has_output = bool(output)
        self._overwrite = overwrite
        is_window = request.strategy not in (_strategies.soup, _strategies.interpolate)
        fit = (
            _fitting.fit(points, "last", 1) if is_window else _fitting.mean(points, "")
        )
        first = prepare(_mixing.resolve(points, fit), path)
        if output is not None:
            dataclasses.replace(first.destination, overwrite=overwrite).check()
        self._plot = None if request.plot is None else _plot.Plot(request.plot)
        if request.record is not None:
            contents = first.contents
            setup = {
                "evaluation": evaluate if is_command else _FUNCTION,
                "--dtype": None if contents.dtype is None else contents.dtype.name,
                "--drop_in": contents.drop_in,
                "--optimizer": contents.optimizer,
                "output's format": path.suffix.lower()
                if contents.is_file
                else "a folder",
            }
            self.trials.record = Record(
                request.record, _setup(points, inputs, request, **setup)
            )

    def _copy_newest(self) -> None:
        """The trainer may delete it before the last drop-in candidate is written."""
        points = self.trials.points
        recipe = _mixing.resolve(points, _fitting.fit(points, "last", 1))
        path = self.written.new_path()
        _exporting.job(points, self._inputs, recipe, path, False, drop_in=True).write(
            self.written.progress
        )
        copied = _discovery.single(path / points[-1].checkpoint.path.name)
        self._live = Point(points[-1].step, copied, points[-1].options)

    def run(self) -> Search:
        with self.written:
            if self._needs_copy:
                self._copy_newest()
            self._request.strategy(self.trials)
            found = self.trials.result()
            if self._has_output:
                recipe = _mixing.resolve(self.trials.points, found.fit)
                found.export = self.written.publish(recipe, self._overwrite)
        if self._plot:
            self._plot.search(found)
        return found

"""Searches a followed run at its newest step, and shows and keeps the results."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from etils import epath

from optax_ema_ext._checkpoints import _opening
from optax_ema_ext._checkpoints.following import _keeping
from optax_ema_ext._checkpoints.following._keeping import Keeper
from optax_ema_ext._checkpoints.following._tensorboard import Board
from optax_ema_ext._checkpoints.history import _best, _reading
from optax_ema_ext._checkpoints.history._updating import Writer
from optax_ema_ext._checkpoints.outputs._exporting import Form
from optax_ema_ext._checkpoints.runs import _mixing
from optax_ema_ext._checkpoints.runs._mixing import Recipe
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.search import _record, _running, _trials
from optax_ema_ext._checkpoints.search._plot import Plot
from optax_ema_ext._checkpoints.search._record import Record, Row
from optax_ema_ext._checkpoints.search._running import Evaluation, OverFiles, Request
from optax_ema_ext._checkpoints.search._trials import Search
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._storage import Location
from optax_ema_ext._util import _messages

OnScore = Callable[[int, str, dict[str, float]], object]
_PATIENCE = 4  # The seconds that a search has to end, once it is told to.


class Results(NamedTuple):
    """Where a follower's results go; see `follow`."""

    output: Location | None
    record: Location | None
    plot: Location | None
    tensorboard: Location | None
    on_score: OnScore | None
    report: Callable[[str], object]


class Scoring:
    """Runs one search at a time, in a thread, so that it never delays a checkpoint.

    Making this object checks the arguments. Use it in a `with` block, inside that of
    the writer.

    Attributes:
      error: Why the latest search failed, if it did.
    """

    _keeper: Keeper

    def __init__(
        self,
        writer: Writer,
        evaluation: Evaluation,
        request: Request,
        form: Form,
        results: Results,
    ) -> None:
        self._writer = writer
        self._evaluation = evaluation
        self._record = results.record or writer.path / "scores.jsonl"
        self._request = request
        self._form = form
        self._results = results
        self._output = _checked_output(writer, results)
        _trials.check(request.mode, request.budget, evaluation.jobs)
        form.check(self._output)
        evaluation.scorer()  # It raises if the evaluation could never work.
        self._board = None
        if results.tensorboard is not None:
            self._board = Board(results.tensorboard, writer.path)
        self._plot = None if results.plot is None else Plot(results.plot)
        self._search: OverFiles | None = None
        self._thread = threading.Thread()
        self._searched: str | None = None  # The newest mean at the latest search.
        self._is_stopped = False
        self._is_quiet = False  # Whether a failed search gives no warning.
        self.error: BaseException | None = None

    def __enter__(self) -> "Scoring":
        record = self._open_record()
        mode = self._request.mode
        self._keeper = Keeper(self._writer.folder, self._output, mode, record.rows)
        best = _record.best_of(record.rows, mode)
        if best and self._keeper.is_beaten_by(best.score.value):
            _messages.warn(
                f"The record's best score, {best.score.value:.7g} for {best.name} at "
                f"step {best.step}, is of a model that the follower does not hold. It "
                "keeps the best of those that it can still score."
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopped = True
        if self._search and self.is_running():
            self._search.written.stop()
            self._thread.join(_PATIENCE)

    def _open_record(self) -> Record:
        writer = self._writer
        setup = _running.setup_of_run(writer.run, writer.options, self._request.score)
        setup |= _running.setup_of_files(self._evaluation, self._form, self._output)
        return Record(self._record, setup, writer.manifest)

    @property
    def has_a_model(self) -> bool:
        return self._keeper.best is not None

    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait(self) -> None:
        if self.is_running():
            self._thread.join()

    def start_if_due(self) -> None:
        """Starts a search, if none is running and the newest mean has had none."""
        writer = self._writer
        newest = next(reversed(list(writer.manifest.means)), None)
        if self.is_running() or newest in (None, self._searched):
            return
        points = _reading.Reader(writer.run, writer.path, writer.options).points
        points = [x for x in points if x.step <= writer.manifest.last]
        if not points or points[-1].lasting.checkpoint.path.name != newest:
            return  # The trainer has just gone back.
        pin = contextlib.ExitStack()
        pin.enter_context(_reading.pin(points))  # Now, before the next step merges any.
        self._searched = newest
        self._thread = threading.Thread(
            target=self._run, args=(points, pin), daemon=True
        )
        self._thread.start()

    def finish(self) -> None:
        """Scores the last step, and tries once more if its search has failed."""
        self.wait()
        if self.error:
            self._searched = None
        self._is_quiet = True  # The caller reports a failure.
        self.start_if_due()
        self.wait()
        record = self._open_record()
        manifest = self._writer.manifest
        if not self.error:
            self._show(record)  # A rollback may have left nothing to score.
        scored = record.curve(self._request.mode, manifest).keys() & manifest.steps
        self._results.report(
            f"Of the history's {len(manifest.steps)} steps, {len(scored)} had a search."
        )
        if self._keeper.best:
            self._results.report(_best.describe(self._keeper.best, manifest))

    def _run(self, points: Sequence[Point], pin: contextlib.ExitStack) -> None:
        """The body of a search's thread. `pin` keeps its means until it ends."""
        self.error = None
        try:
            with pin:
                self._search_at(points)
        except BaseException as error:  # It may be the user's, and is passed on.
            self.error = error
            if not (self._is_stopped or self._is_quiet):
                _messages.warn(
                    f"The search at step {points[-1].step} failed, and following goes "
                    f"on. {explain(error)}"
                )

    def _search_at(self, points: Sequence[Point]) -> None:
        """Searches at the last of `points`, and keeps and shows the results."""
        search = OverFiles(
            points,
            [self._writer.run],
            self._evaluation,
            self._request,
            self._form,
            self._check_stopped,
            beside=self._keeper.beside,
        )
        self._search = search
        record = self._open_record()
        search.trials.record = record
        search.written.recording = functools.partial(self._recording, search)
        self._keeper.refresh(record.rows)
        try:
            with search.written:
                result = search.choose()
                self._keep_if_recalled(search, result)
        except BaseException:
            with contextlib.suppress(OSError, ValueError):  # The first error says more.
                self._keeper.tidy()
                self._show(record)
            raise
        self._keeper.tidy()
        self._results.report(
            f"At step {points[-1].step}, {result.name} is best, with the "
            f"{result.label} {result.score:.7g} against "
            f"{result.scores[_record.LIVE]:.7g} for the live weights."
        )
        self._show(record)

    @contextlib.contextmanager
    def _recording(self, search: OverFiles, recipe: Recipe, row: Row) -> Iterator[None]:
        """Surrounds the recording of a score: keeps a best, and calls `on_score`."""
        with self._keeping_if_better(search, recipe, row):
            yield
        if self._results.on_score:
            numbers = {**row.score.others, row.score.label: row.score.value}
            try:
                self._results.on_score(row.step, row.name, numbers)
            except Exception as error:  # A tracker that is down must not cost a model.
                _messages.warn(f"`on_score` failed, and the search goes on. {error!r}")

    @contextlib.contextmanager
    def _keeping_if_better(
        self, search: OverFiles, recipe: Recipe, row: Row
    ) -> Iterator[None]:
        """Surrounds the recording of a score, and keeps its model if it is the best."""
        if not self._keeper.is_beaten_by(row.score.value):
            yield
            return
        with self._keeper.taking(search.written.release(recipe), row):
            yield
        if self._keeper.best:
            self._results.report(
                f"Kept {row.name} at step {row.step} as the best so far, at "
                f"{self._keeper.best.path}."
            )

    def _keep_if_recalled(self, search: OverFiles, result: Search) -> None:
        """Keeps a best whose score came from the record, and so was not yet written."""
        recipe = _mixing.resolve(search.trials.points, result.fit)
        row = search.trials.row(recipe, search.trials.score_of(result.name))
        with self._keeping_if_better(search, recipe, row):
            pass

    def _show(self, record: Record) -> None:
        """Brings the plot and TensorBoard up to date with the record."""
        curve = record.curve(self._request.mode, self._writer.manifest)
        if self._plot and record.rows:
            self._plot.curve(curve, record.rows[-1].score.label)
        if self._board:
            self._board.show(curve)

    def _check_stopped(self, *_: int) -> None:
        """Serves as an export's `progress`, so that a stop cuts the export short."""
        if self._is_stopped:
            raise InterruptedError


def explain(error: BaseException) -> str:
    """An error as text. Ours are whole sentences, and any other gets its type."""
    return str(error) if isinstance(error, OSError | ValueError) else repr(error)


def _checked_output(writer: Writer, results: Results) -> epath.Path:
    """Where the best model goes. It raises if that overlaps another argument."""
    if results.output is None:
        return writer.path / "best"
    output = _storage.real(_opening.locate_output(results.output))
    _keeping.check_place(output, writer.run)
    others = {
        "--history": writer.path,
        "--record": results.record,
        "--plot": results.plot,
        "--tensorboard": results.tensorboard,
    }
    for flag, location in others.items():
        if location is None:
            continue
        path = _storage.real(_storage.locate(location))
        is_inside_the_history = flag == "--history" and path in output.parents
        if output in (path, *path.parents) or is_inside_the_history:
            raise ValueError(
                f"The output {output} overlaps {flag}={path}, and is replaced whole. "
                "Give each a path of its own."
            )
    return output

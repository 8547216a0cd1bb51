"""Follows a run while it trains, and scores its averages beside that."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, Literal

from optax_ema_ext._io._storage import Location
from optax_ema_ext._io.inputs import _discovery
from optax_ema_ext._tree import _messages
from optax_ema_ext.posthoc._history import _reading
from optax_ema_ext.posthoc._history._manifest import OtherRun
from optax_ema_ext.posthoc._history._updating import KEEP, Writer
from optax_ema_ext.posthoc._searching import _plot, _strategies
from optax_ema_ext.posthoc._searching._evaluation import Command
from optax_ema_ext.posthoc._searching._running import OverFiles, Request
from optax_ema_ext.posthoc._series import _opening
from optax_ema_ext.posthoc._series._opening import Globs


class _Scoring:
    """Runs one search at a time, in a thread, so that it never delays a checkpoint."""

    def __init__(
        self,
        writer: Writer,
        evaluate: str | Callable[[str], Any],
        request: Request,
        plot: Location | None,
        report: Callable[[str], object],
        once: bool,
        **options: Any,
    ) -> None:
        if isinstance(evaluate, str):
            Command(evaluate, None, False)  # A bad one fails now.
        self._writer, self._evaluate, self._request = writer, evaluate, request
        self._plot = None if plot is None else _plot.Plot(plot)
        self._report, self._options = report, options
        self._search: OverFiles | None = None
        self._thread, self._newest = threading.Thread(), None
        self._is_stopped, self._once = False, once
        self.error: Exception | None = None  # Only if no other search will follow.

    def is_running(self) -> bool:
        return self._thread.is_alive()

    def start_if_due(self) -> None:
        """Starts a search, if none is running and the newest mean has had none."""
        writer = self._writer
        newest = next(reversed(list(writer.manifest.means)), None)
        if self.is_running() or newest in (None, self._newest):
            return
        points = _reading.Reader(writer.run, writer.path, writer.options).points
        points = [x for x in points if x.step <= writer.manifest.last]
        if not points or points[-1].lasting.checkpoint.path.name != newest:
            return  # The trainer has just gone back.
        self._newest = newest
        writer.folder.claim()
        self._search = search = OverFiles(
            points,
            [writer.run],
            self._evaluate,
            None,
            self._request,
            beside=writer.folder.scratch,
            overwrite=False,
            progress=self._check_stopped,
            **self._options,
        )
        pin = contextlib.ExitStack()
        pin.enter_context(_reading.pin(points))  # Now, before the next step merges any.
        self._thread = threading.Thread(
            target=self._run, args=(search, pin), daemon=True
        )
        self._thread.start()

    def _run(self, search: OverFiles, pin: contextlib.ExitStack) -> None:
        step, record = search.trials.points[-1].step, search.trials.record
        try:
            with pin:
                found = search.run()
            self._report(
                f"At step {step}, {found.name} is best, with the {found.label} "
                f"{found.score:.7g} against {found.scores['last=1']:.7g} for the live "
                "weights."
            )
            if self._plot and record:
                self._plot.curve(record.curve(self._request.mode), found.label)
        except (OSError, ValueError) as error:
            if self._once:
                self.error = error
            elif not self._is_stopped:
                _messages.warn(
                    f"The search at step {step} failed, and following goes on. {error}"
                )

    def _check_stopped(self, *_: int) -> None:
        if self._is_stopped:
            raise InterruptedError

    def wait(self) -> None:
        if self.is_running():
            self._thread.join()

    def stop(self) -> None:
        self._is_stopped = True
        if self._search and self.is_running():
            self._search.written.stop()
            self._thread.join(4)


def follow(
    directory: Location,
    history: Location,
    *,
    keep: int = KEEP,
    poll: float = 30,
    once: bool = False,
    until: int | None = None,
    rewind: int | None = None,
    evaluate: str | Callable[[str], Any] | None = None,
    score: str | None = None,
    mode: Literal["min", "max"] = "min",
    budget: int | None = None,
    jobs: int = 1,
    record: Location | None = None,
    plot: Location | None = None,
    dtype: Any = None,
    drop_in: bool = False,
    optimizer: bool = True,
    root: str | None = None,
    include: Globs = None,
    exclude: Globs = None,
    strict: bool = True,
    memory: int | None = None,
    report: Callable[[str], object] = print,
) -> None:
    """Keeps a run's history up to date, as `optax-ema follow` does.

    A storage error, a half-written step or a failed evaluation gives a warning, and it
    goes on. The other arguments are those of `update_history` and `Run.search_files`.

    Args:
      poll: The seconds between looks at the run.
      once: Whether to end after the steps that are there now.
      until: The step after which to end. By default it never does.
      evaluate: If given, a search starts at the newest step whenever the last has
        ended.
      record: Where the scores go. By default it is "scores.jsonl" in the history.
      plot: A .png or .svg file for the live and the best score against the step.
      report: Takes a line for each step that enters, and for each search that ends.

    Examples:
      >>> oe.posthoc.follow("ckpts", "history", until=100)
      Took in step 100. The history's windows are 1.
    """
    if not poll > 0:
        raise ValueError(f"`poll` must be a number of seconds above 0; got {poll!r}.")
    if evaluate is None and (score, record, plot) != (None,) * 3:
        raise ValueError(
            "--score, --record and --plot need --evaluate (in Python, evaluate=)."
        )
    writer = Writer(
        directory,
        history,
        keep,
        _opening.options(root, include, exclude, strict, memory),
        rewind,
    )
    scoring = None
    if evaluate is not None:
        budget = _strategies.BUDGET if budget is None else budget
        request = Request(
            _strategies.window,
            mode,
            budget,
            score,
            record or writer.path / "scores.jsonl",
        )
        form = {"dtype": dtype, "drop_in": drop_in, "optimizer": optimizer}
        scoring = _Scoring(
            writer, evaluate, request, plot, report, once, jobs=jobs, **form
        )
    if once:
        _discovery.require(writer.run)
    with writer:
        try:
            _loop(writer, scoring, poll, once, until, report)
        finally:
            if scoring:
                scoring.stop()
    if scoring and scoring.error:
        raise scoring.error
    if until is not None and not writer.manifest.means:
        raise ValueError(
            f"No step up to {until} could enter the history. Name a later step."
        )


def _loop(
    writer: Writer,
    scoring: _Scoring | None,
    poll: float,
    once: bool,
    until: int | None,
    report: Callable[[str], object],
) -> None:
    trouble, was_busy, has_begun = None, False, False
    while True:
        added = []
        try:
            for step in writer.update(until):
                added.append(step)
                windows = ", ".join(map(str, writer.manifest.windows))
                report(f"Took in step {step}. The history's windows are {windows}.")
            is_past = until is not None and (
                writer.manifest.last >= until
                or writer.newest_saved > until
                or until in writer.manifest.left_out
            )
            if scoring and (once or is_past):
                scoring.wait()  # So that the last step is searched too.
            if scoring:
                scoring.start_if_due()
            if once or is_past:
                return scoring.wait() if scoring else None
            has_begun = True
            if writer.newest_saved < 0:
                raise FileNotFoundError(f"{writer.run} holds no finished checkpoint.")
            trouble = None
        except (OSError, ValueError) as error:
            # What is wrong from the start is the command's fault, and will not pass.
            is_misuse = isinstance(error, ValueError) and not has_begun
            if once or is_misuse or isinstance(error, OtherRun):
                raise
            if str(error) != trouble:
                _messages.warn(f"{error} Trying again every {poll:g} seconds.")
            trouble = str(error)
        if was_busy and len(added) > 1:
            _messages.warn(
                f"The trainer saved {len(added)} steps while the last ones were read, "
                "so following cannot keep up. Give it a larger --memory, or save less "
                "often."
            )
        was_busy = bool(added)
        if not was_busy:
            time.sleep(poll)

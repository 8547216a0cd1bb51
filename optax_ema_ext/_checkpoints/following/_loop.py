"""Follows a run while it trains, and scores its averages beside that."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

from optax_ema_ext._checkpoints.following import _scoring
from optax_ema_ext._checkpoints.following._scoring import OnScore, Results, Scoring
from optax_ema_ext._checkpoints.history._manifest import OtherRun
from optax_ema_ext._checkpoints.history._updating import KEEP, Writer
from optax_ema_ext._checkpoints.outputs._exporting import Form
from optax_ema_ext._checkpoints.rules import _discovery, _options
from optax_ema_ext._checkpoints.rules._options import Globs
from optax_ema_ext._checkpoints.search import _evaluation, _strategies
from optax_ema_ext._checkpoints.search._running import Evaluation, Request
from optax_ema_ext._checkpoints.storage._storage import Location
from optax_ema_ext._util import _messages


def _print_with_time(line: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # A log is not worth a lost step.
        print(time.strftime(_evaluation.TIME), _messages.printable(line), flush=True)


def follow(
    directory: Location,
    history: Location,
    *,
    keep: int = KEEP,
    poll: float = 30,
    once: bool = False,
    until: int | None = None,
    idle: float | None = None,
    rewind: int | None = None,
    evaluate: str | Callable[[str], Any] | None = None,
    score: str | None = None,
    score_pattern: str | None = None,
    mode: Literal["min", "max"] = "min",
    budget: int | None = None,
    jobs: int = 1,
    output: Location | None = None,
    record: Location | None = None,
    plot: Location | None = None,
    tensorboard: Location | None = None,
    on_score: OnScore | None = None,
    dtype: Any = None,
    drop_in: bool = False,
    optimizer: bool = True,
    root: str | None = None,
    include: Globs = None,
    exclude: Globs = None,
    strict: bool = True,
    memory: int | None = None,
    report: Callable[[str], object] = _print_with_time,
) -> None:
    """Keeps a run's history up to date, as `optax-ema follow` does.

    A storage error, a half-written step or a failed evaluation gives a warning, and it
    goes on. The other arguments are those of `update_history` and `Run.search_files`.

    Args:
      poll: The seconds between looks at the run.
      once: Whether to end after the steps that are there now. Then any failure raises.
      until: The step after which to end.
      idle: End when no step has arrived for this many seconds. Without this, `once` or
        `until`, it never ends.
      evaluate: A command, or a function that takes a candidate's path. If given, a
        search starts at the newest step whenever the last has ended, and the best
        candidate of the whole run is kept.
      output: Where that model goes. By default it is "best" in the history. In a
        bucket, each new best has this name followed by its step and a token.
      record: Where the scores go. By default it is "scores.jsonl" in the history.
      plot: A .png or .svg file for the live and the best score against the step.
      tensorboard: A folder in which to write the same for TensorBoard.
      on_score: Called after each evaluation with the step, the candidate's name, and a
        dict of the numbers that the evaluation gave. It runs in another thread, and
        if it raises, that is only a warning.
      report: Takes a line for each step that enters, each search that ends, and each
        new best model. By default they are printed, after the time.

    Examples:
      >>> oe.posthoc.follow("ckpts", "history", until=100, report=print)
      Took in step 100. You can average the last checkpoint.
    """
    _check_times(poll, once, idle)
    results = Results(output, record, plot, tensorboard, on_score, report)
    if evaluate is None:
        given = {"score": score, "score_pattern": score_pattern, **results._asdict()}
        _refuse_without_evaluate(given)
    options = _options.checked(root, include, exclude, strict, memory)
    writer = Writer(directory, history, keep, options, rewind)
    scoring = None
    if evaluate is not None:
        budget = _strategies.BUDGET if budget is None else budget
        scoring = Scoring(
            writer,
            Evaluation(evaluate, score, score_pattern, jobs, is_logged=True),
            Request(_strategies.window, mode, budget, score),
            Form(dtype, drop_in, optimizer),
            results,
        )
    if once:
        _discovery.require(writer.run)
    with writer, scoring or contextlib.nullcontext():
        _Loop(writer, scoring, report, poll, once, until, idle).run()
        if scoring:
            scoring.finish()
    if scoring and scoring.error:
        if once or not scoring.has_a_model:
            raise scoring.error
        _messages.warn(f"The last search failed. {_scoring.explain(scoring.error)}")


def _check_times(poll: float, once: bool, idle: float | None) -> None:
    """Raises unless `poll` and `idle` are positive, and `idle` goes without `once`."""
    for name, seconds in (("poll", poll), ("idle", idle)):
        if seconds is not None and not seconds > 0:
            raise ValueError(
                f"`{name}` must be a number of seconds above 0; got {seconds!r}."
            )
    if once and idle is not None:
        raise ValueError(
            "--once ends after one look, and --idle waits for more. Pass only one."
        )


def _refuse_without_evaluate(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if value is not None and name != "report":
            raise ValueError(f"`{name}` needs --evaluate (in Python, evaluate=).")


def _spell_windows(sizes: Sequence[int]) -> str:
    *shorter, longest = sizes
    if not shorter:
        return "the last checkpoint"
    return f"the last {', '.join(map(str, shorter))} or {longest} checkpoints"


class _Loop:
    """Looks at the run again and again, until it is time to end."""

    def __init__(
        self,
        writer: Writer,
        scoring: Scoring | None,
        report: Callable[[str], object],
        poll: float,
        once: bool,
        until: int | None,
        idle: float | None,
    ) -> None:
        self._writer = writer
        self._scoring = scoring
        self._report = report
        self._poll = poll
        self._once = once
        self._until = until
        self._idle = idle
        self._arrived_at = time.monotonic()  # When the latest step was seen to arrive.
        self._taken = 0  # How many steps the latest look took in.
        self._has_begun = False  # Whether any look has succeeded.
        self._last_warning: str | None = None  # So that it is not repeated.

    def run(self) -> None:
        while True:
            was_busy = self._taken > 0
            try:
                if self._look():
                    break
            except (OSError, ValueError) as error:
                self._warn_or_raise(error)
            if was_busy and self._taken > 1:
                _messages.warn(
                    f"The trainer saved {self._taken} steps while the last ones were "
                    "read, so following cannot keep up. Give it a larger --memory, or "
                    "save less often."
                )
            if not self._taken:
                time.sleep(min(self._poll, self._idle or self._poll))
        if not (self._writer.manifest.means or self._once):
            raise ValueError(self._why_empty())

    def _look(self) -> bool:
        """Takes in the new steps, and returns whether to end."""
        writer = self._writer
        was_idle = self._is_idle()  # To end, one look must start after the wait.
        self._take_in()
        if self._once or self._is_past_the_end():
            return True
        if self._scoring:
            self._scoring.start_if_due()
        is_scoring = self._scoring and self._scoring.is_running()
        if was_idle and self._is_idle() and not is_scoring:
            self._report(f"No step has arrived for {self._idle:g} seconds.")
            return True
        self._has_begun = True
        if writer.newest_saved < 0:
            raise FileNotFoundError(f"{writer.run} holds no finished checkpoint.")
        self._last_warning = None
        return False

    def _take_in(self) -> None:
        """Takes the run's new steps into the history, and reports each."""
        writer = self._writer
        known = writer.saved
        self._taken = 0
        try:
            for step in writer.update(self._until):
                self._taken += 1
                windows = _spell_windows(writer.manifest.windows)
                self._report(f"Took in step {step}. You can average {windows}.")
        finally:
            if self._taken or writer.saved - known:
                self._arrived_at = time.monotonic()

    def _is_idle(self) -> bool:
        """Whether no step has arrived for the seconds that `idle` allows."""
        waited = time.monotonic() - self._arrived_at
        return self._idle is not None and waited >= self._idle

    def _is_past_the_end(self) -> bool:
        """Whether the step `until` has entered, or no longer can."""
        writer = self._writer
        return self._until is not None and (
            writer.manifest.last >= self._until
            or writer.newest_saved > self._until
            or self._until in writer.manifest.left_out
        )

    def _warn_or_raise(self, error: OSError | ValueError) -> None:
        """Warns of an error that may pass, and raises any other.

        With `once`, every error is final. Otherwise a ValueError is final at the first
        look, where the arguments are at fault, and after the trainer has stopped.
        """
        is_refusal = isinstance(error, ValueError)
        is_final = is_refusal and (not self._has_begun or self._is_idle())
        if self._once or is_final or isinstance(error, OtherRun):
            raise error
        if str(error) != self._last_warning:
            _messages.warn(f"{error} Trying again every {self._poll:g} seconds.")
        self._last_warning = str(error)

    def _why_empty(self) -> str:
        """The message for a follower that ends with no step in its history."""
        if self._is_past_the_end():
            return (
                f"No step up to {self._until} could enter the history. Name a later "
                "step."
            )
        return (
            f"No step of {self._writer.run} has entered the history. Check that path, "
            "or give --idle more time than the trainer needs for its first save."
        )

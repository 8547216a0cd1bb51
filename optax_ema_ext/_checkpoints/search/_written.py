"""Writes each candidate for another program to score, and keeps the best on disk."""

import concurrent.futures
import contextlib
import dataclasses
import os
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import NamedTuple

from etils import epath

from optax_ema_ext._checkpoints.engine._executor import Progress
from optax_ema_ext._checkpoints.outputs import _publish
from optax_ema_ext._checkpoints.outputs._exporting import Export, Job
from optax_ema_ext._checkpoints.runs._mixing import Recipe
from optax_ema_ext._checkpoints.search._evaluation import Command, Task
from optax_ema_ext._checkpoints.search._record import Row
from optax_ema_ext._checkpoints.search._scores import Score
from optax_ema_ext._checkpoints.search._trials import SKIPS, Trials
from optax_ema_ext._checkpoints.storage import _concurrency, _storage
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._util import _messages

Recording = Callable[[Recipe, Row], contextlib.AbstractContextManager[None]]


class _Candidate(NamedTuple):
    """A written average, the account of it, and the versions of its files."""

    recipe: Recipe
    job: Job
    account: Export
    versions: object


def _versions(path: epath.Path) -> object:
    """A value that changes whenever the file at `path`, or one below it, changes."""
    entry = _storage.look_up(path) or Entry(path, False)
    versions = {name: file.version for name, file in entry.files().items()}
    return versions or entry.version


def _free_job(running: dict[int, concurrent.futures.Future[None]], width: int) -> int:
    """Waits until a job number below `width` is free, and returns the lowest.

    It takes the finished evaluations out of `running`, and raises if one has failed.
    """
    if len(running) == width:
        concurrent.futures.wait(running.values(), return_when="FIRST_COMPLETED")
    finished = [job for job, future in running.items() if future.done()]
    for job in finished:
        running.pop(job).result()
    return min(set(range(width)) - running.keys())


class Written:
    """The scorer of a search over files. On exit, it leaves no child and no candidate.

    Args:
      prepare: Works out the export of a recipe to a path.
      evaluate: A command, or a function that scores the candidate at a path.
      beside: The output. Each candidate has its name, in a folder next to it.
      progress: As in `Run.export`.

    Attributes:
      recording: If set, the block in which each new score is recorded. One block runs
        at a time, and may `release` its candidate.
    """

    def __init__(
        self,
        prepare: Callable[[Recipe, epath.Path], Job],
        evaluate: Command | Callable[[Task], Score],
        beside: epath.Path,
        progress: Progress | None,
    ) -> None:
        self._prepare = prepare
        self._evaluate = evaluate
        self._beside = beside
        self.progress = progress
        self.recording: Recording | None = None
        self._folders: set[epath.Path] = set()
        self._scored: dict[str, _Candidate] = {}
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Written":
        self._cleanup.enter_context(_publish.making_parents(self._beside))
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.stop()
            for folder in list(self._folders):
                _storage.remove(folder)

    def stop(self) -> None:
        """Ends the running commands. A function cannot be stopped."""
        if isinstance(self._evaluate, Command):
            self._evaluate.stop()

    def __call__(self, recipes: Sequence[Recipe], trials: Trials) -> None:
        """Writes and scores each candidate.

        After a failure it starts no more evaluations, and lets the running ones finish.
        """
        running: dict[int, concurrent.futures.Future[None]] = {}  # By job number.
        # The optimizer's averages are written first. Only the trainer's checkpoint has
        # them, and that checkpoint may not outlast an evaluation.
        stored = {x.name: self._try_writing(x, trials) for x in recipes if x.ema}
        with _concurrency.threads(trials.width) as pool:
            try:
                for recipe in recipes:
                    job = _free_job(running, trials.width)
                    if recipe.ema:
                        candidate = stored[recipe.name]
                    else:
                        candidate = self._try_writing(recipe, trials)
                    if candidate:
                        running[job] = pool.submit(self._score, candidate, job, trials)
                for future in running.values():
                    future.result()
            except KeyboardInterrupt:
                self.stop()
                raise

    def new_path(self) -> epath.Path:
        """A path with the output's name, in a folder that is removed on exit."""
        name = self._beside.name
        folder = self._beside.with_name(f"{name}.candidate-{uuid.uuid4().hex[:8]}")
        self._folders.add(folder)
        return folder / name

    def _write(self, recipe: Recipe) -> _Candidate:
        path = self.new_path()
        job = self._prepare(recipe, path)
        account = job.write(self.progress)
        return _Candidate(recipe, job, account, _versions(path))

    def _try_writing(self, recipe: Recipe, trials: Trials) -> _Candidate | None:
        """Writes a candidate, or tells `trials` why the candidate is skipped."""
        try:
            return self._write(recipe)
        except SKIPS as error:
            trials.note(recipe, error)
            return None

    def _score(self, candidate: _Candidate, job: int, trials: Trials) -> None:
        """Evaluates a candidate, notes its score, and deletes all but the best."""
        recipe = candidate.recipe
        task = Task(candidate.account.path, recipe.name, recipe.last.named_step, job)
        score = self._evaluate(task)
        with self._lock:
            self._scored[task.name] = candidate
            block = contextlib.nullcontext()
            if self.recording:
                block = self.recording(recipe, trials.row(recipe, score))
            with block:
                trials.note(recipe, score)
            for name in self._scored.keys() - trials.ranked()[:1]:
                beaten = self._scored.pop(name)
                _storage.remove(beaten.job.destination.path.parent)

    def _as_scored(self, recipe: Recipe) -> _Candidate:
        """Takes a candidate, or writes it again if it was scored by an earlier search.

        An evaluation may have changed its candidate. A changed candidate is used only
        if the trainer has since deleted an input.
        """
        scored = self._scored.pop(recipe.name, None)
        if scored and _versions(scored.job.destination.path) == scored.versions:
            return scored
        try:
            return self._write(recipe)
        except FileNotFoundError:
            if not scored:
                raise
        _messages.warn(f"The evaluation changed files in {recipe.name}.")
        return scored

    def release(self, recipe: Recipe) -> epath.Path:
        """The path of a candidate, which is the caller's to delete from now on."""
        path = self._as_scored(recipe).job.destination.path
        self._folders.remove(path.parent)
        return path

    def publish(self, recipe: Recipe, overwrite: bool) -> Export:
        """Makes a candidate the output."""
        best = self._as_scored(recipe)
        source = best.job.destination
        output = dataclasses.replace(source, path=self._beside, overwrite=overwrite)
        with output.publishing() as work:
            if _storage.is_remote(work):
                _publish.copy(source.path, work)
            else:
                os.rename(source.path, work)
        return best.account._replace(path=str(self._beside))

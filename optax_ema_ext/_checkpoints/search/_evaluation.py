"""Runs the user's evaluation command."""

import codecs
import collections
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, MutableSequence
from typing import IO, NamedTuple

import psutil

from optax_ema_ext._checkpoints.search import _scores
from optax_ema_ext._checkpoints.search._scores import Score

_GRACE = 3  # The seconds that an evaluation has to end by itself, once it is told to.
_PLACEHOLDER = re.compile(r"\{(name|job|step)?\}")
_ERROR_READS = 256  # How many of the last reads from standard error are kept.
TIME = "%Y-%m-%d %H:%M:%S"


class Task(NamedTuple):
    """A written candidate to score.

    Attributes:
      path: Where it is.
      name: Its name, such as "last=4".
      step: Its last step.
      job: A number that no other running evaluation has.
    """

    path: str
    name: str
    step: int
    job: int


class Command:
    """A command with `{}` for a path. Threads may share it.

    Args:
      text: The command. It is an error if that could never work.
      score: The name of the number to read from its output, if there is one.
      pattern: A regular expression that reads the number instead.
      is_parallel: Whether several run at once. Then each line of theirs gets a label.
      is_logged: Whether each line gets the time and the step too.
    """

    def __init__(
        self,
        text: str,
        score: str | None,
        pattern: str | None,
        is_parallel: bool,
        is_logged: bool,
    ) -> None:
        try:
            self._words = shlex.split(text)
        except ValueError as error:
            raise ValueError(
                f"--evaluate cannot be split into words: {error}."
            ) from None
        if not any("{}" in word for word in self._words):
            raise ValueError(
                "--evaluate needs {} where the path of an average goes, as in "
                f'--evaluate="python eval.py {{}}"; got {text!r}.'
            )
        if not shutil.which(self._words[0]):
            raise ValueError(
                f"--evaluate starts with {self._words[0]!r}, which is not a program. "
                "It runs with no shell, so put pipes and variables in a script."
            )
        self._score = score
        self._pattern = None if pattern is None else _scores.compile_pattern(pattern)
        self._is_parallel = is_parallel
        self._is_logged = is_logged
        self._running: set[int] = set()
        self._lock, self._is_stopped = threading.Lock(), False

    def __call__(self, task: Task) -> Score:
        """Scores one candidate. What the command prints goes to our standard error."""
        values = {
            None: task.path,
            "name": task.name,
            "job": task.job,
            "step": task.step,
        }
        words = [_PLACEHOLDER.sub(lambda x: str(values[x[1]]), x) for x in self._words]
        child = self._start(words)
        output: list[bytes] = []
        errors = collections.deque[bytes](maxlen=_ERROR_READS)
        label = self._labeller(task)
        readers = [
            threading.Thread(target=_pass_on, args=(pipe, label, kept), daemon=True)
            for pipe, kept in ((child.stdout, output), (child.stderr, errors))
        ]
        for reader in readers:
            reader.start()
        status = child.wait()
        self._running.discard(child.pid)
        for reader in readers:
            reader.join(1)  # A process that it left behind may hold the pipe for long.
        if self._is_stopped:  # It may have printed the score of a part of its data.
            raise InterruptedError("The search was stopped.")
        if status:
            raise ValueError(
                f"The evaluation of {task.name} failed with status {status}: "
                f"{shlex.join(words)}"
            )
        return self._read(_decoded(output, task), _decoded(errors, task))

    def _start(self, words: list[str]) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_stopped:
                raise InterruptedError("The search was stopped.")
            child = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # So that `stop` finds all that it starts.
            )
            self._running.add(child.pid)
            return child

    def _labeller(self, task: Task) -> Callable[[], str] | None:
        if self._is_logged:
            return lambda: f"{time.strftime(TIME)} [step {task.step}, {task.name}] "
        return (lambda: f"[{task.name}] ") if self._is_parallel else None

    def _read(self, output: str, errors: str) -> Score:
        try:
            return _scores.from_text(output, self._score, self._pattern)
        except _scores.NotPrinted:
            if not _scores.is_mentioned(errors, self._score, self._pattern):
                raise
        wanted = "--score_pattern" if self._pattern else repr(self._score)
        raise ValueError(
            f"The evaluation printed {wanted} only on its standard error, where "
            "`logging` writes. Print the score on standard output."
        )

    def stop(self) -> None:
        """Ends the evaluations and all that they started, to free their GPUs."""
        with self._lock:
            self._is_stopped, groups = True, list(self._running)
        family = []
        for pid in groups:
            with contextlib.suppress(psutil.Error):
                family += [psutil.Process(pid), *psutil.Process(pid).children(True)]
        for number in (signal.SIGTERM, signal.SIGKILL):
            for pid in groups:
                with contextlib.suppress(OSError):
                    os.killpg(pid, number)
            for process in family:  # A second signal could cut its cleaning up short.
                with contextlib.suppress(OSError, psutil.Error):
                    if os.getpgid(process.pid) not in groups:
                        process.send_signal(number)
            deadline = time.monotonic() + _GRACE
            while any(map(_is_alive, family)) and time.monotonic() < deadline:
                time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    """It does not reap a process, since `Popen` would then take it for a success."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _decoded(reads: MutableSequence[bytes], task: Task) -> str:
    """The path has digits, and may have the score's name, so it must not be read."""
    return b"".join(reads).decode(errors="replace").replace(task.path, "PATH")


def _pass_on(
    pipe: IO[bytes], label: Callable[[], str] | None, kept: MutableSequence[bytes]
) -> None:
    """Keeps what a pipe gives, and prints it. With a label, it prints whole lines."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    unfinished = ""  # The line that has begun.
    with pipe:
        while data := os.read(pipe.fileno(), 2**16):
            kept.append(data)
            text = decoder.decode(data)
            *lines, unfinished = (unfinished + text).split("\n")
            _write(_labelled(lines, label()) if label else text)
    if unfinished:
        _write(_labelled([unfinished], label()) if label else "\n")


def _labelled(lines: list[str], label: str) -> str:
    """Of a progress bar that redraws itself, only the last state is shown."""
    states = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
    return "".join(f"{label}{state}\n" for state in states)


def _write(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()

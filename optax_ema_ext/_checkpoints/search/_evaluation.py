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
      path: Where the candidate is.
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
      text: The command. It is an error if the command could never work.
      score: The name of the number to read from its output, if there is one.
      pattern: A regular expression that reads the number instead.
      is_parallel: Whether several evaluations run at once. Then each line that they
        print gets a label.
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
        self._lock = threading.Lock()
        self._is_stopped = False

    def __call__(self, task: Task) -> Score:
        """Scores one candidate. What the command prints goes to our standard error."""
        words = [_filled_in(word, task) for word in self._words]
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
            reader.join(1)  # A process that the child left behind may hold the pipe.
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
        """What gives the label for a line of the task's output, if lines get one."""
        if self._is_logged:
            return lambda: f"{time.strftime(TIME)} [step {task.step}, {task.name}] "
        if self._is_parallel:
            return lambda: f"[{task.name}] "
        return None

    def _read(self, output: str, errors: str) -> Score:
        """The score in `output`. `errors` only serves to explain a missing score."""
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
            self._is_stopped = True
            groups = list(self._running)
        family = []
        for pid in groups:
            with contextlib.suppress(psutil.Error):
                child = psutil.Process(pid)
                family += [child, *child.children(recursive=True)]
        for number in (signal.SIGTERM, signal.SIGKILL):
            _signal_each_once(number, groups, family)
            deadline = time.monotonic() + _GRACE
            while any(map(_is_alive, family)) and time.monotonic() < deadline:
                time.sleep(0.02)


def _filled_in(word: str, task: Task) -> str:
    """A word of the command, with the task's values in place of its placeholders."""
    values = {None: task.path, "name": task.name, "job": task.job, "step": task.step}
    return _PLACEHOLDER.sub(lambda match: str(values[match[1]]), word)


def _signal_each_once(
    number: int, groups: list[int], family: list[psutil.Process]
) -> None:
    """Signals the process groups, and the members of `family` that have left them.

    A second signal could cut a process's cleaning up short.
    """
    for pid in groups:
        with contextlib.suppress(OSError):
            os.killpg(pid, number)
    for process in family:
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) not in groups:
                process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    """Checks without reaping, since `Popen` takes a reaped process for a success."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _decoded(reads: MutableSequence[bytes], task: Task) -> str:
    """The output as text, without the candidate's path.

    The path has digits, and may have the score's name, so it could pass for a score.
    """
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
    """Puts the label before each line. A progress bar shows only its last state."""
    states = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
    return "".join(f"{label}{state}\n" for state in states)


def _write(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()

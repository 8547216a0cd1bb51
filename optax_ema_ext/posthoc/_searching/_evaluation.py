"""Runs the user's evaluation command."""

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
from typing import IO

import psutil

from optax_ema_ext.posthoc._searching import _scores
from optax_ema_ext.posthoc._searching._scores import Score

_GRACE = 3  # The seconds that an evaluation has to end by itself, once it is told to.


class Command:
    """A command with `{}` for a path. Threads may share it.

    Args:
      text: The command. It is an error if that could never work.
      score: The name of the number to read from its output, if there is one.
      is_parallel: Whether several run at once. Then each line of theirs gets a label.
    """

    def __init__(self, text: str, score: str | None, is_parallel: bool) -> None:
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
        self._score, self._is_parallel = score, is_parallel
        self._running: set[int] = set()
        self._lock, self._is_stopped = threading.Lock(), False

    def __call__(self, path: str, name: str, job: int) -> Score:
        """Scores one candidate. What the command prints goes to our standard error."""
        values = {"{}": path, "{name}": name, "{job}": str(job)}
        words = [
            re.sub(r"\{(name|job)?\}", lambda x: values[x[0]], x) for x in self._words
        ]
        with self._lock:
            if self._is_stopped:
                raise InterruptedError("The search was stopped.")
            child = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if self._is_parallel else None,
                start_new_session=True,  # So that `stop` finds all that it starts.
            )
            self._running.add(child.pid)
        label, output = f"[{name}] " * self._is_parallel, []
        readers = [
            threading.Thread(target=_pass_on, args=(pipe, label, kept), daemon=True)
            for pipe, kept in ((child.stdout, output), (child.stderr, []))
            if pipe
        ]
        for reader in readers:
            reader.start()
        status = child.wait()
        self._running.discard(child.pid)
        for reader in readers:
            reader.join(1)  # A process that it left behind may hold the pipe for long.
        if status:
            raise ValueError(
                f"The evaluation of {name} failed with status {status}: "
                f"{shlex.join(words)}"
            )
        # The path has digits, and may have the score's name, so it must not be read.
        text = b"".join(output).decode(errors="replace").replace(path, "PATH")
        return _scores.from_text(text, self._score)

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
            for process in family:  # Some may have left their group.
                with contextlib.suppress(psutil.Error):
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


def _pass_on(pipe: IO[bytes], label: str, kept: list[bytes]) -> None:
    """Keeps all that a pipe gives, and prints it in whole lines."""
    rest, data = b"", b"\n"
    with pipe:
        while data:
            kept.append(data := os.read(pipe.fileno(), 2**20))
            *lines, rest = (rest + (data or b"\n" * bool(rest))).split(b"\n")
            # Of a progress bar that redraws itself, this is the last state.
            shown = (
                x.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
                for x in lines
            )
            with contextlib.suppress(OSError, ValueError):
                sys.stderr.write("".join(f"{label}{line}\n" for line in shown))
                sys.stderr.flush()

"""Runs the user's evaluation command, and reads its score."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys

import psutil

# A number that stands alone, so that the 1 in "top1" is not one.
_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b)",
    re.IGNORECASE,
)
_ENDS_IN_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3},\d{3}(\.\d*)?\D*$")  # 1,234.5
_COLOR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def split(command: str) -> list[str]:
    """The words of a command. It fails now if the command could never work."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise ValueError(f"--evaluate cannot be split into words: {error}.") from None
    if not any("{}" in word for word in words):
        raise ValueError(
            "--evaluate needs {} where the path of an average goes, as in "
            f'--evaluate="python eval.py {{}}"; got {command!r}.'
        )
    if not shutil.which(words[0]):
        raise ValueError(
            f"--evaluate starts with {words[0]!r}, which is not a program. It runs "
            "with no shell, so put pipes and variables in a script."
        )
    return words


def score(words: list[str], path: str | os.PathLike[str]) -> float:
    """Runs the command on `path`. What it prints goes to our standard error."""
    words, last = [word.replace("{}", os.fspath(path)) for word in words], ""
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, text=True, errors="replace"
    ) as child:
        try:
            for line in child.stdout or ():
                print(line, end="", file=sys.stderr, flush=True)
                last = _COLOR.sub("", line).strip() or last
            status = child.wait()
        except BaseException:
            _stop(child.pid)
            raise
    if status:
        raise ValueError(
            f"The evaluation failed with status {status}: {shlex.join(words)}"
        )
    # The script may print the candidate's path too, and that has digits in it.
    text = re.sub(rf"{re.escape(os.fspath(path))}(/[^\s:,]*)?", "", last)
    if not (numbers := _NUMBER.findall(text)):
        raise ValueError(
            "The evaluation must print its score on its last line of standard output, "
            f"and that line has no number: {last!r}."
        )
    if _ENDS_IN_THOUSANDS.search(text):
        raise ValueError(
            f"The score in {last!r} is unclear. Print it with no thousands separator."
        )
    return float(numbers[-1])


def _stop(pid: int) -> None:
    """Ends a process and those that it started, so that none goes on using a GPU."""
    with contextlib.suppress(psutil.Error):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in family:
                with contextlib.suppress(psutil.Error):
                    end(process)
            _, family = psutil.wait_procs(family, timeout=5)

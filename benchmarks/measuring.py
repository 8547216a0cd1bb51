"""Time and peak resident memory, of whole processes and of calls (Linux)."""

import concurrent.futures
import multiprocessing
import pathlib
import re
import resource
import subprocess
import tempfile
import time


def field(name, file="status", process="self"):
    """A number that Linux reports for a process, in bytes."""
    text = pathlib.Path(f"/proc/{process}/{file}").read_text()
    value, unit = re.search(rf"{name}:\s*(\d+) ?(kB)?", text).groups()
    return int(value) * (1024 if unit else 1)


def _command(arguments):
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        status = subprocess.call(arguments, stdout=log, stderr=log)
        seconds = time.perf_counter() - start
        log.seek(0)
        if status:
            raise RuntimeError(f"{arguments} failed:\n{log.read()[-3000:]}")
    return seconds, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss


def fresh(fn, *arguments):
    """Calls `fn` in a new interpreter."""
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(fn, *arguments).result()


def command(*arguments):
    """Seconds and peak bytes. A child starts at its parent's peak, so that is small."""
    return fresh(_command, list(map(str, arguments)))


def call(fn):
    """Seconds, the growth of the peak in bytes, and the bytes read."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    memory, read, start = field("VmRSS"), field("rchar", "io"), time.perf_counter()
    fn()
    seconds = time.perf_counter() - start
    return seconds, field("VmHWM") - memory, field("rchar", "io") - read

"""What the tests of files share: calling the command, and watching its work."""

import contextlib
import gc
import io
import pathlib
import subprocess
import sys
import threading
import time
import zipfile
from unittest import mock

import psutil

from optax_ema_ext import _cli
from optax_ema_ext._checkpoints.engine import _executor
from tests import common, stored


class FolderTestCase(common.TestCase):
    """Runs in an empty folder, and calls the command."""

    def setUp(self):
        super().setUp()
        self.enter_context(contextlib.chdir(self.folder()))

    def succeeds(self, *words, warning=r"\A\Z"):
        status, out, err = command(*words)
        self.assertEqual(status, 0, err)
        self.assertRegex(err, warning)
        return out

    def average(self, *words, warning=r"\A\Z"):
        self.succeeds("average", *words, "--output=out", warning=warning)
        return stored.read("out")

    def assert_fails(self, message, *words, subcommand="average"):
        """It says why in one line, and every file and folder is as it was."""
        here = pathlib.Path()
        before = files(here), sorted(here.rglob("*"))
        status, out, err = command(subcommand, "--output=new/out", *words)
        self.assertEqual((bool(status), out), (True, ""), err)
        self.assertRegex(err, rf"\Aoptax-ema: .*{message}.*\n\Z")
        self.assertEqual((files(here), sorted(here.rglob("*"))), before)


@contextlib.contextmanager
def reads():
    """Gives a list that gets the array and the box of each part that is read."""
    found, real = [], _executor._Pass._read

    def read(run, task, readers, box, indices):
        found.extend((task.arrays[n], box) for n in indices)
        return real(run, task, readers, box, indices)

    with mock.patch.object(_executor._Pass, "_read", read):
        yield found


@contextlib.contextmanager
def switching_threads():
    """Makes other threads give way to each other often, so that rare races show.

    They do so after each read from a zip file, and in the garbage collector, which
    Python 3.11 runs even in the middle of functions that are written in C.
    """
    main, thresholds = threading.get_ident(), gc.get_threshold()
    real = zipfile._SharedFile.read

    def give_way(*_):
        if threading.get_ident() != main:
            time.sleep(1e-4)

    def read(*arguments):
        data = real(*arguments)
        give_way()
        return data

    gc.set_threshold(5, 10**6, 10**6)
    gc.callbacks.append(give_way)
    try:
        with mock.patch.object(zipfile._SharedFile, "read", read):
            yield
    finally:
        gc.callbacks.remove(give_way)
        gc.set_threshold(*thresholds)


def after_summing(action):
    """Calls `action` in an export, once the sum is done and before it is published."""
    real = _executor.execute

    def execute(*arguments, **options):
        patch.stop()
        found = real(*arguments, **options)
        action()
        return found

    patch = mock.patch.object(_executor, "execute", execute)
    patch.start()


@contextlib.contextmanager
def started(*words):
    """`optax-ema` in a process of its own, which is killed if it outlives the block."""
    command = [sys.executable, "-m", "optax_ema_ext", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, env=common.environment(), text=True, **pipes
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def command(*words):
    """The exit status, standard output and standard error of `optax-ema`."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["optax-ema", *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            _cli.run()
        except SystemExit as end:
            return end.code, out.getvalue(), err.getvalue()


def lines(name):
    path = pathlib.Path(name)
    return path.read_text().splitlines() if path.exists() else []


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

"""The `optax-ema` command. It is a client of `posthoc.Run`."""

import contextlib
import functools
import gc
import logging
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

from absl import flags

from optax_ema_ext._cli import _flags
from optax_ema_ext._util import _messages

_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_INTERRUPTED = 130
_BROKEN_PIPE = 141  # As a shell reports SIGPIPE.
_PATIENCE = 8  # The seconds that cleaning up may take after a signal.


def _report(message: object, *_: object, is_timed: bool = False) -> None:
    """Prints one line on standard error. It also serves as `warnings.showwarning`."""
    moment = time.strftime("%Y-%m-%d %H:%M:%S ") if is_timed else ""
    line = _messages.printable(" ".join(str(message).splitlines()))
    with contextlib.suppress(OSError):  # After SIGHUP there may be no terminal.
        sys.stderr.write(f"{moment}optax-ema: {line}\n")


def _leave(status: int) -> NoReturn:
    """Ends now. At its exit, Python would wait for threads, and JAX for its peers."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _main(argv: Sequence[str]) -> int:
    """Runs a command line, and returns the exit status."""
    if {"-h", "--help"} & set(argv):
        command = next((word for word in argv if word in _flags.COMMANDS), None)
        print(_flags.help_text(command))
        return 0
    try:
        command, paths, options = _flags.parse(argv)
    except flags.Error as error:
        _report(error)
        return 2
    try:
        # Help and bad flags need not wait for these imports.
        from optax_ema_ext._checkpoints import _installation
        from optax_ema_ext._cli import _commands

        _installation.check_writing("The command")
    except ImportError as error:
        _report(error)
        return 1
    report = functools.partial(_report, is_timed=command == "follow")
    return _execute(getattr(_commands, command), paths, options, report)


def _execute(
    subcommand: Callable[[Sequence[str], flags.FlagValues], None],
    paths: Sequence[str],
    options: flags.FlagValues,
    report: Callable[..., None],
) -> int:
    """Runs a subcommand, reports its warnings and errors, and returns the status."""
    gc.freeze()  # Or Python spends time at exit on what the imports made.
    logging.disable(logging.CRITICAL)  # gcsfs logs each error, with a traceback.
    try:
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.filterwarnings("error", category=_messages.OrderWarning)
            warnings.showwarning = report
            subcommand(paths, options)
    except BrokenPipeError:
        raise
    except (OSError, ValueError, ImportError, MemoryError, UserWarning) as error:
        report(error)
        if options.distributed and isinstance(error, ConnectionError):
            _leave(1)  # A process is lost.
        return 1
    except KeyboardInterrupt:
        report("Interrupted.")
        if options.distributed:
            _leave(_INTERRUPTED)
        return _INTERRUPTED
    finally:
        logging.disable(logging.NOTSET)
    return 0


def _give_up() -> None:
    _report("Interrupted before it could clean up. Delete any unfinished output.")
    _leave(_INTERRUPTED)


def run() -> None:
    """The entry point. SIGTERM and SIGHUP clean up as Ctrl-C does."""
    deadline = threading.Timer(_PATIENCE, _give_up)
    deadline.daemon = True
    earlier_threads = set(threading.enumerate())

    def interrupt(*_: object) -> None:
        if not deadline.is_alive():  # A second signal must not cut the cleaning short.
            deadline.start()
            raise KeyboardInterrupt

    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    for number, handler in handlers.items():
        if handler is not signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
            signal.signal(number, interrupt)
    try:
        status = _main(sys.argv)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader of standard output has closed it.
        _leave(_BROKEN_PIPE)
    finally:
        deadline.cancel()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    new_threads = set(threading.enumerate()) - earlier_threads
    is_stalled = any(not thread.daemon for thread in new_threads)
    if status == _INTERRUPTED and is_stalled:
        _leave(status)
    sys.exit(status)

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
from collections.abc import Sequence
from typing import NoReturn

from absl import flags

from optax_ema_ext._cli import _flags
from optax_ema_ext._util import _messages

_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_INTERRUPTED = 130
_BROKEN_PIPE = 141  # As a shell reports SIGPIPE.
_PATIENCE = 8  # The seconds that cleaning up may take after a signal.


def _report(message: object, *_: object, is_timed: bool = False) -> None:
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
        print(_flags.help_text(next((x for x in argv if x in _flags.COMMANDS), None)))
        return 0
    try:
        command, paths, options = _flags.parse(argv)
    except flags.Error as error:
        _report(error)
        return 2
    try:
        # Help and bad flags need not wait for these.
        from optax_ema_ext._checkpoints import _installation
        from optax_ema_ext._cli import _commands

        _installation.check_writing("The command")
    except ImportError as error:
        _report(error)
        return 1

    report = functools.partial(_report, is_timed=command == "follow")
    gc.freeze()  # Or Python spends time at exit on what the imports made.
    logging.disable(logging.CRITICAL)  # gcsfs logs each error, with a traceback.
    try:
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.filterwarnings("error", category=_messages.OrderWarning)
            warnings.showwarning = report
            getattr(_commands, command)(paths, options)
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
    deadline.daemon, threads = True, set(threading.enumerate())

    def interrupt(*_: object) -> None:
        if not deadline.is_alive():  # A second signal must not cut the cleaning short.
            deadline.start()
            raise KeyboardInterrupt

    handlers = {x: signal.getsignal(x) for x in _SIGNALS}
    for number in (x for x in _SIGNALS if handlers[x] is not signal.SIG_IGN):  # nohup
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
    stalled = [x for x in set(threading.enumerate()) - threads if not x.daemon]
    if status == _INTERRUPTED and stalled:
        _leave(status)
    sys.exit(status)

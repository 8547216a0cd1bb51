"""The `optax-ema` command. It is a client of `posthoc.Run`."""

import gc
import logging
import signal
import sys
import warnings
from collections.abc import Sequence

from absl import flags

from optax_ema_ext._cli import _flags


def _report(message: object, *_: object) -> None:
    print(f"optax-ema: {' '.join(str(message).splitlines())}", file=sys.stderr)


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
    from optax_ema_ext._cli import _commands  # Help and bad flags need not wait for it.

    gc.freeze()  # Or Python spends time at exit on what the imports made.
    logging.disable(logging.CRITICAL)  # gcsfs logs each error, with a traceback.
    # A scheduler's SIGTERM then clears an unfinished output, as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.filterwarnings("error", "The checkpoints are given out of order")
            warnings.showwarning = _report
            getattr(_commands, command)(paths, options)
    except (OSError, ValueError, ImportError, MemoryError, UserWarning) as error:
        _report(error)
        return 1
    except KeyboardInterrupt:
        _report("Interrupted.")
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
        logging.disable(logging.NOTSET)
    return 0


def run() -> None:
    """The entry point."""
    sys.exit(_main(sys.argv))

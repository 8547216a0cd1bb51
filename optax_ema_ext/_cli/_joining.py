"""Starts `jax.distributed` for `--distributed`."""

import re
import signal
import socket
import threading
import warnings

from absl.flags import FlagValues

from optax_ema_ext._io import _installation
from optax_ema_ext._io._team import Team

_HEARTBEAT = 60  # The seconds after which a silent process counts as dead.
_REMINDER = 20  # The seconds after which a process says what it is waiting for.
_WAITING = (
    "Waiting for the other processes, for five minutes at most. All need the same "
    "--coordinator and --num_processes, and each its own --process_id."
)


def _check(address: str, is_first: bool) -> None:
    """With a port that it cannot use, JAX would crash or wait without a word."""
    found = re.fullmatch(r".+:(\d+)", address)
    if not (found and 0 < int(found[1]) < 2**16):
        raise ValueError(
            f"--coordinator takes HOST:PORT, as node0:8476; got {address}."
        )
    try:
        if is_first:
            socket.create_server(("", int(found[1]))).close()
    except OSError as error:
        raise OSError(
            f"Process 0 cannot listen at {address}. Give --coordinator another port. "
            f"{error}"
        ) from error


def join(options: FlagValues) -> Team:
    """The processes that run this command. It returns once all have started."""
    if not options.distributed:
        return Team()
    _installation.check_joining()
    address = options.coordinator
    if address is not None:
        _check(address, is_first=options.process_id == 0)
    import jax

    jax.config.update("jax_platforms", "cpu")  # Leave accelerators to the training job.
    peers = address, options.num_processes, options.process_id
    handler = signal.getsignal(signal.SIGTERM)
    reminder = threading.Timer(_REMINDER, warnings.warn, [_WAITING])
    reminder.start()
    try:
        jax.distributed.initialize(
            *peers,
            cluster_detection_method=None if None in peers else "deactivate",
            heartbeat_timeout_seconds=_HEARTBEAT,
        )
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            "--distributed could not find the other processes. Start them with srun or "
            "mpirun, or pass each --coordinator=HOST:PORT, --num_processes=N and its "
            f"own --process_id from 0 to N - 1. JAX says: {error}"
        ) from error
    finally:
        reminder.cancel()
    signal.signal(signal.SIGTERM, handler)  # JAX's would only note a preemption.
    team = Team(is_shared=True)
    if team.index:  # Process 0 gives the same ones.
        warnings.showwarning = lambda *_: None
    return team

"""Starts `jax.distributed` for `--distributed`, and never joins another program's job.

A process that connects to a trainer's coordinator makes that trainer abort. So by
default JAX gets a port that it would not choose itself. At an address that the user
gives, process 0 only says on which free port its coordinator listens.
"""

import contextlib
import os
import re
import signal
import socket
import threading
import time
import warnings
import zlib
from typing import NamedTuple

from absl.flags import FlagValues

from optax_ema_ext._checkpoints import _installation
from optax_ema_ext._checkpoints.storage._team import Team

_DEFAULT_PORTS = range(17100, 19100)  # JAX's own are near 8480, and above 55000.
_HEARTBEAT = 60  # The seconds after which a silent process counts as dead.
_REMINDER = 20  # The seconds after which a process says what it is waiting for.
_PATIENCE = 300  # The seconds that a process waits for process 0 to start.
_REPLY = 10  # The seconds that process 0 has to greet a process that has reached it.
_WAITING = (
    "Waiting for the other processes, for five minutes at most. All need the same "
    "--coordinator, --num_processes and --output, and each its own --process_id."
)
_FLAGS = (
    "Pass each process --coordinator=HOST:PORT, with the host of process 0 and a free "
    "port. Except under srun or mpirun, also pass --num_processes=N and its own "
    "--process_id from 0 to N - 1."
)


class _Peers(NamedTuple):
    """The first arguments of `jax.distributed.initialize`. JAX finds what is None."""

    address: str | None
    num_processes: int | None
    process_id: int | None


def join(options: FlagValues) -> Team:
    """The processes that run this command. It returns once all have started."""
    if not options.distributed:
        return Team()
    _installation.check_joining()
    job = zlib.crc32(os.fsencode(options.output or ""))  # It tells two exports apart.
    reminder = threading.Timer(_REMINDER, warnings.warn, [_WAITING])
    reminder.start()
    try:
        peers = _Peers(None, options.num_processes, options.process_id)
        if options.coordinator is not None:
            peers = _meet_at(options.coordinator, peers, job)
        _initialize(peers, _DEFAULT_PORTS[job % len(_DEFAULT_PORTS)])
    finally:
        reminder.cancel()
    team = Team(is_shared=True)
    if team.index != 0:  # Process 0 gives the same warnings.
        warnings.showwarning = lambda *_: None
    return team


def _initialize(peers: _Peers, default_port: int) -> None:
    """Starts `jax.distributed` on the CPU, whatever was set for a trainer."""
    import jax

    jax.config.update("jax_platforms", "cpu")  # Leave accelerators to the training job.
    # A job's script may have set these for its trainer.
    os.environ.pop("JAX_COORDINATOR_ADDRESS", None)
    os.environ.pop("JAX_COORDINATOR_BIND_ADDRESS", None)
    os.environ["JAX_COORDINATOR_PORT"] = str(default_port)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        jax.distributed.initialize(
            *peers,
            cluster_detection_method="deactivate" if peers.address else None,
            heartbeat_timeout_seconds=_HEARTBEAT,
        )
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            "--distributed could not find the other processes, as under Open MPI 5 or "
            f"on a TPU pod without libtpu. {_FLAGS} JAX says: {error}"
        ) from error
    signal.signal(signal.SIGTERM, handler)  # JAX's handler only notes a preemption.


def _meet_at(address: str, given: _Peers, job: int) -> _Peers:
    """Meets process 0 at the user's address, to agree on the coordinator's address."""
    match = re.fullmatch(r"(.+):(\d+)", address)
    if not (match and 0 < int(match[2]) < 2**16):
        raise ValueError(
            f"--coordinator takes HOST:PORT, as node0:17000; got {address}."
        )
    host = match[1]
    port = int(match[2])
    count = _flag_or_launcher(
        given.num_processes, "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"
    )
    index = _flag_or_launcher(given.process_id, "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
    greeting = f"optax-ema {job} "
    if index == 0:
        free_port = _start_greeting(port, greeting)
    else:
        free_port = _await_greeting(host.strip("[]"), port, greeting)
    return _Peers(f"{host}:{free_port}", count, index)


def _flag_or_launcher(flag: int | None, of_slurm: str, of_mpi: str) -> int:
    """A flag's value, or else that of the launcher's environment variable.

    mpirun may run inside an allocation of Slurm's, so mpirun's variable comes first.
    """
    if flag is not None:
        return flag
    value = os.environ.get(of_mpi, os.environ.get(of_slurm))
    if value is None:
        raise ValueError(f"--coordinator is not enough here. {_FLAGS}")
    return int(value)


def _listen(port: int) -> socket.socket:
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    return socket.create_server(("", port), family=family, dualstack_ipv6=is_dual)


def _start_greeting(port: int, greeting: str) -> int:
    """Tells each process that connects a port that is free, and returns that port."""
    try:
        server = _listen(port)
    except OSError as error:
        raise OSError(
            f"Process 0 cannot listen on port {port}, which a training job may be "
            f"using. Give --coordinator another port. {error}"
        ) from error
    with _listen(0) as probe:
        free_port = probe.getsockname()[1]

    def greet() -> None:
        while True:
            with contextlib.suppress(ConnectionError), server.accept()[0] as peer:
                peer.sendall(f"{greeting}{free_port}\n".encode())

    threading.Thread(target=greet, daemon=True).start()
    return free_port


def _await_greeting(host: str, port: int, greeting: str) -> int:
    """Returns the free port that process 0 names in its greeting.

    It sends nothing, so another program that listens at the address is not disturbed.
    """
    with _connect(host, port) as connection:
        try:
            line = connection.recv(100).decode(errors="replace")
        except OSError:
            line = ""
    if not line.startswith(greeting):
        raise OSError(
            f"{host}:{port} is in use by another job, or by an export with another "
            "--output. Give --coordinator another port."
        )
    return int(line.removeprefix(greeting))


def _connect(host: str, port: int) -> socket.socket:
    """Connects to process 0, and keeps trying while that process starts."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return socket.create_connection((host, port), _REPLY)
        except OSError as error:
            if time.monotonic() > deadline:
                raise OSError(
                    f"Process 0 did not listen at {host}:{port} within five minutes. "
                    f"Check that address, and the log of process 0. {error}"
                ) from error
            time.sleep(0.2)

"""Starts `jax.distributed` for `--distributed`."""

import re
import signal
import warnings

from absl.flags import FlagValues

from optax_ema_ext._io._team import Team

_HEARTBEAT = 60  # The seconds after which a silent process counts as dead.


def join(options: FlagValues) -> Team:
    """The processes that run this command. It returns once all have started."""
    if not options.distributed:
        return Team()
    address = options.coordinator
    if address is not None and not re.fullmatch(r".+:\d{1,5}", address):
        raise ValueError(
            f"--coordinator takes HOST:PORT, as node0:8476; got {address}."
        )
    import jax

    jax.config.update("jax_platforms", "cpu")  # Leave accelerators to the training job.
    peers = address, options.num_processes, options.process_id
    handler = signal.getsignal(signal.SIGTERM)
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
    signal.signal(signal.SIGTERM, handler)  # JAX's would only note a preemption.
    team = Team(is_shared=True)
    if team.index:  # Process 0 gives the same ones.
        warnings.showwarning = lambda *_: None
    return team

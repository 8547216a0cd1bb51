"""The job that distributed_test.py runs, in a network namespace of its own.

Two processes train a sharded model without a break. They train it again, save,
and are killed. Two new ones resume, and compare the two ends.
"""

import fcntl
import functools
import os
import pathlib
import signal
import socket
import struct
import subprocess
import sys


def launch(folder):
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))]:
        sys.exit("Run this under `unshare -rn`, so that gloo stays on loopback.")
    with socket.socket() as handle:  # `ip link set lo up`
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0x49))
    for port, phase, expected in (
        (29500, "crash", -signal.SIGKILL),
        (29501, "resume", 0),
    ):
        command = [sys.executable, __file__, folder, phase, str(port)]
        workers = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
        try:
            codes = [worker.wait(timeout=200) for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
        if expected not in codes or (expected == 0 and any(codes)):
            sys.exit(f"{phase}: the workers ended with {codes}")


def work(folder, phase, port, rank):
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
    import orbax.checkpoint as ocp
    from jax.experimental import multihost_utils

    import optax_ema_ext as oe

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    folder = pathlib.Path(folder)
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    rows = jax.NamedSharding(mesh, jax.P("x"))
    tx = optax.chain(
        optax.adam(0.01), oe.dynamic_ema(0.99, every=3), oe.posthoc.track()
    )

    @jax.jit
    def start():
        params = {"w": jax.random.normal(jax.random.key(0), (8, 8))}
        params = jax.lax.with_sharding_constraint(params, rows)
        return tx.init(params), params

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(state, params, n):
        x = jax.random.normal(jax.random.key(n), (4, 8))
        grads = jax.grad(lambda p: jnp.mean((x @ p["w"] - x) ** 2))(params)
        updates, state = tx.update(grads, state, params)
        return state, optax.apply_updates(params, updates)

    def train(carry, steps, writer=None):
        for n in steps:
            carry = step(*carry, n)
            if writer and n % 4 == 0:
                writer.save(*carry)
        return carry

    def gather(tree):
        return multihost_utils.process_allgather(tree, tiled=True)

    checkpointer = ocp.StandardCheckpointer()
    with oe.posthoc.SnapshotWriter(folder / "snapshots") as writer:
        if phase == "crash":
            checkpointer.save(folder / "unbroken", train(start(), range(1, 13)))
            carry = train(start(), range(1, 6), writer)
            checkpointer.save(folder / "step_5", carry)
            checkpointer.wait_until_finished()
            train(carry, range(6, 10), writer)
            os.kill(os.getpid(), signal.SIGKILL)
        state, params = train(
            checkpointer.restore(folder / "step_5", start()), range(6, 13), writer
        )

    unbroken = checkpointer.restore(folder / "unbroken", start())
    jax.tree.map(np.testing.assert_array_equal, *gather(((state, params), unbroken)))
    assert not oe.get_ema(state, params)["w"].is_fully_addressable
    run = oe.posthoc.load(folder / "snapshots")
    rebuilt = run.reconstruct(sigma_rel=0.1, like=params)
    assert rebuilt["w"].sharding == params["w"].sharding
    tracked = oe.get_ema(state, params, name="power_0.1")
    np.testing.assert_allclose(gather(rebuilt)["w"], gather(tracked)["w"], atol=1e-6)
    print(f"rank {rank} resumed exactly, with snapshots {run.steps}", flush=True)


if __name__ == "__main__":
    (launch if len(sys.argv) == 2 else work)(*sys.argv[1:])

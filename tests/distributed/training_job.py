"""The job that jobs_test.py runs, in a network namespace of its own.

Two processes train a sharded model without a break. They train it again, save,
and are killed. Two new ones resume, and compare the two ends.
"""

import functools
import os
import pathlib
import signal
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.formats.zarr import _zarr


def work(folder, phase, port, rank):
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
    rebuild_in_parts(folder, params)
    print(f"rank {rank} resumed exactly, with snapshots {run.steps}", flush=True)


def rebuild_in_parts(folder, params):
    """Each process reads half; one may also work alone, or hold pmap's arrays."""
    abstract = {"w": jax.ShapeDtypeStruct((8, 8), "f", sharding=params["w"].sharding)}
    checkpoints = [folder / "step_5", folder / "unbroken"]
    for run in (
        oe.posthoc.load(folder / "snapshots"),
        oe.posthoc.load(checkpoints, root="1"),
    ):
        real = _zarr.Array.read
        with mock.patch.object(
            _zarr.Array, "read", autospec=True, side_effect=real
        ) as read:
            found = run.reconstruct(last=2, like=abstract)["w"]
        first = 4 * jax.process_index()
        rows = sorted(call.args[1][0] for call in read.call_args_list)
        assert rows == sorted([(first, first + 2), (first + 2, first + 4)] * 2), rows
        if jax.process_index() == 0:
            alone = run.reconstruct(last=2)["w"]
            for shard in found.addressable_shards:
                np.testing.assert_array_equal(shard.data, alone[shard.index])
            run.export(run.fit(last=2), folder / "exported", overwrite=True)

    # Each process scores differently, and yet both must take the same turns.
    sign, scores = 1 - 2 * jax.process_index(), iter(range(9, 0, -1))
    run = oe.posthoc.load(folder / "snapshots")
    found = run.search(lambda _: sign * next(scores), like=abstract, budget=3)
    assert list(found.scores.values()) == [9, 8, 7], found

    copies = jax.pmap(lambda x: (oe.posthoc.track().init(x), x))(np.ones((2, 3), "f"))
    with oe.posthoc.SnapshotWriter(folder / "pmap") as writer:
        writer.save(*jax.tree.map(lambda x: x[0], copies))
    np.testing.assert_array_equal(oe.posthoc.load(folder / "pmap").reconstruct(0.1), 1)


if __name__ == "__main__":
    work(*sys.argv[1:])

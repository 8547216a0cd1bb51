"""One process of a job that makes several exports, and prints what became of each.

python -m tests.distributed.worker PORT COUNT RANK TASKS_AS_JSON
"""

import json
import sys
import time
import warnings
from unittest import mock

import jax
import numpy as np

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.formats.zarr import _zarr_writer
from optax_ema_ext._checkpoints.stored import _regions

PIECE = 64  # So that small arrays have many pieces.


def export(rank, run, output, *, last=3, options=(), trouble=None, victim=1, **form):
    """Returns the bytes that this process read. `trouble` befalls the victim alone."""
    read, trouble = [0], rank == victim and trouble

    def progress(done, _):
        read.append(done)
        if trouble == "full":
            raise OSError("The disk is full.")

    opened = oe.posthoc.load(run, **dict(options))
    fit = opened.fit(last=last - (trouble == "other window"))
    if trouble == "late":
        time.sleep(45)
    real = _zarr_writer._store_manifest
    store = (lambda *_: None) if trouble == "lost part" else real
    with mock.patch.object(_zarr_writer, "_store_manifest", store):
        opened.export(fit, output, distributed=True, progress=progress, **form)
    return max(read)


def snapshots(rank, folder):
    """Saves weights of n at step n. They are sharded, replicated, and on the host."""
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))

    def at(n):
        def placed(*spec):
            values = np.arange(400, dtype="f").reshape(8, 50) + n
            sharding = jax.NamedSharding(mesh, jax.P(*spec))
            return jax.make_array_from_callback((8, 50), sharding, lambda x: values[x])

        return {"rows": placed("x"), "copies": placed(), "scale": np.float32(n)}

    tx = oe.posthoc.track()
    state = jax.jit(tx.init)(at(0))
    with oe.posthoc.SnapshotWriter(folder, max_to_keep=3) as writer:
        for n in range(1, 5):
            state = jax.jit(tx.update)(None, state, at(n))[1]
            writer.save(state, at(n))


def main(port, count, rank, tasks):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        f"127.0.0.1:{port}", int(count), int(rank), None, "deactivate"
    )
    _regions.PIECE = PIECE
    for task in json.loads(tasks):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                result = (snapshots if "folder" in task else export)(int(rank), **task)
            except (OSError, ValueError) as error:
                result = f"{type(error).__name__}: {error}"
        said = [str(x.message) for x in caught if x.category is UserWarning]
        print("=", json.dumps([result, said]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

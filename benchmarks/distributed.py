"""An export by 1, 2 and 4 processes, each with its own capped link to a bucket.

    python -m benchmarks.distributed

The model is mostly one leaf, saved in 32 shards with Adam's state. The times are those
of `load` and `export`, after start-up. It runs itself in a network namespace (Linux).
"""

import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import threading

from benchmarks import measuring
from tests import bucket, loopback

COUNT, SHAPE, SHARDS, REPEATS = 10, (2**15, 2**10), 32, 3
BANDWIDTH, LATENCY, MEMORY = 25e6, 0.02, 2**29


def prepare(folder):
    import jax
    import numpy as np
    import optax
    import orbax.checkpoint as ocp

    rng = np.random.default_rng(0)
    start = {f"w{n}": rng.standard_normal((256, 256), "f") for n in range(20)}
    start["embed"] = rng.standard_normal(SHAPE, "f")
    chunks = ocp.SaveArgs(chunk_byte_size=start["embed"].nbytes // SHARDS)
    with ocp.CheckpointManager(folder) as manager:
        for step in range(COUNT):
            params = {k: x + np.float32(step / 100) for k, x in start.items()}
            adam = optax.ScaleByAdamState(np.array(step), params, params)
            tree = {"params": params, "opt_state": adam}
            args = jax.tree.map(lambda _: chunks, tree)
            manager.save(step, args=ocp.args.PyTreeSave(tree, args))


def work(run, output, port, count, rank):
    import gcsfs  # noqa: F401
    import jax
    from jax.experimental import multihost_utils

    from optax_ema_ext import posthoc

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, int(count), int(rank), None, "deactivate")
    multihost_utils.sync_global_devices("start")

    def export():
        opened = posthoc.load(run, memory=MEMORY)
        opened.export(opened.fit(last=COUNT), output, drop_in=True, distributed=True)

    print(json.dumps(measuring.call(export)[:2]))


def job(links, run, output, port):
    """The time of the slowest process, and each one's memory and bytes downloaded."""
    children = []
    for rank, link in enumerate(links):
        link.counts.clear()
        names = "STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"
        env = os.environ | dict.fromkeys(names, link.url) | {"JAX_PLATFORMS": "cpu"}
        words = map(str, ["work", run, output, port, len(links), rank])
        line = [sys.executable, "-m", __spec__.name, *words]
        children.append(subprocess.Popen(line, env=env, stdout=subprocess.PIPE))
    rows = [json.loads(x.communicate()[0].splitlines()[-1]) for x in children]
    seconds, peaks = zip(*rows, strict=True)
    return max(seconds), max(peaks), [link.counts["bytes"] for link in links]


def measure():
    server, url = bucket.fresh()
    links = [bucket.Emulator() for _ in range(4)]
    for link in links:
        link.objects, link.generations = server.objects, server.generations
        link.bandwidth, link.latency = BANDWIDTH, LATENCY
        threading.Thread(target=link.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        measuring.fresh(prepare, f"{folder}/run")
        server.upload(pathlib.Path(folder, "run"), f"{url}/run")
    times = {1: [], 2: [], 4: []}
    for turn in range(REPEATS):
        for count, own in times.items():
            port = 20000 + 10 * turn + count
            seconds, peak, read = job(
                links[:count], f"{url}/run", f"{url}/{port}", port
            )
            own.append(seconds)
            print(
                f"{count} processes: {seconds:.1f} s, at most {peak / 1e6:.0f} MB of "
                f"memory; MB read by each: {[round(x / 1e6) for x in read]}",
                flush=True,
            )
    medians = {count: statistics.median(own) for count, own in times.items()}
    for count, seconds in medians.items():
        print(f"Median of {count}: {seconds:.1f} s, {seconds / medians[1]:.2f} of one")


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        work(*sys.argv[2:])
    elif sys.argv[1:] == ["inside"]:
        measure()
    else:
        line = [sys.executable, "-m", __spec__.name, "inside"]
        sys.exit(subprocess.call(loopback.command([line])))

"""Post-hoc averaging at scale: large models, long runs, many windows, two processes.

    python -m benchmarks.posthoc_scale [--parts=large,long,thinning,processes]

Memory is the growth of a fresh process's peak resident size (Linux).
"""

import functools
import pathlib
import subprocess
import sys
import tempfile
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl import app, flags, logging
from etils import epath

import optax_ema_ext as oe
from benchmarks import measuring
from tests import loopback

PARTS = flags.DEFINE_list(
    "parts", ["large", "long", "thinning", "processes"], "What to run."
)
WIDTHS = np.geomspace(0.03, 0.25, 8)


def walk(tx, shapes, times, stride, sharding=None, seed=0):
    """Yields the state and the weights of a random walk, every `stride` steps."""

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(carry, key):
        def step(carry, key):
            noise = {shape: jax.random.normal(key, shape) for shape in set(shapes)}
            params = [x + 1e-3 * noise[x.shape] for x in carry[1]]
            return (tx.update(None, carry[0], params)[1], params), None

        return jax.lax.scan(step, carry, jax.random.split(key, stride))[0]

    rng = np.random.default_rng(seed)
    params = [
        jax.device_put(0.02 * rng.standard_normal(x, "f"), sharding) for x in shapes
    ]
    carry = tx.init(params), params
    for key in jax.random.split(jax.random.key(seed), times):
        carry = advance(carry, key)
        yield carry


def write(folder, *arguments):
    with oe.posthoc.SnapshotWriter(folder) as writer:
        for carry in walk(oe.posthoc.track(), *arguments):
            writer.save(*carry)


def write_sharded(folder, *arguments):
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    write(folder, *arguments, jax.NamedSharding(mesh, jax.P("x")))


def restore_all(folder):
    for snapshot in sorted(pathlib.Path(folder).iterdir()):
        for item in ("power_0.05", "power_0.1", "live"):
            handler = ocp.PyTreeCheckpointHandler()
            tree = handler.metadata(epath.Path(snapshot / item)).tree
            how = [ocp.RestoreArgs(restore_type=np.ndarray) for _ in tree]
            args = ocp.args.PyTreeRestore(restore_args=how)
            ocp.Checkpointer(handler).restore(snapshot / item, args=args)


def measure(folder, what):
    logging.set_verbosity(logging.ERROR)
    run = oe.posthoc.load(folder)
    jnp.zeros(1).block_until_ready()
    calls = {
        "load": lambda: oe.posthoc.load(folder),
        "fit": lambda: run.fit(0.15),
        "plain Orbax restores": lambda: restore_all(folder),
        "reconstruct": lambda: run.reconstruct(0.2),
        "sweep of 8 widths": lambda: run.sweep(lambda _: 0, WIDTHS),
        "export": lambda: run.export(run.fit(0.2), f"{folder}/../out", overwrite=True),
    }
    return measuring.call(calls[what])


def large():
    for millions, times in ((50, 8), (150, 4)):
        print(f"\n{millions}M weights, {times} snapshots; the median of 3")
        names = "plain Orbax restores", "reconstruct", "sweep of 8 widths", "export"
        with tempfile.TemporaryDirectory() as name:
            folder = f"{name}/run"
            measuring.fresh(write, folder, [(1000, 2000)] * (millions // 2), times, 8)
            rows = [
                [measuring.fresh(measure, folder, x) for x in names] for _ in range(3)
            ]
        for name, (seconds, peak, read) in zip(names, np.median(rows, 0), strict=True):
            copies = peak / millions / 4e6
            print(
                f"  {name:<22}{seconds:6.1f} s{copies:6.2f} float32 "
                f"copies{read / 1e9:6.2f} GB read"
            )


def long():
    with tempfile.TemporaryDirectory() as folder:
        seconds = []
        with oe.posthoc.SnapshotWriter(folder) as writer:
            for carry in walk(oe.posthoc.track(), [(8,)], 1000, 1000):
                jax.block_until_ready(carry)
                start = time.perf_counter()
                writer.save(*carry)  # It waits for the one before.
                seconds.append(time.perf_counter() - start)
        print("\n1,000 snapshots, a million steps")
        for first in (5, 980):
            print(
                f"  saves {first + 1} to {first + 20}: "
                f"{1e3 * np.median(seconds[first:][:20]):.0f} ms each"
            )
        for name in ("load", "fit"):
            seconds, peak, _ = measuring.fresh(measure, folder, name)
            print(f"  {name}: {seconds:.2f} s, {peak / 1e6:.0f} MB")


def thinning():
    """16 that thinning kept of 200, against 16 evenly spaced, on a random walk."""
    online = [oe.power_ema(width, name=str(width)) for width in WIDTHS]
    tx = optax.chain(oe.posthoc.track(), *online)
    even = {round(200 * n / 16) for n in range(1, 17)}
    with tempfile.TemporaryDirectory() as folder:
        with (
            oe.posthoc.SnapshotWriter(f"{folder}/thinned", max_to_keep=16) as thinned,
            oe.posthoc.SnapshotWriter(f"{folder}/even") as spaced,
        ):
            for n, (state, params) in enumerate(walk(tx, [(4096,)], 200, 40), 1):
                thinned.save(state, params)
                if n in even:
                    spaced.save(state, params)
        runs = [oe.posthoc.load(f"{folder}/{name}") for name in ("thinned", "even")]
        ratios = []
        for width in WIDTHS:
            true = oe.get_ema(state, name=str(width))[0]
            a, b = (np.linalg.norm(x.reconstruct(width)["0"] - true) for x in runs)
            ratios.append(a / b)
    print(f"\n200 saves with max_to_keep=16 leave {[x // 40 for x in runs[0].steps]}")
    print("  error over that of 16 evenly spaced, by width:", np.round(ratios, 2))
    print(f"  geometric mean {np.exp(np.mean(np.log(ratios))):.2f}")


def worker(folder, count, rank):
    """Rebuilds onto a mesh of two devices, in `count` processes."""
    jax.config.update("jax_num_cpu_devices", 2 // count)
    if count > 1:
        address = "127.0.0.1:29500"
        jax.distributed.initialize(
            address,
            count,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    like = [jax.ShapeDtypeStruct((1000, 2000), jnp.float32, sharding=rows)] * 75
    words = jax.jit(lambda x: jax.lax.bitcast_convert_type(x, jnp.uint32).sum())
    words(jnp.zeros((1000, 2000), device=rows))  # Start-up: the backend and its links.
    run, result = oe.posthoc.load(folder), []
    seconds, peak, read = measuring.call(
        lambda: result.extend(run.reconstruct(0.2, like=like))
    )
    print(
        f"  process {rank + 1} of {count}: {seconds:.1f} s, {peak / 1e6:.0f} MB, "
        f"{read / 1e9:.2f} GB read, checksum {sum(int(words(x)) for x in result):x}",
        flush=True,
    )


def processes():
    print("\n150M weights, 4 snapshots that were saved in 4 shards", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        measuring.fresh(write_sharded, folder, [(1000, 2000)] * 75, 4, 8)
        for count in (1, 2):
            script = "from benchmarks.posthoc_scale import worker; worker{!r}"
            calls = [script.format((folder, count, rank)) for rank in range(count)]
            commands = [[sys.executable, "-c", call] for call in calls]
            subprocess.run(loopback.command(commands), check=True)


def main(_):
    logging.set_verbosity(logging.ERROR)
    warnings.filterwarnings("ignore", "This average is rebuilt")
    parts = {"large": large, "long": long, "thinning": thinning, "processes": processes}
    for part in PARTS.value:
        parts[part]()


if __name__ == "__main__":
    app.run(main)

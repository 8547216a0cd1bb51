"""Time and peak memory of `fit` on a long run, and of `reconstruct` on a large model.

Each is measured in a fresh process, as the growth of its resident memory (Linux).
"""

import concurrent.futures
import multiprocessing
import pathlib
import re
import tempfile
import time

import jax
import jax.numpy as jnp

import optax_ema_ext as oe


def write(folder, shapes, times, stride):
    """Snapshots of a tracker that follows a random walk."""
    tx = oe.posthoc.track()

    def step(carry, key):
        params = [x + 1e-3 * jax.random.normal(key, x.shape) for x in carry[1]]
        return (tx.update(None, carry[0], params)[1], params), None

    params = [jnp.ones(shape) for shape in shapes]
    carry = tx.init(params), params
    with oe.posthoc.SnapshotWriter(folder) as writer:
        for key in jax.random.split(jax.random.key(0), times):
            carry = jax.lax.scan(step, carry, jax.random.split(key, stride))[0]
            writer.save(*carry)


def resident(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def measure(folder, method, target):
    run = oe.posthoc.load(folder)
    jnp.zeros(1).block_until_ready()
    before, start = resident("VmRSS"), time.perf_counter()
    getattr(run, method)(**target)
    return time.perf_counter() - start, resident("VmHWM") - before


def fresh(*arguments):
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(measure, *arguments).result()


def main():
    with tempfile.TemporaryDirectory() as folder:
        write(folder, [(8,)], times=128, stride=7813)
        for target in ({"sigma_rel": 0.15}, {"decay": 0.99999}):
            seconds, peak = fresh(folder, "fit", target)
            print(f"fit {target}, 1e6 steps: {seconds:.2f} s, {peak / 1e6:.0f} MB")
    for millions, times in ((50, 4), (50, 16), (150, 4)):
        with tempfile.TemporaryDirectory() as folder:
            write(folder, [(1000, 2000)] * (millions // 2), times, stride=2)
            seconds, peak = fresh(folder, "reconstruct", {"sigma_rel": 0.2})
            print(
                f"reconstruct {millions}M weights, {times} times: {seconds:.1f} s, "
                f"{peak / millions / 4e6:.2f} float32 copies"
            )


if __name__ == "__main__":
    main()

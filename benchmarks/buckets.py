"""The mean of 6 Orbax checkpoints in the bucket emulator, beside a script by hand.

    python -m benchmarks.buckets

Each request takes 40 ms, and each download runs at 100 MB/s. The times are those of the
calls alone, in fresh processes, and the emulator shares the machine's cores.
"""

import pathlib
import statistics
import tempfile

from benchmarks import measuring
from tests import bucket

COUNT, LEAVES, REPEATS = 6, 100, 3


def prepare(folder, size):
    import numpy as np
    import orbax.checkpoint as ocp

    rng = np.random.default_rng(0)
    start = rng.standard_normal((LEAVES, size), np.float32)
    with ocp.CheckpointManager(folder) as manager:
        for step in range(COUNT):
            tree = {f"w{n}": x + np.float32(step / 100) for n, x in enumerate(start)}
            manager.save(step, args=ocp.args.PyTreeSave(tree))


def ours(url):
    import gcsfs  # noqa: F401

    from optax_ema_ext import posthoc
    from optax_ema_ext._checkpoints.outputs import _rebuilding  # noqa: F401  It imports JAX.

    return measuring.call(lambda: posthoc.load(url).reconstruct(last=COUNT))


def by_hand(url):
    import gcsfs  # noqa: F401
    import orbax.checkpoint as ocp

    def mean():
        sums = {}
        for step in range(COUNT):
            for name, x in (
                ocp.PyTreeCheckpointer().restore(f"{url}/{step}/default").items()
            ):
                sums[name] = sums.get(name, 0) + x
        return {name: x / COUNT for name, x in sums.items()}

    return measuring.call(mean)


def main():
    for title, size in (("small leaves", 4096), ("1 GB each", 2_500_000)):
        server, url = bucket.fresh()
        with tempfile.TemporaryDirectory() as folder:
            measuring.fresh(prepare, folder, size)
            server.upload(pathlib.Path(folder), url := f"{url}/run")
        server.latency, server.speed = 0.04, 1e8
        rows = {ours: [], by_hand: []}
        for _ in range(REPEATS):
            for contender, own in rows.items():
                server.counts.clear()
                seconds, peak, _ = measuring.fresh(contender, url)
                own.append((seconds, peak, server.counts["requests"]))
        print(f"\n{COUNT} checkpoints of {LEAVES} leaves, {title}: medians")
        times = []
        for contender, own in rows.items():
            seconds, peak, requests = map(statistics.median, zip(*own, strict=True))
            times.append(seconds)
            print(
                f"  {contender.__name__:<10}{seconds:6.2f} s{peak / 1e6:7.0f} "
                f"MB{requests:6} requests"
            )
        print(f"  ratio     {times[0] / times[1]:6.2f}", flush=True)
        server.objects.clear()


if __name__ == "__main__":
    main()

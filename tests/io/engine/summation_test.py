"""Sums over any format, against float64; and what they read and hold."""

import collections
import platform
import sys
import tracemalloc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._io import _regions
from tests import common, stored

DTYPES = jnp.bfloat16, np.float16, np.float32, np.float64, np.int32, np.bool_
WRITERS = (
    stored.orbax,
    lambda path, arrays: stored.file(path.with_suffix(".safetensors"), arrays),
    stored.hugging_face,
    lambda path, arrays: stored.hugging_face(path, arrays, shards=2),
)

FREED_BY_THREADS = """
import threading, psutil
from optax_ema_ext._io import _heap

heap, kept, resident = _heap.Heap(), [], lambda: psutil.Process().memory_info().rss
def work():
    blocks = [b"x" * 2**16 + bytes([n % 2]) for n in range(4000)]
    kept.extend(blocks[::100])  # These pin the heap, as a cache's entries would.
thread = threading.Thread(target=work)
thread.start(), thread.join()
before = resident()
heap.trim()
print((before - resident()) // 2**20)
"""


class SummationTest(common.TestCase):
    @parameterized.parameters(range(12))
    def test_random_runs_equal_float64_rounded_once(self, seed):
        rng, folder = np.random.default_rng(seed), self.folder()
        self.enter_context(mock.patch.object(_regions, "PIECE", rng.choice([7, 2**20])))
        start = {}
        for n, dtype in enumerate([np.float32, *rng.choice(DTYPES, 5)]):
            rank = rng.integers(4 if jnp.issubdtype(dtype, jnp.floating) else 2)
            start[f"layer.{n}"] = rng.normal(0, 9, rng.integers(1, 7, rank)), dtype
        steps = np.cumsum(rng.integers(1, 999, rng.integers(2, 6))).tolist()
        frozen = {"frozen": np.float32([-0.0, 1e-30, -np.inf, 1.3])}
        trees = [
            frozen
            | {k: np.array(rng.normal(x)).astype(t) for k, (x, t) in start.items()}
            for _ in steps
        ]
        inputs = {
            step: rng.choice(WRITERS)(folder / str(step), tree)
            for step, tree in zip(steps, trees, strict=True)
        }
        before, weights = common.files(folder), rng.uniform(0.1, 1, len(steps))
        expected = trees[-1] | {
            key: np.array(
                np.average([x[key].astype(float) for x in trees], 0, weights)
            ).astype(dtype)
            for key, (_, dtype) in start.items()
            if jnp.issubdtype(dtype, jnp.floating)
        }
        run, outputs = oe.posthoc.load(inputs), self.folder()
        results = [stored.flat(run.reconstruct(weights=weights)) for _ in range(2)]
        for name in ("folder", "one.safetensors"):
            run.export(run.fit(weights=weights), outputs / name)
            results.append(stored.read(outputs / name))
        for key, x in expected.items():
            if x.dtype == np.float64:  # The reference has rounding errors of its own.
                np.testing.assert_allclose(results[0][key], x, atol=1e-13, rtol=0)
                expected[key] = results[0][key]
        for found in results:
            common.assert_same_bits(found, expected)
        self.assertEqual(common.files(folder), before)

    def test_bfloat16_is_not_rounded_twice(self):
        """By way of float32, 1 + 2**-8 + 2**-30 becomes a tie, and then 1."""
        a, b = (
            stored.file(self.folder() / "x.safetensors", {"w": jnp.bfloat16([x])})
            for x in (1, 2)
        )
        share = 2**-8 + 2**-30
        found = oe.posthoc.load([a, b]).reconstruct(weights=[1 - share, share])
        self.assertEqual(float(found["w"][0]), 1 + 2**-7)

    def test_inputs_from_other_meshes_and_a_sharded_like(self):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
        specs = jax.P("a"), jax.P(None, ("a", "b")), jax.P(), jax.P("b", "a")
        *saved, wanted = (jax.NamedSharding(mesh, spec) for spec in specs)
        w = np.arange(64.0, dtype="f").reshape(8, 8)
        trees = {n: {"w": jax.device_put(w + n, x)} for n, x in enumerate(saved)}
        self.enter_context(mock.patch.object(_regions, "PIECE", 4))
        run = oe.posthoc.load(stored.manager(self.folder(), trees))
        like = {"w": jax.ShapeDtypeStruct(w.shape, jnp.bfloat16, sharding=wanted)}
        found = run.reconstruct(last=3, like=like)["w"]
        self.assertEqual((found.sharding, found.dtype), (wanted, jnp.bfloat16))
        np.testing.assert_array_equal(found, w + 1)

    @parameterized.parameters((None, 1), (3, 1), (2, 2), (1, 3))
    def test_reconstruct_all_reads_each_array_once_for_at_once(self, at_once, reads):
        trees = {n: stored.level(n) for n in (1, 2, 3)}
        run = oe.posthoc.load(stored.manager(self.folder(), trees))
        fits = [run.fit(last=3), run.fit(last=2, step=2), run.fit(weights=[3, 0, 1])]
        real = _orbax.Checkpoint.read
        with mock.patch.object(_orbax.Checkpoint, "read", autospec=True) as spy:
            spy.side_effect = real
            found = list(run.reconstruct_all(fits, at_once=at_once))
        np.testing.assert_equal(found, list(map(stored.level, (2, 1.5, 1.5))))
        counts = collections.Counter(call.args for call in spy.call_args_list)
        self.assertEqual(max(counts.values()), reads)

    def test_memory_grows_neither_with_snapshots_nor_in_an_export(self):
        folder, tx, size, leaves = self.folder(), oe.posthoc.track(), 2**17, 32
        self.enter_context(mock.patch("os.cpu_count", return_value=1))
        state = tx.init([jnp.zeros(size)] * leaves)
        with oe.posthoc.SnapshotWriter(folder) as writer:
            for n in range(1, 7):
                params = [jnp.full(size, float(n))] * leaves
                state = tx.update(None, state, params)[1]
                writer.save(state, params)

        def copies(call):
            tracemalloc.start()
            try:
                with mock.patch("optax_ema_ext._io._heap.Heap"):
                    call()
                return tracemalloc.get_traced_memory()[1] / (4 * size * leaves)
            finally:
                tracemalloc.stop()

        run = oe.posthoc.load(folder)
        few = copies(lambda: run.reconstruct(weights=np.ones(2), step=2))
        many = copies(lambda: run.reconstruct(weights=np.ones(6)))
        self.assertLess(many, min(few + 0.2, 1.6))
        output = self.folder() / "x.safetensors"
        self.assertLess(copies(lambda: run.export(run.fit(last=6), output)), 0.6)
        np.testing.assert_array_equal(stored.read(output)["7"], 3.5)

    @absltest.skipUnless(platform.libc_ver()[0] == "glibc", "It is glibc's habit.")
    def test_memory_that_threads_freed_goes_back_to_the_system(self):
        result = common.run(sys.executable, "-c", FREED_BY_THREADS)
        self.assertGreater(int(result.stdout), 200, result.stderr)
        with mock.patch("optax_ema_ext._io._heap.Heap.trim") as trim:
            path = stored.orbax(self.folder() / "x", stored.level(1))
            oe.posthoc.load(path).reconstruct(last=1)
        trim.assert_called()


if __name__ == "__main__":
    absltest.main()

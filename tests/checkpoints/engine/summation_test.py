"""Sums over any format, against float64; and what they read and hold."""

import collections
import platform
import shutil
import sys
import time
import tracemalloc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.engine import _executor, _summation, _tasks
from optax_ema_ext._checkpoints.formats.single_files import _raw
from optax_ema_ext._checkpoints.outputs import _like
from optax_ema_ext._checkpoints.runs import _mixing
from optax_ema_ext._checkpoints.stored import _regions
from tests import commands, common, stored

DTYPES = jnp.bfloat16, np.float16, np.float32, np.float64, np.int32, np.bool_
KINDS = sorted(stored.FORMATS)

FREED_BY_THREADS = """
import threading, psutil
from optax_ema_ext._checkpoints.engine import _heap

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


def nearest(exact, dtype):
    """Rounds float64 once, by scaling and np.rint, and not by a cast."""
    info = jnp.finfo(dtype)
    exponent = np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant
    return np.ldexp(np.rint(np.ldexp(exact, -exponent)), exponent).astype(dtype)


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
            step: stored.run(folder, rng.choice(KINDS), {step: tree})[0]
            for step, tree in zip(steps, trees, strict=True)
        }
        before, weights = commands.files(folder), rng.uniform(0.1, 1, len(steps))
        expected = trees[-1] | {
            key: np.array(
                np.average([x[key].astype(float) for x in trees], 0, weights)
            ).astype(dtype)
            for key, (_, dtype) in start.items()
            if jnp.issubdtype(dtype, jnp.floating)
        }
        run, outputs = oe.posthoc.load(inputs, memory=4**seed), self.folder()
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
        self.assertEqual(commands.files(folder), before)

    def test_bfloat16_is_not_rounded_twice(self):
        """By way of float32, 1 + 2**-8 + 2**-30 becomes a tie, and then 1."""
        a, b = (
            stored.file(self.folder() / "x.safetensors", {"w": jnp.bfloat16([x])})
            for x in (1, 2)
        )
        share = 2**-8 + 2**-30
        found = oe.posthoc.load([a, b]).reconstruct(weights=[1 - share, share])
        self.assertEqual(float(found["w"][0]), 1 + 2**-7)

    @parameterized.product(
        dtype=[jnp.bfloat16, np.float16, np.float32],
        output=[None, jnp.bfloat16],
        count=[3, 10, 22],
    )
    def test_a_mean_has_the_bits_of_exact_arithmetic(self, dtype, output, count):
        """With ties, subnormals, a mask and a short last block.

        The float64 sum of these inputs is exact, and so is a quotient that is a tie.
        """
        self.enter_context(mock.patch.object(_summation, "BLOCK", block := 2**10))
        rng, info = np.random.default_rng(0), jnp.finfo(dtype)
        inputs = rng.normal(1, 0.1, (count, 3 * block + block // 2)).astype(dtype)
        inputs[:, 5] = np.arange(count) * float(info.smallest_subnormal)
        inputs[:, block] = np.resize([2, -1, 0.0], count) * float(info.tiny)
        inputs[:, 2 * block], inputs[:, -1] = -np.inf, -0.0
        paths = stored.run(
            self.folder(), "safetensors", {n: {"w": x} for n, x in enumerate(inputs)}
        )
        run, path = oe.posthoc.load(paths), self.folder() / "out.safetensors"
        run.export(run.fit(), path, dtype=output)
        mean = inputs.astype(float).sum(0) / count
        mean[-1] = -0.0
        if count % 2 == 0 and output is None:
            above, below = (nearest(mean * (1 + x), dtype) for x in (1e-12, -1e-12))
            self.assertGreater((above != below).sum(), 20)  # These are the ties.
        common.assert_same_bits(stored.read(path)["w"], nearest(mean, output or dtype))

    @parameterized.parameters(np.float32, np.float64, np.complex64)
    def test_a_frozen_weight_keeps_its_bits_under_equal_weights(self, dtype):
        w = np.random.default_rng(0).normal(size=500).astype(dtype)
        paths = stored.run(self.folder(), "npz", {n: {"w": w} for n in range(12)})
        common.assert_same_bits(oe.posthoc.load(paths).reconstruct(), {"w": w})

    @parameterized.parameters(0, 1, 2)
    def test_nan_is_blamed_on_its_input(self, culprit):
        inputs = np.arange(3 * 9, dtype="f").reshape(3, 9)
        inputs[culprit, 7] = np.nan
        paths = stored.run(
            self.folder(), "npz", {n: {"w": x} for n, x in enumerate(inputs)}
        )
        with self.assertRaisesRegex(ValueError, f"step-{culprit}.npz has NaN"):
            oe.posthoc.load(paths).reconstruct()

    @parameterized.parameters(2**23, 2**25)
    def test_what_an_export_allocates_stays_within_the_budget(self, memory):
        """Sixteen threads and a slow disk would hold more, were there no budget."""
        arrays = {f"w{n}": np.ones(2**17, "f") for n in range(24)}
        paths = stored.run(
            self.folder(), "safetensors", dict.fromkeys((1, 2, 3), arrays)
        )
        run, real = oe.posthoc.load(paths, memory=memory), _raw.Writer.write

        def write(*arguments):
            time.sleep(0.02)
            real(*arguments)

        self.enter_context(mock.patch.object(_raw.Writer, "write", write))
        self.enter_context(mock.patch("os.cpu_count", return_value=31))
        self.enter_context(mock.patch("optax_ema_ext._checkpoints.engine._heap.Heap"))
        self.addCleanup(tracemalloc.stop)
        tracemalloc.start()
        run.export(run.fit(), self.folder() / "out.safetensors")
        self.assertBetween(tracemalloc.get_traced_memory()[1], memory // 8, memory)

    @parameterized.parameters((None, 2), (2**28, 1))
    def test_a_pass_for_many_results_adds_many_inputs_at_once(self, memory, at_once):
        folder, w = self.folder(), np.zeros((1000, 2000), "f")
        ocp.PyTreeCheckpointer().save(folder / "0", {"w": w})
        for step in range(1, 24):
            shutil.copytree(folder / "0", folder / str(step))
        run = oe.posthoc.load(folder, memory=memory)
        with mock.patch.object(_executor._Pass, "all", autospec=True) as start:
            next(run.reconstruct_all([run.fit(last=k) for k in range(3, 25, 3)]))
        (under_way, _, (task,)), _ = start.call_args
        self.assertGreaterEqual(task.group, 8)
        self.assertEqual(under_way._room // task.memory, at_once)

    @parameterized.parameters("zarr2", "zarr3", "folders", "levanter")
    def test_a_large_chunk_is_streamed_and_comes_out_in_smaller_ones(self, kind):
        w, folder = np.random.default_rng(0).random((3, 500, 301), "f"), self.folder()
        self.enter_context(mock.patch.object(_regions, "PIECE", 2**14))
        for step in (1, 3):
            if kind == "levanter":  # It does not store a chunk of zeros.
                stored.levanter(folder / str(step), {"w": w * step, "zero": 0 * w})
                continue
            options = {"use_zarr3": kind == "zarr3", "use_ocdbt": kind != "folders"}
            saver = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))
            saver.save(folder / str(step), {"w": w * step, "zero": 0 * w})
        run, output = oe.posthoc.load(folder, memory=2**21), self.folder() / "out"
        self.enter_context(mock.patch.object(_tasks, "_WINDOW", 0))
        with commands.reads() as read:
            run.export(run.fit(last=2), output)
        self.assertLessEqual(max(_regions.size(box) for _, box in read), 2**14)
        mean = (w.astype(float) + w * 3) / 2
        np.testing.assert_equal(
            stored.read(output), {"w": mean.astype("f"), "zero": 0 * w}
        )

    @parameterized.parameters(range(6))
    def test_pieces_cover_an_array_once_and_are_never_large(self, seed):
        rng = np.random.default_rng(seed)
        self.enter_context(mock.patch.object(_regions, "PIECE", 24))
        for _ in range(50):
            chunk = rng.integers(1, 60, rng.integers(1, 3))
            shape = tuple((chunk * rng.integers(1, 4, len(chunk))).tolist())
            piece = _regions.piece_shape(shape, tuple(chunk.tolist()))
            self.assertLessEqual(np.prod(piece), 2 * 24)
            counts = np.zeros(shape)
            for box in _regions.tiles(_regions.whole(shape), piece):
                counts[_regions.slices(box)] += 1
            np.testing.assert_array_equal(counts, 1)

    def sharded_run(self, rows):
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
        w = np.random.default_rng(0).random((2 * rows, 64), "f")
        saved = {
            n: jax.device_put(n * w, jax.NamedSharding(mesh, jax.P("x")))
            for n in (1, 3)
        }
        folder = stored.manager(self.folder(), {n: {"w": x} for n, x in saved.items()})
        self.enter_context(mock.patch.object(_regions, "PIECE", 2**11))
        self.enter_context(mock.patch.object(_tasks, "_WINDOW", 0))
        return oe.posthoc.load(folder), ((w.astype(float) + 3 * w) / 2).astype("f")

    def test_shards_with_a_prime_number_of_rows_are_streamed(self):
        (run, mean), output = self.sharded_run(509), self.folder() / "out"
        with commands.reads() as read:
            run.export(run.fit(last=2), output)
        self.assertEqual(max(_regions.size(box) for _, box in read), 2**11)
        np.testing.assert_array_equal(stored.read(output)["w"], mean)

    def test_a_shard_that_starts_in_the_middle_of_a_chunk(self):
        run, mean = self.sharded_run(512)
        point, shard = run._points[-1], ((256, 512), (0, 64))
        plan = _mixing.plan(
            [_mixing.resolve(run._points, run.fit(last=2))], point, point.specs, False
        )
        sink = _like.Memory(point.specs, shards := {("w",): {shard: True}})
        _executor.execute(plan, [sink], shards=shards)
        np.testing.assert_array_equal(sink.arrays["w",][shard], mean[256:512])

    @parameterized.parameters(2**20, 2**6)
    def test_a_lost_chunk_is_damage_and_not_zeros(self, piece):
        self.enter_context(mock.patch.object(_regions, "PIECE", piece))
        path, handler = (
            self.folder() / "a",
            ocp.PyTreeCheckpointHandler(use_ocdbt=False),
        )
        ocp.Checkpointer(handler).save(path, {"w": np.ones(999, "f")})
        (path / "w/0").unlink()
        with self.assertRaisesRegex(ValueError, "a is damaged: 'w'"):
            oe.posthoc.load(path).reconstruct(last=1)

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
        with commands.reads() as read:
            found = list(run.reconstruct_all(fits, at_once=at_once))
        np.testing.assert_equal(found, list(map(stored.level, (2, 1.5, 1.5))))
        self.assertEqual(max(collections.Counter(read).values()), reads)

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
                with mock.patch("optax_ema_ext._checkpoints.engine._heap.Heap"):
                    call()
                return tracemalloc.get_traced_memory()[1] / (4 * size * leaves)
            finally:
                tracemalloc.stop()

        run = oe.posthoc.load(folder, memory=2**22)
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
        with mock.patch("optax_ema_ext._checkpoints.engine._heap.Heap.trim") as trim:
            path = stored.orbax(self.folder() / "x", stored.level(1))
            oe.posthoc.load(path).reconstruct(last=1)
        trim.assert_called()


if __name__ == "__main__":
    absltest.main()

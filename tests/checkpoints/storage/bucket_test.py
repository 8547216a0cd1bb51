"""Buckets, through an emulator: delays, faults, live runs and unfinished outputs."""

import itertools
import os
import pathlib
import signal
import sys
import threading
from unittest import mock

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized
from etils import epath

import optax_ema_ext as oe
from tests import bucket, commands, common, stored

P = pathlib.Path


class EitherBucket(commands.FolderTestCase):
    SCHEME = PACKAGE = EXTRA = None

    def setUp(self):
        super().setUp()
        self.server, self.url = bucket.fresh(self.SCHEME)
        self.addCleanup(self.server.reset)

    def upload(self, kind, trees=None):
        trees = trees or {n: stored.level(n) for n in (1, 3)}
        stored.run(P.cwd() / "run", kind, trees)
        return self.server.upload(P("run"), f"{self.url}/run")

    @parameterized.parameters("orbax", "sharded")
    def test_delays_and_503s_change_nothing(self, kind):
        run, count = self.upload(kind), itertools.count(1)
        self.server.latency = 0.01
        self.server.fault = lambda *_: 503 if next(count) % 17 == 0 else None
        self.succeeds("average", run, "--last=2", f"--output={self.url}/out")
        self.assertGreater(next(count), 17)
        found = stored.read(self.server.download(f"{self.url}/out", P("out")))
        np.testing.assert_equal(found, stored.level(2))

    @parameterized.product(
        kind=["orbax", "safetensors"], denied=["all", "read", "write"]
    )
    def test_a_403_is_one_line_and_is_not_called_damage(self, kind, denied):
        run = self.upload(kind)

        def fault(method, url):
            is_read = method == "GET" and ("alt=media" in url or "?" not in url)
            kinds = {"all": True, "read": is_read, "write": method in ("PUT", "POST")}
            return 403 if kinds[denied] else None

        self.server.fault = fault
        words = run, "--last=2", f"--output={self.url}/out"
        self.assert_fails("(Forbidden|PERMISSION_DENIED)", *words)

    def test_without_its_package(self):
        with mock.patch.dict(sys.modules, {self.PACKAGE: None}):
            message = f"pip install {self.PACKAGE}.*`{self.EXTRA}` extra"
            self.assert_fails(message, self.url, "--last=2")

    def test_files_are_copied_to_the_other_kind_of_bucket(self):
        other, url = bucket.fresh({"gs": "s3", "s3": "gs"}[self.SCHEME])
        words = self.upload("sharded"), "--last=2", "--drop_in", f"--output={url}/out"
        self.succeeds("average", *words)
        step = other.download(f"{url}/out", P("out")) / "step-3"
        np.testing.assert_equal(stored.read(step), stored.level(2))
        self.assertEqual((step / "optimizer.pt").read_text(), "{}")

    def test_a_missing_run(self):
        self.assert_fails(
            f"no folder or file {self.url}", f"{self.url}/typo", "--last=2"
        )

    def test_large_files_and_chunks(self):
        w = np.random.default_rng(0).random((1500, 1000), "f")
        run = oe.posthoc.load(
            self.upload("orbax", {1: {"w": w / 4}, 2: {"w": w}}), memory=2**25
        )
        run.export(run.fit(weights=[2, 1]), f"{self.url}/a/out.safetensors")
        np.testing.assert_equal(
            stored.read(self.server.download(f"{self.url}/a", P("a"))), {"w": w / 2}
        )
        again = oe.posthoc.load(f"{self.url}/a/out.safetensors").reconstruct(last=1)
        np.testing.assert_equal(again, {"w": w / 2})

    @parameterized.parameters("orbax", "sharded", "levanter")
    def test_an_unfinished_output_does_not_open_and_a_failed_one_is_removed(self, kind):
        run, output = oe.posthoc.load(self.upload(kind)), f"{self.url}/out"

        def look():
            self.assertRaisesRegex(ValueError, "not finished", oe.posthoc.load, output)
            marks = {
                "_METADATA",
                "commit_success.txt",
                "metadata.json",
                "model.safetensors.index.json",
            }
            self.assertNoCommonElements(self.server.under(output), marks)
            with self.assertRaisesRegex(FileExistsError, "bucket cannot replace"):
                run.export(run.fit(last=1), output, overwrite=True)
            self.server.put(f"{output[5:]}/NOTES.md", b"mine")
            raise KeyboardInterrupt

        commands.after_summing(look)
        self.assertRaises(KeyboardInterrupt, run.export, run.fit(last=2), output)
        self.assertEqual(self.server.under(output), {"NOTES.md": b"mine"})

    def test_an_output_inside_its_run(self):
        run = self.upload("safetensors")
        self.assert_fails("overlaps the input", run, "--last=2", f"--output={run}/out")

    def test_snapshots_in_a_new_prefix_are_saved_thinned_and_read(self):
        tx, folder = oe.posthoc.track(), f"{self.url}/new/snapshots"
        state = tx.init(jnp.zeros(2))
        with oe.posthoc.SnapshotWriter(folder, max_to_keep=2) as writer:
            for n in (1.0, 2.0, 3.0):
                state = tx.update(None, state, jnp.full(2, n))[1]
                writer.save(state, jnp.full(2, n))
        run = oe.posthoc.load(folder)
        self.assertEqual(run.steps, [2, 3])
        np.testing.assert_allclose(run.reconstruct(weights=np.ones(3)), 2, rtol=1e-4)
        step = self.server.download(folder, P("back")) / "snapshot_0002_step_3"
        saver = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
        found = saver.restore(step.resolve())
        self.assertEqual(found.record["step"], 3)
        np.testing.assert_array_equal(found.live, [[3, 3]])


class GoogleTest(EitherBucket):
    SCHEME, PACKAGE, EXTRA = "gs", "gcsfs", "gcs"

    def test_orbax_resumes_from_an_average_in_the_bucket_of_its_run(self):
        def state(n, w):
            return {
                "params": {"w": jnp.full(3, w * 1.0)},
                "opt_state": [jnp.full(3, n * 1.0)],
            }

        stored.manager(epath.Path(f"{self.url}/run"), {n: state(n, n) for n in (1, 3)})
        output = f"{self.url}/best"
        self.succeeds(
            "average", f"{self.url}/run", "--last=2", f"--output={output}", "--drop_in"
        )
        with ocp.CheckpointManager(output) as manager:
            self.assertEqual(manager.latest_step(), 3)
            found = manager.restore(3, args=ocp.args.PyTreeRestore(state(0, 0)))
            common.assert_same_bits(found, state(3, 2))
            manager.save(4, args=ocp.args.PyTreeSave(found))
        self.assertEqual(oe.posthoc.load(output).steps, [3, 4])

    def test_new_steps_show_once_they_are_committed(self):
        run = self.upload("orbax")
        self.assertEqual(oe.posthoc.load(run).steps, [1, 3])
        (late,) = stored.run(P.cwd() / "late", "orbax", {5: stored.level(5)})
        (late / "commit_success.txt").unlink()
        self.server.upload(late.parent, run)
        with self.assertWarnsRegex(UserWarning, "unfinished: .*step-5"):
            self.assertEqual(oe.posthoc.load(run).steps, [1, 3])
        self.server.put(f"{run[5:]}/step-5/commit_success.txt", b"")
        self.assertEqual(oe.posthoc.load(run).steps, [1, 3, 5])

    @parameterized.parameters("out", "out/x.safetensors")
    def test_a_reply_that_is_lost_does_not_look_like_another_export(self, name):
        run, real, seen = self.upload("sharded"), bucket.Handler.receive, set()

        def receive(handler, *arguments):
            reply, own = real(handler, *arguments), handler.path
            is_first = own not in seen and isinstance(reply[1], dict) and reply[1]
            seen.add(own)
            return (503, None, {}) if is_first else reply

        with mock.patch.object(bucket.Handler, "receive", receive):
            self.succeeds("average", run, "--last=2", f"--output={self.url}/{name}")
        found = stored.read(self.server.download(f"{self.url}/out", P("out")))
        np.testing.assert_equal(found, stored.level(2))

    @parameterized.parameters(signal.SIGTERM, signal.SIGHUP)
    def test_a_signal_ends_an_export_whose_bucket_stalls(self, number):
        w = np.random.default_rng(0).random(9999, "f")
        run = self.upload("safetensors", {1: {"w": w}, 2: {"w": w}})
        stalled, released, real = (
            threading.Event(),
            threading.Event(),
            bucket.Handler.do_GET,
        )

        def get(handler):
            if list(P().glob("out.unfinished-*")) and "alt=media" in handler.path:
                stalled.set()
                released.wait()
            real(handler)

        self.enter_context(mock.patch.object(bucket.Handler, "do_GET", get))
        self.addCleanup(released.set)
        with commands.started("average", run, "--last=2", "--output=out") as child:
            self.assertTrue(stalled.wait(60))
            child.send_signal(number)
            self.assertEndsWith(child.communicate(timeout=30)[1], ": Interrupted.\n")
        self.assertEqual((child.returncode, os.listdir()), (130, ["run"]))


class S3Test(EitherBucket):
    SCHEME, PACKAGE, EXTRA = "s3", "s3fs", "s3"

    def test_a_missing_bucket(self):
        run, message = self.upload("orbax"), "bucket of s3://typo/.* does not exist"
        self.assert_fails(message, "s3://typo/run", "--last=2")
        for output in ("out", "out.safetensors"):
            self.assert_fails(message, run, "--last=2", f"--output=s3://typo/{output}")

    def test_a_copied_step_of_an_older_orbax_has_no_commit_file(self):
        steps = stored.run(P.cwd() / "run", "orbax", {1: stored.level(1)})
        (steps[0] / "commit_success.txt").unlink()
        run = self.server.upload(P("run"), f"{self.url}/run")
        np.testing.assert_equal(self.average(run, "--last=1"), stored.level(1))

    @parameterized.parameters(False, True)
    def test_the_command_is_quiet_with_keys_in_variables_or_a_profile(self, in_file):
        run, variables = self.upload("orbax"), dict(os.environ)
        if in_file:
            keys = "aws_access_key_id=a\naws_secret_access_key=b\n"
            P("keys").write_text(f"[lab]\n{keys}endpoint_url={self.server.url}\n")
            for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "ENDPOINT_URL_S3"):
                del variables[f"AWS_{name}"]
            variables |= {
                "AWS_SHARED_CREDENTIALS_FILE": "keys",
                "AWS_DEFAULT_PROFILE": "lab",
            }
        with (
            mock.patch.dict(os.environ, variables, clear=True),
            commands.started("average", run, "--last=2", "--output=out") as child,
        ):
            self.assertEqual(child.communicate(timeout=120)[1], "")
        np.testing.assert_equal(stored.read("out"), stored.level(2))

    def test_a_snapshot_that_fails_is_removed_and_the_next_is_saved(self):
        state, folder = oe.posthoc.track().init(jnp.ones(2)), f"{self.url}/snapshots"
        writer = oe.posthoc.SnapshotWriter(folder)
        self.server.fault = lambda way, url: 403 * (way == "PUT" and "/live/" in url)
        writer.save(state, jnp.ones(2))
        self.assertRaisesRegex(OSError, "could not be written", writer.close)
        self.assertEmpty(self.server.under(folder))
        self.server.reset()
        with oe.posthoc.SnapshotWriter(folder) as writer:
            writer.save(state, jnp.ones(2))
        np.testing.assert_array_equal(oe.posthoc.load(folder).reconstruct(last=1), 1)


del EitherBucket  # So that it is not run by itself.

if __name__ == "__main__":
    absltest.main()

"""A run or a history in a bucket: failed requests, and the cost of a look."""

import pathlib
from unittest import mock

import tensorstore as ts
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.storage import _storage
from tests import bucket, commands
from tests.checkpoints.history.any_format import write
from tests.checkpoints.history.runs import (
    assert_true_means,
    new_writer,
    save,
    weights,
)

P = pathlib.Path


class BucketTest(commands.FolderTestCase):
    def test_a_failed_write_where_folders_outlive_their_objects(self):
        server, url = bucket.fresh("gs")
        server.keeps_folders = True
        write("orbax", 1)
        write("orbax", 2)
        server.fault = lambda method, path: (
            403 * ("_METADATA" in path and "mean_" in path)
        )
        with self.assertRaises(OSError):
            oe.posthoc.update_history("run", f"{url}/history")
        server.fault = lambda method, path: None
        self.assertEqual(oe.posthoc.update_history("run", f"{url}/history"), [1, 2])

    def test_an_output_is_written_where_a_deleted_one_left_its_folders(self):
        server, url = bucket.fresh("gs")
        server.keeps_folders = True
        write("orbax", 1)
        write("orbax", 2)
        flags = "average", "run", "--last=2", f"--output={url}/out"
        self.succeeds(*flags)
        _storage.remove(_storage.locate(f"{url}/out"))
        self.assertIn("d", _storage.listing(_storage.locate(f"{url}/out")))
        self.succeeds(*flags)

    @parameterized.parameters(*bucket.SCHEMES)
    def test_a_commit_whose_reply_is_lost(self, scheme):
        history = f"{bucket.fresh(scheme)[1]}/history"
        save(1)
        save(2)
        real = _storage.swap

        def swap(path, expected, new):
            is_written = real(path, expected, new)
            if new and b"mean_" in new and b"mean_" not in expected:
                raise OSError("The reply was lost.")
            return is_written

        with new_writer(history=history) as writer:
            with mock.patch.object(_storage, "swap", swap), self.assertRaises(OSError):
                list(writer.update())
            self.assertEqual(list(writer.update()), [2])
        self.assertEqual(assert_true_means(weights, history=history).steps, [1, 2])

    @parameterized.product(scheme=bucket.SCHEMES, kind=["orbax", "hugging_face"])
    def test_an_expired_token_is_a_storage_error(self, scheme, kind):
        server, url = bucket.fresh(scheme)
        write(kind, 1)
        write(kind, 2)
        run = server.upload(P("run"), f"{url}/run")
        data = "step-1/d/" if kind == "orbax" else "step-1/model.safetensors"
        server.fault = lambda _, path: 400 * (data in path and "prefix=" not in path)
        with self.assertRaisesRegex(OSError, "check the storage"):
            oe.posthoc.update_history(run, "history")
        server.reset()
        self.assertEqual(oe.posthoc.update_history(run, "history"), [1, 2])

    def test_a_credential_provider_that_fails_is_a_storage_error(self):
        server, url = bucket.fresh("gs")
        write("orbax", 1)
        run = server.upload(P("run"), f"{url}/run")
        real = ts.KvStore.open

        def open_store(spec, **options):
            if "gcs" in str(spec):
                raise ValueError("INTERNAL: No token.")
            return real(spec, **options)

        with (
            mock.patch("tensorstore.KvStore", mock.Mock(open=open_store)),
            self.assertRaisesRegex(OSError, "check the storage.*No token"),
        ):
            oe.posthoc.update_history(run, "history")

    @parameterized.parameters(*bucket.SCHEMES)
    def test_an_idle_look_reads_no_weights_and_does_not_grow(self, scheme):
        server, url = bucket.fresh(scheme)
        counts = []
        with new_writer(f"{url}/run", f"{url}/history") as writer:
            for steps in (range(1, 8), range(8, 22)):
                for step in steps:
                    path = write("hugging_face", step)
                    server.upload(path, f"{url}/run/{path.name}")
                list(writer.update())
                server.reset()
                with commands.reads() as reads:
                    self.assertEmpty(list(writer.update()))
                self.assertEmpty(reads)
                counts.append(server.counts["requests"])
            self.assertEqual(*counts)

            # Glances take turns, so they come to an old step that is saved again.
            server.upload(write("hugging_face", 9, 0), f"{url}/run/step-9")
            with self.assertWarnsRegex(
                UserWarning, "went back: step 9 now has other weights"
            ):
                for _ in range(10):
                    list(writer.update())


if __name__ == "__main__":
    absltest.main()

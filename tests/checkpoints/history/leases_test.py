"""A history has one follower at a time."""

import concurrent.futures
import json
import os
import pathlib
import threading
import time
import warnings

from absl.testing import absltest, parameterized

from optax_ema_ext._checkpoints.history import _leases
from optax_ema_ext._checkpoints.storage import _storage
from tests import bucket, commands
from tests.checkpoints.history.runs import (
    assert_true_means,
    grow,
    manifest,
    new_writer,
    save,
    update,
    weights,
)

P = pathlib.Path


class LeaseTest(commands.FolderTestCase):
    def test_a_follower_that_has_lost_its_lease_changes_nothing(self):
        grow(1, 2, 3, keep=3)
        for is_fooled in (False, True):  # It may pause just after it has checked.
            save(manifest().last + 1)
            with new_writer() as old:
                list(old.update())
                os.remove("history/follower.lease")
                grow(*range(manifest().last + 1, manifest().last + 4), keep=3)
                before = commands.files(P("history"))
                save(manifest().last + 1)
                if is_fooled:
                    old.folder._lease.is_held = lambda: True
                with self.assertRaises(ValueError), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    list(old.update())
            self.assertEqual(commands.files(P("history")), before)
            update(keep=3)
        self.assertLen(assert_true_means(weights).steps, 13)

    @parameterized.parameters("local", *bucket.SCHEMES)
    def test_of_followers_that_start_together_exactly_one_runs(self, where):
        top = "." if where == "local" else bucket.fresh(where)[1]
        barrier = threading.Barrier(4)

        def start(history):
            writer = new_writer(history=history)
            barrier.wait()
            try:
                return writer.__enter__()
            except ValueError as error:
                self.assertIn("has another follower", str(error))

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            for n in range(8):
                (winner,) = filter(None, pool.map(start, [f"{top}/history{n}"] * 4))
                winner.__exit__()

    def test_a_follower_in_a_container_with_the_same_host_name(self):
        grow(1)
        with new_writer():
            terms = json.loads(P("history/follower.lease").read_text())
        terms["pid"] = 2**22 + 1  # No process here has it.
        P("history/follower.lease").write_text(json.dumps(terms))
        self.assertFalse(_leases.is_alive(terms))
        terms["processes"] += " in another namespace"
        P("history/follower.lease").write_text(json.dumps(terms))
        self.assertRaisesRegex(ValueError, "another follower", update)

    def test_a_lease_from_another_machine_expires(self):
        grow(1)
        lease = {"host": "elsewhere", "pid": 1, "token": "", "time": time.time() - 500}
        P("history/follower.lease").write_text(json.dumps(lease))
        self.assertRaisesRegex(ValueError, "another follower.*elsewhere", update)
        P("history/follower.lease").write_text(
            json.dumps(lease | {"time": time.time() - 700})
        )
        grow(2)

    def test_a_second_follower_is_refused_and_changes_nothing(self):
        grow(1, 2)
        before = commands.files(P())
        lease = _leases.Lease(_storage.locate("history/follower.lease"))
        self.assertTrue(lease.take())
        with self.assertRaisesRegex(ValueError, f"follower: process {os.getpid()}"):
            update()
        lease.release()
        self.assertEqual(commands.files(P()), before)


if __name__ == "__main__":
    absltest.main()

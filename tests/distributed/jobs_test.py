"""Real processes of one `jax.distributed` job, in a network namespace of their own."""

import os
import signal
import sys

from absl.testing import absltest

from tests import common, loopback


class JobsTest(common.TestCase):
    def setUp(self):
        super().setUp()
        if not loopback.is_available() and not os.environ.get("CI"):
            self.skipTest("This needs Linux's network namespaces.")

    def test_training_is_killed_and_resumes_bit_for_bit(self):
        job = sys.executable, "-m", "tests.distributed.training_job", self.folder()
        for phase, status in (("crash", 128 + signal.SIGKILL), ("resume", 0)):
            workers = [[*job, phase, "29500", rank] for rank in "01"]
            result = common.run(*loopback.command(workers))
            self.assertEqual(result.returncode, status, result.stderr[-6000:])
        for rank in range(2):
            message = f"rank {rank} resumed exactly, with snapshots [4, 8, 12]"
            self.assertIn(message, result.stdout)

    @common.named(two="Two", four="Four", command="Command", failures="Failures")
    def test_exports(self, name):
        """The buckets' servers must be in the namespace, and so those tests are too."""
        tests = [sys.executable, "-m", "tests.distributed.exports", name, "-v=-2"]
        result = common.run(*loopback.command([tests]))
        self.assertEqual(result.returncode, 0, result.stderr[-9000:])


if __name__ == "__main__":
    absltest.main()

"""Two real processes train, are killed, resume bit for bit, and rebuild in halves."""

import os
import pathlib
import signal
import sys

from absl.testing import absltest

from tests import common, loopback


class DistributedTest(common.TestCase):
    def test_killed_and_resumed(self):
        if not loopback.is_available() and not os.environ.get("CI"):
            self.skipTest("This needs Linux's network namespaces.")
        job = sys.executable, pathlib.Path(__file__).with_name("distributed_job.py")
        folder = self.folder()
        for phase, status in (("crash", 128 + signal.SIGKILL), ("resume", 0)):
            workers = [[*job, folder, phase, "29500", rank] for rank in "01"]
            result = common.run(*loopback.command(workers))
            self.assertEqual(result.returncode, status, result.stderr[-6000:])
        for rank in range(2):
            message = f"rank {rank} resumed exactly, with snapshots [4, 8, 12]"
            self.assertIn(message, result.stdout)


if __name__ == "__main__":
    absltest.main()

"""Two real processes train, are killed, and resume bit for bit."""

import os
import pathlib
import shutil
import subprocess
import sys

from absl.testing import absltest

from tests import common

# Only loopback exists in this namespace; gloo would otherwise pick an interface.
ISOLATE = ["unshare", "--map-root-user", "--net"]


class DistributedTest(common.TestCase):
    def test_killed_and_resumed(self):
        usable = shutil.which("unshare") and not subprocess.call([*ISOLATE, "true"])
        if not usable and not os.environ.get("CI"):
            self.skipTest("This needs Linux's network namespaces.")
        job = pathlib.Path(__file__).with_name("distributed_job.py")
        result = common.run(*ISOLATE, sys.executable, job, self.folder())
        self.assertEqual(result.returncode, 0, result.stderr[-6000:])
        for rank in range(2):
            message = f"rank {rank} resumed exactly, with snapshots [4, 8, 12]"
            self.assertIn(message, result.stdout)


if __name__ == "__main__":
    absltest.main()
